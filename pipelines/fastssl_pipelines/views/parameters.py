"""Samples the augmentation parameters of each view, with torchvision's distributions."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import prange

from fastssl_kernels import parameter_layout as layout
from fastssl_kernels.cpu.jit import compile_parallel, compile_serial
from fastssl_kernels.parameter_layout import FLIP_X, FLIP_Y, TRANSPOSE
from fastssl_pipelines.views.rng import MIN_PARALLEL_IMAGE_COUNT, derive_key, sample_bernoulli, sample_uniform

# The defaults of torchvision's RandomResizedCrop and GaussianBlur.
MAX_ASPECT_RATIO = 4 / 3
SIGMA_RANGE = (0.1, 2.0)
CROP_ATTEMPTS = 10
MAX_WINDOWS = 16  # per image. Above this aspect ratio, the windows are elongated too.
_JITTER_ORDERS = np.array(list(itertools.permutations(range(4))), np.float32)
_ROTATION_ORIENTATIONS = (0, FLIP_X | TRANSPOSE, FLIP_X | FLIP_Y, FLIP_Y | TRANSPOSE)  # 0 to 270 degrees anticlockwise
_FIRST_CROP_COUNTER = 16  # lower counters of a view's random stream belong to the other augmentations


class AugmentationConfig(NamedTuple):
    """The distribution of one view. All fields are probabilities, except the areas and the four jitter strengths."""

    min_area: float = 0.08
    flip: float = 0.5
    jitter: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    grayscale: float = 0.0
    blur: float = 0.0
    solarize: float = 0.0
    max_area: float = 1.0
    vertical_flip: float = 0.0
    rot90: float = 0.0
    """The probability of a rotation chosen uniformly from 0, 90, 180 and 270 degrees."""
    random_fallback: float = 0.0
    """1 gives the fallback crop of an elongated image a random offset. 0 centres it, as torchvision does."""


@compile_serial
def _sample_crop(
    key: np.uint64, height: int, width: int, min_area: float, max_area: float, random_fallback: float
) -> tuple[int, int, int, int]:
    for attempt in range(CROP_ATTEMPTS):
        counter = _FIRST_CROP_COUNTER + 4 * attempt
        area = height * width * sample_uniform(key, counter, min_area, max_area)
        ratio = math.exp(sample_uniform(key, counter + 1, -math.log(MAX_ASPECT_RATIO), math.log(MAX_ASPECT_RATIO)))
        crop_height, crop_width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < crop_height <= height and 0 < crop_width <= width:
            counter += 2
            break
    else:
        crop_height = min(height, round(width * MAX_ASPECT_RATIO))
        crop_width = min(width, round(height * MAX_ASPECT_RATIO))
        if not random_fallback or max(height, width) < 2 * min(height, width):
            return (height - crop_height) // 2, (width - crop_width) // 2, crop_height, crop_width
        counter = _FIRST_CROP_COUNTER + 4 * CROP_ATTEMPTS
    top = sample_uniform(key, counter, 0.0, height - crop_height + 1.0)
    left = sample_uniform(key, counter + 1, 0.0, width - crop_width + 1.0)
    return int(top), int(left), crop_height, crop_width


@compile_serial
def _sample_orientation(key: np.uint64, flip: float, vertical_flip: float, rot90: float) -> int:
    flips = FLIP_X * sample_bernoulli(key, 0, flip) + FLIP_Y * sample_bernoulli(key, 11, vertical_flip)
    rotation = int(sample_uniform(key, 13, 0.0, 4.0)) if sample_bernoulli(key, 12, rot90) else 0
    return flips ^ _ROTATION_ORIENTATIONS[rotation]


@compile_serial
def _sample_view(key: np.uint64, height: int, width: int, config: np.ndarray, row: np.ndarray) -> None:
    min_area, flip, jitter, brightness, contrast, saturation, hue, grayscale, blur, solarize = config[:10]
    max_area, vertical_flip, rot90, random_fallback = config[10:]
    box = _sample_crop(key, height, width, min_area, max_area, random_fallback)
    row[layout.TOP], row[layout.LEFT], row[layout.HEIGHT], row[layout.WIDTH] = box
    row[layout.ORIENTATION] = _sample_orientation(key, flip, vertical_flip, rot90)
    has_jitter = sample_bernoulli(key, 1, jitter)
    order = int(sample_uniform(key, 2, 0.0, float(len(_JITTER_ORDERS))))
    for slot in range(4):
        row[layout.ORDER + slot] = _JITTER_ORDERS[order, slot] if has_jitter else layout.NO_JITTER
    row[layout.FACTOR + layout.BRIGHTNESS] = sample_uniform(key, 3, max(0.0, 1 - brightness), 1 + brightness)
    row[layout.FACTOR + layout.CONTRAST] = sample_uniform(key, 4, max(0.0, 1 - contrast), 1 + contrast)
    row[layout.FACTOR + layout.SATURATION] = sample_uniform(key, 5, max(0.0, 1 - saturation), 1 + saturation)
    row[layout.FACTOR + layout.HUE] = sample_uniform(key, 6, -hue, hue)
    row[layout.GRAYSCALE] = sample_bernoulli(key, 7, grayscale)
    row[layout.SIGMA] = sample_uniform(key, 9, *SIGMA_RANGE) if sample_bernoulli(key, 8, blur) else 0.0
    row[layout.SOLARIZE] = sample_bernoulli(key, 10, solarize)


@compile_parallel
def _sample_views_kernel(
    seed: int, step: int, sample_offset: int, view_offset: int, sizes: np.ndarray, configs: np.ndarray, out: np.ndarray
) -> None:
    for index in prange(len(sizes)):
        for view in range(len(configs)):
            key = derive_key(seed, step, sample_offset + np.int64(index), view_offset + view)
            _sample_view(key, sizes[index, 0], sizes[index, 1], configs[view], out[view, index])


def sample_view_params(
    seed: int,
    step: int,
    descriptors: np.ndarray,
    configs: Sequence[AugmentationConfig],
    sample_offset: int = 0,
    view_offset: int = 0,
) -> np.ndarray:
    """Return float32 [views, N, COLUMN_COUNT], for the `descriptors` [N, 3] of a `Batch` and a config for each view.

    `sample_offset` is the first image's index in the global batch, and `view_offset` the first view's index.
    """
    params = np.empty((len(configs), len(descriptors), layout.COLUMN_COUNT), np.float32)
    arguments = seed, step, sample_offset, view_offset, descriptors[:, 1:].copy(), np.array(configs, np.float64)
    _sample_views_kernel(*arguments, params, single_thread=len(descriptors) < MIN_PARALLEL_IMAGE_COUNT)
    return params


def compute_center_boxes(descriptors: np.ndarray) -> np.ndarray:
    """Return [N, 4]: the top, left, height and width of each image's central square."""
    shapes = descriptors[:, 1:]
    short_edges = shapes.min(1, keepdims=True)
    return np.hstack([(shapes - short_edges) // 2, short_edges, short_edges])


def compute_window_boxes(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split each image along its longer edge into floor(aspect ratio) windows, up to MAX_WINDOWS.

    Returns each image's window count, and the top, left, height and width of all windows as [windows, 4].
    """
    window_counts = np.minimum(descriptors[:, 1:].max(1) // descriptors[:, 1:].min(1), MAX_WINDOWS)
    shapes = np.repeat(descriptors[:, 1:], window_counts, 0)
    counts = np.repeat(window_counts, window_counts)[:, None]
    indices = (np.arange(len(shapes)) - np.repeat(window_counts.cumsum() - window_counts, window_counts))[:, None]
    is_long_edge = shapes == shapes.max(1, keepdims=True)
    starts = np.where(is_long_edge, shapes * indices // counts, 0)
    stops = np.where(is_long_edge, shapes * (indices + 1) // counts, shapes)
    return window_counts, np.hstack([starts, stops - starts])


def make_crop_params(boxes: np.ndarray) -> np.ndarray:
    """Return the parameters [1, N, COLUMN_COUNT] of one unaugmented view of each box."""
    params = np.zeros((1, len(boxes), layout.COLUMN_COUNT), np.float32)
    params[0][:, [layout.TOP, layout.LEFT, layout.HEIGHT, layout.WIDTH]] = boxes
    params[0, :, layout.ORDER : layout.ORDER + 4] = layout.NO_JITTER
    return params
