"""Batch norm, ReLU and MaxPool2d(3, 2, 1) of a ResNet's stem, in one pass. Triton only.

Only each window's maximum receives an upstream gradient. Its input value is saved, so the backward reduction reads
a quarter of the pixels, and the normalised image is never written.
"""

from typing import Any

import torch
from torch import Tensor

from . import dispatch
from .batch_norm import reduce_grad_sums


def _allocate_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    views, images, height, width, channels = x.shape
    y = x.new_empty(views, images * ((height + 1) // 2) * ((width + 1) // 2), channels)
    return y, torch.empty_like(y), torch.empty_like(y, dtype=torch.uint8)


@torch.library.custom_op("fastssl::apply_batch_norm_relu_pool", mutates_args=())
def apply_batch_norm_relu_pool(
    x: Tensor, stats: Tensor, weight: Tensor, bias: Tensor, is_synced: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For `x` [views, N, H, W, C], return the output [views, rows, C], and each maximum's input and window index."""
    outputs = _allocate_outputs(x)
    dispatch.get_backend(x).batch_norm_relu_pool.forward(x.contiguous(), (stats, weight, bias), *outputs)
    return outputs


@torch.library.custom_op("fastssl::apply_batch_norm_relu_pool_backward", mutates_args=())
def _compute_grads(
    grad: Tensor, x: Tensor, stats: Tensor, weight: Tensor, bias: Tensor, x_max: Tensor, argmax: Tensor, is_synced: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and of (bias, weight)."""
    backend, grad, affine = dispatch.get_backend(x), grad.contiguous(), (stats, weight, bias)
    sums = backend.batch_norm.compute_grad_sums(grad, x_max, None, affine, x.new_empty(0), True)
    affine_grads = reduce_grad_sums(sums, is_synced)
    return backend.batch_norm_relu_pool.backward(grad, argmax, x.contiguous(), affine, sums), affine_grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.is_synced = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *output[1:])


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    x_grad, affine_grads = _compute_grads(grad, *ctx.saved_tensors, ctx.is_synced)
    return x_grad, None, affine_grads[1], affine_grads[0], None


apply_batch_norm_relu_pool.register_fake(_allocate_outputs)
_compute_grads.register_fake(lambda grad, x, stats, *_: (x.new_empty(x.shape), stats.new_empty(2, x.shape[-1])))
apply_batch_norm_relu_pool.register_autograd(_backward, setup_context=_setup_context)
