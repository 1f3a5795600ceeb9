"""Attention with int16 products, which have 1.6 times the throughput of float32.

Each operand is scaled such that no dot product can overflow int32. Operands that are not finite yield NaN.
"""

import math

import numpy as np
from numba import prange

from fastssl_kernels.cpu.jit import ZERO, compile_parallel, compile_serial, f32
from fastssl_kernels.cpu.matmul import BLOCK_COLUMNS, BLOCK_ROWS, multiply_matrices
from fastssl_kernels.cpu.simd import CACHE_LINE, load_vector, prefetch_element, round_up, store_vector, transpose_matrix
from fastssl_kernels.cpu.task_queue import create_task_queue, iter_tasks

from .gelu import evaluate_polynomial

QUERIES_PER_CHUNK = 11 * BLOCK_ROWS  # their scores stay in the L2 cache
PREFETCH_ROW_COUNT = 8
MAX_NORM = 32700  # of a vector that is multiplied: by the Cauchy-Schwarz inequality, twice their product fits int32
MIN_MAGNITUDE = f32(1e-15)  # avoids division by zero
MIN_EXPONENT = f32(-32)  # smaller powers of two round to zero
EXP2_COEFFICIENTS = tuple(f32(math.log(2) ** power / math.factorial(power)) for power in range(4, -1, -1))


@compile_serial
def _quantize_rows(rows: np.ndarray, depth: int) -> tuple[np.ndarray, f32]:
    """Return int16 rows, followed by BLOCK_COLUMNS rows of zeros, and their unit.

    `depth` is the length of their dot products. Each of `rows` is contiguous.
    """
    (row_count, dim), pitch = rows.shape, rows.strides[0] // rows.itemsize
    values, integers = np.empty(rows.size, f32), np.zeros((row_count + BLOCK_COLUMNS, dim), np.int16)
    for row in range(row_count):
        for i in range(0, dim, BLOCK_COLUMNS):
            prefetch_element(rows, (row + PREFETCH_ROW_COUNT) * pitch + i)
            store_vector(values, row * dim + i, load_vector(rows, row * pitch + i, BLOCK_COLUMNS))
    bits, max_bits, flat_integers = values.view(np.int32), np.int32(0), integers.ravel()
    for i in range(len(bits)):  # unlike the maximum of floats, this vectorises
        max_bits = max(max_bits, np.int32(bits[i] & 0x7FFFFFFF))
    maximum = np.int32(max_bits).view(f32)
    unit = (maximum + MIN_MAGNITUDE) / f32(MAX_NORM // math.sqrt(depth)) + maximum * ZERO  # NaN if infinite
    for i in range(len(values)):
        flat_integers[i] = np.int32(np.rint(values[i] / unit))
    return integers, unit


@compile_serial
def _compute_exp2(x: f32) -> f32:
    """Return 2 ** x, for x <= 0."""
    x = MIN_EXPONENT if x < MIN_EXPONENT else x  # preserves NaN
    exponent = np.rint(x)
    power = np.int32((exponent + f32(127)) * f32(1 << 23)).view(f32)
    return evaluate_polynomial(EXP2_COEFFICIENTS, x - exponent) * power


@compile_serial
def _compute_weights(products: np.ndarray, count: int, unit: f32, weights: np.ndarray) -> f32:
    """Fill the int16 `weights` with the unnormalised softmax in base 2 of `unit * products`, and return its sum."""
    maximum, total = np.int32(-(2**31)), ZERO
    for i in range(count):
        maximum = max(maximum, np.int32(products[i]))
    max_weight = np.floor(f32(MAX_NORM / max(1.0, math.sqrt(count) / 2)))
    for i in range(count):
        weight = np.rint(max_weight * _compute_exp2((products[i] - f32(maximum)) * unit))
        weights[i] = np.int32(weight)
        total += weight
    return total


@compile_serial
def _attend_head(queries: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float, out: np.ndarray) -> None:
    """The operands of the products are int32 words, which hold two int16 values each."""
    key_count, dim = keys.shape
    padded_count = round_up(key_count, BLOCK_COLUMNS)
    (query_rows, query_unit), (key_rows, key_unit) = _quantize_rows(queries, dim), _quantize_rows(keys, dim)
    value_rows, value_unit = _quantize_rows(values, key_count)
    query_words, key_words = query_rows.view(np.int32), key_rows.view(np.int32)
    key_columns = np.empty((dim // 2, padded_count), np.int32)
    transpose_matrix(key_words, dim // 2, (padded_count, dim // 2), key_columns, padded_count)
    value_words = np.empty((-(-key_count // 2), dim + CACHE_LINE), np.int32)
    for pair in range(len(value_words)):
        for i in range(dim):
            value_words[pair, i] = np.uint16(value_rows[2 * pair, i]) | np.uint16(value_rows[2 * pair + 1, i]) << 16
    products, sums = np.empty((QUERIES_PER_CHUNK, padded_count), f32), np.empty((QUERIES_PER_CHUNK, dim), f32)
    weights, factors = np.zeros((QUERIES_PER_CHUNK, padded_count), np.int16), np.empty(QUERIES_PER_CHUNK, f32)
    score_unit, weight_words = f32(scale * math.log2(math.e)) * query_unit * key_unit, weights.view(np.int32)
    for start in range(0, len(queries), QUERIES_PER_CHUNK):
        chunk = query_words[start : min(start + QUERIES_PER_CHUNK, len(queries))]
        multiply_matrices(chunk, key_columns, products, (len(chunk), dim // 2, padded_count), False, False)
        for row in range(len(chunk)):
            factors[row] = value_unit / _compute_weights(products[row], key_count, score_unit, weights[row])
        multiply_matrices(weight_words, value_words, sums, (len(chunk), len(value_words), dim), False, False)
        for row in range(len(chunk)):
            for i in range(0, dim, BLOCK_COLUMNS):
                result = factors[row] * load_vector(sums, row * dim + i, BLOCK_COLUMNS)
                store_vector(out, (start + row) * out.strides[0] // 4 + i, result)


@compile_parallel
def compute_attention(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float, out: np.ndarray, thread_count: int
) -> None:
    """The arrays are [N, heads, tokens, D], where D is contiguous, and a multiple of BLOCK_COLUMNS."""
    head_count = out.shape[1]
    queue = create_task_queue(len(out) * head_count, thread_count)
    for thread in prange(thread_count):
        for task in iter_tasks(queue, thread):
            image, head = divmod(task, head_count)
            _attend_head(queries[image, head], keys[image, head], values[image, head], scale, out[image, head])
