"""A linear layer with int8 products and int16 partial sums, which has 2.3 times the throughput of float32.

Each int32 lane holds the sums of two groups of one output feature. `operands` describes the groups.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils

from fastssl_kernels.cpu import simd
from fastssl_kernels.cpu.jit import compile_parallel, compile_serial, f32, intrinsic, u64
from fastssl_kernels.cpu.matmul import BLOCK_COLUMNS, BLOCK_ROWS, REGISTER_LANES, emit_add_pair_products
from fastssl_kernels.cpu.simd import CACHE_LINE, INT32, Lowering, get_vector_address, load_vector, prefetch_element
from fastssl_kernels.cpu.task_queue import create_task_queue, iter_tasks

from .gelu import evaluate_gelu
from .operands import (
    INITIAL_SUM_LINE,
    PAIR_COUNT,
    SCALE_LINE,
    WORDS_PER_CHUNK,
    WORDS_PER_LINE,
    compute_row_moments,
    quantize_rows,
)

MEAN_TOKEN_STRIDE = 4  # an estimate of the mean suffices
ROWS_PER_TASK = 14 * BLOCK_ROWS  # their quantised values stay in the L2 cache


def _emit_group_products(builder: Any, inputs: Any, weights: Any, totals: Any) -> None:
    """Add two groups' products to the block of int32 registers at the address `totals`."""

    def broadcast_word(row: int, line: int) -> Any:
        word = builder.load(builder.gep(inputs, [INT32(row * WORDS_PER_CHUNK + line * WORDS_PER_LINE)]))
        return simd.emit_broadcast(builder, word, REGISTER_LANES)

    sums: dict[tuple[int, int], Any] = {}
    for line in range(PAIR_COUNT):
        halves = [builder.load(builder.gep(weights, [INT32(2 * line + half)]), align=1) for half in range(2)]
        for row in range(BLOCK_ROWS):
            if not line:
                sums[row, 0] = sums[row, 1] = broadcast_word(row, INITIAL_SUM_LINE)
            pairs = broadcast_word(row, line)
            for half in range(2):
                sums[row, half] = emit_add_pair_products(builder, halves[half], pairs, sums[row, half], 8)
    for row in range(BLOCK_ROWS):
        scales = broadcast_word(row, SCALE_LINE)
        for half in range(2):
            address = builder.gep(totals, [INT32(2 * row + half)])
            builder.store(emit_add_pair_products(builder, sums[row, half], scales, builder.load(address), 16), address)


@intrinsic
def _multiply_block(_: Any, words: Any, start: Any, strips: Any, strip_start: Any, word_count: Any) -> Lowering:
    """Return BLOCK_ROWS vectors of BLOCK_COLUMNS lanes. `word_count` is half the number of groups in a row."""
    block = types.UniTuple(simd.Vector(BLOCK_COLUMNS), BLOCK_ROWS)
    row_type = ir.VectorType(INT32, BLOCK_COLUMNS)

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        index_type = values[1].type
        first_word = builder.gep(context.make_array(words)(context, builder, values[0]).data, [values[1]])
        first_weight = get_vector_address(context, builder, strips, values[2], values[3], REGISTER_LANES)
        totals = cgutils.alloca_once(builder, row_type, size=BLOCK_ROWS)
        rows = [builder.gep(totals, [INT32(row)]) for row in range(BLOCK_ROWS)]
        for row in rows:
            builder.store(row_type(None), row)
        builder.asm(ir.FunctionType(ir.VoidType(), [totals.type]), "", "r", [totals], True)  # keeps them in memory
        with cgutils.for_range(builder, values[4]) as loop:
            chunk, word = (divide(loop.index, index_type(WORDS_PER_LINE)) for divide in (builder.udiv, builder.urem))
            offset = builder.add(builder.mul(chunk, index_type(BLOCK_ROWS * WORDS_PER_CHUNK)), word)
            weights = builder.gep(first_weight, [builder.mul(loop.index, index_type(2 * PAIR_COUNT))])
            _emit_group_products(
                builder, builder.gep(first_word, [offset]), weights, builder.bitcast(totals, weights.type)
            )
        floats = context.get_value_type(block.dtype)
        return context.make_tuple(builder, block, [builder.sitofp(builder.load(row), floats) for row in rows])

    return block(words, types.int64, strips, types.int64, types.int64), emit_code


