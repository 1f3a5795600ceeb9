"""Quantises the inputs and weights of `linear` to int8, such that no sum of their products overflows.

A row of the input is split into groups of GROUP_SIZE features, each with its own integer scale. The products of a
group are summed in int16, which wraps around, so only their total must fit. By the Cauchy-Schwarz inequality it does,
since the norms of the groups are at most MAX_INPUT_NORM and MAX_WEIGHT_NORM.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from fastssl_kernels.cpu.jit import ONE, ZERO, compile_serial, f32, intrinsic
from fastssl_kernels.cpu.matmul import BLOCK_COLUMNS, BLOCK_ROWS
from fastssl_kernels.cpu.simd import INT32, Lowering, emit_broadcast, emit_call, get_vector_address

GROUP_SIZE = 16
GROUPS_PER_CHUNK = 8  # feature i of a chunk is in group i % 8, so that a vector has one lane for each group
CHUNK_SIZE = GROUP_SIZE * GROUPS_PER_CHUNK
PAIR_COUNT = GROUP_SIZE // 2
# A quantised chunk is lines of one int16 for each group: its pairs of int8, its initial sum and its scale.
INITIAL_SUM_LINE, SCALE_LINE, LINE_COUNT = range(PAIR_COUNT, PAIR_COUNT + 3)
WORDS_PER_LINE = GROUPS_PER_CHUNK // 2
WORDS_PER_CHUNK = LINE_COUNT * WORDS_PER_LINE
WEIGHT_OFFSET = 128  # the instruction multiplies unsigned by signed bytes. The initial sum cancels this offset.
MAX_PAIR_SUM = 127  # of two inputs' magnitudes, so that the sum of their products does not saturate
MAX_INPUT_NORM, MAX_WEIGHT_NORM = 140, 228  # before rounding, which adds at most 2 to each
MAX_SCALE_SUM = 2**15 - 1  # of a row's groups, so that each scale fits int16, and the row's total int32
NO_NORM = -1.0  # in place of LayerNorm's epsilon
MIN_SCALE = 1e-15  # avoids division by zero


class PackedWeight(NamedTuple):
    strips: Tensor  # int32 words [N / BLOCK_COLUMNS, pairs of groups, PAIR_COUNT, BLOCK_COLUMNS]
    input_scales: Tensor  # [K]: they divide the weight's columns to even out their magnitudes, and multiply the input
    output_scales: Tensor  # [N]


def pack_weight(weight: Tensor) -> PackedWeight:
    """Quantise a float32 `weight` [N, K]."""
    input_scales = weight.square().mean(0).pow(0.25).clamp_min(MIN_SCALE)
    groups = (weight / input_scales).reshape(len(weight), -1, GROUP_SIZE, GROUPS_PER_CHUNK)
    norms, maxima = groups.square().sum(2).flatten(1).amax(1).sqrt(), groups.flatten(1).abs().amax(1)
    output_scales = torch.maximum(norms / MAX_WEIGHT_NORM, maxima / (WEIGHT_OFFSET - 1)).clamp_min(MIN_SCALE)
    values = groups.div_(output_scales[:, None, None, None]).add_(WEIGHT_OFFSET).round_()
    pairs = values[:, :, ::2].add(values[:, :, 1::2], alpha=256).int().short()
    words = pairs.view(torch.int32).view(-1, BLOCK_COLUMNS, groups.shape[1], PAIR_COUNT, WORDS_PER_LINE)
    return PackedWeight(words.permute(0, 2, 4, 3, 1).contiguous().flatten(1, 2), input_scales, output_scales)


@intrinsic
def _quantize_chunk(_: Any, row: Any, column: Any, factor: Any, words: Any, offset: Any) -> Lowering:
    """Quantise the chunk at `factor * row[column:]` to `words[offset:]`."""
    floats, integers, shorts = (
        ir.VectorType(kind, GROUPS_PER_CHUNK) for kind in (ir.FloatType(), INT32, ir.IntType(16))
    )

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        def apply_function(name: str, operand: Any) -> Any:
            return emit_call(builder, f"llvm.{name}.v{GROUPS_PER_CHUNK}f32", floats, operand)

        def compute_maximum(left: Any, right: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", left, right), left, right)

        def round_to_integers(operand: Any) -> Any:
            return emit_call(builder, "llvm.x86.avx.cvt.ps2dq.256", integers, operand)

        source = get_vector_address(context, builder, row, values[0], values[1], GROUPS_PER_CHUNK)
        lines = [builder.load(builder.gep(source, [INT32(line)]), align=1) for line in range(GROUP_SIZE)]
        magnitudes = [apply_function("fabs", line) for line in lines]
        pair_sum = reduce(compute_maximum, map(builder.fadd, magnitudes[::2], magnitudes[1::2]))
        norm = apply_function("sqrt", reduce(builder.fadd, map(builder.fmul, lines, lines)))
        bounds = builder.fmul(pair_sum, floats(1 / MAX_PAIR_SUM)), builder.fmul(norm, floats(1 / MAX_INPUT_NORM))
        factors = emit_broadcast(builder, values[2], GROUPS_PER_CHUNK)
        scales = apply_function("floor", builder.fadd(builder.fmul(compute_maximum(*bounds), factors), floats(1.0)))
        factors = builder.fdiv(factors, scales)
        inputs = [round_to_integers(builder.fmul(factors, line)) for line in lines]
        results = [
            builder.or_(builder.and_(low, integers(255)), builder.shl(high, integers(8)))
            for low, high in zip(inputs[::2], inputs[1::2], strict=True)
        ]
        results += [builder.mul(reduce(builder.add, inputs), integers(-WEIGHT_OFFSET)), round_to_integers(scales)]
        target = builder.bitcast(
            get_vector_address(context, builder, words, values[3], values[4], 1), shorts.as_pointer()
        )
        for line, result in enumerate(results):
            builder.store(builder.trunc(result, shorts), builder.gep(target, [INT32(line)]), align=1)

    return types.void(row, types.int64, types.float32, words, types.int64), emit_code


@compile_serial
def compute_row_moments(row: np.ndarray, eps: f32) -> tuple[f32, f32]:
    """Return the mean and the inverse standard deviation of LayerNorm, or 0 and 1 if `eps` is NO_NORM."""
    if eps == NO_NORM:
        return ZERO, ONE
    mean = variance = ZERO
    for i in range(len(row)):
        mean += row[i]
    mean /= f32(len(row))
    for i in range(len(row)):
        variance += (row[i] - mean) * (row[i] - mean)
    return mean, ONE / np.sqrt(variance / f32(len(row)) + eps)


@compile_serial
def quantize_rows(
    x: np.ndarray,
    eps: f32,
    means: np.ndarray,
    mean_indices: np.ndarray,
    input_scales: np.ndarray,
    row_scales: np.ndarray,
) -> np.ndarray:
    """Quantise `(x - means[mean_indices]) * input_scales` to words [blocks, chunks, BLOCK_ROWS, WORDS_PER_CHUNK].

    Each row of `x` is first standardised, unless `eps` is NO_NORM.
    `row_scales` receives the unit of each row, which is NaN if the row is not finite.
    """
    depth, chunk_count, group_count = x.shape[1], x.shape[1] // CHUNK_SIZE, x.shape[1] // GROUP_SIZE
    words = np.empty((-(-len(x) // BLOCK_ROWS), chunk_count, BLOCK_ROWS, WORDS_PER_CHUNK), np.int32)
    unit_per_norm = f32(math.sqrt(2 * group_count) / (MAX_PAIR_SUM * (MAX_SCALE_SUM - group_count)))
    values = np.empty(depth, f32)
    for row in range(len(x)):
        squared_norm, mean_index = f32(MIN_SCALE**2), mean_indices[row]
        row_mean, inverse_std = compute_row_moments(x[row], eps)
        for i in range(depth):
            values[i] = ((x[row, i] - row_mean) * inverse_std - means[mean_index, i]) * input_scales[i]
            squared_norm += values[i] * values[i]
        row_scales[row] = np.sqrt(squared_norm) * unit_per_norm + squared_norm * ZERO
        for chunk in range(chunk_count):
            offset = ((row // BLOCK_ROWS * chunk_count + chunk) * BLOCK_ROWS + row % BLOCK_ROWS) * WORDS_PER_CHUNK
            _quantize_chunk(values, chunk * CHUNK_SIZE, ONE / row_scales[row], words, offset)
    return words
