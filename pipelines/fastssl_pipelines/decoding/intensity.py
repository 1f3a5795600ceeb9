"""Scales high-bit-depth images to uint8, by dataset percentiles that are robust to outliers."""

import math
from array import array
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from fastssl_pipelines.decoding.conversion import PROBE_PIXEL_COUNT, DecodedImage, blend_on_white, expand_gray_to_rgb

CLIP_FRACTION = 0.001  # at each end of the distribution
OUTLIER_GAP = 4  # an outlier's minimum distance from the other values, as a multiple of their range
MAX_OUTLIER_FRACTION = 0.01  # a more frequent value is an outlier only if it is a conventional no-data value
MAX_OUTLIER_VALUES = 3  # distinct values at each end
MIN_DISTINCT_VALUES = 16  # with fewer, as in a drawing, gaps do not indicate outliers
DATASET_COVERAGE = 0.85  # data that covers this fraction of its nominal range keeps that range, as in a viewer
SINGLE_IMAGE_COVERAGE = 0.25  # lower, so that the contrast of one image rarely depends on its content
MIN_INTEGER_SPAN = 100  # a range at least this wide is in sensor counts
MAX_FRACTIONAL_VALUE = 2  # non-integers up to this magnitude are normalised values
MAX_OUTLIER_IMAGE_FRACTION = 0.1
IMAGE_OUTLIER_GAP = 16  # `OUTLIER_GAP` for whole images
MIN_PIXELS_PER_IMAGE = 32  # with a smaller sample, a bright spot could make the whole image an outlier
RESERVOIR_CAPACITY = 2**23

Intensity = float | tuple[float, ...]  # shared by all channels, or one for each
IntensityBounds = tuple[Intensity, Intensity]  # an `IntensityRange` as a plain tuple


def _is_no_data_value(value: float) -> bool:
    return value <= 0 or value >= 1e19 or math.log2(value + 1).is_integer() or math.log10(value + 1).is_integer()


def _remove_outliers(values: np.ndarray) -> np.ndarray:
    """Remove hot pixels and undeclared fill values, which a percentile may miss, from the sorted `values`."""
    starts = np.concatenate([[0], np.flatnonzero(np.diff(values)) + 1, [len(values)]])
    distinct = values[starts[:-1]]
    if len(distinct) < MIN_DISTINCT_VALUES:
        return values
    fractions = np.diff(starts) / len(values)
    min_gap = OUTLIER_GAP * (distinct[-1 - MAX_OUTLIER_VALUES] - distinct[MAX_OUTLIER_VALUES])

    def count_leading_outliers(distinct: np.ndarray, fractions: np.ndarray) -> int:
        count = 0
        for index in range(MAX_OUTLIER_VALUES):
            if fractions[index] > MAX_OUTLIER_FRACTION and not _is_no_data_value(distinct[index]):
                break
            if abs(distinct[index + 1] - distinct[index]) > min_gap:
                count = index + 1
        return count

    low_count, high_count = (count_leading_outliers(distinct[::step], fractions[::step]) for step in (1, -1))
    return values[starts[low_count] : starts[-1 - high_count]]


def _compute_percentiles(values: np.ndarray) -> tuple[float, float]:
    values = np.sort(values[np.isfinite(values)]).astype(np.float64)
    values = _remove_outliers(values) if len(values) else np.zeros(1)
    clip_count = int(CLIP_FRACTION * len(values))
    low, high = values[clip_count], values[-1 - clip_count]
    if low == high:  # all but a few pixels are background
        low, high = values[0], values[-1]
    return float(f"{low:.8g}"), float(f"{high:.8g}")


def _get_nominal_range(low: float, high: float) -> tuple[float, float]:
    """Return the narrowest standard range that contains [low, high]: unit floats, or 8, 10, 12 or more bits."""
    if max(-low, high) <= 1:
        return -1.0 if low < 0 else 0.0, 1.0
    bits = max(8, math.ceil(max(-low - 1, high)).bit_length() + (low < 0))
    value_count = 2.0 ** (bits + bits % 2)
    return (-value_count / 2, value_count / 2 - 1) if low < 0 else (0.0, value_count - 1)


@lru_cache(maxsize=4)
def _get_offset_and_span(bounds: IntensityBounds) -> tuple[np.ndarray, np.ndarray]:
    black, white = bounds
    return np.float32(black), np.float32(np.subtract(white, black))  # type: ignore[arg-type, return-value]


