"""Describes files, and walks a directory tree."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from fastssl_pipelines.storage.dataset import is_prepared_dataset
from fastssl_pipelines.utils.cache_paths import get_cache_root
from fastssl_pipelines.utils.outputs import is_mask_directory, is_run_directory

SYSTEM_FILE_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
HIDDEN = "hidden or system files"
WRITTEN_BY_FASTSSL = "written by fastssl"


class FileEntry(NamedTuple):
    """A readable file. Open the members of an archive one at a time, in order."""

    name: str  # a POSIX path relative to the enclosing archive, or else to the source
    size: int
    location: str | Callable[[], IO[bytes]]  # a path, or a function that opens an archive member or an object

    def open(self) -> IO[bytes]:
        return Path(self.location).open("rb") if isinstance(self.location, str) else self.location()

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


class FileRecord(NamedTuple):
    directory: str
    name: str  # it ends in a slash for a skipped directory
    size: int = 0
    key: int = 0  # the mtime in nanoseconds, the version of an object, the index in a zip, or the offset in a tar
    skip_reason: str | None = None
    ctime_ns: int = 0
    inode: int = 0


def detect_encoding(content: bytes, encodings: Sequence[str]) -> str:
    import chardet  # slow to import, and rarely needed

    return chardet.detect(content, include_encodings=encodings)["encoding"] or "utf-8"


def is_hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name.lower() in SYSTEM_FILE_NAMES


def stat_file(directory: str, name: str, path: str) -> FileRecord:
    """A broken symlink or a pipe gets size 0, and so is never opened."""
    try:
        stat = os.stat(path)  # noqa: PTH116  # a Path for each of a million files is slow
    except OSError:
        return FileRecord(directory, name)
    return FileRecord(directory, name, stat.st_size, stat.st_mtime_ns, None, stat.st_ctime_ns, stat.st_ino % 2**63)


def _get_skip_reason(directory: Path, root: Path, visited: set[Path]) -> str | None:
    if is_hidden(directory.name):
        return HIDDEN
    # A symlink to a directory inside or above the source would list the same files again under other names.
    target = directory.resolve()
    if target in visited or (directory.is_symlink() and (target.is_relative_to(root) or root.is_relative_to(target))):
        return "a link to files that are read already"
    is_output = is_prepared_dataset(directory) or is_run_directory(directory) or is_mask_directory(directory)
    return WRITTEN_BY_FASTSSL if is_output or target == get_cache_root() else None


def _is_directory(child: os.DirEntry[str]) -> bool:
    try:
        return child.is_dir()
    except OSError:  # a symlink loop
        return False


def walk_directory(root: Path) -> Iterator[FileRecord]:
    """Yield the files under `root` in sorted order. Symlinks are followed, and each directory is visited once."""
    visited: set[Path] = set()
    stack = [(root, "")]
    while stack:
        path, parent = stack.pop()
        subdirectories: list[str] = []
        files: list[str] = []
        try:
            if not (skip_reason := _get_skip_reason(path, root, visited) if parent else None):
                with os.scandir(path) as children:
                    for child in children:
                        (subdirectories if _is_directory(child) else files).append(child.name)
        except OSError as error:
            if not parent:
                raise
            skip_reason = f"unreadable ({error.strerror})"
        if skip_reason:
            yield FileRecord(parent.rpartition("/")[0], f"{path.name}/", skip_reason=skip_reason)
            continue
        visited.add(path.resolve())
        for name in sorted(files):
            yield (
                FileRecord(parent, name, 0, 0, HIDDEN) if is_hidden(name) else stat_file(parent, name, f"{path}/{name}")
            )
        stack += [(path / name, f"{parent}/{name}".lstrip("/")) for name in sorted(subdirectories, reverse=True)]
