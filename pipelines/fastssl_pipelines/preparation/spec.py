"""The inputs that determine the content of a prepared dataset."""

from pathlib import Path
from typing import NamedTuple

from fastssl_pipelines.decoding.intensity import IntensityRange
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from fastssl_pipelines.sources.registry import DATASET_NAMES
from fastssl_pipelines.storage.dataset import Encoding, Manifest, StorageFormat
from fastssl_pipelines.utils.remote import is_url

DEFAULT_SIZE = 256
READER_VERSION = 5  # increment when the same files are read differently, to invalidate cached datasets


class ModelInputSpec(NamedTuple):
    """How a model's training images were read, so that its other inputs are read the same way."""

    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    intensity_range: IntensityRange | None = None


NO_INPUT_SPEC = ModelInputSpec()


class PrepareSpec(NamedTuple):
    """The cache key of a prepared dataset. It is stored as a JSON array, so the field order is fixed."""

    name: str
    format: StorageFormat = "beton"
    size: int = DEFAULT_SIZE
    encoding: Encoding = "auto"
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    source: str = ""  # the path or URL of the source files, or of their download
    fingerprint: str = ""
    reader_version: int = READER_VERSION
    intensity_range: IntensityRange | None = None  # a run's range, which overrides the estimate from the data

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "PrepareSpec":
        # Every reader version reads a known dataset as published, and a missing source cannot be read again.
        is_current = manifest.name in DATASET_NAMES or not (is_url(manifest.source) or Path(manifest.source).exists())
        return cls(
            manifest.name,
            manifest.format,
            manifest.size,
            manifest.encoding,
            ReadOptions.from_arguments(*map(manifest.reading.get, ReadOptions._fields)),
            manifest.source,
            manifest.source_fingerprint,
            READER_VERSION if is_current else manifest.rules,
            manifest.levels if manifest.given_levels else None,
        )

    @property
    def has_source_files(self) -> bool:
        return is_url(self.source) or (Path(self.source).is_absolute() and Path(self.source).exists())

    @property
    def decoding_options(self) -> tuple[object, ...]:
        """The fields that determine the stored bytes of an unscaled image, given its file."""
        return self.size, self.encoding, self.read_options, self.reader_version

    def is_equivalent(self, other: "PrepareSpec") -> bool:
        """Compare every field except `source`, since the same files may have moved."""
        return self._replace(source=other.source) == other
