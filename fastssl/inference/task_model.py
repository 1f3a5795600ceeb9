"""Loads the classifier or the segmenter of a fine-tuned run."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from fastssl.config.task_spec import TaskSpec
from fastssl.inference.encoders import Encoder, load_encoder
from fastssl.models.task_heads import TaskNetwork, build_task_head
from fastssl.models.weights import load_weights
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.utils.errors import UsageError


class TaskModel(NamedTuple):
    task: TaskSpec
    encoder: Encoder
    network: TaskNetwork  # it contains `encoder.backbone`


def load_head(run: RunDirectory, backbone: nn.Module, path: Path) -> nn.Module:
    """Return the head of the supervised `run` for its `backbone`, with the weights in `path`."""
    spec = run.load_spec()
    assert spec.task
    with torch.random.fork_rng(devices=[]):  # weight initialisation must not advance the caller's RNG
        head = build_task_head(spec.task, backbone, spec.image_size, spec.channel_count)
    head.load_state_dict(load_weights(path))
    return head


def load_task_model(run: str | Path, module: nn.Module | None = None) -> TaskModel:
    """Load a finished run of `finetune`, on the CPU and in eval mode. `module` is its custom backbone, if any."""
    directory = RunDirectory(run)
    spec = directory.load_spec()
    if spec.task is None:
        raise UsageError(f"{run} has no classifier or segmenter: train one with `fastssl finetune {run} --data DATA`")
    if not directory.is_finished:
        raise UsageError(f"{run} is unfinished: resume it with `fastssl train --out {run}`")
    encoder = load_encoder(run, module)
    head = load_head(directory, encoder.backbone, directory.head_weights_path)
    return TaskModel(spec.task, encoder, TaskNetwork(encoder.backbone, head).eval())
