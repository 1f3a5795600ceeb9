"""Each operator takes two launches: one writes per-program partial sums, and one reduces and applies them.

A matrix argument is a tuple of its pointer and its two strides.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = tl.constexpr(32)  # tiles are square, since a matrix may be row-major or column-major
MAX_PROGRAMS = tl.constexpr(512)
MIN_NORM = tl.constexpr(1e-20)  # avoids division by zero


@triton.jit
def _count_tiles(shape: tl.tuple) -> tl.tensor:
    return tl.cdiv(shape[0], TILE_SIZE) * tl.cdiv(shape[1], TILE_SIZE)


@triton.jit
def _locate_tile(tile: tl.tensor, shape: tl.tuple) -> tl.tuple:
    tiles_per_row = tl.cdiv(shape[1], TILE_SIZE)
    row = tile // tiles_per_row * TILE_SIZE + tl.arange(0, TILE_SIZE)[:, None]
    column = tile % tiles_per_row * TILE_SIZE + tl.arange(0, TILE_SIZE)[None, :]
    return row, column, (row < shape[0]) & (column < shape[1])


@triton.jit
def _get_ptr(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix[0] + row * matrix[1] + column * matrix[2]


@triton.jit
def _reduce_sums(sums_ptr: tl.tensor) -> tl.tensor:
    program = tl.arange(0, MAX_PROGRAMS)
    return tl.sum(tl.load(sums_ptr + program, program < tl.num_programs(0), 0.0))


@triton.jit
def _momentum_kernel(
    grad: tl.tuple, momentum: tl.tuple, sums_ptr: tl.tensor, decay: tl.tensor, shape: tl.tuple
) -> None:
    """Update the momentum, and sum the squares of the Nesterov update."""
    squares = tl.zeros([TILE_SIZE, TILE_SIZE], tl.float32)
    tile = tl.program_id(0)
    while tile < _count_tiles(shape):
        row, column, mask = _locate_tile(tile, shape)
        gradient = tl.load(_get_ptr(grad, row, column), mask, 0.0)
        average = gradient + decay * (tl.load(_get_ptr(momentum, row, column), mask, 0.0) - gradient)
        tl.store(_get_ptr(momentum, row, column), average, mask)
        update = gradient + decay * (average - gradient)
        squares += update * update
        tile += tl.num_programs(0)
    tl.store(sums_ptr + tl.program_id(0), tl.sum(squares))


@triton.jit
def _nesterov_update_kernel(
    grad: tl.tuple, momentum: tl.tuple, sums_ptr: tl.tensor, out: tl.tuple, decay: tl.tensor, shape: tl.tuple
) -> None:
    scale = 1 / tl.maximum(tl.sqrt(_reduce_sums(sums_ptr)), MIN_NORM)
    tile = tl.program_id(0)
    while tile < _count_tiles(shape):
        row, column, mask = _locate_tile(tile, shape)
        gradient = tl.load(_get_ptr(grad, row, column), mask, 0.0)
        update = gradient + decay * (tl.load(_get_ptr(momentum, row, column), mask, 0.0) - gradient)
        tl.store(_get_ptr(out, row, column), update * scale, mask)
        tile += tl.num_programs(0)


@triton.jit
def _dot_products_kernel(weight: tl.tuple, update: tl.tuple, sums_ptr: tl.tensor, shape: tl.tuple) -> None:
    """Sum w * w, w * u and u * u, which determine the weight's norm after the update."""
    weight_squares = tl.zeros([TILE_SIZE, TILE_SIZE], tl.float32)
    products, update_squares = weight_squares, weight_squares
    tile = tl.program_id(0)
    while tile < _count_tiles(shape):
        row, column, mask = _locate_tile(tile, shape)
        w = tl.load(_get_ptr(weight, row, column), mask, 0.0)
        u = tl.load(_get_ptr(update, row, column), mask, 0.0).to(tl.float32)
        weight_squares += w * w
        products += w * u
        update_squares += u * u
        tile += tl.num_programs(0)
    sums_ptr += tl.program_id(0)
    tl.store(sums_ptr, tl.sum(weight_squares))
    tl.store(sums_ptr + MAX_PROGRAMS, tl.sum(products))
    tl.store(sums_ptr + 2 * MAX_PROGRAMS, tl.sum(update_squares))


@triton.jit
def _muon_update_kernel(
    weight: tl.tuple, update: tl.tuple, sums_ptr: tl.tensor, lr_ptr: tl.tensor, shape: tl.tuple
) -> None:
    weight_square = _reduce_sums(sums_ptr)
    dot_product = _reduce_sums(sums_ptr + MAX_PROGRAMS)
    update_square = _reduce_sums(sums_ptr + 2 * MAX_PROGRAMS)
    weight_norm = tl.sqrt_rn(weight_square)
    step_size = tl.load(lr_ptr) * weight_norm / tl.maximum(tl.sqrt(update_square), MIN_NORM)
    updated_square = weight_square + step_size * (step_size * update_square - 2 * dot_product)
    # IEEE rounding, so that a learning rate of zero leaves the weight unchanged.
    scale = tl.div_rn(weight_norm, tl.maximum(tl.sqrt_rn(updated_square), MIN_NORM))
    tile = tl.program_id(0)
    while tile < _count_tiles(shape):
        row, column, mask = _locate_tile(tile, shape)
        w = tl.load(_get_ptr(weight, row, column), mask, 0.0)
        u = tl.load(_get_ptr(update, row, column), mask, 0.0).to(tl.float32)
        tl.store(_get_ptr(weight, row, column), (w - step_size * u) * scale, mask)
        tile += tl.num_programs(0)


def _with_strides(*matrices: Tensor) -> list[tuple[Tensor | int, ...]]:
    return [(matrix, *matrix.stride()) for matrix in matrices]


def _compute_grid(matrix: Tensor) -> tuple[int]:
    rows, columns = matrix.shape
    return (min(triton.cdiv(rows, TILE_SIZE.value) * triton.cdiv(columns, TILE_SIZE.value), MAX_PROGRAMS.value),)


def compute_nesterov_update(grad: Tensor, decay: float, momentum: Tensor, out: Tensor) -> None:
    grid, sums = _compute_grid(grad), grad.new_empty(MAX_PROGRAMS.value)
    _momentum_kernel[grid](*_with_strides(grad, momentum), sums, decay, tuple(grad.shape))
    _nesterov_update_kernel[grid](*_with_strides(grad, momentum), sums, *_with_strides(out), decay, tuple(grad.shape))


def apply_muon_update(update: Tensor, lr: Tensor, weight: Tensor) -> None:
    grid, sums = _compute_grid(weight), weight.new_empty(3, MAX_PROGRAMS.value)
    _dot_products_kernel[grid](*_with_strides(weight, update), sums, tuple(weight.shape))
    _muon_update_kernel[grid](*_with_strides(weight, update), sums, lr, tuple(weight.shape))
