"""Reads a split of WebDataset shards. Shards are opened on demand, and so are the parts of a large index."""

import math
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastssl_pipelines.storage.dataset_files import LocalFiles, OpenFile, RemoteFiles
from fastssl_pipelines.storage.prefetch import CACHE_FRACTION, iter_with_prefetch
from fastssl_pipelines.storage.shard_index import ShardIndex, get_shard_name
from fastssl_pipelines.storage.split_reader import (
    GROUP_ID_DTYPE,
    RECORD_DTYPE,
    SplitReader,
    check_records,
    compute_index_checksum,
    make_corruption_error,
)
from fastssl_pipelines.utils.threads import map_in_threads

MAX_CACHED_PART_COUNT = 256  # parts of the index, each of at most 370 kB
INDEX_REQUEST_COUNT = 16  # concurrent requests for remote parts


class StoredSplit(NamedTuple):
    """The files of one sharded split, and the manifest's entries for them."""

    name: str
    files: LocalFiles | RemoteFiles
    image_count: int
    channel_count: int
    index_checksum: int
    shard_index: ShardIndex | None  # earlier releases did not write it
    group_file: str | None

    @property
    def table_file(self) -> str:
        return f"{self.name}.table.npy"

    def read_table(self) -> np.ndarray:
        path = self.files.get_path(self.table_file)
        try:
            records = np.load(path)
        except Exception as error:  # NumPy's header parser raises many exception types
            raise make_corruption_error(path, "it is not a NumPy array") from error
        if records.dtype != RECORD_DTYPE or records.shape != (self.image_count,):
            raise make_corruption_error(path, "it does not match the shards")
        if compute_index_checksum(records) != self.index_checksum:
            raise make_corruption_error(path, "its index checksum does not match the manifest")
        return records

    def read_part(self, shard_starts: np.ndarray, shard: int) -> tuple[np.ndarray, ...]:
        """Return the records of `shard` and, if the dataset has groups, their group ids."""
        assert self.shard_index
        start, stop = shard_starts[shard : shard + 2].tolist()
        header_size = self.files.sizes[self.table_file] - self.image_count * RECORD_DTYPE.itemsize
        data = self.files.read_range(self.table_file, *(header_size + RECORD_DTYPE.itemsize * i for i in (start, stop)))
        location = self.files.get_location(self.table_file)
        if zlib.crc32(data) != self.shard_index.index_checksums[shard]:
            raise make_corruption_error(location, f"the checksum of shard {shard} does not match the manifest")
        records = np.frombuffer(data, RECORD_DTYPE)
        check_records(records, self.files.sizes[get_shard_name(self.name, shard)], self.channel_count, location)
        if not self.group_file:
            return (records,)
        data = self.files.read_range(self.group_file, GROUP_ID_DTYPE.itemsize * start, GROUP_ID_DTYPE.itemsize * stop)
        return records, np.frombuffer(data, GROUP_ID_DTYPE)


