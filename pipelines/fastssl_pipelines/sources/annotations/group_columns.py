"""Group keys from table columns such as `patient_id`."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from fastssl_pipelines.sources import name_parsing
from fastssl_pipelines.sources.annotations.columns import Column
from fastssl_pipelines.sources.name_parsing import MISSING_VALUES, is_group_column, split_words
from fastssl_pipelines.sources.read_options import NONE
from fastssl_pipelines.sources.samples import INTEGER_PATTERN, Label

ENTITY_WORDS = name_parsing.SUBJECT_WORDS | name_parsing.RECORDING_WORDS | {"case", "scene", "group"}
PERSON_WORDS = ("patient", "subject", "participant", "person", "donor", "case")
MIN_NUMBERED_GROUP_COUNT = 10  # fewer plain numbers in a column such as `lesion` are flags or grades
ID_SUFFIX = re.compile(r"(instance)?(uu?id|id|identifier|idx|index|number|num|no|nr)$")
Values = dict[int, set[str]]  # the values of one column, by file index


def _normalize_name(column_name: str) -> str:
    """Return the same text for `Patient ID` and `patient_id`."""
    return re.sub(r"[\W_]+", "", column_name.casefold())


def is_group_candidate(column_name: str, group_column: str | None) -> bool:
    """Whether a column of this name is `group_column` or, if that is None, may have a standard group name."""
    if group_column is not None:
        return group_column != NONE and _normalize_name(column_name) == _normalize_name(group_column)
    return is_group_column(column_name) or ID_SUFFIX.sub("", "".join(split_words(column_name))) in ENTITY_WORDS


def has_group_values(column: Column, group_column: str | None) -> bool:
    """A bare name such as `scene` or `lesion` may denote categories, so its values must look like identifiers."""
    if not is_group_candidate(column.name, group_column):
        return False
    if group_column or is_group_column(column.name) or ID_SUFFIX.search("".join(split_words(column.name))):
        return True
    values = {value for value in column.values if value.casefold() not in MISSING_VALUES}
    if all(map(INTEGER_PATTERN.fullmatch, values)):
        return len(values) >= MIN_NUMBERED_GROUP_COUNT
    return split_words(column.name) != ["group"] and all(re.search(r"\d", value) for value in values)


def has_one_group_per_class(pairs: Iterable[tuple[Label, Hashable]]) -> bool:
    """Whether most classes in the (label, group) `pairs` have a single group, which could not be held out."""
    group_counts = Counter(label for label, _ in set(pairs))
    return 2 * sum(count == 1 for count in group_counts.values()) > len(group_counts)


def _is_reused_across_groups(values: Values, outer_values: Values) -> bool:
    """Whether most rows have a value that several outer groups share, as `study` 1 of each patient is."""
    owners: dict[str, set[str]] = defaultdict(set)
    files = values.keys() & outer_values.keys()
    for file in files:
        for value in values[file]:
            owners[value] |= outer_values[file]
    return 2 * sum(any(len(owners[value]) > 1 for value in values[file]) for file in files) > len(files)


class GroupColumns:
    """Collects the group columns of all tables of a source."""

    def __init__(self, group_column: str | None) -> None:
        """`group_column` is a column name, `none`, or None for the standard names."""
        self.group_column = group_column
        self._spellings: dict[str, str] = {}
        self._values: dict[str, Values] = defaultdict(lambda: defaultdict(set))
        self._first_tables: dict[str, str] = {}

    def filter_columns(self, columns: Sequence[Column]) -> list[Column]:
        return [column for column in columns if has_group_values(column, self.group_column)]

    def add_column(self, table: str, column: Column, files_by_row: Iterable[Sequence[int]]) -> None:
        name = self._spellings.setdefault(_normalize_name(column.name), column.name)
        self._first_tables.setdefault(name, table)
        for files, cell in zip(files_by_row, column.cells, strict=True):
            if cell.casefold() not in MISSING_VALUES:
                for file in files:
                    self._values[name][file].add(re.sub(r"^(\d+)\.0+$", r"\1", cell))

    def _select_names(self, labels: Mapping[int, Label]) -> list[str]:
        if self.group_column:
            return list(self._values)
        names = []
        for name, values in self._values.items():
            pairs = ((labels[file], value) for file in values.keys() & labels.keys() for value in values[file])
            if len(set().union(*values.values())) > 1 and not has_one_group_per_class(pairs):
                names.append(name)
        person = next((name for word in PERSON_WORDS for name in names if _normalize_name(name).startswith(word)), None)
        return [
            name
            for name in names
            if person in (None, name) or not _is_reused_across_groups(self._values[name], self._values[str(person)])
        ]

    def build_keys(self, labels: Mapping[int, Label], notes: list[str]) -> dict[int, tuple[str, ...]]:
        """Return the group keys by file index, and append the columns that provide them to `notes`."""
        keys: dict[int, tuple[str, ...]] = {}
        for name in self._select_names(labels):
            values = self._values[name]
            for file, file_values in values.items():
                keys[file] = (*keys.get(file, ()), *(f"{name}={value}" for value in sorted(file_values)))
            group_count = len(set().union(*values.values()))
            notes.append(f"Groups are from the column {name} of {self._first_tables[name]} ({group_count:,} values)")
        return keys
