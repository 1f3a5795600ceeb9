"""The training loop, with its checkpoints."""

import shlex
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fastssl.engine.loggers import MetricsLogger
from fastssl.engine.monitor import Monitor, NonFiniteLossError
from fastssl.engine.step import StepOutput, TrainStep
from fastssl.evaluation.online import OnlineEvaluator
from fastssl.inference.encoders import get_run_preprocessing
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.teacher_features import TeacherFeatures
from fastssl.models.lora import merge_adapters
from fastssl.models.split_batch_norm import find_batch_norms
from fastssl.objectives.base import LossTerm
from fastssl.runs.checkpoints import save_checkpoint
from fastssl.runs.datasets import DatasetSplits
from fastssl.runs.migrations import migrate_checkpoint
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec
from fastssl.runtime import hardware
from fastssl.runtime.cpu_scheduler import wait_for_time_slice
from fastssl.runtime.flag_poller import FlagPoller
from fastssl.runtime.signals import SIGHUP, handle_stop_signals
from fastssl_pipelines.loaders.builtin import Loader
from fastssl_pipelines.loaders.sampler import BatchSampler
from fastssl_pipelines.utils.terminal import console, logger
from fastssl_pipelines.views.renderer import Batch

CHECKPOINT_INTERVAL_SECONDS = 300
PROFILED_STEP_COUNT = 2  # the stages of the last steps are timed for the report


class CustomObjects(NamedTuple):
    """The arguments of `fastssl.train` that a run names, but cannot store or rebuild."""

    loss_classes: tuple[type[LossTerm], ...] = ()  # in the order of the option `losses`
    teacher_modules: Mapping[str, nn.Module] = {}  # by the teacher's name


