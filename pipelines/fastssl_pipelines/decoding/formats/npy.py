"""Decoding of a .npy file in a directory of images."""

import io
from collections.abc import Iterator
from functools import partial
from typing import IO

import numpy as np

from fastssl_pipelines.decoding.axes import MAX_STACK_FILES, infer_axes, resolve_axes, to_nhwc
from fastssl_pipelines.decoding.conversion import RawImage
from fastssl_pipelines.decoding.tiling import WINDOW_BYTES, WindowedImage


def iter_images(file: IO[bytes], file_size: int, requested_axes: str | None) -> Iterator[WindowedImage]:
    use_mmap = file_size > WINDOW_BYTES and not isinstance(file, io.BytesIO)
    values = np.load(file.name, mmap_mode="r") if use_mmap else np.load(file)
    if values.ndim not in (2, 3, 4) or not values.size:
        raise ValueError(f"its shape is {list(values.shape)}, expected 2 to 4 non-empty axes")
    axes = resolve_axes(values.shape, requested_axes, infer_axes(values.shape, MAX_STACK_FILES + 1))

    def read_window(index: int, rows: slice, columns: slice) -> RawImage:
        # A new mapping for each window keeps the file's pages from accumulating in memory.
        return RawImage.from_array(np.array(to_nhwc(np.load(file.name, mmap_mode="r"), axes)[index, rows, columns]))

    for index, pixels in enumerate(to_nhwc(values, axes)):
        image = WindowedImage.from_raw(RawImage.from_array(pixels))
        yield image._replace(read_window=partial(read_window, index)) if use_mmap else image
