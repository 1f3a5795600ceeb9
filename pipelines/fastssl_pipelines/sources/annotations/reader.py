"""Combines the labels, splits and groups of a source's tables.

The --labels tables take precedence over tables with standard names, such as `labels.csv` and `train.txt`. Any other
table contributes splits and groups, and its labels are a fallback.
"""

from collections import defaultdict
from functools import cache

from fastssl_pipelines.sources.annotations import discovery
from fastssl_pipelines.sources.annotations.columns import Column
from fastssl_pipelines.sources.annotations.discovery import TableSpec, get_stem, is_standard_table, parse_table_split
from fastssl_pipelines.sources.annotations.group_columns import GroupColumns
from fastssl_pipelines.sources.annotations.label_column import LabelColumnSelector, is_class_list
from fastssl_pipelines.sources.annotations.result import TableAnnotations
from fastssl_pipelines.sources.annotations.split_column import find_split_column
from fastssl_pipelines.sources.annotations.split_merging import SplitMerger
from fastssl_pipelines.sources.annotations.table import Table, TableLoader
from fastssl_pipelines.sources.file_types import IMAGE_INDEX_FILE, TABLES, get_suffix
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.name_parsing import get_non_split_words, has_split_word, parse_split
from fastssl_pipelines.sources.read_options import FROM_DIRECTORIES, NONE, ReadOptions
from fastssl_pipelines.sources.samples import Label, parse_label
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.spreadsheets import normalize_spellings

UNUSED_TABLE = "a table that --labels does not name"


def _get_family(table_path: str) -> tuple[str, ...]:
    """Return a key that is equal for the tables of different splits, such as pets_train.csv and pets_test.csv."""
    return get_non_split_words(get_stem(table_path))


