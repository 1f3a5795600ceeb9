"""Crops and resizes uint8 pixels to a float32 view in column layout: [x, C, y], with y padded to LANES by zeros.

Filters only combine whole rows, which vectorises for any channel count. A transpose separates the two axes, and also
the channels, which the colour operations need.
"""

import numpy as np

from fastssl_kernels import parameter_layout as layout

from .jit import ONE, ZERO, compile_serial, f32
from .simd import LANES, PADDING, WIDE, load_vector, prefetch_element, round_up, store_vector, transpose_matrix

CACHE_LINE_SIZE = 64
UINT8_SCALE = f32(1 / 255)

Filter = tuple[np.ndarray, np.ndarray]  # source indices and weights, each [taps, S], with at least two taps


@compile_serial
def _count_resize_taps(length: int, size: int) -> int:
    return -(-2 * max(length, size) // size)


@compile_serial
def _build_resize_filter(length: int, flip: int, gain: f32, storage: Filter) -> Filter:
    """Return the filter of torch's antialiased bilinear resize from `length` to S pixels, times `gain`.

    `storage` has a row for each tap, and one more.
    """
    (index, weight), size = storage, storage[0].shape[1]
    # In units of 1 / unit source pixels, every position and weight is an integer, and therefore exact.
    unit, support = f32(2 * size), f32(2 * max(length, size))
    taps = _count_resize_taps(length, size)
    for tap in range(taps):
        for i in range(size):
            center = f32(np.int32(2 * (size - 1 - i if flip else i) + 1)) * f32(length) - f32(size)
            position = np.floor((center - support + f32(0.5)) / unit) + f32(tap + 1)
            clamped = min(max(position, ZERO), f32(length - 1))
            index[tap, i] = np.int32(clamped)
            weight[tap, i] = max(support - abs(position * unit - center), ZERO) if position == clamped else ZERO
            weight[taps, i] = weight[tap, i] + (weight[taps, i] if tap else ZERO)
    for tap in range(taps):
        for i in range(size):
            weight[tap, i] *= gain / weight[taps, i]
    return index[:taps], weight[:taps]


@compile_serial
def build_gaussian_filter(sigma: f32, radius: int, storage: Filter) -> Filter:
    """The filter reflects at the edges. `radius` is from 1 to S - 1."""
    index, weight = storage[0][: 2 * radius + 1], storage[1][: 2 * radius + 1]
    size, total = index.shape[1], ZERO
    for tap in range(len(index)):
        weight[tap, 0] = np.exp(f32(-0.5) * (f32(tap - radius) / sigma) ** 2)
        total += weight[tap, 0]
    for tap in range(len(index)):
        tap_weight = weight[tap, 0] / total
        for i in range(size):
            index[tap, i], weight[tap, i] = size - 1 - abs(size - 1 - abs(i + tap - radius)), tap_weight
    return index, weight


@compile_serial
def filter_rows(source: np.ndarray, pitch: int, row_filter: Filter, out: np.ndarray, length: int) -> None:
    """Fill the flat `out` [S, length] with weighted sums of the rows of the flat `source`, which are `pitch` apart."""
    index, weight = row_filter
    taps, size = index.shape
    for row in range(size):
        # Most filters have only two taps, so these are unrolled.
        first, second = index[0, row] * pitch, index[1, row] * pitch
        first_weight, second_weight = weight[0, row], weight[1, row]
        for i in range(0, length, WIDE):
            total = first_weight * load_vector(source, first + i, WIDE)
            total = total + second_weight * load_vector(source, second + i, WIDE)
            for tap in range(2, taps):
                total = total + weight[tap, row] * load_vector(source, index[tap, row] * pitch + i, WIDE)
            store_vector(out, row * length + i, total)


@compile_serial
def allocate_workspace(descriptors: np.ndarray, size: int, channels: int, blur_radius: int) -> tuple:
    """Return two flat buffers that fit any vertically resized crop or view, and storage for any filter."""
    length = size
    for image in range(len(descriptors)):
        length = max(length, descriptors[image, 1], descriptors[image, 2])
    numel = round_up(size, LANES) * round_up(length, LANES) * channels + PADDING
    filter_shape = max(_count_resize_taps(length, size), 2 * blur_radius) + 1, size
    return np.empty(numel, f32), np.empty(numel, f32), (np.empty(filter_shape, np.uint32), np.empty(filter_shape, f32))


@compile_serial
def resample_crop(
    pixels: np.ndarray, descriptor: np.ndarray, row: np.ndarray, view: np.ndarray, buffers: tuple, storage: Filter
) -> None:
    """Fill `view` [S, C, padded S], with the flips but not the transpose of the parameters in `row`.

    `buffers` and `storage` are from `allocate_workspace`. `view` may share memory with the first buffer.
    """
    top, left, (size, channels, padded_size) = int(row[layout.TOP]), int(row[layout.LEFT]), view.shape
    height, width, orientation = int(row[layout.HEIGHT]), int(row[layout.WIDTH]), int(row[layout.ORIENTATION])
    pitch, length = descriptor[2] * channels, round_up(width * channels, LANES)
    crop = pixels[descriptor[0] + top * pitch + left * channels :]
    read_size = (height - 1) * pitch + length + PADDING
    if len(crop) < read_size:  # the vector loads would overrun the batch
        padded = np.zeros((1, read_size), np.uint8)  # FFCV marks Numba's type of 1-D uint8 arrays as read-only
        for i in range(len(crop)):
            padded[0, i] = crop[i]
        crop = padded[0]
    for y in range(height):  # a crop's rows are too short and too far apart for the hardware prefetcher
        for i in range(0, length + CACHE_LINE_SIZE, CACHE_LINE_SIZE):
            prefetch_element(crop, y * pitch + i)
    rows, columns = buffers
    filter_rows(crop, pitch, _build_resize_filter(height, orientation & layout.FLIP_Y, ONE, storage), rows, length)
    for i in range(size * length, padded_size * length):
        rows[i] = ZERO
    transpose_matrix(rows, length, (padded_size, length), columns, padded_size)
    x_filter = _build_resize_filter(width, orientation & layout.FLIP_X, UINT8_SCALE, storage)
    filter_rows(columns, channels * padded_size, x_filter, view.ravel(), channels * padded_size)
