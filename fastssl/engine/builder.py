"""Builds a `Trainer` from a `RunSpec`. Nothing is written to disk."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from fastssl.config.task_spec import TaskSpec
from fastssl.config.train_config import ResolvedConfig, check_batch_size
from fastssl.engine.execution import enable_compile_fallback, should_capture_graph, should_compile
from fastssl.engine.multi_view import InputSpec, MultiViewTransform, get_group_size
from fastssl.engine.sample_order import create_sampler
from fastssl.engine.schedule import Schedule
from fastssl.engine.step import TrainStep
from fastssl.engine.step_inputs import StepInputs
from fastssl.engine.term_checks import check_custom_terms
from fastssl.engine.trainer import CustomObjects, Trainer
from fastssl.evaluation.online import OnlineEvaluator
from fastssl.inference.teacher_features import TeacherFeatures
from fastssl.models.backbones import infer_feature_dim
from fastssl.models.convnets import get_training_trunk
from fastssl.models.dense_features import DenseBackbone, add_stage_pooling, infer_feature_map_shape
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.fusion.registry import select_fusions
from fastssl.models.lora import add_adapters
from fastssl.models.task_heads import build_task_head
from fastssl.objectives.distillation import FrozenTeacher
from fastssl.objectives.objective import (
    Objective,
    collect_view_groups,
    estimate_forward_pass_cost,
    requires_feature_map,
)
from fastssl.optim import parameter_groups
from fastssl.optim.optimizer import Optimizer
from fastssl.runs.datasets import DatasetSplits, split_dataset
from fastssl.runs.spec import RunSpec
from fastssl.runs.task_data import TARGET_FIELD, encode_targets, select_epoch_samples
from fastssl.runtime import hardware
from fastssl.runtime.distributed import SINGLE_PROCESS, DistributedContext
from fastssl.runtime.gradient_reducer import BucketedAllReduce
from fastssl.runtime.kernel_checks import verify_kernels
from fastssl_pipelines.loaders.factory import create_loader, resolve_loader_name
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import console
from fastssl_pipelines.views.renderer import get_color_mode


class Resources(NamedTuple):
    """The data, device, process group and Python objects of this process. Unlike the `RunSpec`, they are not stored."""

    dataset: PreparedDataset
    device: torch.device
    distributed: DistributedContext = SINGLE_PROCESS
    custom: CustomObjects = CustomObjects()


def get_training_sizes(config: ResolvedConfig, patch_size: int) -> set[int]:
    """Return the size in pixels of every view that the student sees during the run."""
    return {
        get_group_size(view_size, config.views.size, group, patch_size)
        for view_size in config.views.get_view_sizes(patch_size)
        for group in collect_view_groups(config)
    }


def _freeze_layers(backbone: nn.Module, config: ResolvedConfig) -> None:
    if config.model.freeze_norms:
        parameter_groups.freeze_batch_norms(backbone)
    if config.model.first_blocks:
        parameter_groups.freeze_all_but_first_blocks(backbone, config.model.first_blocks)
    if config.model.last_blocks:
        parameter_groups.freeze_all_but_last_blocks(backbone, config.model.last_blocks)
    parameter_groups.freeze_parameters(backbone, config.model.freeze)
    if config.model.lora_rank:
        add_adapters(backbone, config.model.lora_rank)


def _select_trunk(backbone: nn.Module, task: TaskSpec | None) -> nn.Module:
    """Return the network whose output the loss terms receive. It shares the weights of `backbone`."""
    if task is None:
        return get_training_trunk(backbone)
    return backbone if task.is_segmentation else add_stage_pooling(backbone)


def build_trainer(spec: RunSpec, backbone: nn.Module, resources: Resources, check_terms: bool = True) -> Trainer:
    """Return a trainer at step 0. The heads draw their initial weights from torch's global generator.

    Args:
        spec: The run to train.
        backbone: The initial backbone, on the CPU. It is moved to the device and trained in place.
        resources: The data that `spec.data_hash` names, the device and the process group.
        check_terms: Whether to validate custom loss terms on one batch.
    """
    config, system, (dataset, device, distributed, custom) = spec.config, spec.config.system, resources
    batch_size, seed, world_size = config.schedule.batch_size, config.schedule.seed, distributed.world_size
    check_batch_size(batch_size, config.get_batch_multiple(world_size), world_size)
    local_batch_size = batch_size // world_size
    dtype = hardware.resolve_dtype(system.precision, device)
    hardware.configure_device(device)
    verify_kernels(device, dtype)

    # Data
    splits = split_dataset(dataset, config.dataset)
    if system.eval_every and not splits.can_evaluate:
        raise UsageError(f"--eval-every needs labels, and {config.dataset.data_name} has none: remove it")
    reader, epoch = splits.train.reader, select_epoch_samples(spec.task, splits.train, config)
    if spec.task and not spec.task.is_segmentation:
        reader.fields[TARGET_FIELD] = encode_targets(spec.task, dataset.manifest, reader.fields["label"])
    schedule = Schedule(config, epoch.image_count, spec.backbone.patch, spec.step_count)
    sampler, epoch_indices = create_sampler(spec, epoch, distributed)
    is_streamed = spec.shard_order and system.loader == "auto"
    loader_name = "stream" if is_streamed else resolve_loader_name(system.loader, reader, device)
    loader = create_loader(loader_name, reader, device, local_batch_size)
    max_batch_bytes = reader.channel_count * reader.compute_max_batch_pixels(local_batch_size, epoch_indices)
    forward_pass_count = estimate_forward_pass_cost(config) * batch_size * spec.step_count
    evaluator = OnlineEvaluator.from_budget(dataset, splits, forward_pass_count, can_pool=spec.task is None)
    teacher_features = [
        TeacherFeatures(teacher, dataset, device, spec.center_crop, custom.teacher_modules.get(teacher.name))
        for teacher in spec.teachers
    ]

    # Networks
    optimizer_config = (
        parameter_groups.scale_backbone_rate(config.optimizer, backbone) if spec.task else config.optimizer
    )
    _freeze_layers(backbone, config)
    task_head = build_task_head(spec.task, backbone, spec.image_size, spec.channel_count) if spec.task else None
    trunk = _select_trunk(backbone, spec.task)
    feature_dim = infer_feature_dim(trunk, spec.image_size, spec.channel_count)
    is_dense = requires_feature_map(config, custom.loss_classes)
    map_shape = is_dense and infer_feature_map_shape(trunk, spec.image_size, spec.channel_count)
    # Gradient checkpointing reads the generator's state, which is forbidden during a graph capture.
    graph_mode = "off" if system.grad_checkpointing else system.cuda_graph
    view_sizes = get_training_sizes(config, spec.backbone.patch)
    network = DenseBackbone(trunk) if map_shape else trunk if spec.task else backbone
    use_graph = should_capture_graph(graph_mode, device, distributed, network, view_sizes, spec.channel_count)
    backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    sync_batch_norm = world_size > 1 and system.batch_norm == "global"
    fusions = select_fusions(system, device, dtype)
    execution = ExecutionConfig(device, dtype, sync_batch_norm, fusions, system.grad_checkpointing)
    frozen_teachers = [
        FrozenTeacher(features, splits.train.indices, local_batch_size, device) for features in teacher_features
    ]
    # The method, --branches, --geo and the other loss options take effect here.
    map_dim = map_shape[0] if map_shape else 0
    objective = Objective(
        config, trunk, feature_dim, execution, distributed, frozen_teachers, map_dim, custom.loss_classes, task_head
    )

    # Step
    groups = parameter_groups.build_parameter_groups(optimizer_config, objective, backbone, bool(config.model.init))
    input_spec = InputSpec(spec.mean, spec.std, device, dtype, get_color_mode(dataset.manifest), spec.center_crop)
    overlaps_all_reduce = execution.overlaps_all_reduce and world_size > 1
    step = TrainStep(
        objective,
        MultiViewTransform(config.views, objective.view_groups, input_spec, spec.backbone.patch),
        Optimizer(config.optimizer, groups, dtype, execution.uses_fused_muon),
        schedule,
        seed,
        pixel_buffer_bytes=0 if loader_name == "resident" or device.type == "cpu" else max_batch_bytes,
        use_cuda_graph=use_graph,
        gradient_reducer=BucketedAllReduce(objective.parameters(), distributed, dtype) if overlaps_all_reduce else None,
        inputs=StepInputs(objective.required_inputs, epoch, local_batch_size, device),
    )
    data = DatasetSplits(dataset, splits)
    is_compiled = should_compile(system.compile, device, backbone, spec.step_count)
    parts = step, data, loader, sampler, epoch_indices, evaluator, teacher_features
    trainer = Trainer(spec, backbone, *parts, loader_name, is_compiled, custom)
    if custom.loss_classes and check_terms:
        check_custom_terms(step, next(trainer.iter_batches(0, 1)), graph_mode)
    if is_compiled:
        enable_compile_fallback()
        objective.compile_modules()
    return trainer


@contextmanager
def use_trial_trainer(spec: RunSpec, backbone: nn.Module, resources: Resources) -> Iterator[Trainer]:
    """Yield a trainer for measurements. `backbone` and torch's generators are unchanged afterwards."""
    with torch.random.fork_rng([resources.device] if resources.device.type == "cuda" else []):
        with console.capture():  # the real trainer logs the same messages
            trainer = build_trainer(spec, copy.deepcopy(backbone), resources)
        yield trainer
