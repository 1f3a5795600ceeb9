"""Stacks bands that are stored in separate files into one image, at the resolution of the finest band."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastssl_pipelines.decoding.conversion import RawImage, to_float32
from fastssl_pipelines.decoding.tiling import WindowedImage

RGB = "rgb"  # the band name of a file that contains three channels
COLOR_BANDS = ("red", "green", "blue")
MAX_ASPECT_RATIO_ERROR = 0.02  # beyond the rounding of the coarser band's size


class BandFiles(NamedTuple):
    payloads: Mapping[str, str | bytes]  # each band's path or file content by band name, in band order


def select_band_channels(raw: RawImage, band: str) -> RawImage:
    """Drop alpha, and reduce greyscale that is stored as RGB to one channel. Raise ValueError for other channels."""
    pixels = np.delete(raw.pixels, raw.alpha.channel, 2) if raw.alpha else raw.pixels
    expected_count = 3 if band == RGB else 1
    if expected_count == 1 and pixels.shape[2] == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    if pixels.shape[2] != expected_count:
        raise ValueError(f"its band {band} has {pixels.shape[2]} channel(s), expected {expected_count}")
    return RawImage(pixels, False, None, raw.no_data)


def _compute_taps(span: slice, target_size: int, source_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lower and upper source index and the upper weight of each target pixel, with half-pixel centres."""
    positions = (np.arange(span.start, span.stop) + 0.5) * (source_size / target_size) - 0.5
    positions = positions.clip(0, source_size - 1)
    lower = np.floor(positions).astype(int)
    return lower, np.ceil(positions).astype(int), (positions - lower).astype(np.float32)


def _read_resampled(image: WindowedImage, band: str, rows: slice, columns: slice, shape: tuple[int, int]) -> np.ndarray:
    """Read a window of the band as if it had been resized bilinearly to `shape`, so that tiles match the whole."""
    taps = _compute_taps(rows, shape[0], image.height), _compute_taps(columns, shape[1], image.width)
    source_window = (slice(int(lower[0]), int(upper[-1]) + 1) for lower, upper, _ in taps)
    raw = select_band_channels(image.read_window(*source_window), band)
    # No-data becomes NaN, since each band may declare a different value.
    window = raw.pixels if raw.no_data is None else to_float32(raw.pixels, raw.no_data)
    if (image.height, image.width) == shape:
        return window
    values = window.astype(np.float32)
    for axis, (lower, upper, weights) in enumerate(taps):
        start = values.take(lower - lower[0], axis)
        values = start + (values.take(upper - lower[0], axis) - start) * np.expand_dims(weights, (1 - axis, 2))
    return values if window.dtype.kind == "f" else values.round().astype(window.dtype)


def stack_band_images(images: Mapping[str, WindowedImage]) -> WindowedImage:
    """Stack `images`, which maps band names to images of the same area, in band order."""
    finest = max(images.values(), key=lambda image: image.height * image.width)
    shape = finest.height, finest.width
    for band, image in images.items():
        expected_width = image.height * finest.width / finest.height
        if abs(image.width - expected_width) > MAX_ASPECT_RATIO_ERROR * expected_width + 1:
            raise ValueError(
                f"its band {band} is {image.width} x {image.height} px, "
                f"expected the aspect ratio of {finest.width} x {finest.height} px"
            )

    def read_window(rows: slice, columns: slice) -> RawImage:
        planes = [_read_resampled(image, band, rows, columns, shape) for band, image in images.items()]
        return RawImage(np.concatenate(planes, 2), tuple(images) == COLOR_BANDS or RGB in images)

    bytes_per_pixel = sum(image.bytes_per_pixel for image in images.values())
    return WindowedImage(*shape, bytes_per_pixel, read_window, finest.block_shape)
