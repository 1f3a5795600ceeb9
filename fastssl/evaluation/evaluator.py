"""`fastssl eval`: the scores of runs and pretrained models, and of each run's initial weights and teachers."""

import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fastssl.config.model_names import format_model_name, is_run_path
from fastssl.config.schema import Device, InferencePrecision, Probe
from fastssl.evaluation import protocol
from fastssl.evaluation.protocol import LINEAR_PROBES, MAX_TEST_COUNT, MAX_TRAIN_COUNT, EvaluationSplit, Predictions
from fastssl.evaluation.segmentation_protocol import SegmentationTask
from fastssl.evaluation.shared_pass import SharedPassExtractor
from fastssl.evaluation.task_protocol import evaluate_task
from fastssl.inference.encoders import Model, check_options_apply, load_encoder, load_initial_encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.teacher_features import TeacherFeatures
from fastssl.models.dense_features import has_feature_map
from fastssl.runs.datasets import DatasetSplits, open_evaluation_splits
from fastssl.runs.run_directory import RunDirectory, write_text_atomically
from fastssl.runs.scores import Scores, get_protocol
from fastssl.runtime import hardware
from fastssl.runtime.cpu_scheduler import enable_cpu_time_slicing
from fastssl.runtime.distributed import SINGLE_PROCESS, DistributedContext, init_distributed
from fastssl_pipelines.preparation.leakage import NO_HOLDOUT_NOTE
from fastssl_pipelines.sources.read_options import LabelsArgument, ReadOptions
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.url_arguments import accept_urls

TOO_FEW_MASKS = "masks in fewer than 2 groups of related images"


def _check_can_evaluate(images: DatasetSplits) -> None:
    """Raise UsageError if `images`, which have no usable masks, have no usable labels either."""
    manifest = images.dataset.manifest
    if images.splits.can_evaluate:
        return
    if NO_HOLDOUT_NOTE in manifest.summary:
        raise UsageError(
            f"{manifest.name} cannot be scored without leakage, since each class is in one group of related images: "
            "add images of other groups, or pass --groups none if a column or directories define the groups"
        )
    if manifest.mask_classes:
        raise UsageError(f"{manifest.name} has no labels to score, and has {TOO_FEW_MASKS}: add masks of other images")
    raise UsageError(f"{manifest.name} has no labels, or only one class: pass labelled --data, or use `fastssl report`")


def _check_shots(shots: int, split: EvaluationSplit | None, segmentation: SegmentationTask | None) -> None:
    limits = {}
    if split:
        labels = np.append(split.train.labels, split.test.labels) if split.is_cross_validated else split.train.labels
        # Cross-validation needs one query.
        limits["the largest class"] = int(np.bincount(labels).max()) - split.is_cross_validated
    if segmentation:
        limits["the masks"] = len(segmentation.train.indices)
    name, max_shots = max(limits.items(), key=lambda item: item[1])
    if shots > max_shots:
        raise UsageError(f"--shots is {shots}, expected at least 1 and, for {name}, at most {max_shots}")


