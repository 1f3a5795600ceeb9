"""Initialises the head of a supervised run with a linear probe on the frozen backbone."""

from collections.abc import Callable
from copy import deepcopy
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.task_spec import TaskSpec
from fastssl.engine.trainer import Trainer
from fastssl.evaluation import segmentation
from fastssl.evaluation.probes import fit_classifier
from fastssl.evaluation.segmentation_protocol import MAX_FITTED_MASK_COUNT, fit_subset_probe
from fastssl.evaluation.task_protocol import extract_head_inputs
from fastssl.models.weights import StateDict, save_weights
from fastssl.objectives.distillation import FrozenTeacher
from fastssl.objectives.objective import estimate_forward_pass_cost
from fastssl.runs.datasets import split_dataset
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec
from fastssl.runs.task_data import TARGET_FIELD, TaskSplits, count_class_areas
from fastssl.training.finetuning.smoothing import regress_logits, smooth_features
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.splits import Subset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger

MAX_PROBE_IMAGE_COUNT = 20_000
MAX_TEACHER_DEFICIT = 0.02  # in the mean out-of-fold probability of the true label
ABSENT_CLASS_LOGIT = -30.0  # of a class that occurs in no fitted mask


def get_supervised_term(trainer: Trainer) -> Any:
    return trainer.objective.terms[trainer.config.objective.method]


def _select_probe_images(task: TaskSpec, images: Subset) -> Subset:
    return TaskSplits.from_subset(task, images).train.select_first(MAX_PROBE_IMAGE_COUNT)


def estimate_probe_step_count(spec: RunSpec, dataset: PreparedDataset) -> int:
    """Return the number of training steps that cost as much as the probe's features. It is 0 without a task."""
    if spec.task is None:
        return 0
    image_count = len(_select_probe_images(spec.task, split_dataset(dataset, spec.config.dataset).train).indices)
    image_count = min(image_count, MAX_FITTED_MASK_COUNT) if spec.task.is_segmentation else image_count
    return round(image_count / (estimate_forward_pass_cost(spec.config) * spec.config.schedule.batch_size))


def _fit_layer(layer: nn.Linear, features: Tensor, images: Subset) -> float:
    """Write a calibrated classifier to `layer`, and return the mean out-of-fold probability of the true labels.

    Multi-hot targets get one binary classifier for each class.
    """
    features, targets = features.cpu(), torch.from_numpy(images.fields[TARGET_FIELD]).long()
    if targets.ndim == 1:
        probe, probabilities = fit_classifier(features, targets, layer.out_features, images.group_ids)
        layer.weight[:], layer.bias[:] = probe.weight, probe.bias
        return probabilities.gather(1, targets[:, None]).mean().item()
    scores = []
    for index, column in enumerate(targets.T):
        probe, probabilities = fit_classifier(features, column, 2, images.group_ids)
        layer.weight[index], layer.bias[index] = probe.weight[1] - probe.weight[0], probe.bias[1] - probe.bias[0]
        scores.append(probabilities.gather(1, column[:, None]).mean().item())
    return fmean(scores)


def _fit_teacher_probe(probe: nn.Linear, features: Tensor, labeled: Subset) -> float:
    """Fit `probe` with or without smoothing, whichever cross-validates better, and return that score.

    Args:
        features: Unit vectors [N, D] of the images of `labeled`, followed by those of unlabelled images.
    """
    label_count, smoothed_features, smoothed_probe = len(labeled.indices), smooth_features(features), deepcopy(probe)
    score = _fit_layer(probe, features[:label_count], labeled)
    smoothed_score = _fit_layer(smoothed_probe, smoothed_features[:label_count], labeled)
    if smoothed_score > score:  # a step sees only its own images' features, so the probe must apply to those
        regress_logits(probe, features, smoothed_probe.cpu()(smoothed_features))
    return max(score, smoothed_score)


def _fit_classifiers(trainer: Trainer, term: Any, images: Subset) -> None:
    assert trainer.spec.task
    features = extract_head_inputs(trainer.make_extractor(), images, "Frozen features")
    term.head.fit_normalization(features)
    own_score = _fit_layer(term.head, term.head.normalize_features(features), images)
    unlabeled = TaskSplits.from_subset(trainer.spec.task, trainer.splits.train).unannotated
    graph_images = images._replace(indices=np.append(images.indices, unlabeled.indices[:MAX_PROBE_IMAGE_COUNT]))
    teacher_scores = []
    for (name, probe), cache in zip(term.teacher_probes.items(), trainer.teacher_features, strict=True):
        teacher = trainer.objective.teachers[name]
        assert isinstance(teacher, FrozenTeacher)
        features = F.normalize(cache(graph_images) - teacher.mean_features.cpu())
        teacher_scores.append(_fit_teacher_probe(probe, features, images))
    if teacher_scores and fmean(teacher_scores) < own_score - MAX_TEACHER_DEFICIT:
        term.pseudo_label_weight.zero_()
        logger.warning("In cross-validation the teacher is less accurate than the model, so its labels are not used")


def _fit_segmenter(trainer: Trainer, term: Any, images: Subset) -> None:
    class_count = len(term.class_weights)
    probe = fit_subset_probe(trainer.make_extractor().iter_feature_maps, images, class_count)
    if probe is None:
        raise UsageError(f"every pixel of the {len(images.indices):,} training mask(s) is ignored: check --mask-ignore")
    term.head.probe.weight.zero_()[probe.classes] = probe.weights[..., None, None]
    term.head.probe.bias.fill_(ABSENT_CLASS_LOGIT)[probe.classes] = probe.biases
    areas = count_class_areas(images.select_first(MAX_FITTED_MASK_COUNT), class_count).sum(0)
    # An unseen class gets the weight of the rarest class, and the mean weight of a pixel is 1.
    weights = np.maximum(areas, areas[areas > 0].min(initial=areas.sum() + 1)) ** -segmentation.CLASS_WEIGHT_EXPONENT
    term.class_weights.copy_(torch.from_numpy(weights / np.average(weights, weights=areas + 1)))


def _log_splits(trainer: Trainer) -> None:
    task = trainer.spec.task
    assert task
    train, validation, unannotated = (len(part.indices) for part in TaskSplits.from_subset(task, trainer.splits.train))
    noun = "masks" if task.is_segmentation else "labelled images"
    logger.info(f"{train:,} {noun} of {len(task.class_names):,} classes train, and {validation:,} validate")
    if unannotated and trainer.spec.teachers:
        logger.info(f"A linear probe on the teacher's features labels {unannotated:,} other images")
    elif unannotated:
        hint = "" if task.is_segmentation else ": to learn from them, add --teacher dinov2"
        logger.info(
            f"{unannotated:,} images have no {'mask' if task.is_segmentation else 'label'}, and are not used{hint}"
        )


def initialize_head(trainer: Trainer, run: RunDirectory) -> None:
    """Fit the probe on rank 0, save it as the run's baseline, and load it on all ranks."""
    task = trainer.spec.task
    assert task
    term = get_supervised_term(trainer)
    fit_term: Callable[[Trainer, Any, Subset], None] = _fit_segmenter if task.is_segmentation else _fit_classifiers

    @torch.no_grad()
    def fit_and_save() -> StateDict:
        _log_splits(trainer)
        fit_term(trainer, term, _select_probe_images(task, trainer.splits.train))
        save_weights(run.probe_weights_path, term.head)
        return {name: tensor.cpu() for name, tensor in term.state_dict().items()}

    term.load_state_dict(trainer.distributed.run_on_main_process(fit_and_save))
