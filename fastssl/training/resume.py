"""Loads the `RunSpec` of an existing run, after checking that the user's arguments do not contradict it."""

from pathlib import Path

import torch
from torch import nn

from fastssl.config.errors import format_flag
from fastssl.config.model_names import LOCAL_DIR_PREFIX, is_model_location, is_run_path
from fastssl.config.schema import SystemConfig
from fastssl.config.train_config import TrainConfig
from fastssl.engine.builder import Resources
from fastssl.inference.encoders import load_teacher_encoder
from fastssl.models import weights
from fastssl.runs.arguments import TrainArguments, make_mismatch_error
from fastssl.runs.checkpoints import rebuild_backbone
from fastssl.runs.continuation import LENGTH_OPTIONS, format_continuation_hint
from fastssl.runs.datasets import open_config_dataset, open_run_dataset, split_dataset
from fastssl.runs.model_loader import open_model
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import MUTABLE_OPTIONS, RunSpec
from fastssl.training.backbone_setup import build_initial_backbone
from fastssl_pipelines.preparation.prepare import has_source_changed
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.mirrors import fetch_mirror, get_local_path
from fastssl_pipelines.utils.terminal import console, logger


def open_resumed_dataset(
    run: RunDirectory,
    spec: RunSpec,
    arguments: TrainArguments,
    config: TrainConfig,
    world_size: int,
    module: nn.Module | None,
) -> PreparedDataset | None:
    """Return the data on which `run` resumes, or None if it is complete. Raises if `config` describes another run."""
    if run.url:
        fetch_mirror(run.url, needs_checkpoint=True)
    is_complete = _has_all_outputs(run, spec, config)
    dataset, hint = None, format_continuation_hint(run, spec, arguments, config)
    if not is_complete or arguments.recipe or arguments.options.keys() - SystemConfig.model_fields.keys():
        dataset = _open_requested_dataset(spec, config, hint)
    if differences := _list_differences(run, spec, config, dataset, world_size, module):
        has_other_data = dataset and dataset.manifest.identity != spec.data_hash
        has_other_length = any(config.get_option(name) != spec.config.get_option(name) for name in LENGTH_OPTIONS)
        raise make_mismatch_error(run.location, differences, hint if has_other_data or has_other_length else "")
    return None if is_complete else dataset


def load_run_spec(
    run: RunDirectory, spec: RunSpec, config: TrainConfig, resources: Resources, module: nn.Module | None
) -> tuple[RunSpec, nn.Module]:
    """Return `spec` with the system options, --blend and teacher paths of `config`, and the initial backbone."""
    teachers = [
        teacher if _is_same_path(teacher.name, name) else teacher.model_copy(update={"name": name})
        for teacher, name in zip(spec.teachers, config.distillation.teacher, strict=True)
    ]
    options = config.to_options(include=MUTABLE_OPTIONS) | {"teacher": [teacher.name for teacher in teachers]}
    spec = spec.replace_options(**options)
    spec = spec.model_copy(update={"teachers": teachers, "data_directory": str(resources.dataset.location)})
    path = run.initial_weights_path
    state = resources.distributed.run_on_main_process(lambda: weights.load_weights(path) if path.exists() else None)
    if state is None:  # the run was killed before it saved them
        return spec, build_initial_backbone(spec.config, module, spec.channel_count)[0]
    torch.manual_seed(spec.config.schedule.seed)
    return spec, rebuild_backbone(spec, state, module)


def _is_same_path(stored_name: str, requested_name: str) -> bool:
    """A deleted model directory is requested by its path, without the prefix that its stored name has."""
    path = Path(requested_name).expanduser().resolve()
    return stored_name in (requested_name, str(path), f"{LOCAL_DIR_PREFIX}{path}")


def _has_all_outputs(run: RunDirectory, spec: RunSpec, config: TrainConfig) -> bool:
    """Whether the run has its weights and report data, and neither --blend nor a teacher's path changes them."""
    has_same_blend = config.model.blend == spec.config.model.blend
    if run.is_finished and not run.checkpoint_path.exists():  # nothing can be recomputed without the trained weights
        if not has_same_blend:
            raise UsageError(f"a new --blend needs the trained weights in {run.checkpoint_path}, which does not exist")
        return True
    has_same_teachers = all(
        map(_is_same_path, (teacher.name for teacher in spec.teachers), config.distillation.teacher)
    )
    return run.is_finished and run.report_data_path.exists() and has_same_blend and has_same_teachers


