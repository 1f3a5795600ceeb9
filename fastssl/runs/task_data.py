"""The task of a supervised run, its targets, and the images that it trains and validates on."""

from typing import NamedTuple, Self

import numpy as np

from fastssl.config.methods import SEGMENTATION
from fastssl.config.task_spec import TaskSpec
from fastssl.config.train_config import TrainConfig
from fastssl_pipelines.decoding.masks import COLOR_FLAG, unpack_colors
from fastssl_pipelines.grouping.partition import select_holdout
from fastssl_pipelines.storage.dataset import Manifest
from fastssl_pipelines.storage.migrations import infer_mask_values
from fastssl_pipelines.storage.splits import Subset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.list_cells import decode_label_sets

TARGET_FIELD = "target"
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_FRACTION = 0.2  # if the minimum count exceeds this, there is no validation
LABEL_VALIDATION_COUNTS = 10, 1000  # the minimum and the maximum
MASK_VALIDATION_COUNTS = 2, 100
MAX_RANKED_MASK_COUNT = 100  # among more masks, a random tenth rarely has most of a class
MIN_LABELED_FRACTION = 0.25  # of the sampled images, when a teacher labels the others


def _make_segmentation_spec(manifest: Manifest, train: Subset) -> TaskSpec:
    if not len(train.select_masked().indices):
        raise UsageError(f"{manifest.name} has no training image with a segmentation mask: pass --masks GLOB")
    values = np.array(manifest.mask_values or infer_mask_values(manifest.mask_classes))
    mask_values = (unpack_colors(values) if values.max() >= COLOR_FLAG else values).tolist()
    return TaskSpec(kind="segmentation", class_names=tuple(manifest.mask_classes), mask_values=mask_values)


def make_task_spec(manifest: Manifest, train: Subset, method: str) -> TaskSpec:
    """Return the task of the supervised `method`. A classifier has the classes that occur in `train`."""
    train = train.expand_sample()
    if method == SEGMENTATION:
        return _make_segmentation_spec(manifest, train)
    names = tuple(manifest.classes[label] for label in np.unique(train.select_labeled().labels))
    if len(names) < 2:
        raise UsageError(
            f"{manifest.name} has {len(names)} labelled class(es) in training, expected at least 2: "
            "pass class directories or --labels FILE"
        )
    if label_sets := decode_label_sets(names):
        return TaskSpec(kind="multi_label", class_names=tuple(sorted(set().union(*label_sets))))
    return TaskSpec(kind="classification", class_names=names)


def encode_targets(task: TaskSpec, manifest: Manifest, labels: np.ndarray) -> np.ndarray:
    """Map the class ids `labels` [N] to logit indices [N], or for multi-label tasks to binary targets [N, K].

    The target of an unlabelled image is -1, and so is the index of a class that `task` lacks.
    """
    if task.kind == "multi_label":
        label_sets = decode_label_sets(manifest.classes) or [{name} for name in manifest.classes]
        rows = [[name in label_set for name in task.class_names] for label_set in label_sets]
        return np.array([*rows, [-1] * len(task.class_names)], np.int8)[labels]
    indices = {name: index for index, name in enumerate(task.class_names)}
    return np.array([*(indices.get(name, -1) for name in manifest.classes), -1])[labels]


def select_annotated(task: TaskSpec, subset: Subset) -> Subset:
    """Return the images that have a label or, for segmentation, a mask."""
    return subset.select_masked() if task.is_segmentation else subset.select_labeled()


def count_class_areas(images: Subset, class_count: int) -> np.ndarray:
    """Return the pixel counts [N, class_count] of the masks of `images`."""
    masks = map(images.reader.read_mask, images.indices)
    return np.array([np.bincount(mask.ravel(), minlength=class_count)[:class_count] for mask in masks])


def _order_by_typicality(images: Subset, class_count: int) -> np.ndarray:
    """Return the positions of `images`, beginning with those whose fraction of each class's area is nearest to 1 / N.

    Holding out the one or two masks that show a rare class can cost five points of mIoU.
    """
    areas = count_class_areas(images, class_count)
    return np.square(areas / areas.sum(0).clip(1) - 1 / len(areas)).sum(1).argsort(kind="stable")


def _select_validation(task: TaskSpec, annotated: Subset) -> np.ndarray:
    """Return a mask of whole groups. It is all False if that would take too many images from training."""
    image_count, no_images = len(annotated.indices), np.zeros(len(annotated.indices), bool)
    min_count, max_count = MASK_VALIDATION_COUNTS if task.is_segmentation else LABEL_VALIDATION_COUNTS
    fraction = np.clip(VALIDATION_FRACTION * image_count, min_count, max_count) / image_count
    if fraction > MAX_VALIDATION_FRACTION:
        return no_images
    strata = annotated.labels if task.kind == "classification" else no_images.astype(int)
    group_ids = annotated.indices if annotated.group_ids is None else annotated.group_ids
    order = np.arange(image_count)
    if task.is_segmentation and image_count <= MAX_RANKED_MASK_COUNT:
        order = _order_by_typicality(annotated, len(task.class_names))
    is_validation = select_holdout(strata[order], group_ids[order], fraction)[order.argsort()]
    is_validation &= np.isin(group_ids, group_ids[~np.isin(strata, strata[~is_validation])], invert=True)
    return is_validation if is_validation.mean() <= 2 * MAX_VALIDATION_FRACTION else no_images


class TaskSplits(NamedTuple):
    """A partition of a run's training images. No group has images both in `validation` and in another part."""

    train: Subset
    validation: Subset  # empty if the annotated images are too few
    unannotated: Subset

    @classmethod
    def from_subset(cls, task: TaskSpec, images: Subset) -> Self:
        images = images.expand_sample()
        annotated = select_annotated(task, images)
        is_validation = _select_validation(task, annotated)
        is_unannotated = ~np.isin(images.indices, annotated.indices)
        validation = annotated.select_by_mask(is_validation)
        if images.group_ids is not None and validation.group_ids is not None:
            is_unannotated &= ~np.isin(images.group_ids, validation.group_ids)
        return cls(annotated.select_by_mask(~is_validation), validation, images.select_by_mask(is_unannotated))


def list_epoch_indices(task: TaskSpec | None, images: Subset, config: TrainConfig) -> np.ndarray:
    """Return the sample indices of one epoch. A supervised run repeats annotated images that are too few."""
    if task is None:
        return images.indices
    train, _, unannotated = TaskSplits.from_subset(task, images)
    other_indices = unannotated.indices if config.distillation.teacher else unannotated.indices[:0]
    min_count = max(config.schedule.batch_size, len(other_indices) * MIN_LABELED_FRACTION / (1 - MIN_LABELED_FRACTION))
    return np.append(np.tile(train.indices, int(np.ceil(min_count / len(train.indices)))), other_indices)


def select_epoch_samples(task: TaskSpec | None, images: Subset, config: TrainConfig) -> Subset:
    """Like `list_epoch_indices`, but without a task, a sample still stands for its whole split."""
    return Subset(images.split, images.reader, list_epoch_indices(task, images, config)) if task else images
