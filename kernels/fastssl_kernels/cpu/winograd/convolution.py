"""Transforms the tiles of channels-last images, multiplies them at each point, and transforms the products back."""

import itertools
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from fastssl_kernels.cpu.jit import as_array, compile_parallel, compile_serial, f32
from fastssl_kernels.cpu.matmul import BLOCK_ROWS, multiply_batches
from fastssl_kernels.cpu.simd import (
    CACHE_LINE,
    WIDE,
    borrow_array,
    load_vector,
    prefetch_element,
    store_vector,
    transpose_matrix,
    zero_vector,
)
from fastssl_kernels.cpu.task_queue import create_task_queue, iter_tasks

from .transforms import (
    ALGORITHMS,
    FILTER,
    FILTER_GRAD,
    INPUT,
    MAX_POINT_COUNT,
    OUTPUT,
    OUTPUT_GRAD,
    get_transform_index,
    transform_lines,
)

MIN_TILES_PER_CHUNK = 8 * BLOCK_ROWS  # few enough for a chunk's points to stay in the cache
FILTER_COST_IN_TILES = 60  # the time to transform the filters, at each point
ROW_PADDING = 16  # a pitch of an odd number of cache lines spreads the rows over all sets of the cache
WINDOW_PITCH = MAX_POINT_COUNT * WIDE


class AxisTiling(NamedTuple):
    transform_index: int
    window_size: int  # the pixels that one tile reads or writes
    point_count: int
    tile_count: int
    stride: int
    margin: int  # the pixels of the first window that lie before the image


class Geometry(NamedTuple):
    """The shape of a convolution's output, and its stride as in `Algorithm`."""

    image_count: int
    height: int
    width: int
    stride: float


