"""Selects the column of a table that names the images."""

from collections.abc import Callable, Sequence

from fastssl_pipelines.sources.annotations.columns import FILE_WORDS, ID_WORDS, LABEL_WORDS, Column
from fastssl_pipelines.sources.annotations.matching.paths import split_extension
from fastssl_pipelines.sources.name_parsing import MASK_WORDS, is_group_column, make_word_set
from fastssl_pipelines.utils.errors import UsageError

SAMPLED_ROW_COUNT = 5000
URL_WORDS = make_word_set("url link original source")  # these columns give provenance, and the file may be named by id
FindCandidates = Callable[[Sequence[str]], list[list[int]]]


def _is_path_column(column: Column) -> bool:
    sample = list(filter(None, column.cells[:: 1 + len(column.cells) // 100]))
    return 2 * sum(bool(split_extension(cell)[1]) for cell in sample) > len(sample)


def _rank_columns(columns: list[Column]) -> list[list[Column]]:
    """Return tiers of columns, the most likely first. Row indices resemble stems, so they are last."""
    candidates = [column for column in columns if not column.has_any_word(LABEL_WORDS | MASK_WORDS)]
    paths = [column for column in candidates if _is_path_column(column)]
    local_paths = [column for column in paths if not column.has_any_word(URL_WORDS)]
    if any(column.has_any_word(FILE_WORDS) or column.name.isdecimal() for column in local_paths):
        # A numeric id matches numbered files by coincidence, so it cannot replace paths that match nothing.
        candidates = [column for column in candidates if not column.is_integer]
    ids = [column for column in candidates if column.has_any_word(ID_WORDS)]
    return [
        [column for column in local_paths if column.has_any_word(FILE_WORDS)],
        [column for column in candidates if column.has_any_word(FILE_WORDS) and not column.is_integer],
        local_paths,
        [column for column in candidates if column.has_any_word(FILE_WORDS)],
        [column for column in candidates if not column.is_integer and 2 * len(column.values) > len(column.cells)],
        [column for column in ids if not is_group_column(column.name)],
        ids,
        [column for column in candidates if column.name and column.values][:1],
        candidates[:1],
    ]


def _check_agreement(table: str, columns: Sequence[Column], matches: Sequence[list[list[int]]], step: int) -> None:
    for index, (files, other_files) in enumerate(zip(*matches, strict=True)):
        if files and other_files and set(files).isdisjoint(other_files):
            first, second = (f"{column.cells[index * step]!r} in the column {column.name}" for column in columns)
            raise UsageError(f"a row of {table} names two images, {first} and {second}: remove one of these columns")


def select_image_column(columns: list[Column], table: str, find_candidates: FindCandidates) -> Column | None:
    """Return the column of the first tier that matches most images. Raise UsageError if a similar one disagrees."""
    tiers = _rank_columns(columns)
    # A sample decides, unless nearly all of the table's images are missing.
    for step in dict.fromkeys([1 + len(columns[0].cells) // SAMPLED_ROW_COUNT, 1]):
        for tier in tiers:
            matches = [find_candidates(column.cells[::step]) for column in tier]
            counts = [len({files[0] for files in rows if files}) for rows in matches]
            if any(counts):
                best = counts.index(max(counts))
                for index, count in enumerate(counts):
                    if index != best and 10 * count >= 9 * counts[best]:
                        _check_agreement(table, (tier[best], tier[index]), (matches[best], matches[index]), step)
                return tier[best]
    return None
