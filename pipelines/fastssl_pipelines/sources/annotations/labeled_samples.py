"""Applies a --labelled table to the samples of any kind of source, by their names."""

import copy
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from fastssl_pipelines.sources.annotations.columns import parse_columns
from fastssl_pipelines.sources.annotations.discovery import locate_explicit_table, parse_table_argument
from fastssl_pipelines.sources.annotations.group_columns import is_group_candidate
from fastssl_pipelines.sources.annotations.output_tables import Selection, parse_selection, split_part_suffix
from fastssl_pipelines.sources.annotations.parsing import UNSUPPORTED_FORMATS, make_entry, read_rows
from fastssl_pipelines.sources.annotations.reader import AnnotationReader
from fastssl_pipelines.sources.file_types import IMAGES, TABLES, detect_file_kind, get_suffix
from fastssl_pipelines.sources.listing import UNASSIGNED_REASONS, ListedDirectory, Listing
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.spreadsheets import format_cell
from fastssl_pipelines.utils.terminal import logger

SAMPLED_ROW_COUNT = 200


class Annotation(NamedTuple):
    label: str
    groups: tuple[str, ...]


class _NameListing(Listing):
    """A listing in which each sample name is the path of an image file."""

    def __init__(self, names: Sequence[str], root: Path) -> None:
        self.root, self.dataset_name, self.archive_name = root, None, ""
        self.band_files, self.joined_files = {}, {}
        paths = [format_cell(name).rpartition("/") for name in names]
        indices: dict[str, int] = {}
        self.directory_indices = array("i", (indices.setdefault(directory, len(indices)) for directory, _, _ in paths))
        self.directories = [ListedDirectory(directory, directory, None, "", "") for directory in indices]
        self.names = [name for _, _, name in paths]
        self.kinds = [IMAGES] * len(names)
        self.skip_reasons = [None] * len(names)


def read_selection(table: Path) -> Selection | None:
    """Return the columns of `table` if it has the checksums that `select` writes."""
    return parse_selection(parse_columns(read_rows(make_entry(table))))


def has_column(table: Path, name: str | None) -> bool:
    """Whether `table` has the column that `--groups name` selects."""
    columns = parse_columns(read_rows(make_entry(table))) if name else []
    return any(is_group_candidate(column.name, name) for column in columns)


def resolve_label_table(value: object) -> Path | None:
    """Return the table if `value` is FILE or FILE:COLUMN. Raise UsageError if it is unreadable or has no labels."""
    for path, _ in parse_table_argument(str(value)) if isinstance(value, str | Path) else ():
        if not (path := path.expanduser()).is_file():
            continue
        entry = make_entry(path)
        if get_suffix(path.name) in ("txt", *UNSUPPORTED_FORMATS) or detect_file_kind(entry, None) == TABLES:
            rows = read_rows(entry)
            selection = parse_selection(parse_columns(rows))
            filled_row_count = sum(sum(map(bool, row)) > 1 for row in rows)  # the header is one of them
            if not (selection.other_columns if selection else filled_row_count > 1):
                raise UsageError(f"{path} holds no labels: expected a column named `label` beside the image names")
            return path.absolute()
    return None


def _read_annotations(listing: Listing, spec: str, group_column: str | None) -> dict[int, Annotation]:
    """Read only the table that `spec` names, and return the annotations by file index."""
    reader = AnnotationReader(listing, list(listing.select_files(TABLES)), group_column, for_labeled_samples=True)
    reader.read_explicit_table(locate_explicit_table(listing, spec))
    result = reader.annotations
    groups = reader.group_columns.build_keys(result.labels, result.notes)
    if result.ambiguities:
        raise UsageError(result.ambiguities[0].replace("--labels '", "--labelled '").removesuffix(", or --labels none"))
    for note in result.notes:
        logger.info(note)
    return {file: Annotation(label.name, groups.get(file, ())) for file, label in result.labels.items()}


def annotate_selection(selection: Selection, spec: str, group_column: str | None) -> dict[int, Annotation]:
    """Return the annotations by row index. `spec` is the table of `selection`, as FILE or FILE:COLUMN."""
    return _read_annotations(_NameListing(selection.names.cells, Path()), spec, group_column)


def annotate_names(
    names: Sequence[str], root: Path, listing: Listing | None, table: Path, spec: str, group_column: str | None
) -> dict[str, Annotation]:
    """Return the annotations by sample name, including those of images that globs exclude from `names`.

    Args:
        names: The names of the source's samples.
        root: The directory in which a relative `spec` is also searched.
        listing: The source's listing if it consists of image files. Rows then match as in `prepare`, and a file's
            label applies to its tiles and pages.
        table: The path of the table.
        spec: `table` as FILE or FILE:COLUMN.
        group_column: The column that --groups names.
    """
    parts_by_file = defaultdict(list)
    for name in names if listing else ():
        if (split := split_part_suffix(name))[1]:
            parts_by_file[split[0]].append(name)
    part_cells = {format_cell(part) for parts in parts_by_file.values() for part in parts}
    if listing is None or (part_cells and any(not part_cells.isdisjoint(row) for row in read_rows(make_entry(table)))):
        annotations = _read_annotations(_NameListing(names, root), spec, group_column)
        return {names[index]: annotation for index, annotation in annotations.items()}
    with closing(copy.copy(listing)) as files:
        files.skip_reasons = [None if reason in UNASSIGNED_REASONS else reason for reason in listing.skip_reasons]
        annotations = _read_annotations(files, spec, group_column)
    by_name = {listing.get_sample_name(file): annotation for file, annotation in annotations.items()}
    return {part: annotation for name, annotation in by_name.items() for part in parts_by_file.get(name, [name])}


def list_referenced_files(table: Path) -> list[Path]:
    """Return the files that the rows name relative to the directory of `table`, if most sampled rows name one."""
    rows = read_rows(make_entry(table))

    def find_file(row: list[str]) -> Path | None:
        paths = (table.parent / cell.replace("\\", "/") for cell in row if cell)
        return next(filter(os.path.isfile, paths), None)  # unlike Path.is_file, it accepts any text

    sample = rows[:: 1 + len(rows) // SAMPLED_ROW_COUNT]
    if 2 * sum(find_file(row) is not None for row in sample) < len(sample):
        return []
    return [path.parent.resolve() / path.name for path in map(find_file, rows) if path]
