"""Batch norm with per-view statistics, fused with the residual addition and ReLU that follow it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed

from fastssl_kernels.running_stats import RunningStats

from . import dispatch


def gather_rank_stats(stats: Tensor) -> Tensor:
    """Stack the `stats` of all ranks."""
    gathered = stats.new_empty(distributed.get_world_size(), *stats.shape)
    distributed.all_gather_into_tensor(gathered.flatten(0, 1), stats.contiguous())  # gloo only concatenates
    return gathered


# A caller may replace `gather_rank_stats`, to combine the collectives of several networks.
stats_gatherer = ContextVar[Callable[[Tensor], Tensor]]("stats_gatherer", default=gather_rank_stats)


def _merge_rank_stats(stats: Tensor, rows: int, eps: float) -> Tensor:
    """Combine the statistics of all ranks, with one collective for all views."""
    gathered = stats_gatherer.get()(stats)
    variance_of_means, mean = torch.var_mean(gathered[:, :, 0], 0, correction=0)
    variance = variance_of_means + gathered[:, :, 1].mean(0) * ((rows - 1) / rows)
    total_rows = len(gathered) * rows
    return torch.stack([mean, variance * (total_rows / (total_rows - 1)), (variance + eps).rsqrt()], 1)


@torch.library.custom_op("fastssl::compute_batch_stats", mutates_args=())
def compute_batch_stats(x: Tensor, eps: float, is_synced: bool, sums: Tensor | None = None) -> Tensor:
    """Return float32 [views, 3, C]: each view's mean, unbiased variance and 1 / sqrt(variance + eps).

    Args:
        x: [views, rows, C], detached: `apply_batch_norm` accounts for the gradient through the statistics.
        eps: Added to the biased variance.
        is_synced: Whether to include the rows of all ranks. Every rank must have the same row count.
        sums: Partial sums from `conv1x1_with_stats`, with which `x` is not read again.
    """
    kernels = dispatch.get_backend(x).batch_norm
    stats = kernels.compute_stats(x.contiguous(), eps) if sums is None else kernels.compute_stats(x, eps, sums)
    return _merge_rank_stats(stats, x.shape[1], eps) if is_synced else stats


@torch.library.custom_op("fastssl::compute_and_track_batch_stats", mutates_args=("mean", "var", "count"))
def compute_and_track_batch_stats(
    x: Tensor, eps: float, sums: Tensor | None, mean: Tensor, var: Tensor, count: Tensor, views: int, momentum: float
) -> Tensor:
    """`compute_batch_stats` for one rank, which also updates the `RunningStats` in the same launch. Triton only."""
    running_stats = RunningStats(mean, var, count, views, momentum)
    return dispatch.get_backend(x).batch_norm.compute_stats(x.contiguous(), eps, sums, running_stats)


@torch.library.custom_op("fastssl::apply_batch_norm", mutates_args=())
def apply_batch_norm(
    x: Tensor, stats: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, relu: bool, is_synced: bool
) -> Tensor:
    """Return `relu((x - mean) / sqrt(var + eps) * weight + bias + residual)`, with `compute_batch_stats(x)`."""
    residual = None if residual is None else residual.contiguous()
    return dispatch.get_backend(x).batch_norm.forward(x.contiguous(), residual, (stats, weight, bias), relu)


def reduce_grad_sums(sums: Tensor, is_synced: bool) -> Tensor:
    """Return this rank's gradients of (bias, weight). With `is_synced`, also average `sums` over the ranks in place."""
    affine_grads = sums.sum(0)
    if is_synced:
        distributed.all_reduce(sums.div_(distributed.get_world_size()))
    return affine_grads


@torch.library.custom_op("fastssl::apply_batch_norm_backward", mutates_args=())
def _compute_grads(
    grad: Tensor, x: Tensor, y: Tensor | None, weight: Tensor, bias: Tensor, stats: Tensor, relu: bool, is_synced: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `x`, of (bias, weight) and, if the output `y` is passed, of the residual.

    Without `y` the ReLU mask is recomputed from `x`, which saves two passes over memory.
    """
    kernels = dispatch.get_backend(x).batch_norm
    grad, x, affine = grad.contiguous(), x.contiguous(), (stats, weight, bias)
    masked_grad = x.new_empty(0 if y is None else x.shape)
    sums = kernels.compute_grad_sums(grad, x, y, affine, masked_grad, relu)
    affine_grads = reduce_grad_sums(sums, is_synced)
    if y is not None:
        grad, relu = masked_grad, False
    return kernels.backward(grad, x, affine, sums, relu), affine_grads, masked_grad


@_compute_grads.register_fake
def _allocate_grads(grad: Tensor, x: Tensor, y: Tensor | None, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), weight.new_empty(2, x.shape[2]), x.new_empty(0 if y is None else x.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, stats, weight, bias, residual, ctx.relu, ctx.is_synced = inputs
    ctx.has_residual = residual is not None
    ctx.save_for_backward(x, output if ctx.has_residual and ctx.relu else None, weight, bias, stats)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x_grad, affine_grads, masked_grad = _compute_grads(grad, *ctx.saved_tensors, ctx.relu, ctx.is_synced)
    residual_grad = (masked_grad if ctx.relu else grad) if ctx.has_residual else None
    return x_grad, None, affine_grads[1], affine_grads[0], residual_grad, None, None


for _operator in (compute_batch_stats, compute_and_track_batch_stats):
    _operator.register_fake(lambda x, *_: x.new_empty(x.shape[0], 3, x.shape[2], dtype=torch.float32))
apply_batch_norm.register_fake(lambda x, *_: x.new_empty(x.shape))
apply_batch_norm.register_autograd(_backward, setup_context=_setup_context)
