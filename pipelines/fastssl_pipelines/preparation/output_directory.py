"""Writes a dataset to the --out directory. The previous version is archived for the runs that use it."""

import re
from collections.abc import Callable
from pathlib import Path

from fastssl_pipelines.preparation.versions import get_cache_prefix, sync_directory
from fastssl_pipelines.preparation.writer import write_manifest
from fastssl_pipelines.preparation.writing.workspace import (
    Workspace,
    get_staging_directory,
    lock_staging_directory,
    open_workspace,
)
from fastssl_pipelines.storage import dataset as storage
from fastssl_pipelines.storage.dataset import (
    DECODED_INDEX_FILE,
    MANIFEST_FILE,
    PreparedDataset,
    is_prepared_dataset,
    read_manifest,
)
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger

DATA_FILE = re.compile(
    r"(train|test)(\.(beton|names\.json|table\.npy|(groups|scenes|masks)\.bin)|-\d{5,}\.(tar|idx))|"
    + re.escape(DECODED_INDEX_FILE)
)
OVERWRITE_HINT = "pass another --out, or --overwrite"


def _list_dataset_files(directory: Path) -> list[Path]:
    """Return the files that fastssl wrote, with the manifest first."""
    if not is_prepared_dataset(directory):
        return []
    manifest = read_manifest(directory)
    files = [path for path in directory.iterdir() if DATA_FILE.fullmatch(path.name)]
    return [directory / MANIFEST_FILE, *(path for path in files if not manifest or path.name in manifest.files)]


def check_outside_source(directory: Path, source_name: str) -> None:
    if directory == Path(source_name):
        raise UsageError(f"--out {directory} is the source itself: pass another directory")
    # The listing skips prepared directories, so these files would disappear from the source.
    if directory.is_relative_to(source_name) and not is_prepared_dataset(directory) and any(directory.glob("[!.]*")):
        raise UsageError(f"--out {directory} contains files of the source: pass another directory")


def _check_output_directory(directory: Path, source_name: str, overwrite: bool) -> None:
    if directory.is_file():
        raise UsageError(f"--out {directory} is a file, which fastssl did not write: expected a directory")
    if file := next((parent for parent in directory.parents if parent.is_file()), None):
        raise UsageError(f"{file} is a file, so {directory} cannot be created: pass another --out")
    check_outside_source(directory, source_name)
    if overwrite or not directory.exists():
        return
    foreign_files = set(directory.iterdir()) - {*_list_dataset_files(directory), directory / ".DS_Store"}
    check_replaceable(directory, [path.name for path in foreign_files], source_name)


def check_replaceable(location: Path | str, foreign_names: list[str], source_name: str) -> None:
    """Raise UsageError if `location` has `foreign_names`, or the prepared data of another source."""
    if foreign_names:
        raise UsageError(f"{location} contains {min(foreign_names)}, which fastssl did not write: {OVERWRITE_HINT}")
    if (manifest := read_manifest(location)) and manifest.name != source_name:
        raise UsageError(f"{location} contains the prepared data of {manifest.name}: {OVERWRITE_HINT}")


def _move_files(directory: Path, files: list[Path], destination: Path) -> None:
    """Move `files` out of `directory`: atomically if it contains nothing else and `destination` is empty."""
    is_exclusive = len(files) == len(list(directory.iterdir())) and not any(destination.glob("*"))
    if is_exclusive and Path.cwd() not in (directory, destination):
        directory.rename(destination)
        return
    destination.mkdir(exist_ok=True)
    for path in files:
        target = backup = destination / path.name
        while backup.exists():
            backup = backup.with_name(f"{backup.name}.old")
        if backup != target:
            target.rename(backup)
            logger.info(f"Renamed {target} to {backup.name}")
        path.rename(target)


def _archive_version(dataset: PreparedDataset) -> None:
    archive = storage.get_previous_versions_directory(dataset.directory) / dataset.version
    if not archive.exists():
        archive.parent.mkdir(exist_ok=True)
        _move_files(dataset.directory, _list_dataset_files(dataset.directory), archive)
    link = Path(f"{get_cache_prefix(str(dataset.directory))}-{dataset.version}")  # for `fastssl cache`
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(archive)
    logger.info(f"The previous data of {dataset.directory} is kept until `fastssl cache --remove {link.name}`")


def _update_manifest(previous: PreparedDataset, staged: PreparedDataset) -> None:
    """Keep the files of `previous`, whose images equal those of `staged` but may be divided into other shards.

    DECODED_INDEX_FILE is replaced only by one of the same size, so that a kill leaves it valid for either manifest.
    """
    manifest = staged.manifest
    if (manifest.files, manifest.splits) != (previous.manifest.files, previous.manifest.splits):
        kept_fields = {name: getattr(previous.manifest, name) for name in ("format_version", "files", "splits")}
        write_manifest(staged.directory, manifest.model_copy(update=kept_fields))
        sync_directory(staged.directory)
    elif DECODED_INDEX_FILE in manifest.files:
        (staged.directory / DECODED_INDEX_FILE).replace(previous.directory / DECODED_INDEX_FILE)
    (staged.directory / MANIFEST_FILE).replace(previous.directory / MANIFEST_FILE)


def finish_interrupted_replacement(directory: Path, source_name: str) -> None:
    """Move the new version into `directory`, if a job was killed after it had archived the previous one."""
    staging_directory = Workspace(root := get_staging_directory(directory)).dataset_directory
    if directory.exists() or not storage.get_previous_versions_directory(directory).exists() or not root.exists():
        return
    with lock_staging_directory(root):
        if (staged := storage.try_open_dataset(staging_directory)) and staged.manifest.name == source_name:
            sync_directory(staging_directory)
            staging_directory.rename(directory)


def write_output_directory(
    directory: Path, source_name: str, overwrite: bool, write: Callable[[Workspace], None]
) -> PreparedDataset:
    """Call `write` with a workspace, then move its files into `directory`."""
    _check_output_directory(directory, source_name, overwrite)
    with open_workspace(directory) as workspace:
        write(workspace)
        sync_directory(staging_directory := workspace.dataset_directory)
        _check_output_directory(directory, source_name, overwrite)  # writing can take hours
        if previous := storage.try_open_dataset(directory):
            if previous.version == (staged := PreparedDataset(staging_directory)).version:
                _update_manifest(previous, staged)
                return PreparedDataset(directory)
            _archive_version(previous)
        for path in _list_dataset_files(directory):  # corrupt, or already archived
            path.unlink()
        _move_files(staging_directory, _list_dataset_files(staging_directory)[::-1], directory)
    return PreparedDataset(directory)