class Evaluator:
    """Scores any number of models on the same images, with the same probes.

    All ranks of `distributed` must make the same calls. They divide the forward passes, and receive rank 0's scores.
    """

    def __init__(
        self,
        images: DatasetSplits,
        device: Device,
        precision: InferencePrecision,
        probe: Probe,
        shots: int | None = None,
        use_masks: bool = False,
        distributed: DistributedContext = SINGLE_PROCESS,
        has_trained_on_labels: bool = False,
    ) -> None:
        self.distributed = distributed
        self.dataset, self.splits = images
        manifest = self.dataset.manifest
        if probe not in LINEAR_PROBES:
            raise UsageError(f"--probe is {probe!r}, expected one of {', '.join(LINEAR_PROBES)}")
        if shots is not None and shots < 1:
            raise UsageError(f"--shots is {shots}, expected at least 1")
        self.segmentation = task = SegmentationTask.from_splits(manifest, self.splits, shots) if use_masks else None
        if task is None:
            _check_can_evaluate(images)
        can_pool = not has_trained_on_labels
        self.split = split = (
            EvaluationSplit.from_dataset(*images, can_pool=can_pool) if self.splits.can_evaluate else None
        )
        if shots:
            _check_shots(shots, split, task)
        if split and (len(split.train.indices) == MAX_TRAIN_COUNT or len(split.test.indices) == MAX_TEST_COUNT):
            logger.info(f"Evaluating with at most {MAX_TRAIN_COUNT:,} training and {MAX_TEST_COUNT:,} test images")
        if task and task.is_cross_validated:
            logger.info(
                "The training or the evaluation split has too few masks, so mIoU is cross-validated on "
                f"{len(task.train.indices):,} masks of the {task.train.split} split"
            )
            if has_trained_on_labels:
                logger.warning("A fine-tuned run trained on these masks, so its mIoU is overstated: pass other --data")
        elif use_masks and manifest.mask_classes and not task:
            logger.warning(f"mIoU is not measured, since {manifest.name} has {TOO_FEW_MASKS}")
        self.probe = probe
        self.shots = shots
        self.device = hardware.resolve_device(device)
        self.precision = precision
        hardware.configure_device(self.device)

    def _score_features(self, extract: protocol.FeatureFunction) -> tuple[Scores, Predictions | None]:
        if self.split is None:
            return {}, None

        def run_probes() -> tuple[Scores, Predictions]:
            predictions = features.predict(self.probe)
            return predictions.scores | (features.score_few_shot(self.shots) if self.shots else {}), predictions

        with enable_cpu_time_slicing(self.device, self.distributed.world_size):
            features = self.split.extract_features(extract)
            return self.distributed.run_on_main_process(run_probes)

    def _score_backbone(self, extractor: FeatureExtractor, description: str) -> tuple[Scores, Predictions | None]:
        shared, dense_scores = SharedPassExtractor(extractor.distribute_batches(self.distributed)), {}
        if self.segmentation and has_feature_map(extractor.backbone):
            with enable_cpu_time_slicing(self.device, self.distributed.world_size):
                local_scores = self.segmentation.compute_scores(shared.iter_feature_maps, f"{description}: mIoU")
            dense_scores = self.distributed.run_on_main_process(lambda: local_scores)
        scores, predictions = self._score_features(partial(shared.extract_features, description=description))
        return scores | dense_scores, predictions

    def evaluate_model(
        self, model: Model, module: nn.Module | str | None = None, size: int | None = None
    ) -> tuple[Scores, Predictions | None]:
        """Return the scores, and the predicted labels if the images have labels."""
        manifest, model_name = self.dataset.manifest, format_model_name(model)
        encoder = load_encoder(model, module, size, manifest=manifest)
        if len(encoder.preprocessing.mean) == 3 < manifest.channel_count:
            logger.warning(f"{model_name} sees only the first three of the {manifest.channel_count} bands")
        if self.segmentation and not has_feature_map(encoder.backbone):
            message = f"{model_name} has no feature map, so it has no mIoU"
            if self.split is None:
                raise UsageError(f"{message}, and {manifest.name} has no labels to score: pass labelled --data")
            logger.warning(message)
        extractor = FeatureExtractor.from_encoder(encoder, self.device, self.precision)
        scores, predictions = self._score_backbone(extractor, Path(model_name).name)
        if self.split:
            scores |= {
                "images": self.split.image_count,
                "cross_validated": self.split.is_cross_validated,
                "protocol": get_protocol(manifest, self.split.test.split, self.split.is_cross_validated),
                "leaked_images": self.split.leaked_count,
            }
        if self.segmentation and "miou" in scores:
            scores |= self.segmentation.get_metadata()
        return scores, predictions

    def evaluate_initial_weights(self, run: RunDirectory, module: nn.Module | None = None) -> Scores:
        extractor = FeatureExtractor.from_encoder(load_initial_encoder(run, module), self.device, self.precision)
        extractor.calibrate_uninitialized_norms(self.splits.train)
        scores, _ = self._score_backbone(extractor, "Initial weights")
        return {f"start_{name}": value for name, value in scores.items()}

    def evaluate_teachers(self, run: RunDirectory) -> Scores:
        """Return the teachers' accuracies, from their cached features."""
        scores = {}
        for teacher in run.load_spec().teachers if self.split else ():
            features = TeacherFeatures(teacher, self.dataset, self.device)
            try:
                for subset in self.splits:
                    features.load_split(subset.split, self.distributed)
            except UsageError as error:  # the run's own scores do not need the teacher
                logger.warning(f"The teacher is not evaluated: {error}")
                continue
            scores[teacher.name] = self._score_features(features)[0]
        return {"teachers": scores} if scores else {}

    def evaluate_head(self, run: RunDirectory, module: nn.Module | None = None) -> Scores:
        """Return the scores of a finished fine-tuned run's own head and of its frozen probe."""
        if not (run.load_spec().task and run.is_finished):
            return {}
        images, dtype = (
            DatasetSplits(self.dataset, self.splits),
            hardware.resolve_inference_dtype(self.precision, self.device),
        )
        with enable_cpu_time_slicing(self.device, self.distributed.world_size):
            scores = self.distributed.run_on_main_process(
                partial(evaluate_task, run, images, self.device, dtype, module)
            )
        return {"task": scores} if scores else {}

    def save_scores(self, run: RunDirectory, scores: Scores, predictions: Predictions | None = None) -> None:
        """Save the scores for the report, if `run` is finished and writable, and its configured probe was used."""
        if self.probe == run.load_spec().config.system.probe and run.is_finished and os.access(run.path, os.W_OK):
            if predictions:
                with atomic_write(run.predictions_path) as temporary_path:
                    np.savez_compressed(temporary_path, true=predictions.targets, predicted=predictions.by_probe["knn"])
            write_text_atomically(run.scores_path, json.dumps(scores) + "\n")


