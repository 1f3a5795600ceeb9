"""Finds a teacher's cached outputs for the same images in the cache entries of other data sets.

An entry records the content hash of each row's image, in a file whose name identifies the teacher.
"""

import base64
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastssl.inference.cache import FeatureCache
from fastssl_pipelines.storage.split_reader import find_hash_indices
from fastssl_pipelines.utils.cache_paths import compute_short_hash, get_cache_root

GRIDS = "train-grids"  # only training images have grids
PROJECTION = "projection"
MIN_SHARED_FRACTION = 0.1  # of the images; with fewer, another data set's principal axes may not suit this one


class CacheMatch(NamedTuple):
    """One split of a cache entry. `rows` [N] holds its row for each requested image, or -1."""

    cache: FeatureCache
    split: str
    rows: np.ndarray


def get_hashes_name(teacher_key: str, split: str) -> str:
    return f"hashes-{compute_short_hash(teacher_key)}-{split}"


def list_hash_files(teacher_key: str) -> list[Path]:
    return sorted((get_cache_root() / "features").glob(f"*/{get_hashes_name(teacher_key, '*')}.npy"))


def encode_projection(projection: np.ndarray) -> str:
    return base64.b64encode(projection.astype("<f4").tobytes()).decode()


def decode_projection(text: str, component_count: int) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(1 + component_count, -1)


def _load_if_readable(cache: FeatureCache, name: str) -> np.ndarray | None:
    with suppress(PermissionError):  # another user's entry is skipped
        return cache.load(name)
    return None


def iter_matches(teacher_key: str, hashes: np.ndarray) -> Iterator[CacheMatch]:
    """Yield the cached splits of the teacher `teacher_key` that contain any of `hashes`."""
    for path in list_hash_files(teacher_key):
        cache = FeatureCache(path.parent)
        cached_hashes = _load_if_readable(cache, path.stem)
        if cached_hashes is not None and ((rows := find_hash_indices(hashes, cached_hashes)) >= 0).any():
            yield CacheMatch(cache, path.stem.rpartition("-")[2], rows)


def _read_projection(match: CacheMatch) -> str:
    """Return the encoded projection of the grids in `match`, or "" if it has none."""
    projection = _load_if_readable(match.cache, PROJECTION) if match.split == "train" else None
    return "" if projection is None else encode_projection(projection)


def select_projection(teacher_key: str, hashes: np.ndarray) -> str:
    """Return the encoded projection under which most of `hashes` have cached grids, or "" if too few have any."""
    is_cached: dict[str, np.ndarray] = {}
    for match in iter_matches(teacher_key, hashes):
        if projection := _read_projection(match):
            is_cached[projection] = is_cached.get(projection, False) | (match.rows >= 0)
    best = max(is_cached, key=lambda projection: is_cached[projection].sum(), default="")
    return best if best and is_cached[best].mean() >= MIN_SHARED_FRACTION else ""


class ReusedOutputs:
    """The features, and with a `projection` also the grids, that other entries hold for the images with `hashes` [N].

    `is_cached` [N] marks those images. The entries stay memory-mapped.
    """

    def __init__(self, teacher_key: str, hashes: np.ndarray, projection: str) -> None:
        self._arrays: list[list[np.ndarray]] = []
        self._entry_indices, self._rows = np.full((2, len(hashes)), -1)
        for match in iter_matches(teacher_key, hashes):
            is_new = (match.rows >= 0) & (self._rows < 0)
            if not is_new.any() or (projection and _read_projection(match) != projection):
                continue
            names = [match.split, GRIDS] if projection else [match.split]
            arrays = [array for name in names if (array := _load_if_readable(match.cache, name)) is not None]
            if len(arrays) == len(names):
                self._entry_indices[is_new], self._rows[is_new] = len(self._arrays), match.rows[is_new]
                self._arrays.append(arrays)
        self.is_cached = self._rows >= 0

    def copy_rows(self, indices: np.ndarray, outputs: list[np.ndarray]) -> None:
        """Fill row i of `outputs`, the features and then any grids, if the image `indices[i]` is cached."""
        for entry_index, arrays in enumerate(self._arrays):
            mask = self._entry_indices[indices] == entry_index
            for output, array in zip(outputs, arrays, strict=True):
                output[mask] = array[self._rows[indices[mask]]]
