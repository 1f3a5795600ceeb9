"""Converts a file's pixels to the requested bands and size."""

from functools import lru_cache
from typing import NamedTuple, Self

import cv2
import numpy as np

from fastssl_pipelines.decoding.bands import MAX_BANDS, REST, BandSelection, expand_band_selection

MAX_PIXELS = 2**28
MAX_EDGE_LENGTH = 65_500  # JPEG's limit, which is just below that of a .beton file
SAMPLE_PIXEL_COUNT = 2**14  # pixels sampled from each high-bit-depth image for the dataset's percentiles
PROBE_PIXEL_COUNT = 2048  # the prefix of that sample that is used for decisions about the single image
TOO_MANY_PIXELS_MESSAGE = f"it has over {MAX_PIXELS:,} pixels: save it as a TIFF, and pass --tile"


class AlphaChannel(NamedTuple):
    channel: int
    opaque_value: float
    is_premultiplied: bool = False


class RawImage(NamedTuple):
    """An image or a tile at full resolution, in the file's data type."""

    pixels: np.ndarray  # [H, W, C]
    is_color: bool  # whether the first three channels are RGB
    alpha: AlphaChannel | None = None
    no_data: float | None = None

    @classmethod
    def from_array(cls, pixels: np.ndarray) -> Self:
        """Wrap an array [H, W] or [H, W, C], treating no channel as alpha."""
        return cls(np.atleast_3d(pixels), pixels.shape[2:] == (3,))

    @classmethod
    def with_last_alpha(cls, pixels: np.ndarray, opaque_value: float) -> Self:
        """Wrap greyscale or RGB pixels, treating a second or fourth channel as alpha."""
        pixels = np.atleast_3d(pixels)
        channel_count = pixels.shape[2]
        return cls(
            pixels,
            channel_count >= 3,
            AlphaChannel(channel_count - 1, opaque_value) if channel_count in (2, 4) else None,
        )


class DecodedImage(NamedTuple):
    """A resized image. Unless it is uint8, it has NaN for no-data and must still be scaled by an `IntensityRange`."""

    pixels: np.ndarray  # [H, W, C]; high-bit-depth greyscale has one channel
    shorter_edge: int  # before resizing
    jpeg: bytes | None = None  # the source file, if it is a JPEG that decodes to exactly `pixels`
    is_color: bool = True  # RGB or greyscale, as opposed to arbitrary bands
    opacity: np.ndarray | None = None  # [H, W, 1] in [0, 1]; uint8 images are already blended
    sample: np.ndarray | None = None  # [N, C] high-bit-depth pixels, taken before resizing spreads outliers
    selected_bands: tuple[int, ...] | None = None  # the 1-based source bands, if --bands was passed

    @property
    def is_high_bit_depth(self) -> bool:
        return self.pixels.dtype != np.uint8

    @property
    def channel_count(self) -> int:
        return 3 if self.is_color else self.pixels.shape[2]


