"""Decides whether a run is compiled, and whether its step is captured as a CUDA graph."""

import torch
from torch import nn

from fastssl.config.schema import Switch
from fastssl.models.split_batch_norm import find_batch_norms
from fastssl.runtime import cuda_graph, hardware, torch_internals
from fastssl.runtime.distributed import DistributedContext
from fastssl_pipelines.utils.errors import UsageError, get_first_line
from fastssl_pipelines.utils.terminal import logger

# Compiling takes most of a minute. It gains a ResNet only 1 or 2%, since its batch norms are fused already.
MIN_STEPS_TO_COMPILE = 2000
MIN_STEPS_TO_COMPILE_WITH_BATCH_NORM = 200_000


def should_compile(mode: Switch, device: torch.device, backbone: nn.Module, step_count: int) -> bool:
    min_step_count = MIN_STEPS_TO_COMPILE_WITH_BATCH_NORM if find_batch_norms(backbone) else MIN_STEPS_TO_COMPILE
    is_requested = mode == "on" or (mode == "auto" and device.type == "cuda" and step_count >= min_step_count)
    if is_requested and not hardware.has_compiler():
        logger.warning("There is no C++ compiler, so training runs uncompiled: install g++ to use torch.compile")
    return is_requested and hardware.has_compiler()


def _log_compile_error(error: BaseException) -> None:
    logger.warning(f"torch.compile failed, so a part of the step runs uncompiled: {get_first_line(error)}")


def enable_compile_fallback() -> None:
    """Each rank falls back inside the call that failed, so all ranks still issue the same collectives."""
    torch_internals.suppress_compile_errors(lambda error: _log_compile_error(error))


def should_capture_graph(
    mode: Switch,
    device: torch.device,
    distributed: DistributedContext,
    backbone: nn.Module,
    view_sizes: set[int],
    channel_count: int = 3,
) -> bool:
    if mode == "on" and device.type != "cuda":
        raise UsageError("--cuda-graph on needs a GPU: remove it")
    if mode == "off" or device.type != "cuda" or (mode == "auto" and distributed.world_size > 1):
        return False
    return check_capture_blocker(
        mode, "this backbone", cuda_graph.find_capture_blocker(backbone, view_sizes, channel_count)
    )


def check_capture_blocker(mode: Switch, subject: str, reason: str | None) -> bool:
    """Return whether the step can be captured. If `reason` prevents capturing `subject`, log it or raise."""
    if reason and mode == "on":
        raise UsageError(f"a CUDA graph cannot capture {subject} ({reason}): remove --cuda-graph on")
    if reason:
        logger.info(f"A CUDA graph cannot capture {subject} ({reason}), so training runs without one")
    return reason is None
