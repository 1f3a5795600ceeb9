"""The cached versions of one source. Each is immutable, and named by a hash of its content and options."""

import glob
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from fastssl_pipelines.preparation.spec import PrepareSpec
from fastssl_pipelines.preparation.writing.workspace import Workspace, open_workspace
from fastssl_pipelines.sources.registry import DATASET_NAMES
from fastssl_pipelines.storage.dataset import PreparedDataset, read_manifest, try_open_dataset
from fastssl_pipelines.utils.atomic import atomic_write, sync_to_disk
from fastssl_pipelines.utils.cache_paths import compute_short_hash, get_cache_root, get_writable_directory, is_writable
from fastssl_pipelines.utils.terminal import logger


class CacheRecord(NamedTuple):
    spec: PrepareSpec
    directory_name: str
    summary: list[str]


class VersionIndex(BaseModel):
    """The mutable state of a source's cache."""

    results: list[CacheRecord] = []  # several specs can map to one directory, for example after files are touched
    chosen: CacheRecord | None = None  # the result of the last `prepare` call


def get_cache_prefix(name: str) -> Path:
    """Return the path of a source's cache directories, without the version suffix."""
    prefix = name if name in DATASET_NAMES else f"{Path(name).name[:40]}-{compute_short_hash(name)}"
    return get_cache_root() / "data" / prefix


def sync_directory(directory: Path) -> None:
    for path in (*directory.iterdir(), directory):
        sync_to_disk(path)


def _is_unscaled_at(dataset: PreparedDataset, size: int) -> bool:
    """Whether no image has been downscaled, and none would be at `size`."""
    tables = (dataset.open_split(split).records for split in dataset.manifest.splits)
    return not dataset.manifest.shrunk and all(((t["height"] <= size) | (t["width"] <= size)).all() for t in tables)


class DatasetCache:
    """To modify the cache, acquire the lock of `get_cache_prefix(name)` before constructing this."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.prefix = get_cache_prefix(name)
        self.index_file = get_cache_root() / "index" / f"{self.prefix.name}.json"
        try:
            self.index = VersionIndex(**json.loads(self.index_file.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):  # at worst, the source is read once more
            self.index = VersionIndex()
        self.records = []
        directories = self.prefix.parent.glob(f"{glob.escape(self.prefix.name)}*")
        for directory in sorted(directories, key=lambda path: path.lstat().st_mtime):
            if (manifest := read_manifest(directory)) and manifest.name == name:
                self.records.append(CacheRecord(PrepareSpec.from_manifest(manifest), directory.name, manifest.summary))
        existing_names = {record.directory_name for record in self.records}
        self.index.results = [record for record in self.index.results if record.directory_name in existing_names]
        self.records += self.index.results

    def get_default_spec(self) -> PrepareSpec:
        """Return the spec of the last `prepare` call if its dataset is still cached, or else the default options."""
        chosen = self.index.chosen
        if chosen and any(record.directory_name == chosen.directory_name for record in self.records):
            return chosen.spec
        for record in self.records:
            if record.directory_name == self.prefix.name:  # the first release stored one version, without a suffix
                return record.spec
        latest = self.records[-1].spec if self.records else PrepareSpec(self.name)
        return PrepareSpec(self.name, source=latest.source, fingerprint=latest.fingerprint)

    def open_record(self, record: CacheRecord) -> PreparedDataset | None:
        return try_open_dataset(self.prefix.parent / record.directory_name)

    def find_version(self, spec: PrepareSpec) -> tuple[CacheRecord, PreparedDataset] | None:
        for record in reversed(self.records):
            if record.spec.is_equivalent(spec) and (dataset := self.open_record(record)):
                return record._replace(spec=spec), dataset
        return None

    def find_compatible(self, spec: PrepareSpec) -> PreparedDataset | None:
        """Return a dataset with the pixels that `spec` would produce, even under another size or intensity range."""
        if spec.intensity_range:
            dataset = self.find_compatible(spec._replace(intensity_range=None))
            if dataset and dataset.manifest.levels in (None, spec.intensity_range):
                return dataset
        for size in dict.fromkeys([spec.size, *(record.spec.size for record in self.records)]):
            version = self.find_version(spec._replace(size=size))
            if version and (size == spec.size or _is_unscaled_at(version[1], spec.size)):
                return version[1]
        return None

    def add_version(self, write: Callable[[Workspace], None]) -> tuple[CacheRecord, PreparedDataset]:
        """Call `write` with a workspace, and keep the result unless an identical version is cached."""
        prefix = get_writable_directory(self.prefix)
        if prefix != self.prefix:
            logger.warning(f"{get_cache_root()} is read-only, so the prepared data is temporary")
        with open_workspace(prefix) as workspace:
            write(workspace)
            staged = PreparedDataset(staging_directory := workspace.dataset_directory)
            directory = prefix.with_name(f"{self.prefix.name}-{staged.version}")
            candidates = filter(None, map(try_open_dataset, (self.prefix, directory)))
            dataset = next((candidate for candidate in candidates if candidate.version == staged.version), None)
            if dataset is None:
                sync_directory(staging_directory)
                shutil.rmtree(directory, ignore_errors=True)  # if it exists, it is corrupt
                dataset = PreparedDataset(staging_directory.rename(directory))
        manifest = staged.manifest
        record = CacheRecord(PrepareSpec.from_manifest(manifest), dataset.directory.name, manifest.summary)
        if record not in self.index.results:
            self.index.results.append(record)
            self._save_index()
        return record, dataset

    def set_default(self, record: CacheRecord) -> None:
        if record != self.index.chosen:
            self.index.chosen = record
            self._save_index()

    def _save_index(self) -> None:
        if is_writable(self.index_file.parent):
            with atomic_write(self.index_file) as path:
                path.write_text(json.dumps(self.index.model_dump()))
