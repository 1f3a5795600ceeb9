"""Assigns a split and a class index to each image, once the whole source has been read."""

from array import array
from typing import NamedTuple

import numpy as np

from fastssl_pipelines.grouping.components import has_groups, merge_equal_values
from fastssl_pipelines.grouping.near_duplicates import merge_near_duplicates
from fastssl_pipelines.grouping.partition import compute_scorable_mask
from fastssl_pipelines.preparation.leakage import extend_holdout, remove_exact_duplicates, remove_leaked_images
from fastssl_pipelines.sources.samples import Label, SourceSample, find_unlabeled_marker, match_class_spellings
from fastssl_pipelines.storage.dataset import TestOrigin
from fastssl_pipelines.utils.errors import format_truncated_list

MAX_LISTED_CLASSES = 10
NO_LABELS_NOTE = "No labels, so there will be no score"
SPLITS = ("train", "val", "test")


class Category(NamedTuple):
    label: Label | None
    split: str
    origin: str


class SplitAssignment(NamedTuple):
    classes: list[str]
    labels: np.ndarray  # int32 [N]: class indices, or -1
    splits: dict[str, np.ndarray]  # the shuffled image indices of `train`, and of `test` unless it is empty
    summary: list[str]
    group_ids: np.ndarray | None  # [N], or None if no images are related
    test_origin: TestOrigin
    leaked_count: int


class ImageIndex(NamedTuple):
    """The metadata that determines each image's split."""

    categories: list[tuple[Label | None, str | None, str]]  # in order of first appearance
    category_ids: np.ndarray
    name_checksums: np.ndarray
    parent_ids: np.ndarray  # negative and unique for an image that is not a tile or a page
    key_pairs: np.ndarray  # [P, 2]: an image index and the id of one of its group keys


