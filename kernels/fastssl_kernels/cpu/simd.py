"""float32 vectors for compiled code whose loops are too short or too irregular for auto-vectorisation.

LLVM maps them to the CPU's registers. They support +, - and *, also with a scalar. There are no bounds checks: callers
allocate PADDING extra elements.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

from .jit import compile_serial, intrinsic

NARROW = 4  # lanes, for the channels of one pixel
LANES = 8  # of an AVX2 register
WIDE = 32  # lanes, for a flat array
PADDING = WIDE
CACHE_LINE = 16  # float32 elements

INT32, FLOAT = ir.IntType(32), ir.FloatType()
Lowering = tuple[Any, Callable[..., Any]] | None  # a signature and its code generator; None requests literal types


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))


def get_vector_address(context: Any, builder: Any, array_type: Any, array: Any, start: Any, lanes: int) -> Any:
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [start])
    return builder.bitcast(element, ir.VectorType(context.get_data_type(array_type.dtype), lanes).as_pointer())


def _from_bfloat16(builder: Any, vector: Any) -> Any:
    word_type = ir.VectorType(INT32, vector.type.count)
    bits = builder.shl(builder.zext(vector, word_type), word_type([16] * word_type.count))
    return builder.bitcast(bits, ir.VectorType(ir.FloatType(), word_type.count))


def _to_bfloat16(builder: Any, vector: Any) -> Any:
    """Round to nearest even."""
    word_type = ir.VectorType(INT32, vector.type.count)
    one, half, sixteen = (word_type([value] * word_type.count) for value in (1, 0x7FFF, 16))
    bits = builder.bitcast(vector, word_type)
    parity = builder.and_(builder.lshr(bits, sixteen), one)
    high_bits = builder.lshr(builder.add(builder.add(bits, half), parity), sixteen)
    return builder.trunc(high_bits, ir.VectorType(ir.IntType(16), word_type.count))


def emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first_lane = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(INT32, lanes)(None))


def emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{total.type.count}f32", total.type, left, right, total)


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, start: Any, lanes: Any) -> Lowering:
    """Return `array[start : start + lanes]` of a flat float32, bfloat16 or uint8 array. `lanes` is a constant."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(lanes.literal_value)

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        loaded = builder.load(get_vector_address(context, builder, array, values[0], values[1], vector.lanes), align=1)
        if array.dtype == types.uint8:
            return builder.uitofp(loaded, context.get_value_type(vector))
        return _from_bfloat16(builder, loaded) if array.dtype == types.uint16 else loaded

    return vector(array, types.int64, lanes), emit_code


@intrinsic
def store_vector(_: Any, array: Any, start: Any, vector: Any) -> Lowering:
    """Set `array[start : start + lanes]` of a flat float32 or bfloat16 array."""

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        stored = _to_bfloat16(builder, values[2]) if array.dtype == types.uint16 else values[2]
        builder.store(stored, get_vector_address(context, builder, array, values[0], values[1], vector.lanes), align=1)

    return types.void(array, types.int64, vector), emit_code


@intrinsic(prefer_literal=True)
def zero_vector(_: Any, lanes: Any) -> Lowering:
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(lanes.literal_value)
    return vector(lanes), lambda context, *_: context.get_value_type(vector)(None)


def _define_elementwise(function: Callable[..., Any], emit_result: Callable[[Any, Any, Any], Any]) -> None:
    """Define `function` in compiled code, for two vectors, or for a vector and a float32."""

    def infer_type(left: Any, right: Any) -> Vector | None:
        vectors = {left, right} - {types.float32}
        return vector if len(vectors) == 1 and isinstance(vector := vectors.pop(), Vector) else None

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = signature.return_type.lanes
        left, right = (emit_broadcast(builder, value, lanes) if value.type == FLOAT else value for value in values)
        return emit_result(builder, left, right)

    extending.type_callable(function)(lambda _: infer_type)
    for operand_types in ((Vector, Vector), (Vector, types.float32), (types.float32, Vector)):
        extending.lower_builtin(function, *operand_types)(emit_code)


def _as_integers(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(INT32, vector.type.count))


def _emit_extremum(comparison: str, builder: Any, left: Any, right: Any) -> Any:
    """Floats are compared as integers, for which a CPU has more execution units."""
    operands = _as_integers(builder, left), _as_integers(builder, right)
    return builder.bitcast(builder.select(builder.icmp_signed(comparison, *operands), *operands), left.type)


