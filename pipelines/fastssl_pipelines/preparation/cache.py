"""`fastssl cache`: lists and removes the entries under FASTSSL_HOME."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from fastssl_pipelines.preparation.writing.workspace import STAGING_SUFFIX, lock_staging_directory
from fastssl_pipelines.storage.dataset import PREVIOUS_VERSIONS_SUFFIX, read_manifest
from fastssl_pipelines.storage.locks import try_exclusive_lock
from fastssl_pipelines.utils.cache_paths import get_cache_root
from fastssl_pipelines.utils.errors import UsageError, format_suggestion

CACHE_SUBDIRECTORIES = ("data", "downloads", "embeddings", "features", "mirrors", "remote")  # a directory per entry
STAT_BLOCK_BYTES = 512


class CacheEntry(NamedTuple):
    name: str  # the path relative to the cache root
    size: int  # disk usage, in bytes
    directory: Path
    source: str = ""  # set for prepared datasets only
    description: str = ""
    merged_sources: tuple[str, ...] = ()

    def matches_name(self, name: str) -> bool:
        sources = self.source, *self.merged_sources
        path = str(Path(name).expanduser().resolve())
        return name in (self.name, self.directory.name, *sources) or path in (str(self.directory), *sources)


def _read_entry(directory: Path) -> CacheEntry:
    name = f"{directory.parent.name}/{directory.name}"
    # Blocks are counted because .beton files are sparse. `lstat` excludes the targets of symlinks.
    size = STAT_BLOCK_BYTES * sum(path.lstat().st_blocks for path in directory.rglob("*") if not path.is_dir())
    if directory.name.endswith(STAGING_SUFFIX):
        return CacheEntry(name, size, directory, description="an interrupted or running `prepare`")
    if not (manifest := read_manifest(directory)):
        return CacheEntry(name, size, directory)
    images = f"{manifest.image_count:,} images of up to {manifest.size} px"
    description = f"{images}, as {manifest.format}, from {manifest.name}"
    merged_sources = tuple(source.name for source in manifest.sources)
    return CacheEntry(name, size, directory, manifest.name, description, merged_sources)


def _delete_entry(directory: Path) -> None:
    if not directory.is_symlink():
        shutil.rmtree(directory)
        return
    target = directory.resolve()
    directory.unlink()
    if target.parent.name.endswith(PREVIOUS_VERSIONS_SUFFIX):  # the target of any other symlink belongs to the user
        shutil.rmtree(target)
        with suppress(OSError):
            target.parent.rmdir()


def cache(remove: str | Path | Sequence[str | Path] = ()) -> list[CacheEntry]:
    """Return the entries of the cache under FASTSSL_HOME, or remove some and return those.

    Args:
        remove: The names, directories or sources of the entries to remove.
    """
    paths = (path for kind in CACHE_SUBDIRECTORIES for path in sorted((get_cache_root() / kind).glob("[!.]*")))
    staging_directories = sorted(get_cache_root().glob(f"data/.*{STAGING_SUFFIX}"))
    entries = [_read_entry(path) for path in (*paths, *staging_directories) if path.is_dir()]
    if not remove:
        return entries
    names = [str(name) for name in ([remove] if isinstance(remove, str | Path) else remove)]
    for name in names:
        if not name or not any(entry.matches_name(name) for entry in entries):
            hint = format_suggestion(name, (entry.name for entry in entries)) or ": `fastssl cache` lists the entries"
            raise UsageError(f"--remove {name!r} matches no cache entry{hint}")
    selected = [entry for entry in entries if any(map(entry.matches_name, names))]
    with ExitStack() as locks:
        for entry in selected:
            if entry.directory.name.endswith(STAGING_SUFFIX):
                locks.enter_context(lock_staging_directory(entry.directory))
            elif not locks.enter_context(try_exclusive_lock(entry.directory)):
                raise UsageError(f"a run is training on {entry.name}, so nothing was removed: retry after it ends")
        for entry in selected:
            _delete_entry(entry.directory)
    return selected
