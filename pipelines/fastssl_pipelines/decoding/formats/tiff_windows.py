"""Reads windows of a TIFF series, in memory that does not depend on the file size."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from fastssl_pipelines.decoding.decoder_warnings import reject_padding
from fastssl_pipelines.decoding.tiling import MAX_FULL_READ_BYTES, WINDOW_BYTES
from fastssl_pipelines.utils.threads import get_core_count, map_in_threads

PIXELS_PER_TASK = 2**18  # the unit of work for a decoding thread

ArrayIndex = tuple[int | slice, ...]


def _read_page_window(page: Any, rows: slice, columns: slice) -> np.ndarray:
    """Return [planes, depth, rows, columns, samples], decoding only the tiles or strips that overlap the window."""
    key = page.keyframe
    planes, depth, height, width, samples = key.shaped
    out = np.full((planes, depth, rows.stop - rows.start, columns.stop - columns.start, samples), key.nodata, key.dtype)
    block_height, block_width = _get_block_shape(key)
    grid = np.arange(math.prod(key.chunked)).reshape(-1, -(-height // block_height), -(-width // block_width))
    grid_rows = slice(rows.start // block_height, -(-rows.stop // block_height))
    grid_columns = slice(columns.start // block_width, -(-columns.stop // block_width))
    file = page.parent.filehandle
    decode = partial(key.decode, jpegtables=page.jpegtables, jpegheader=key.jpegheader)

    def read_blocks() -> Iterator[tuple[bytes, int]]:
        for index in grid[:, grid_rows, grid_columns].ravel().tolist():
            if page.databytecounts[index] and page.dataoffsets[index]:  # a sparse file omits empty blocks
                file.seek(page.dataoffsets[index])
                yield file.read(page.databytecounts[index]), index

    @reject_padding()
    def decode_blocks(blocks: tuple[tuple[bytes, int], ...]) -> None:
        for block, (plane, z, top, left, _), _ in itertools.starmap(decode, blocks):
            y, x = top - rows.start, left - columns.start
            block = block[:, max(0, -y) : rows.stop - top, max(0, -x) : columns.stop - left]
            target = out[plane, z:, max(0, y) :, max(0, x) :]
            target[: len(block), : block.shape[1], : block.shape[2]] = block[: len(target)]

    tasks = itertools.batched(read_blocks(), max(1, PIXELS_PER_TASK // (block_height * block_width)))
    for _ in map_in_threads(decode_blocks, tasks, get_core_count(), get_core_count()):
        pass
    return out


def _get_block_shape(page: Any) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength), page.imagewidth


def _read_from_pages(series: Any, index: ArrayIndex) -> np.ndarray:
    """Return `series.asarray()[index]`. Only the row and column slices of `index` may be partial."""
    key = series.keyframe
    outer_ndim = len(series.shape) - len(key.shape)
    rows, columns = (index[outer_ndim + key.axes.index(axis)] for axis in "YX")
    inner = tuple(slice(None) if isinstance(part, slice) else part for part in index[outer_ndim:])

    def read_window(page_index: int) -> np.ndarray:
        if series[page_index] is None:
            raise ValueError("some of its pages are missing")
        assert isinstance(rows, slice) and isinstance(columns, slice)
        if series[page_index].is_memmappable and series.parent.filehandle.is_file:
            return series[page_index].asarray(out="memmap")[index[outer_ndim:]].copy()
        values = _read_page_window(series[page_index], rows, columns)
        sizes = dict(zip("YX", values.shape[2:4], strict=True))
        return values.reshape([sizes.get(axis, size) for axis, size in zip(key.axes, key.shape, strict=True)])[inner]

    page_indices = np.arange(math.prod(series.shape[:outer_ndim])).reshape(series.shape[:outer_ndim])[
        index[:outer_ndim]
    ]
    windows = [read_window(page_index) for page_index in page_indices.ravel().tolist()]
    return (windows[0] if len(windows) == 1 else np.stack(windows)).reshape(*page_indices.shape, *windows[0].shape)


def create_series_reader(series: Any, axes: str) -> tuple[Callable[[ArrayIndex], np.ndarray], tuple[int, int]]:
    """Return a function that indexes `series` by the best method for its size, and the block shape that it decodes."""
    key = series.keyframe
    if series.nbytes > WINDOW_BYTES:
        if series.dataoffset is not None and series.parent.filehandle.is_file:
            # A new mapping for each window keeps the file's pages from accumulating in memory.
            return lambda index: np.array(series.asarray(out="memmap")[index]), (1, 1)
        if axes[-len(key.shape) :].find("YX") == key.axes.find("YX") and series.shape[-len(key.shape) :] == key.shape:
            return partial(_read_from_pages, series), (1, 1) if key.is_memmappable else _get_block_shape(key)
        if series.nbytes > MAX_FULL_READ_BYTES:
            raise ValueError("it is too large to read in full, and its pages are not images: save it as a tiled TIFF")

    @cache
    @reject_padding()
    def read_series() -> np.ndarray:
        return series.asarray(maxworkers=1)

    return lambda index: read_series()[index], (1, 1)
