"""Merges the splits of several tables into one split for each image."""

import re
from collections import defaultdict

from fastssl_pipelines.utils.errors import format_truncated_list

DIGITS = re.compile(r"\d+")


def get_split_priority(split: str | None) -> int:
    """If an image is assigned two splits, the higher priority applies, so that an evaluation image never trains."""
    return (None, "train", "val", "test").index(split)


def _parse_fold_id(table_path: str) -> tuple[int, ...]:
    return tuple(map(int, DIGITS.findall(table_path)))


class SplitMerger:
    def __init__(self) -> None:
        self.splits_by_table: dict[str, dict[int, str]] = {}

    def add_table(self, path: str, files: list[int | None], splits: list[str | None]) -> None:
        file_splits = self.splits_by_table.get(path, {})  # tables outside the source may share a file name
        for file, split in zip(files, splits, strict=True):
            if file is not None and split and get_split_priority(split) > get_split_priority(file_splits.get(file)):
                file_splits[file] = split
        if file_splits:
            self.splits_by_table[path] = file_splits

    def _find_fold_tables(self) -> list[str]:
        """Return the tables whose paths differ only by a number, if one fold trains on images that another tests."""
        families = defaultdict(list)
        for path in self.splits_by_table:
            families[DIGITS.sub("#", path)].append(path)
        numbered = [path for family in families.values() if len(family) > 1 for path in family]
        train_files: dict[tuple[int, ...], set[int]] = defaultdict(set)
        test_files: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for path in numbered:
            for file, split in self.splits_by_table[path].items():
                (train_files if split == "train" else test_files)[_parse_fold_id(path)].add(file)
        tested = set().union(*test_files.values())
        return numbered if any((files - test_files[fold]) & tested for fold, files in train_files.items()) else []

    def merge_tables(self, explicit_paths: list[str], notes: list[str]) -> dict[int, tuple[str, str]]:
        """Return each file's split and table. Of several folds, those of `explicit_paths` or else the first apply."""
        unused = set()
        if folds := self._find_fold_tables():
            fold_ids = {_parse_fold_id(path) for path in folds if path in explicit_paths}
            fold_ids = fold_ids or {min(map(_parse_fold_id, folds))}
            unused = {path for path in folds if _parse_fold_id(path) not in fold_ids}
            names = format_truncated_list([path for path in folds if path not in unused])
            notes.append(f"Using the fold of {names}: for another fold, pass one of its tables as --labels")
        merged: dict[int, tuple[str, str]] = {}
        for path, splits in self.splits_by_table.items():
            values = {split: (split, path) for split in set(splits.values())}  # shared tuples save memory
            for file, split in () if path in unused else splits.items():
                if file not in merged or get_split_priority(split) > get_split_priority(merged[file][0]):
                    merged[file] = values[split]
        return merged