@compile_serial
def _multiply_rows(
    words: np.ndarray,
    row_scales: np.ndarray,
    weight: tuple,
    biases: np.ndarray,
    bias_indices: np.ndarray,
    y: np.ndarray,
) -> None:
    (strips, output_scales), (row_count, column_count) = weight, y.shape
    words_per_row, words_per_column = words.shape[1] * WORDS_PER_CHUNK, strips.shape[1] * PAIR_COUNT
    prefetch_count = -(-words_per_column * BLOCK_COLUMNS // (len(words) * CACHE_LINE))
    for column in range(0, column_count, BLOCK_COLUMNS):
        next_line = (column + BLOCK_COLUMNS) * words_per_column  # of the next strip
        for first_row in range(0, row_count, BLOCK_ROWS):
            for _ in range(prefetch_count):
                prefetch_element(strips, next_line)
                next_line += CACHE_LINE
            for index in range(BLOCK_ROWS):
                prefetch_element(y, (first_row + index) * column_count + column)
            block = _multiply_block(
                words, first_row * words_per_row, strips, column * words_per_column, strips.shape[1]
            )
            column_scales = load_vector(output_scales, column, BLOCK_COLUMNS)
            for index in range(BLOCK_ROWS):
                row = first_row + index
                if row < row_count:
                    bias = load_vector(biases, bias_indices[u64(row)] * column_count + column, BLOCK_COLUMNS)
                    result = row_scales[u64(row)] * (block[index] * column_scales) + bias
                    simd.store_vector(y, row * column_count + column, result)


@compile_serial
def _add_mean_token(tokens: np.ndarray, eps: f32, total: np.ndarray) -> None:
    indices = range(0, len(tokens), MEAN_TOKEN_STRIDE)
    for index in indices:
        mean, inverse_std = compute_row_moments(tokens[index], eps)
        weight = inverse_std / f32(len(indices))
        for i in range(len(total)):
            total[i] += (tokens[index, i] - mean) * weight


@compile_parallel
def estimate_mean_tokens(x: np.ndarray, eps: f32, means: np.ndarray) -> None:
    """Add the mean of a sample of each image's tokens `x` [images, tokens, K] to `means`. See `forward` for `eps`."""
    for image in prange(len(x)):
        _add_mean_token(simd.borrow_array(x)[image], eps, simd.borrow_array(means)[image])


@compile_serial
def _finish_outputs(y: np.ndarray, applies_gelu: bool, residual: np.ndarray) -> None:
    if applies_gelu:
        for i in range(len(y)):
            y[i] = evaluate_gelu(y[i])
    for i in range(len(residual)):
        y[i] += residual[i]


@compile_parallel
def forward(
    x: np.ndarray,
    eps: f32,
    means: np.ndarray,
    mean_outputs: np.ndarray,
    strips: np.ndarray,
    input_scales: np.ndarray,
    output_scales: np.ndarray,
    applies_gelu: bool,
    residual: np.ndarray,
    y: np.ndarray,
    thread_count: int,
) -> None:
    """Map `x` [images * tokens, K] to `y` [images * tokens, N], given the outputs for `means` [images, K].

    Each row is first standardised, unless `eps` is NO_NORM. `residual` is added last, unless it has no rows.
    """
    queue = create_task_queue(-(-len(x) // ROWS_PER_TASK), thread_count)
    for thread in prange(thread_count):
        for task in iter_tasks(queue, thread):
            start = task * ROWS_PER_TASK
            stop = min(start + ROWS_PER_TASK, len(x))
            image_indices, row_scales = np.empty(stop - start, np.int64), np.empty(stop - start, f32)
            for row in range(start, stop):
                image_indices[row - start] = row // (len(x) // len(means))
            rows = simd.borrow_array(x)[start:stop]
            words = quantize_rows(rows, eps, means, image_indices, input_scales, row_scales)
            _multiply_rows(words, row_scales, (strips, output_scales), mean_outputs, image_indices, y[start:stop])
            _finish_outputs(y[start:stop].ravel(), applies_gelu, residual[start:stop].ravel())
