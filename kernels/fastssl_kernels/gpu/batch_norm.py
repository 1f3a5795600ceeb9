"""Each direction takes three launches: partial sums, their reduction, and an elementwise pass.

No floating-point sum is atomic, so results are deterministic. The partial sums traverse the tensor backwards, to
start on what the previous kernel left in the L2 cache and to end where the next kernel starts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastssl_kernels.running_stats import RunningStats

from .options import get_register_limit_option
from .tiling import MAX_CHUNKS, TILE_CHANNELS, TILE_ROWS, compute_tile_grid, count_chunks, locate_program, locate_tile

REDUCE_CHANNELS = tl.constexpr(8)  # per program, when reducing the partial sums
Affine = tuple[Tensor, Tensor, Tensor]  # stats, weight and bias; `affine_ptrs` in the kernels


@triton.jit
def load_affine(affine_ptrs: tl.tuple, view: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Return mean, scale and shift, such that the output is `(x - mean) * scale + shift`."""
    stats_ptr, weight_ptr, bias_ptr = affine_ptrs
    mask = channel < channels
    mean_ptr = stats_ptr + view * 3 * channels + channel
    scale = tl.load(mean_ptr + 2 * channels, mask, 0.0) * tl.load(weight_ptr + channel, mask, 0.0)
    return tl.load(mean_ptr, mask, 0.0), scale, tl.load(bias_ptr + channel, mask, 0.0)


@triton.jit
def compute_input_grad(
    grad: tl.tensor, x: tl.tensor, affine_ptrs: tl.tuple, sums_ptr: tl.tensor, position: tl.tuple, RELU: tl.constexpr
) -> tl.tensor:
    """Return the gradient of the input `x`, including its paths through the batch statistics."""
    view, channel, rows, channels = position
    mean, scale, shift = load_affine(affine_ptrs, view, channel, channels)
    inverse_std = tl.load(affine_ptrs[0] + (view * 3 + 2) * channels + channel, channel < channels, 0.0)
    bias_grad = tl.load(sums_ptr + view * 2 * channels + channel, channel < channels, 0.0)
    weight_grad = tl.load(sums_ptr + (view * 2 + 1) * channels + channel, channel < channels, 0.0)
    centered = x - mean
    if RELU:
        grad = tl.where(centered * scale + shift > 0, grad, 0.0)
    inverse_rows = 1.0 / rows
    grad -= bias_grad * inverse_rows + centered * (inverse_std * weight_grad * inverse_rows)
    return scale * grad


@triton.jit
def _store_partials(
    partials_ptr: tl.tensor, slot: tl.tensor, channel: tl.tensor, sums: tl.tuple, channels: tl.tensor
) -> None:
    out_ptr = partials_ptr + slot * 2 * channels + channel
    tl.store(out_ptr, tl.sum(sums[0], 0, keep_dims=True), channel < channels)
    tl.store(out_ptr + channels, tl.sum(sums[1], 0, keep_dims=True), channel < channels)


@triton.jit
def _reduce_partials(partials_ptr: tl.tensor, view: tl.tensor, chunks: tl.tensor, channels: tl.tensor) -> tl.tuple:
    channel = tl.program_id(0) * REDUCE_CHANNELS + tl.arange(0, REDUCE_CHANNELS)
    chunk = tl.arange(0, MAX_CHUNKS)[:, None]
    partials_ptr += (view * chunks + chunk) * 2 * channels
    partials_ptr += channel[None, :]
    mask = (chunk < chunks) & (channel[None, :] < channels)
    first = tl.load(partials_ptr, mask, 0.0)
    second = tl.load(partials_ptr + channels, mask, 0.0)
    return channel, tl.sum(first, 0), tl.sum(second, 0)


@triton.jit(do_not_specialize=["rows", "chunks"])
def _stats_partials_kernel(
    x_ptr: tl.tensor, partials_ptr: tl.tensor, rows: tl.tensor, chunks: tl.tensor, channels: tl.tensor
) -> None:
    view, chunk, channel = locate_program(tl.num_programs(0) - 1 - tl.program_id(0), chunks, channels)
    # The view's first row is subtracted as a pivot, to avoid catastrophic cancellation when the mean is large.
    pivot = tl.load(x_ptr + view * rows * channels + channel, channel < channels, 0.0).to(tl.float32)
    total = tl.zeros([TILE_ROWS, TILE_CHANNELS], tl.float32)
    squares = total
    tile = tl.cdiv(rows, TILE_ROWS) - 1 - chunk
    while tile >= 0:
        # With only one tensor to read, a program needs several tiles in flight to saturate memory bandwidth.
        for _ in tl.static_range(4):
            offsets, mask = locate_tile(view, tile, channel, rows, channels)
            value = tl.where(mask, tl.load(x_ptr + offsets, mask).to(tl.float32) - pivot, 0.0)
            total += value
            squares += value * value
            tile -= chunks
    _store_partials(partials_ptr, view * chunks + chunk, channel, (total, squares), channels)