class IntensityRange(NamedTuple):
    """The values that are stored as 0 and as 255."""

    black: Intensity = 0.0
    white: Intensity = 1.0

    @classmethod
    def from_sample(cls, sample: np.ndarray, is_color: bool, min_coverage: float = DATASET_COVERAGE) -> Self:
        """Fit a range to the pixels `sample` [N, C]. Colour channels share one range, which preserves hues."""
        if is_color:
            low, high = _compute_percentiles(sample)
            black, white = _get_nominal_range(low, high)
            return cls(black, white) if low == high or high - low >= min_coverage * (white - black) else cls(low, high)
        ranges = [_compute_percentiles(channel) for channel in sample.T]
        nominal = _get_nominal_range(np.min(ranges), np.max(ranges))
        return cls(*zip(*(nominal if low == high else (low, high) for low, high in ranges), strict=True))

    def is_compatible(self, image: DecodedImage) -> bool:
        """Return False if `image` would come out blank because its units differ: counts against normalised values."""
        assert image.sample is not None
        sample = image.sample[:PROBE_PIXEL_COUNT]
        black, span = _get_offset_and_span(self)
        # Zero is the background in any units.
        is_far = ((sample < black - OUTLIER_GAP * span) | (sample > black + (OUTLIER_GAP + 1) * span)) & (sample != 0)
        if (count := np.count_nonzero(is_far)) and 2 * count > np.count_nonzero(np.abs(sample) > 0):
            return bool(sample[is_far].min() == sample[is_far].max())  # a single value is a fill value
        has_small_span = span.min() < MIN_INTEGER_SPAN
        return bool(has_small_span or (np.abs(sample) > MAX_FRACTIONAL_VALUE).any() or not (sample % 1 > 0).any())

    def to_uint8(self, image: DecodedImage) -> np.ndarray:
        """Scale `image` to uint8 [H, W, C]. No-data becomes black, and transparency white."""
        black, span = _get_offset_and_span(self)
        with np.errstate(over="ignore"):
            values = (image.pixels - black) * (255 / span)
        np.minimum(np.fmax(values, 0, out=values), 255, out=values)
        if image.opacity is not None:
            values = blend_on_white(values, image.opacity)
        pixels = np.rint(values, out=values).astype(np.uint8)
        return expand_gray_to_rgb(pixels) if image.is_color else pixels

    def to_source_values(self, pixels: np.ndarray) -> np.ndarray:
        """Invert `to_uint8`, up to clipping and rounding."""
        return np.asarray(self.black) + pixels * (np.subtract(self.white, self.black) / 255)

    def __str__(self) -> str:
        ranges = zip(np.atleast_1d(self.black), np.atleast_1d(self.white), strict=True)
        return ", ".join(f"{black:g} to {white:g}" for black, white in ranges)


class IntensityScaler:
    """Converts images to uint8 by `bounds`, or by an image's own range if `bounds` is None or incompatible."""

    def __init__(self, bounds: IntensityBounds | None, fallback_count: int = 0) -> None:
        self.intensity_range = bounds and IntensityRange(*bounds)
        self.fallback_count = fallback_count  # of the images that were scaled by their own range

    def __call__(self, image: DecodedImage) -> np.ndarray:
        if not image.is_high_bit_depth:
            return image.pixels
        if self.intensity_range and self.intensity_range.is_compatible(image):
            return self.intensity_range.to_uint8(image)
        self.fallback_count += 1
        assert image.sample is not None
        sample = image.sample[:PROBE_PIXEL_COUNT]
        return IntensityRange.from_sample(sample, image.is_color, SINGLE_IMAGE_COVERAGE).to_uint8(image)

    def get_warnings(self) -> list[str]:
        bounds, count = self.intensity_range, self.fallback_count
        cause = f"they are far outside the range {bounds}" if bounds else "the model has no intensity range"
        return [f"{count:,} high-bit-depth image(s) were scaled individually, since {cause}"] if count else []


class PixelReservoir:
    """A uniform sample of the pixels of any number of images, in bounded memory."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._pixel_counts = array("i")  # for each image
        self._value_count = 0
        self._keep_probability = 1.0
        self._rng = np.random.default_rng(0)

    def add_sample(self, sample: np.ndarray) -> None:
        probability = self._keep_probability
        part = sample[self._rng.random(len(sample)) < probability] if probability < 1 else sample.copy()
        if part.size or not self._parts:
            self._parts.append(part)
            self._pixel_counts.append(len(part))
        self._value_count += part.size
        if self._value_count > RESERVOIR_CAPACITY:
            self._drop_half()

    def _drop_half(self) -> None:
        image_ids = np.arange(len(self._pixel_counts)).repeat(self._pixel_counts)
        keep_mask = self._rng.random(len(image_ids)) < 0.5
        self._parts = [np.concatenate(self._parts)[keep_mask]]
        self._pixel_counts = array("i", np.unique_counts(image_ids[keep_mask]).counts)
        self._value_count = self._parts[0].size
        self._keep_probability /= 2

    def get_sample(self) -> np.ndarray:
        """Return pixels [N, C], excluding images that are outliers as a whole, such as one in other units."""
        pixels = np.concatenate(self._parts)
        counts = np.array([count for count in self._pixel_counts if count])
        if not len(counts) or np.median(counts) < MIN_PIXELS_PER_IMAGE:
            return pixels
        starts = counts.cumsum() - counts
        lows, highs = (np.nan_to_num(extreme.reduceat(pixels, starts)).astype(float) for extreme in (np.fmin, np.fmax))
        low = np.quantile(lows, MAX_OUTLIER_IMAGE_FRACTION, 0, method="lower")
        high = np.quantile(highs, 1 - MAX_OUTLIER_IMAGE_FRACTION, 0, method="higher")
        min_gap = np.where(high > low, IMAGE_OUTLIER_GAP * (high - low), np.inf)
        outlier_counts = np.add.reduceat(((pixels < low - min_gap) | (pixels > high + min_gap)).mean(1), starts)
        return pixels[(2 * outlier_counts <= counts).repeat(counts)]