@accept_urls()
def eval(
    run: Model | Sequence[Model],
    data: Any = None,
    device: Device = "auto",
    precision: InferencePrecision = "auto",
    probe: Probe | None = None,
    shots: int | None = None,
    size: int | None = None,
    backbone: nn.Module | str | None = None,
    labels: LabelsArgument = None,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    groups: str | int | None = None,
    masks: str | Path | None = None,
    mask_ignore: str | int | None = None,
    frame_interval: float | None = None,
    all_ranks: bool = False,
) -> Scores:
    """Return a model's scores in percent, or for a list of models each one's scores by its name.

    Labels give `knn`, `linear` and with `shots` also `few_shot`. Masks give `miou` and `class_iou`. Each score but
    `class_iou` has an `_interval`. A run adds the same keys for its initial weights with the prefix `start_`, and
    each teacher's accuracies under `teachers`. A fine-tuned run adds `task`, whose `finetuned` and `frozen_probe`
    hold the `score` and `interval` of its own head and of the probe that it started from.

    Args:
        run: A run, a checkpoint file, a pretrained model, a module, or a list of these.
        data: Images with labels or masks, in any form that `prepare` accepts. The default is the first run's data.
        device, precision, size, backbone: As for `embed`.
        probe: The linear probe: "lbfgs", "adam", or "calibrated", which is the classifier of `predict`.
            The default is the first run's probe, or else "lbfgs".
        shots: The number of labelled images for each class in few-shot evaluation, and of masks for `miou`.
        labels, include, exclude, groups, masks, mask_ignore, frame_interval: How to read `data`, as for `prepare`.
        all_ranks: Whether every rank of a torchrun job makes this call. They then divide the images.
    """
    models = [run] if isinstance(run, Model) else list(run)
    named_models = [model for model in models if not isinstance(model, nn.Module)]
    if data is None and models and not named_models:
        raise UsageError(f"{format_model_name(models[0])} has no data set of its own: pass labelled images as data=")
    runs = {index: RunDirectory(model) for index, model in enumerate(models) if is_run_path(model)}
    check_options_apply(models, size, backbone)
    read_options = ReadOptions.from_arguments(
        labels, include, exclude, groups=groups, masks=masks, mask_ignore=mask_ignore, frame_interval=frame_interval
    )
    with init_distributed(hardware.resolve_device(device), all_ranks) as distributed:
        images = open_evaluation_splits(named_models, data, read_options, size)
        probe = probe or (runs[min(runs)].load_spec().config.system.probe if runs else "lbfgs")
        finetuned_hashes = {spec.data_hash for spec in map(RunDirectory.load_spec, runs.values()) if spec.task}
        has_trained_on_labels = images.dataset.manifest.identity in finetuned_hashes
        evaluator = Evaluator(images, device, precision, probe, shots, True, distributed, has_trained_on_labels)
        results = {}
        for index, model in enumerate(models):
            scores, predictions = evaluator.evaluate_model(model, backbone, size)
            if index in runs:
                module = None if isinstance(backbone, str) else backbone
                scores |= evaluator.evaluate_initial_weights(runs[index], module)
                scores |= evaluator.evaluate_head(runs[index], module)
                scores |= evaluator.evaluate_teachers(runs[index])
                if data is None and distributed.is_main_process:
                    evaluator.save_scores(runs[index], scores, predictions)
            name = format_model_name(model)
            results[f"{name}#{index}" if name in results and isinstance(model, nn.Module) else name] = scores
    return results[format_model_name(run)] if isinstance(run, Model) else results
