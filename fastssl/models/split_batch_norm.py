"""BatchNorm for a batch of several views, with separate statistics for each view."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastssl.runtime.lazy_imports import timm
from fastssl.runtime.torch_internals import BatchNorm
from fastssl_kernels.ops.batch_norm import apply_batch_norm, compute_and_track_batch_stats, compute_batch_stats
from fastssl_kernels.ops.batch_norm_relu_pool import apply_batch_norm_relu_pool
from fastssl_kernels.ops.conv1x1_stats import conv1x1_with_stats
from fastssl_kernels.running_stats import RunningStats

PLAIN_FORWARDS = (BatchNorm.forward, nn.SyncBatchNorm.forward)


def has_activated_forward(norm_class: type[BatchNorm]) -> bool:
    """Whether it is one of timm's classes that end in dropout and an activation."""
    forward = norm_class.forward
    return forward.__module__.startswith("timm.") and forward in (
        timm.layers.BatchNormAct2d.forward,
        timm.layers.SyncBatchNormAct.forward,
    )


def has_standard_forward(norm_class: type[BatchNorm]) -> bool:
    return norm_class.forward in PLAIN_FORWARDS or has_activated_forward(norm_class)


@dataclass
class BatchNormState:
    """The layout of the current batch, shared by all BatchNorm layers of a network."""

    sync_batch_norm: bool  # whether a view's statistics span all ranks
    updates_stats_in_kernel: bool  # whether the statistics kernel also updates the running statistics
    view_count: int = 1  # the views are concatenated along the batch dimension
    tracked_view_count: int = 0  # the first views update the running statistics


def _update_running_stats(stats: Tensor, running: RunningStats) -> None:
    for view in range(running.view_count):
        # With momentum=None, torch keeps the cumulative average.
        momentum = 1 / (running.batch_count + view + 1) if running.momentum is None else running.momentum
        running.mean.lerp_(stats[view, 0], momentum)
        running.variance.lerp_(stats[view, 1], momentum)
    running.batch_count.add_(running.view_count)


class SplitBatchNorm(BatchNorm):
    """Normalises all views in one kernel launch, optionally fused with the layers around it."""

    batch_norm_state: BatchNormState
    has_activation: bool

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
        conv_weight: Tensor | None = None,
        pool: bool = False,
    ) -> Tensor:
        """Apply, in order: a 1x1 convolution, the normalisation, a residual addition, a ReLU and 3x3 max pooling."""
        view_count, is_synced = self.batch_norm_state.view_count, self.batch_norm_state.sync_batch_norm
        x = x.movedim(1, -1)
        sums = None
        if conv_weight is not None:
            dtype = torch.get_autocast_dtype(x.device.type)
            x, sums = conv1x1_with_stats(x.to(dtype), conv_weight.to(dtype), view_count)
        channel_count = x.shape[-1]
        rows = x.reshape(view_count, -1, channel_count)
        stats = self._compute_statistics(rows.detach(), sums)
        weight = x.new_ones(channel_count, dtype=torch.float32) if self.weight is None else self.weight
        bias = x.new_zeros(channel_count, dtype=torch.float32) if self.bias is None else self.bias
        if pool:
            pooled = apply_batch_norm_relu_pool(x.unflatten(0, (view_count, -1)), stats, weight, bias, is_synced)[0]
            return pooled.view(len(x), (x.shape[1] + 1) // 2, -1, channel_count).movedim(-1, 1)
        if residual is not None:
            residual = residual.movedim(1, -1).to(x.dtype).expand_as(x).reshape(rows.shape)
        y = apply_batch_norm(rows, stats, weight, bias, residual, relu, is_synced).view(x.shape).movedim(-1, 1)
        return self.act(self.drop(y)) if self.has_activation else y  # type: ignore[operator]

    def _compute_statistics(self, rows: Tensor, sums: Tensor | None) -> Tensor:
        state = self.batch_norm_state
        if not (self.track_running_stats and state.tracked_view_count):
            return compute_batch_stats(rows, self.eps, state.sync_batch_norm, sums)
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        running = RunningStats(
            self.running_mean, self.running_var, self.num_batches_tracked, state.tracked_view_count, self.momentum
        )
        if state.updates_stats_in_kernel and not state.sync_batch_norm and self.momentum is not None:
            return compute_and_track_batch_stats(rows, self.eps, sums, *running)
        stats = compute_batch_stats(rows, self.eps, state.sync_batch_norm, sums)
        _update_running_stats(stats, running)
        return stats


def _forward_per_view(norm: Any, x: Tensor) -> Tensor:
    """Call the custom `forward` of a BatchNorm subclass once for each view."""
    state = norm.batch_norm_state
    views = x.chunk(state.view_count)
    outputs = [norm.original_class.forward(norm, view) for view in views[: state.tracked_view_count]]
    buffers = dict(norm.named_buffers(recurse=False))
    for name, buffer in buffers.items():  # untracked views update temporary copies
        setattr(norm, name, buffer.clone())
    outputs += [norm.original_class.forward(norm, view) for view in views[state.tracked_view_count :]]
    for name, buffer in buffers.items():
        setattr(norm, name, buffer)
    return torch.cat(outputs)


def find_batch_norms(network: nn.Module) -> dict[str, BatchNorm]:
    """Return the BatchNorm layers that use batch statistics, by name. Those that use running ones are excluded."""
    return {
        name: norm
        for name, norm in network.named_modules()
        if isinstance(norm, BatchNorm) and (norm.training or norm.running_mean is None)
    }


def convert_split_batch_norm(network: nn.Module, state: BatchNormState) -> None:
    """Change the class of each BatchNorm layer in place, which keeps its weights and their names."""
    for norm in find_batch_norms(network).values():
        original_class = type(norm)
        if has_standard_forward(original_class):
            norm.__class__ = SplitBatchNorm
            norm.has_activation = has_activated_forward(original_class)  # type: ignore[assignment]
        else:
            attributes = {"original_class": original_class, "forward": _forward_per_view}
            norm.__class__ = type(original_class.__name__, (original_class,), attributes)
        norm.batch_norm_state = state  # type: ignore[assignment]
