"""Finds the header of a table, and transposes its rows into columns."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fastssl_pipelines.sources.annotations.parsing import NESTED_VALUE
from fastssl_pipelines.sources.name_parsing import make_word_set, split_words
from fastssl_pipelines.sources.samples import INTEGER_PATTERN
from fastssl_pipelines.utils.list_cells import find_list_value

FILE_WORDS = make_word_set("file filename fname path filepath image images img picture photo")
ID_WORDS = make_word_set("id name key stem")
LABEL_WORDS = make_word_set("label labels class classes classname category target")
HEADER_WORDS = FILE_WORDS | ID_WORDS | LABEL_WORDS | {"split"}
DECIMAL_PATTERN = re.compile(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?", re.IGNORECASE)


class Column(NamedTuple):
    name: str  # the 1-based position if the table has no header
    cells: list[str]

    @property
    def values(self) -> set[str]:
        return set(self.cells) - {""}

    @property
    def is_integer(self) -> bool:
        return all(map(INTEGER_PATTERN.fullmatch, self.values))

    @property
    def has_repeated_values(self) -> bool:
        """Whether each value occurs twice on average, as classes do and captions or run-length masks do not."""
        return 2 * len(self.values) <= len(self.cells) - self.cells.count("")

    @property
    def may_match_by_chance(self) -> bool:
        """Whether it holds integers that may be unrelated to the image stems they match, such as a log's epochs."""
        if not self.is_integer or self.has_any_word(FILE_WORDS | ID_WORDS):
            return False
        row_indices = ([str(start + row) for row in range(len(self.cells))] for start in (0, 1))
        return not self.name.isdecimal() or self.cells in row_indices

    @property
    def is_categorical(self) -> bool:
        values = self.values
        decimals = (float(value.replace(",", ".")) for value in values if DECIMAL_PATTERN.fullmatch(value))
        return bool(values) and all(map(float.is_integer, decimals)) and not self.find_list_example()

    def has_any_word(self, words: frozenset[str]) -> bool:
        return not words.isdisjoint(split_words(self.name))

    def find_list_example(self) -> str | None:
        """Return the text of a cell that holds several labels, if the column has one."""
        values = self.values
        return "[...]" if NESTED_VALUE in values else find_list_value(values)


def _is_header(row: list[str]) -> bool:
    names = (split_words(cell) for cell in row if not re.search(r"\d", cell))
    return any(words and HEADER_WORDS.issuperset(words) for words in names) and any(row[1:])  # a title has one cell


def _has_numbered_header(rows: list[list[str]]) -> bool:
    """pandas numbers unnamed columns from 0."""
    cells = rows[0][1:] if rows[0][0] == "" else rows[0]
    is_range = cells == list(map(str, range(len(cells))))
    return is_range and len(rows) > 1 and not INTEGER_PATTERN.fullmatch(rows[1][-len(cells)])


def _find_header_index(rows: list[list[str]], has_image_stem: Callable[[str], bool]) -> int | None:
    for index, row in enumerate(rows):
        if _is_header(row) or (index == 0 and _has_numbered_header(rows)):
            return index
        if any(map(has_image_stem, row)) and (any(row[1:]) or len(row) == 1):
            return next((previous for previous in range(index) if any(rows[previous][1:]) or len(row) == 1), None)
    return None


def _join_overflow(columns: list[Column]) -> list[Column]:
    """An unquoted list in the last column, as in `a.png,cat,dog`, continues in columns that have no name."""
    named_count = max((index + 1 for index, column in enumerate(columns) if column.name), default=len(columns))
    last, *overflow = columns[named_count - 1 :]
    if not overflow or overflow[0].values.isdisjoint(last.values):
        return columns
    rows = zip(last.cells, *(column.cells for column in overflow), strict=True)
    return [*columns[: named_count - 1], Column(last.name, ["|".join(filter(None, row)) for row in rows])]


def parse_columns(rows: list[list[str]], has_image_stem: Callable[[str], bool] = lambda _: False) -> list[Column]:
    """Return the columns, without title rows and repeated headers. `has_image_stem` detects the first data row."""
    if not rows:
        return []
    header = _find_header_index(rows, has_image_stem)
    names = rows[header] if header is not None else [str(index + 1) for index in range(len(rows[0]))]
    body = rows if header is None else [row for row in rows[header + 1 :] if row != names]
    return _join_overflow([Column(name, [row[index] for row in body]) for index, name in enumerate(names)])
