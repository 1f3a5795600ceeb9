"""TIFF, GeoTIFF, OME-TIFF and whole-slide images, decoded with tifffile. Each page or slice is one image."""

import itertools
import math
from collections.abc import Iterator
from functools import cache, partial
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from fastssl_pipelines.decoding import icc
from fastssl_pipelines.decoding.axes import MAX_TYPICAL_CHANNELS
from fastssl_pipelines.decoding.conversion import AlphaChannel, RawImage, scale_to_uint8
from fastssl_pipelines.decoding.formats.tiff_windows import ArrayIndex, create_series_reader
from fastssl_pipelines.decoding.orientation import apply_orientation
from fastssl_pipelines.decoding.tiling import WindowedImage

CHANNEL_AXES = "CES"  # tifffile's codes for channels, wavelengths and samples
AUXILIARY_SERIES = ("thumbnail", "label", "macro", "overview", "map")
JPEG_COMPRESSIONS = (7, 33003, 33007, 34892)  # the second is Aperio's JPEG 2000
ORIENTATION_TAG, ICC_PROFILE_TAG, GDAL_NO_DATA_TAG = 274, 34675, 42113
SUPPORTED_PHOTOMETRICS = (
    *(PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED),
    *(PHOTOMETRIC.MASK, PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW),
)


def _find_alpha_channel(page: Any, pixels: np.ndarray, white: float) -> AlphaChannel | None:
    if pixels.shape[2] == page.samplesperpixel > len(page.extrasamples):
        for channel, sample_type in enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples)):
            if sample_type in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA):
                opaque_value = 255 if pixels[..., channel].max() == 255 else white  # GDAL writes 255 at any bit depth
                return AlphaChannel(channel, opaque_value, sample_type == EXTRASAMPLE.ASSOCALPHA)
    return None


def _read_no_data(page: Any) -> float | None:
    try:
        return float(page.tags.valueof(GDAL_NO_DATA_TAG).replace(",", "."))
    except (AttributeError, ValueError):
        return None


def _convert_to_rgb(page: Any, raw: RawImage, white: float) -> RawImage:
    """Convert palette indices or CMYK to uint8 RGB."""
    pixels, _, alpha, _ = raw
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = page.colormap.T
        rgb = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8).take(pixels[..., 0], 0)
    else:
        image = Image.frombytes("CMYK", pixels.shape[1::-1], scale_to_uint8(pixels[..., :4], white).tobytes())
        transform = icc.get_srgb_transform(page.tags.valueof(ICC_PROFILE_TAG), "CMYK")
        rgb = np.asarray(transform.apply(image) if transform else image.convert("RGB"))
    if not alpha:
        return RawImage(rgb, True)
    opacity = scale_to_uint8(pixels[..., alpha.channel], alpha.opaque_value)
    return RawImage(np.dstack([rgb, opacity]), True, AlphaChannel(3, 255))


def _apply_color_tags(page: Any, pixels: np.ndarray) -> RawImage:
    """Interpret the samples `pixels` [H, W, C] of `page`."""
    photometric = page.photometric
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
    white = 1 if pixels.dtype.kind == "f" else 2 ** (bits - (pixels.dtype.kind == "i")) - 1
    no_data = _read_no_data(page)
    has_palette = photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and pixels.shape[2] <= 2
    pixels = pixels.astype(np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("="), copy=False)
    if bits < 8 and not has_palette:
        pixels = (np.arange(white + 1) * 255 / white).round().astype(np.uint8)[pixels]
        white, no_data = 255, None
    alpha = _find_alpha_channel(page, pixels, white)
    if photometric == PHOTOMETRIC.MINISWHITE:
        max_value = -1 if pixels.dtype.kind == "i" else white
        stored, pixels = pixels, max_value - pixels
        no_data = None if no_data is None else max_value - no_data
        if alpha:
            pixels[..., alpha.channel] = stored[..., alpha.channel]
    is_color = photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and pixels.shape[2] >= 3
    raw = RawImage(pixels, is_color, alpha, no_data)
    if has_palette or (photometric == PHOTOMETRIC.SEPARATED and page.samplesperpixel - len(page.extrasamples) == 4):
        raw = _convert_to_rgb(page, raw, white)
    return icc.convert_to_srgb(raw, page.tags.valueof(ICC_PROFILE_TAG), white)


def _resolve_axes(series: Any, requested: str | None) -> str:
    """Return the axes in tifffile's codes. `requested` (--axes) applies only if the series is not a single page."""
    axes, shape = series.axes, series.shape
    if requested and len(requested) == len(axes) and set(axes) - set("YXS"):
        return requested.translate(str.maketrans("NHW", "QYX"))
    # tifffile saves an array [H, W, 13] as H narrow pages, with the shape in its metadata.
    if axes.endswith("QYX") and shape[-1] <= MAX_TYPICAL_CHANNELS:
        height, width, channel_count = shape[-3:]
        if height == width > channel_count or min(height, width) >= 4 * channel_count:
            return axes.removesuffix("QYX") + "YXC"
    return axes


