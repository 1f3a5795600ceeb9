"""A 1 x 1 convolution that also accumulates the sums for the following batch norm, which saves it one pass.

Triton only. The sums are not shifted by a pivot, so they are accurate enough for 16-bit inputs only.
"""

from typing import Any

import torch
from torch import Tensor

from . import dispatch


def _allocate_outputs(x: Tensor, weight: Tensor, views: int) -> tuple[Tensor, Tensor]:
    from fastssl_kernels.gpu.conv1x1_stats import allocate_sums

    return x.new_empty(*x.shape[:3], len(weight)), allocate_sums(x.reshape(views, -1, x.shape[3]), len(weight))


@torch.library.custom_op("fastssl::conv1x1_with_stats", mutates_args=())
def conv1x1_with_stats(x: Tensor, weight: Tensor, views: int) -> tuple[Tensor, Tensor]:
    """Convolve `x` [views * N, H, W, C] with `weight` [K, C, 1, 1]. Also return `sums` for `compute_batch_stats`."""
    x = x.contiguous()
    y, sums = _allocate_outputs(x, weight, views)
    kernels = dispatch.get_backend(x).conv1x1_stats
    kernels.forward(x.view(views, -1, x.shape[3]), weight.flatten(1).contiguous(), y, sums)
    return y, sums


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, Tensor | None, None]:
    x, weight = ctx.saved_tensors
    output_mask = [*ctx.needs_input_grad[:2], False]
    x_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
        grad.movedim(-1, 1), x.movedim(-1, 1), weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, output_mask
    )
    return x_grad.movedim(1, -1) if output_mask[0] else None, weight_grad, None


conv1x1_with_stats.register_fake(_allocate_outputs)
conv1x1_with_stats.register_autograd(_backward, setup_context=_setup_context)
