"""`--minutes`: times a few steps, to find how many fit in the time."""

import time
from statistics import fmean

from torch import nn

from fastssl.engine.builder import Resources, use_trial_trainer
from fastssl.engine.monitor import ONLINE_EVALUATION_FRACTION
from fastssl.engine.trainer import Trainer
from fastssl.runs.spec import RunSpec
from fastssl.runtime.cuda_graph import WARMUP_CALLS
from fastssl.training.batch_size_finder import suggest_batch_size_on_oom
from fastssl_pipelines.utils.terminal import logger

TIMING_FRACTION = 0.01  # of the time budget
MAX_TIMING_SECONDS = 15
MIN_TRAINING_FRACTION = 0.5


def _time_steps(trainer: Trainer, step_index: int, repeat_count: int) -> float:
    """Return the seconds that the slowest rank takes to run one step `repeat_count` times, on different batches."""
    batches = trainer.iter_batches(0, repeat_count + 1)
    trainer.train_step(step_index, batches).losses["loss"].item()  # also starts the loader
    start_time = time.monotonic()
    for _ in range(repeat_count):
        loss = trainer.train_step(step_index, batches).losses["loss"]
    loss.item()
    return trainer.distributed.all_reduce_max(round(1e6 * (time.monotonic() - start_time)))[0] / 1e6


def _measure_step_seconds(trainer: Trainer, step_index: int, timing_seconds: float) -> float:
    if trainer.step_runner.uses_cuda_graph:
        _time_steps(trainer, step_index, WARMUP_CALLS)
    first_estimate = _time_steps(trainer, step_index, 1)
    repeat_count = int(timing_seconds / first_estimate)
    return _time_steps(trainer, step_index, repeat_count) / repeat_count if repeat_count > 1 else first_estimate


def measure_step_count(
    spec: RunSpec, backbone: nn.Module, resources: Resources, budget_seconds: float, start_time: float
) -> int:
    """Return the step count that ends the run `budget_seconds` after `start_time`, a `time.monotonic()` value."""
    with use_trial_trainer(spec, backbone, resources) as trainer:
        trainer.cache_teacher_features()
        indices = trainer.schedule.get_step_by_view_size()
        timing_seconds = min(TIMING_FRACTION * budget_seconds, MAX_TIMING_SECONDS) / len(indices)
        with suggest_batch_size_on_oom(trainer):
            seconds = {size: _measure_step_seconds(trainer, index, timing_seconds) for size, index in indices.items()}
    step_seconds = fmean(seconds[size] for size in trainer.schedule.view_sizes if size in seconds)
    (setup_seconds,) = resources.distributed.all_reduce_max(round(time.monotonic() - start_time))
    if setup_seconds > (1 - MIN_TRAINING_FRACTION) * budget_seconds:
        logger.warning(f"Setup took {setup_seconds:,} s, so training takes half of --minutes and exceeds it")
    training_seconds = max(budget_seconds - setup_seconds, MIN_TRAINING_FRACTION * budget_seconds)
    return max(1, round(training_seconds * (1 - ONLINE_EVALUATION_FRACTION) / step_seconds))
