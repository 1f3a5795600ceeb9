"""A matrix multiplication whose epilogue sums each output channel and its square, one column of tiles a program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiling import count_chunks

BLOCK_M, BLOCK_K = tl.constexpr(128), tl.constexpr(64)  # rows and input channels


@triton.jit(do_not_specialize=["rows", "chunks"])
def _conv1x1_forward_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    channels: tl.tensor,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    # Adjacent programs read the same rows, which then hit the L2 cache.
    channel = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    chunk, view = tl.program_id(1), tl.program_id(2).to(tl.int64)
    total = tl.zeros([1, BLOCK_N], tl.float32)
    squares = total
    start = chunk * BLOCK_M
    while start < rows:
        row = tl.arange(0, BLOCK_M)[:, None]
        row_mask = start + row < rows
        first_row = view * rows + start
        accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k_start in range(0, K, BLOCK_K):
            k = k_start + tl.arange(0, BLOCK_K)
            x = tl.load(x_ptr + first_row * K + (row * K + k[None, :]), row_mask & (k[None, :] < K), 0.0)
            weight = tl.load(weight_ptr + channel * K + k[:, None], (channel < channels) & (k[:, None] < K), 0.0)
            accumulator = tl.dot(x, weight, accumulator)
        y = accumulator.to(y_ptr.dtype.element_ty)
        tl.store(y_ptr + first_row * channels + (row * channels + channel), y, row_mask & (channel < channels))
        rounded = y.to(tl.float32)  # the values that batch norm reads; masked rows are zero
        total += tl.sum(rounded, 0, keep_dims=True)
        squares += tl.sum(rounded * rounded, 0, keep_dims=True)
        start += chunks * BLOCK_M
    out_ptr = partials_ptr + (view * chunks + chunk) * 2 * channels + channel
    tl.store(out_ptr, total, channel < channels)
    tl.store(out_ptr + channels, squares, channel < channels)


def _compute_tiling(views: int, rows: int, channels: int) -> tuple[int, int, int]:
    """Return BLOCK_N, the number of channel blocks, and the chunk count per view."""
    block_n = 128 if channels > 64 else 64
    blocks = triton.cdiv(channels, block_n)
    return block_n, blocks, count_chunks(views * blocks, triton.cdiv(rows, BLOCK_M.value))


def allocate_sums(x: Tensor, channels: int) -> Tensor:
    views, rows, _ = x.shape
    return x.new_empty(views, _compute_tiling(views, rows, channels)[2], 2, channels, dtype=torch.float32)


def forward(x: Tensor, weight: Tensor, y: Tensor, sums: Tensor) -> None:
    views, rows, in_channels = x.shape
    block_n, blocks, chunks = _compute_tiling(views, rows, len(weight))
    grid = blocks, chunks, views
    _conv1x1_forward_kernel[grid](x, weight, y, sums, rows, chunks, len(weight), in_channels, block_n, num_warps=8)
