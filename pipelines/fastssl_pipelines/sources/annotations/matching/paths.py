"""Normalises the paths of rows and files for comparison."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from fastssl_pipelines.sources.file_types import IMAGES, KIND_BY_SUFFIX, VIDEOS, is_volume_name
from fastssl_pipelines.sources.name_parsing import strip_archive_suffix

NUMBER = re.compile(r"0*([0-9]+)(\.0)?")
EQUIVALENT_EXTENSIONS = {"jpeg": "jpg", "tiff": "tif"}
Parts = tuple[str, ...]
RowPath = tuple[str, str]  # the directory and the file name in a cell


class Match(NamedTuple):
    """One path ends with the other, apart from directories that do not identify an image."""

    file: int
    directory: str  # of the file
    row_prefix: Parts  # the row's leading directories that the file's path lacks
    file_prefix: Parts  # the file's leading directories that the row lacks


def split_extension(name: str) -> tuple[str, str]:
    if is_volume_name(name):
        return name[: name.lower().rindex(".nii")], "nii"
    stem, dot, extension = name.rpartition(".")
    is_known = dot and KIND_BY_SUFFIX.get(extension.lower()) in (IMAGES, VIDEOS)
    return (stem, extension.lower()) if is_known else (name, "")


def fold_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


@lru_cache(maxsize=4096)
def split_directory(directory: str, fold: bool = True) -> Parts:
    """Return the directory names, without archive suffixes."""
    parts = (fold_text(directory) if fold else directory).split("/")
    return tuple(strip_archive_suffix(part) for part in parts if part not in ("", ".", ".."))


def derive_stem_key(name: str) -> str:
    """Ignore case, the extension, and the leading zeros that a spreadsheet drops."""
    stem = split_extension(fold_text(name))[0]
    number = NUMBER.fullmatch(stem)
    return number[1] if number else stem


def derive_name_key(name: str) -> tuple[str, str]:
    stem, extension = split_extension(fold_text(name))
    return stem, EQUIVALENT_EXTENSIONS.get(extension, extension)


def is_absolute(directory: str) -> bool:
    """Whether it starts at a root, a home directory, a drive or a URL's scheme."""
    return bool(re.match(r"[/~]|\w+:", directory))


def count_common_suffix(first: Parts, second: Parts) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((index for index, (left, right) in enumerate(pairs) if left != right), min(len(first), len(second)))
