"""2 x 2 max pooling of images [N, H, W, C]. Each program handles one tile of the output."""

import triton
import triton.language as tl
from torch import Tensor

from .tiling import TILE_ROWS, compute_tile_grid, locate_program, locate_tile


@triton.jit
def _locate_windows(images: tl.tensor, height: tl.tensor, width: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Return this program's output offsets, the input offsets of their windows' first pixels, and the bounds mask."""
    out_height, out_width = height // 2, width // 2
    rows = images * out_height * out_width
    view, tile, channel = locate_program(tl.program_id(0), tl.cdiv(rows, TILE_ROWS), channels)
    offsets, mask = locate_tile(view, tile, channel, rows, channels)
    row = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    image = (row // (out_height * out_width)).to(tl.int64)
    pixel = (image * height + row // out_width % out_height * 2) * width + row % out_width * 2
    return offsets, pixel * channels + channel, mask


@triton.jit(do_not_specialize=["images", "height", "width"])
def _max_pool_forward_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
) -> None:
    offsets, x_offsets, mask = _locate_windows(images, height, width, channels)
    maximum = tl.load(x_ptr + x_offsets, mask, 0.0).to(tl.float32)
    argmax = tl.zeros(maximum.shape, tl.uint8)
    for index in tl.static_range(1, 4):
        value = tl.load(x_ptr + x_offsets + (index // 2 * width + index % 2) * channels, mask, 0.0).to(tl.float32)
        is_greater = (value > maximum) | (value != value)
        maximum = tl.where(is_greater, value, maximum)
        argmax = tl.where(is_greater, index, argmax)
    tl.store(y_ptr + offsets, maximum, mask)
    tl.store(argmax_ptr + offsets, argmax, mask)


@triton.jit(do_not_specialize=["images", "height", "width"])
def _max_pool_backward_kernel(
    grad_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
) -> None:
    offsets, x_offsets, mask = _locate_windows(images, height, width, channels)
    grad = tl.load(grad_ptr + offsets, mask, 0.0).to(tl.float32)
    argmax = tl.load(argmax_ptr + offsets, mask, 0).to(tl.int32)
    for index in tl.static_range(4):
        pixel_offsets = x_offsets + (index // 2 * width + index % 2) * channels
        tl.store(x_grad_ptr + pixel_offsets, tl.where(argmax == index, grad, 0.0), mask)


def forward(x: Tensor, y: Tensor, argmax: Tensor) -> None:
    _max_pool_forward_kernel[compute_tile_grid(y.flatten(0, 2)[None])](x, y, argmax, *x.shape)


def backward(grad: Tensor, argmax: Tensor, x_grad: Tensor) -> None:
    _max_pool_backward_kernel[compute_tile_grid(grad.flatten(0, 2)[None])](grad, argmax, x_grad, *x_grad.shape)
