"""Looks up each image's split in an earlier run, so that a continued run is not scored on images that it trained on.

The result is one `InheritedSplit` for each image of the sources. A run stores it as text, to prepare its data again.
"""

import base64
import zlib
from collections.abc import Sequence
from enum import IntEnum
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastssl_pipelines.sources.name_parsing import get_non_split_words, is_plain_split, parse_split
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.split_reader import find_hash_indices
from fastssl_pipelines.utils.remote import is_absolute_location
from fastssl_pipelines.utils.terminal import logger


class InheritedSplit(IntEnum):
    UNKNOWN = 0
    TRAIN = 1
    VALIDATION = 2  # stored last in `train`, where --validation takes it from
    TEST = 3


class SplitHistory(NamedTuple):
    """The data of an earlier run, and the indices of the training images that its --validation held out."""

    dataset: PreparedDataset
    validation_indices: np.ndarray


def encode_splits(splits: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(splits.astype(np.uint8).tobytes())).decode() if splits.any() else ""


def decode_splits(text: str, image_count: int) -> np.ndarray:
    """Return uint8 [image_count]. Text for another image count describes other data, and is ignored."""
    splits = np.frombuffer(zlib.decompress(base64.b64decode(text)) if text else b"", np.uint8)
    return splits if len(splits) == image_count else np.zeros(image_count, np.uint8)


def _has_given_test_split(dataset: PreparedDataset) -> bool:
    return "test" in dataset.manifest.splits and not dataset.manifest.is_holdout


def find_source_splits(datasets: Sequence[PreparedDataset]) -> np.ndarray:
    """Return `train` or `test` for each source that is a whole split, as in `train.npz test.npz`, and else ""."""
    stems = [Path(dataset.manifest.name).name.partition(".")[0] for dataset in datasets]
    is_train = np.array([parse_split(stem) == "train" for stem in stems])
    # `seg_test` is a split only beside `seg_train`, which excludes names such as `blood_test`.
    train_words = set(map(get_non_split_words, compress(stems, is_train)))
    is_split = [
        is_plain_split(stem) or (parse_split(stem) and get_non_split_words(stem) in train_words) for stem in stems
    ]
    is_test = np.array(is_split, bool) & ~is_train
    is_whole_split = (is_train | is_test) & ~np.array(list(map(_has_given_test_split, datasets)))
    has_test_source = (is_test & is_whole_split).any() and not is_test.all()
    return np.where(is_whole_split & has_test_source, np.where(is_test, "test", "train"), "")


def get_test_mask(datasets: Sequence[PreparedDataset]) -> np.ndarray:
    """Return whether each image is in a test split. Images are ordered by dataset, then by split."""
    return np.concatenate(
        [
            np.full(info.images, (source_split or split) == "test")
            for dataset, source_split in zip(datasets, find_source_splits(datasets), strict=True)
            for split, info in dataset.manifest.splits.items()
        ]
    )


def get_given_mask(datasets: Sequence[PreparedDataset]) -> np.ndarray:
    """Return whether each image's split was defined by the user, and not by a holdout."""
    is_given = (find_source_splits(datasets) != "") | np.array(list(map(_has_given_test_split, datasets)))
    return expand_to_images(datasets, is_given)


def expand_to_images(datasets: Sequence[PreparedDataset], values: np.ndarray) -> np.ndarray:
    """Repeat each dataset's value for each of its images."""
    return np.repeat(values, [dataset.manifest.image_count for dataset in datasets])


def _compute_hashes(datasets: Sequence[PreparedDataset]) -> np.ndarray:
    readers = (dataset.open_split(split) for dataset in datasets for split in dataset.manifest.splits)
    return np.concatenate([reader.compute_content_hashes() for reader in readers])


def _list_source_paths(dataset: PreparedDataset) -> list[str]:
    """Return each image's path in its source, or "" if the source is not a path."""
    roots = {source.prefix: source.name for source in dataset.manifest.sources} or {"": dataset.manifest.name}
    roots = {prefix: root for prefix, root in roots.items() if is_absolute_location(root)}
    return [
        next((f"{root}/{name.removeprefix(prefix)}" for prefix, root in roots.items() if name.startswith(prefix)), "")
        for split in dataset.manifest.splits
        for name in dataset.read_names(split)
    ]


def _find_previous_indices(datasets: Sequence[PreparedDataset], previous: PreparedDataset) -> np.ndarray:
    """Match by content, or else by path, since another --size or --bands changes the stored pixels."""
    indices = find_hash_indices(_compute_hashes(datasets), _compute_hashes([previous]))
    by_path = {path: index for index, path in enumerate(_list_source_paths(previous)) if path}
    is_matched = np.zeros(previous.manifest.image_count + 1, bool)
    is_matched[indices] = True
    path_indices = np.array([by_path.get(path, -1) for dataset in datasets for path in _list_source_paths(dataset)])
    return np.where((indices < 0) & ~is_matched[path_indices], path_indices, indices)


def inherit_splits(datasets: Sequence[PreparedDataset], history: SplitHistory) -> str:
    """Return the encoded split in `history` of each image of `datasets`, or "" if no split has to change."""
    previous, validation_indices = history
    is_given = get_given_mask(datasets)
    is_single = len(datasets) == 1
    if is_single and datasets[0].manifest.identity == previous.manifest.identity:
        return ""
    if not len(validation_indices) and ("test" not in previous.manifest.splits or (is_single and is_given[0])):
        return ""
    previous_splits = np.where(get_test_mask([previous]), InheritedSplit.TEST, InheritedSplit.TRAIN)
    previous_splits[validation_indices] = InheritedSplit.VALIDATION
    splits = np.append(previous_splits, InheritedSplit.UNKNOWN)[_find_previous_indices(datasets, previous)]
    is_test = get_test_mask(datasets)
    is_moved = (splits != InheritedSplit.UNKNOWN) & ((splits == InheritedSplit.TEST) != is_test)
    splits[is_moved & is_given] = InheritedSplit.UNKNOWN  # a source's own split is never changed
    is_moved &= ~is_given
    if is_test.any() and not (is_test ^ is_moved).any():
        logger.warning("The run trained on all of these labelled images, so it has seen the held-out ones")
        return ""
    if is_single and not is_moved.any() and InheritedSplit.VALIDATION not in splits:
        return ""
    return encode_splits(splits)
