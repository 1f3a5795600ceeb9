"""Decodes the images of any source with the channels, tiling and intensity range that a model trained on."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastssl.runs.model_loader import read_model_input
from fastssl.runtime.distributed import DistributedContext
from fastssl_pipelines.decoding.bands import get_display_channels
from fastssl_pipelines.decoding.conversion import MAX_EDGE_LENGTH, DecodedImage, RawImage
from fastssl_pipelines.decoding.intensity import IntensityRange, IntensityScaler
from fastssl_pipelines.preparation.prepare import open_dataset, resolve_source_name
from fastssl_pipelines.preparation.spec import READER_VERSION
from fastssl_pipelines.preparation.versions import DatasetCache
from fastssl_pipelines.sources.memory import MemorySource
from fastssl_pipelines.sources.parallel_decode import DecodeLog, decode_samples, iter_decoded_images
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS, NONE, ReadOptions
from fastssl_pipelines.sources.registry import format_source
from fastssl_pipelines.sources.samples import SourceSample, check_sample_text, make_label
from fastssl_pipelines.sources.source import Source
from fastssl_pipelines.storage.dataset import PreparedDataset, is_prepared_dataset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.remote import is_absolute_location
from fastssl_pipelines.utils.terminal import logger, track_progress

MAX_DECODED_SIZE = 1024  # the shorter edge to which larger images are downscaled during decoding


def _iter_prepared_samples(
    dataset: PreparedDataset,
    intensity_range: IntensityRange | None,
    selected_names: Collection[str] | None,
    partition: slice,
) -> Iterator[SourceSample]:
    """High-bit-depth images that were stored with another `intensity_range` are mapped back to their source values."""
    manifest, positions = dataset.manifest, itertools.count()
    selected_positions = range(sum(split.images for split in manifest.splits.values()))[partition]
    stored_range = manifest.levels if manifest.all_deep and intensity_range not in (None, manifest.levels) else None
    for split in manifest.splits:
        reader = dataset.open_split(split)
        names, class_ids = dataset.read_names(split), reader.records["label"].tolist()
        for index, groups in enumerate(dataset.read_group_keys(split)):
            if next(positions) in selected_positions and (selected_names is None or names[index] in selected_names):
                pixels = reader.read_image(index)
                image = RawImage(stored_range.to_source_values(pixels) if stored_range else pixels, manifest.colour)
                label = make_label(class_ids[index], manifest.classes) if class_ids[index] >= 0 else None
                yield SourceSample(names[index], image, label, groups=groups)


def _iter_memory_samples(source: MemorySource, options: ReadOptions) -> Iterator[SourceSample]:
    if options.file_options not in (DEFAULT_READ_OPTIONS, ReadOptions(NONE)):
        raise UsageError(f"{source.name} has no files for {options.file_options} to apply to: remove that option")
    if options.groups not in (None, NONE):
        raise UsageError(f"{source.name} has no tables or directories for --groups {options.groups}: remove it")
    samples = source.iter_dataset_samples(options.axes)
    return (sample._replace(label=None) if options.labels else sample for sample in samples)


class ImageSource:
    """A source of images, opened for one model.

    Args:
        model: If fastssl trained it, its read options are the defaults, and its intensity range applies.
        source: A path, the name of a data set, or images in memory.
        read_options: The user's --labels, --include and similar options.
        draft_size: A large JPEG is decoded at the smallest scale that leaves a shorter edge of this size.
    """

    def __init__(
        self, model: object, source: Any, read_options: ReadOptions = DEFAULT_READ_OPTIONS, draft_size: int = 0
    ) -> None:
        self.input_spec, self.channel_count = input_spec, channel_count = read_model_input(model)
        merged_options = read_options.with_defaults(input_spec.read_options)
        self.read_options = options = merged_options.remove_resets()
        self.draft_size = draft_size
        self.skipped: dict[str, str] = {}
        self.source: MemorySource | Source | PreparedDataset
        if not isinstance(source, str | Path):
            self.source = MemorySource(source)
            self.name, version = self.source.name, self.source.fingerprint
        else:
            self.name = name = resolve_source_name(format_source(source))
            if is_absolute_location(name) and not is_prepared_dataset(name):
                prepared_options = DatasetCache(name).get_default_spec().read_options
                self.read_options = options = merged_options.inherit_prepared(prepared_options, name)
                expects_bands = bool(options.bands or channel_count not in (None, 3))
                self.source = Source(name, read_options=options, expects_bands=expects_bands)
                version = self.source.fingerprint
            else:
                self.source = open_dataset(name, read_options=read_options, input_spec=input_spec)
                self.read_options, version = DEFAULT_READ_OPTIONS, self.source.version
        self.state_key = version and repr((version, READER_VERSION, options, input_spec, draft_size))
        """Changes whenever the images or labels may have changed. It is empty if only decoding can tell."""
        if self.read_options.tile and read_options.tile is None and input_spec.read_options.tile:
            logger.info(f"Using the run's tile size of {options.tile} px: pass --tile 0 for whole images")

    def list_samples(
        self, selected_names: Collection[str] | None, partition: slice = slice(None)
    ) -> tuple[Iterable[SourceSample], int | None]:
        """Return the undecoded samples that may contain `selected_names`, and the image count of the whole source.

        `partition` limits the samples to those positions.
        """
        source = self.source
        if isinstance(source, PreparedDataset):
            image_count = sum(split.images for split in source.manifest.splits.values())
            return _iter_prepared_samples(
                source, self.input_spec.intensity_range, selected_names, partition
            ), image_count
        if isinstance(source, Source):
            samples, count = source.iter_all_samples(partition), source.count_images(include_unassigned=True)
        else:
            samples = itertools.islice(_iter_memory_samples(source, self.read_options), partition.start, partition.stop)
            count = source.count
        # A tile or page is named FILE#PART, and a tile of a page has two suffixes.
        file_names = {name.rsplit("#", depth)[0] for name in selected_names or () for depth in range(3)}
        return (sample for sample in samples if selected_names is None or sample.name in file_names), count

    def convert_image(self, image: DecodedImage, scaler: IntensityScaler) -> np.ndarray | Exception:
        """Return uint8 pixels with the model's channel count, or the reason to skip `image`."""
        actual, expected = image.channel_count, self.channel_count or 3
        if actual == expected:
            return scaler(image)
        if self.channel_count:
            return ValueError(f"it has {actual} channel(s), and the run expects {expected}: pass --bands")
        return scaler(image).take(get_display_channels(actual), 2)

    @property
    def _max_size(self) -> int:
        return MAX_EDGE_LENGTH if isinstance(self.source, PreparedDataset) else MAX_DECODED_SIZE

    def _count_samples(self) -> int:
        if isinstance(self.source, Source):
            return self.source.count_all_samples()
        samples, count = self.list_samples(None)
        return sum(1 for _ in samples) if count is None else count

    def decode_share(
        self, distributed: DistributedContext, log: DecodeLog
    ) -> Iterator[tuple[SourceSample, np.ndarray]]:
        """Like `decode_images`, for this rank's range of the samples. `log` receives what there is to report."""
        scaler, partition = (
            IntensityScaler(self.input_spec.intensity_range),
            distributed.get_partition(self._count_samples()),
        )
        is_last_rank = distributed.rank == distributed.world_size - 1  # an array may have more images than its length
        samples = map(
            check_sample_text,
            self.list_samples(None, slice(partition.start, None if is_last_rank else partition.stop))[0],
        )
        convert_image = partial(self.convert_image, scaler=scaler)
        results = iter_decoded_images(samples, self._max_size, convert_image, self.read_options, self.draft_size)
        for sample, result in track_progress(results, "Reading", None):
            if isinstance(result, DecodeLog):
                log.extend(result)
            else:
                yield sample, result
        self.log_notes(scaler)

    def decode_images(self, selected_names: Collection[str] | None = None) -> Iterator[tuple[SourceSample, np.ndarray]]:
        """Yield each sample with its uint8 pixels [H, W, C], which never depend on the other images."""
        scaler = IntensityScaler(self.input_spec.intensity_range)
        convert_image = partial(self.convert_image, scaler=scaler)
        samples, image_count = self.list_samples(selected_names)
        image_count = image_count if selected_names is None else len(selected_names)
        arguments = samples, image_count, self._max_size, convert_image, self.skipped, self.read_options
        for sample, pixels in decode_samples(*arguments, min_decode_size=self.draft_size):
            if selected_names is None or sample.name in selected_names:
                yield sample, pixels
        self.log_notes(scaler, is_whole_source=selected_names is None)

    def log_notes(self, scaler: IntensityScaler, is_whole_source: bool = True) -> None:
        """Log what was inferred, skipped or scaled individually. Call it after the last image."""
        if isinstance(self.source, Source) and is_whole_source:
            for note in self.source.get_notes(include_unassigned=True):
                logger.info(note)
        for warning in scaler.get_warnings():
            logger.warning(warning)
