"""Where a dataset is assembled. Its spool directory, on disk or in object storage, outlives a killed job."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fastssl_pipelines.storage.dataset import read_manifest
from fastssl_pipelines.utils import remote
from fastssl_pipelines.utils.atomic import sync_to_disk
from fastssl_pipelines.utils.cache_paths import get_writable_directory
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.threads import map_in_threads

STAGING_SUFFIX = ".fastssl-new"
REMOTE_SPOOL_DIRECTORY = ".fastssl-spool"
SEGMENT_INDEX_SUFFIX = ".index"
ORDER_INFIX = "-order-"  # of the spool file whose name ends with the key prefix of a job's uploads
REQUEST_THREAD_COUNT = 16
Location = Path | str  # a local file, or a URL


def open_location(location: Location) -> IO[bytes]:
    if isinstance(location, Path):
        return location.open("rb")
    info = remote.stat_object(location)
    return remote.open_object(location, info.size if info else 1)  # reading a missing object raises FileNotFoundError


def is_existing_file(location: Location) -> bool:
    return location.exists() if isinstance(location, Path) else remote.stat_object(location) is not None


def read_location(location: Location) -> bytes:
    return location.read_bytes() if isinstance(location, Path) else remote.read_object(location)


def iter_ranges(location: Location, offsets: np.ndarray, sizes: np.ndarray) -> Iterator[bytes]:
    """Yield the byte ranges of a file. For a URL, one request covers all of them, so they should be adjacent."""
    ranges = zip(offsets.tolist(), sizes.tolist(), strict=True)
    if isinstance(location, str):
        start = int(offsets.min())
        data = remote.read_object(location, start, int((offsets + sizes).max()))
        yield from (data[offset - start : offset - start + size] for offset, size in ranges)
        return
    with location.open("rb") as file:
        if os.fstat(descriptor := file.fileno()).st_size < (offsets + sizes).max():
            raise OSError(0, "it is truncated", str(location))
        yield from (os.pread(descriptor, size, offset) for offset, size in ranges)


class Workspace(NamedTuple):
    """`root` is a local directory. If `url` is set, the spool and the shards are stored there instead."""

    root: Path
    url: str | None = None

    @property
    def dataset_directory(self) -> Path:
        """Receives the files of the dataset."""
        return self.root / "dataset"

    @property
    def scratch_directory(self) -> Path:
        return self.root / "scratch"

    def get_spool_location(self, name: str = "") -> Location:
        return remote.join_url(self.url, REMOTE_SPOOL_DIRECTORY, name) if self.url else self.root / "spool" / name

    def list_spool(self) -> set[str]:
        if isinstance(location := self.get_spool_location(), str):
            return set(remote.list_objects(location))
        return {path.name for path in location.glob("*")}

    def remove_spool_files(self, names: Iterable[str]) -> None:
        if self.url:
            remove_urls(str(self.get_spool_location(name)) for name in names)
            return
        for name in names:
            Path(self.get_spool_location(name)).unlink(missing_ok=True)

    def make_scratch_path(self) -> Path:
        self.scratch_directory.mkdir(parents=True, exist_ok=True)
        return self.scratch_directory / uuid.uuid4().hex

    def move_file(self, path: Path, location: Location) -> None:
        """Move the scratch file `path` to `location`, atomically and durably."""
        if isinstance(location, str):
            remote.upload_file(path, location)
            path.unlink()
            return
        sync_to_disk(path)
        path.replace(location)
        sync_to_disk(location.parent)

    @contextmanager
    def create_spool_file(self, name: str) -> Iterator[IO[bytes]]:
        """The file appears in the spool only if the context succeeds."""
        with (path := self.make_scratch_path()).open("wb", buffering=1 << 20) as file:
            yield file
        self.move_file(path, self.get_spool_location(name))

    @contextmanager
    def fetch_file(self, location: Location) -> Iterator[Path]:
        """Yield a local path with the content of `location`."""
        if isinstance(location, Path):
            yield location
            return
        remote.download_file(location, path := self.make_scratch_path())
        yield path
        path.unlink()


def remove_urls(urls: Iterable[str]) -> None:
    for _ in map_in_threads(remote.remove_objects, ([url] for url in urls), REQUEST_THREAD_COUNT, REQUEST_THREAD_COUNT):
        pass


def get_staging_directory(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}{STAGING_SUFFIX}")


def remove_workspace(workspace: Workspace) -> None:
    shutil.rmtree(workspace.root, ignore_errors=True)
    if workspace.url:
        names = workspace.list_spool()
        workspace.remove_spool_files(name for name in names if ORDER_INFIX not in name)
        workspace.remove_spool_files(name for name in names if ORDER_INFIX in name)  # last, for the next function


def get_key_prefixes(spool_names: Iterable[str]) -> set[str]:
    return {name.rpartition("-")[2] for name in spool_names if ORDER_INFIX in name}


def get_committed_prefixes(url: str) -> set[str]:
    manifest = read_manifest(url)
    return {key.partition("/")[0] for key in manifest.objects.values()} if manifest else set()


def remove_committed_workspace(destination: Path, url: str | None = None) -> None:
    """Clean up after a job that was killed once its dataset was complete."""
    workspace = Workspace(get_staging_directory(destination), url)
    if url:
        is_committed = bool(get_key_prefixes(workspace.list_spool()) & get_committed_prefixes(url))
    else:
        is_committed = not workspace.dataset_directory.exists()
    if is_committed:
        remove_workspace(workspace)


@contextmanager
def lock_staging_directory(directory: Path) -> Iterator[None]:
    """Exclude other jobs, including those with another FASTSSL_HOME, which `lock_directory` does not."""
    import fcntl  # imported lazily, because Windows lacks it

    directory.mkdir(parents=True, exist_ok=True)
    try:
        with (directory / "lock").open("ab") as file:
            with suppress(OSError):  # some cluster file systems have no locks
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UsageError(f"another `prepare` is writing {directory}: retry after it ends") from None
            yield
    finally:
        with suppress(OSError):  # NFS keeps a deleted file, and so its directory, until it is closed
            directory.rmdir()


@contextmanager
def open_workspace(destination: Path, url: str | None = None) -> Iterator[Workspace]:
    """Yield a workspace in a hidden sibling of `destination`. It is kept only if a failure leaves finished segments."""
    root = get_staging_directory(destination)
    workspace = Workspace(get_writable_directory(root) if url else root, url)
    with lock_staging_directory(workspace.root):
        shutil.rmtree(workspace.scratch_directory, ignore_errors=True)
        try:
            yield workspace
        except BaseException:
            has_segments = any(workspace.root.glob(f"spool/*{SEGMENT_INDEX_SUFFIX}"))
            shutil.rmtree(workspace.scratch_directory if has_segments else workspace.root, ignore_errors=True)
            raise
        remove_workspace(workspace)
