"""Reads parquet files as Hugging Face and pandas write them. pyarrow is imported lazily, since that is slow."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastssl_pipelines.sources import name_parsing
from fastssl_pipelines.sources.files import FileEntry
from fastssl_pipelines.sources.name_parsing import MISSING_VALUES, parse_split_cell, split_words
from fastssl_pipelines.sources.read_options import NONE
from fastssl_pipelines.sources.samples import ContainerSamples, SourceSample, make_label
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list

IMAGE_COLUMNS = ("image", "img", "pixel_values")
LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target", "category", "cls")
PATH_WORDS = {"image", "img", "file", "filename", "path", "filepath"}


def _is_binary(data_type: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_struct(data_type):
        return data_type.get_field_index("bytes") >= 0 and _is_binary(data_type.field("bytes").type)
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_scalar(field: Any) -> bool:
    return not field.type.num_fields and not _is_binary(field.type)


def _find_binary_columns(table: Any) -> list[str]:
    """Return the binary columns that are not entirely null."""
    row_groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    null_columns = set()
    for column in range(table.metadata.num_columns):
        chunks = [group.column(column) for group in row_groups]
        if chunks and all(chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values for chunk in chunks):
            null_columns.add(chunks[0].path_in_schema.removesuffix(".bytes"))
    return [field.name for field in table.schema_arrow if _is_binary(field.type) and field.name not in null_columns]


def read_class_names(schema: Any, column: str) -> list[str] | None:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return feature.get("names") if isinstance(feature := features.get(column), dict) else None


def contains_images(entry: FileEntry) -> bool:
    """Whether the file embeds images, as opposed to annotating image files."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with entry.open() as file, suppress(pa.ArrowInvalid):
        return bool(_find_binary_columns(pq.ParquetFile(file)))
    return True  # the corruption is reported if this file is selected as the data


def read_image_paths(entry: FileEntry) -> list[str]:
    import pyarrow.parquet as pq

    with entry.open() as file:
        table = pq.read_table(file)
    for column in table.column_names:
        if PATH_WORDS.intersection(split_words(column)):
            cells = [cell.get("path") if isinstance(cell, dict) else cell for cell in table[column].to_pylist()]
            if paths := [cell.replace("\\", "/") for cell in cells if isinstance(cell, str) and "." in cell]:
                return paths
    return []


def _get_payload(cell: dict[str, Any], entry: FileEntry) -> Path | bytes:
    if not cell["bytes"] and cell.get("path") and isinstance(entry.location, str):
        return Path(entry.location).parent / cell["path"]
    return cell["bytes"] or b""


def _select_label_column(schema: Any, columns: list[str], notes: list[str]) -> list[str]:
    """Return at most one column: by a standard name, by that name with `id`, or as the only one with class names."""
    by_name = [name for standard in LABEL_COLUMNS for name in columns if name.lower() == standard][:1]
    by_id = [name for name in columns if "_".join(split_words(name)).removesuffix("_id") in LABEL_COLUMNS]
    by_metadata = [name for name in columns if read_class_names(schema, name)]
    selected = next((names for names in (by_name, by_id, by_metadata) if len(names) == 1), [])
    if not selected and (names := format_truncated_list(columns)):
        notes.append(f"No labels are taken from the columns {names}: to use one, name it `label`")
    if selected and not _is_scalar(schema.field(selected[0])):
        notes.append(f"The column {selected.pop()} is not used for labels, since its values are not scalars")
    return selected


def _select_group_columns(schema: Any, columns: list[str], group_column: str | None, file_name: str) -> list[str]:
    """Return `group_column`, or if it is None those of `columns` with a standard name."""
    scalar_columns = [name for name in columns if _is_scalar(schema.field(name))]
    if group_column is None:
        return list(filter(name_parsing.is_group_column, scalar_columns))
    if group_column != NONE and group_column not in scalar_columns:
        expected = format_truncated_list(scalar_columns, 8) or NONE
        raise UsageError(f"--groups {group_column} matches no column of {file_name}: expected {expected}")
    return [] if group_column == NONE else [group_column]


def _format_group_keys(row: dict[str, Any], columns: list[str]) -> tuple[str, ...]:
    # pandas stores an integer column that has nulls as floats.
    values = {column: str(row[column]).removesuffix(".0") for column in columns}
    return tuple(f"{column}={value}" for column, value in values.items() if value.casefold() not in MISSING_VALUES)


def read_parquet_samples(
    entries: list[FileEntry], notes: list[str], strict: bool, group_column: str | None = None
) -> ContainerSamples:
    """Yield one sample per row. Unless `strict`, an invalid split value is ignored."""
    import pyarrow.parquet as pq

    for entry in entries:
        with entry.open() as file:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            schema = table.schema_arrow
            binary_columns = _find_binary_columns(table)
            images = [name for name in binary_columns if name.lower() in IMAGE_COLUMNS] or binary_columns
            if len(images) != 1:
                raise UsageError(f"{entry.name} has the columns {', '.join(schema.names)}: expected one named 'image'")
            splits = list(filter(name_parsing.is_split_column, schema.names))[:1]
            others = [name for name in schema.names if name not in images + splits]
            groups = _select_group_columns(schema, others, group_column, entry.name)
            if names := format_truncated_list(groups):
                notes.append(f"Groups are from the parquet column(s) {names}: --groups overrides this")
            labels = _select_label_column(schema, [name for name in others if name not in groups], notes)
            classes = read_class_names(schema, labels[0]) if labels else None
            split_names = read_class_names(schema, splits[0]) if splits else None
            batches = table.iter_batches(64, columns=images + labels + splits + groups)
            for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                cell = row[images[0]] if isinstance(row[images[0]], dict) else {"bytes": row[images[0]]}
                label = make_label(row[labels[0]], classes) if labels else None
                split = None
                if splits and (value := row[splits[0]]) is not None:
                    text = split_names[value] if split_names else str(value)
                    split = parse_split_cell(text, splits[0], entry.name) if strict else name_parsing.parse_split(text)
                name, keys = cell.get("path") or f"{entry.name}#{index}", _format_group_keys(row, groups)
                yield entry, SourceSample(name, _get_payload(cell, entry), label, split, groups=keys)
