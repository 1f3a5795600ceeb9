"""File locks that mark a prepared dataset as in use. A lock survives a rename, and is released at process exit."""

import gc
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastssl_pipelines.storage.dataset import URL_FILE, PreparedDataset
from fastssl_pipelines.utils.outputs import RUN_LOCK_FILE

LOCK_FILE = "train.names.json"  # both storage formats have it, and it is never rewritten


def _get_lock_path(directory: Path) -> Path:
    """`directory` holds remote data, local data, or the mirror of a run."""
    names = (name for name in (URL_FILE, LOCK_FILE, RUN_LOCK_FILE) if (directory / name).exists())
    return directory / next(names, LOCK_FILE)


def acquire_shared_lock(dataset: PreparedDataset) -> None:
    """Hold a shared lock until `dataset` is garbage-collected."""
    import fcntl  # imported lazily, because Windows lacks it

    descriptor = os.open(_get_lock_path(dataset.current_directory), os.O_RDONLY)
    weakref.finalize(dataset, os.close, descriptor)
    with suppress(OSError):  # some cluster file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextmanager
def try_exclusive_lock(directory: Path) -> Iterator[bool]:
    """Yield whether `directory` is unused. If it is, hold an exclusive lock until the context exits."""
    import fcntl

    if not _get_lock_path(directory).is_file():
        yield True
        return
    gc.collect()  # a finished run in this process may still hold its data through a reference cycle
    with _get_lock_path(directory).open("r+b") as file:  # NFS requires write access for an exclusive lock
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_acquired = True
        except BlockingIOError:
            is_acquired = False
        yield is_acquired
