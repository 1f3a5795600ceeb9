"""Matrix products whose partial sums stay in registers. On AMD CPUs they are about 1.3 times as fast as torch's."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import prange, types
from numba.core import cgutils

from .jit import compile_parallel, compile_serial, intrinsic
from .simd import (
    CACHE_LINE,
    INT32,
    Lowering,
    Vector,
    borrow_array,
    emit_broadcast,
    emit_call,
    emit_multiply_add,
    get_vector_address,
    load_vector,
    prefetch_element,
    store_vector,
)
from .task_queue import create_task_queue, iter_tasks

CPU_FEATURES = binding.get_host_cpu_features()
REGISTER_LANES = 16 if CPU_FEATURES.get("avx512bw") else 8
# A block of results takes 12 of AVX2's 16 registers, which leaves 4 for the operands.
BLOCK_ROWS, BLOCK_COLUMNS = 6, 2 * REGISTER_LANES
PAIR_PRODUCT_INSTRUCTIONS = {  # by the width of the operands' elements. Only x86 has them.
    8: "llvm.x86.avx2.pmadd.ub.sw" if REGISTER_LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512",
    16: "llvm.x86.avx2.pmadd.wd" if REGISTER_LANES == 8 else "llvm.x86.avx512.pmaddw.d.512",
}


def emit_add_pair_products(builder: Any, left: Any, right: Any, total: Any, bit_count: int = 16) -> Any:
    """Multiply the integers of `bit_count` bits in two registers, and add each two products to a lane of `total`."""
    operand_type, sum_type = (
        ir.VectorType(ir.IntType(n), 32 * REGISTER_LANES // n) for n in (bit_count, 2 * bit_count)
    )
    operands = builder.bitcast(left, operand_type), builder.bitcast(right, operand_type)
    products = emit_call(builder, PAIR_PRODUCT_INSTRUCTIONS[bit_count], sum_type, *operands)
    total = builder.add(builder.bitcast(total, sum_type), products)
    # An empty assembly statement is a barrier. Without it, LLVM reorders the sums and runs out of registers.
    return builder.asm(ir.FunctionType(sum_type, [sum_type]), "", "=v,0,~{memory}", [total], True)


@intrinsic
def _multiply_block(_: Any, left: Any, left_layout: Any, right: Any, right_layout: Any, depth: Any) -> Lowering:
    """Return BLOCK_ROWS vectors of BLOCK_COLUMNS lanes: the product of blocks of the flat arrays `left` and `right`.

    Both are float32, or both are int32 words that hold two int16 values each, consecutive along the depth.

    Args:
        left_layout: The offset, the row pitch and the column pitch.
        right_layout: The offset and the row pitch.
        depth: The number of columns of the left block, and of rows of the right one.
    """
    block, is_float = types.UniTuple(Vector(BLOCK_COLUMNS), BLOCK_ROWS), left.dtype == types.float32
    register = ir.VectorType(ir.FloatType() if is_float else INT32, REGISTER_LANES)
    emit_update = emit_multiply_add if is_float else emit_add_pair_products

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        left_offset, row_pitch, column_pitch = cgutils.unpack_tuple(builder, values[1])
        right_offset, right_pitch = cgutils.unpack_tuple(builder, values[3])
        first_row = builder.gep(context.make_array(left)(context, builder, values[0]).data, [left_offset])
        rows = [builder.gep(first_row, [builder.mul(row_pitch.type(row), row_pitch)]) for row in range(BLOCK_ROWS)]
        totals = [[cgutils.alloca_once_value(builder, register(None)) for _ in range(2)] for _ in rows]
        with cgutils.for_range(builder, values[4]) as loop:
            offset = builder.add(right_offset, builder.mul(loop.index, right_pitch))
            address = get_vector_address(context, builder, right, values[2], offset, REGISTER_LANES)
            halves = [builder.load(builder.gep(address, [INT32(half)]), align=1) for half in range(2)]
            for row, row_totals in zip(rows, totals, strict=True):
                element = builder.load(builder.gep(row, [builder.mul(loop.index, column_pitch)]))
                factors = emit_broadcast(builder, element, REGISTER_LANES)
                for half, total in zip(halves, row_totals, strict=True):
                    builder.store(emit_update(builder, factors, half, builder.load(total)), total)
        lanes = ir.VectorType(INT32, BLOCK_COLUMNS)(list(range(BLOCK_COLUMNS)))
        sums = [builder.shuffle_vector(*map(builder.load, row_totals), lanes) for row_totals in totals]
        vectors = sums if is_float else [builder.sitofp(total, context.get_value_type(block.dtype)) for total in sums]
        return context.make_tuple(builder, block, vectors)

    return block(left, types.UniTuple(types.int64, 3), right, types.UniTuple(types.int64, 2), types.int64), emit_code


@compile_serial
def multiply_matrices(
    left: np.ndarray, right: np.ndarray, out: np.ndarray, shape: tuple, is_transposed: bool, accumulate: bool
) -> None:
    row_count, depth, column_count = shape
    left_pitch, right_pitch, out_pitch = left.shape[1], right.shape[1], out.shape[1]
    # Each block prefetches a part of the batch's next left matrix, and of the next strip of `right`.
    row_block_count = -(-row_count // BLOCK_ROWS)
    left_step = -(-left.size // (row_block_count * (column_count // BLOCK_COLUMNS) * CACHE_LINE))
    right_step, next_left = -(-depth // row_block_count), left.size
    for column in range(0, column_count, BLOCK_COLUMNS):
        next_right = column + BLOCK_COLUMNS if column + BLOCK_COLUMNS < column_count else right.size
        for next_row in range(0, row_count, BLOCK_ROWS):
            row = max(0, min(next_row, row_count - BLOCK_ROWS))  # the last block overlaps the previous one
            offset = row * out_pitch + column
            for _ in range(left_step):
                prefetch_element(left, next_left)
                next_left += CACHE_LINE
            for _ in range(right_step):
                prefetch_element(right, next_right)
                next_right += right_pitch
            for index in range(BLOCK_ROWS):
                prefetch_element(out, offset + index * out_pitch)
            if is_transposed:  # a constant pitch of 1 saves registers
                block = _multiply_block(left, (row, 1, left_pitch), right, (column, right_pitch), depth)
            else:
                block = _multiply_block(left, (row * left_pitch, left_pitch, 1), right, (column, right_pitch), depth)
            for index in range(BLOCK_ROWS):
                if next_row <= row + index < row_count:
                    total = block[index]
                    if accumulate:
                        total = total + load_vector(out, offset + index * out_pitch, BLOCK_COLUMNS)
                    store_vector(out, offset + index * out_pitch, total)


@compile_parallel
def multiply_batches(
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
    shape: tuple,
    is_transposed: bool,
    accumulate: bool,
    thread_count: int,
) -> None:
    """Compute `out = left @ right` for contiguous float32 batches [B, rows, columns], or add it if `accumulate`.

    `shape` is the row count, the depth and the column count of the product, which may omit the arrays' last rows and
    columns. The column count is a multiple of BLOCK_COLUMNS. `is_transposed` applies to `left`, of which at least
    BLOCK_ROWS rows are read.
    """
    queue = create_task_queue(len(out), thread_count)
    for thread in prange(thread_count):
        for index in iter_tasks(queue, thread):
            multiply_matrices(
                borrow_array(left)[index],
                borrow_array(right)[index],
                borrow_array(out)[index],
                shape,
                is_transposed,
                accumulate,
            )
