"""The messages that open and close a run."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np

from fastssl.config.methods import CUSTOM_METHOD, DISTILLATION_ONLY
from fastssl.engine.trainer import Trainer
from fastssl.reports.measurements import ACCURACY_TITLES, Measurements
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.scores import describe_scored_masks, describe_task_scores
from fastssl.runtime import hardware
from fastssl_pipelines.utils.terminal import logger


def log_run_start(trainer: Trainer, run: RunDirectory) -> None:
    config, objective = trainer.config, trainer.config.objective
    branches = f" with {objective.branches} branches" if objective.branches > 1 else ""
    names = [] if objective.method in (CUSTOM_METHOD, DISTILLATION_ONLY) else [objective.method]
    names += [loss["name"] for loss in objective.losses]
    objectives = [f"by {' + '.join(names)}{branches}"] if names else []
    objectives += [f"from {Path(name).name}" for name in config.distillation.teacher]
    geometry = f" + {config.geometry.geo}" if config.geometry.geo != "none" else ""
    min_size, max_size = min(trainer.schedule.view_sizes), max(trainer.schedule.view_sizes)
    sizes = f"{min_size} to {max_size} px" if min_size < max_size else f"{max_size} px"
    sizes += "" if min_size == config.views.size else f" (evaluated at {config.views.size} px)"
    logger.info(f"Data: {trainer.data.dataset}")
    logger.info(
        f"Training {config.model.backbone} {' and '.join(objectives)}{geometry} on views of {sizes}, in {run.location}"
    )
    logger.info(
        f"{trainer.spec.step_count:,} steps of {config.schedule.batch_size} images on "
        f"{hardware.get_device_name(trainer.device)} ({trainer.describe_execution()})"
    )
    if trainer.spec.backbone.is_custom_module:
        logger.info("Commands cannot rebuild a custom module: use the Python API for this run, with backbone=")
    if trainer.completed_step_count:
        logger.info(f"Resuming after step {trainer.completed_step_count:,}")


def _format_score(title: str, key: str, measurements: Measurements) -> str:
    line = f"  {title} {measurements.final[key]:.1f}%"
    if interval := measurements.final.get(f"{key}_interval"):
        line += " ({:.1f} to {:.1f})".format(*interval)
    if key in measurements.initial:
        line += f", from {measurements.initial[key]:.1f}% at the start"
    return line


def _log_accuracies(measurements: Measurements) -> None:
    keys = [key for key in measurements.accuracy_keys if key.removeprefix("sample_") in ("knn", "linear")]
    logger.info(f"Accuracy on {measurements.scored_images}:")
    for key in keys:
        logger.info(_format_score(ACCURACY_TITLES[key], key, measurements))
    for name, scores in measurements.teachers:
        if accuracies := [f"{ACCURACY_TITLES[key]} {scores[key]:.1f}%" for key in keys if key in scores]:
            logger.info(f"The teacher {Path(name).name} has {' and '.join(accuracies)}")


def _log_miou(measurements: Measurements, data: dict[str, Any]) -> None:
    """Log the mIoU of the full evaluation, or else that of the sample in the report's `data`."""
    if "miou" in measurements.final:
        logger.info(f"Segmentation of {describe_scored_masks(measurements.final)}:")
        logger.info(_format_score("mIoU", "miou", measurements))
    elif "class_iou" in data:
        final, initial = (np.nanmean(data[key]) for key in ("class_iou", "start_class_iou"))
        logger.info(f"Segmentation of a sample of {data['scored_mask_count']} images:")
        logger.info(f"  sample mIoU {final:.1f}%, from {initial:.1f}% at the start")


def _log_task_summary(run: RunDirectory) -> None:
    logger.info(f"Report: {run.report_path}")
    if not run.load_spec().backbone.is_custom_module:
        logger.info(f"Next: fastssl export {shlex.quote(run.location)} --out model.onnx")
    scores = run.load_task_scores()
    logger.info(describe_task_scores(scores) if scores else "No test image is annotated, so there is no test score")


def log_run_summary(run: RunDirectory) -> None:
    if run.load_spec().task:
        _log_task_summary(run)
        return
    data, quoted_path = run.load_report_data(), shlex.quote(run.location)
    measurements = Measurements.from_run(run)
    if "knn" in data:
        _log_accuracies(measurements)
    elif data:
        logger.info(f"Effective rank of the features: {data['rank']:.0f}, from {data['start_rank']:.0f} at the start")
    _log_miou(measurements, data)
    if regressions := measurements.describe_regressions():
        logger.warning(f"{regressions}. The initial weights are in {run.initial_weights_path}")
    logger.info(f"Backbone: {run.location}/{run.weights_path.name}")
    logger.info(f"Report: {run.report_path}")
    if run.load_spec().backbone.is_custom_module:
        logger.info(f"Next: fastssl.load_backbone({run.location!r}, backbone=your_module)")
    elif data.keys() & {"knn", "class_iou"} and not run.scores_path.exists():
        logger.info(f"Next: fastssl eval {quoted_path}")
    else:
        logger.info(f"Next: fastssl embed {quoted_path} IMAGES --out features.npz")