def _needs_libtiff(page: Any) -> bool:
    """tifffile does not convert YCbCr, Lab and similar colour spaces to RGB, except through its JPEG decoder."""
    if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and page.compression in JPEG_COMPRESSIONS:
        return page.planarconfig != PLANARCONFIG.CONTIG
    return page.photometric not in SUPPORTED_PHOTOMETRICS or page.compression == COMPRESSION.OJPEG


def _open_with_libtiff(page: Any) -> WindowedImage:
    keyframe = page.keyframe
    shape = keyframe.imagelength, keyframe.imagewidth

    @cache
    def decode_page() -> np.ndarray:
        page.parent.filehandle.seek(0)
        return imagecodecs.tiff_decode(page.parent.filehandle.read(), page.index, asrgb=True)

    return WindowedImage(*shape, 4, lambda *window: RawImage.with_last_alpha(decode_page()[window], 255), shape)


def _is_truncated(page: Any) -> bool:
    """Check the file size, since tifffile and some codecs would silently pad a truncated page."""
    keyframe = page.keyframe
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    missing_bytes = max(ends, default=0) - page.parent.filehandle.size
    # Some writers count the last strip as a full one.
    has_raw_strips = keyframe.compression == COMPRESSION.NONE and not keyframe.is_tiled
    overcount = max(0, sum(page.databytecounts) - keyframe.nbytes) if has_raw_strips else 0
    return missing_bytes > overcount


def _iter_series_images(series: Any, requested: str | None, mask: Any) -> Iterator[WindowedImage]:
    page = series.keyframe
    # Contiguous pixel data needs no check, because a short read raises.
    if series.dataoffset is None and any(map(_is_truncated, filter(None, series))):
        raise ValueError("it is truncated")
    if _needs_libtiff(page):
        yield from map(_open_with_libtiff, series)
        return
    axes = _resolve_axes(series, requested)
    if axes.count("Y") != 1 or axes.count("X") != 1:
        raise ValueError(f"its axes are {axes}, expected one Y and one X")
    read, block_shape = create_series_reader(series, axes)
    read_mask = create_series_reader(mask, "YX")[0] if mask else None
    height, width = (series.shape[axes.index(axis)] for axis in "YX")
    image_axes = [axis for axis in axes if axis in "YX" + CHANNEL_AXES]
    axis_indices: list[Any] = [
        [slice(None)] if axis in image_axes else range(size) for axis, size in zip(axes, series.shape, strict=True)
    ]

    def read_window(index: ArrayIndex, rows: slice, columns: slice) -> RawImage:
        values = read(tuple({"Y": rows, "X": columns}.get(axis, part) for axis, part in zip(axes, index, strict=True)))
        values = np.moveaxis(values, [image_axes.index("Y"), image_axes.index("X")], [0, 1])
        pixels, is_color, alpha, no_data = _apply_color_tags(page, values.reshape(*values.shape[:2], -1))
        if read_mask and not alpha:
            alpha = AlphaChannel(pixels.shape[2], 1)
            pixels = np.dstack([pixels, (read_mask((rows, columns)) > 0).astype(pixels.dtype)])
        return RawImage(apply_orientation(pixels, page.tags.valueof(ORIENTATION_TAG)), is_color, alpha, no_data)

    bytes_per_pixel = series.nbytes // (height * width * math.prod(map(len, axis_indices)))
    for index in itertools.product(*axis_indices):
        yield WindowedImage(height, width, bytes_per_pixel, partial(read_window, index), block_shape)


def iter_images(file: IO[bytes], axes: str | None) -> Iterator[WindowedImage]:
    """Yield the images, except thumbnails, overviews and slide labels. They are readable while `file` is open."""
    tiff = tifffile.TiffFile(file, _multifile=False)  # other files that an OME-TIFF refers to are read separately
    masks = {series.shape: series for series in tiff.series if series.keyframe.is_mask}
    images = [series for series in tiff.series if not series.keyframe.is_mask] or tiff.series
    full_size = [series for series in images if not series.keyframe.is_reduced]
    for series in [series for series in full_size if series.name.lower() not in AUXILIARY_SERIES] or images[:1]:
        keyframe = series.keyframe
        mask = (
            masks.get((keyframe.imagelength, keyframe.imagewidth))
            if not keyframe.is_mask and len(series) == 1
            else None
        )
        yield from _iter_series_images(series, axes, mask)
