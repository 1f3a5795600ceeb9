"""Selects the column of a table that holds the labels."""

import posixpath

from fastssl_pipelines.sources.annotations.columns import LABEL_WORDS, Column
from fastssl_pipelines.sources.annotations.discovery import has_standard_name, parse_table_split
from fastssl_pipelines.sources.annotations.group_columns import has_group_values
from fastssl_pipelines.sources.annotations.result import TableAnnotations
from fastssl_pipelines.sources.annotations.table import Table
from fastssl_pipelines.sources.name_parsing import make_word_set, split_words
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.list_cells import encode_label_sets

# Columns with these words have repeated values too, but never hold classes.
NON_LABEL_WORDS = make_word_set(
    "text caption prompt description comment comments note notes url width height size date time license licence "
    "index unnamed fold annotator created updated"
)


def _decode_one_hot(columns: list[Column]) -> Column | None:
    """Return a column of class names if `columns` are binary, with at most one 1 in each row."""
    if len(columns) < 2 or any(not column.values <= {"0", "1", "0.0", "1.0"} for column in columns):
        return None
    rows = zip(*(column.cells for column in columns), strict=True)
    classes = [[column.name for column, cell in zip(columns, row, strict=True) if cell[:1] == "1"] for row in rows]
    if any(len(names) > 1 for names in classes):
        return None
    return Column("/".join(column.name for column in columns[:3]), list(map("".join, classes)))


def _filter_named_columns(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.has_any_word(LABEL_WORDS)]


def _find_candidates(columns: list[Column]) -> tuple[list[Column], bool]:
    """Return the possible label columns, and whether their headers identify them as such."""
    if named := _filter_named_columns(columns):
        named = [column for column in named if column.is_categorical]
        # Among equivalent columns such as `class_id` and `class_name`, names are more useful than integers.
        distinct_rows = set(zip(*(column.cells for column in named), strict=True))
        if named and all(len(set(column.cells)) == len(distinct_rows) for column in named):
            return [min(named, key=lambda column: column.is_integer)], True
        return [column for column in named if split_words(column.name) == ["label"]] or named, True
    others = [column for column in columns if column.name and not column.has_any_word(NON_LABEL_WORDS)]
    if one_hot := _decode_one_hot(others):
        return [one_hot], True
    others = [column for column in others if column.is_categorical]
    if len(others) > 1:
        others = [column for column in others if len(column.values) < len(column.cells)]
    if all(column.name.isdecimal() for column in others):  # without a header, integers may be box coordinates
        others = [column for column in others if not column.is_integer] or others
    return others, False


def is_class_list(table: Table, labels: Column) -> bool:
    """Whether the rows enumerate classes, as `0,cat` and `1,dog` do, whose indices match image stems by chance."""
    row_count = len(labels.cells)
    return table.images.is_integer and len(labels.values) == row_count and 1 < row_count <= len(table.matcher.files) / 3


class LabelColumnSelector:
    """Selects label columns consistently across a source's tables, and records its messages in `annotations`."""

    def __init__(self, annotations: TableAnnotations, group_column: str | None) -> None:
        self.annotations = annotations
        self.group_column = group_column
        self.explicit_name: str | None = None  # of the --labels table's label column, which other tables must share
        self.is_multi_label = False  # whether that column holds lists of labels
        self.rejected_names: set[str] = set()  # columns that are not labels in a training table

    def _has_class_values(self, table: Table, column: Column, column_count: int) -> bool:
        """Test a column when neither its name nor the table's has a label word."""
        has_unique_images = len(table.images.values) == len(table.images.cells)
        if not has_unique_images or not (has_standard_name(table.path) or column_count == 1):
            return False
        # A small test split may have one image per class. Classes that training lacks are removed later.
        if parse_table_split(table.path) in ("val", "test"):
            return column.name not in self.rejected_names
        return column.has_repeated_values

    def _report_lists(self, table: Table, columns: list[Column]) -> bool:
        """Return whether any of `columns` holds lists. Raise UsageError instead if `table` must provide labels."""
        for column in columns:
            if example := column.find_list_example():
                message = f"{table.path} has no labels, since its column {column.name} holds lists such as {example!r}"
                if table.spec.requires_labels:
                    fix = f"for several, pass --labels '{table.path}:multi={column.name}'"
                    raise UsageError(f"{message}: expected one class for each image, or {fix}")
                self.annotations.notes.append(message)
                return True
        return False

    def select_column(self, table: Table) -> Column | None:
        """Return the label column of the --labels table or of a table with a standard name."""
        self.is_multi_label |= table.spec.is_multi_label
        column = self._find_column(table)
        if column and self.is_multi_label:
            column = Column(column.name, encode_label_sets(column.cells))
            table.columns = [column if other.name == column.name else other for other in table.columns]
        return column

    def _find_column(self, table: Table) -> Column | None:
        spec, path = table.spec, table.path
        if self.explicit_name is not None:
            return next((column for column in table.columns if column.name == self.explicit_name), None)
        if spec.column is not None:
            if not (matches := [column for column in table.columns if column.name == spec.column]):
                names = ", ".join(column.name for column in table.columns)
                raise UsageError(f"{path} has no label column {spec.column!r}: expected one of {names}")
            self._report_lists(table, [] if spec.is_multi_label else matches[:1])
            return matches[0]
        columns = [column for column in table.columns if not has_group_values(column, self.group_column)]
        has_group_columns = len(columns) < len(table.columns)
        columns = [column for column in columns if not has_group_values(column, None)]
        if has_group_columns and not columns and not spec.is_explicit:
            return None
        candidates, is_named = _find_candidates(columns)
        is_inferred = not is_named and not spec.requires_labels
        name_words = split_words(posixpath.basename(path))
        if is_inferred and LABEL_WORDS.isdisjoint(name_words):
            candidates = [column for column in candidates if self._has_class_values(table, column, len(columns))]
        # A metadata table may describe anything, whereas the only candidate of any other table is its label column.
        if len(candidates) > 1 or (candidates and is_inferred and "metadata" in name_words):
            flags = " or ".join(f"--labels '{path}:{column.name}'" for column in candidates[:4])
            messages = self.annotations.label_ambiguities if is_inferred else self.annotations.ambiguities
            messages.append(f"the label column of {path} is ambiguous: pass {flags}, or --labels none")
        elif candidates:
            self.annotations.is_column_inferred |= is_inferred
            return candidates[0]
        elif not self._report_lists(table, columns if len(columns) == 1 else _filter_named_columns(columns)):
            if spec.requires_labels:
                raise UsageError(f"{path} has no column with one class for each image: pass {path}:COLUMN")
            self.annotations.notes.append(f"{path} has no labels: to use a column, pass --labels '{path}:COLUMN'")
        return None

    def select_fallback_column(self, table: Table, has_split_column: bool, log_lists: bool) -> Column | None:
        """Return the label column of a table with a nonstandard name, which needs a label word in its header."""
        named = _filter_named_columns(table.columns)
        candidates = _find_candidates(named)[0]
        if not candidates and log_lists:
            self._report_lists(table, named)
        if has_split_column and table.images.name.isdecimal():  # rows of SPLIT,FILE,LABEL without a header
            candidates = [column for column in _find_candidates(table.columns)[0] if column.has_repeated_values]
        return candidates[0] if len(candidates) == 1 and not is_class_list(table, candidates[0]) else None
