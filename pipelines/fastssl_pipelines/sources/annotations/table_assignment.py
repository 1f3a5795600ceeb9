"""Decides which of several sources each --labels table describes, since file names may recur between sources."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path, PureWindowsPath

from fastssl_pipelines.sources.annotations.discovery import get_stem, locate_explicit_table
from fastssl_pipelines.sources.annotations.matching.matcher import normalize_tokens
from fastssl_pipelines.sources.annotations.table import Table, TableLoader
from fastssl_pipelines.sources.file_types import TABLES
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.name_parsing import strip_archive_suffix
from fastssl_pipelines.utils.errors import UsageError


def _load_matching_tables(listings: Mapping[str, Listing], argument: str) -> dict[str, Table]:
    """Return the table as each source reads it alone, for the sources in which a row matches."""
    tables, errors = {}, []
    for name, listing in listings.items():
        try:
            with closing(listing):
                loader = TableLoader(listing, list(listing.select_files(TABLES)), [], for_labeled_samples=False)
                if (table := loader.load_table(locate_explicit_table(listing, argument))) and any(table.matches):
                    tables[name] = table
        except UsageError as error:
            errors.append(error)
    if tables:
        return tables
    if errors:
        raise errors[0]
    raise UsageError(f"no row of {argument} names an image file of any source: expected a column of image paths")


def _is_inside_source(table: Table, listing: Listing) -> bool:
    directory = table.spec.disk_directory
    return directory is None or (not listing.archive_name and directory.is_relative_to(listing.root))


def _find_shared_row(tables: Mapping[str, Table]) -> int | None:
    """Return a row that matches in two sources. Rows with a checksum identify an image, so they do not count."""
    counts = Counter(
        (table.spec.entry.location, row)
        for table in tables.values()
        for row, files in enumerate(() if table.checksum_matches else table.matches)
        if files
    )
    return next((row for (_, row), count in counts.items() if count > 1), None)


def _check_prepared_sources(tables: Mapping[str, Table], prepared_stems: Mapping[str, set[str]], argument: str) -> None:
    """Raise if a row may name an image of a prepared source, to which no table applies."""
    name, table = next(iter(tables.items()))
    cells = [cell for cell, files in zip(table.images.cells, table.matches, strict=True) if files]
    for prepared_name, stems in prepared_stems.items():
        if cell := next((cell for cell in cells if PureWindowsPath(cell).stem in stems), None):
            raise UsageError(
                f"{cell!r} in {argument} may be in {name} or {prepared_name}, which is prepared already: "
                f"start its paths with {name}/, or pass the source of {prepared_name}"
            )


def _select_sources(
    listings: Mapping[str, Listing], prepared_stems: Mapping[str, set[str]], argument: str
) -> list[str]:
    tables = _load_matching_tables(listings, argument)

    def is_named_by_rows(name: str, table: Table) -> bool:
        return any(f"/{strip_archive_suffix(name)}/" in "/" + cell.replace("\\", "/") for cell in table.images.cells)

    def is_named_by_stem(name: str, table: Table) -> bool:
        tokens = normalize_tokens(strip_archive_suffix(name.partition("/")[0]))
        return tokens in normalize_tokens(get_stem(table.path))

    tests: list[Callable[[str, Table], bool]] = [
        is_named_by_rows,
        lambda name, table: _is_inside_source(table, listings[name]),
        is_named_by_stem,
    ]
    if not any(table.checksum_matches for table in tables.values()):
        for test in tests:
            if selected := {name: table for name, table in tables.items() if test(name, table)}:
                tables = selected
                break
        else:
            _check_prepared_sources(tables, prepared_stems, argument)
    if _find_shared_row(tables) is not None:  # as for week1/labels.csv beside week1/images
        depths = {
            name: len(Path(os.path.commonpath([table.spec.disk_directory or "/", listings[name].root])).parts)
            for name, table in tables.items()
        }
        beside = {name for name, table in tables.items() if depths[name] == max(depths.values())}
        tables = {name: tables[name] for name in beside} if len(beside) == 1 else tables
    if (row := _find_shared_row(tables)) is not None:
        names = [name for name, table in tables.items() if any(table.matches[row : row + 1])]
        raise UsageError(
            f"{tables[names[0]].images.cells[row]!r} in {argument} may be in {names[0]} or {names[1]}: "
            f"start its paths with {names[0]}/ or {names[1]}/, or move the table into its source"
        )
    return list(tables)


def assign_tables(
    listings: Mapping[str, Listing], prepared_stems: Mapping[str, set[str]], arguments: Sequence[str]
) -> dict[str, list[str]]:
    """Return the --labels `arguments` for each source.

    Args:
        listings: The files of each source, by the distinct suffix of its path.
        prepared_stems: The file stems of the images of each prepared source, by the same key.
    """
    assigned: dict[str, list[str]] = {name: [] for name in listings}
    for argument in arguments:
        for name in _select_sources(listings, prepared_stems, argument):
            assigned[name].append(argument)
    return assigned