def compute_target_size(width: int, height: int, max_size: int) -> tuple[int, int]:
    scale = min(1, max_size / min(width, height), MAX_EDGE_LENGTH / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(TOO_MANY_PIXELS_MESSAGE)


def scale_to_uint8(values: np.ndarray, white: float) -> np.ndarray:
    if values.dtype == np.uint8 and white == 255:
        return values
    return (values * np.float32(255 / white)).round().astype(np.uint8)


def blend_on_white(values: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    return values * opacity + 255 * (1 - opacity)


def expand_gray_to_rgb(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else pixels


def to_float32(values: np.ndarray, no_data: float | None) -> np.ndarray:
    """Convert to float32, with NaN in place of infinities and `no_data`."""
    if no_data is None and values.dtype == np.float32 and not np.isinf(values).any():
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        floats = values.astype(np.float32)
        if values.dtype.kind == "f":
            floats[np.isinf(floats)] = np.nan
        if no_data is not None:
            floats[values == no_data] = np.nan
    return floats


@lru_cache(maxsize=64)
def _get_sample_coordinates(height: int, width: int) -> tuple[np.ndarray, ...]:
    """Return random rows and columns, since a regular stride could alias with a pattern in the image."""
    indices = np.random.default_rng(0).choice(height * width, min(height * width, SAMPLE_PIXEL_COUNT), replace=False)
    return np.divmod(indices, width)


def _sample_pixels(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[0] * pixels.shape[1] <= PROBE_PIXEL_COUNT:
        return pixels.reshape(-1, pixels.shape[2])
    return pixels[_get_sample_coordinates(*pixels.shape[:2])]


def _resize_area(plane: np.ndarray, size: tuple[int, int], weights: np.ndarray | None = None) -> np.ndarray:
    """Resize `plane` [H, W] to `size` (width, height) by a weighted area mean in which NaN has zero weight."""
    if (missing := np.isnan(plane)).any():
        plane = np.where(missing, 0, plane)
        weights = np.where(missing, np.float32(0), np.float32(1) if weights is None else weights)
    if weights is None:
        return cv2.resize(plane, size, interpolation=cv2.INTER_AREA)
    with np.errstate(invalid="ignore", divide="ignore"):
        return _resize_area(plane * weights, size) / _resize_area(weights, size)


def _select_bands(raw: RawImage, selection: BandSelection | None) -> tuple[list[int], bool]:
    """Return the 1-based indices of the bands to keep, and whether they form an RGB or greyscale image."""
    channel_count = raw.pixels.shape[2]
    data_bands = [band + 1 for band in range(channel_count) if not raw.alpha or band != raw.alpha.channel]
    selected = expand_band_selection(selection, data_bands) if selection else data_bands
    if len(selected) > MAX_BANDS:
        raise ValueError(f"it has {len(selected):,} bands: select at most {MAX_BANDS} with --bands")
    if channel_count == 1 and max(selected) <= 3:  # greyscale is equivalent to three equal bands
        return selected, selected == [1, 2, 3] or selection in (None, (REST,))
    if max(selected) > channel_count:
        raise ValueError(f"it has {channel_count} band(s), so band {max(selected)} cannot be selected")
    is_gray = len(data_bands) == 1 and selection in (None, (REST,))
    return selected, is_gray or (raw.is_color and selected == [1, 2, 3])


def _convert_high_bit_depth(image: DecodedImage, no_data: float | None, size: tuple[int, int]) -> DecodedImage:
    pixels, opacity = image.pixels, image.opacity
    sample = to_float32(_sample_pixels(pixels), no_data)
    if opacity is not None:
        sample = sample[_sample_pixels(opacity)[:, 0] > 0]
    if pixels.shape[1::-1] != size:
        weights = None if opacity is None else opacity[..., 0]
        planes = (to_float32(plane, no_data) for plane in np.moveaxis(pixels, 2, 0))
        pixels = np.stack([_resize_area(plane, size, weights) for plane in planes], 2)
        opacity = None if weights is None else _resize_area(weights, size)[..., None]
    elif no_data is not None or pixels.dtype.kind not in "ui" or pixels.itemsize > 2:
        pixels = to_float32(pixels, no_data)
    sample = sample if sample.shape[1] == image.channel_count else sample.repeat(3, 1)
    return image._replace(pixels=np.ascontiguousarray(pixels), opacity=opacity, sample=sample)


def convert_image(raw: RawImage, max_size: int, bands: BandSelection | None = None) -> DecodedImage:
    """Select `bands` and limit the shorter edge to `max_size`. An alpha channel listed in `bands` is kept as data."""
    pixels, _, alpha, no_data = raw
    height, width, channel_count = pixels.shape
    size = compute_target_size(width, height, max_size)
    if pixels.dtype == np.uint8 and channel_count == 3 and size == (width, height) and not bands and not alpha:
        return DecodedImage(np.ascontiguousarray(pixels), min(size), None, raw.is_color)
    if pixels.dtype.kind not in "uifb":
        raise ValueError(f"its dtype is {pixels.dtype}, expected real numbers, such as magnitudes")
    is_uint8 = pixels.dtype == np.uint8
    selected, is_color = _select_bands(raw, bands)
    opacity = None
    if alpha and alpha.channel + 1 not in selected and not (pixels[..., alpha.channel] >= alpha.opaque_value).all():
        opacity = (pixels[..., alpha.channel, None].astype(np.float32) / alpha.opaque_value).clip(0, 1)
    if selected != list(range(1, channel_count + 1)):
        pixels = pixels.take([min(band, channel_count) - 1 for band in selected], 2)
    if alpha and alpha.is_premultiplied and opacity is not None:
        pixels = pixels / np.where(opacity > 0, opacity, 1)
        pixels = pixels.clip(0, 255) if is_uint8 else pixels
    image = DecodedImage(pixels, min(height, width), None, is_color, opacity, None, tuple(selected) if bands else None)
    if not is_uint8:
        return _convert_high_bit_depth(image, no_data, size)
    if opacity is not None:
        pixels = blend_on_white(pixels, opacity).round().astype(np.uint8)
    pixels = np.ascontiguousarray(pixels)
    if size != (width, height):
        from fastssl_pipelines.decoding.resize import resize_bilinear  # Numba is slow to import

        pixels = resize_bilinear(pixels, size, (width, height))
    return image._replace(pixels=expand_gray_to_rgb(pixels) if is_color else pixels, opacity=None)
