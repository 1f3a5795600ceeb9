"""Builds the `RunSpec` of a new run, which fixes every default that depends on the data, backbone or device."""

import torch
from timm.models import ResNet
from torch import nn

from fastssl.config import recipes
from fastssl.config.backbone_spec import CUSTOM_MODULE_PREFIX
from fastssl.config.conditions import RunContext
from fastssl.config.cpu_defaults import select_recipe
from fastssl.config.model_names import is_run_path
from fastssl.config.task_spec import TaskSpec
from fastssl.config.train_config import ResolvedConfig, TrainConfig
from fastssl.config.user_options import check_flags, get_flag_names
from fastssl.engine.builder import Resources, build_trainer
from fastssl.engine.execution import should_compile
from fastssl.engine.sample_order import select_shard_order
from fastssl.engine.schedule import Schedule
from fastssl.engine.trainer import Trainer
from fastssl.inference.encoders import Encoder, load_encoder
from fastssl.inference.teacher_features import enable_feature_reuse
from fastssl.inference.teacher_grids import get_grid_shape
from fastssl.inference.teacher_modules import load_module_teacher
from fastssl.models import backbones
from fastssl.models.dense_features import has_feature_map, infer_feature_map_shape
from fastssl.runs.arguments import TrainArguments
from fastssl.runs.datasets import split_dataset
from fastssl.runs.initialization import apply_pretrained_size, resolve_architecture, select_input_statistics
from fastssl.runs.model_loader import read_model_input
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec, TeacherSpec
from fastssl.runs.task_data import make_task_spec, select_epoch_samples
from fastssl.runtime.torch_internals import BatchNorm
from fastssl.training import cpu_limits
from fastssl.training.backbone_setup import UnsupportedViewSizeError, build_initial_backbone, check_backbone_options
from fastssl.training.finetuning.probe import estimate_probe_step_count
from fastssl.training.time_budget import measure_step_count
from fastssl_pipelines.storage.dataset import Manifest, PreparedDataset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.views.renderer import get_color_mode

MAX_MUON_LR = 0.25  # radians per step


