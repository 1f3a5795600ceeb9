"""Lists and reads the files of a source in object storage, without a local copy of the source."""

import os
import posixpath
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

from fastssl_pipelines.sources.files import HIDDEN, WRITTEN_BY_FASTSSL, FileRecord, is_hidden
from fastssl_pipelines.storage.dataset import MANIFEST_FILE, is_prepared_dataset
from fastssl_pipelines.utils import remote
from fastssl_pipelines.utils.errors import StorageError, UsageError
from fastssl_pipelines.utils.outputs import MASK_INDEX_FILE, RUN_FILE, RUN_TAG
from fastssl_pipelines.utils.remote import ObjectInfo, join_url

MAX_IN_MEMORY_BYTES = 2**25
MAX_PREFETCH_BYTES = 2**28
MAX_REQUEST_COUNT = 32


class RemoteSource:
    """The file or the directory at a URL. `root_url` is the directory that the names of its files are relative to.

    Format readers treat every exception as a corrupt file, so the first StorageError is kept for `check_failure`.
    """

    def __init__(self, url: str) -> None:
        self._file_info = remote.stat_object(url)
        self.is_file = self._file_info is not None
        self.root_url, _, self._file_name = url.rpartition("/") if self.is_file else (url, "", "")
        self._failure: StorageError | None = None

    def check_failure(self) -> None:
        if self._failure:
            raise self._failure

    def read_range(self, url: str, start: int, stop: int) -> bytes:
        self.check_failure()
        try:
            return remote.read_object(url, start, stop)
        except StorageError as error:
            self._failure = error
            raise

    def _is_output_directory(self, directory: str, objects: dict[str, ObjectInfo]) -> bool:
        url = join_url(self.root_url, directory)
        return (
            f"{directory}/{MASK_INDEX_FILE}" in objects
            or (f"{directory}/{MANIFEST_FILE}" in objects and is_prepared_dataset(url))
            or (f"{directory}/{RUN_FILE}" in objects and RUN_TAG.encode() in remote.read_object(f"{url}/{RUN_FILE}"))
        )

    def iter_records(self) -> Iterator[FileRecord]:
        """Yield the records that `walk_directory` would for a local copy, in the same order."""
        objects = {self._file_name: self._file_info} if self._file_info else remote.list_objects(self.root_url)
        if not objects:
            raise UsageError(f"{self.root_url} does not exist: expected the URL of a file, or a prefix of files")

        @cache
        def find_skipped_ancestor(directory: str) -> FileRecord | None:
            parent, name = posixpath.split(directory)
            if not name or (record := find_skipped_ancestor(parent)):
                return record if name else None
            if is_hidden(name) or self._is_output_directory(directory, objects):
                return FileRecord(parent, f"{name}/", skip_reason=HIDDEN if is_hidden(name) else WRITTEN_BY_FASTSSL)
            return None

        skipped: set[FileRecord] = set()
        for path in sorted(objects, key=lambda path: (path.split("/")[:-1], path)):
            directory, _, name = path.rpartition("/")
            if not (record := find_skipped_ancestor(directory)):
                yield FileRecord(directory, name, *objects[path], HIDDEN if is_hidden(name) else None)
            elif record not in skipped:
                skipped.add(record)
                yield record


class _TemporaryPath(str):
    """The path of a file that is removed when this string is garbage-collected."""


@dataclass(frozen=True)
class RemoteFile:
    """The `location` of a `FileEntry` in object storage."""

    source: RemoteSource
    name: str
    size: int

    def __call__(self) -> IO[bytes]:
        return remote.open_object(join_url(self.source.root_url, self.name), self.size, self.source.read_range)

    def read_payload(self) -> str | bytes:
        """Return the content, or for a large file the path of a temporary copy, which decoders read in windows."""
        url = join_url(self.source.root_url, self.name)
        if self.size <= MAX_IN_MEMORY_BYTES:
            return self.source.read_range(url, 0, self.size)
        descriptor, name = tempfile.mkstemp(prefix="fastssl-")
        os.close(descriptor)
        weakref.finalize(path := _TemporaryPath(name), Path(name).unlink)
        remote.download_file(url, Path(name), self.size)
        return path


def choose_request_count(max_file_size: int) -> int:
    """Return how many files to read concurrently, which hides the latency of small ones."""
    return min(max(1, MAX_PREFETCH_BYTES // max(1, max_file_size)), MAX_REQUEST_COUNT)
