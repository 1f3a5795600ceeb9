"""Recognises the tables that `predict`, `similar` and `select` write, also after a spreadsheet has saved them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastssl_pipelines.decoding.band_stacks import BandFiles
from fastssl_pipelines.decoding.checksums import compute_checksum, parse_byte_count
from fastssl_pipelines.sources.annotations.columns import Column
from fastssl_pipelines.sources.annotations.matching.matcher import Matcher
from fastssl_pipelines.sources.listing import Listing

PREDICTION_HEADERS = {
    "predict": ("name", "label", "confidence"),
    "similar": ("name", "other", "similarity"),
    "anomalies": ("name", "is_anomaly", "score"),
}
NAME, LABEL, SOURCE, CHECKSUM, TILE = "name", "label", "source", "checksum", "tile"
SCORE = re.compile(r"-?[01]?([.,]\d+)?|\d+([.,]\d+)?(%|[eE]-\d+)")
PART_SUFFIX = re.compile(r"(#\d+|#t=\d+\.\d+)?(#x\d+,y\d+)?$")


def split_part_suffix(name: str) -> tuple[str, str]:
    """Split the sample name of a page, frame or tile, such as `a.tif#2#x0,y64`, into its file's name and the rest."""
    match = PART_SUFFIX.search(name) if "#" in name else None
    return (name[: match.start()], match[0]) if match else (name, "")


def detect_writing_command(columns: Sequence[Column]) -> str | None:
    """Return a key of PREDICTION_HEADERS if the table has that command's columns and scores."""
    by_name = {column.name: column for column in columns}
    for command, header in PREDICTION_HEADERS.items():
        if by_name.keys() >= set(header):
            scores = by_name[header[-1]].values
            if scores and all(map(SCORE.fullmatch, scores)):
                return command
    return None


class Selection(NamedTuple):
    """The columns of a table from `select`. A row that the user added has no checksum."""

    names: Column
    checksums: list[str]
    sources: list[str]
    tile_sizes: list[str]
    other_columns: list[Column]  # filled in by the user


def parse_selection(columns: Sequence[Column]) -> Selection | None:
    """Return None unless a column holds the checksums that `select` writes."""
    checksums = next((column for column in columns if any(map(parse_byte_count, column.cells[:100]))), None)
    by_name = {column.name.casefold(): column for column in columns}
    if checksums is None:
        return None
    names = by_name.get(NAME, columns[0])
    empty = Column("", [""] * len(names.cells))
    sources, tile_sizes = by_name.get(SOURCE, empty), by_name.get(TILE, empty)
    others = [column for column in columns if column.values and column not in (names, checksums, sources, tile_sizes)]
    cells = [cell if parse_byte_count(cell) else "" for cell in checksums.cells]
    return Selection(names, cells, sources.cells, tile_sizes.cells, others)


def _list_members(listing: Listing, file: int) -> list[int]:
    if file not in listing.band_files:
        return [file]
    return [member for member in listing.band_files[file].values() if member is not None]


def _compute_file_checksum(listing: Listing, file: int) -> str:
    members = enumerate(_list_members(listing, file))
    return compute_checksum(BandFiles({str(index): listing.read_payload(member) for index, member in members}))


def match_selection(selection: Selection, matcher: Matcher) -> list[list[int]]:
    """Return the files for each row: the named one if it has the row's checksum, or else the first that has.

    A row for a tile or page matches nothing, since a label of a file applies to all its parts.
    """
    listing = matcher.listing
    candidates = matcher.find_candidates(selection.names.cells)
    sizes = {file: sum(listing.sizes[member] for member in _list_members(listing, file)) for file in matcher.files}
    named = {file for files in candidates for file in files}
    files_by_checksum = defaultdict(list)
    for search_files in (named, sizes.keys() - named):
        missing_sizes = {parse_byte_count(value) for value in selection.checksums if value not in files_by_checksum}
        for file in sorted(file for file in search_files if sizes[file] in missing_sizes):
            files_by_checksum[_compute_file_checksum(listing, file)].append(file)
    matches = []
    for name, checksum, files in zip(selection.names.cells, selection.checksums, candidates, strict=True):
        duplicates = [] if split_part_suffix(name)[1] else files_by_checksum.get(checksum, [])
        matches.append([file for file in files if file in duplicates][:1] or duplicates[:1] if checksum else files)
    # Rows without a checksum are trusted only if the other rows confirm that this is their source.
    rows = list(zip(matches, selection.checksums, strict=True))
    is_source = any(checksum and files and files[0] in named for files, checksum in rows)
    return [files if checksum or is_source else [] for files, checksum in rows]
