"""Decodes segmentation masks without the colour management and scaling that would change their values."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import UnidentifiedImageError

from fastssl_pipelines.decoding.formats import pillow
from fastssl_pipelines.decoding.images import HEADER_BYTES, is_pillow_format, open_images
from fastssl_pipelines.decoding.orientation import TRANSPOSED, apply_orientation

COLOR_FLAG = 1 << 40  # a mask value with this bit is a colour 0xRRGGBB that is not grey
GRAY_MULTIPLIER = 0x010101
SMOOTHNESS_KERNEL = np.ones((5, 5), np.uint8)
MAX_SMOOTH_RANGE = 20  # of the values within SMOOTHNESS_KERNEL, in each channel
VALUE_STATISTICS = np.dtype([(name, "i8") for name in ("value", "pixels", "smooth_pixels", "runs", "masks")])


class RawMask(NamedTuple):
    pixels: np.ndarray  # integers [H, W, 1], or uint8 RGB [H, W, 3]
    palette: np.ndarray | None = None  # the mask value of each index, if `pixels` are palette indices
    is_lossy: bool = False
    has_orientation: bool = False  # whether the file had an EXIF orientation of its own


class ImageGeometry(NamedTuple):
    shape: tuple[int, int]  # (height, width) as displayed
    orientation: object = 1
    page_count: int = 1
    band_shapes: tuple[tuple[int, int], ...] = ()  # of its band files, which are all resized to `shape`
    affine: np.ndarray | None = None  # of a volume


def _is_pillow_file(payload: str | bytes) -> bool:
    if isinstance(payload, bytes):
        return is_pillow_format(payload[:HEADER_BYTES])
    with Path(payload).open("rb") as file:
        return is_pillow_format(file.read(HEADER_BYTES))


def _read_bytes(payload: str | bytes) -> bytes:
    return payload if isinstance(payload, bytes) else Path(payload).read_bytes()


def read_image_geometry(payload: str | bytes, axes: str | None) -> ImageGeometry:
    """Read an image's size and orientation, from its header if the format allows that."""
    if _is_pillow_file(payload):
        image = pillow.open_image(data := _read_bytes(payload))
        has_no_exif = image.format == "PNG" and b"eXIf" not in data and not image.info.keys() & pillow.PNG_EXIF_KEYS
        orientation = 1 if has_no_exif else pillow.read_orientation(image)
        return ImageGeometry(image.size if orientation in TRANSPOSED else image.size[::-1], orientation)
    with open_images(payload, axes) as (pages, _):
        page = next(pages)
        return ImageGeometry((page.height, page.width), page_count=1 + sum(1 for _ in pages), affine=page.affine)


def pack_values(pixels: np.ndarray) -> np.ndarray:
    """Convert `pixels` [..., 1 or 3] to mask values [...]. A grey colour has the value of its channels."""
    if pixels.shape[-1] == 1:
        return pixels[..., 0]
    return _flag_colors(_pack_rgb(pixels))


def _pack_rgb(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0].astype(np.int32) << 16 | pixels[..., 1].astype(np.int32) << 8 | pixels[..., 2]


def _flag_colors(rgb: np.ndarray) -> np.ndarray:
    rgb = rgb.astype(np.int64)
    return np.where(rgb == (rgb & 255) * GRAY_MULTIPLIER, rgb & 255, rgb | COLOR_FLAG)


def unpack_colors(values: np.ndarray) -> np.ndarray:
    """Return the RGB channels [N, 3] of 8-bit mask `values` [N]."""
    return np.where(values[:, None] >= COLOR_FLAG, values[:, None] >> (16, 8, 0) & 255, values[:, None])


