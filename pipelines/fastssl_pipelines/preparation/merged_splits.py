"""Joins the splits of several prepared sources. Each image keeps its split, unless its group would straddle the two."""

from typing import NamedTuple

import numpy as np

from fastssl_pipelines.grouping.components import has_groups
from fastssl_pipelines.preparation.inherited_splits import InheritedSplit
from fastssl_pipelines.preparation.leakage import remove_exact_duplicates, split_holdout
from fastssl_pipelines.preparation.split_assignment import SplitAssignment, describe_classes
from fastssl_pipelines.storage.dataset import TestOrigin


class MergedImages(NamedTuple):
    """Arrays [N] over the images of all sources."""

    source_ids: np.ndarray
    labels: np.ndarray
    has_mask: np.ndarray
    hashes: np.ndarray
    is_test: np.ndarray
    is_given: np.ndarray  # whether the image's source defines its own test split
    inherited_splits: np.ndarray
    local_group_ids: np.ndarray  # the groups within each source
    group_ids: np.ndarray  # those, joined by every relation between images


def _compute_ranks(images: MergedImages) -> np.ndarray:
    """The lowest rank in a group decides its split: inherited splits, then sources with a test split, in order."""
    source_ids = images.source_ids
    lacks_test_split = ~np.isin(source_ids, source_ids[images.is_test])
    ranks = source_ids + lacks_test_split * (source_ids.max() + 1)
    return np.where(images.inherited_splits == InheritedSplit.UNKNOWN, ranks, -1)


def _find_given_test_copies(images: MergedImages, is_shared: np.ndarray, notes: list[str]) -> np.ndarray:
    """Return a mask of the training images that copy an image of another source's test split."""
    train = np.flatnonzero(~images.is_test & (images.inherited_splits == InheritedSplit.UNKNOWN))
    test = np.flatnonzero(images.is_test & images.is_given & is_shared)
    messages: list[str] = []
    kept_train, _ = remove_exact_duplicates(train, test, images.hashes, messages)
    notes += messages if len(kept_train) < len(train) else []
    return np.isin(np.arange(len(images.labels)), np.setdiff1d(train, kept_train))


def _find_redundant_copies(images: MergedImages, ranks: np.ndarray, keep_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the images that copy a kept image of another source, and add no label or mask to it."""
    labels, has_mask = images.labels, images.has_mask
    order = np.lexsort((ranks, ~has_mask, labels < 0, ~keep_mask))
    _, first_positions, inverse = np.unique(images.hashes[order], return_index=True, return_inverse=True)
    originals = np.empty_like(order)
    originals[order] = order[first_positions][inverse]
    adds_annotation = ((labels >= 0) & (labels != labels[originals])) | (has_mask & ~has_mask[originals])
    return keep_mask & (images.source_ids != images.source_ids[originals]) & ~adds_annotation


def merge_splits(images: MergedImages, classes: list[str], test_origin: TestOrigin) -> SplitAssignment:
    notes: list[str] = []
    labels, is_given, inherited = images.labels, images.is_given, images.inherited_splits
    is_test = np.where(inherited == InheritedSplit.UNKNOWN, images.is_test, inherited == InheritedSplit.TEST)
    # Relations within one source were settled when it was prepared. A group's id is its first image's index.
    is_shared = np.isin(images.group_ids, images.group_ids[images.source_ids != images.source_ids[images.group_ids]])
    group_ids = np.where(is_shared, images.group_ids, images.local_group_ids)
    keep_mask = ~_find_given_test_copies(images, is_shared, notes)

    ranks = _compute_ranks(images)
    min_ranks = np.full(len(ranks), ranks.max())
    np.minimum.at(min_ranks, group_ids[keep_mask], ranks[keep_mask])
    is_deciding = keep_mask & (ranks == min_ranks[group_ids])
    is_test_group = ~np.isin(group_ids, group_ids[is_deciding & ~is_test])
    is_moved = keep_mask & (is_shared | ~is_given) & (is_test != is_test_group)
    # A given split gains and exchanges no images, and an image that was held out never trains.
    is_excluded = is_moved & (is_given | is_deciding | np.isin(group_ids, group_ids[is_deciding & is_given & is_test]))
    is_leaked, is_moved = is_excluded & is_test, is_moved & ~is_excluded
    is_redundant = _find_redundant_copies(images, ranks, keep_mask & ~is_excluded)
    for mask, message in (
        (inherited != InheritedSplit.UNKNOWN, "{:,} images keep the split that they had in the earlier run"),
        (is_redundant, "Left out {:,} (exact copies of images in another source)"),
        (is_moved & ~is_redundant, "{:,} images change their split, to join related images"),
        (is_leaked, "Left out {:,} (test images with a near-duplicate or a group member in training)"),
        (is_excluded & ~is_test, "Left out {:,} (training images with a near-duplicate or a group member in test)"),
    ):
        notes += [message.format(mask.sum())] if mask.any() else []
    keep_mask &= ~is_excluded & ~is_redundant
    is_test ^= is_moved

    train, test = (np.random.default_rng(0).permutation(np.flatnonzero(keep_mask & m)) for m in (~is_test, is_test))
    if not len(test) and np.count_nonzero(np.unique(labels[train]) >= 0) > 1:  # no source has a holdout on its own
        (train, test), test_origin = split_holdout(train, labels, group_ids, notes), "holdout"
    train = train[np.argsort(inherited[train] == InheritedSplit.VALIDATION, kind="stable")]
    splits = {"train": train} | ({"test": test} if len(test) else {})
    summary = describe_classes(classes, labels[train], labels[test]) + notes
    stored_group_ids = group_ids if has_groups(group_ids[keep_mask]) else None
    return SplitAssignment(classes, labels, splits, summary, stored_group_ids, test_origin, int(is_leaked.sum()))