def build_run_spec(
    arguments: TrainArguments, config: TrainConfig, resources: Resources, module: nn.Module | None, start_time: float
) -> tuple[RunSpec, nn.Module]:
    """Return the spec of a new run and its initial backbone, leaving torch's generator seeded for the heads.

    Args:
        arguments: The user's arguments. The options that they set are never adjusted.
        config: The result of `resolve_config(arguments)`.
        resources: The data, the device and the process group.
        module: The user's custom backbone, or None.
        start_time: The `time.monotonic()` value from which --minutes counts.
    """
    flag_names = get_flag_names(arguments.options)
    # `config` has the options of the CPU defaults. Their limits need the backbone, so they apply here.
    recipe, cpu_defaults = select_recipe(arguments.recipe, arguments.options, resources.device.type)
    built_in_recipe = str(recipe) if str(recipe) in recipes.RECIPE_NAMES else None
    spec, backbone = build_base_spec(config, resources, module, built_in_recipe)
    check_flags(config, arguments.options, _get_run_context(spec, backbone, resources.dataset.manifest))
    limits = cpu_limits.compute_cpu_limits(spec, backbone, resources, cpu_defaults, flag_names) if cpu_defaults else {}
    spec = spec.replace_options(**limits)
    if config.schedule.minutes and not config.schedule.max_steps:
        # Fix `compile`, so that the measured step count cannot change it.
        is_compiled = should_compile(config.system.compile, resources.device, backbone, spec.step_count)
        spec = spec.replace_options(compile="on" if is_compiled else "off")
        step_count = measure_step_count(spec, backbone, resources, 60 * config.schedule.minutes, start_time)
        step_count -= min(estimate_probe_step_count(spec, resources.dataset), step_count // 2)
        spec = spec.replace_options(max_steps=step_count)
    spec = spec.model_copy(update={"step_count": _count_steps(spec.config, resources.dataset, spec.task)})
    if cpu_defaults and (
        limits or (cpu_defaults.overrides and cpu_limits.has_cpu_overrides(spec, resources, flag_names))
    ):
        gpu_recipe = recipes.get_default_recipe(arguments.options)
        logger.info(
            f"No --recipe on a CPU: chose {config.model.backbone} at {spec.image_size} px and {spec.step_count:,} "
            f"steps of {spec.config.schedule.batch_size} images, based on recipe {recipe}. "
            f"Pass --minutes N for another length, or --recipe {gpu_recipe} for the full settings that a GPU gets"
        )
    return spec, backbone


def create_trainer(config: TrainConfig, dataset: PreparedDataset, device: torch.device) -> Trainer:
    """Return a single-process trainer for `config` as it is, without CPU limits or --minutes. For benchmarks."""
    resources = Resources(dataset, device)
    return build_trainer(*build_base_spec(config, resources), resources)


def _count_steps(config: ResolvedConfig, dataset: PreparedDataset, task: TaskSpec | None) -> int:
    epoch = select_epoch_samples(task, split_dataset(dataset, config.dataset).train, config)
    return Schedule(config, epoch.image_count).step_count


def build_base_spec(
    config: TrainConfig, resources: Resources, module: nn.Module | None = None, recipe: str | None = None
) -> tuple[RunSpec, nn.Module]:
    """Like `build_run_spec`, before any limit on the batch size or the length. `recipe` is a built-in one."""
    manifest = resources.dataset.manifest
    check_backbone_options(config.model, module)
    if config.optimizer.optimiser == "muon" and (lr := config.optimizer.lr) > MAX_MUON_LR:
        raise UsageError(
            f"--lr {lr:g} exceeds Muon's maximum of {MAX_MUON_LR}: pass about 0.03, or add --recipe byol for LARS"
        )
    for model in filter(None, (config.model.init, *config.distillation.teacher)):
        _check_channels(model, manifest)
    task = None
    if config.objective.method_spec.is_supervised:
        task = make_task_spec(manifest, split_dataset(resources.dataset, config.dataset).train, config.objective.method)
    resolved = _resolve_sizes(config, resources, module)
    teacher_encoders = [
        _load_teacher(name, config.distillation.teacher_size, resources) for name in config.distillation.teacher
    ]
    try:
        backbone, backbone_spec = build_initial_backbone(resolved, module, manifest.channel_count)
    except UnsupportedViewSizeError:
        if not config.views.fit_sides:
            raise
        resolved = resolved.replace(scales=(1,), turn_weight=0)
        backbone, backbone_spec = build_initial_backbone(resolved, module, manifest.channel_count)
        logger.info(
            f"{config.model.backbone} accepts no smaller views, so all have {resolved.views.size} px, "
            "and rotation prediction is off"
        )
    if not has_feature_map(backbone) or config.model.patch_drop:
        resolved = resolved.replace(dense_weight=0)
    is_dense = bool(resolved.dense.dense_weight)
    teachers = [
        _make_teacher_spec(*pair, is_dense) for pair in zip(config.distillation.teacher, teacher_encoders, strict=True)
    ]
    teachers = resources.distributed.run_on_main_process(  # the caches of other nodes may differ
        lambda: [enable_feature_reuse(teacher, resources.dataset) for teacher in teachers]
    )
    mean, std = select_input_statistics(config.model, backbone_spec, module, manifest)
    spec = RunSpec(
        config=resolved,
        recipe=recipe,
        backbone=backbone_spec,
        teachers=teachers,
        task=task,
        step_count=_count_steps(resolved, resources.dataset, task),
        inherited_splits=manifest.inherited_splits,
        data_hash=manifest.identity,
        mask_hash=manifest.mask_hash if task and task.is_segmentation else "",
        data_directory=str(resources.dataset.location),
        shard_order=resources.distributed.run_on_main_process(lambda: select_shard_order(resources.dataset)),
        mean=mean,
        std=std,
        is_rgb=manifest.colour,
        intensity_range=manifest.levels,
        selected_channels=manifest.picked_bands,
        axes=manifest.reading.get("axes"),
        tile=manifest.reading.get("tile"),
    )
    return spec, backbone


def _check_channels(model: str, manifest: Manifest) -> None:
    """If `model` is a run, or records its --bands, the data must have the source channels that it trained on."""
    input_spec, channel_count = read_model_input(model)
    bands = input_spec.read_options.bands
    if not channel_count or (RunDirectory(model).load_spec().is_rgb if is_run_path(model) else not bands):
        return
    expected = bands or tuple(range(1, channel_count + 1))
    received = manifest.picked_bands or tuple(range(1, manifest.channel_count + 1))
    if expected != (received[:3] if channel_count == 3 else received):
        expected_text, received_text = (" ".join(map(str, channels)) for channels in (expected, received))
        raise UsageError(f"{model} trained on --bands {expected_text}, and the data has {received_text}: pass the same")


def _resolve_sizes(config: TrainConfig, resources: Resources, module: nn.Module | None) -> ResolvedConfig:
    """Set the view size and the batch size."""
    model, manifest = config.model, resources.dataset.manifest
    architecture = resolve_architecture(model)
    patch_size = backbones.get_patch_size(architecture if module is None else module, manifest.channel_count)
    config = apply_pretrained_size(config)
    image_count = split_dataset(resources.dataset, config.dataset).train.image_count
    resolved = config.resolve_defaults(manifest.stored_shorter_edge, patch_size)
    resolved = resolved.fit_batch_size(image_count, resources.distributed.world_size)
    if image_count < config.schedule.batch_size and not config.schedule.fit_batch:
        logger.info(f"There are only {image_count} training images, so a batch is {resolved.schedule.batch_size}")
    if (requested_size := config.resolve_defaults(manifest.stored_shorter_edge).views.size) != resolved.views.size:
        logger.info(
            f"{model.backbone} has patches of {patch_size} px, "
            f"so the size is rounded from {requested_size} to {resolved.views.size} px"
        )
    return resolved.replace(fit_sides=False)


def _load_teacher(name: str, max_size: int, resources: Resources) -> Encoder:
    if name.startswith(CUSTOM_MODULE_PREFIX):
        module = resources.custom.teacher_modules.get(name)
        return load_module_teacher(name, module, resources.dataset.manifest, max_size=max_size)
    if is_run_path(name) and not RunDirectory(name).is_finished:
        raise UsageError(f"the teacher {name} is unfinished, so its weights would change: finish it first")
    return load_encoder(name, max_size=max_size)


def _make_teacher_spec(name: str, encoder: Encoder, is_dense: bool) -> TeacherSpec:
    """With `is_dense`, a teacher that has a feature map also provides a grid, and sees uncropped images."""
    arguments = encoder.backbone, (size := encoder.preprocessing.size), encoder.spec.bands
    map_shape = infer_feature_map_shape(*arguments) if is_dense else ()
    return TeacherSpec(
        name=name,
        size=size,
        feature_dim=backbones.infer_feature_dim(*arguments),
        model_hash=(encoder.remove_crop() if map_shape else encoder).compute_hash(),
        grid_shape=map_shape and get_grid_shape(map_shape),
    )


def _get_run_context(spec: RunSpec, backbone: nn.Module, manifest: Manifest) -> RunContext:
    return RunContext(
        has_batch_norm=any(isinstance(layer, BatchNorm) for layer in backbone.modules()),
        is_resnet=isinstance(backbone, ResNet) and not spec.backbone.is_custom_module,
        has_feature_map=has_feature_map(backbone),
        is_rgb=manifest.colour,
        has_color=get_color_mode(manifest) == "colour",
        blur_probability=spec.config.views.blur,
    )