class AnnotationReader:
    """Accumulates tables in `annotations`. See `TableLoader` for `for_labeled_samples`."""

    def __init__(
        self, listing: Listing, table_files: list[int], group_column: str | None, for_labeled_samples: bool = False
    ) -> None:
        self.listing = listing
        self.annotations = TableAnnotations()
        self.loader = TableLoader(listing, table_files, self.annotations.notes, for_labeled_samples)
        self.label_selector = LabelColumnSelector(self.annotations, group_column)
        self.group_columns = GroupColumns(group_column)
        self.split_merger = SplitMerger()
        self.reads_labels = True
        self._explicit_label_paths: list[str] = []
        self._conflicting_files: set[int] = set()  # those with several labels in the --labels tables
        self._has_explicit_splits = False
        self._fallbacks: dict[tuple[str, ...], list[tuple[Table, Column, list[int | None]]]] = defaultdict(list)
        self._directory_names = {name for directory in listing.directories for name in directory.path.split("/")}

    def _extract_splits(self, table: Table) -> bool:
        """Set `table.splits`. Return whether they come from a column, which is then removed from `table.columns`."""
        columns = [column for column in table.columns if column.name != table.spec.column]
        if result := find_split_column(columns, table.path, table.spec.train_value):
            split_column, table.splits = result
            table.columns = [column for column in table.columns if column is not split_column]
        elif not is_standard_table(table.path) and get_stem(table.path) in self._directory_names:
            table.splits = [None] * len(table.splits)  # test_tube.txt describes test_tube/, which may be a class
        return result is not None

    def _add_groups(self, table: Table, labels: Column | None = None) -> None:
        """An ambiguous row assigns its key to every candidate file, which can only keep more images together."""
        for column in self.group_columns.filter_columns([column for column in table.columns if column is not labels]):
            self.group_columns.add_column(table.path, column, map(self.loader.remove_skipped, table.matches))
            self.loader.used_paths.add(table.path)

    def _add_labels(self, table: Table, column: Column, files: list[int | None]) -> None:
        annotations, path, cells = self.annotations, table.path, column.cells
        if table.checksum_matches:  # the labels of a `select` table are typed by hand
            spellings = normalize_spellings(cells, annotations.notes.append)
            cells = [spellings[cell] for cell in cells]
        parse_cell = cache(parse_label)
        labels: dict[int, Label] = {}
        conflicts = set()
        for file, cell in zip(files, cells, strict=True):
            if file is not None and (label := parse_cell(cell)) and labels.setdefault(file, label) != label:
                conflicts.add(file)
        if conflicts:
            annotations.notes.append(f"{len(conflicts):,} image(s) have no label, since {path} assigns them several")
        if table.spec.is_explicit:
            if disputed := {file for file, label in labels.items() if annotations.labels.get(file, label) != label}:
                tables = f"{path} and {' or '.join(annotations.label_tables[:3])}"
                annotations.notes.append(f"{len(disputed):,} image(s) have no label, since {tables} disagree")
            self._conflicting_files |= conflicts | disputed
            for file in conflicts | disputed:
                annotations.labels.pop(file, None)
            conflicts = self._conflicting_files
        may_conflict = self.label_selector.explicit_name is None
        for file, label in labels.items():
            if file not in conflicts and annotations.labels.setdefault(file, label) != label and may_conflict:
                annotations.ambiguities.append(
                    f"{path} and {' or '.join(annotations.label_tables[:3])} disagree on "
                    f"{self.listing.get_path(file)}: pass one of them as --labels"
                )
                break
        annotations.label_tables.append(path)

    def _read_primary_table(self, table: Table) -> None:
        """Add the labels, splits and groups of the --labels table or of a table with a standard name."""
        spec, named_split = table.spec, parse_table_split(table.path)
        has_split_column = self._extract_splits(table)
        has_only_splits = any(table.splits) and not table.columns and spec.column is None
        labels = self.label_selector.select_column(table) if self.reads_labels and not has_only_splits else None
        self._add_groups(table, labels)
        if named_split == "train":
            self.label_selector.rejected_names |= {column.name for column in table.columns if column is not labels}
        if spec.is_explicit:
            self._has_explicit_splits |= has_split_column and len(set(table.splits) - {None}) > 1
            if labels:
                self.label_selector.explicit_name = labels.name
                self._explicit_label_paths.append(table.path)
                self.annotations.is_explicit = True
        elif labels and is_class_list(table, labels):
            self.annotations.notes.append(f"Left out {table.path}, which lists class names and not image labels")
            return
        if labels or any(table.splits):
            files = self.loader.resolve_files(table, labels)
            self.split_merger.add_table(table.path, files, table.splits)
            if labels:
                self._add_labels(table, labels, files)

    def _check_evaluation_size(self, path: str, files: list[int | None]) -> None:
        """Without any sign of a training split, `valid_ids.txt` may as well list the images that are not corrupt."""
        has_train_split = any("train" in splits.values() for splits in self.split_merger.splits_by_table.values())
        has_train_split = has_train_split or any(map(parse_split, self._directory_names))
        image_count = len(self.loader.matcher.files)
        if not has_train_split and image_count / 2 < len(set(files) - {None}) < image_count:
            raise UsageError(f"{path} would exclude most images from training: to confirm, pass --labels '{path}'")

    def _read_secondary_table(self, spec: TableSpec) -> None:
        """Add the splits and groups of a table that may be unrelated, and keep its labels as a fallback."""
        try:
            table = self.loader.load_table(spec)
        except UsageError:
            if has_split_word(get_stem(spec.path)) and not self._has_explicit_splits:
                raise
            return
        if table is None or table.images.may_match_by_chance:
            return
        if self._has_explicit_splits:
            self._add_groups(table)
            return
        has_split_column = self._extract_splits(table)
        self._add_groups(table)
        labels = self.label_selector.select_fallback_column(table, has_split_column, log_lists=self.reads_labels)
        if any(table.splits):
            files = self.loader.resolve_files(table, labels)
            if "train" not in table.splits:
                self._check_evaluation_size(table.path, files)
            self.split_merger.add_table(table.path, files, table.splits)
        elif labels:
            files = [matches[0] if len(matches) == 1 else None for matches in table.matches]
        if labels:
            self._fallbacks[_get_family(table.path)].append((table, labels, files))

    def _is_primary_table(self, path: str) -> bool:
        """If the --labels tables have labels, only their counterparts for the other splits may add more."""
        if not (explicit_paths := self._explicit_label_paths):
            return is_standard_table(path)
        is_other_split = parse_table_split(path) not in (None, *map(parse_table_split, explicit_paths))
        return is_other_split and (is_standard_table(path) or _get_family(path) in map(_get_family, explicit_paths))

    def read_explicit_tables(self, specs: list[TableSpec]) -> None:
        """Each table selects its own label column."""
        label_name = None
        for spec in specs:
            self.label_selector.explicit_name = None
            self.read_explicit_table(spec)
            label_name = self.label_selector.explicit_name if label_name is None else label_name
        self.label_selector.explicit_name = label_name
        if paths := self._explicit_label_paths:  # only a table of one split needs the others' labels
            self.reads_labels = any(map(parse_table_split, paths))

    def read_explicit_table(self, spec: TableSpec) -> None:
        self.loader.used_paths.add(spec.path)
        if (table := self.loader.load_table(spec)) is None:
            raise UsageError(
                f"no row of {spec.path} names an image of the source: expected a column of paths such as "
                f"{self.listing.get_path(self.loader.matcher.files[0])!r}, whose directories agree with the images'"
            )
        self._read_primary_table(table)
        if spec.train_value is not None and spec.path not in self.split_merger.splits_by_table:
            raise UsageError(f"{spec.path} has no column of numbered splits: name one `split`, or remove :train=")

    def read_discovered_table(self, spec: TableSpec) -> None:
        try:
            if self._is_primary_table(spec.path):
                self.loader.used_paths.add(spec.path)
                if table := self.loader.load_table(spec, log_unmatched=True):
                    self._read_primary_table(table)
            else:
                self._read_secondary_table(spec)
        except UsageError as error:
            self.annotations.ambiguities.append(f"{error}, or skip the table with --exclude")

    def apply_fallback_labels(self) -> None:
        """Use the labels of the only family of secondary tables that covers most images."""
        families = []
        for tables in self._fallbacks.values():
            if 2 * len({file for _, _, files in tables for file in files} - {None}) > len(self.loader.matcher.files):
                families.append(tables)
        if len(families) > 1:
            flags = " or ".join(f"--labels '{tables[0][0].path}'" for tables in families[:4])
            self.annotations.label_ambiguities.append(f"several tables may hold labels: pass {flags}, or --labels none")
        elif families:
            self.annotations.is_column_inferred = self.annotations.is_fallback = True
            for table, labels, files in families[0]:
                files = [None if file is None or self.listing.skip_reasons[file] else file for file in files]
                self._add_labels(table, labels, files)
                if not any(table.splits):  # otherwise `resolve_files` has logged them
                    self.annotations.notes += table.describe_unmatched_rows()


