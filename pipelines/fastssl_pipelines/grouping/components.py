"""Connected components, which merge several relations between images into one group id for each."""

from collections.abc import Hashable, Iterable

import numpy as np


def merge_groups(group_ids: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `group_ids` after merging the groups of images `first[i]` and `second[i]`.

    A group's id is the lowest index among its images, so `np.arange(image_count)` means no groups.
    """
    parents = group_ids.copy()
    while (is_separate := parents[first] != parents[second]).any():
        first, second = parents[first[is_separate]], parents[second[is_separate]]
        np.minimum.at(parents, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(grandparents := parents[parents], parents):
            parents = grandparents
    return parents


def merge_equal_values(group_ids: np.ndarray, values: np.ndarray, indices: np.ndarray | None = None) -> np.ndarray:
    """Merge the groups of images with equal values. `values[i]` belongs to image `indices[i]`, by default image i."""
    indices = np.arange(len(values)) if indices is None else indices
    _, first_positions, inverse = np.unique(values, return_index=True, return_inverse=True)
    return merge_groups(group_ids, indices, indices[first_positions][inverse])


def merge_shared_keys(group_ids: np.ndarray, keys_by_image: Iterable[Iterable[Hashable]]) -> np.ndarray:
    """Merge the groups of images that share any key."""
    first_indices: dict[Hashable, int] = {}
    pairs = ((index, first_indices.setdefault(key, index)) for index, keys in enumerate(keys_by_image) for key in keys)
    return merge_groups(group_ids, *np.fromiter(pairs, np.dtype((np.int64, 2))).T)


def has_groups(group_ids: np.ndarray | None) -> bool:
    """Return whether any two images share an id."""
    return group_ids is not None and len(np.unique(group_ids)) < len(group_ids)
