"""Local copies, under FASTSSL_HOME, of the runs and single files that URLs name.

A run keeps its file names in object storage. It is crash-safe there for the same reason as on disk: each file is
replaced atomically, and files are uploaded in the order in which they were written.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from fastssl_pipelines.utils import remote
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.cache_paths import (
    compute_short_hash,
    get_cache_root,
    get_writable_directory,
    lock_directory,
)
from fastssl_pipelines.utils.errors import StorageError, UsageError
from fastssl_pipelines.utils.outputs import (
    CHECKPOINT_FILE,
    PREVIOUS_CHECKPOINT_FILE,
    RUN_FILE,
    RUN_LOCK_FILE,
    WEIGHTS_FILE,
)
from fastssl_pipelines.utils.remote import ObjectInfo, is_url, join_url

MIRROR_SUBDIRECTORY = "mirrors"
STATE_FILE = ".mirror.json"
WRITER_FILE = ".writer"  # holds the token of the process that started last
MAX_DOWNLOAD_ATTEMPTS = 3

_fetched_paths: dict[Path, Path] = {}  # by mirror directory, since the last `expire_mirrors`


class _MirrorState(BaseModel):
    url: str
    objects: dict[str, ObjectInfo] = {}  # the latest listing
    modification_times: dict[str, int] = {}  # of each local file, when it was last transferred
    writer_token: str = ""


def _get_mirror_directory(url: str) -> Path:
    name = f"{url.rpartition('/')[2][:40].lstrip('.')}-{compute_short_hash(url)}"
    return get_writable_directory(get_cache_root() / MIRROR_SUBDIRECTORY / name)


def _read_state(directory: Path) -> _MirrorState | None:
    with suppress(OSError, ValueError):
        return _MirrorState.model_validate_json((directory / STATE_FILE).read_bytes())
    return None


@contextmanager
def _lock_state(url: str) -> Iterator[tuple[Path, _MirrorState]]:
    """Yield the mirror of `url` with its state, which is saved on exit."""
    directory = _get_mirror_directory(url)
    with lock_directory(directory):
        state = _read_state(directory) or _MirrorState(url=url)
        try:
            yield directory, state
        finally:
            if directory.exists():
                with atomic_write(directory / STATE_FILE) as path:
                    path.write_text(state.model_dump_json())


def _is_mirrored(name: str) -> bool:
    """An upload is atomic, so it needs no previous checkpoint. Other trackers have their own servers."""
    directory, _, file_name = name.rpartition("/")
    return directory in ("", "tensorboard") and not file_name.startswith(".") and name != PREVIOUS_CHECKPOINT_FILE


def _list_run_objects(url: str) -> dict[str, ObjectInfo]:
    return {name: info for name, info in remote.list_objects(url).items() if _is_mirrored(name)}


def _list_local_files(directory: Path) -> dict[str, int]:
    """Return the modification time of each file, oldest first."""
    paths = (path for pattern in ("[!.]*", "tensorboard/*") for path in directory.glob(pattern) if path.is_file())
    times = sorted((path.stat().st_mtime_ns, path.relative_to(directory).as_posix()) for path in paths)
    return {name: time for time, name in times}


def _discard_stale_files(directory: Path, state: _MirrorState, objects: dict[str, ObjectInfo]) -> None:
    """Remove the files that differ from `objects`, including changes that were never uploaded."""
    for name, time in _list_local_files(directory).items():
        if name not in objects or (objects[name], time) != (
            state.objects.get(name),
            state.modification_times.get(name),
        ):
            (directory / name).unlink()
    state.objects = objects


def _download_consistently(url: str, path: Path) -> None:
    """A run that is training may replace the object between two ranges of its download, which then starts again."""
    staged_path = path.with_name(f".download-{path.name}")
    for _ in range(MAX_DOWNLOAD_ATTEMPTS):
        info = remote.stat_object(url)
        try:
            remote.download_file(url, staged_path, info and info.size)
        except StorageError:
            if remote.stat_object(url) == info:
                raise
        if remote.stat_object(url) == info:
            staged_path.replace(path)
            return
    raise StorageError(f"cannot read {url}: it changed during each of {MAX_DOWNLOAD_ATTEMPTS} downloads")


def _download_changes(directory: Path, state: _MirrorState, needs_checkpoint: bool) -> Path:
    if info := remote.stat_object(url := state.url):
        root_url, _, name = url.rpartition("/")
        path, objects = directory / name, {name: info}
    else:
        root_url, path = url, directory
        objects = _list_run_objects(url) if remote.stat_object(join_url(url, RUN_FILE)) else {}
    if objects != state.objects or not objects:
        _discard_stale_files(directory, state, objects)
    for name in objects:
        is_needed = needs_checkpoint or name != CHECKPOINT_FILE or WEIGHTS_FILE not in objects
        if is_needed and not (directory / name).exists():
            _download_consistently(join_url(root_url, name), directory / name)
            state.modification_times[name] = (directory / name).stat().st_mtime_ns
    return path


def _has_writer(directory: Path) -> bool:
    if not (directory / RUN_LOCK_FILE).exists():
        return False
    with suppress(Timeout), FileLock(directory / RUN_LOCK_FILE, blocking=False):
        return False
    return True


def fetch_mirror(url: str, needs_checkpoint: bool = False) -> Path:
    """Update the local copy of the file or the run at `url`, and return its path. Other URLs have no files.

    The checkpoint of a finished run is downloaded only with `needs_checkpoint`. A copy in which a process is training
    is newer than `url`, so it is not modified.
    """
    with _lock_state(url) as (directory, state):
        path = directory if _has_writer(directory) else _download_changes(directory, state, needs_checkpoint)
    _fetched_paths[directory] = path
    return path


def get_local_path(location: str | Path) -> Path:
    """Return `location` as a path. A URL is fetched, unless it has been since the last `expire_mirrors`."""
    if is_url(location):
        return _fetched_paths.get(_get_mirror_directory(location)) or fetch_mirror(location)
    return Path(location).expanduser()


def expire_mirrors() -> None:
    _fetched_paths.clear()


def get_mirror_url(directory: Path) -> str | None:
    """Return the URL that `directory` mirrors. A copy of a mirror is an ordinary directory."""
    state = _read_state(directory)
    return state.url if state and _get_mirror_directory(state.url) == directory else None


def start_writing(url: str) -> None:
    """Fetch the run at `url`, if any, and become its writer. Object storage has no locks, so earlier writers stop."""
    names = (name for name in remote.list_objects(url) if not name.startswith("."))
    if remote.stat_object(url) or (any(names) and not remote.stat_object(join_url(url, RUN_FILE))):
        raise UsageError(f"{url} exists and is not a run: choose a new or empty prefix for --out")
    with _lock_state(url) as (directory, state):
        state.writer_token = uuid.uuid4().hex
        remote.write_object(join_url(url, WRITER_FILE), state.writer_token.encode())
        _download_changes(directory, state, needs_checkpoint=True)


def _check_writer(state: _MirrorState) -> None:
    with suppress(FileNotFoundError):
        if remote.read_object(join_url(state.url, WRITER_FILE)) == state.writer_token.encode():
            return
    raise UsageError(f"another process has resumed or removed {state.url}, so this one stops")


def upload_changes(url: str) -> None:
    """Remove the objects whose local files were deleted, and then upload the new and the modified files."""
    with _lock_state(url) as (directory, state):
        _check_writer(state)
        times = {name: time for name, time in _list_local_files(directory).items() if _is_mirrored(name)}
        remote.remove_objects(join_url(url, name) for name in state.modification_times if name not in times)
        for name in sorted(times, key=lambda name: name != RUN_FILE):  # it marks the prefix as a run
            if times[name] != state.modification_times.get(name):
                remote.upload_file(directory / name, join_url(url, name))
        state.objects, state.modification_times = _list_run_objects(url), times
