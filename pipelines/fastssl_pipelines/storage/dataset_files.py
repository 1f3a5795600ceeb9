"""Opens the files of one version of a prepared dataset by name, from a directory or from object storage."""

import hashlib
import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from fastssl_pipelines.storage.shard_cache import ShardCache
from fastssl_pipelines.storage.shard_index import compute_file_checksum
from fastssl_pipelines.storage.split_reader import make_corruption_error
from fastssl_pipelines.utils import remote
from fastssl_pipelines.utils.cache_paths import lock_directory
from fastssl_pipelines.utils.errors import UsageError

MAX_OPEN_FILE_COUNT = 48  # for each local dataset
READAHEAD_BYTES = 1 << 17  # Linux may ignore the rest of a larger request
DOWNLOAD_ATTEMPT_COUNT = 2  # if the checksum does not match


class OpenFile:
    """A file that is read by slicing, from any thread. It is closed when it is no longer referenced."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __getitem__(self, byte_range: slice) -> bytes:
        return os.pread(self.descriptor, byte_range.stop - byte_range.start, byte_range.start)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at interpreter exit
        close(self.descriptor)


class LocalFiles:
    """The files in `directory`, which move to `archive` if the directory is prepared again.

    `sizes` has the byte count of every file by name, and `checksums` the CRC-32 of some.
    """

    def __init__(self, directory: Path, sizes: Mapping[str, int], checksums: Mapping[str, int]) -> None:
        self.directory = self.archive = directory
        self.sizes, self.checksums = sizes, checksums
        self._open_files: dict[str, OpenFile] = {}
        self._modification_times = {}
        for name, size in sizes.items():
            if not (directory / name).is_file() or (status := (directory / name).stat()).st_size != size:
                raise make_corruption_error(directory / name, f"expected {size:,} bytes")
            self._modification_times[name] = status.st_mtime_ns

    def __getstate__(self) -> dict[str, object]:
        """Descriptors are not valid in another process."""
        return vars(self) | {"_open_files": {}}

    def get_path(self, name: str) -> Path:
        return (self.archive if self.archive.exists() else self.directory) / name

    def get_location(self, name: str) -> Path:
        """Return the file's location for messages."""
        return self.get_path(name)

    def _open_descriptor(self, name: str) -> int:
        """Never open another version's file, which may have replaced this one since the dataset was opened."""
        with suppress(FileNotFoundError), (self.directory / name).open("rb") as file:
            modification_time = os.fstat(file.fileno()).st_mtime_ns
            # The next version links this one's shards under other numbers, and several may have one mtime.
            is_unmodified = modification_time == self._modification_times[name] and not (self.archive / name).exists()
            if is_unmodified or (not self.archive.exists() and compute_file_checksum(file) == self.checksums.get(name)):
                self._modification_times[name] = modification_time
                return os.dup(file.fileno())
        with suppress(FileNotFoundError):
            return os.open(self.archive / name, os.O_RDONLY)
        raise UsageError(f"{self.directory / name} was modified or deleted while it was in use: repeat the command")

    def open_file(self, name: str) -> OpenFile:
        if not (file := self._open_files.get(name)):
            file = self._open_files[name] = OpenFile(self._open_descriptor(name))
            for oldest_name in list(self._open_files)[:-MAX_OPEN_FILE_COUNT]:
                self._open_files.pop(oldest_name, None)
        return file

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self.open_file(name)[start:stop]

    def prefetch_file(self, name: str) -> None:
        """Read the file into the page cache sequentially, which is far faster than reading its images on demand."""
        file = OpenFile(self._open_descriptor(name))
        for offset in range(0, self.sizes[name], READAHEAD_BYTES):
            os.posix_fadvise(file.descriptor, offset, READAHEAD_BYTES, os.POSIX_FADV_WILLNEED)

    def mark_used(self, name: str) -> None:
        """The kernel manages the page cache."""


class RemoteFiles:
    """The objects under `url`. `keys` maps a file name to its key, if they differ; see also `LocalFiles`.

    `open_file` downloads into the bounded shard cache, and `get_path` into `directory`.
    """

    def __init__(
        self, directory: Path, sizes: Mapping[str, int], checksums: Mapping[str, int], url: str, keys: Mapping[str, str]
    ) -> None:
        self.directory, self.url, self.keys = directory, url, keys
        self.sizes, self.checksums = sizes, checksums

    @cached_property
    def cache(self) -> ShardCache:
        return ShardCache.from_environment()

    def get_location(self, name: str) -> str:
        return remote.join_url(self.url, self.keys.get(name, name))

    def get_path(self, name: str) -> Path:
        path = self.directory / Path(name).name
        with lock_directory(path):
            if not path.exists():
                try:
                    remote.download_file(self.get_location(name), path, self.sizes[name])
                except FileNotFoundError:
                    raise make_corruption_error(self.get_location(name), "it is missing") from None
        return path

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        try:
            return remote.read_object(self.get_location(name), start, stop)
        except FileNotFoundError:
            raise make_corruption_error(self.get_location(name), "it is missing") from None

    def _download_verified(self, name: str, file: IO[bytes]) -> None:
        size = self.sizes[name]
        for _ in range(DOWNLOAD_ATTEMPT_COUNT):
            checksum = file.seek(0)
            for start in range(0, size, remote.CHUNK_BYTES):
                file.write(chunk := self.read_range(name, start, min(start + remote.CHUNK_BYTES, size)))
                checksum = zlib.crc32(chunk, checksum)
            if file.tell() == size and checksum == self.checksums.get(name, checksum):
                return
        raise make_corruption_error(self.get_location(name), "its checksum does not match the manifest")

    def _get_cache_key(self, name: str) -> str:
        """The name of `directory` contains a hash of the manifest, so two versions never share a key."""
        return hashlib.sha256(f"{self.directory.name}/{name}".encode()).hexdigest()[:32]

    def open_file(self, name: str) -> OpenFile:
        """The result must not be kept, since an evicted file occupies the disk until it is closed."""
        download = partial(self._download_verified, name)
        return OpenFile(self.cache.open_file(self._get_cache_key(name), self.sizes[name], download))

    def prefetch_file(self, name: str) -> None:
        self.open_file(name)

    def mark_used(self, name: str) -> None:
        self.cache.mark_used(self._get_cache_key(name))
