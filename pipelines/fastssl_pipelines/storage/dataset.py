"""A prepared dataset: a directory with the manifest, dataset.json, and the files of each split."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from fastssl_pipelines.decoding.intensity import IntensityRange
from fastssl_pipelines.storage import beton
from fastssl_pipelines.storage.dataset_files import LocalFiles, RemoteFiles
from fastssl_pipelines.storage.masks import MaskReader, get_mask_file_name
from fastssl_pipelines.storage.migrations import FIRST_FORMAT_WITH_GROUPS, LEGACY_GROUP_FILE, migrate_manifest
from fastssl_pipelines.storage.shard_index import ShardIndex, get_shard_name
from fastssl_pipelines.storage.sharded_reader import ShardedReader, StoredSplit
from fastssl_pipelines.storage.split_reader import (
    GROUP_ID_DTYPE,
    SplitReader,
    compute_index_checksum,
    make_corruption_error,
)
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.cache_paths import get_cache_root, get_writable_directory, lock_directory
from fastssl_pipelines.utils.errors import StorageError, UsageError
from fastssl_pipelines.utils.remote import is_url, join_url, read_object, stat_object

FORMAT_VERSION = 3
MANIFEST_FILE = "dataset.json"
MANIFEST_TAG = b'"written_by": "fastssl"'
DECODED_INDEX_FILE = "decoded.bin"  # only `prepare` reads it, to add images, so a dataset opens without it
URL_FILE = "dataset.url"  # marks the local directory of a remote dataset
PREVIOUS_VERSIONS_SUFFIX = ".fastssl-earlier"
# The manifest fields in `PreparedDataset.version`. Fields newer than format 1 count only if set, so old hashes hold.
_CONTENT_FIELDS = {"identity", "classes", "median_short_side", "repeats"}
HASHED_FIELDS = _CONTENT_FIELDS | {"format", "encoding", "size", "shrunk", "levels"}
HASHED_FIELDS_IF_SET = {"colour", "picked_bands", "leaked_count", "mask_classes", "mask_hash", "has_box_masks"}
MAX_LOADED_IMAGE_COUNT = 2_000_000  # of training images; see `PreparedDataset.has_lazy_index`
StorageFormat = Literal["beton", "wds"]
Encoding = Literal["auto", "raw", "jpeg"]
TestOrigin = Literal["test", "val", "holdout", "mixed", "unrecorded"]


class SplitInfo(BaseModel):
    images: int
    index_checksum: int
    shard_index: ShardIndex | None = Field(None, exclude_if=lambda index: index is None)  # of WebDataset shards


class SourceInfo(BaseModel):
    """One source of a merged dataset."""

    name: str
    prefix: str  # of the names of its images
    directory: str  # of its own prepared data


class Manifest(BaseModel):
    """The contents of dataset.json. The field names are part of the stored format."""

    written_by: Literal["fastssl"] = "fastssl"
    format_version: int = FORMAT_VERSION
    format: StorageFormat
    encoding: Encoding
    size: int  # the maximum length of the shorter edge
    shrunk: bool  # whether any image was downscaled to `size`
    name: str  # the dataset name or path that the user passed
    source: str
    source_fingerprint: str
    identity: str  # a hash of the images, labels and group ids, in order; a run resumes only if it is unchanged
    splits: dict[str, SplitInfo]
    classes: list[str]
    median_short_side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    colour: bool = True  # whether the channels are RGB; greyscale is stored as RGB
    picked_bands: tuple[int, ...] | None = None  # the 1-based source bands that --bands selected
    levels: IntensityRange | None  # the range that maps high-bit-depth images to uint8, if there are any
    given_levels: bool = False  # whether `levels` came from a run instead of from this data
    all_deep: bool = False  # whether `levels` was applied to every image
    files: dict[str, int]  # the size in bytes of every other file in the directory
    skipped: dict[str, str]  # the reason for each skipped image, by name
    reading: dict[str, Any] = {}  # the read options, such as --labels and --bands
    rules: int = 0  # the version of the layout inference that found the splits and labels
    summary: list[str] = []  # the inferred layout, as lines to log
    repeats: list[int] = []  # in formats 1 and 2, the indices of training images that duplicate an earlier one
    is_holdout: bool = False  # whether fastssl selected the test split
    test_origin: TestOrigin = "unrecorded"  # the source of the test split
    leaked_count: int = 0  # the test images that were removed because they share a group with training images
    mask_classes: list[str] = []  # the class name for each value of the segmentation masks; empty without masks
    mask_values: list[int] = []  # each class's packed value in the source's masks, if they are images
    mask_hash: str = ""  # a hash of the mask files, which `identity` excludes
    has_box_masks: bool = False  # whether some masks are filled bounding boxes
    sources: list[SourceInfo] = []  # stored only for a merged dataset, like the next field
    inherited_splits: str = ""  # the encoded split that each image of `sources` had in an earlier run
    is_shuffled: bool = Field(True, exclude_if=bool)  # False if the last shards hold images that were added later
    objects: dict[str, str] = Field({}, exclude_if=lambda keys: not keys)  # each file's key in object storage

    @property
    def shard_checksums(self) -> dict[str, int]:
        return {
            get_shard_name(split, shard): checksum
            for split, info in self.splits.items()
            for shard, checksum in enumerate(info.shard_index.checksums if info.shard_index else ())
        }

    @property
    def image_count(self) -> int:
        return sum(split.images for split in self.splits.values())

    @property
    def channel_count(self) -> int:
        return len(self.mean)

    @property
    def stored_shorter_edge(self) -> int:
        return min(self.median_short_side, self.size)


def is_prepared_dataset(location: Path | str) -> bool:
    """Check the start of the manifest, since other tools also write files named dataset.json."""
    if is_url(location):
        try:
            info = stat_object(url := join_url(location, MANIFEST_FILE))
        except StorageError:
            if stat_object(location):  # the signature of a file's URL is invalid for any other name
                return False
            raise
        return info is not None and MANIFEST_TAG in read_object(url, 0, min(info.size, 64))
    if not (path := Path(location, MANIFEST_FILE)).is_file():
        return False
    with path.open("rb") as file:
        return MANIFEST_TAG in file.read(64)


def get_group_file_name(split: str, format_version: int = FORMAT_VERSION) -> str:
    is_legacy = format_version < FIRST_FORMAT_WITH_GROUPS
    return LEGACY_GROUP_FILE.format(split=split) if is_legacy else f"{split}.groups.bin"


def _get_local_directory(location: Path | str, manifest_name: str) -> Path:
    """For a URL, download the manifest into a cache directory that is specific to its content."""
    if not is_url(url := str(location)):
        return Path(location)
    content = read_object(join_url(url, manifest_name))
    name = re.sub(r"[^\w-]", "_", url.rpartition("/")[2], flags=re.ASCII)[:40]
    content_hash = hashlib.sha256(url.encode() + content).hexdigest()[:16]
    directory = get_writable_directory(get_cache_root() / "remote" / f"{name}-{content_hash}")
    with lock_directory(directory):
        for file_name, data in ((URL_FILE, url.encode()), (MANIFEST_FILE, content)):
            if not (directory / file_name).exists():
                with atomic_write(directory / file_name) as temporary_path:
                    temporary_path.write_bytes(data)
    return directory


def _parse_manifest(location: Path | str, content: bytes) -> Manifest:
    try:
        fields = json.loads(content)
        if fields["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{location} was prepared by a newer fastssl: upgrade, or prepare the data again")
        return Manifest(**migrate_manifest(fields))
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, KeyError, TypeError, AttributeError) as error:
        raise make_corruption_error(f"{location}/{MANIFEST_FILE}", "it is not a valid manifest") from error


def read_manifest(location: Path | str) -> Manifest | None:
    """Return the manifest in a directory or under a URL, or None if it is missing or invalid."""
    try:
        if is_url(url := str(location)):
            return _parse_manifest(url, read_object(join_url(url, MANIFEST_FILE)))
        return _parse_manifest(location, Path(location, MANIFEST_FILE).read_bytes())
    except (UsageError, OSError):
        return None


def get_previous_versions_directory(directory: Path) -> Path:
    """Return where replaced versions are kept. It is a sibling of `directory`, so moving a version is a rename."""
    return directory.with_name(f".{directory.name}{PREVIOUS_VERSIONS_SUFFIX}")


class PreparedDataset:
    """A prepared dataset in a directory or under a URL. `version` hashes its content, options, and all names.

    For remote data, `directory` is in the cache, and holds only the manifest and the indexes that were downloaded.
    """

    def __init__(self, location: Path | str, remote_manifest_name: str = MANIFEST_FILE) -> None:
        self.directory = directory = _get_local_directory(location, remote_manifest_name)
        self.url = (directory / URL_FILE).read_text() if (directory / URL_FILE).is_file() else None
        self.location = self.url or directory
        self.manifest = manifest = _parse_manifest(self.location, (directory / MANIFEST_FILE).read_bytes())
        sizes = {name: size for name, size in manifest.files.items() if name != DECODED_INDEX_FILE or self.url}
        arguments = directory, sizes, manifest.shard_checksums
        self.files = RemoteFiles(*arguments, self.url, manifest.objects) if self.url else LocalFiles(*arguments)
        hashed_fields = manifest.model_dump(include=HASHED_FIELDS)
        hashed_fields |= manifest.model_dump(include=HASHED_FIELDS_IF_SET, exclude_defaults=True)
        digest = hashlib.sha256(json.dumps(hashed_fields).encode())
        for split, info in manifest.splits.items():
            digest.update(info.shard_index.names_hash.encode() if info.shard_index else self._read_names_file(split))
        self.version = digest.hexdigest()[:10]
        if isinstance(self.files, LocalFiles):
            self.files.archive = get_previous_versions_directory(directory) / self.version

    @property
    def current_directory(self) -> Path:
        """The location of this version's files, which move if `directory` is prepared again."""
        archived = get_previous_versions_directory(self.directory) / self.version
        return archived if archived.exists() else self.directory

    @property
    def has_lazy_index(self) -> bool:
        """Whether the index is too large to load and to permute, so that it is read one shard at a time."""
        train = self.manifest.splits["train"]
        return bool(train.shard_index) and train.images > MAX_LOADED_IMAGE_COUNT

    def open_split(self, split: str) -> SplitReader:
        """Verify the index of `split`, and return a reader with all of its sample fields.

        With `has_lazy_index`, each part of the index is verified when it is first used.
        """
        manifest, info = self.manifest, self.manifest.splits[split]
        if manifest.format == "beton":
            reader = beton.read_beton(self.files.get_path(f"{split}.beton"))
            if compute_index_checksum(reader.records) != info.index_checksum:
                raise make_corruption_error(reader.paths[0], "its index checksum does not match the manifest")
            reader.fields |= self._read_field_files(split)
        else:
            entries = info.index_checksum, info.shard_index, self._find_group_file(split)
            reader = ShardedReader(StoredSplit(split, self.files, info.images, manifest.channel_count, *entries))
            if not self.has_lazy_index:
                reader.load_index()
        if manifest.mask_classes:
            reader.masks = MaskReader(self.files.get_path(get_mask_file_name(split)), len(reader))
            reader.fields["has_mask"] = reader.masks.has_mask
        return reader

    def _find_group_file(self, split: str) -> str | None:
        name = get_group_file_name(split, self.manifest.format_version)
        return name if name in self.manifest.files else None

    def _read_field_files(self, split: str) -> dict[str, np.ndarray]:
        """Read the optional sample fields, each of which is stored in a file of its own."""
        name = self._find_group_file(split)
        return {"group": np.fromfile(self.files.get_path(name), GROUP_ID_DTYPE)} if name else {}

    def read_group_keys(self, split: str) -> list[tuple[str, ...]]:
        """Return each image's group as a tuple of group keys, which are unique to this dataset version."""
        group_ids = self._read_field_files(split).get("group")
        if group_ids is None:
            return [()] * self.manifest.splits[split].images
        return [(f"{self.version}={group_id}",) for group_id in group_ids.tolist()]

    def _read_names_file(self, split: str) -> bytes:
        return self.files.get_path(f"{split}.names.json").read_bytes()

    def read_names(self, split: str) -> list[str]:
        """Return each image's name in the source."""
        return json.loads(self._read_names_file(split))

    def read_sample_names(self, split: str, indices: np.ndarray) -> list[str]:
        """Return the names of the images at `indices` [N]. Only the names in their shards are read."""
        if not (shard_index := self.manifest.splits[split].shard_index):
            return list(map(self.read_names(split).__getitem__, indices))
        shard_starts, offsets = np.cumsum([0, *shard_index.images]), [0, *shard_index.name_stops]
        shards = shard_starts.searchsorted(indices, "right") - 1
        names = {
            shard: json.loads(b"[%b]" % self.files.read_range(f"{split}.names.json", *offsets[shard : shard + 2])[1:])
            for shard in np.unique(shards)
        }
        return [names[shard][index - shard_starts[shard]] for shard, index in zip(shards, indices, strict=True)]

    def __str__(self) -> str:
        sizes = " and ".join(f"{split.images:,} {name}" for name, split in self.manifest.splits.items())
        labels = f"{len(self.manifest.classes):,} classes" if self.manifest.classes else "no labels"
        if self.manifest.mask_classes:
            labels += f", masks of {len(self.manifest.mask_classes)} classes"
        channel_count = self.manifest.channel_count
        bands = "" if self.manifest.colour else f" of {channel_count} band{'s' * (channel_count > 1)}"
        return f"{sizes} images{bands}, {labels}, in {self.location}"


def try_open_dataset(location: Path | str) -> PreparedDataset | None:
    try:
        dataset = PreparedDataset(location)
        for split in dataset.manifest.splits:
            dataset.open_split(split)
    except (UsageError, FileNotFoundError, NotADirectoryError):
        return None
    return dataset
