"""Ends a supervised run with its trained weights, blended towards the frozen probe if they validate below it."""

import copy
import shlex

from torch import nn

from fastssl.config.task_spec import TaskSpec
from fastssl.engine.trainer import Trainer
from fastssl.evaluation.task_protocol import METRIC_NAMES, score_head
from fastssl.inference.extractor import FeatureExtractor
from fastssl.models.weights import load_weights
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.task_data import TaskSplits, count_class_areas, encode_targets
from fastssl.training.finetuning.probe import get_supervised_term
from fastssl.training.weight_interpolation import WeightInterpolator
from fastssl_pipelines.storage.dataset import Manifest
from fastssl_pipelines.storage.splits import Subset
from fastssl_pipelines.utils.terminal import logger


def _describe_fraction(fraction: float) -> str:
    return {0: "the frozen probe", 1: "the fine-tuned weights"}.get(fraction, f"--blend {fraction:g}")  # type: ignore[call-overload]


def _count_present_classes(task: TaskSpec, manifest: Manifest, images: Subset) -> int:
    if task.is_segmentation:
        return int(count_class_areas(images, len(task.class_names)).any(0).sum())
    return int(encode_targets(task, manifest, images.labels).any(0).sum())


def score_validation(
    task: TaskSpec, extractor: FeatureExtractor, head: nn.Module, manifest: Manifest, images: Subset
) -> float:
    """Return the score of `score_head`, except that a mean over classes is over those that occur in `images`.

    Otherwise one false pixel of an absent class would add a zero to one model's mean, and not to another's.
    """
    scores = score_head(task, extractor, head, manifest, images)
    if "by_class" not in scores:
        return scores["score"]
    return sum(scores["by_class"].values()) / max(1, _count_present_classes(task, manifest, images))


def select_task_weights(trainer: Trainer, run: RunDirectory) -> tuple[FeatureExtractor, nn.Module]:
    """Return the backbone and the head for the largest --blend fraction that validates as well as the smallest.

    Selecting the highest score would overfit the validation split, which may have only ten images.
    """
    task, trained_head = trainer.spec.task, get_supervised_term(trainer).head
    assert task
    interpolator = WeightInterpolator(trainer, load_weights(run.initial_weights_path))
    head, probe_state = copy.deepcopy(trained_head).eval(), load_weights(run.probe_weights_path)

    def load_fraction(fraction: float) -> tuple[FeatureExtractor, nn.Module]:
        trained_items = trained_head.state_dict().items()
        head.load_state_dict({name: probe_state[name].to(value).lerp(value, fraction) for name, value in trained_items})
        return interpolator.load_fraction(fraction), head

    fractions = sorted(set(trainer.config.model.blend), reverse=True)
    validation = TaskSplits.from_subset(task, trainer.splits.train).validation
    if len(fractions) == 1:
        return load_fraction(fractions[0])
    if not len(validation.indices):
        logger.warning("There are too few annotated images to validate on, so the result may be below the frozen probe")
        return load_fraction(fractions[0])
    manifest = trainer.data.dataset.manifest
    scores: dict[float, float] = {}
    for fraction in fractions[-1], *fractions[:-1]:
        scores[fraction] = score_validation(task, *load_fraction(fraction), manifest, validation)
        if len(scores) > 1 and scores[fraction] >= scores[fractions[-1]]:
            break
    else:
        fraction = fractions[-1]
    listing = ", ".join(f"{score:.1f}% for {_describe_fraction(key)}" for key, score in scores.items())
    logger.info(f"The {METRIC_NAMES[task.kind]} on {len(validation.indices):,} validation images is {listing}")
    if fraction != fractions[0]:
        command = f"fastssl train --out {shlex.quote(run.location)} --blend 1"
        logger.warning(f"The run keeps {_describe_fraction(fraction)}. For the fine-tuned weights: {command}")
    return load_fraction(fraction)
