"""Measures a finished run on a sample of its images, and stores the results for its report."""

import numpy as np
import torch
from torch import nn

from fastssl.engine.trainer import Trainer
from fastssl.inference.encoders import load_encoder, load_initial_encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.task_model import load_head
from fastssl.objectives.base import ForwardOutputs
from fastssl.reports.dense_analysis import analyze_feature_maps
from fastssl.reports.feature_analysis import analyze_features, compute_neighbor_precision
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.loaders.builtin import MmapLoader
from fastssl_pipelines.utils.atomic import atomic_write

MAX_TERM_IMAGE_COUNT = 512


def _collect_term_data(trainer: Trainer) -> dict[str, np.ndarray]:
    """Run the loss terms on evaluation images, if there are any. This updates the trainer's running statistics."""
    objective, transform, splits = trainer.objective, trainer.step_runner.transform, trainer.splits
    subset = splits.evaluation if len(splits.evaluation.indices) > 1 else splits.train
    indices = subset.indices[: min(MAX_TERM_IMAGE_COUNT, 2 * trainer.config.schedule.batch_size)]
    batch = MmapLoader(subset.reader, trainer.device).load_batch(indices)
    step_index = trainer.spec.step_count  # its random parameters were never trained on
    view_size = trainer.schedule.get_view_size(step_index)
    transform.sample_params(trainer.step_runner.seed, step_index, batch.descriptors, view_size)
    images, augmentation = transform.render(batch.pixels.to(trainer.device))
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=False):
        outputs = ForwardOutputs(objective.student(images), {}, augmentation)
        term_data = [term.collect_report_data(outputs) for term in objective.terms.values()]  # type: ignore[operator]
    return {name: values.cpu().numpy() for data in term_data for name, values in data.items()}


def save_report_data(trainer: Trainer, run: RunDirectory, module: nn.Module | None) -> None:
    """`trainer` holds the last checkpoint of `run`, and `module` is the user's custom backbone, if there is one."""
    evaluator = trainer.online_evaluator
    initial_encoder, final_encoder = load_initial_encoder(run, module), load_encoder(run.path, module)
    initial_extractor, final_extractor = (
        FeatureExtractor(encoder.backbone, encoder.preprocessing, trainer.device, trainer.dtype)
        for encoder in (initial_encoder, final_encoder)
    )
    initial_extractor.calibrate_uninitialized_norms(trainer.splits.train, evaluator.image_count // 2)
    data = analyze_features(trainer.data.dataset, evaluator, final_extractor)
    initial = evaluator.evaluate(initial_extractor, "lbfgs")
    initial_metrics = initial.metrics | compute_neighbor_precision(evaluator, initial.features)
    data |= {f"start_{name}": value for name, value in initial_metrics.items()}
    if teacher_metrics := [evaluator.evaluate(features, "lbfgs").metrics for features in trainer.teacher_features]:
        data |= {f"teachers_{name}": [metrics[name] for metrics in teacher_metrics] for name in teacher_metrics[0]}
    extractors = {"start_": initial_extractor, "": final_extractor}
    heads = None
    if trainer.spec.task and trainer.spec.task.is_segmentation:
        paths = {"start_": run.probe_weights_path, "": run.head_weights_path}
        heads = {prefix: load_head(run, final_encoder.backbone, path) for prefix, path in paths.items()}
    data |= analyze_feature_maps(trainer.data.dataset.manifest, trainer.splits, extractors, heads)
    if trainer.stage_seconds:
        data |= {"stages": list(trainer.stage_seconds), "stage_seconds": list(trainer.stage_seconds.values())}
    data |= _collect_term_data(trainer)
    with atomic_write(run.report_data_path) as temporary_path:
        np.savez(temporary_path, **data)
