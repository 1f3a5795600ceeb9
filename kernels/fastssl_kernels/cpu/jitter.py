"""Brightness, contrast, saturation, hue and greyscale conversion of one view, in place.

The view is [S, C, padded S], in the column layout of `resample`. Its padding stays zero until contrast is adjusted.
"""

from typing import Any

import numpy as np

from fastssl_kernels import parameter_layout as layout

from .jit import ONE, ZERO, compile_serial, f32
from .simd import LANES, compute_max, compute_min, load_vector, select_by_sign, store_vector, sum_lanes, zero_vector


@compile_serial
def _clamp(value: Any, minimum: Any, maximum: Any) -> Any:
    return compute_min(compute_max(value, minimum), maximum)


@compile_serial
def _compute_luma(red: Any, green: Any, blue: Any) -> Any:
    return f32(0.2989) * red + f32(0.587) * green + f32(0.114) * blue


@compile_serial
def _load_rgb(view: np.ndarray, x: int, y: int) -> tuple:
    pitch = view.shape[2]
    start = 3 * x * pitch + y
    red, green = load_vector(view, start, LANES), load_vector(view, start + pitch, LANES)
    return red, green, load_vector(view, start + 2 * pitch, LANES)


@compile_serial
def _store_rgb(view: np.ndarray, x: int, y: int, values: tuple, channels: tuple) -> None:
    for index in range(3):
        store_vector(view, (3 * x + channels[index]) * view.shape[2] + y, values[index])


@compile_serial
def _scale_values(view: np.ndarray, start: int, stop: int, factor: f32, bias: f32) -> None:
    for i in range(start, stop, LANES):
        store_vector(view, i, _clamp(factor * load_vector(view, i, LANES) + bias, ZERO, ONE))


@compile_serial
def _compute_mean_luma(view: np.ndarray) -> f32:
    red = green = blue = zero_vector(LANES)
    for x in range(len(view)):
        for y in range(0, view.shape[2], LANES):
            values = _load_rgb(view, x, y)
            red, green, blue = red + values[0], green + values[1], blue + values[2]
    return sum_lanes(_compute_luma(red, green, blue)) / f32(len(view) ** 2)


@compile_serial
def _scale_saturation(view: np.ndarray, factor: f32) -> None:
    for x in range(len(view)):
        for y in range(0, view.shape[2], LANES):
            red, green, blue = _load_rgb(view, x, y)
            base = (ONE - factor) * _compute_luma(red, green, blue)
            red, green = _clamp(factor * red + base, ZERO, ONE), _clamp(factor * green + base, ZERO, ONE)
            _store_rgb(view, x, y, (red, green, _clamp(factor * blue + base, ZERO, ONE)), (0, 1, 2))


@compile_serial
def _shift_hue(view: np.ndarray, shift: f32) -> None:
    """Shift the hue in HSV without converting to it.

    A third of a turn permutes the channels. For the remainder: as a function of hue, each channel is the triangle wave
    `2 * channel - median`, clamped to the pixel's minimum and maximum. Its slope is 6 times their difference.
    """
    thirds = int(np.rint(f32(3) * shift))
    channels, step = (thirds % 3, (thirds + 1) % 3, (thirds + 2) % 3), f32(6) * shift - f32(2 * thirds)
    for x in range(len(view)):
        for y in range(0, view.shape[2], LANES):
            red, green, blue = _load_rgb(view, x, y)
            low, high = compute_min(red, green), compute_max(red, green)
            minimum, median, maximum = compute_min(low, blue), _clamp(blue, low, high), compute_max(high, blue)
            rising, falling = step * (maximum - minimum) - median, -step * (maximum - minimum) - median
            shifted = (
                _clamp(f32(2) * red + select_by_sign(green - blue, rising, falling), minimum, maximum),
                _clamp(f32(2) * green + select_by_sign(blue - red, rising, falling), minimum, maximum),
                _clamp(f32(2) * blue + select_by_sign(red - green, rising, falling), minimum, maximum),
            )
            _store_rgb(view, x, y, shifted, channels)


@compile_serial
def _scale_channel_contrast(view: np.ndarray, factor: f32) -> None:
    size, channels, pitch = view.shape
    for channel in range(channels):
        starts, total = range(channel * pitch, view.size, channels * pitch), zero_vector(LANES)
        for start in starts:
            for i in range(start, start + pitch, LANES):
                total = total + load_vector(view, i, LANES)
        bias = (ONE - factor) * sum_lanes(total) / f32(size**2)
        for start in starts:
            _scale_values(view, start, start + pitch, factor, bias)


@compile_serial
def jitter_view(view: np.ndarray, row: np.ndarray, is_rgb: bool) -> None:
    """Unless `is_rgb`, each channel is a greyscale image with the same factors, and hue and saturation do nothing."""
    for slot in range(0 if row[layout.ORDER] == layout.NO_JITTER else 4):
        operation = int(row[layout.ORDER + slot])
        factor = row[layout.FACTOR + operation]
        if operation == layout.BRIGHTNESS:
            _scale_values(view, 0, view.size, factor, ZERO)
        elif operation == layout.CONTRAST and not is_rgb:
            _scale_channel_contrast(view, factor)
        elif operation == layout.CONTRAST:
            _scale_values(view, 0, view.size, factor, (ONE - factor) * _compute_mean_luma(view))
        elif operation == layout.SATURATION and is_rgb:
            _scale_saturation(view, factor)
        elif operation == layout.HUE and is_rgb:
            _shift_hue(view, factor)
    if row[layout.GRAYSCALE] and is_rgb:
        _scale_saturation(view, ZERO)
