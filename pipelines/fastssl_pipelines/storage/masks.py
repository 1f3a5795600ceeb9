"""The segmentation masks of one split.

The file starts with N + 1 little-endian int64 offsets. The bytes between two offsets are an image's zlib-compressed
uint8 class indices [H, W], and are empty if it has no mask.
"""

import hashlib
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

IGNORE_INDEX = 255  # marks the pixels that belong to no class
OFFSET_DTYPE = np.dtype("<i8")


def get_mask_file_name(split: str) -> str:
    return f"{split}.masks.bin"


def compress_mask(mask: np.ndarray) -> bytes:
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(mask.tobytes()) + compressor.flush()


def write_masks(path: Path, masks: Iterable[np.ndarray | None], image_count: int) -> bytes:
    """Write one uint8 mask [H, W], or None, for each of `image_count` images. Return the file's SHA-256."""
    with path.open("w+b") as file:
        offsets = [file.seek((image_count + 1) * OFFSET_DTYPE.itemsize)]
        for mask in masks:
            offsets.append(offsets[-1] + (0 if mask is None else file.write(compress_mask(mask))))
        file.seek(0)
        file.write(np.array(offsets, OFFSET_DTYPE).data)
        file.seek(0)
        return hashlib.file_digest(file, "sha256").digest()


class MaskReader:
    """Memory-maps the file at `path`, and decompresses masks on demand."""

    def __init__(self, path: Path, image_count: int) -> None:
        self.path = path
        self._data = np.memmap(path, np.uint8, "r").view(np.ndarray)
        self._offsets = np.frombuffer(self._data, OFFSET_DTYPE, image_count + 1)
        self.has_mask = np.diff(self._offsets) > 0

    def read_mask(self, index: int, shape: tuple[int, int]) -> np.ndarray:
        """Raise zlib.error or ValueError if the stored bytes are corrupt."""
        start, stop = self._offsets[:-1][index], self._offsets[1:][index]
        return np.frombuffer(bytearray(zlib.decompress(self._data[start:stop].data)), np.uint8).reshape(shape)