class SampleIndex:
    """The labels, splits and groups of a source's samples, in a few bytes per sample."""

    def __init__(self) -> None:
        self.sample_keys = array("Q")
        self._categories: dict[tuple[Label | None, str | None, str], int] = {}
        self._category_ids = array("i")
        self._key_ids: dict[str, int] = {}
        self._key_pairs = array("i")  # flattened (sample index, key id) pairs of `SourceSample.groups`

    def add_sample(self, sample: SourceSample) -> None:
        for key in sample.groups:
            self._key_pairs.extend((len(self.sample_keys), self._key_ids.setdefault(key, len(self._key_ids))))
        category = sample.label, sample.split, sample.origin
        self._category_ids.append(self._categories.setdefault(category, len(self._categories)))
        self.sample_keys.append(sample.key)

    def expand_to_images(self, sample_indices: np.ndarray, records: np.ndarray) -> ImageIndex:
        """Describe the images that have the ascending `sample_indices` [N] and the SEGMENT_RECORD `records` [N]."""
        used_ids, first_indices, inverse = np.unique(
            np.asarray(self._category_ids)[sample_indices], return_index=True, return_inverse=True
        )
        order, categories = first_indices.argsort(), list(self._categories)
        samples, key_ids = np.asarray(self._key_pairs).reshape(-1, 2).T
        starts = sample_indices.searchsorted(samples)
        counts = sample_indices.searchsorted(samples, "right") - starts
        images = (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        related = np.flatnonzero(records["has_file_key"])  # such as the frames of a video
        key_pairs = np.c_[images, key_ids.repeat(counts)], np.c_[related, len(self._key_ids) + sample_indices[related]]
        return ImageIndex(
            [categories[old_id] for old_id in used_ids[order]],
            order.argsort()[inverse],
            records["base_name_checksum"],
            np.where(records["has_parent"], sample_indices, -1 - np.arange(len(records))),
            np.concatenate(key_pairs),
        )


def _get_class_sort_key(label: Label) -> tuple[int, str]:
    return label.order, label.name.zfill(20) if label.name.isdecimal() else label.name


def _normalize_categories(index: ImageIndex, notes: list[str]) -> list[Category]:
    """Ensure that a training split exists, and map the labels of the other splits to its classes."""
    splits = {split or "train" for _, split, _ in index.categories}
    promoted_splits = set() if "train" in splits else splits if len(splits) == 1 else {"val"}
    unlabeled_marker = find_unlabeled_marker([label for label, _, _ in index.categories])
    categories = []
    for label, split, origin in index.categories:
        split = "train" if not split or split in promoted_splits else split
        categories.append(Category(None if label == unlabeled_marker else label, split, origin))

    # `cat` in another split matches `Cat` in training. Within training they are distinct classes, as in letter data.
    train_labels = {label.name: label for label, split, _ in categories if label and split == "train"}
    spellings = match_class_spellings(train_labels.values(), (label for label, _, _ in categories if label))
    categories = [Category(label and spellings.get(label, label), split, origin) for label, split, origin in categories]
    for split in ("val", "test"):
        names = sorted({category.label.name for category in categories if category.label and category.split == split})
        if train_labels and names and train_labels.keys().isdisjoint(names):
            examples = format_truncated_list(names)
            notes.append(f"The labels of {split} are not used, since training has none of them: {examples}")
            categories = [entry._replace(label=None) if entry.split == split else entry for entry in categories]
    return categories


def _find_nested_duplicates(index: ImageIndex, categories: list[Category], hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the images that duplicate one with the same name, class and split but another origin."""
    category_ids = index.category_ids
    pairs: dict[tuple[Label | None, str], int] = {}
    pair_ids = np.array([pairs.setdefault(category[:2], len(pairs)) for category in categories], np.uint64)
    keys = hashes ^ (pair_ids[category_ids] << np.uint64(32)) ^ index.name_checksums
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return category_ids != category_ids[first_indices][inverse]


def _find_group_ids(
    index: ImageIndex, labels: np.ndarray, hashes: np.ndarray, signatures: np.ndarray | None, is_tiled: bool
) -> np.ndarray:
    """Return the connected components over duplicates, files and, with `signatures`, keys and near-duplicates."""
    group_ids = merge_equal_values(np.arange(len(labels)), hashes)
    parent_ids = index.parent_ids
    if parent_ids.max() >= 0 and not is_tiled:
        # A multi-page file that contains an entire class is only a container, so its pages are unrelated.
        file_ids, first_indices = np.unique(parent_ids, return_index=True)
        _, inverse, file_counts = np.unique(labels[first_indices], return_inverse=True, return_counts=True)
        in_container = np.isin(parent_ids, file_ids[file_counts[inverse] == 1])
        parent_ids = np.where(in_container, min(0, parent_ids.min()) - 1 - np.arange(len(labels)), parent_ids)
    if parent_ids.max() >= 0:
        group_ids = merge_equal_values(group_ids, parent_ids)
    if signatures is None:
        return group_ids
    image_indices, key_ids = index.key_pairs.T
    return merge_near_duplicates(merge_equal_values(group_ids, key_ids, image_indices), signatures, labels)


def _describe_splits(categories: list[Category], counts: np.ndarray) -> list[str]:
    lines = []
    for split in SPLITS:
        if ids := [i for i, category in enumerate(categories) if category.split == split and counts[i]]:
            origins = dict.fromkeys(categories[i].origin for i in ids)
            names = format_truncated_list([origin or "outside any split" for origin in origins])
            lines.append(f"{split}: {counts[ids].sum():,} images" + (f" from {names}" if any(origins) else ""))
    return lines


def describe_classes(classes: list[str], train_labels: np.ndarray, test_labels: np.ndarray) -> list[str]:
    if not classes:
        return [NO_LABELS_NOTE]
    noun = "classes" if len(classes) > 1 else "class"
    lines = [f"{len(classes):,} {noun}: {format_truncated_list(classes, MAX_LISTED_CLASSES)}"]
    if unlabeled_count := (train_labels < 0).sum():
        lines.append(f"{unlabeled_count:,} training images have no label")
    if len(np.unique(train_labels[train_labels >= 0])) < 2:
        lines.append("Training has fewer than two classes, so there will be no score")
    if missing := [classes[label] for label in np.setdiff1d(test_labels[test_labels >= 0], train_labels)]:
        lines.append(f"Training lacks the test classes {format_truncated_list(missing, MAX_LISTED_CLASSES)}")
    return lines


def _find_single_group_classes(labels: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return the labels that could be scored if their images were unrelated, but cannot be under `group_ids`."""
    labels, group_ids = labels[labels >= 0], group_ids[labels >= 0]
    return labels[compute_scorable_mask(labels) & ~compute_scorable_mask(labels, group_ids)]


def assign_splits(
    index: ImageIndex,
    hashes: np.ndarray,
    signatures: np.ndarray | None,
    is_published: bool,
    is_tiled: bool,
    previous_splits: np.ndarray | None = None,
) -> SplitAssignment:
    """`hashes` is uint64 [N]. If `is_published`, duplicates are kept, so that scores compare with the literature.

    `previous_splits` is the `InheritedSplit` [N] of each image in an earlier holdout, which is then extended.
    """
    notes: list[str] = []
    category_ids = index.category_ids
    categories = _normalize_categories(index, notes)
    sorted_labels = sorted((label for label, _, _ in categories if label), key=_get_class_sort_key)
    classes = list(dict.fromkeys(label.name for label in sorted_labels))
    class_indices = {name: i for i, name in enumerate(classes)}
    labels = np.array([class_indices[label.name] if label else -1 for label, _, _ in categories], np.int32)
    labels = labels[category_ids]

    def has_labels(indices: np.ndarray) -> bool:
        return bool((labels[indices] >= 0).any())

    if is_published:
        hashes = np.arange(len(labels), dtype=np.uint64)
    keep_mask = ~_find_nested_duplicates(index, categories, hashes)
    if not keep_mask.all():
        notes.append(f"Left out {(~keep_mask).sum():,} (exact copies of images in another directory of the same split)")
    masks = (np.array([category.split == split for category in categories])[category_ids] for split in SPLITS)
    train, val, test = (np.random.default_rng(0).permutation(np.flatnonzero(mask & keep_mask)) for mask in masks)
    test_origin: TestOrigin = "test"
    if len(val) and not has_labels(test) and (has_labels(val) or not len(test)):
        test, val, test_origin = val, test, "val"

    can_score = np.count_nonzero(np.unique(labels[train]) >= 0) > 1
    group_ids = _find_group_ids(index, labels, hashes, signatures, is_tiled)
    original_test_count = len(test)
    if has_labels(test) or not can_score:
        train, test = remove_exact_duplicates(train, test, hashes, notes)
    if has_labels(test) and can_score:
        test = remove_leaked_images(train, test, group_ids, notes)
    leaked_count = original_test_count - len(test)
    unused_count = len(val)
    if can_score and not has_labels(test):
        unused_count, test_origin = len(val) + len(test), "holdout"
        train, test = extend_holdout(train, labels, group_ids, previous_splits, notes)
        unscorable = np.setdiff1d(_find_single_group_classes(labels[train], group_ids[train]), labels[test])
        if len(test) and len(unscorable):
            names = format_truncated_list([classes[label] for label in unscorable])
            notes.append(f"No image of {names} is held out, since each such class is in one group")
    elif test_origin == "val":
        notes.append("The val split evaluates, and is stored as test")
    if unused_count:
        notes.append(f"Left out {unused_count:,} (images of a split that is not used for training or evaluation)")

    summary = _describe_splits(categories, np.bincount(category_ids[keep_mask], minlength=len(categories)))
    summary += describe_classes(classes, labels[train], labels[test])
    stored_ids = group_ids[np.concatenate([train, test])]
    sizes = np.bincount(stored_ids)
    if len(sizes := sizes[sizes > 1]):
        summary.append(
            f"{sizes.sum():,} related images, such as near-duplicates, form {len(sizes):,} group(s) of up to "
            f"{sizes.max():,}: each stays in one split or fold"
        )
    splits = {"train": train} | ({"test": test} if len(test) else {})
    stored_group_ids = group_ids if has_groups(stored_ids) else None
    return SplitAssignment(classes, labels, splits, summary + notes, stored_group_ids, test_origin, leaked_count)
