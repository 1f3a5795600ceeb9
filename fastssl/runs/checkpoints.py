"""Saves and loads a run's checkpoints, and rebuilds its backbone."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastssl.models import backbones, custom_backbone, weights
from fastssl.runs.run_directory import RunDirectory, check_format_version
from fastssl.runs.spec import FORMAT_VERSION, RunSpec
from fastssl_pipelines.utils.atomic import atomic_write, sync_to_disk
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger


def save_checkpoint(run: RunDirectory, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # Python's write raises ENOSPC on a full disk, and torch's raises an unspecific error
    torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
    sync_to_disk(run.metrics_path)
    with atomic_write(run.checkpoint_path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
        sync_to_disk(temporary_path)
        if run.checkpoint_path.exists():
            run.checkpoint_path.replace(run.previous_checkpoint_path)
    run.upload_changes()


def _read_checkpoint(path: Path) -> dict[str, Any] | None:
    try:
        with zipfile.ZipFile(path) as archive:
            is_valid = archive.testzip() is None  # torch.load does not check the checksums that it wrote
        return torch.load(path, "cpu", weights_only=True) if is_valid else None
    except (PermissionError, MemoryError):
        raise
    except Exception:  # a corrupt file raises many types
        return None


def load_checkpoint(run: RunDirectory) -> dict[str, Any] | None:
    """Return the newest valid checkpoint, or None if none was ever written."""
    paths = [path for path in (run.checkpoint_path, run.previous_checkpoint_path) if path.exists()]
    for path in paths:
        if state := _read_checkpoint(path):
            check_format_version(path, state["format_version"])
            if path != paths[0]:
                logger.warning(f"{paths[0]} is corrupt, so this uses the previous one, from step {state['step']}")
            return state
    if paths:
        raise UsageError(f"{paths[0]} is corrupt, and no earlier one is valid: restore it, or choose another --out")
    return None


def rebuild_backbone(spec: RunSpec, state: weights.StateDict, module: nn.Module | None) -> nn.Module:
    """Return the run's backbone with the weights `state`, in training mode. `module` is its custom backbone, if any."""
    if spec.backbone.is_custom_module != (module is not None):
        fix = "pass it again from Python, as backbone=" if module is None else "remove backbone="
        raise UsageError(f"this run's backbone is {spec.backbone.name}: {fix}")
    if module is None:
        backbone = backbones.build_backbone(spec.backbone)
    else:
        backbone = custom_backbone.prepare_custom_backbone(module, spec.image_size, spec.channel_count)
    try:
        backbone.load_state_dict(state)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:200]
        raise UsageError(f"the run's weights do not fit ({reason}): pass the backbone that it trained") from error
    return backbone


def load_latest_weights(run: RunDirectory) -> weights.StateDict:
    if run.is_finished:
        return weights.load_weights(run.weights_path)
    if state := load_checkpoint(run):
        progress = f"step {state['step']:,} of {run.load_spec().step_count:,}"
        logger.warning(f"{run.location} is unfinished, so this uses its checkpoint at {progress}")
        return state["backbone"]
    raise UsageError(f"{run.location} has no checkpoint yet: let it train for longer")


def load_run_backbone(run: RunDirectory, module: nn.Module | None) -> nn.Module:
    """Return the run's latest backbone in eval mode. `module` is its custom backbone, if any."""
    with torch.random.fork_rng(devices=[]):  # initialising the weights must not advance the caller's generator
        return rebuild_backbone(run.load_spec(), load_latest_weights(run), module).eval()
