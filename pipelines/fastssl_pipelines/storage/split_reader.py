"""Random access to the samples of one split, independent of the storage format."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched, chain
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
import simplejpeg

from fastssl_pipelines.storage.masks import IGNORE_INDEX, MaskReader
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.threads import get_core_count, map_in_threads

JPEG_QUALITY = 92
_LOCATION_FIELDS = [("file", "<u4"), ("offset", "<i8"), ("size", "<i8")]
RECORD_DTYPE = np.dtype([*_LOCATION_FIELDS, ("height", "<u2"), ("width", "<u2"), ("jpeg", "?"), ("label", "<i8")])
GROUP_ID_DTYPE = np.dtype("<i4")
HASH_DTYPE = np.dtype("S16")
JPEG_CHUNK_SIZE = 8  # images in each task of a decoding thread
HASH_CHUNK_SIZE = 1024


class ByteSource(Protocol):
    def __getitem__(self, byte_range: slice, /) -> Any:
        """Return a buffer with the bytes in `byte_range`."""


def make_corruption_error(path: Path | str, reason: str) -> UsageError:
    return UsageError(f"{path} is corrupt ({reason}): prepare the data again")


def make_ppm_header(height: int, width: int) -> bytes:
    return f"P6\n{width} {height}\n255\n".encode()


def encode_jpeg(pixels: np.ndarray) -> bytes:
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()


def find_hash_indices(hashes: np.ndarray, known_hashes: np.ndarray) -> np.ndarray:
    """Return the first index of each of `hashes` in the non-empty `known_hashes`, or -1."""
    order = known_hashes.argsort(kind="stable")
    indices = order[known_hashes.searchsorted(hashes, sorter=order).clip(max=len(order) - 1)]
    return np.where(known_hashes[indices] == hashes, indices, -1)


def compute_index_checksum(records: np.ndarray) -> int:
    return zlib.crc32(records.view(np.uint8).data)


def _count_pixels(records: np.ndarray) -> np.ndarray:
    return records["height"].astype(np.int64) * records["width"]


def check_records(records: np.ndarray, file_sizes: np.ndarray | int, channel_count: int, location: Path | str) -> None:
    """Raise unless each of `records` [N] is consistent, and lies within its item of `file_sizes` [N]."""
    offsets, sizes, pixel_counts = records["offset"], records["size"], _count_pixels(records)
    is_in_bounds = (offsets >= 0) & (sizes > 0) & (sizes <= file_sizes - offsets)
    matches_shape = np.where(records["jpeg"], channel_count == 3, sizes == channel_count * pixel_counts)
    if not (is_in_bounds & (pixel_counts > 0) & matches_shape).all():
        raise make_corruption_error(location, "its index does not match its contents")


class SplitReader:
    """Reads images from the memory-mapped files at `paths`, as indexed by `records` [N] of `RECORD_DTYPE`.

    `fields` maps the name of each sample field to an array [N]. "label" is the class id, or -1 if unlabelled. "group"
    exists if some images are related: those share an id, which is unique across splits, and must not be split apart.
    "has_mask" exists if the dataset has segmentation masks.

    Code that needs only some samples calls `get_records` and `get_fields`, for which a subclass loads less.
    """

    masks: MaskReader | None = None

    def __init__(self, paths: list[Path], records: np.ndarray, channel_count: int = 3) -> None:
        self.paths = paths
        self.records = records
        self.channel_count = channel_count
        self.fields: dict[str, np.ndarray] = {"label": records["label"]}
        self._files = [np.memmap(path, np.uint8, "r").view(np.ndarray) for path in paths]
        check_records(records, np.array([len(file) for file in self._files])[records["file"]], channel_count, paths[0])

    def __len__(self) -> int:
        return len(self.records)

    @cached_property
    def pixel_counts(self) -> np.ndarray:
        return _count_pixels(self.records)

    def get_records(self, indices: np.ndarray) -> np.ndarray:
        return self.records[indices]

    def get_record(self, index: int) -> tuple[int, ...]:
        return self.records[index].item()

    def get_fields(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {name: values[indices] for name, values in self.fields.items()}

    def count_pixels(self) -> int:
        return int(self.pixel_counts.sum())

    def compute_max_batch_pixels(self, batch_size: int, indices: np.ndarray | None = None) -> int:
        """Return an upper bound on the pixel count of any `batch_size` of `indices`, or of all samples."""
        return int(np.sort(self.pixel_counts if indices is None else self.pixel_counts[indices])[-batch_size:].sum())

    def open_file(self, file: int) -> ByteSource:
        return self._files[file]

    def get_location(self, file: int) -> Path | str:
        return self.paths[file]

    def prefetch_batches(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield each array of sample indices. A reader of remote data also downloads what later ones need."""
        return iter(batches)

    def read_bytes(self, index: int) -> np.ndarray:
        file, offset, size = self.get_record(index)[:3]
        return np.frombuffer(self.open_file(file)[offset : offset + size], np.uint8)

    def compute_content_hashes(self) -> np.ndarray:
        """Return a hash [N] of each image's shape and stored bytes. It is independent of names and positions."""

        def hash_image(index: int) -> bytes:
            digest = hashlib.sha256(str(self.get_record(index)[3:6]).encode())  # height, width and jpeg
            digest.update(self.read_bytes(index).data)
            return digest.digest()[: HASH_DTYPE.itemsize]

        chunks = self.prefetch_batches(map(np.array, batched(range(len(self)), HASH_CHUNK_SIZE)))
        return np.fromiter(map(hash_image, chain.from_iterable(chunks)), HASH_DTYPE, len(self))

    def read_payload(self, index: int) -> bytes | np.ndarray:
        """Return the undecoded bytes of a JPEG, or raw pixels [H, W, C]."""
        return self.read_bytes(index).tobytes() if self.get_record(index)[5] else self.read_image(index)

    def _decode_jpeg(self, index: int, record: Sequence[int], data: Any, out: np.ndarray | None = None) -> np.ndarray:
        file, _, _, height, width, *_ = record
        try:
            pixels = simplejpeg.decode_jpeg(data, buffer=out, strict=False)
        except ValueError:
            pixels = None
        if pixels is None or pixels.shape[:2] != (height, width):
            raise make_corruption_error(self.get_location(file), f"image {index} cannot be decoded")
        return pixels

    def read_image(self, index: int) -> np.ndarray:
        """Return uint8 pixels [H, W, C]."""
        _, _, _, height, width, is_jpeg, _ = record = self.get_record(index)
        data = self.read_bytes(index)
        return self._decode_jpeg(index, record, data) if is_jpeg else data.reshape(height, width, self.channel_count)

    def read_mask(self, index: int) -> np.ndarray:
        """Return uint8 class indices [H, W] of the image's size. Without a mask, every pixel is IGNORE_INDEX."""
        height, width = self.get_record(index)[3:5]
        if not self.masks or not self.masks.has_mask[index]:
            return np.full((height, width), IGNORE_INDEX, np.uint8)
        try:
            return self.masks.read_mask(index, (height, width))
        except (zlib.error, ValueError) as error:
            raise make_corruption_error(self.masks.path, f"mask {index} cannot be decoded") from error

    def compute_packed_layout(self, indices: np.ndarray) -> tuple[np.ndarray, int]:
        """Return each image's (offset, height, width) [N, 3] in a contiguous buffer, and the buffer's byte count."""
        records = self.get_records(indices)
        sizes = self.channel_count * _count_pixels(records)
        return np.stack([sizes.cumsum() - sizes, records["height"], records["width"]], 1), int(sizes.sum())

    def decode_into(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Decode the images at `indices` into the flat uint8 buffer `out`, as `compute_packed_layout` describes."""
        records = self.get_records(indices)
        stops = self.channel_count * _count_pixels(records).cumsum()

        def decode_chunk(chunk: Iterable[tuple[int, tuple[int, ...], int]]) -> None:
            open_files: dict[int, ByteSource] = {}
            for index, record, stop in chunk:
                file, offset, size, height, width, is_jpeg, _ = record
                if file not in open_files:
                    open_files = {file: self.open_file(file)}
                data = open_files[file][offset : offset + size]
                if is_jpeg:
                    self._decode_jpeg(index, record, data, out[stop - 3 * height * width : stop])
                else:
                    out[stop - size : stop] = np.frombuffer(data, np.uint8)

        order = records["file"].argsort(kind="stable")
        tasks = zip(indices[order].tolist(), records[order].tolist(), stops[order].tolist(), strict=True)
        # Copying raw pixels is too fast to benefit from threads.
        if (worker_count := get_core_count() if records["jpeg"].any() else 1) == 1:
            decode_chunk(tasks)
            return
        for _ in map_in_threads(decode_chunk, batched(tasks, JPEG_CHUNK_SIZE), worker_count, 4 * worker_count):
            pass
