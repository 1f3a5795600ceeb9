"""A bounded directory of downloaded shards, which all processes on a node share.

A download reserves its size before it starts, by evicting the files with the oldest modification times. Readers and
prefetchers update those times. Eviction is an unlink, so a process that has the file open can still read it.
"""

import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from fastssl_pipelines.utils.cache_paths import get_cache_root, get_writable_directory
from fastssl_pipelines.utils.errors import UsageError

DIRECTORY_VARIABLE = "FASTSSL_SHARD_CACHE"
SIZE_VARIABLE = "FASTSSL_SHARD_CACHE_SIZE"
DEFAULT_DISK_FRACTION = 0.5  # of the space that would be free without the cache
LOCK_POLL_SECONDS = 0.005
FILE_NAME = re.compile(r"[0-9a-f]{32}\.(shard|partial)")  # the directory may contain the user's files too
SIZE_PATTERN = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(i?))?B?", re.IGNORECASE)


def _parse_size(text: str) -> int:
    if not (match := SIZE_PATTERN.fullmatch(text.strip())):
        raise UsageError(f"{SIZE_VARIABLE} cannot be {text!r}: expected a size such as 500MB, 200GB or 1TiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper()))


class ShardCache:
    """Files are identified by keys of 32 hexadecimal digits. `capacity` is in bytes."""

    def __init__(self, directory: Path, capacity: int | None = None) -> None:
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        if capacity is None:
            used_bytes = sum(size for _, size, _ in self._list_files())
            capacity = int(DEFAULT_DISK_FRACTION * (shutil.disk_usage(directory).free + used_bytes))
        self.capacity = capacity

    @classmethod
    def from_environment(cls) -> "ShardCache":
        directory, size = os.environ.get(DIRECTORY_VARIABLE), os.environ.get(SIZE_VARIABLE)
        path = Path(directory).expanduser() if directory else get_writable_directory(get_cache_root() / "remote/shards")
        return cls(path.resolve(), _parse_size(size) if size else None)

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.shard"

    def _create_lock(self, name: str) -> FileLock:
        return FileLock(self.directory / "locks" / name, poll_interval=LOCK_POLL_SECONDS)

    def _list_files(self) -> list[tuple[int, int, str]]:
        """Return the modification time, size and path of each file, including unfinished downloads."""
        files = []
        with os.scandir(self.directory) as entries:
            for entry in entries:
                if FILE_NAME.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        return files

    def mark_used(self, key: str) -> None:
        """Move the file, if it is cached, to the end of the eviction order."""
        with suppress(FileNotFoundError, PermissionError):  # only its owner may set an exact time
            os.utime(self._get_path(key), ns=(now := time.time_ns(), now))

    def _reserve_file(self, path: Path, size: int) -> IO[bytes]:
        with self._create_lock("eviction"):
            path.unlink(missing_ok=True)  # left by a process that was killed
            files = sorted(self._list_files(), reverse=True)
            excess_bytes = sum(file_size for _, file_size, _ in files) + size - self.capacity
            while excess_bytes > 0 and files:
                _, file_size, oldest_path = files.pop()
                Path(oldest_path).unlink(missing_ok=True)
                excess_bytes -= file_size
            file = path.open("w+b")
            file.truncate(size)
        return file

    def open_file(self, key: str, size: int, download: Callable[[IO[bytes]], None]) -> int:
        """Return a new file descriptor. On a miss, one process calls `download`, and the others wait for it."""
        path = self._get_path(key)
        self.mark_used(key)
        with suppress(FileNotFoundError):
            return os.open(path, os.O_RDONLY)
        with self._create_lock(key[:3]):  # keys share lock files, which bounds their number
            with suppress(FileNotFoundError):
                return os.open(path, os.O_RDONLY)
            partial_path = path.with_suffix(".partial")
            try:
                with self._reserve_file(partial_path, size) as file:
                    download(file)
                    file.flush()
                    os.fsync(file.fileno())
                    # The lock keeps the rename out of another process's listing. The file may be evicted already.
                    with self._create_lock("eviction"), suppress(FileNotFoundError):
                        partial_path.rename(path)
                    return os.dup(file.fileno())
            finally:
                partial_path.unlink(missing_ok=True)
