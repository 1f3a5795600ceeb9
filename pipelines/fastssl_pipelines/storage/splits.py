"""The training and evaluation subsets of a prepared dataset."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fastssl_pipelines.grouping.partition import select_last_groups
from fastssl_pipelines.storage.dataset import Manifest, PreparedDataset
from fastssl_pipelines.storage.migrations import FIRST_FORMAT_WITH_GROUPS
from fastssl_pipelines.storage.split_reader import SplitReader
from fastssl_pipelines.utils.errors import UsageError, format_suggestion

SAMPLE_IMAGE_COUNT = 200_000  # the most that evaluation uses
MAX_SAMPLE_SHARD_COUNT = 128


class Subset(NamedTuple):
    """The samples at `indices` [N] of one stored split."""

    split: str
    reader: SplitReader
    indices: np.ndarray

    @property
    def image_count(self) -> int:
        """The number of images that this subset stands for."""
        return len(self.indices)

    def expand_sample(self) -> "Subset":
        """Return all images that this subset stands for. Reading their fields loads the whole index."""
        return self

    @property
    def fields(self) -> dict[str, np.ndarray]:
        """Each of `SplitReader.fields` as an array [N, ...] that is aligned with `indices`."""
        return self.reader.get_fields(self.indices)

    @property
    def labels(self) -> np.ndarray:
        return self.fields["label"]

    @property
    def group_ids(self) -> np.ndarray | None:
        return self.fields.get("group")

    def select_by_mask(self, mask: np.ndarray) -> "Subset":
        return Subset(self.split, self.reader, self.indices[mask])

    def select_labeled(self) -> "Subset":
        return self.select_by_mask(self.labels >= 0)

    def select_masked(self) -> "Subset":
        """Return the samples that have a segmentation mask."""
        return self.select_by_mask(self.fields.get("has_mask", np.zeros(len(self.indices), bool)))

    def select_first(self, count: int) -> "Subset":
        """Return the first `count` samples, which are a random sample because prepared data is shuffled."""
        return Subset(self.split, self.reader, self.indices[:count])


class SplitSample(Subset):
    """A bounded subset that stands for its whole split."""

    @property
    def image_count(self) -> int:
        return len(self.reader)

    def expand_sample(self) -> Subset:
        return Subset(self.split, self.reader, np.arange(len(self.reader)))


def _find_class_id(dataset: PreparedDataset, name: str) -> int:
    classes = dataset.manifest.classes
    name = name if name in classes else unicodedata.normalize("NFC", name)  # class names are stored in NFC
    if name not in classes:
        hint = format_suggestion(name, classes) or f": it has {', '.join(classes[:20]) or 'no labels'}"
        raise UsageError(f"{dataset.manifest.name} has no class {name!r}{hint}")
    return classes.index(name)


def load_split(dataset: PreparedDataset, split: str, classes: Sequence[str] | None) -> Subset:
    """Return the samples of `split` whose class is in `classes`, or all of them if `classes` is None."""
    reader = dataset.open_split(split)
    subset = Subset(split, reader, np.arange(len(reader)))
    if classes is None:
        return subset
    return subset.select_by_mask(np.isin(subset.labels, [_find_class_id(dataset, name) for name in classes]))


def load_sample(dataset: PreparedDataset, split: str, classes: Sequence[str] | None) -> Subset:
    """Like `load_split`, but for a dataset with a lazy index, return only the first shards that have labels.

    Without labels, they are the first shards. With `classes` or masks, which need the whole index, none is omitted.
    """
    shard_index = dataset.manifest.splits[split].shard_index
    if not (shard_index and dataset.has_lazy_index) or classes is not None or dataset.manifest.mask_classes:
        return load_split(dataset, split, classes)
    counts = np.array(shard_index.labeled_images if any(shard_index.labeled_images) else shard_index.images)
    shards = np.flatnonzero((counts > 0) & (counts.cumsum() - counts < SAMPLE_IMAGE_COUNT))[:MAX_SAMPLE_SHARD_COUNT]
    starts = np.cumsum([0, *shard_index.images])
    indices = np.concatenate([np.arange(starts[shard], starts[shard + 1]) for shard in shards])
    return SplitSample(split, dataset.open_split(split), indices)


def _select_last_images(subset: Subset, image_count: int, format_version: int) -> np.ndarray:
    """Return a mask of the last `image_count` images, or of the last groups that contain as many."""
    group_ids = subset.group_ids
    if group_ids is None or not image_count:
        return np.arange(len(subset.indices)) >= len(subset.indices) - image_count
    # A run on an earlier format must resume on the split that it started with.
    mask = select_last_groups(group_ids, image_count, skip_oversized=format_version >= FIRST_FORMAT_WITH_GROUPS)
    if mask.all() and image_count < len(mask):
        raise UsageError(
            f"--validation {image_count} holds out whole groups of related images, and would take all "
            f"{len(np.unique(group_ids)):,}: lower it, or add images of other groups"
        )
    return mask


def _select_validation(subset: Subset, image_count: int, manifest: Manifest) -> np.ndarray:
    """Return a mask of `image_count` random images, in whole groups."""
    if manifest.is_shuffled or not image_count:
        return _select_last_images(subset, image_count, manifest.format_version)
    order = np.random.default_rng(0).permutation(len(subset.indices))
    shuffled = subset._replace(indices=subset.indices[order])
    return _select_last_images(shuffled, image_count, manifest.format_version)[order.argsort()]


class Splits(NamedTuple):
    """For a dataset with a lazy index, either subset may be a `SplitSample`: see `load_sample`."""

    train: Subset
    evaluation: Subset  # may be empty

    @classmethod
    def from_dataset(cls, dataset: PreparedDataset, validation: int, classes: Sequence[str] | None = None) -> Self:
        """Hold out `validation` training images for evaluation. If it is 0, use the test split, if there is one."""
        manifest = dataset.manifest
        subset = (load_split if validation else load_sample)(dataset, "train", classes)
        is_validation = _select_validation(subset, validation, manifest)
        if (image_count := subset.image_count - np.count_nonzero(is_validation)) < 2:
            raise UsageError(f"{image_count} image(s) are too few to train on: add images, or lower --validation")
        # Formats 1 and 2 keep exact duplicates, which would leak across the split. The original of a held-out
        # duplicate may train; with groups, so may the duplicate of a held-out original.
        is_duplicate = np.isin(subset.indices, manifest.repeats)
        has_held_out_groups = bool(validation) and subset.group_ids is not None
        train = subset.select_by_mask(~is_validation & ~(is_duplicate & has_held_out_groups)) if validation else subset
        if validation or "test" not in manifest.splits:
            return cls(train, subset.select_by_mask(is_validation & ~is_duplicate))
        return cls(train, load_sample(dataset, "test", classes))

    @property
    def can_evaluate(self) -> bool:
        """Whether there are at least two training classes and one labelled evaluation image."""
        return len(np.unique(self.train.select_labeled().labels)) >= 2 and bool((self.evaluation.labels >= 0).any())