def read_tables(
    listing: Listing, labels: str | tuple[str, ...] | None, group_column: str | None = None
) -> TableAnnotations:
    """Read the --labels tables and the discovered tables, and mark the unused ones as skipped in `listing`.

    Args:
        listing: The source's files.
        labels: The value of --labels. Splits and groups are read even if it is `folders` or `none`.
        group_column: The column that --groups names, `none`, or None for the standard names.
    """
    explicit_specs = [
        discovery.locate_explicit_table(listing, argument) for argument in ReadOptions(labels).label_tables
    ]
    explicit_paths = [spec.path for spec in explicit_specs]
    table_files = discovery.discover_tables(listing, group_column)
    reader = AnnotationReader(listing, table_files, group_column)
    reader.reads_labels = labels not in (FROM_DIRECTORIES, NONE)
    annotations = reader.annotations
    reader.read_explicit_tables(explicit_specs)
    # Training tables are read first, because they determine the label column of the evaluation tables.
    for file in sorted(table_files, key=lambda file: parse_table_split(listing.names[file]) in ("val", "test")):
        if listing.get_path(file) not in explicit_paths and listing.names[file].lower() != IMAGE_INDEX_FILE:
            reader.read_discovered_table(TableSpec(listing.get_entry(file), listing.get_path(file)))
    if reader.reads_labels and not annotations.labels and not annotations.label_ambiguities:
        reader.apply_fallback_labels()
    annotations.splits = reader.split_merger.merge_tables(explicit_paths, annotations.notes)
    annotations.groups = reader.group_columns.build_keys(annotations.labels, annotations.notes)
    used_paths = {*reader.split_merger.splits_by_table, *annotations.label_tables, *reader.loader.used_paths}
    for file in listing.select_files(TABLES):
        if listing.get_path(file) in used_paths:
            continue
        if get_suffix(listing.names[file]) == "txt" and not is_standard_table(listing.names[file]):
            listing.kinds[file] = None  # it was classified as a table only by its name
        else:
            listing.skip_reasons[file] = UNUSED_TABLE
    return annotations
