"""Selects the teacher that labels a classifier's unlabelled images when the user names none."""

import math
from typing import Any

from fastssl.config.schema import round_view_size
from fastssl.config.train_config import TrainConfig
from fastssl.inference.encoders import load_encoder
from fastssl.runs.datasets import split_dataset
from fastssl.runtime import hardware
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger

DEFAULT_TEACHER = "dinov2"
NO_TEACHER = "none"
MAX_TEACHER_SIZE, MIN_TEACHER_SIZE, TEACHER_PATCH_SIZE = 224, 112, 14
MIN_UNLABELED_COUNT = 100
# At MAX_TEACHER_SIZE, two cores take about half a minute for this many images.
CPU_IMAGES_PER_MINUTE = 500
DEFAULT_CPU_MINUTES = 20


def _fit_teacher_size(config: TrainConfig, image_count: int) -> int:
    """Return the input size at which the teacher's pass on a CPU takes about half of --minutes."""
    if hardware.resolve_device(config.system.device).type != "cpu":
        return MAX_TEACHER_SIZE
    area_fraction = CPU_IMAGES_PER_MINUTE * (config.schedule.minutes or DEFAULT_CPU_MINUTES) / image_count
    return round_view_size(MAX_TEACHER_SIZE * math.sqrt(min(1, area_fraction)), TEACHER_PATCH_SIZE)


def select_default_teacher(config: TrainConfig, dataset: PreparedDataset) -> dict[str, Any]:
    """Return the teacher's options if most training images are unlabelled RGB images, and otherwise `{}`."""
    is_labeled = split_dataset(dataset, config.dataset).train.labels >= 0
    labeled_count, unlabeled_count = int(is_labeled.sum()), int((~is_labeled).sum())
    if not (labeled_count and dataset.manifest.colour) or unlabeled_count < max(labeled_count, MIN_UNLABELED_COUNT):
        return {}
    if (size := _fit_teacher_size(config, dataset.manifest.image_count)) < MIN_TEACHER_SIZE:
        return {}
    logger.info(f"Most images have no label, so {DEFAULT_TEACHER} labels them. To ignore them: --teacher {NO_TEACHER}")
    try:
        load_encoder(DEFAULT_TEACHER, max_size=size)
    except UsageError as error:  # a machine without network access can still train on the labelled images
        logger.warning(f"Training without a teacher: {error}")
        return {}
    return {"teacher": DEFAULT_TEACHER, "teacher_size": size}