def _open_requested_dataset(spec: RunSpec, config: TrainConfig, hint: str) -> PreparedDataset:
    """Return the run's own data if `config` names its sources, and else the data that `config` names."""
    stored, requested = spec.config.dataset, config.dataset
    is_same_data = len(stored.sources) == len(requested.sources)
    is_same_data &= all(map(_is_same_path, stored.sources, requested.sources))
    if not is_same_data or requested.read_options != stored.read_options:
        return open_config_dataset(config, spec)
    dataset = open_run_dataset(spec)
    if has_source_changed(dataset):
        logger.warning(f"{stored.data_name} has changed since this run started, and the run keeps its original images")
        logger.warning(hint)
    return dataset


def _is_same_init(run: RunDirectory, spec: RunSpec, init: str, module: nn.Module | None) -> bool:
    """Local weights are compared by content. Missing ones, which the run does not need, are compared by name."""
    stored_init, path = spec.config.model.init, get_local_path(init.removeprefix(LOCAL_DIR_PREFIX))
    is_local = (is_model_location(init) and path.exists()) or is_run_path(init)
    is_buildable = spec.backbone.is_custom_module == (module is not None)
    if not (stored_init and is_local and is_buildable and run.initial_weights_path.exists()):
        return stored_init == init
    expected = weights.load_weights(run.initial_weights_path)
    try:
        source = open_model(init)
        with console.capture():  # the run loads its stored initial weights instead
            if module is None:
                backbone = source.build_backbone(spec.backbone)
            else:
                backbone = source.load_weights(rebuild_backbone(spec, expected, module), spec.backbone.name)
    except UsageError:
        return False
    return weights.hash_weights(backbone.state_dict()) == weights.hash_weights(expected)


def _has_same_teachers(spec: RunSpec, names: tuple[str, ...]) -> bool:
    """A teacher with another name is compared by content."""
    return len(names) == len(spec.teachers) and all(
        _is_same_path(teacher.name, name) or load_teacher_encoder(name, teacher).compute_hash() == teacher.model_hash
        for name, teacher in zip(names, spec.teachers, strict=True)
    )


def _list_differences(
    run: RunDirectory,
    spec: RunSpec,
    config: TrainConfig,
    dataset: PreparedDataset | None,
    world_size: int,
    module: nn.Module | None,
) -> list[str]:
    stored, requested = spec.config, config.resolve_defaults(spec.image_size, spec.backbone.patch)
    differences = []
    if dataset and dataset.manifest.identity != spec.data_hash:
        differences.append(
            f"the images in {config.dataset.data_name} are not those it trained on from {stored.dataset.data_name}"
        )
    elif dataset and spec.mask_hash not in ("", dataset.manifest.mask_hash):
        differences.append(f"the masks in {config.dataset.data_name} are not those it trained on")
    elif dataset and config.schedule.batch_size != stored.schedule.batch_size:
        requested = requested.fit_batch_size(split_dataset(dataset, stored.dataset).train.image_count, world_size)
    if config.model.init and not _is_same_init(run, spec, config.model.init, module):
        differences.append(f"--init {config.model.init} is not the weights that it started from")
    stored_teachers, teachers = stored.distillation.teacher, config.distillation.teacher
    if teachers != stored_teachers and not _has_same_teachers(spec, teachers):
        differences.append(f"--teacher was {' '.join(stored_teachers) or 'not set'}, is {' '.join(teachers)}")
    options = requested.to_options(exclude={"data", "init", *ReadOptions._fields, *MUTABLE_OPTIONS})
    if not stored.has_dense_loss and (not requested.has_dense_loss or spec.backbone.is_custom_module):
        del options["dense_weight"]  # a run that cannot have dense losses stores 0
    return [
        f"{format_flag(name)} was {stored.get_option(name)}, is {value}"
        for name, value in options.items()
        if value != stored.get_option(name)
    ] + differences