def compute_min(left: Any, right: Any) -> Any:
    """Return the minimum of each lane, in which one operand must be non-negative. Callable from compiled code only."""
    raise NotImplementedError


def compute_max(left: Any, right: Any) -> Any:
    """Return the maximum of each lane, in which one operand must be non-negative. Callable from compiled code only."""
    raise NotImplementedError


_define_elementwise(operator.add, ir.IRBuilder.fadd)
_define_elementwise(operator.sub, ir.IRBuilder.fsub)
_define_elementwise(operator.mul, ir.IRBuilder.fmul)
_define_elementwise(compute_min, partial(_emit_extremum, "<"))
_define_elementwise(compute_max, partial(_emit_extremum, ">"))


@intrinsic
def select_by_sign(_: Any, signs: Any, if_negative: Any, otherwise: Any) -> Lowering:
    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        bits = _as_integers(builder, values[0])
        return builder.select(builder.icmp_signed("<", bits, bits.type(None)), *values[1:])

    return signs(signs, signs, signs), emit_code


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Lowering:
    name = f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
    return types.float32(vector), lambda _, builder, __, values: emit_call(builder, name, FLOAT, FLOAT(0), *values)


@intrinsic
def _transpose_block(_: Any, source: Any, start: Any, pitch: Any, out: Any, out_start: Any, out_pitch: Any) -> Lowering:
    """Transpose 8 x 8 elements. The loads swap two of its quarters, so that each shuffle stays within 128 bits."""

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        def get_address(array_type: Any, operands: Any, row: int, column: int, lanes: int) -> Any:
            array, offset, row_pitch = operands
            offset = builder.add(builder.add(offset, offset.type(column)), builder.mul(row_pitch, offset.type(row)))
            return get_vector_address(context, builder, array_type, array, offset, lanes)

        def shuffle_lanes(left: Any, right: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(left, right, ir.VectorType(INT32, LANES)(lanes))

        for column in (0, 4):
            halves = [builder.load(get_address(source, values[:3], row, column, 4), align=1) for row in range(LANES)]
            rows = [shuffle_lanes(halves[row], halves[row + 4], list(range(LANES))) for row in range(4)]
            for _ in range(2):
                rows = [
                    shuffle_lanes(rows[row], rows[row + 2], [lane + offset for lane in (0, 8, 1, 9, 4, 12, 5, 13)])
                    for row in range(2)
                    for offset in (0, 2)
                ]
            for row, vector in enumerate(rows):
                builder.store(vector, get_address(out, values[3:], column + row, 0, LANES), align=1)

    return types.void(source, types.int64, types.int64, out, types.int64, types.int64), emit_code


@compile_serial
def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@compile_serial
def transpose_matrix(source: np.ndarray, pitch: int, shape: tuple[int, int], out: np.ndarray, out_pitch: int) -> None:
    """Transpose a matrix of `shape` and 32-bit elements, which is rounded up to multiples of LANES.

    The first rows are transposed last, so the surplus of a row of `out` may overlap the next row.
    """
    for column in range(0, shape[1], LANES):
        for row in range(round_up(shape[0], LANES) - LANES, -1, -LANES):
            _transpose_block(source, row * pitch + column, pitch, out, column * out_pitch + row, out_pitch)


@intrinsic
def prefetch_element(_: Any, array: Any, index: Any) -> Lowering:
    """Prefetch `array[index]` into the cache. An out-of-bounds index is safe."""

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = builder.bitcast(
            get_vector_address(context, builder, array, values[0], values[1], 1), cgutils.voidptr_t
        )
        read_access, max_locality, data_cache = INT32(0), INT32(3), INT32(1)
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read_access, max_locality, data_cache)

    return types.void(array, types.int64), emit_code


@intrinsic
def borrow_array(_: Any, array: Any) -> Lowering:
    """Return `array` without its reference count, which each slice would update atomically. The caller owns it."""

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = context.make_array(array)(context, builder, values[0])
        result.meminfo = result.meminfo.type(None)
        return result._getvalue()

    return array(array), emit_code


@compile_serial
def iter_channel_groups(channels: int) -> range:
    """Return each group's first channel, last group first: its overrun into the next pixel is then overwritten."""
    return range((channels - 1) // NARROW * NARROW, -1, -NARROW)
