from collections.abc import Iterator

import numpy as np
from numba import prange
from torch import Tensor

from .jit import compile_parallel, compile_serial, f32, load_float, store_float, u64
from .normalization import store_normalized, tile_normalization
from .simd import NARROW, PADDING, borrow_array, iter_channel_groups, load_vector, store_vector
from .task_queue import create_task_queue, iter_tasks

# For each output pixel: the index of its top-left tap in the padded source, and its x and y fractions from there.
SamplingGrid = tuple[np.ndarray, np.ndarray, np.ndarray]


@compile_serial
def _compute_grid(inverse: np.ndarray, height: int, width: int, grid: SamplingGrid) -> None:
    indices, xs, ys = grid
    center_x, center_y = f32(width - 1) * f32(0.5), f32(height - 1) * f32(0.5)
    a, b, c, d, e, f, g, h, k = inverse.ravel()
    for row in range(height):
        for column in range(width):
            pixel = u64(row * width + column)
            xs[pixel], ys[pixel] = np.int32(column), np.int32(row)
    for i in range(height * width):
        x, y = xs[i] - center_x, ys[i] - center_y
        w = g * x + h * y + k
        u, v = (a * x + b * y + c) / w + center_x, (d * x + e * y + f) / w + center_y
        is_visible = (w > 0) & (u > f32(-1)) & (u < f32(width)) & (v > f32(-1)) & (v < f32(height))
        u, v = (u if is_visible else f32(-1)), (v if is_visible else f32(-1))
        left, top = np.floor(u), np.floor(v)
        indices[i] = (np.int32(top) + 1) * (width + 2) + np.int32(left) + 1
        xs[i], ys[i] = u - left, v - top


@compile_serial
def _pad_image(image: np.ndarray, padded: np.ndarray) -> None:
    """Copy `image` [H, W, C] into the interior of the flat `padded` [H + 2, W + 2, C]."""
    height, width, channels = image.shape
    length = width * channels
    pitch = length + 2 * channels
    if image.flags.c_contiguous:
        flat = image.ravel()
        for y in range(height):
            source, target = u64(y * length), u64((y + 1) * pitch + channels)
            for i in range(u64(length)):
                padded[target + i] = load_float(flat, source + i)
        return
    for y in range(height):
        for channel in range(channels):
            for x in range(width):
                padded[u64((y + 1) * pitch + (x + 1) * channels + channel)] = load_float(image, (y, x, channel))


@compile_serial
def _interpolate_bilinear(padded: np.ndarray, width: int, channels: int, grid: SamplingGrid, out: np.ndarray) -> None:
    indices, xs, ys = grid
    pitch = (width + 2) * channels
    for channel in iter_channel_groups(channels):
        top_left, top_right = padded[channel:], padded[channel + channels :]
        bottom_left, bottom_right = top_left[pitch:], top_right[pitch:]
        for i in range(len(indices)):
            offset = indices[i] * channels
            top, bottom = load_vector(top_left, offset, NARROW), load_vector(bottom_left, offset, NARROW)
            top = top + xs[i] * (load_vector(top_right, offset, NARROW) - top)
            bottom = bottom + xs[i] * (load_vector(bottom_right, offset, NARROW) - bottom)
            store_vector(out, i * channels + channel, top + ys[i] * (bottom - top))


@compile_serial
def _warp_queued_images(
    images: np.ndarray, inverse: np.ndarray, normalization: np.ndarray, out: np.ndarray, tasks: Iterator[int]
) -> None:
    _, height, width, channels = images.shape
    area = height * width
    grid = np.empty(area, np.uint32), np.empty(area, f32), np.empty(area, f32)
    padded = np.zeros((height + 2) * (width + 2) * channels + PADDING, f32)  # a zero border replaces bounds checks
    warped = np.empty(area * channels + PADDING, f32)
    tiled = tile_normalization(normalization)
    for n in tasks:
        _compute_grid(inverse[n], height, width, grid)
        _pad_image(images[n], padded)
        _interpolate_bilinear(padded, width, channels, grid, warped)
        if out[n].flags.c_contiguous:
            store_normalized(warped, tiled, out[n].ravel())
            continue
        for c in range(channels):
            scale, offset = normalization[0, c], normalization[1, c]
            for y in range(height):
                for x in range(width):
                    store_float(out, (n, y, x, c), warped[u64((y * width + x) * channels + c)] * scale + offset)


@compile_parallel
def _warp_kernel(
    images: np.ndarray, inverse: np.ndarray, normalization: np.ndarray, out: np.ndarray, thread_count: int
) -> None:
    queue = create_task_queue(len(images), thread_count)
    for thread in prange(thread_count):
        tasks = iter_tasks(queue, thread)
        _warp_queued_images(borrow_array(images), borrow_array(inverse), normalization, borrow_array(out), tasks)


def warp_images(images: Tensor, inverse: Tensor, normalization: Tensor, out: Tensor) -> None:
    _warp_kernel(images.movedim(1, 3), inverse, normalization, out.movedim(1, 3))
