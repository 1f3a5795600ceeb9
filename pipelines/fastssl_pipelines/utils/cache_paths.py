"""The cache root, and the naming and locking of directories under it."""

import errno
import hashlib
import os
import tempfile
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def get_cache_root() -> Path:
    return Path(os.environ.get("FASTSSL_HOME") or user_cache_path("fastssl")).expanduser().resolve()


def compute_short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:10]


def is_writable(directory: Path) -> bool:
    """Whether a file can be created in `directory`, which is created if it is missing."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
        return False
    return True


@cache
def _get_temporary_cache_root(process_id: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fastssl-")


def get_writable_directory(directory: Path) -> Path:
    """Return the cache directory `directory`, or if it is read-only, a substitute that is removed at process exit."""
    if is_writable(directory if directory.exists() else directory.parent):
        return directory
    return Path(_get_temporary_cache_root(os.getpid()).name, compute_short_hash(str(directory)))


def lock_directory(directory: Path, blocking: bool = True) -> AbstractContextManager[object]:
    """Return an inter-process write lock for `directory`, or a no-op if the lock file is read-only."""
    path = get_cache_root() / "locks" / compute_short_hash(str(directory))
    if is_writable(path.parent) and (not path.exists() or os.access(path, os.W_OK)):
        return FileLock(path, blocking=blocking)
    return nullcontext()
