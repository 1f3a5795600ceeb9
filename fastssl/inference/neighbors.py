"""Exact nearest-neighbour search by cosine similarity, in bounded memory."""

from collections.abc import Iterable
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastssl.runtime import torch_internals
from fastssl.runtime.cpu_scheduler import wait_for_time_slice
from fastssl_kernels.cpu.top_k import update_column_top_k, update_row_top_k
from fastssl_pipelines.utils.terminal import track_progress

TILE_SIZE = 1024  # one tile of similarities fits in the CPU cache
MIN_TILED_PAIR_COUNT = 1 << 22  # smaller searches do not amortise loading the Numba kernels
SIMILARITY_CHUNK_SIZE = 1 << 25  # 128 MiB


class Neighbors(NamedTuple):
    """Cosine similarities and int32 bank indices, both [N, k], by descending similarity."""

    similarities: Tensor
    indices: Tensor


def matmul_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`. On a CPU, oneDNN is up to three times as fast as torch's default, MKL."""
    if left.is_cpu and torch.backends.mkldnn.is_available():
        return torch_internals.run_onednn_linear(left, right)
    return left @ right.T


def normalize_rows_(vectors: Tensor) -> Tensor:
    """L2-normalise `vectors` [N, D] in-place, since they may be too large to copy."""
    return vectors.div_(torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp_min(1e-12))


def compute_max_similarities(queries: Tensor, bank: Tensor, is_excluded: Tensor | None = None) -> Tensor:
    """Return each query's cosine similarity [N] to its nearest row of `bank` outside the mask, or -1 if it has none."""
    maxima = queries.new_full((len(queries),), -1)
    for row, column in product(range(0, len(queries), TILE_SIZE), range(0, len(bank), TILE_SIZE)):
        rows, columns = slice(row, row + TILE_SIZE), slice(column, column + TILE_SIZE)
        tile = matmul_transposed(queries[rows], bank[columns])
        if is_excluded is not None:
            tile[:, is_excluded[columns].nonzero()[:, 0]] = -1
        maxima[rows].clamp_min_(tile.amax(1))
    return maxima


def _search_tiles(queries: Tensor, bank: Tensor, result: Neighbors, is_self_search: bool) -> None:
    """Update `result` one tile at a time. In a self-search, a tile serves both its rows and its columns."""
    similarities, indices = result.similarities.numpy(), result.indices.numpy()
    starts = range(0, len(bank), TILE_SIZE)
    tiles: Iterable[tuple[int, int]] = product(range(0, len(queries), TILE_SIZE), starts)
    tile_count = -(-len(queries) // TILE_SIZE) * len(starts)
    if is_self_search:
        tiles, tile_count = combinations_with_replacement(starts, 2), len(starts) * (len(starts) + 1) // 2
    for row, column in track_progress(tiles, "Searching", tile_count):
        wait_for_time_slice()
        rows, columns = slice(row, row + TILE_SIZE), slice(column, column + TILE_SIZE)
        tile = matmul_transposed(queries[rows], bank[columns]).numpy()
        if is_self_search and row == column:
            np.fill_diagonal(tile, -np.inf)
        elif is_self_search:
            update_column_top_k(tile, row, similarities[columns], indices[columns])
        update_row_top_k(tile, column, similarities[rows], indices[rows])


def find_neighbors(
    queries: Tensor, neighbor_count: int, bank: Tensor | None = None, query_count: int | None = None
) -> Neighbors:
    """Find each query's nearest rows of `bank`, on the device of `queries`.

    Args:
        queries: Unit vectors [N, D], in float32.
        neighbor_count: The number of neighbours, which is lowered to the number of candidates.
        bank: Unit vectors [M, D]. By default each query is compared with the other queries.
        query_count: If set, only the first `query_count` queries get neighbours.
    """
    is_self_search = bank is None
    bank = queries if bank is None else bank
    queries = queries[:query_count]
    shape = len(queries), min(neighbor_count, len(bank) - is_self_search)
    result = Neighbors(queries.new_full(shape, -torch.inf), queries.new_zeros(shape, dtype=torch.int32))
    if queries.is_cpu and query_count is None and len(queries) * len(bank) >= MIN_TILED_PAIR_COUNT:
        _search_tiles(queries, bank, result, is_self_search)
    else:
        chunk_size = max(1, SIMILARITY_CHUNK_SIZE // len(bank))
        for start in range(0, len(queries), chunk_size):
            rows = slice(start, start + chunk_size)
            similarities = matmul_transposed(queries[rows], bank)
            if is_self_search:
                similarities.diagonal(start).fill_(-torch.inf)
            result.similarities[rows], result.indices[rows] = similarities.topk(shape[1])
    result.similarities.clamp_(-1, 1)
    return result
