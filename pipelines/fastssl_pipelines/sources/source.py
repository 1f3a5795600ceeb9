"""Reads a directory, an archive or a data file as a stream of samples."""

import lzma
import pickle
import posixpath
import tarfile
import zipfile
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import count, groupby, islice
from pathlib import Path

from fastssl_pipelines.sources.annotations.discovery import list_table_paths
from fastssl_pipelines.sources.containers import arrays, native, parquet
from fastssl_pipelines.sources.containers.beton import read_beton_samples
from fastssl_pipelines.sources.file_types import ARRAYS, CLASS_FILES, HDF5, IMAGES, is_volume_name, summarize_file_types
from fastssl_pipelines.sources.layout.inference import SourceLayout
from fastssl_pipelines.sources.listing import MASK, NOT_INCLUDED, UNASSIGNED_REASONS, Listing
from fastssl_pipelines.sources.payloads import read_payloads, sort_by_read_order
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS, FROM_DIRECTORIES, NONE, ReadOptions
from fastssl_pipelines.sources.samples import KeyFilter, SourceSample, compute_sample_key, match_class_spellings
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.remote import is_url

CORRUPTION_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pickle.UnpicklingError, EOFError)


@contextmanager
def _report_corruption(path: Path | str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (*CORRUPTION_ERRORS, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"{path} is corrupt, or its suffix is wrong ({reason}): fetch a new copy") from error


class Source:
    """Lists and fingerprints the files at `path`, which may be a URL. Archives and label files are read on first use.

    Args:
        dataset_name: The known dataset that the files are a copy of, if any.
        expects_bands: Whether a single 3-D array is more likely one multi-band image than a stack of images.
    """

    def __init__(
        self,
        path: Path | str,
        dataset_name: str | None = None,
        read_options: ReadOptions = DEFAULT_READ_OPTIONS,
        expects_bands: bool = False,
    ) -> None:
        self.path = path = path if is_url(path) else Path(path).resolve()
        self.dataset_name = dataset_name
        self.read_options = read_options
        self._notes: list[str] = []
        self._sampled_files: array | None = None
        with _report_corruption(path):
            self._listing = listing = Listing(path, dataset_name, read_options, expects_bands)
        # --include may match only the names of joined images, which are added by `layout`.
        if listing.kind == IMAGES and not listing.select_files(IMAGES) and NOT_INCLUDED not in listing.skip_reasons:
            raise self._make_no_images_error()
        table_paths = list(list_table_paths(listing, read_options.label_tables, read_options.group_column))
        self.has_label_files = bool(table_paths) or CLASS_FILES in listing.kinds
        self.fingerprint = listing.compute_fingerprint(table_paths) + listing.compute_mask_fingerprint()
        listing.close()

    def _make_no_images_error(self) -> UsageError:
        listing, reasons, options = self._listing, self._listing.skip_reasons, self.read_options.file_options
        if self.read_options.mask_glob and MASK in reasons:
            return UsageError(
                f"--masks {self.read_options.masks} matches every image of {self.path}: expected only masks"
            )
        if options.include or options.exclude:
            example = f" such as {listing.get_path(reasons.index(NOT_INCLUDED))}" if NOT_INCLUDED in reasons else ""
            return UsageError(f"{options} leaves no images of {self.path}: globs match paths inside it{example}")
        known = f"the files of {self.dataset_name}" if self.dataset_name else "a dataset for `prepare NAME --from`"
        unread = [name for file, name in enumerate(listing.names) if not listing.kinds[file] and not reasons[file]]
        contents = f" in a supported format (found {summarize_file_types(unread)})" if unread else ""
        expected = f"image or video files, an archive, parquet, NumPy, HDF5 or .beton, or {known}"
        return UsageError(f"{self.path} contains no images{contents}: expected {expected}")

    @cached_property
    def layout(self) -> SourceLayout:
        with _report_corruption(self.path), closing(self._listing):
            layout = SourceLayout(self._listing, self.read_options)
        if not layout.image_files and not layout.container_files:
            raise self._make_no_images_error()
        column = self.read_options.group_column
        has_parquet = any(self._listing.kinds[file] == "parquet" for file in layout.container_files)
        if column not in (None, NONE) and not layout.groups and not has_parquet:
            raise UsageError(
                f"--groups {column} matches no column of a table in {self.path}: "
                f"expected a column name, {FROM_DIRECTORIES}, a directory depth or {NONE}"
            )
        return layout

    def restrict_to_sample(self, image_count: int) -> bool:
        """Read only about `image_count` evenly spaced training images. Return False if that would omit few or none."""
        files = [file for file in self.layout.image_files if self.layout.splits[file] in (None, "train")]
        if (step := len(files) // image_count) > 1 and self.count_images():
            self._sampled_files = array("i", files[::step])
        return bool(self._sampled_files)

    def count_images(self, include_unassigned: bool = False) -> int | None:
        """Return the number of image files to read, or None if the images are in containers, videos or volumes."""
        if self.layout.container_files:
            return None
        listing = self._listing
        files = self._sampled_files or listing.select_files(IMAGES, UNASSIGNED_REASONS if include_unassigned else ())
        return (
            None if any(listing.is_video(file) or is_volume_name(listing.names[file]) for file in files) else len(files)
        )

    def count_all_samples(self) -> int:
        """Return the length of `iter_all_samples`. This reads container files, but decodes nothing."""
        if self.layout.container_files:
            return sum(1 for _ in self._iter_samples(strict=False))
        return len(self._listing.select_files(IMAGES, UNASSIGNED_REASONS))

    def iter_all_samples(self, positions: slice = slice(None)) -> Iterator[SourceSample]:
        """Yield the samples for inference, including unassigned ones. An ambiguous layout yields no labels.

        Only the samples at `positions` are yielded, and other image files are not read.
        """
        if self.layout.container_files:
            samples: Iterator[SourceSample] = islice(self._iter_samples(strict=False), positions.start, positions.stop)
        else:
            samples = self._iter_samples(strict=False, positions=positions)
        if self.layout.ambiguities:
            return (sample._replace(label=None) for sample in samples)
        pairs = set(zip(self.layout.labels, self.layout.splits, strict=True))
        train_labels = [label for label, split in pairs if label and split in (None, "train")]
        matches = match_class_spellings(train_labels, [label for label, _ in pairs if label])
        return (s._replace(label=matches[s.label]) if s.label in matches else s for s in samples)

    def iter_dataset_samples(self, is_required: KeyFilter | None = None) -> Iterator[SourceSample]:
        """Yield the samples to prepare. An ambiguous layout raises UsageError.

        With `is_required`, samples have a key, and an image file whose key it rejects has an empty payload.
        """
        if self.layout.ambiguities:
            raise UsageError(self.layout.ambiguities[0])
        if (glob := self.read_options.mask_glob) and not self._listing.select_requested_masks():
            raise UsageError(f"--masks {glob} matches no file: expected a glob for paths inside {self.path}")
        return self._iter_samples(True, is_required)

    def check_storage(self) -> None:
        """Raise the StorageError of an earlier read, which a decoder may have mistaken for a corrupt file."""
        if self._listing.remote:
            self._listing.remote.check_failure()

    def get_notes(self, include_unassigned: bool = False, has_masks: bool = False) -> list[str]:
        """Return messages about what was inferred and skipped. They are complete once the samples have been read."""
        skipped = self.layout.describe_skipped_files(UNASSIGNED_REASONS * include_unassigned + (MASK,) * has_masks)
        return list(dict.fromkeys(self.layout.notes + self._notes + skipped))

    def _iter_samples(
        self, strict: bool, is_required: KeyFilter | None = None, positions: slice = slice(None)
    ) -> Iterator[SourceSample]:
        layout, listing = self.layout, self._listing
        image_files = self._sampled_files or listing.select_files(IMAGES, () if strict else UNASSIGNED_REASONS)
        if positions != slice(None):
            image_files = array("i", sorted(sort_by_read_order(listing, image_files)[positions]))
        keys = listing.compute_file_keys() if is_required else bytes(len(listing.names))
        is_read = bytes(map(is_required, keys)) if is_required else b"\1" * len(keys)
        payloads = read_payloads(listing, array("i", filter(is_read.__getitem__, image_files)))
        with _report_corruption(self.path), closing(listing):
            for file in sort_by_read_order(listing, image_files):
                name, label = listing.get_sample_name(file), layout.labels[file]
                if self.dataset_name == "tiny-imagenet" and self.read_options.labels is None:
                    label = native.get_tiny_imagenet_label(name, label)
                split, origin, skip_reason = layout.splits[file], layout.origins[file], listing.skip_reasons[file]
                payload, groups = next(payloads)[1] if is_read[file] else b"", layout.groups.get(file, ())
                yield SourceSample(name, payload, label, split, origin, skip_reason, None, groups, keys[file])
            for _, files in groupby(layout.container_files, lambda file: listing.get_directory(file).archive):
                yield from self._iter_container_samples(list(files), strict, keys)

    def _iter_container_samples(self, files: list[int], strict: bool, keys: Sequence[int]) -> Iterator[SourceSample]:
        """`files` are all in one archive or all on disk, and so are of one kind."""
        layout, listing, options = self.layout, self._listing, self.read_options
        entries = [listing.get_entry(file) for file in files]
        file_by_name = {entry.name: file for entry, file in zip(entries, files, strict=True)}
        kind = str(listing.kinds[files[0]])
        uses_labels = options.labels not in (FROM_DIRECTORIES, NONE)
        if kind == "parquet":
            group_column = NONE if self.dataset_name and not options.groups else options.group_column
            samples = parquet.read_parquet_samples(entries, self._notes, strict, group_column)
        elif kind == ARRAYS:
            samples = arrays.read_array_samples(entries, self._notes, strict, uses_labels, options.axes)
        elif kind == HDF5:
            directory_path = listing.get_directory(files[0]).path
            samples = arrays.read_hdf5_samples(entries, self._notes, strict, uses_labels, options.axes, directory_path)
        else:
            samples = read_beton_samples(entries) if kind == "beton" else native.READERS[kind](entries)
        directory = listing.get_directory(files[0])
        prefix = directory.prefix.removesuffix(posixpath.join(directory.inner_path, ""))
        counters = {file: count() for file in files}
        for entry, sample in samples:
            file = file_by_name[entry.name]
            label = sample.label if uses_labels and sample.label else layout.labels[file]
            split = sample.split or layout.splits[file]
            name, groups = prefix + sample.name + directory.suffix, layout.groups.get(file, ()) + sample.groups
            key = keys[file] and compute_sample_key(keys[file], next(counters[file]), name)
            yield SourceSample(name, sample.payload, label, split, layout.origins[file], groups=groups, key=key)
