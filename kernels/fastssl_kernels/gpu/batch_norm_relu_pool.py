"""Batch norm, ReLU and MaxPool2d(3, 2, 1), from [views, N, H, W, C] to [views, N * pooled pixels, C]."""

import triton
import triton.language as tl
from torch import Tensor

from .batch_norm import Affine, compute_input_grad, load_affine
from .options import get_register_limit_option
from .tiling import TILE_CHANNELS, TILE_ROWS, compute_tile_grid, locate_program, locate_tile


@triton.jit
def _locate_pixels(images: tl.tensor, height: tl.tensor, width: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Return the offsets and bounds mask of this program's tile, and its view, image, y, x and channel indices."""
    rows = images * height * width
    view, tile, channel = locate_program(tl.program_id(0), tl.cdiv(rows, TILE_ROWS), channels)
    offsets, mask = locate_tile(view, tile, channel, rows, channels)
    row = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    return offsets, mask, view, row // (height * width), row // width % height, row % width, channel


@triton.jit(do_not_specialize=["images", "height", "width"])
def _batch_norm_relu_pool_forward_kernel(
    x_ptr: tl.tensor,
    affine_ptrs: tl.tuple,
    y_ptr: tl.tensor,
    x_max_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
) -> None:
    out_height, out_width = tl.cdiv(height, 2), tl.cdiv(width, 2)
    offsets, mask, view, image, out_y, out_x, channel = _locate_pixels(images, out_height, out_width, channels)
    mean, scale, shift = load_affine(affine_ptrs, view, channel, channels)
    maximum = tl.full([TILE_ROWS, TILE_CHANNELS], float("-inf"), tl.float32)
    x_max = tl.zeros([TILE_ROWS, TILE_CHANNELS], tl.float32)
    argmax = tl.zeros([TILE_ROWS, TILE_CHANNELS], tl.int32)
    for index in tl.static_range(9):
        in_y, in_x = 2 * out_y - 1 + index // 3, 2 * out_x - 1 + index % 3
        in_mask = mask & (in_y >= 0) & (in_y < height) & (in_x >= 0) & (in_x < width)
        pixel = ((view * images + image) * height + in_y) * width + in_x
        x = tl.load(x_ptr + pixel * channels + channel, in_mask, 0.0).to(tl.float32)
        value = (x - mean) * scale + shift
        is_greater = in_mask & ((value > maximum) | (value != value))
        maximum = tl.where(is_greater, value, maximum)
        x_max = tl.where(is_greater, x, x_max)
        argmax = tl.where(is_greater, index, argmax)
    tl.store(y_ptr + offsets, tl.where(maximum < 0, 0.0, maximum), mask)
    tl.store(x_max_ptr + offsets, x_max, mask)
    tl.store(argmax_ptr + offsets, argmax, mask)


@triton.jit(do_not_specialize=["images", "height", "width"])
def _batch_norm_relu_pool_backward_kernel(
    grad_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    x_ptr: tl.tensor,
    affine_ptrs: tl.tuple,
    sums_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
) -> None:
    out_height, out_width = tl.cdiv(height, 2), tl.cdiv(width, 2)
    offsets, mask, view, image, in_y, in_x, channel = _locate_pixels(images, height, width, channels)
    grad = tl.zeros([TILE_ROWS, TILE_CHANNELS], tl.float32)
    # A pixel lies in up to four windows, and receives the gradient of each window whose maximum it is.
    for window in tl.static_range(4):
        out_y, out_x = in_y // 2 + window // 2, in_x // 2 + window % 2
        window_y, window_x = in_y - 2 * out_y + 1, in_x - 2 * out_x + 1
        out_mask = mask & (window_y >= 0) & (window_x >= 0) & (out_y < out_height) & (out_x < out_width)
        out_offsets = (((view * images + image) * out_height + out_y) * out_width + out_x) * channels + channel
        is_maximum = tl.load(argmax_ptr + out_offsets, out_mask, 0).to(tl.int32) == 3 * window_y + window_x
        grad += tl.where(is_maximum, tl.load(grad_ptr + out_offsets, out_mask, 0.0).to(tl.float32), 0.0)
    x = tl.load(x_ptr + offsets, mask).to(tl.float32)
    position = (view, channel, images * height * width, channels)
    tl.store(x_grad_ptr + offsets, compute_input_grad(grad, x, affine_ptrs, sums_ptr, position, True), mask)


def forward(x: Tensor, affine: Affine, y: Tensor, x_max: Tensor, argmax: Tensor) -> None:
    options = get_register_limit_option(255)
    _batch_norm_relu_pool_forward_kernel[compute_tile_grid(y)](x, affine, y, x_max, argmax, *x.shape[1:], **options)


def backward(grad: Tensor, argmax: Tensor, x: Tensor, affine: Affine, sums: Tensor) -> Tensor:
    x_grad, grid = x.new_empty(x.shape), compute_tile_grid(x.flatten(1, 3))
    _batch_norm_relu_pool_backward_kernel[grid](grad, argmax, x, affine, sums, x_grad, *x.shape[1:])
    return x_grad
