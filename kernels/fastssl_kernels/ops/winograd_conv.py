"""A 3 x 3 convolution by Winograd's algorithm, with a quarter of the multiplications, or half at stride 2. CPU only."""

from typing import Any

import torch
from torch import Tensor

from fastssl_kernels.cpu.simd import WIDE
from fastssl_kernels.cpu.winograd import convolution as kernels

CHANNEL_MULTIPLE = WIDE
STRIDES = (1, 2)


def _get_output_shape(x: Tensor, stride: int) -> tuple[int, int, int]:
    return x.shape[0], (x.shape[1] + stride - 1) // stride, (x.shape[2] + stride - 1) // stride


@torch.library.custom_op("fastssl::winograd_conv3x3", mutates_args=(), device_types="cpu")
def winograd_conv3x3(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Convolve `x` [N, H, W, C] with float32 `weight` [K, 3, 3, C], with padding 1 and one of STRIDES.

    The arithmetic is float32, with a relative error of up to 5e-5. The result has the dtype of `x`.
    """
    if x.shape[3] != weight.shape[3] or x.shape[3] % CHANNEL_MULTIPLE or len(weight) % CHANNEL_MULTIPLE:
        expected = f"[N, H, W, C] and [K, 3, 3, C], with C and K multiples of {CHANNEL_MULTIPLE}"
        raise ValueError(f"cannot convolve x {list(x.shape)} with weight {list(weight.shape)}: expected {expected}")
    geometry = kernels.Geometry(*_get_output_shape(x, stride), stride)
    return kernels.convolve_images(x.contiguous(), kernels.transpose_weight(weight.contiguous()), geometry)


@torch.library.custom_op("fastssl::winograd_conv3x3_input_grad", mutates_args=(), device_types="cpu")
def _compute_input_grad(grad: Tensor, weight: Tensor, stride: int, height: int, width: int) -> Tensor:
    geometry = kernels.Geometry(len(grad), height, width, 1 / stride)
    return kernels.convolve_images(grad.contiguous(), weight.flip(1, 2).contiguous(), geometry)


@torch.library.custom_op("fastssl::winograd_conv3x3_weight_grad", mutates_args=(), device_types="cpu")
def _compute_weight_grad(grad: Tensor, x: Tensor, stride: int) -> Tensor:
    return kernels.compute_weight_grad(grad.contiguous(), x.contiguous(), stride)


def _save_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.stride = inputs[2]


def _compute_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, weight = ctx.saved_tensors
    grad = grad.contiguous()
    x_grad = _compute_input_grad(grad, weight, ctx.stride, *x.shape[1:3]) if ctx.needs_input_grad[0] else None
    return x_grad, _compute_weight_grad(grad, x, ctx.stride) if ctx.needs_input_grad[1] else None, None


winograd_conv3x3.register_fake(lambda x, weight, stride: x.new_empty(*_get_output_shape(x, stride), len(weight)))
winograd_conv3x3.register_autograd(_compute_grads, setup_context=_save_inputs)
_compute_input_grad.register_fake(lambda grad, weight, _, *size: grad.new_empty(len(grad), *size, weight.shape[3]))
_compute_weight_grad.register_fake(lambda grad, x, _: x.new_empty(grad.shape[3], 3, 3, x.shape[3], dtype=torch.float32))
