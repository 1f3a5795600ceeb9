"""2 x 2 max pooling that stores each maximum's index in one byte, where torch uses eight."""

from typing import Any

import torch
from torch import Tensor

from . import dispatch


def _allocate_outputs(x: Tensor) -> tuple[Tensor, Tensor]:
    images, height, width, channels = x.shape
    y = x.new_empty(images, height // 2, width // 2, channels)
    return y, torch.empty_like(y, dtype=torch.uint8)


@torch.library.custom_op("fastssl::max_pool2x2", mutates_args=())
def max_pool2x2(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maxima of `x` [N, H, W, C] and their window indices. Ties select the first, and NaN propagates."""
    y, argmax = _allocate_outputs(x)
    dispatch.get_backend(x).max_pool.forward(x.contiguous(), y, argmax)
    return y, argmax


@torch.library.custom_op("fastssl::max_pool2x2_backward", mutates_args=())
def _compute_grad(grad: Tensor, argmax: Tensor, shape: list[int]) -> Tensor:
    # An odd last row or column is in no window, so the kernels do not write it.
    x_grad = grad.new_zeros(shape) if shape[1] % 2 or shape[2] % 2 else grad.new_empty(shape)
    dispatch.get_backend(grad).max_pool.backward(grad.contiguous(), argmax, x_grad)
    return x_grad


def _setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.shape = list(inputs[0].shape)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


max_pool2x2.register_fake(_allocate_outputs)
_compute_grad.register_fake(lambda grad, argmax, shape: grad.new_empty(shape))
max_pool2x2.register_autograd(
    lambda ctx, grad, _: _compute_grad(grad, *ctx.saved_tensors, ctx.shape), setup_context=_setup_context
)
