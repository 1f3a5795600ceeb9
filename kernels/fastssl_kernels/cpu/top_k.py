"""Streaming top-k selection over tiles of a similarity matrix.

`values` and `indices` are [images, k], sorted by descending similarity. Once they are full, nearly every similarity
is below the k-th value, so one vectorised count rejects a whole block.
"""

import numpy as np
from numba import prange

from .jit import compile_parallel, compile_serial

BLOCK_SIZE = 128


@compile_serial
def _insert_sorted(values: np.ndarray, indices: np.ndarray, value: float, index: int) -> None:
    position = len(values) - 1
    while position > 0 and values[position - 1] < value:
        values[position], indices[position] = values[position - 1], indices[position - 1]
        position -= 1
    values[position], indices[position] = value, index


@compile_parallel
def update_row_top_k(tile: np.ndarray, column_offset: int, values: np.ndarray, indices: np.ndarray) -> None:
    """Merge each row of `tile` into its top k. `column_offset` is the index of the tile's first column."""
    for row in prange(len(tile)):
        for start in range(0, tile.shape[1], BLOCK_SIZE):
            block, threshold = tile[row, start : start + BLOCK_SIZE], values[row, -1]
            candidate_count = np.int32(0)
            for i in range(len(block)):
                candidate_count += np.int32(block[i] > threshold)
            for i in range(len(block) if candidate_count else 0):
                if block[i] > values[row, -1]:
                    _insert_sorted(values[row], indices[row], block[i], column_offset + start + i)


@compile_parallel
def update_column_top_k(tile: np.ndarray, row_offset: int, values: np.ndarray, indices: np.ndarray) -> None:
    """Merge each column of `tile` into its top k. `row_offset` is the index of the tile's first row."""
    for block_index in prange(-(-tile.shape[1] // BLOCK_SIZE)):
        start = block_index * BLOCK_SIZE
        thresholds = values[start : start + BLOCK_SIZE, -1].copy()
        for row in range(len(tile)):
            block = tile[row, start : start + BLOCK_SIZE]
            candidate_count = np.int32(0)
            for i in range(len(block)):
                candidate_count += np.int32(block[i] > thresholds[i])
            for i in range(len(block) if candidate_count else 0):
                if block[i] > thresholds[i]:
                    _insert_sorted(values[start + i], indices[start + i], block[i], row_offset + row)
                    thresholds[i] = values[start + i, -1]
