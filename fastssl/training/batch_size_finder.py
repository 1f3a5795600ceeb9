"""Detects at the start of a run that it will run out of memory, and finds a batch size that fits."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from fastssl.config.errors import is_out_of_memory
from fastssl.engine.builder import Resources, use_trial_trainer
from fastssl.engine.trainer import Trainer
from fastssl.models.lora import merge_adapters
from fastssl.runs.spec import RunSpec
from fastssl.runtime.cuda_graph import WARMUP_CALLS
from fastssl.runtime.distributed import SINGLE_PROCESS

MIN_STEPS_FOR_MEMORY_CHECK = 500  # a shorter run reaches its largest views soon enough
MIN_BATCH_SIZE = 2


def _get_peak_memory_step(trainer: Trainer) -> int:
    return max(trainer.schedule.get_step_by_view_size().items())[1]


def check_peak_memory(trainer: Trainer) -> None:
    """Run the largest views once, which a run with growing views reaches only near its end. No state changes."""
    schedule, step_index = trainer.schedule, _get_peak_memory_step(trainer)
    has_growing_views = schedule.get_view_size(step_index) > schedule.get_view_size(0)
    if has_growing_views and schedule.step_count >= MIN_STEPS_FOR_MEMORY_CHECK:
        trainer.step_runner.run_memory_check(step_index, next(trainer.iter_batches(0, 1)))


def _can_train(spec: RunSpec, backbone: nn.Module, resources: Resources) -> bool:
    try:
        with use_trial_trainer(spec, backbone, resources) as trainer:
            step_count = (
                WARMUP_CALLS + 1 if trainer.step_runner.uses_cuda_graph else 2
            )  # the first allocates optimizer state
            batches = trainer.iter_batches(0, step_count)
            for _ in range(step_count):
                trainer.train_step(_get_peak_memory_step(trainer), batches).losses["loss"].item()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def find_batch_size(spec: RunSpec, backbone: nn.Module, resources: Resources) -> int:
    """Halve the batch size of `spec` until each rank's part fits in this process's memory. Returns 0 if none does."""
    world_size = resources.distributed.world_size
    local_batch_size = spec.config.schedule.batch_size // world_size
    while (local_batch_size := local_batch_size // 4 * 2) >= MIN_BATCH_SIZE:  # even, so that mixed pairs stay together
        gc.collect()
        torch.cuda.empty_cache()
        trial_spec = spec.replace_options(batch_size=local_batch_size, compile="off")
        if _can_train(trial_spec, backbone, resources._replace(distributed=SINGLE_PROCESS)):
            return local_batch_size * world_size
    return 0


@contextmanager
def suggest_batch_size_on_oom(trainer: Trainer) -> Iterator[None]:
    """On an out-of-memory error, free `trainer`, and add a note with a batch size that fits to the error."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            del trainer.step_runner, trainer.objective, trainer.loader
            trainer.backbone.cpu().zero_grad()
            traceback.clear_frames(error.__traceback__)
            resources = Resources(trainer.data.dataset, trainer.device, trainer.distributed, trainer.custom)
            spec = trainer.spec.replace_options(loader=trainer.loader_name)
            if batch_size := find_batch_size(spec, merge_adapters(trainer.backbone), resources):
                note = f"a new run fits with --batch-size {batch_size}"
            else:
                note = "no smaller batch fits: use --loader stream or a smaller --backbone"
            alternative = "add --grad-checkpointing, with which the run can resume"
            error.add_note(f"{note}, or {'lower --size' if spec.config.system.grad_checkpointing else alternative}")
        raise
