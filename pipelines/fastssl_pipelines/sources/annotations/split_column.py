"""Selects the column of a table that holds the splits, and maps its values to split names."""

from fastssl_pipelines.sources import name_parsing
from fastssl_pipelines.sources.annotations.columns import LABEL_WORDS, Column
from fastssl_pipelines.sources.annotations.discovery import get_stem
from fastssl_pipelines.sources.name_parsing import parse_split, parse_split_cell, split_words
from fastssl_pipelines.utils.errors import UsageError

UNASSIGNED = "UNASSIGNED"  # AutoML's value for a row without a split
TRUE_VALUES = ("true", "yes", "1")
BOOLEAN_VALUES = {*TRUE_VALUES, "false", "no", "0"}
SplitMap = dict[str, str | None]


def _map_split_codes(column: Column, path: str, train_value: str | None) -> SplitMap:
    """Only the codes 0, 1 and 2 have a conventional order. With just 0 and 1, either may denote training."""
    values = sorted(column.values)
    is_conventional = "2" in values and set(values) <= set("012") and 2 * column.cells.count("0") > len(column.cells)
    if train_value is None and is_conventional:
        train_value = "0"
    if train_value not in values:
        flags = " or ".join(f"--labels '{path}:train={value}'" for value in values)
        raise UsageError(f"the training split is ambiguous among {' and '.join(values)} in {path}: pass {flags}")
    *others, last = (value for value in values if value != train_value)
    return {str(train_value): "train", last: "test", **dict.fromkeys(others, "val")}


def _map_values_to_splits(column: Column, path: str, is_only_column: bool, train_value: str | None) -> SplitMap:
    values, words, stem = sorted(column.values), split_words(column.name), get_stem(path)
    is_boolean = {value.lower() for value in values} <= BOOLEAN_VALUES
    is_label_table = is_only_column and not LABEL_WORDS.isdisjoint(split_words(stem))
    is_split_table = is_only_column and not is_label_table and name_parsing.is_multi_split_name(stem)
    flag_split = parse_split(column.name) if words[:1] == ["is"] else None  # as in fastai's `is_valid`
    if flag_split and is_boolean and not (flag_split == "val" and is_only_column and not is_split_table):
        other_split = "test" if flag_split == "train" else "train"
        return {value: flag_split if value.lower() in TRUE_VALUES else other_split for value in values}
    has_split_name = name_parsing.is_split_column(column.name)
    if not has_split_name and column.has_any_word(LABEL_WORDS):
        return {}
    # -1 is not a code: Pascal VOC's train_test.txt uses it for test images without the class `train`.
    has_codes = len(values) in (2, 3) and (all(map(str.isdecimal, values)) or is_boolean)
    if has_codes and ("split" in words or "partition" in words or is_split_table):
        return _map_split_codes(column, path, train_value)
    if has_split_name:
        return {value: parse_split_cell(value, column.name, path) for value in values}
    values = [value for value in values if value != UNASSIGNED]
    splits = {value: parse_split(value) for value in values[:4]}
    if is_split_table and {"val", "test"}.intersection(splits.values()):
        return {value: parse_split_cell(value, "split", path) for value in values}
    has_only_split_names = len(values) in (2, 3) and all(splits.values()) and "train" in splits.values()
    return splits if has_only_split_names and not is_label_table else {}


def find_split_column(
    columns: list[Column], path: str, train_value: str | None
) -> tuple[Column, list[str | None]] | None:
    """Return the split column among the non-image `columns` of the table at `path`, and each row's split."""
    for column in columns:
        splits = _map_values_to_splits(column, path, len(columns) == 1, train_value)
        if any(splits.values()):
            return column, [splits.get(cell) for cell in column.cells]
    return None
