"""Reuses the previous version of a sharded dataset: its images are not decoded, and unchanged shards are not written.

DECODED_INDEX_FILE is a segment index of the stored images, in stored order, whose files are the shards.
"""

from typing import IO, NamedTuple

import numpy as np

from fastssl_pipelines.preparation.inherited_splits import InheritedSplit
from fastssl_pipelines.preparation.spec import PrepareSpec
from fastssl_pipelines.preparation.split_assignment import SplitAssignment
from fastssl_pipelines.preparation.writing.segments import (
    IndexBlock,
    Segment,
    find_failed_keys,
    iter_index_blocks,
    write_index_block,
)
from fastssl_pipelines.preparation.writing.spool import Spool
from fastssl_pipelines.storage.dataset import DECODED_INDEX_FILE, PreparedDataset
from fastssl_pipelines.storage.split_reader import find_hash_indices
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger

BLOCK_IMAGE_COUNT = 2**14
NO_KEY = 0  # marks an image whose sample must be decoded again, since some of its parts are not stored
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class KeptShards(NamedTuple):
    """The shards of one split that are the same in both versions. They precede the new ones."""

    names: list[str]  # in the previous version
    records: np.ndarray  # RECORD_DTYPE, with the new shard numbers


def _compute_content_keys(records: np.ndarray) -> np.ndarray:
    """Unlike a sample key, this is the same for a file that was touched or copied."""
    name_and_size = records["base_name_checksum"].astype(np.uint64) << np.uint64(32) ^ records["size"].astype(np.uint64)
    return records["hash"] ^ name_and_size * HASH_MULTIPLIER


class PreviousVersion:
    def __init__(self, dataset: PreparedDataset) -> None:
        self.dataset, self.manifest = dataset, dataset.manifest
        self.shard_names = list(self.manifest.shard_checksums)
        locate = dataset.files.get_location
        self.segment = Segment(locate(DECODED_INDEX_FILE), tuple(map(locate, self.shard_names)))
        blocks = iter_index_blocks(self.segment.index_file)
        self._content_keys = np.concatenate([_compute_content_keys(block.records) for block in blocks])

    @classmethod
    def from_dataset(cls, dataset: PreparedDataset | None, spec: PrepareSpec) -> "PreviousVersion | None":
        """Return None unless `dataset` has the same source name and options as `spec`."""
        if not dataset or DECODED_INDEX_FILE not in dataset.manifest.files:
            return None
        previous_spec = PrepareSpec.from_manifest(dataset.manifest)
        try:
            return cls(dataset) if previous_spec._replace(fingerprint=spec.fingerprint).is_equivalent(spec) else None
        except (UsageError, FileNotFoundError):
            logger.warning(f"{DECODED_INDEX_FILE} of {dataset.location} is unreadable, so all images are decoded again")
            return None

    def find_positions(self, records: np.ndarray) -> np.ndarray:
        """Return each image's position in the previous splits, train first, or -1. No position occurs twice."""

        def offset_repeated_keys(keys: np.ndarray) -> np.ndarray:
            order = keys.argsort(kind="stable")
            repeats = np.empty_like(keys)
            repeats[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
            return keys + repeats

        return find_hash_indices(
            offset_repeated_keys(_compute_content_keys(records)), offset_repeated_keys(self._content_keys)
        )

    def find_holdout_splits(self, positions: np.ndarray) -> np.ndarray | None:
        """Return the `InheritedSplit` of the images at `positions`, if this version has a holdout.

        An unlabelled training image was no candidate for the holdout, so it becomes one when it gets a label.
        """
        if not self.manifest.is_holdout:
            return None
        is_labeled = self.dataset.open_split("train").records["label"] >= 0
        train_splits = np.where(is_labeled, InheritedSplit.TRAIN, InheritedSplit.UNKNOWN)
        test_splits = np.full(self.manifest.image_count - len(train_splits), InheritedSplit.TEST)
        return np.concatenate([train_splits, test_splits, [InheritedSplit.UNKNOWN]])[positions]

    def select_kept_shards(
        self, assignment: SplitAssignment, positions: np.ndarray
    ) -> tuple[dict[str, np.ndarray], dict[str, KeptShards]]:
        """Keep the shards whose images all have the same split and label. Return the splits with those first."""
        # Evaluation and --validation take a prefix or a suffix of a split, so no class may be only in the last shards.
        if self.manifest.classes and not set(self.manifest.classes).issuperset(assignment.classes):
            logger.info("Shuffling all shards again, since there is a new class")
            return assignment.splits, {}
        splits, labels, kept_shards = dict(assignment.splits), assignment.labels, {}
        start = first_shard = 0
        for split, info in self.manifest.splits.items():
            table, indices = self.dataset.open_split(split).records, splits.get(split, np.empty(0, int))
            matched = indices[(positions[indices] >= start) & (positions[indices] < start + info.images)]
            new_indices = np.full(info.images, -1)
            new_indices[positions[matched] - start] = matched
            is_changed = (new_indices < 0) | (labels[new_indices] != table["label"])
            is_kept = ~np.isin(table["file"], table["file"][is_changed])
            if is_kept.any():
                records, kept_indices = table[is_kept], new_indices[is_kept]
                shards, records["file"] = np.unique(records["file"], return_inverse=True)
                kept_shards[split] = KeptShards([self.shard_names[first_shard + shard] for shard in shards], records)
                splits[split] = np.concatenate([kept_indices, indices[~np.isin(indices, kept_indices)]])
            start, first_shard = start + info.images, first_shard + int(table["file"][-1]) + 1
        logger.info(f"Keeping {sum(len(kept.names) for kept in kept_shards.values()):,} of {first_shard:,} shards")
        return splits, kept_shards

    def is_shuffled_with(self, splits: dict[str, np.ndarray], kept_shards: dict[str, KeptShards]) -> bool:
        """Whether the training images of the result of `select_kept_shards` are in a uniformly random order."""
        kept = kept_shards.get("train")
        return kept is None or (self.manifest.is_shuffled and len(kept.records) == len(splits["train"]))


def write_decoded_index(
    file: IO[bytes], spool: Spool, signatures: np.ndarray, splits: dict[str, np.ndarray], tables: list[np.ndarray]
) -> None:
    """`tables` are the RECORD_DTYPE of `splits`."""
    indices = np.concatenate(list(splits.values()))
    failed_keys = find_failed_keys(spool.logs)
    incomplete_keys = np.concatenate([np.delete(spool.records["key"], indices), spool.filtered_keys, failed_keys])
    records = spool.records[indices]
    records["key"][np.isin(records["key"], incomplete_keys)] = NO_KEY
    first_shards = np.cumsum([0, *(int(table["file"][-1]) + 1 for table in tables[:-1])])
    records["file"] = np.concatenate([table["file"] + first for table, first in zip(tables, first_shards, strict=True)])
    records["offset"] = np.concatenate([table["offset"] for table in tables])
    excluded_keys = set(incomplete_keys.tolist())
    logs = {key: log for key, log in spool.logs.items() if key not in excluded_keys}
    for start in range(0, len(indices), BLOCK_IMAGE_COUNT):
        chunk, chunk_records = indices[start : start + BLOCK_IMAGE_COUNT], records[start : start + BLOCK_IMAGE_COUNT]
        sections = chunk_records, b"".join(spool.iter_json_names(chunk)), spool.get_moments(chunk).tobytes()
        notes = {} if start else logs, spool.selected_bands
        write_index_block(file, IndexBlock(*sections, *notes, signatures[chunk].tobytes()))
