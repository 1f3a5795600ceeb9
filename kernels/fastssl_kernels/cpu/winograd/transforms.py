"""The one-dimensional transforms of Winograd's convolution (Lavin and Gray, 2016), as unrolled vector code.

A tile of m outputs of a 3-tap filter g on m + 2 inputs d is A^T (G g * B^T d). A and G evaluate polynomials at
m + 2 points, and B interpolates. In two dimensions, a tile of 4 x 4 outputs takes 36 multiplications instead of 144.
With stride 2, the outer taps are a 2-tap filter on the odd pixels, and the middle tap scales the even ones.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastssl_kernels.cpu.jit import compile_serial, intrinsic
from fastssl_kernels.cpu.matmul import REGISTER_LANES
from fastssl_kernels.cpu.simd import WIDE, Lowering, emit_multiply_add, get_vector_address

MAX_POINT_COUNT = 10  # the rounding error grows with it
# The kinds of transform. The first three map pixels or taps to points, and the last two map them back.
INPUT, FILTER, OUTPUT_GRAD, OUTPUT, FILTER_GRAD = range(5)


class Algorithm(NamedTuple):
    """Convolves one tile of a line. Its matrices map to the points, and `butterfly` is applied after each."""

    stride: float  # 0.5 for the transpose of stride 2
    inputs: np.ndarray
    filters: np.ndarray
    outputs: np.ndarray
    butterfly: np.ndarray

    def list_transforms(self) -> list[list[np.ndarray]]:
        """Return each kind of transform, as two sparse matrices that are applied in turn."""
        forward = [[matrix, self.butterfly] for matrix in (self.inputs, self.filters, self.outputs)]
        return forward + [[self.butterfly, matrix.T] for matrix in (self.outputs, self.filters)]


def _build_algorithm(tile_size: int, tap_count: int = 3) -> Algorithm:
    """The points are evenly spaced on the projective line, which keeps the rounding errors small.

    Opposite points share the even and the odd part of a polynomial, which the butterfly then adds and subtracts.
    """
    point_count = tile_size + tap_count - 1
    angles = np.pi * np.arange(point_count)[:, None] / point_count
    square, filters, outputs = (
        np.sin(angles) ** np.arange(count) * np.cos(angles) ** np.arange(count)[::-1]
        for count in (point_count, tap_count, tile_size)
    )
    butterfly = np.eye(point_count)
    for point in range(1, (point_count + 1) // 2):
        butterfly[np.ix_([point, -point], [point, -point])] = [[1, 1], [1, -1]]
    inputs, filters, outputs = (
        np.linalg.solve(butterfly, matrix).round(12) for matrix in (np.linalg.inv(square).T, filters, outputs)
    )
    return Algorithm(1, inputs, filters, outputs, butterfly)


def _build_strided_algorithms(tile_size: int) -> list[Algorithm]:
    """Return the algorithm of stride 2 and its transpose. Their last `tile_size` points are those of the middle tap."""
    _, inputs, filters, outputs, outer_butterfly = _build_algorithm(tile_size, 2)
    filters = np.vstack([filters @ np.eye(3)[::2], np.eye(3)[[1] * tile_size]])
    long_window, short_window, butterfly = np.eye(2 * tile_size + 1), np.eye(tile_size + 1), np.eye(len(filters))
    butterfly[: tile_size + 1, : tile_size + 1] = outer_butterfly
    strided = np.vstack([inputs @ long_window[::2], long_window[1::2]]), np.vstack([outputs, np.eye(tile_size)])
    tile = np.eye(2 * tile_size)
    transposed = np.vstack([inputs, short_window[:-1]]), np.vstack([outputs @ tile[1::2], tile[::2]])
    return [
        Algorithm(stride, pair[0], filters, pair[1], butterfly) for stride, pair in ((2, strided), (0.5, transposed))
    ]


ALGORITHMS = [*map(_build_algorithm, range(2, MAX_POINT_COUNT - 1)), *_build_strided_algorithms(4)]
TRANSFORMS = [transform for algorithm in ALGORITHMS for transform in algorithm.list_transforms()]


def get_transform_index(kind: int, algorithm_index: int) -> int:
    return algorithm_index * (FILTER_GRAD + 1) + kind


def _emit_dot_product(builder: Any, coefficients: np.ndarray, vectors: list[Any]) -> Any:
    total = None
    for coefficient, vector in zip(coefficients.tolist(), vectors, strict=True):
        factors = ir.Constant(vector.type, [coefficient] * REGISTER_LANES)
        if coefficient:
            total = emit_multiply_add(builder, factors, vector, total) if total else builder.fmul(factors, vector)
    return total or vectors[0].type(None)


@intrinsic
def _apply_transform(
    _: Any, index: Any, source: Any, source_layout: Any, out: Any, out_layout: Any, line_count: Any
) -> Lowering:
    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        def get_address(argument: int, line: Any, element: int, lane: Any) -> Any:
            offset, line_pitch, element_pitch = cgutils.unpack_tuple(builder, values[argument + 1])
            for term in (builder.mul(line, line_pitch), builder.mul(element_pitch.type(element), element_pitch), lane):
                offset = builder.add(offset, term)
            array_type = source if argument == 1 else out
            return get_vector_address(context, builder, array_type, values[argument], offset, REGISTER_LANES)

        registers_per_element = values[5].type(WIDE // REGISTER_LANES)
        for transform_index, matrices in enumerate(TRANSFORMS):
            with (
                builder.if_then(builder.icmp_signed("==", values[0], values[0].type(transform_index))),
                cgutils.for_range(builder, builder.mul(values[5], registers_per_element)) as loop,
            ):
                line, register = (divide(loop.index, registers_per_element) for divide in (builder.udiv, builder.urem))
                lane = builder.mul(register, register.type(REGISTER_LANES))
                addresses = [get_address(1, line, column, lane) for column in range(matrices[0].shape[1])]
                vectors = [builder.load(address, align=1) for address in addresses]
                for matrix in matrices:
                    vectors = [_emit_dot_product(builder, coefficients, vectors) for coefficients in matrix]
                for row, vector in enumerate(vectors):
                    builder.store(vector, get_address(3, line, row, lane), align=1)

    layout = types.UniTuple(types.int64, 3)
    return types.void(types.int64, source, layout, out, layout, types.int64), emit_code


@compile_serial
def transform_lines(
    transform_index: int, source: np.ndarray, source_layout: tuple, out: np.ndarray, out_layout: tuple, line_count: int
) -> None:
    """Apply `TRANSFORMS[transform_index]` to `line_count` lines, whose elements are vectors of WIDE channels.

    The arrays are flat float32. A layout is the offset, the pitch of the lines, and the pitch of a line's elements.
    """
    _apply_transform(transform_index, source, source_layout, out, out_layout, line_count)
