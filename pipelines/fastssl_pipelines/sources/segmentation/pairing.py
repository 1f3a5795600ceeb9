"""Matches the path of a mask or an annotation to the path of its image."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

from fastssl_pipelines.sources.layout.masks import NEUTRAL_WORDS
from fastssl_pipelines.sources.name_parsing import (
    GENERIC_WORDS,
    MASK_WORDS,
    SPLIT_WORDS,
    make_word_set,
    split_words,
    strip_archive_suffix,
)

# These tell an image from its mask, and do not identify either.
ROLE_WORDS = MASK_WORDS | NEUTRAL_WORDS | GENERIC_WORDS | make_word_set("tif tiff bmp rgb sat input target volume")
NIFTI_SUFFIX = re.compile(r"(_0000)?\.nii(\.gz)?$", re.IGNORECASE)  # nnU-Net adds _0000 to the first modality
Key = tuple[str, ...]


@lru_cache(maxsize=4096)
def _parse_directory(path: str) -> Key:
    """Return the splits and the identifying words and numbers in `path`."""
    parts = re.split(r"(\d+)|/", "/".join(map(strip_archive_suffix, path.split("/"))))
    words = (word for part in filter(None, parts) for word in ([part] if part.isdecimal() else split_words(part)))
    return tuple(SPLIT_WORDS.get(word, word) for word in words if word in SPLIT_WORDS or word not in ROLE_WORDS)


def _parse_stem(stem: str) -> Key:
    """Return the identifying tokens of `stem`: ("7",) for `img007` and for `7_gtFine_labelIds`."""
    tokens = []
    for token in re.findall(r"[0-9A-Za-z\x80-\U0010ffff]+", stem):  # `\w` excludes combining marks
        words = split_words(token)
        if ROLE_WORDS.isdisjoint(words):
            tokens.append(token.casefold())
        elif ROLE_WORDS.issuperset(words):
            tokens += re.findall(r"\d+", token)
    return tuple(token.lstrip("0") or "0" for token in tokens)


def _split_path(path: str) -> tuple[Key, str]:
    directory, name = posixpath.split(unicodedata.normalize("NFC", path))
    stem, is_nifti = NIFTI_SUFFIX.subn("", name)
    return _parse_directory(directory), stem if is_nifti else posixpath.splitext(name)[0]


def have_equivalent_directories(paths: Iterable[str]) -> bool:
    return len({_split_path(path)[0] for path in paths}) == 1


class ImageMatcher:
    """Indexes `image_paths`, which maps each file of the listing that may have a mask to its path."""

    def __init__(self, image_paths: Mapping[int, str]) -> None:
        # Each index maps a name to the files that have it, by directory.
        self._by_stem, self._by_key, self._by_prefix = (
            defaultdict[str | Key, dict[Key, list[int]]](dict) for _ in range(3)
        )
        self._directory_words: set[str] = set()
        for file, path in image_paths.items():
            directory, stem = _split_path(path)
            self._directory_words.update(directory)
            self._by_stem[stem].setdefault(directory, []).append(file)
            self._by_key[key := _parse_stem(stem)].setdefault(directory, []).append(file)
            if key and not key[-1].isdecimal():
                self._by_prefix[key[:-1]].setdefault(directory, []).append(file)

    def find_images(self, path: str, requires_equal_stem: bool = False) -> list[int]:
        """Return the images that match `path` best. More than one means that the match is ambiguous."""
        directory, stem = _split_path(path)
        directory = tuple(word for word in directory if word in self._directory_words)
        candidates = [self._by_stem.get(stem)]
        if not requires_equal_stem:
            key = _parse_stem(stem)
            candidates += [self._by_key.get(key), self._by_prefix.get(key)]
            # `7_mask_2` is a second mask of `7`, but `7_2` is the mask of another image.
            if len(key) > 1 and (not key[-1].isdecimal() or MASK_WORDS.intersection(split_words(stem)[-1:])):
                candidates.append(self._by_key.get(key[:-1]))
        for by_directory in filter(None, candidates):
            if directory in by_directory:
                return by_directory[directory]
        words = set(directory)
        for by_directory in filter(None, candidates):
            nested = (other for other in by_directory if words.issubset(other) or words.issuperset(other))
            if distances := {other: len(words.symmetric_difference(other)) for other in nested}:
                minimum = min(distances.values())
                return [file for other in distances if distances[other] == minimum for file in by_directory[other]]
        return []
