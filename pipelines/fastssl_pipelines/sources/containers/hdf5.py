"""Lists the datasets of an HDF5 file, and reads them in blocks. A file is open only while it is read."""

import io
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from fastssl_pipelines.decoding.axes import to_nhwc
from fastssl_pipelines.decoding.images import is_image_file
from fastssl_pipelines.decoding.tiling import WINDOW_BYTES
from fastssl_pipelines.sources.files import FileEntry
from fastssl_pipelines.utils.errors import UsageError

MAX_BUFFERED_BYTES = 2**26  # a smaller archive member is read into memory, since seeking in it may decompress it again
ENCODED_BLOCK_LENGTH = 64


_read_member = lru_cache(maxsize=1)(FileEntry.read)  # a file is opened again for each of its datasets


@contextmanager
def _open_file(entry: FileEntry) -> Iterator[Any]:
    if not find_spec("h5py"):
        raise UsageError("HDF5 files need the `hdf5` extra: run `pip install h5py`")
    import h5py

    with ExitStack() as stack:
        source: Any = entry.location
        if not isinstance(source, str):
            is_small = entry.size <= MAX_BUFFERED_BYTES
            source = io.BytesIO(_read_member(entry)) if is_small else stack.enter_context(entry.open())
        yield stack.enter_context(h5py.File(source, "r"))


@dataclass(frozen=True)
class Hdf5Dataset:
    """A dataset that has not been read. It has the attributes of an array."""

    entry: FileEntry
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_encoded: bool = False  # whether each element is the content of an image file

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        with _open_file(self.entry) as file:
            return file[self.key][()].astype(dtype or self.dtype, copy=False)

    def iter_images(self, axes: str) -> Iterator[np.ndarray | bytes | Exception]:
        """Yield pixels [H, W, C] or an encoded file for each image, or the error that reading it raised."""
        with _open_file(self.entry) as file:
            dataset, axis = file[self.key], axes.find("N")
            image_count = self.shape[axis] if axis >= 0 else 1
            # Blocks end at chunk boundaries, so that each chunk is decompressed once.
            chunk_length = dataset.chunks[axis] if dataset.chunks and axis >= 0 else 1
            block_length = chunk_length * max(1, WINDOW_BYTES * image_count // (dataset.nbytes * chunk_length))
            block_length = ENCODED_BLOCK_LENGTH if self.is_encoded else block_length
            for start in range(0, image_count, block_length):
                stop = min(start + block_length, image_count)
                try:
                    block = dataset[(slice(None),) * axis + (slice(start, stop),) if axis >= 0 else ()]
                except OSError as error:  # a corrupt chunk, or a compression filter that is not installed
                    yield from [error] * (stop - start)
                    continue
                yield from map(bytes, block) if self.is_encoded else to_nhwc(block.astype(self.dtype, copy=False), axes)


def _convert_dataset(entry: FileEntry, key: str, dataset: Any) -> np.ndarray | Hdf5Dataset:
    """Read a dataset that has at most one value for each image, and defer any other."""
    import h5py

    if dataset.ndim == 1 and dataset.dtype.kind in "OS":
        first = dataset[0]
        if isinstance(first, bytes | np.ndarray) and is_image_file(io.BytesIO(bytes(first))):
            return Hdf5Dataset(entry, key, dataset.shape, dataset.dtype, is_encoded=True)
    if math.prod(dataset.shape[1:]) > 1:
        return Hdf5Dataset(entry, key, dataset.shape, dataset.dtype.newbyteorder("="))
    readable = dataset.asstr("utf-8", "replace") if h5py.check_string_dtype(dataset.dtype) else dataset
    return np.asarray(readable[()]).reshape(dataset.shape[:1])


def list_datasets(entry: FileEntry) -> dict[str, np.ndarray | Hdf5Dataset]:
    """Return the non-empty datasets by their path. Links and datasets that refer to other files are omitted."""
    datasets = {}
    with _open_file(entry) as file:
        import h5py

        def add_dataset(key: str, node: Any) -> None:
            if isinstance(node, h5py.Dataset) and node.size and not node.external and not node.is_virtual:
                datasets[key] = _convert_dataset(entry, key, node)

        file.visititems(add_dataset)
    return datasets
