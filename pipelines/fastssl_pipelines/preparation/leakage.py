"""Keeps related images in the same split. `train` and `test` are image indices, and `summary` receives notes."""

import numpy as np

from fastssl_pipelines.grouping.components import has_groups
from fastssl_pipelines.grouping.partition import select_holdout
from fastssl_pipelines.preparation.inherited_splits import InheritedSplit

HOLDOUT_FRACTION = 0.1
MIN_TEST_COUNT = 20  # a test split that leakage cuts to fewer images, and to under half, is replaced by a holdout
NO_HOLDOUT_NOTE = "Nothing is held out to evaluate, since each class is in one group of related images"


def remove_exact_duplicates(
    train: np.ndarray, test: np.ndarray, content_hashes: np.ndarray, summary: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Remove the training images that have an exact copy in `test`, unless they are most of `train`."""
    is_copy = np.isin(content_hashes[train], content_hashes[test])
    if 2 * is_copy.sum() > len(train):
        is_test_copy = np.isin(content_hashes[test], content_hashes[train])
        summary.append(f"Left out {is_test_copy.sum():,} (test images with an exact copy in training)")
        return train, test[~is_test_copy]
    if is_copy.any():
        summary.append(f"Left out {is_copy.sum():,} (training images that are exact copies of evaluated ones)")
    return train[~is_copy], test


def remove_leaked_images(train: np.ndarray, test: np.ndarray, group_ids: np.ndarray, summary: list[str]) -> np.ndarray:
    """Return the test images that share no group with a training image, or none if too few remain to score."""
    remaining = test[~np.isin(group_ids[test], group_ids[train])]
    if leaked_count := len(test) - len(remaining):
        summary.append(f"Left out {leaked_count:,} (test images with a near-duplicate or a group member in training)")
    if len(remaining) >= min(MIN_TEST_COUNT, len(test) / 2):
        return remaining
    summary.append(f"The given test split is not used: {len(remaining):,} of its {len(test):,} images do not leak")
    return test[:0]


def split_holdout(
    train: np.ndarray, labels: np.ndarray, group_ids: np.ndarray, summary: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Split the shuffled `train` into training images and a holdout of HOLDOUT_FRACTION of the labelled ones."""
    labeled = train[labels[train] >= 0]
    if has_groups(group_ids[labeled]):
        # The shuffled order would put large groups first, so each group gets its own random sort key.
        random_keys = np.random.default_rng(0).random(len(group_ids))
        labeled = labeled[random_keys[group_ids[labeled]].argsort(kind="stable")]
        selected = labeled[select_holdout(labels[labeled], group_ids[labeled], HOLDOUT_FRACTION)]
        if not len(selected):
            summary.append(NO_HOLDOUT_NOTE)
        description = f"{len(np.unique(group_ids[selected])):,} seeded groups ({len(selected):,} images) are"
    else:
        selected = labeled[: round(HOLDOUT_FRACTION * len(labeled))]
        description = f"a seeded {HOLDOUT_FRACTION:.0%} ({len(selected):,} images) is"
    if len(selected):
        summary.append(f"There is no labelled test split, so {description} held out")
    is_held_out = np.isin(group_ids[train], group_ids[selected])
    return train[~is_held_out], train[is_held_out]


def extend_holdout(
    train: np.ndarray, labels: np.ndarray, group_ids: np.ndarray, previous_splits: np.ndarray | None, summary: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """As `split_holdout`, but only the groups that `previous_splits` does not assign are candidates.

    A group that contains a previous training image trains, even if an added image joins it to a held-out one.
    """
    if previous_splits is not None:
        groups, splits = group_ids[train], previous_splits[train]
        is_known = np.isin(groups, groups[splits != InheritedSplit.UNKNOWN])
        is_held_out = is_known & ~np.isin(groups, groups[splits == InheritedSplit.TRAIN])
        if (labels[train[is_held_out]] >= 0).any():
            is_held_out |= np.isin(train, split_holdout(train[~is_known], labels, group_ids, [])[1])
            summary.append(
                f"There is no labelled test split, so the previous holdout is extended to {is_held_out.sum():,} images"
            )
            return train[~is_held_out], train[is_held_out]
    return split_holdout(train, labels, group_ids, summary)
