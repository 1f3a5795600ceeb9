"""Loads one table, and resolves its rows to image files."""

import posixpath
from dataclasses import dataclass
from functools import cached_property, partial

from fastssl_pipelines.sources.annotations import output_tables
from fastssl_pipelines.sources.annotations.columns import Column, parse_columns
from fastssl_pipelines.sources.annotations.discovery import TableSpec, parse_table_split
from fastssl_pipelines.sources.annotations.image_column import select_image_column
from fastssl_pipelines.sources.annotations.matching.matcher import Matcher
from fastssl_pipelines.sources.annotations.parsing import read_index, read_rows
from fastssl_pipelines.sources.file_types import IMAGE_INDEX_FILE
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.utils.errors import UsageError


@dataclass
class Table:
    """A table whose image column is identified. `columns` holds the remaining columns."""

    spec: TableSpec
    matcher: Matcher
    images: Column
    columns: list[Column]
    splits: list[str | None]
    checksum_matches: list[list[int]] | None = None  # set for a table that `select` wrote

    @property
    def path(self) -> str:
        return self.spec.path

    @cached_property
    def matches(self) -> list[list[int]]:
        """The candidate files of each row, including skipped ones. `splits` must be final."""
        return self.checksum_matches or self.matcher.match_cells(self.images.cells, self.spec, self.splits)

    def describe_unmatched_rows(self) -> list[str]:
        cells = [cell for cell, files in zip(self.images.cells, self.matches, strict=True) if not files]
        return [f"{len(cells):,} row(s) of {self.path} match no image, such as {cells[0]!r}"] if cells else []


class TableLoader:
    def __init__(self, listing: Listing, table_files: list[int], notes: list[str], for_labeled_samples: bool) -> None:
        """With `for_labeled_samples`, rows may name skipped images, and row i of a `select` table is file i."""
        self.listing = listing
        self.matcher = Matcher(listing)
        self.notes = notes
        self.for_labeled_samples = for_labeled_samples
        self.used_paths: set[str] = set()  # tables that are not reported as unused
        self._indexes: dict[str, dict[str, str]] = {}
        for file in table_files:
            if listing.names[file].lower() == IMAGE_INDEX_FILE and (index := read_index(listing.get_entry(file))):
                self._indexes[listing.get_directory(file).path] = index
                self.used_paths.add(listing.get_path(file))

    def load_table(self, spec: TableSpec, log_unmatched: bool = False) -> Table | None:
        """Return None if no column names the images, or if a table that is not explicit holds predictions."""
        columns = parse_columns(read_rows(spec.entry), self.matcher.has_image_stem)
        if not columns:
            return None
        if not spec.is_explicit and (command := output_tables.detect_writing_command(columns)):
            self.used_paths.add(spec.path)
            self.notes.append(
                f"Left out {spec.path}, which has the columns that `fastssl {command}` writes: "
                f"if its labels are correct, pass --labels '{spec.path}'"
            )
            return None
        row_count = len(columns[0].cells)
        make_table = partial(Table, spec, self.matcher, splits=[parse_table_split(spec.path)] * row_count)
        if selection := output_tables.parse_selection(columns):
            matches = [[row] for row in range(row_count)]
            if not self.for_labeled_samples:
                matches = output_tables.match_selection(selection, self.matcher)
            if spec.is_explicit and not any(matches):
                raise UsageError(
                    f"no row of {spec.path} has the checksum of a whole image of the source: it was selected from "
                    f"{max(selection.sources) or 'other images'}, and labels of tiles or pages require --labelled"
                )
            return make_table(selection.names, selection.other_columns, checksum_matches=matches)
        index = self._indexes.get(posixpath.dirname(spec.path))
        if index and columns[0].values <= index.keys():
            return make_table(Column("path", [index.get(cell, "") for cell in columns[0].cells]), columns[1:])
        if images := select_image_column(columns, spec.path, partial(self.matcher.find_candidates, spec=spec)):
            return make_table(images, [column for column in columns if column is not images])
        if log_unmatched:
            self.notes.append(f"All {row_count:,} row(s) of {spec.path} match no image")
        return None

    def remove_skipped(self, files: list[int]) -> list[int]:
        if self.for_labeled_samples and len(files) == 1:
            return files
        return [file for file in files if not self.listing.skip_reasons[file]]

    def resolve_files(self, table: Table, labels: Column | None) -> list[int | None]:
        """Return the file of each row, or None if it is missing or skipped. Raise UsageError if a row has several."""
        get_path = self.listing.get_path
        resolved = []
        for row, files in enumerate(map(self.remove_skipped, table.matches)):
            if len(files) > 1 and labels:  # each class directory may number its images from 1
                files = [file for file in files if labels.cells[row] in get_path(file).split("/")] or files
            if len(files) > 1:
                raise UsageError(
                    f"{table.images.cells[row]!r} in {table.path} may be {get_path(files[0])} or {get_path(files[1])}: "
                    "write paths in the table, or pass --labels folders or none"
                )
            resolved.append(files[0] if files else None)
        self.notes += table.describe_unmatched_rows()
        if skipped_count := resolved.count(None) - table.matches.count([]):
            self.notes.append(f"{skipped_count:,} row(s) of {table.path} name images that are left out")
        return resolved