@dataclass(eq=False)
class Trainer:
    """Trains `backbone` in place. `build_trainer` builds its parts from a `RunSpec`."""

    spec: RunSpec
    backbone: nn.Module
    step_runner: TrainStep
    data: DatasetSplits
    loader: Loader
    sampler: BatchSampler
    epoch_indices: np.ndarray | None  # the sample indices that `sampler` permutes, or None for the whole split
    online_evaluator: OnlineEvaluator
    teacher_features: list[TeacherFeatures]
    loader_name: str
    is_compiled: bool
    custom: CustomObjects
    completed_step_count: int = 0
    elapsed_seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.config, self.splits = self.spec.config, self.data.splits
        self.objective, self.schedule, self.device = (
            self.step_runner.objective,
            self.step_runner.schedule,
            self.step_runner.device,
        )
        self.dtype, self.distributed = self.objective.dtype, self.objective.distributed

    def train(self, run: RunDirectory, metrics_logger: MetricsLogger) -> None:
        """Run the remaining steps, writing metrics and checkpoints to `run`.

        After a stop signal it saves a checkpoint, and raises KeyboardInterrupt or SystemExit.
        """
        signals: list[int] = []
        was_quiet = console.quiet

        def record_signal(signal_number: int) -> None:
            signals.append(signal_number)
            console.quiet |= signal_number == SIGHUP  # a write to the closed terminal would fail before the save

        monitor = Monitor(
            self.spec, self.step_runner, self.data, self.online_evaluator, self.make_extractor, run, metrics_logger
        )
        try:
            with handle_stop_signals(record_signal), monitor.start(self.completed_step_count, self.elapsed_seconds):
                stop_signal = self._run_loop(run, monitor, signals)
        finally:
            console.quiet = was_quiet
        if stop_signal:
            with suppress(OSError):
                command = f"fastssl train --out {shlex.quote(run.location)}"
                if self.custom.loss_classes:
                    command = f"repeat the call of fastssl.train, with out={run.location!r}"
                logger.info(f"Stopped and saved at step {self.completed_step_count:,}. To resume: {command}")
            raise KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit(128 + stop_signal)

    def _run_loop(self, run: RunDirectory, monitor: Monitor, signals: list[int]) -> int:
        """Return the signal that stopped the loop on any rank, or 0."""
        start, end = self.completed_step_count, self.schedule.step_count
        checkpoint_every = self.config.system.checkpoint_every or end
        batches = monitor.time_batches(self.iter_batches(start, end))
        save_time, poller = time.monotonic(), FlagPoller(self.distributed)
        for step_index in range(start, end):
            if step_index == max(start, end - PROFILED_STEP_COUNT):
                self.step_runner.start_timing()
            wait_for_time_slice(is_cancelled=lambda: bool(signals))
            output = self.train_step(step_index, batches)
            self.completed_step_count = step_count = step_index + 1
            monitor.record_step(step_count, output)
            is_overdue = time.monotonic() - save_time > CHECKPOINT_INTERVAL_SECONDS
            stop_signal, is_any_overdue = poller.poll_flags(max(signals, default=0), is_overdue)
            if stop_signal or is_any_overdue or step_count == end or step_count % checkpoint_every == 0:
                self.elapsed_seconds = monitor.elapsed_seconds
                self.distributed.run_on_main_process(partial(self._save_checkpoint, run))
                save_time = time.monotonic()
            if stop_signal:
                return stop_signal
        return self.distributed.all_reduce_max(max(signals, default=0))[0]  # one may arrive during the last save

    def train_step(self, step_index: int, batches: Iterator[Batch]) -> StepOutput:
        """Run the step with the zero-based `step_index` on the next of `batches`."""
        return self.step_runner(step_index, batches)

    def iter_batches(self, start: int, stop: int) -> Iterator[Batch]:
        """Yield this rank's batches for the steps from `start` to `stop`, exclusive."""

        def iter_epochs() -> Iterator[np.ndarray]:
            epochs = self.sampler.iter_epochs(start, stop)
            return epochs if self.epoch_indices is None else map(self.epoch_indices.__getitem__, epochs)

        batch_indices = (indices for epoch in iter_epochs() for indices in epoch)
        return (batch._replace(indices=next(batch_indices)) for batch in self.loader.iter_batches(iter_epochs()))

    def _save_checkpoint(self, run: RunDirectory) -> None:
        if not torch.stack([tensor.isfinite().all() for tensor in self.objective.state_dict().values()]).all():
            raise NonFiniteLossError.from_step(self.completed_step_count)
        save_checkpoint(run, self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint. Its `backbone` is ready for evaluation, and resuming does not use it."""
        stage_timer = self.step_runner.stage_timer
        return self.step_runner.state_dict() | {
            "step": self.completed_step_count,
            "seconds": self.elapsed_seconds,
            "stage_seconds": stage_timer.compute_medians() if stage_timer else {},
            "backbone": self.make_extractor().backbone.state_dict(),
            "random": hardware.get_rng_state(self.device),
        }

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Load a checkpoint of any format version."""
        checkpoint = migrate_checkpoint(checkpoint, self.objective)
        self.step_runner.load_state_dict(checkpoint)
        self.completed_step_count, self.elapsed_seconds = checkpoint["step"], checkpoint["seconds"]
        self.stage_seconds = checkpoint.get("stage_seconds", {})
        hardware.set_rng_state(checkpoint["random"], self.device)

    def cache_teacher_features(self) -> None:
        """Run the frozen teachers on the images that are not cached. The report needs the evaluation split's too.

        All ranks must call this.
        """
        for features in self.teacher_features:
            for subset in self.splits if self.splits.can_evaluate else [self.splits.train]:
                features.load_split(subset.split, self.distributed)

    def make_extractor(self) -> FeatureExtractor:
        """Return a frozen copy of the current backbone, with its LoRA adapters merged, for evaluation or saving."""
        backbone = merge_adapters(self.backbone)
        extractor = FeatureExtractor(backbone, get_run_preprocessing(self.spec), self.device, self.dtype)
        # Running statistics of smaller views do not suit full-size images.
        if set(self.schedule.view_sizes) != {self.spec.image_size}:
            extractor.calibrate_batch_norms(self.splits.train, list(find_batch_norms(self.backbone)))
        return extractor

    def describe_execution(self) -> str:
        """For example: "bf16, resident loader, CUDA graph"."""
        precision = next(name for name, dtype in hardware.DTYPES.items() if dtype == self.dtype)
        features = {
            "windowed shuffle": bool(self.spec.shard_order),
            "compiled": self.is_compiled,
            "CUDA graph": self.step_runner.uses_cuda_graph,
            "gradient checkpointing": self.config.system.grad_checkpointing,
            f"{self.distributed.world_size} processes": self.distributed.world_size > 1,
        }
        return ", ".join([precision, f"{self.loader_name} loader", *filter(features.get, features)])