@triton.jit
def _store_stats(x_ptr: tl.tensor | None, ptrs: tl.tuple, view: tl.tensor, eps: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """Store a view's statistics, and return its mean and unbiased variance. Without `x_ptr`, the pivot is zero."""
    partials_ptr, stats_ptr = ptrs
    rows, chunks, channels = sizes
    channel, total, squares = _reduce_partials(partials_ptr, view, chunks, channels)
    mask = channel < channels
    mean = total / rows
    variance = tl.maximum(squares / rows - mean * mean, 0.0)
    if x_ptr is not None:
        mean += tl.load(x_ptr + view * rows * channels + channel, mask, 0.0).to(tl.float32)
    unbiased_variance = variance * rows / (rows - 1)
    out_ptr = stats_ptr + view * 3 * channels + channel
    tl.store(out_ptr, mean, mask)
    tl.store(out_ptr + channels, unbiased_variance, mask)
    tl.store(out_ptr + 2 * channels, 1 / tl.sqrt(variance + eps), mask)
    return mean, unbiased_variance


@triton.jit(do_not_specialize=["rows", "chunks"])
def _stats_kernel(
    x_ptr: tl.tensor | None, ptrs: tl.tuple, eps: tl.tensor, rows: tl.tensor, chunks: tl.tensor, channels: tl.tensor
) -> None:
    _store_stats(x_ptr, ptrs, tl.program_id(1).to(tl.int64), eps, (rows, chunks, channels))


@triton.jit(do_not_specialize=["rows", "chunks", "views", "tracked_views"])
def _running_stats_kernel(
    x_ptr: tl.tensor | None,
    ptrs: tl.tuple,
    eps: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    channels: tl.tensor,
    views: tl.tensor,
    running_mean_ptr: tl.tensor,
    running_variance_ptr: tl.tensor,
    batch_count_ptr: tl.tensor,
    tracked_views: tl.tensor,
    momentum: tl.tensor,
) -> None:
    """One program handles all views of its channels, since they update the running statistics in order."""
    channel = tl.program_id(0) * REDUCE_CHANNELS + tl.arange(0, REDUCE_CHANNELS)
    mask = channel < channels
    running_mean = tl.load(running_mean_ptr + channel, mask)
    running_variance = tl.load(running_variance_ptr + channel, mask)
    view = tl.zeros([], tl.int64)
    while view < views:
        mean, variance = _store_stats(x_ptr, ptrs, view, eps, (rows, chunks, channels))
        if view < tracked_views:
            running_mean += momentum * (mean - running_mean)
            running_variance += momentum * (variance - running_variance)
        view += 1
    tl.store(running_mean_ptr + channel, running_mean, mask)
    tl.store(running_variance_ptr + channel, running_variance, mask)
    if tl.program_id(0) == 0:
        tl.atomic_add(batch_count_ptr, tracked_views.to(tl.int64))  # a load and a store would race between threads


@triton.jit(do_not_specialize=["rows"])
def _batch_norm_forward_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor | None,
    affine_ptrs: tl.tuple,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    RELU: tl.constexpr,
) -> None:
    view, tile, channel = locate_program(tl.program_id(0), tl.cdiv(rows, TILE_ROWS), channels)
    offsets, mask = locate_tile(view, tile, channel, rows, channels)
    mean, scale, shift = load_affine(affine_ptrs, view, channel, channels)
    y = (tl.load(x_ptr + offsets, mask).to(tl.float32) - mean) * scale + shift
    if residual_ptr is not None:
        y += tl.load(residual_ptr + offsets, mask).to(tl.float32)
    if RELU:
        y = tl.where(y < 0, 0.0, y)  # unlike tl.maximum, this propagates NaN
    tl.store(y_ptr + offsets, y, mask)


@triton.jit(do_not_specialize=["rows", "chunks"])
def _grad_partials_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    y_ptr: tl.tensor | None,
    affine_ptrs: tl.tuple,
    masked_grad_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    channels: tl.tensor,
    RELU: tl.constexpr,
) -> None:
    view, chunk, channel = locate_program(tl.num_programs(0) - 1 - tl.program_id(0), chunks, channels)
    mean, scale, shift = load_affine(affine_ptrs, view, channel, channels)
    total = tl.zeros([TILE_ROWS, TILE_CHANNELS], tl.float32)
    products = total
    tile = tl.cdiv(rows, TILE_ROWS) - 1 - chunk
    while tile >= 0:
        offsets, mask = locate_tile(view, tile, channel, rows, channels)
        grad = tl.load(grad_ptr + offsets, mask, 0.0).to(tl.float32)
        centered = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32) - mean
        if y_ptr is not None:
            grad = tl.where(tl.load(y_ptr + offsets, mask, 0.0).to(tl.float32) > 0, grad, 0.0)
            tl.store(masked_grad_ptr + offsets, grad, mask)
        elif RELU:
            grad = tl.where(centered * scale + shift > 0, grad, 0.0)
        total += grad
        products += grad * centered
        tile -= chunks
    _store_partials(partials_ptr, view * chunks + chunk, channel, (total, products), channels)


