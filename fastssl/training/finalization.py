"""Writes the results of a run that has taken all its steps: its weights, its scores and its report."""

import copy
import json
from pathlib import Path

from torch import nn

from fastssl.engine.builder import Resources, build_trainer
from fastssl.engine.trackers import MetricsRow
from fastssl.engine.trainer import CustomObjects, Trainer
from fastssl.evaluation import evaluator
from fastssl.evaluation.outliers import fit_run_outlier_detector
from fastssl.evaluation.protocol import EvaluationSplit
from fastssl.evaluation.segmentation_protocol import SegmentationTask
from fastssl.evaluation.task_protocol import evaluate_task
from fastssl.inference.extractor import FeatureExtractor
from fastssl.models import weights
from fastssl.models.dense_features import add_stage_pooling, has_feature_map
from fastssl.models.task_heads import ClassificationHead, StageNormalization
from fastssl.objectives.objective import estimate_forward_pass_cost
from fastssl.reports.report import report
from fastssl.runs.checkpoints import load_checkpoint, rebuild_backbone
from fastssl.runs.datasets import open_run_dataset
from fastssl.runs.model_metadata import make_file_metadata
from fastssl.runs.run_directory import RunDirectory, write_text_atomically
from fastssl.runs.spec import RunSpec
from fastssl.runs.task_data import TaskSplits
from fastssl.runtime import hardware
from fastssl.runtime.distributed import SINGLE_PROCESS, DistributedContext
from fastssl.training.cpu_limits import count_forward_cost
from fastssl.training.finetuning.selection import select_task_weights
from fastssl.training.report_data import save_report_data
from fastssl.training.weight_interpolation import interpolate_weights
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import console, logger

# A run is fully evaluated if that adds at most this fraction to its forward passes, or is within both limits below.
MAX_EVALUATION_FRACTION = 0.1
MAX_EVALUATION_FLOPS = {"cpu": 2e12, "cuda": 1e15}
MAX_EVALUATION_IMAGE_COUNT = {"cpu": 20_000, "cuda": 200_000}  # bounds the cost of the kNN and linear probes


