"""Thumbnail signatures, and the test of whether two belong to near-duplicates.

Resizing and recompression can move an embedding further than a second photo of the subject does, but they change a
thumbnail by a bounded amount. Distinct images differ by more, in luma or chroma, overall or in one cell.
"""

from typing import NamedTuple

import cv2
import numpy as np

THUMBNAIL_SIZE = 16
SIGNATURE_SIZE = 3 * THUMBNAIL_SIZE**2 + 1
# RGB to luma, Cb and Cr, as in JPEG.
YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
# The largest RMS luma error of a copy's thumbnail, by the shorter edge of the smaller image.
IMAGE_SIZES = (16, 32, 64, 128, 255)
LUMA_TOLERANCES = (14.0, 7.5, 3.6, 2.2, 1.6)
MAX_RELATIVE_ERROR = 0.6  # RMS error over the thumbnail's standard deviation
MIN_CONTRAST = 0.5  # a thumbnail with a lower standard deviation is blank, and matches nothing
MAX_GAIN = 1.25
MAX_BRIGHTNESS_SHIFT = 25
BACKGROUND_TOLERANCE = 12
MIN_BACKGROUND_FRACTION = 0.7
MAX_NOISE_AUTOCORRELATION = 0.4
MIN_NOISE_CORRELATION = 0.6  # about ten standard deviations above that of independent noise


def compute_signatures(images: np.ndarray) -> np.ndarray:
    """Return uint8 [N, SIGNATURE_SIZE] for uint8 [N, H, W, C]: a 3-channel thumbnail, then min(H, W, 255)."""
    image_count, height, width, channel_count = images.shape
    # Cells end at image boundaries, so one call resizes the whole stack. INTER_AREA accepts at most four channels.
    stack = images.reshape(-1, width, channel_count)
    shape = THUMBNAIL_SIZE, image_count * THUMBNAIL_SIZE
    chunks = (stack[..., start : start + 4] for start in range(0, channel_count, 4))
    thumbnails = np.dstack([cv2.resize(chunk, shape, interpolation=cv2.INTER_AREA) for chunk in chunks])
    if channel_count != 3:  # each thumbnail channel is the mean of a third of the channels
        thumbnails = thumbnails.repeat(3, 2).reshape(-1, 3, channel_count).mean(2).round()
    signatures = np.empty((image_count, SIGNATURE_SIZE), np.uint8)
    signatures[:, :-1] = thumbnails.reshape(image_count, -1)
    signatures[:, -1] = min(height, width, 255)
    return signatures


def compute_signature(pixels: np.ndarray) -> np.ndarray:
    """Return the signature of one uint8 [H, W, C] image."""
    return compute_signatures(pixels[None])[0]


def _compute_rms(planes: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ni,ni->n", planes, planes) / planes.shape[1])[:, None]


class Thumbnails(NamedTuple):
    """YCbCr planes as float32 [N, THUMBNAIL_SIZE ** 2], and luma statistics as [N, 1]."""

    luma: np.ndarray  # without its mean
    blue: np.ndarray
    red: np.ndarray
    mean: np.ndarray
    contrast: np.ndarray  # the standard deviation

    @classmethod
    def from_signatures(cls, signatures: np.ndarray) -> "Thumbnails":
        pixels = signatures[:, :-1].astype(np.float32).reshape(-1, 3)
        luma, blue, red = (YCBCR @ pixels.T).reshape(3, len(signatures), -1)
        mean = luma.mean(1, keepdims=True)
        luma -= mean
        return cls(luma, blue, red, mean, _compute_rms(luma).clip(1e-3))

    def select(self, mask: np.ndarray) -> "Thumbnails":
        return Thumbnails(*(values[mask] for values in self))


def _compute_local_range(planes: np.ndarray) -> np.ndarray:
    """Return the maximum minus the minimum of each cell's 3 x 3 neighborhood, for [N, THUMBNAIL_SIZE ** 2]."""
    # The padding separates the thumbnails, so that OpenCV filters all of them in one call.
    padded = np.pad(planes.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE), [(0, 0), (1, 1), (0, 0)], "edge")
    strip = cv2.transpose(padded.reshape(-1, THUMBNAIL_SIZE))  # its filters are fastest on long rows
    ranges = cv2.transpose(cv2.morphologyEx(strip, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)))
    return ranges.reshape(padded.shape)[:, 1:-1].reshape(planes.shape)


def _compute_shared_edges(first_planes: np.ndarray, second_planes: np.ndarray) -> np.ndarray:
    return np.minimum(_compute_local_range(first_planes), _compute_local_range(second_planes))


def _compute_gain(first: Thumbnails, second: Thumbnails) -> np.ndarray:
    return (first.contrast / second.contrast).clip(1 / MAX_GAIN, MAX_GAIN)