def _tile_axis(kind: int, output_length: int, algorithm_index: int) -> AxisTiling:
    algorithm = ALGORITHMS[algorithm_index]
    (point_count, tile_size), transform_index = algorithm.outputs.shape, get_transform_index(kind, algorithm_index)
    if kind in (FILTER, FILTER_GRAD):
        return AxisTiling(transform_index, 3, point_count, 1, tile_size, 0)
    tiling = AxisTiling(transform_index, tile_size, point_count, -(-output_length // tile_size), tile_size, 0)
    if kind != INPUT:
        return tiling
    stride, margin = int(tile_size * algorithm.stride), int(algorithm.stride >= 1)
    return tiling._replace(window_size=algorithm.inputs.shape[1], stride=stride, margin=margin)


@lru_cache(256)
def _choose_algorithms(geometry: Geometry) -> tuple[int, ...]:
    """Large tiles need fewer multiplications but larger transformed filters, which only many tiles amortise."""

    def estimate_cost(algorithm_indices: tuple[int, ...]) -> int:
        rows, columns = map(partial(_tile_axis, OUTPUT), geometry[1:3], algorithm_indices)
        tile_count = geometry.image_count * rows.tile_count * columns.tile_count
        return rows.point_count * columns.point_count * (tile_count + FILTER_COST_IN_TILES)

    candidates = [index for index, algorithm in enumerate(ALGORITHMS) if algorithm.stride == geometry.stride]
    return min(itertools.product(candidates, repeat=2), key=estimate_cost)


@compile_serial
def _transform_tiles(
    images: np.ndarray,
    tiling: np.ndarray,
    first_tile: int,
    points: np.ndarray,
    indices: Iterator[int],
    is_inverse: bool,
) -> None:
    _, height, width, channels = images.shape
    transform_y, window_height, points_y, tiles_y, stride_y, margin_y = tiling[0]
    transform_x, window_width, points_x, tiles_x, stride_x, margin_x = tiling[1]
    window, intermediate = np.empty(MAX_POINT_COUNT * WINDOW_PITCH, f32), np.empty(MAX_POINT_COUNT * WINDOW_PITCH, f32)
    rows, columns = (0, WINDOW_PITCH, WIDE), (0, WIDE, WINDOW_PITCH)
    flat_points, point_pitch = borrow_array(points).ravel(), points.size // len(points)
    lookahead = (stride_x if tiles_x > 1 else height * width) * channels  # to the next tile
    for index in indices:
        image, tile = divmod(first_tile + index, tiles_y * tiles_x)
        top, left = tile // tiles_x * stride_y - margin_y, tile % tiles_x * stride_x - margin_x
        for channel in range(0, channels, WIDE):
            point_rows = index * points.shape[2] + channel, points_x * point_pitch, point_pitch
            if is_inverse:
                transform_lines(transform_x, flat_points, point_rows, intermediate, rows, points_y)
                transform_lines(transform_y, intermediate, columns, window, columns, window_width)
            for y in range(window_height):
                for x in range(window_width):
                    is_inside = 0 <= top + y < height and 0 <= left + x < width
                    offset = ((image * height + top + y) * width + left + x) * channels + channel
                    prefetch_element(images, offset + lookahead)
                    prefetch_element(images, offset + lookahead + CACHE_LINE)
                    if not is_inverse:
                        pixel = load_vector(images, offset, WIDE) if is_inside else zero_vector(WIDE)
                        store_vector(window, y * WINDOW_PITCH + x * WIDE, pixel)
                    elif is_inside:
                        store_vector(images, offset, load_vector(window, y * WINDOW_PITCH + x * WIDE, WIDE))
            if not is_inverse:
                transform_lines(transform_y, window, columns, intermediate, columns, window_width)
                transform_lines(transform_x, intermediate, rows, flat_points, point_rows, points_y)


@compile_parallel
def _transform_kernel(
    images: np.ndarray,
    tiling: np.ndarray,
    first_tile: int,
    tile_count: int,
    points: np.ndarray,
    is_inverse: bool,
    thread_count: int,
) -> None:
    """Map tiles of `images` [N, H, W, C] to `points` [points, tiles, padded C], or back."""
    queue = create_task_queue(tile_count, thread_count)
    for thread in prange(thread_count):
        _transform_tiles(images, tiling, first_tile, points, iter_tasks(queue, thread), is_inverse)


class _TileBuffer:
    """Holds up to `capacity` transformed tiles of `images`, for a convolution of `geometry`."""

    def __init__(self, images: Tensor, kind: int, geometry: Geometry, capacity: int) -> None:
        rows, columns = map(partial(_tile_axis, kind), geometry[1:3], _choose_algorithms(geometry))
        self.images, self.tiling, self.capacity = as_array(images), np.array([rows, columns]), capacity
        self.is_inverse = kind in (OUTPUT, FILTER_GRAD)
        self.tile_count = len(images) * rows.tile_count * columns.tile_count
        shape = rows.point_count * columns.point_count, capacity | 1, images.shape[3] + ROW_PADDING
        self.points = torch.empty(shape, dtype=torch.float32).numpy()

    def iter_chunks(self) -> Iterator[tuple[int, int]]:
        """Yield each chunk's first tile and tile count."""
        for first_tile in range(0, self.tile_count, self.capacity):
            yield first_tile, min(self.capacity, self.tile_count - first_tile)

    def transform_tiles(self, first_tile: int, tile_count: int) -> np.ndarray:
        _transform_kernel(self.images, self.tiling, first_tile, tile_count, self.points, self.is_inverse)
        return self.points


def _choose_chunk_size(in_channels: int, out_channels: int) -> int:
    """Each chunk reads all the filters, so it grows with them."""
    return max(MIN_TILES_PER_CHUNK, -(-min(in_channels, out_channels) // (2 * BLOCK_ROWS)) * BLOCK_ROWS)


@compile_parallel
def _transpose_kernel(weight: np.ndarray, taps: np.ndarray) -> None:
    in_channels, tap_count, out_channels = taps.shape
    source, target = weight.ravel(), taps.ravel()
    for task in prange(tap_count * in_channels // CACHE_LINE):
        tap, channel = divmod(np.int64(task) * CACHE_LINE, in_channels)
        columns, rows = source[tap * in_channels + channel :], target[(channel * tap_count + tap) * out_channels :]
        transpose_matrix(columns, tap_count * in_channels, (out_channels, CACHE_LINE), rows, tap_count * out_channels)


def transpose_weight(weight: Tensor) -> Tensor:
    """Map a contiguous `weight` [K, 3, 3, C] to taps [C, 3, 3, K], in blocks that stay in the cache."""
    taps = weight.new_empty(weight.shape[3], 3, 3, len(weight))
    _transpose_kernel(weight.flatten(1, 2), taps.flatten(1, 2))
    return taps


def convolve_images(x: Tensor, taps: Tensor, geometry: Geometry) -> Tensor:
    """Map `x` [N, H, W, C] to [*geometry[:3], K], with float32 `taps` [C, 3, 3, K]. Both are contiguous."""
    in_channels, _, _, out_channels = taps.shape
    y, chunk_size = x.new_empty(*geometry[:3], out_channels), _choose_chunk_size(in_channels, out_channels)
    filters = _TileBuffer(taps, FILTER, geometry, in_channels).transform_tiles(0, in_channels)
    inputs, outputs = _TileBuffer(x, INPUT, geometry, chunk_size), _TileBuffer(y, OUTPUT, geometry, chunk_size)
    for chunk in inputs.iter_chunks():
        product_shape = chunk[1], in_channels, out_channels
        multiply_batches(inputs.transform_tiles(*chunk), filters, outputs.points, product_shape, False, False)
        outputs.transform_tiles(*chunk)
    return y


def compute_weight_grad(grad: Tensor, x: Tensor, stride: int) -> Tensor:
    """Return float32 [K, 3, 3, C], for the gradient `grad` [N, h, w, K] of the convolution of `x` [N, H, W, C]."""
    image_count, height, width, out_channels = grad.shape
    geometry, in_channels = Geometry(image_count, height, width, stride), x.shape[3]
    weight_grad = x.new_empty(out_channels, 3, 3, in_channels, dtype=torch.float32)
    chunk_size = _choose_chunk_size(in_channels, out_channels)
    filters = _TileBuffer(weight_grad, FILTER_GRAD, geometry, out_channels)
    inputs, outputs = _TileBuffer(x, INPUT, geometry, chunk_size), _TileBuffer(grad, OUTPUT_GRAD, geometry, chunk_size)
    for chunk in inputs.iter_chunks():
        operands = outputs.transform_tiles(*chunk), inputs.transform_tiles(*chunk)
        multiply_batches(*operands, filters.points, (out_channels, chunk[1], in_channels), True, chunk[0] > 0)
    filters.transform_tiles(0, out_channels)
    return weight_grad