class ShardedReader(SplitReader):
    """The index is read one shard at a time, until `load_index`, `records`, `fields` or `pixel_counts` loads it.

    `shard_starts` [S + 1] has the index of each shard's first sample, and then the sample count.
    """

    def __init__(self, split: StoredSplit) -> None:
        self.split, self.channel_count = split, split.channel_count
        shard_index = split.shard_index
        image_counts = shard_index.images if shard_index else np.bincount(split.read_table()["file"])
        self.shard_starts = np.append(0, np.cumsum(image_counts))
        self.shard_names = [get_shard_name(split.name, shard) for shard in range(len(image_counts))]
        self.shard_sizes = np.array([split.files.sizes.get(name, 0) for name in self.shard_names])
        self._get_part = lru_cache(MAX_CACHED_PART_COUNT)(partial(split.read_part, self.shard_starts))

    @cached_property
    def records(self) -> np.ndarray:  # type: ignore[override]
        records = self.split.read_table()
        location = self.split.files.get_location(self.split.table_file)
        check_records(records, self.shard_sizes[records["file"]], self.channel_count, location)
        return records

    @cached_property
    def fields(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        fields = {"label": self.records["label"]}
        if self.split.group_file:
            fields["group"] = np.fromfile(self.split.files.get_path(self.split.group_file), GROUP_ID_DTYPE)
        return fields

    @cached_property
    def paths(self) -> list[Path]:  # type: ignore[override]
        """The files of remote shards do not exist."""
        return [self.split.files.directory / name for name in self.shard_names]

    @property
    def is_index_loaded(self) -> bool:
        return "records" in vars(self)

    @property
    def fits_on_disk(self) -> bool:
        files = self.split.files
        return isinstance(files, LocalFiles) or self.shard_sizes.sum() <= CACHE_FRACTION * files.cache.capacity

    def load_index(self) -> None:
        _ = self.fields

    def __len__(self) -> int:
        return self.split.image_count

    def find_shards(self, indices: np.ndarray) -> np.ndarray:
        return self.shard_starts.searchsorted(indices, "right") - 1

    def _read_parts(self, indices: np.ndarray) -> list[np.ndarray] | None:
        """Return the columns of `StoredSplit.read_part` at `indices`, or None if the whole index must be used."""
        if self.is_index_loaded:
            return None
        order = indices.argsort(kind="stable")
        shards, starts = np.unique(self.find_shards(indices[order]), return_index=True)
        if len(shards) > MAX_CACHED_PART_COUNT:
            return None
        parts: Iterable[tuple[np.ndarray, ...]] = map(self._get_part, shards.tolist())
        if isinstance(self.split.files, RemoteFiles) and len(indices) > self.shard_starts[1]:  # more than a batch
            parts = map_in_threads(self._get_part, shards.tolist(), INDEX_REQUEST_COUNT, INDEX_REQUEST_COUNT)
        dtypes = (RECORD_DTYPE, GROUP_ID_DTYPE) if self.split.group_file else (RECORD_DTYPE,)
        columns = [np.empty(len(indices), dtype) for dtype in dtypes]
        for shard, positions, part in zip(shards, np.split(order, starts)[1:], parts, strict=True):
            for column, values in zip(columns, part, strict=True):
                column[positions] = values[indices[positions] - self.shard_starts[shard]]
        return columns

    def get_records(self, indices: np.ndarray) -> np.ndarray:
        return columns[0] if (columns := self._read_parts(indices)) else super().get_records(indices)

    def get_record(self, index: int) -> tuple[int, ...]:
        if self.is_index_loaded:
            return super().get_record(index)
        shard = int(self.shard_starts.searchsorted(index, "right")) - 1
        return self._get_part(shard)[0][index - self.shard_starts[shard]].item()

    def get_fields(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        if not (columns := self._read_parts(indices)):
            return super().get_fields(indices)
        return dict(zip(("label", "group"), (columns[0]["label"].copy(), *columns[1:]), strict=False))

    def count_pixels(self) -> int:
        return self.split.shard_index.pixel_count if self.split.shard_index else super().count_pixels()

    def compute_max_batch_pixels(self, batch_size: int, indices: np.ndarray | None = None) -> int:
        if indices is not None or not self.split.shard_index:
            return super().compute_max_batch_pixels(batch_size, indices)
        return self.split.shard_index.largest_pixel_counts[: (batch_size - 1).bit_length() + 1][-1]

    def open_file(self, file: int) -> OpenFile:
        return self.split.files.open_file(self.shard_names[file])

    def get_location(self, file: int) -> Path | str:
        return self.split.files.get_location(self.shard_names[file])

    def _fetch_shard(self, shard: int) -> None:
        if not self.is_index_loaded:
            self._get_part(shard)
        self.split.files.prefetch_file(self.shard_names[shard])

    def prefetch_batches(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        if isinstance(files := self.split.files, LocalFiles) and self.is_index_loaded:  # it may be fully shuffled
            return iter(batches)
        return iter_with_prefetch(
            ((indices, np.unique(self.find_shards(indices)).tolist()) for indices in batches),
            self.shard_sizes.tolist(),
            files.cache.capacity if isinstance(files, RemoteFiles) else math.inf,
            self._fetch_shard,
            lambda shard: files.mark_used(self.shard_names[shard]),
        )
