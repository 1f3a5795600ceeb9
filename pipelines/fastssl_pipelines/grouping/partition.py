"""Holdouts and cross-validation folds that keep each group on one side. Groups may be uneven and mix labels."""

import numpy as np

from fastssl_pipelines.grouping.components import has_groups

FOLD_COUNT = 5


def _index_groups(labels: np.ndarray, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each image's group index, in order of first appearance, and each group's size and most frequent label."""
    _, first_positions, inverse = np.unique(group_ids, return_index=True, return_inverse=True)
    group_indices = first_positions.argsort().argsort()[inverse]
    label_count = labels.max() + 1
    pairs, counts = np.unique(group_indices * label_count + labels, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs // label_count))]
    majority_labels = pairs[np.unique(pairs // label_count, return_index=True)[1]] % label_count
    return group_indices, np.bincount(group_indices), majority_labels


def compute_scorable_mask(labels: np.ndarray, group_ids: np.ndarray | None = None) -> np.ndarray:
    """Return whether each image's class also occurs outside its group, so that a classifier can predict it."""
    if group_ids is not None:
        return np.bincount(np.unique(np.stack([labels, group_ids]), axis=1)[0])[labels] > 1
    return np.bincount(labels)[labels] > 1


def assign_folds(labels: np.ndarray, group_ids: np.ndarray | None = None) -> np.ndarray:
    """Return each image's fold. Largest first, each group joins the fold with the fewest images of its class."""
    if group_ids is None or not has_groups(group_ids):
        return np.argsort(np.argsort(labels, kind="stable")) % FOLD_COUNT
    group_indices, sizes, majority_labels = _index_groups(labels, group_ids)
    class_counts = np.zeros((labels.max() + 1, FOLD_COUNT), int)
    fold_sizes = np.zeros(FOLD_COUNT, int)
    folds = np.empty(len(sizes), int)
    for group in np.argsort(-sizes, kind="stable"):
        counts = class_counts[majority_labels[group]]
        fold = folds[group] = np.lexsort((fold_sizes, counts))[0]
        counts[fold] += sizes[group]
        fold_sizes[fold] += sizes[group]
    return folds[group_indices]


def _select_groups(sizes: np.ndarray, fraction: float, min_count: int) -> np.ndarray:
    """Return the indices of the first groups that hold about `fraction` of the images, skipping oversized ones."""
    target = fraction * sizes.sum()
    eligible = np.flatnonzero(sizes <= np.maximum(2 * target, sizes.min()))
    count = np.count_nonzero(sizes[eligible].cumsum() - sizes[eligible] / 2 <= target)
    return eligible[: min(max(count, min_count), len(sizes) - 1)]


def select_holdout(labels: np.ndarray, group_ids: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of whole groups with about `fraction` of each class's images, which must be in random order.

    The mask is all False if no class occurs in two groups.
    """
    group_indices, sizes, majority_labels = _index_groups(labels, group_ids)
    is_selected = np.zeros(len(sizes), bool)
    # Among small groups a rare class may have no held-out image, as without groups. Among large ones most would not.
    min_count = int(sizes.mean() >= 2)
    order = np.argsort(majority_labels, kind="stable")
    for groups in np.split(order, np.flatnonzero(np.diff(majority_labels[order])) + 1):
        is_selected[groups[_select_groups(sizes[groups], fraction, min_count)]] = True
    if not is_selected.any():  # too few groups to stratify
        groups = np.unique(group_indices[compute_scorable_mask(labels, group_ids)])
        if len(groups):
            is_selected[groups[_select_groups(sizes[groups], fraction, 1)]] = True
    return is_selected[group_indices]


def select_last_groups(group_ids: np.ndarray, image_count: int, skip_oversized: bool = True) -> np.ndarray:
    """Return a mask of the last groups that together hold at least `image_count` images, which must be positive."""
    ids, last_positions, sizes = np.unique(group_ids[::-1], return_index=True, return_counts=True)
    order = last_positions.argsort()
    if skip_oversized:
        order = order[sizes[order] <= np.maximum(2 * image_count, sizes.min())]
    return np.isin(group_ids, ids[order[: np.searchsorted(sizes[order].cumsum(), image_count) + 1]])
