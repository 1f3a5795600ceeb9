"""Windowed reading and tiling of large images."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import batched
from typing import NamedTuple, Self

import numpy as np

from fastssl_pipelines.decoding.conversion import MAX_PIXELS, RawImage, to_float32

MAX_FULL_READ_BYTES = 2**31
WINDOW_BYTES = 2**26
MIN_VALID_FRACTION = 0.05  # a tile with fewer valid pixels is empty
# The background of a whole-slide image is bright, and varies only by noise and dust.
MIN_BACKGROUND_INTENSITY = 200
BACKGROUND_TOLERANCE = 10
MAX_FOREGROUND_FRACTION = 0.01


class WindowedImage(NamedTuple):
    """An image that is decoded on demand, one window at a time."""

    height: int
    width: int
    bytes_per_pixel: int
    read_window: Callable[[slice, slice], RawImage]  # takes rows and columns
    block_shape: tuple[int, int] = (1, 1)  # the file's unit of compression, which can only be decoded in full
    affine: np.ndarray | None = None  # set for a slice of a volume: the volume's voxel-to-world matrix

    @classmethod
    def from_raw(cls, raw: RawImage) -> Self:
        height, width, channel_count = raw.pixels.shape
        bytes_per_pixel = channel_count * raw.pixels.itemsize
        return cls(height, width, bytes_per_pixel, lambda rows, columns: raw._replace(pixels=raw.pixels[rows, columns]))

    def read_all(self) -> RawImage:
        pixel_count = self.height * self.width
        if pixel_count > MAX_PIXELS or pixel_count * self.bytes_per_pixel > MAX_FULL_READ_BYTES:
            raise ValueError(f"its size, {self.width:,} x {self.height:,} px, is too large to read: pass --tile")
        return self.read_window(slice(0, self.height), slice(0, self.width))


def _compute_tile_spans(length: int, tile_size: int) -> list[slice]:
    """Cover `length` with full-size tiles. The last one overlaps its predecessor, if necessary."""
    starts = [*range(0, length - tile_size, tile_size), max(0, length - tile_size)]
    return [slice(start, min(start + tile_size, length)) for start in starts]


def _group_spans(spans: list[slice], count: int) -> Iterator[tuple[slice, tuple[slice, ...]]]:
    """Yield groups of `count` consecutive spans, each preceded by the span that covers the group."""
    for group in batched(spans, count):
        yield slice(group[0].start, group[-1].stop), group


def _check_block_size(image: WindowedImage) -> None:
    if math.prod(image.block_shape) * image.bytes_per_pixel > MAX_FULL_READ_BYTES:
        raise ValueError("its compressed blocks are too large to decode: save it as a tiled TIFF")


def cache_row_ranges(image: WindowedImage) -> WindowedImage:
    """Keep the last whole rows of blocks that were decoded, for windows that are read in row-major order."""
    block_height = image.block_shape[0]

    @lru_cache(maxsize=1)
    def read_rows(top: int, bottom: int) -> RawImage:
        _check_block_size(image)
        return image.read_window(slice(top, bottom), slice(0, image.width))

    def read_window(rows: slice, columns: slice) -> RawImage:
        top = rows.start - rows.start % block_height
        strip = read_rows(top, min(image.height, rows.stop + -rows.stop % block_height))
        return strip._replace(pixels=strip.pixels[rows.start - top : rows.stop - top, columns])

    return image._replace(read_window=read_window)


def iter_tiles(image: WindowedImage, tile_size: int) -> Iterator[tuple[int, int, RawImage]]:
    """Yield (left, top, tile). Tiles are cut from larger windows, so that few compressed blocks are decoded twice."""
    _check_block_size(image)
    block_height, block_width = image.block_shape
    tiles_per_window = max(1, WINDOW_BYTES // (tile_size * tile_size * image.bytes_per_pixel))
    column_count = max(math.isqrt(tiles_per_window), min(tiles_per_window, -(-block_width // tile_size)))
    row_count = tiles_per_window // column_count
    if block_height >= tile_size * row_count:  # otherwise every window would decode the block again
        row_count, column_count = -(-block_height // tile_size), max(column_count, -(-block_width // tile_size))
    for rows, row_spans in _group_spans(_compute_tile_spans(image.height, tile_size), row_count):
        for columns, column_spans in _group_spans(_compute_tile_spans(image.width, tile_size), column_count):
            window = image.read_window(rows, columns)
            for y in row_spans:
                strip = window.pixels[y.start - rows.start : y.stop - rows.start]
                for x in column_spans:
                    pixels = strip[:, x.start - columns.start : x.stop - columns.start]
                    yield x.start, y.start, window._replace(pixels=pixels.copy())  # a view would keep the window alive


def _is_slide_background(pixels: np.ndarray) -> bool:
    step = 1 + min(pixels.shape[:2]) // 64
    sample = pixels[::step, ::step].reshape(-1, pixels.shape[2])
    if sample.mean() < MIN_BACKGROUND_INTENSITY:
        return False
    return bool((np.abs(sample - np.median(sample, 0)) > BACKGROUND_TOLERANCE).any(1).mean() < MAX_FOREGROUND_FRACTION)


def is_empty_tile(tile: RawImage) -> bool:
    """Whether `tile` is constant, almost entirely no-data or transparent, or the background of a slide."""
    pixels, is_color, alpha, no_data = tile
    is_missing = np.zeros(pixels.shape[:2], bool)
    if alpha:
        is_missing = pixels[..., alpha.channel] == 0
        pixels = np.delete(pixels, alpha.channel, 2)
    if pixels.min() == pixels.max():
        return True
    can_have_no_data = no_data is not None or pixels.dtype.kind == "f"
    if can_have_no_data and (is_no_data := np.isnan(to_float32(pixels, no_data))).any():
        is_missing |= is_no_data.all(2)
    if is_missing.mean() > 1 - MIN_VALID_FRACTION:
        return True
    return is_color and pixels.dtype == np.uint8 and _is_slide_background(pixels)
