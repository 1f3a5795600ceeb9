"""Runs a network on all views in one batch, with the result of one forward pass per view."""

import logging
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastssl.models.dense_features import BackboneOutput, DenseBackbone, MultiStagePooling
from fastssl.models.fusion.cpu_layers import Fp32ConvFallback, can_run_strided_conv
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.fusion.registry import apply_fusions
from fastssl.models.split_batch_norm import BatchNormState, convert_split_batch_norm, find_batch_norms
from fastssl.models.task_heads import PyramidBackbone
from fastssl.runtime import torch_internals


def _disable_dropout(network: nn.Module) -> None:
    """Disable dropout and drop path through eval mode, which also covers their functional forms."""
    for module in network.modules():
        # A module that overrides `train` caches tensors in eval mode, which would go stale as the weights change.
        if not isinstance(module, torch_internals.BatchNorm) and type(module).train is nn.Module.train:
            module.training = False


def _pack_outputs(pooled: Tensor, *levels: Tensor) -> tuple[Tensor, ...]:
    return BackboneOutput(pooled, *levels) if len(levels) == 1 else (pooled, *levels)


class MultiViewWrapper(nn.Module):
    """A fused, autocast copy of `network` with per-view BatchNorm statistics. It shares the weights and buffers.

    Args:
        network: Moved to `execution.device`, and otherwise unchanged.
        use_dropout: Whether dropout and drop path are active.
        is_dense: Whether `forward` returns a `BackboneOutput` instead of a tensor.
        has_pyramid: With `is_dense`, whether `forward` returns the tuple of `PyramidBackbone` instead.
    """

    def __init__(
        self,
        network: nn.Module,
        execution: ExecutionConfig,
        use_dropout: bool = True,
        is_dense: bool = False,
        has_pyramid: bool = False,
    ) -> None:
        super().__init__()
        self.dtype = execution.dtype
        self.is_dense = is_dense
        self.is_checkpointed = False
        self.batch_norm_state = BatchNormState(execution.sync_batch_norm, execution.updates_stats_in_kernel)
        self.needs_conv_fallback = self.dtype == torch.bfloat16 and any(map(can_run_strided_conv, network.modules()))
        self.network = torch_internals.clone_module_tree(network.to(execution.device))
        if not use_dropout:
            _disable_dropout(self.network)
        convert_split_batch_norm(self.network, self.batch_norm_state)
        root = (PyramidBackbone if has_pyramid else DenseBackbone)(self.network) if is_dense else self.network
        error_level = logging.WARNING if use_dropout else logging.DEBUG  # a teacher would repeat the student's warning
        self.fused_forward, self.applied_fusions = apply_fusions(root, execution.fusions, error_level)
        self._untraced_forward = root.__call__

    def enable_grad_checkpointing(self) -> None:
        """Checkpoint each timm block or, as that would update BatchNorm statistics twice, each view."""
        self.is_checkpointed = True
        network = self.network.backbone if isinstance(self.network, MultiStagePooling) else self.network
        if hasattr(network, "set_grad_checkpointing") and not find_batch_norms(network):
            with suppress(AssertionError):  # raised by timm models without checkpointing
                network.set_grad_checkpointing()  # type: ignore[operator]
                self.is_checkpointed = False
                self.fused_forward = self._untraced_forward  # the trace through frozen norms has no checkpoints

    def forward(self, views: Tensor, tracked_view_count: int | None = None) -> Any:
        """Map [views, N, ...] to [views, N, D]. The first `tracked_view_count` (or all) update running statistics."""
        tracked_view_count = len(views) if tracked_view_count is None else tracked_view_count
        if not self.is_checkpointed:
            return self._run_forward(views, tracked_view_count)
        outputs = [
            self._run_checkpointed(view, index < tracked_view_count) for index, view in enumerate(views.split(1))
        ]
        return _pack_outputs(*map(torch.cat, zip(*outputs, strict=True))) if self.is_dense else torch.cat(outputs)

    def _run_forward(self, views: Tensor, tracked_view_count: int) -> Any:
        self.batch_norm_state.view_count = len(views)
        self.batch_norm_state.tracked_view_count = tracked_view_count
        autocast = torch.autocast("cuda" if views.is_cuda else "cpu", self.dtype, self.dtype != torch.float32, False)
        uses_fallback = self.needs_conv_fallback and views.is_cpu and torch.is_grad_enabled()
        with autocast, Fp32ConvFallback() if uses_fallback else nullcontext():
            outputs = self.fused_forward(views.flatten(0, 1))
        if self.is_dense:
            return _pack_outputs(*(output.unflatten(0, views.shape[:2]) for output in outputs))
        return outputs.reshape(*views.shape[:2], -1)

    @torch_internals.disable_compile  # the recomputation differs from the first pass, which the compiler rejects
    def _run_checkpointed(self, view: Tensor, is_tracked: bool) -> Any:
        tracked_counts = iter([int(is_tracked)])  # only the first pass updates the running statistics
        return checkpoint(lambda x: self._run_forward(x, next(tracked_counts, 0)), view, use_reentrant=False)