def finalize_run(
    run_directory: str | Path,
    module: nn.Module | None = None,
    spec: RunSpec | None = None,
    custom: CustomObjects | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> MetricsRow:
    """Compute the results from the run's last checkpoint.

    Args:
        run_directory: A run whose checkpoint is of its last step.
        module: The user's custom backbone, if the run has one.
        spec: The run's spec, if its system options or --blend differ from the stored ones.
        custom: The user's loss classes and teacher modules, if the run has any.
        distributed: The ranks that make this call. They share the evaluation, and rank 0 does the rest.

    Returns:
        The final accuracies and mIoU as a row of metrics, which is empty if the run was not evaluated, or on another
        rank than 0.
    """
    run = RunDirectory(run_directory)
    trainers: list[Trainer] = []  # only rank 0 has one

    def save_weights() -> None:
        trainers.append(_load_final_trainer(run, module, spec, custom or CustomObjects()))
        _save_final_weights(trainers[0], run)
        run.previous_checkpoint_path.unlink(missing_ok=True)

    distributed.run_on_main_process(save_weights)  # first, so that a failure below cannot lose them
    row = {}
    try:
        if distributed.run_on_main_process(lambda: not trainers[0].spec.task and _should_evaluate(trainers[0])):
            row = _evaluate_run(run, distributed.run_on_main_process(lambda: trainers[0].spec), module, distributed)
        for trainer in trainers:
            if trainer.spec.task and (
                scores := evaluate_task(run, trainer.data, trainer.device, trainer.dtype, module)
            ):
                write_text_atomically(run.task_scores_path, json.dumps(scores) + "\n")
                row = {f"final_{key}": scores[key]["score"] for key in ("finetuned", "frozen_probe")}
                row["step"] = trainer.spec.step_count
            save_report_data(trainer, run, module)
            report(run.path)
    except BaseException:
        logger.warning(f"The backbone is saved as {run.weights_path}, but its report is not: repeat the command")
        raise
    return row if distributed.is_main_process else {}


def _load_final_trainer(
    run: RunDirectory, module: nn.Module | None, spec: RunSpec | None, custom: CustomObjects
) -> Trainer:
    spec = (spec or run.load_spec()).replace_options(loader="stream", compile="off", cuda_graph="off", experimental=())
    checkpoint = load_checkpoint(run)
    if not checkpoint or checkpoint["step"] < spec.step_count:
        step = checkpoint["step"] if checkpoint else 0
        raise UsageError(f"the checkpoint of {run.path} is at step {step:,} of {spec.step_count:,}: resume it first")
    system = spec.config.system
    backbone = rebuild_backbone(spec, checkpoint["backbone"], module)
    resources = Resources(open_run_dataset(spec), hardware.resolve_device(system.device), custom=custom)
    with console.capture():  # training logged the same messages
        trainer = build_trainer(spec, backbone, resources, check_terms=False)
    # The optimizer is unused, and its state may not fit: Muon selects its matrices by their initial values.
    trainer.load_state_dict(checkpoint | {"optimiser": {}})
    return trainer


def _evaluate_run(
    run: RunDirectory, spec: RunSpec, module: nn.Module | None, distributed: DistributedContext
) -> MetricsRow:
    """Evaluate on all ranks if all see the weights that rank 0 wrote, and otherwise on rank 0."""
    path, system = run.weights_path, spec.config.system
    is_shared = len(set(distributed.run_on_all_ranks(lambda: path.exists() and path.stat().st_mtime_ns))) == 1
    if not (is_shared or distributed.is_main_process):
        return {}
    all_ranks = is_shared and distributed.world_size > 1
    scores = evaluator.eval(run.path, None, system.device, system.precision, backbone=module, all_ranks=all_ranks)
    return {f"final_{key}": scores[key] for key in ("knn", "linear", "miou") if key in scores} | {
        "step": spec.step_count
    }


def _save_final_weights(trainer: Trainer, run: RunDirectory) -> None:
    """Write the run's weights, unless it has those of this --blend. Results of earlier weights are deleted.

    Deleting the weights marks the run as unfinished, so that after a crash it resumes from its last checkpoint.
    """
    config = trainer.config
    if run.is_finished and config.model.blend == run.load_spec().config.model.blend:
        return
    is_blended = (config.model.init or trainer.spec.backbone.is_custom_module) and config.model.blend != (1,)
    head = None
    if trainer.spec.task:
        extractor, head = select_task_weights(trainer, run)
    else:
        extractor = interpolate_weights(trainer, run) if is_blended else trainer.make_extractor()
    results = run.report_path, run.report_data_path, run.scores_path, run.predictions_path, run.task_scores_path
    for path in (*results, *run.path.glob(run.get_result_path("*").name), run.weights_path):
        path.unlink(missing_ok=True)
    run.upload_changes()
    run.save_spec(trainer.spec)
    if head is not None:
        weights.save_weights(run.head_weights_path, head)
        _save_outlier_detector(trainer, extractor, head, run)
    weights.save_weights(run.weights_path, extractor.backbone, make_file_metadata(trainer.spec))
    run.upload_changes()


def _save_outlier_detector(trainer: Trainer, extractor: FeatureExtractor, head: nn.Module, run: RunDirectory) -> None:
    """A segmenter has no detector, and neither has a classifier without validation images."""
    run.outlier_detector_path.unlink(missing_ok=True)
    if (task := trainer.spec.task) and isinstance(head, ClassificationHead):
        splits = TaskSplits.from_subset(task, trainer.splits.train)
        network = nn.Sequential(add_stage_pooling(extractor.backbone), StageNormalization(head.stage_dims))
        extractor = FeatureExtractor(network, extractor.transform.preprocessing, trainer.device, trainer.dtype)
        if detector := fit_run_outlier_detector(extractor, splits.train, splits.validation):
            write_text_atomically(run.outlier_detector_path, detector.serialize())


def _count_evaluated_images(trainer: Trainer) -> int:
    """Return an upper bound on the forward passes that score one backbone, which is 0 if nothing can be scored."""
    image_count = 0
    if trainer.splits.can_evaluate:
        split = EvaluationSplit.from_dataset(*trainer.data)
        image_count += len(split.train.indices) + len(split.test.indices)
    if has_feature_map(trainer.backbone):
        task = SegmentationTask.from_splits(trainer.data.dataset.manifest, trainer.splits)
        image_count += task.forward_pass_count if task else 0
    return image_count


def _should_evaluate(trainer: Trainer) -> bool:
    image_count, device_type = _count_evaluated_images(trainer), trainer.device.type
    if not image_count:
        return False
    pass_count = 2 * image_count  # for the trained and the initial weights
    passes_per_step = estimate_forward_pass_cost(trainer.config) * trainer.config.schedule.batch_size
    if pass_count <= MAX_EVALUATION_FRACTION * passes_per_step * trainer.spec.step_count:
        return True
    backbone = copy.deepcopy(trainer.backbone).cpu()
    flops = pass_count * count_forward_cost(backbone, trainer.spec.image_size, trainer.spec.channel_count).flops
    return flops <= MAX_EVALUATION_FLOPS[device_type] and image_count <= MAX_EVALUATION_IMAGE_COUNT[device_type]