def _apply_alpha(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return `alpha` [H, W, 1] if `pixels` are all white or all black, or else `pixels` with 0 where transparent."""
    is_uniform = alpha.min() == alpha.max()
    if (pixels == 255).all() or not (is_uniform or pixels.any()):
        return alpha
    if is_uniform:
        return pixels
    # Each class may have its own opacity, so the threshold for antialiased edges is half of the lowest.
    gradient = cv2.morphologyEx(alpha.astype(np.float32), cv2.MORPH_GRADIENT, SMOOTHNESS_KERNEL)
    opacities = alpha[(gradient[..., None] == 0) & (alpha > 0)]
    return pixels * (alpha > opacities.min(initial=alpha.max()) // 2)


def _normalize_pixels(pixels: np.ndarray, has_alpha: bool) -> np.ndarray:
    """Return `pixels` [H, W, C] in the form of `RawMask.pixels`. Transparent pixels become 0, and NaN becomes -1."""
    if has_alpha:
        pixels = _apply_alpha(pixels[..., :-1], pixels[..., -1:])
    if pixels.shape[2] > 1 and (pixels[..., 1:] == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, nan=-1, posinf=-1, neginf=-1).astype(np.float64)
        if (pixels % 1).any():
            raise ValueError("it has fractional values, expected class indices")
    if pixels.dtype != np.uint8:
        is_uint8 = pixels.min() >= 0 and pixels.max() <= 255
        pixels = pixels.astype(np.uint8) if is_uint8 else pixels.astype(np.int64).clip(-(2**31), 2**32)
    if pixels.shape[2] != 1 and (pixels.shape[2] != 3 or pixels.dtype != np.uint8):
        raise ValueError(f"it has {pixels.shape[2]} channels, expected 1 channel or 8-bit RGB")
    return np.ascontiguousarray(pixels)


def _decode_pillow_mask(data: bytes) -> RawMask:
    image = pillow.open_image(data)
    orientation, palette = pillow.read_orientation(image), None
    is_lossy = image.format in ("JPEG", "MPO", "AVIF", "HEIF") or (image.format == "WEBP" and b"VP8L" not in data)
    if image.mode == "P":
        colors = np.zeros(3 * 256, np.uint8)
        entries = image.getpalette() or []
        colors[: len(entries)] = entries
        palette = pack_values(colors.reshape(-1, 3))
    elif image.mode in ("1", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    pixels = _normalize_pixels(np.atleast_3d(np.asarray(image)), image.mode in ("LA", "RGBA"))
    return RawMask(apply_orientation(pixels, orientation), palette, is_lossy, orientation != 1)


def iter_mask_pages(payload: str | bytes, image_affine: np.ndarray | None = None) -> Iterator[RawMask]:
    if _is_pillow_file(payload):
        try:
            yield _decode_pillow_mask(_read_bytes(payload))
        except UnidentifiedImageError:
            raise ValueError("it is empty, corrupt or in an unsupported format") from None
        return
    with open_images(payload, default_affine=image_affine) as (pages, _):
        for raw in (page.read_all() for page in pages):
            yield RawMask(_normalize_pixels(raw.pixels, raw.alpha is not None))


def merge_statistics(table: np.ndarray) -> np.ndarray:
    """Sum the rows of a VALUE_STATISTICS `table` that have equal values. The result is sorted by value."""
    values, inverse = np.unique(table["value"], return_inverse=True)
    merged = np.zeros(len(values), VALUE_STATISTICS)
    for name in ("pixels", "smooth_pixels", "runs", "masks"):
        merged[name] = np.bincount(inverse, table[name], len(values))
    merged["value"] = values
    return merged


def compute_statistics(pixels: np.ndarray) -> np.ndarray:
    """Return a VALUE_STATISTICS row for each value in `pixels`. It works on runs, which are far fewer than pixels."""
    is_color = pixels.shape[2] == 3
    flat = (_pack_rgb(pixels) if is_color else pixels).ravel()
    is_smooth = np.ones(len(flat), bool)
    if pixels.dtype == np.uint8:
        is_rough = np.atleast_3d(cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, SMOOTHNESS_KERNEL)) > MAX_SMOOTH_RANGE
        is_smooth = ~(is_rough[..., 0] | is_rough[..., 1] | is_rough[..., 2] if is_color else is_rough).ravel()
    is_run_start = np.r_[True, flat[1:] != flat[:-1]]
    starts = np.flatnonzero(is_run_start | np.r_[True, is_smooth[1:] != is_smooth[:-1]])
    table = np.zeros(len(starts), VALUE_STATISTICS)
    table["value"] = _flag_colors(flat[starts]) if is_color else flat[starts]
    table["pixels"] = np.diff(starts, append=len(flat))
    table["smooth_pixels"], table["runs"] = table["pixels"] * is_smooth[starts], is_run_start[starts]
    table = merge_statistics(table)
    table["masks"] = 1
    return table
