"""Each thread renders one view at a time, in float32: first in the column layout of `resample`, then as [S, S, C]."""

from collections.abc import Iterator

import numpy as np
import torch
from numba import prange
from torch import Tensor

from fastssl_kernels import parameter_layout as layout

from .jit import ONE, compile_parallel, compile_serial
from .jitter import jitter_view
from .normalization import store_normalized, tile_normalization
from .resample import Filter, allocate_workspace, build_gaussian_filter, filter_rows, resample_crop
from .simd import LANES, WIDE, borrow_array, compute_min, load_vector, round_up, store_vector, transpose_matrix
from .task_queue import create_task_queue, iter_tasks

BRIGHTNESS_FACTOR = layout.FACTOR + layout.BRIGHTNESS
GRID_SIZE = layout.SAMPLE_GRID_SIZE
UNNORMALIZED_MEMORY_FORMAT = torch.channels_last


@compile_serial
def _blur_and_interleave(buffers: tuple, channels: int, row: np.ndarray, radius: int, storage: Filter) -> np.ndarray:
    """Return the view in the first of two flat `buffers` as [S, S, C], in either of them, transposed and blurred."""
    (view, scratch), size = buffers, storage[0].shape[1]
    pitch = round_up(size, LANES)
    if int(row[layout.ORIENTATION]) & layout.TRANSPOSE:
        for start in range(0, channels * pitch, pitch):
            transpose_matrix(view[start:], channels * pitch, (size, size), scratch[start:], channels * pitch)
        view, scratch = scratch, view
    radius = min(radius, int(5 * row[layout.SIGMA]))  # beyond 5 sigma, weights are below 4e-6
    if not radius:
        transpose_matrix(view, pitch, (size * channels, size), scratch, size * channels)
        return scratch
    gaussian = build_gaussian_filter(row[layout.SIGMA], radius, storage)
    filter_rows(view, channels * pitch, gaussian, scratch, channels * pitch)
    transpose_matrix(scratch, pitch, (size * channels, size), view, size * channels)
    filter_rows(view, size * channels, gaussian, scratch, size * channels)
    return scratch


@compile_serial
def _render_queued_images(
    inputs: tuple, outputs: tuple, workspace: tuple, tasks: Iterator[int], radius: int, is_rgb: bool
) -> None:
    pixels, descriptors, params = borrow_array(inputs[0]), borrow_array(inputs[1]), borrow_array(inputs[2])
    normalization, out, unnormalized = borrow_array(inputs[3]), borrow_array(outputs[0]), borrow_array(outputs[1])
    buffers = borrow_array(workspace[0]), borrow_array(workspace[1])
    storage = borrow_array(workspace[2][0]), borrow_array(workspace[2][1])
    _, size, _, channels = out.shape
    numel, pitch = size * size * channels, round_up(size, LANES)
    columns = buffers[0][: size * channels * pitch].reshape(size, channels, pitch)
    for image in tasks:  # one thread renders all views of an image, so that its pixels stay in the cache
        for index in range(image, len(params), len(descriptors)):
            row = params[index]
            resample_crop(pixels, descriptors[image], row, columns, buffers, storage)
            jitter_view(columns, row, is_rgb)
            view = _blur_and_interleave(buffers, channels, row, radius, storage)
            if row[layout.SOLARIZE]:
                for i in range(0, numel, WIDE):
                    values = load_vector(view, i, WIDE)
                    store_vector(view, i, compute_min(values, ONE - values))
            if index < len(unnormalized):
                target = unnormalized[index].ravel()
                for i in range(numel):
                    target[i] = view[i]
            store_normalized(view, normalization, out[index].ravel())


@compile_parallel
def _render_kernel(
    pixels: np.ndarray,
    descriptors: np.ndarray,
    params: np.ndarray,
    normalization: np.ndarray,
    out: np.ndarray,
    unnormalized: np.ndarray,
    blur_radius: int,
    is_rgb: bool,
    thread_count: int,
) -> None:
    inputs = pixels, descriptors, params, tile_normalization(normalization)
    queue = create_task_queue(len(descriptors), thread_count)
    for thread in prange(thread_count):
        workspace = allocate_workspace(descriptors, out.shape[1], out.shape[3], blur_radius)
        _render_queued_images(inputs, (out, unnormalized), workspace, iter_tasks(queue, thread), blur_radius, is_rgb)


def render_views(tensors: tuple[Tensor, ...], blur_radius: int, is_upright: bool, is_rgb: bool) -> None:
    pixels, descriptors, params, normalization, out, unnormalized = tensors
    outputs = out.flatten(0, 1), unnormalized.movedim(1, 3)
    _render_kernel(pixels, descriptors, params.flatten(0, 1), normalization, *outputs, blur_radius, is_rgb)


@compile_serial
def _locate_grid_line(start: int, length: int, index: int) -> int:
    return start + (2 * index + 1) * length // (2 * GRID_SIZE)


@compile_serial
def _is_grayscale(image: np.ndarray) -> bool:
    for i, j in np.ndindex(GRID_SIZE, GRID_SIZE):
        y, x = _locate_grid_line(0, image.shape[0], i), _locate_grid_line(0, image.shape[1], j)
        if image[y, x, 0] != image[y, x, 1] or image[y, x, 0] != image[y, x, 2]:
            return False
    return True


@compile_serial
def _estimate_crop_mean(image: np.ndarray, row: np.ndarray) -> float:
    channels, total = image.shape[2], 0
    for i in range(GRID_SIZE):
        y = _locate_grid_line(int(row[layout.TOP]), int(row[layout.HEIGHT]), i)
        for j in range(GRID_SIZE):
            x = _locate_grid_line(int(row[layout.LEFT]), int(row[layout.WIDTH]), j)
            for channel in range(channels):
                total += int(image[y, x, channel])
    return total / (255 * channels * GRID_SIZE**2)


@compile_parallel
def limit_brightness(pixels: np.ndarray, descriptors: np.ndarray, channels: int, rgb: bool, params: np.ndarray) -> None:
    for index in prange(len(descriptors)):
        offset, height, width = descriptors[index, 0], descriptors[index, 1], descriptors[index, 2]
        image = pixels[offset : offset + height * width * channels].reshape(height, width, channels)
        if rgb and not _is_grayscale(image):
            continue
        for view in range(len(params)):
            row = params[view, index]
            if row[BRIGHTNESS_FACTOR] > 1:
                limit = max(layout.MAX_MEAN_BRIGHTNESS / _estimate_crop_mean(image, row), 1.0)
                row[BRIGHTNESS_FACTOR] = min(row[BRIGHTNESS_FACTOR], limit)
