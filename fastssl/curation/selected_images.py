"""The table that `select` writes. It identifies images by checksum, so they can be renamed or moved."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from fastssl.curation.outputs import CsvWriter
from fastssl.inference.embedding import Embedder
from fastssl.inference.embedding_set import Embeddings, is_embedding_file
from fastssl.inference.image_source import ImageSource
from fastssl_pipelines.decoding.checksums import compute_checksum, count_bytes, parse_byte_count
from fastssl_pipelines.decoding.images import Payload
from fastssl_pipelines.sources.annotations import output_tables as columns
from fastssl_pipelines.sources.annotations.output_tables import Selection, split_part_suffix
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS, NONE, ReadOptions, parse_tile
from fastssl_pipelines.storage.dataset import is_prepared_dataset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.spreadsheets import escape_name, format_cell
from fastssl_pipelines.utils.terminal import logger

Rows = dict[int, tuple[str, str]]  # the name and checksum of each row index
Location = tuple[int, Embeddings, int]  # a row index, the source of its image, and the image's index in that source


def _iter_payloads(source: Embeddings | ImageSource, names: Collection[str] | None) -> Iterator[tuple[str, Payload]]:
    """Yield the undecoded files that contain the images `names`. In an embeddings file, those are the vectors."""
    if isinstance(source, ImageSource):
        samples = source.list_samples(names)[0]
        yield from ((sample.name, sample.payload) for sample in samples if not isinstance(sample.payload, Exception))
    elif source.image_source:
        yield from _iter_payloads(source.image_source, names)
    else:
        pairs = zip(source.names, source.vectors, strict=True)
        yield from ((name, vector) for name, vector in pairs if names is None or name in names)


def _compute_checksums(source: Embeddings | ImageSource, names: set[str]) -> dict[str, str]:
    """Return the checksum for each of `names`, or "" if it is missing. A tile or page has that of its file."""
    checksums = {name: compute_checksum(payload) for name, payload in _iter_payloads(source, names)}
    return {name: checksums.get(name) or checksums.get(split_part_suffix(name)[0], "") for name in names}


def write_selection(writer: CsvWriter, source: Any, embeddings: Embeddings, names: list[str]) -> None:
    """Write each of `names` with an empty label, and with its source, checksum and any tile size."""
    image_source, source_name = embeddings.image_source, ""
    if isinstance(source, str | Path):
        source_name = image_source.name if image_source else str(Path(source).expanduser().resolve())
    tile_cells = [str(image_source.read_options.tile)] if image_source and image_source.read_options.tile else []
    checksums = _compute_checksums(embeddings, set(names))
    header = [columns.NAME, columns.LABEL, columns.SOURCE, columns.CHECKSUM, *([columns.TILE] if tile_cells else [])]
    rows = ([escape_name(name), "", escape_name(source_name), checksums[name], *tile_cells] for name in names)
    writer.write(header, rows, [*names, source_name])


def _find_current_names(source: Embeddings | ImageSource, rows: Rows) -> dict[int, str]:
    """Return the current name for each of `rows` whose image is in `source`."""
    checksums = _compute_checksums(source, {name for name, _ in rows.values()})
    current_names = {index: name for index, (name, checksum) in rows.items() if checksums[name] == checksum}
    missing = {index: row for index, row in rows.items() if index not in current_names}
    byte_counts = {parse_byte_count(checksum) for _, checksum in missing.values()}
    names_by_checksum: dict[str, str] = {}
    for name, payload in _iter_payloads(source, None) if missing else ():
        if count_bytes(payload) in byte_counts:
            names_by_checksum.setdefault(compute_checksum(payload), name)
    for index, (name, checksum) in missing.items():
        if file_name := names_by_checksum.get(checksum):
            # An index into an array looks like a page suffix, but has its own checksum, so only a tile suffix is kept.
            suffix = split_part_suffix(name)[1]
            if split_part_suffix(file_name)[1] or file_name.isdecimal():
                suffix = "".join(suffix.partition("#x")[1:])
            current_names[index] = file_name + suffix
    return current_names


def _list_candidate_sources(recorded_source: str, table: Path, names: Collection[str]) -> list[Path]:
    """Return `recorded_source`, then the paths beside it or beside `table` to which it may have been moved."""
    if not recorded_source:
        return []
    source = Path(recorded_source)
    parents = [table.parent, *([source.parent] if source.is_absolute() and source.parent.is_dir() else [])]
    paths = [table.parent / source, table.parent / PureWindowsPath(recorded_source).name]
    file_names = [split_part_suffix(name)[0] for name in names][:20]
    for parent in parents:
        with suppress(OSError):
            for directory in (parent, *sorted(parent.iterdir())):
                # Unlike Path's methods, those of os.path do not raise for an invalid name.
                if any(os.path.isfile(directory / name) for name in file_names):  # noqa: PTH113
                    paths.append(directory)
    return list(dict.fromkeys(path.resolve() for path in paths if os.path.exists(path)))  # noqa: PTH110


def _locate_names(embeddings: Embeddings, names: dict[int, str]) -> list[Location]:
    """The name of a whole file matches each of its tiles."""
    indices = defaultdict(list)
    for index, name in enumerate(embeddings.names):
        for key in {format_cell(name), format_cell(name.rpartition("#x")[0])}:
            indices[key].append(index)
    return [(row, embeddings, index) for row, name in names.items() for index in indices.get(format_cell(name), ())]


def _locate_in_path(embedder: Embedder, path: Path, options: ReadOptions, rows: Rows) -> list[Location]:
    if is_embedding_file(path):
        embeddings = embedder.load_or_embed(path, DEFAULT_READ_OPTIONS)
        return _locate_names(embeddings, _find_current_names(embeddings, rows))
    # --labels none also overrides the globs that the source was last prepared with.
    options = DEFAULT_READ_OPTIONS if is_prepared_dataset(path) else options._replace(labels=NONE, groups=None)
    try:
        names = _find_current_names(ImageSource(embedder.model, path, options), rows)
    except UsageError:  # `path` no longer holds images
        return []
    return _locate_names(embedder.load_or_embed(path, options, set(names.values())), names) if names else []


def locate_selected_images(
    embedder: Embedder,
    source: Embeddings,
    options: ReadOptions,
    table: Path,
    selection: Selection,
    rows: Collection[int],
) -> list[Location]:
    """Find the image of each of `rows`, in `source` or where it was selected. `options` has no globs or labels."""
    names, checksums = selection.names.cells, selection.checksums
    rows_by_source: dict[tuple[str, int], Rows] = defaultdict(dict)
    for row in filter(checksums.__getitem__, rows):
        tile_size = parse_tile(selection.tile_sizes[row] or None) or 0
        rows_by_source[selection.sources[row], tile_size][row] = names[row], checksums[row]
    source_tile_size = source.image_source.read_options.tile if source.image_source else None
    locations: list[Location] = []
    for (recorded_source, tile_size), pending in rows_by_source.items():
        if tile_size in (0, source_tile_size):  # tiles of another size have the same names
            locations += _locate_names(source, _find_current_names(source, pending))
        for path in _list_candidate_sources(recorded_source, table, [name for name, _ in pending.values()]):
            unlocated = {row: pending[row] for row in sorted(pending.keys() - {row for row, _, _ in locations})}
            if unlocated and (matches := _locate_in_path(embedder, path, options._replace(tile=tile_size), unlocated)):
                logger.info(f"{len(matches):,} labelled image(s) of {table.name} are read from {path}")
                locations += matches
    # A row that the user added has no checksum. Its name is trusted if all other rows match `source` by name.
    is_unchanged = (images is source and format_cell(source.names[i]) == names[row] for row, images, i in locations)
    if locations and all(is_unchanged):
        locations += _locate_names(source, {row: names[row] for row in rows if not checksums[row]})
    if missing := sorted(set(rows) - {row for row, _, _ in locations}):
        example = f"{names[missing[0]]!r} from {selection.sources[missing[0]] or 'its source'}"
        if not locations:
            raise UsageError(
                f"no image has a checksum of {table.name}, such as that of {example}: "
                "if the images have moved, write their directory in the column `source`"
            )
        logger.warning(f"{len(missing):,} row(s) of {table.name} match no image, such as {example}")
    return locations
