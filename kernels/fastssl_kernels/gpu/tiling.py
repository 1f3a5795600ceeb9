"""The division of a tensor [views, rows, C] into tiles, which the batch norm and pooling kernels share."""

import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS, TILE_CHANNELS = tl.constexpr(32), tl.constexpr(64)
MAX_CHUNKS = tl.constexpr(512)
REDUCTION_PROGRAM_COUNT = 528  # four for each multiprocessor of an H100, so that all run in one wave


@triton.jit
def locate_program(program: tl.tensor, chunks: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Return a program's view, row chunk and channel indices. Adjacent programs read adjacent memory."""
    blocks = tl.cdiv(channels, TILE_CHANNELS)
    channel = program % blocks * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    return (program // blocks // chunks).to(tl.int64), program // blocks % chunks, channel


@triton.jit
def locate_tile(view: tl.tensor, tile: tl.tensor, channel: tl.tensor, rows: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Return the offsets and the bounds mask of a tile's elements."""
    row = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    return (view * rows + row) * channels + channel, (row >= 0) & (row < rows) & (channel < channels)


def count_chunks(column_count: int, max_chunk_count: int) -> int:
    """Return how many programs reduce each of `column_count` columns of tiles."""
    return max(1, min(REDUCTION_PROGRAM_COUNT // column_count, max_chunk_count, MAX_CHUNKS.value))


def compute_tile_grid(x: Tensor) -> tuple[int]:
    """Return a grid of one program for each tile."""
    views, rows, channels = x.shape
    return (views * triton.cdiv(channels, TILE_CHANNELS.value) * triton.cdiv(rows, TILE_ROWS.value),)