@triton.jit(do_not_specialize=["chunks"])
def _grad_sums_kernel(
    partials_ptr: tl.tensor, stats_ptr: tl.tensor, sums_ptr: tl.tensor, chunks: tl.tensor, channels: tl.tensor
) -> None:
    view = tl.program_id(1).to(tl.int64)
    channel, total, products = _reduce_partials(partials_ptr, view, chunks, channels)
    mask = channel < channels
    inverse_std = tl.load(stats_ptr + (view * 3 + 2) * channels + channel, mask, 0.0)
    tl.store(sums_ptr + view * 2 * channels + channel, total, mask)
    tl.store(sums_ptr + (view * 2 + 1) * channels + channel, products * inverse_std, mask)


@triton.jit(do_not_specialize=["rows"])
def _batch_norm_backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    affine_ptrs: tl.tuple,
    sums_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    RELU: tl.constexpr,
) -> None:
    view, tile, channel = locate_program(tl.program_id(0), tl.cdiv(rows, TILE_ROWS), channels)
    offsets, mask = locate_tile(view, tile, channel, rows, channels)
    grad = tl.load(grad_ptr + offsets, mask).to(tl.float32)
    x = tl.load(x_ptr + offsets, mask).to(tl.float32)
    x_grad = compute_input_grad(grad, x, affine_ptrs, sums_ptr, (view, channel, rows, channels), RELU)
    tl.store(x_grad_ptr + offsets, x_grad, mask)


def _compute_grids(x: Tensor) -> tuple[int, tuple[int], tuple[int, int]]:
    """Return the chunk count per view, and the grids for the partial sums and for their reduction."""
    views, rows, channels = x.shape
    column_count = views * triton.cdiv(channels, TILE_CHANNELS.value)
    chunks = count_chunks(column_count, triton.cdiv(rows, TILE_ROWS.value) // 4)
    return chunks, (column_count * chunks,), (triton.cdiv(channels, REDUCE_CHANNELS.value), views)


def compute_stats(x: Tensor, eps: float, sums: Tensor | None = None, running: RunningStats | None = None) -> Tensor:
    views, rows, channels = x.shape
    chunks, partials_grid, reduce_grid = _compute_grids(x)
    pivots = x if sums is None else None
    if sums is None:
        sums = x.new_empty(views, chunks, 2, channels, dtype=torch.float32)
        _stats_partials_kernel[partials_grid](x, sums, rows, chunks, channels)
    stats = sums.new_empty(views, 3, channels)
    arguments = (pivots, (sums, stats), eps, rows, sums.shape[1], channels)
    if running:
        _running_stats_kernel[reduce_grid[:1]](*arguments, views, *running, **get_register_limit_option(192))
    else:
        _stats_kernel[reduce_grid](*arguments)
    return stats


def forward(x: Tensor, residual: Tensor | None, affine: Affine, relu: bool) -> Tensor:
    y = torch.empty_like(x)
    _batch_norm_forward_kernel[compute_tile_grid(x)](x, residual, affine, y, *x.shape[1:], relu)
    return y


def compute_grad_sums(grad: Tensor, x: Tensor, y: Tensor | None, affine: Affine, masked: Tensor, relu: bool) -> Tensor:
    views, rows, channels = x.shape
    chunks, partials_grid, reduce_grid = _compute_grids(x)
    stats, weight, _ = affine
    partials, sums = weight.new_empty(views, chunks, 2, channels), weight.new_empty(views, 2, channels)
    options = get_register_limit_option(192)  # by default, ptxas spills a few bytes to save a register
    _grad_partials_kernel[partials_grid](grad, x, y, affine, masked, partials, rows, chunks, channels, relu, **options)
    _grad_sums_kernel[reduce_grid](partials, stats, sums, chunks, channels)
    return sums


def backward(grad: Tensor, x: Tensor, affine: Affine, sums: Tensor, relu: bool) -> Tensor:
    x_grad = torch.empty_like(x)
    _batch_norm_backward_kernel[compute_tile_grid(x)](grad, x, affine, sums, x_grad, *x.shape[1:], relu)
    return x_grad