def _match_luma(first: Thumbnails, second: Thumbnails, tolerance: np.ndarray) -> np.ndarray:
    """Match pairs whose luma error is within `tolerance` [N, 1], after a slight change of brightness."""
    contrast = np.minimum(first.contrast, second.contrast)
    error = abs(first.luma - _compute_gain(first, second) * second.luma)
    rms_error = _compute_rms(error)
    is_match = (rms_error < np.minimum(tolerance + 0.02 * contrast, MAX_RELATIVE_ERROR * contrast))[:, 0]
    if is_match.any():
        # A copy's error is spread evenly or follows edges that both images have. A distinct object's does neither.
        edges = _compute_shared_edges(first.luma[is_match], second.luma[is_match])
        limit = 1.5 + 4 * rms_error[is_match] + tolerance[is_match] * np.minimum(edges / 35, 4)
        is_match[is_match] = (error[is_match] < limit).all(1)
    return is_match


def _match_chroma(first: Thumbnails, second: Thumbnails, tolerance: np.ndarray) -> np.ndarray:
    """JPEG subsamples chroma and quantizes it coarsely, so the main limits apply to blocks of 2 x 2 cells."""
    gain = _compute_gain(first, second)
    is_match = np.ones(len(gain), bool)
    for first_plane, second_plane in ((first.blue, second.blue), (first.red, second.red)):
        error = first_plane - gain * second_plane
        edge_limit = tolerance / 14 * _compute_shared_edges(first_plane, second_plane)
        is_match &= (abs(error) < 2 + tolerance**2 / 2 + 4 * _compute_rms(error) + edge_limit).all(1)
        pooled_error = abs(_pool_cells(error))
        rms_error = _compute_rms(pooled_error)
        is_match &= (pooled_error < 2 + 2 * tolerance + 2.5 * rms_error + _pool_cells(edge_limit)).all(1)
        is_match &= (rms_error < 1 + 2.2 * tolerance)[:, 0]
        is_match &= abs(error.mean(1)) < 4 + tolerance[:, 0] / 3
    # A grayscale copy has no chroma, so its luma must match without a change of brightness.
    is_gray = np.minimum(*(_compute_rms(image.blue) + _compute_rms(image.red) for image in (first, second))) < 0.5
    is_gray_copy = is_gray & (abs(gain - 1) < 0.03) & (abs(first.mean - second.mean) < 1)
    return is_match | is_gray_copy[:, 0]


def _is_noise_like(thumbnails: Thumbnails) -> np.ndarray:
    """Return whether luma is dense and nearly uncorrelated between neighboring cells."""
    values = thumbnails.luma / thumbnails.contrast
    is_noise_like = abs(values).mean(1) > 0.7  # 0.8 for Gaussian noise
    for lag in (1, 2, THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE):
        autocorrelation = np.einsum("ni,ni->n", values[:, lag:], values[:, :-lag]) / (values.shape[1] - lag)
        is_noise_like &= abs(autocorrelation) < MAX_NOISE_AUTOCORRELATION
    return is_noise_like


def _match_noise(first: Thumbnails, second: Thumbnails) -> np.ndarray:
    """Match noise-like pairs, which compression and resizing change most, and which never correlate by chance."""
    is_match = _is_noise_like(first)
    if not is_match.any():
        return is_match
    first, second = first.select(is_match), second.select(is_match)
    error = first.luma / first.contrast - second.luma / second.contrast
    is_correlated = 1 - _compute_rms(error)[:, 0] ** 2 / 2 > MIN_NOISE_CORRELATION
    is_spread_evenly = abs(error).max(1) < 8 * np.median(abs(error), 1)
    color_shift = abs((first.blue - second.blue).mean(1)) + abs((first.red - second.red).mean(1))
    is_match[is_match] = is_correlated & is_spread_evenly & (color_shift < 8)
    return is_match


def match_signatures(first_signatures: np.ndarray, second_signatures: np.ndarray) -> np.ndarray:
    """Return whether each pair of rows is a near-duplicate."""
    image_sizes = np.minimum(first_signatures[:, -1:], second_signatures[:, -1:])
    tolerance = np.interp(image_sizes, IMAGE_SIZES, LUMA_TOLERANCES).astype(np.float32)
    first, second = Thumbnails.from_signatures(first_signatures), Thumbnails.from_signatures(second_signatures)
    has_contrast = np.minimum(first.contrast, second.contrast) > MIN_CONTRAST
    is_comparable = has_contrast & (abs(first.mean - second.mean) < MAX_BRIGHTNESS_SHIFT)
    is_match = _match_luma(first, second, tolerance)
    if is_match.any():
        is_match[is_match] = _match_chroma(first.select(is_match), second.select(is_match), tolerance[is_match])
    return is_comparable[:, 0] & (is_match | _match_noise(first, second))


def match_backgrounds(signatures: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return whether each row's thumbnail equals that of `reference` in MIN_BACKGROUND_FRACTION of its values."""
    differences = abs(signatures[:, :-1].astype(np.int16) - reference[:-1])
    return (differences <= BACKGROUND_TOLERANCE).mean(1) >= MIN_BACKGROUND_FRACTION


def _pool_cells(planes: np.ndarray) -> np.ndarray:
    pooled = cv2.resize(planes.reshape(-1, THUMBNAIL_SIZE), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return pooled.reshape(len(planes), -1)
