"""Resolves a dataset name, a path or in-memory data to a prepared dataset."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from fastssl_pipelines.decoding.intensity import IntensityRange
from fastssl_pipelines.preparation.inherited_splits import SplitHistory, inherit_splits
from fastssl_pipelines.preparation.masks import may_have_masks
from fastssl_pipelines.preparation.merge import MergeInput, check_same_channels, write_merged_dataset
from fastssl_pipelines.preparation.migrations import matches_stored_fingerprint, warn_if_misread
from fastssl_pipelines.preparation.output_directory import (
    check_outside_source,
    finish_interrupted_replacement,
    write_output_directory,
)
from fastssl_pipelines.preparation.output_url import check_url_outside_source, write_output_url
from fastssl_pipelines.preparation.source_list import derive_source_options, is_nested_source, make_short_names
from fastssl_pipelines.preparation.spec import DEFAULT_SIZE, NO_INPUT_SPEC, READER_VERSION, ModelInputSpec, PrepareSpec
from fastssl_pipelines.preparation.versions import DatasetCache, get_cache_prefix
from fastssl_pipelines.preparation.writer import write_dataset
from fastssl_pipelines.preparation.writing.workspace import Workspace, remove_committed_workspace
from fastssl_pipelines.sources.memory import MemorySource
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS, NONE, LabelsArgument, ReadOptions
from fastssl_pipelines.sources.registry import (
    DATASET_NAMES,
    KNOWN_DATASETS,
    SYNTHETIC_DATASET,
    format_source,
    list_sources,
)
from fastssl_pipelines.sources.samples import KeyFilter, SourceSample, compute_sample_key, make_label
from fastssl_pipelines.sources.source import Source
from fastssl_pipelines.sources.synthetic import generate_shape_samples
from fastssl_pipelines.storage import dataset as storage
from fastssl_pipelines.storage.dataset import Encoding, Manifest, PreparedDataset, StorageFormat, try_open_dataset
from fastssl_pipelines.utils.cache_paths import get_cache_root, is_writable, lock_directory
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.remote import is_absolute_location, is_url
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.url_arguments import accept_urls

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+")
MIN_SIZE = 8
MAX_SOURCE_COUNT = 256
SAMPLE_IMAGE_COUNT = 100
Writer = Callable[[Workspace], None]
SourceArgument = str | MemorySource  # a resolved name, or images in memory


def resolve_source_name(data: str) -> str:
    """Return a dataset name, a Hugging Face id or a URL unchanged, and a path in absolute form."""
    if is_url(data):
        return data
    path = Path(data).expanduser()
    if data in DATASET_NAMES or (HUB_ID_PATTERN.fullmatch(data) and not Path(path.parts[0]).exists()):
        return data
    if not path.exists():
        raise UsageError(f"{data} does not exist: pass a path, a Hugging Face id, or one of {', '.join(DATASET_NAMES)}")
    return str(path.resolve())


def _get_source_name(source: SourceArgument) -> str:
    return source if isinstance(source, str) else source.name


def _resolve_sources(data: Any) -> list[SourceArgument]:
    """Return each source of `data` once."""
    if len(items := list_sources(data)) > MAX_SOURCE_COUNT:
        raise UsageError(f"there are {len(items):,} sources: expected at most {MAX_SOURCE_COUNT}, such as directories")
    sources: list[SourceArgument] = [
        resolve_source_name(format_source(item)) if isinstance(item, str | Path) else MemorySource(item)
        for item in items
    ]
    names = list(map(_get_source_name, sources))
    return [source for source in dict.fromkeys(sources) if not is_nested_source(_get_source_name(source), names)]


def _join_source_names(sources: Sequence[SourceArgument]) -> str:
    return " + ".join(map(_get_source_name, sources))


def _resolve_source_path(name: str, from_: str | Path | None) -> Path | str | None:
    if from_ is not None and name not in KNOWN_DATASETS:
        raise UsageError(f"--from goes with {', '.join(KNOWN_DATASETS)}, not {name}: pass other data as the source")
    location = name if is_absolute_location(name) else from_
    path = location if is_url(location) or location is None else Path(location).expanduser()
    if isinstance(path, Path) and not path.exists():
        raise UsageError(f"--from {path} does not exist: expected a directory, an archive or a parquet file")
    if path and storage.is_prepared_dataset(path):
        raise UsageError(f"{path} is prepared already: pass it to --data")
    return path


def _resolve_size(options: ReadOptions, previous: PrepareSpec) -> int:
    """Tiles keep their resolution, unless `previous` has the same tile size and so was chosen for them."""
    return previous.size if options.tile == previous.read_options.tile else max(previous.size, options.tile or 0)


def _open_source(spec: PrepareSpec, path: Path | str) -> tuple[PrepareSpec, Source]:
    """List the files at `path`, and return them with `spec` updated to their location and fingerprint."""
    source = Source(path, spec.name if spec.name in KNOWN_DATASETS else None, spec.read_options)
    return spec._replace(source=str(source.path), fingerprint=source.fingerprint), source


def _apply_class_names(samples: Iterable[SourceSample], classes: list[str]) -> Iterator[SourceSample]:
    for sample in samples:
        if (label := sample.label) and label.name.isdecimal() and label.order < len(classes):
            sample = sample._replace(label=make_label(label.order, classes))
        yield sample


def _check_known_dataset(manifest: Manifest, options: ReadOptions) -> None:
    expected, classes = KNOWN_DATASETS[manifest.name], tuple(manifest.classes)
    is_other = any(classes == other.classes for other in KNOWN_DATASETS.values() if other is not expected)
    has_valid_classes = len(classes) <= expected.class_count and not is_other if classes else options.labels == NONE
    image_size = min(expected.image_size, options.tile or expected.image_size)
    if not has_valid_classes or manifest.median_short_side != image_size:
        raise UsageError(
            f"{manifest.source} is not {manifest.name}, which has {expected.class_count} classes of "
            f"{expected.image_size} px images: check --from, or pass the path as the source"
        )


def _read_samples(
    spec: PrepareSpec, source: Source | MemorySource | None, is_required: KeyFilter
) -> Iterable[SourceSample]:
    samples: Iterable[SourceSample]
    if isinstance(source, Source):
        samples = source.iter_dataset_samples(is_required)
    else:
        unkeyed = source.iter_dataset_samples(spec.read_options.axes) if source else generate_shape_samples()
        samples = (
            sample._replace(key=compute_sample_key(spec.fingerprint, index)) for index, sample in enumerate(unkeyed)
        )
    if spec.name in KNOWN_DATASETS:
        samples = _apply_class_names(samples, list(KNOWN_DATASETS[spec.name].classes))
    if spec.read_options.labels == NONE:
        samples = (sample._replace(label=None) for sample in samples)
    return samples


def _write_source(
    spec: PrepareSpec,
    source: Source | MemorySource | None,
    workspace: Workspace,
    replaced: PreparedDataset | None = None,
    is_incremental: bool = False,
) -> None:
    """If `source` is None, `spec.name` is downloaded or generated. See `write_dataset` for the last parameters."""
    name, options = spec.name, spec.read_options
    if source is None and name != SYNTHETIC_DATASET:
        from fastssl_pipelines.sources.downloads import download_dataset  # its dependencies are slow to import

        path = spec.source if spec.has_source_files else download_dataset(name, get_cache_root() / "downloads")
        spec, source = _open_source(spec, path)
    if not isinstance(source, Source) and options.file_options not in (DEFAULT_READ_OPTIONS, ReadOptions(NONE)):
        raise UsageError(f"{options.file_options} cannot apply, since {name} has no files: remove it")
    if options.groups not in (None, NONE) and (name in DATASET_NAMES or not isinstance(source, Source)):
        reason = "keeps its published splits" if name in KNOWN_DATASETS else "has no table or directories"
        raise UsageError(f"--groups {options.groups} cannot apply, since {name} {reason}: remove it")
    if options.requires_masks and (name in DATASET_NAMES or not isinstance(source, Source)):
        raise UsageError(f"{options.mask_options} cannot apply, since {name} has no mask files: remove it")
    logger.info(f"Preparing {name}")
    read_samples = partial(_read_samples, spec, source)
    manifest = write_dataset(workspace, read_samples, spec, source, replaced, is_incremental)
    if name in KNOWN_DATASETS:
        _check_known_dataset(manifest, options)


def _log_summary(summary: list[str]) -> None:
    for line in summary:
        logger.info(line)


def _resolve_output(
    out: str | Path, source_names: list[str], source_path: Path | str | None, format: StorageFormat | None
) -> Path | str:
    if is_url(out):
        if format == "beton":
            raise UsageError(f"--format beton is one local file, so it cannot be written to {out}: pass --format wds")
        for source_name in (*source_names, str(source_path)):
            check_url_outside_source(out, source_name)
        return out
    directory = Path(out).expanduser().resolve()
    if directory.is_relative_to(get_cache_root() / "data"):
        raise UsageError(f"--out {directory} is in the cache, which is immutable: pass another directory, or omit it")
    for source_name in source_names if len(source_names) > 1 else ():
        check_outside_source(directory, source_name)
    return directory


@accept_urls("out")
def prepare(
    source: str | Path | Sequence[str | Path],
    from_: str | Path | None = None,
    out: str | Path | None = None,
    format: StorageFormat | None = None,
    size: int | None = None,
    encoding: Encoding | None = None,
    labels: LabelsArgument = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    overwrite: bool = False,
    bands: int | str | Sequence[int | str] | None = None,
    axes: str | None = None,
    tile: int | None = None,
    groups: str | int | None = None,
    masks: str | Path | None = None,
    mask_ignore: str | int | None = None,
    frame_interval: float | None = None,
) -> PreparedDataset:
    """Convert a source into a prepared dataset, or return the existing one if it is up to date.

    `format`, `size` and `encoding` default to the values that the source was last prepared with. An interrupted
    call resumes when it is repeated.

    Args:
        source: A directory, an archive, a data file, a URL, a Hugging Face dataset id, or a name such as `cifar10`.
            A list of these, which may include prepared directories, is merged.
        from_: A local copy of the named dataset, to read in place of a download.
        out: The output directory or URL. By default, the dataset is written to the cache under FASTSSL_HOME.
        format: `beton` for FFCV files, or `wds` for WebDataset shards. A URL requires `wds`.
        size: The maximum length of an image's shorter edge, in pixels. Larger images are downscaled.
        encoding: `raw`, `jpeg`, or `auto`, which uses JPEG for colour images of over 128 x 128 pixels.
        labels: `folders`, `none`, or annotation files as FILE or FILE:COLUMN. By default, labels are detected.
        include: Globs. Only the files that match one are read.
        exclude: Globs. The files that match one are skipped.
        overwrite: Whether `out` may contain other files, or the prepared data of another source.
        bands: The 1-based channels to keep, in order, such as `4,3,2`.
        axes: The axis order of arrays, such as `CHW`.
        tile: The edge length, in pixels, of the tiles to cut each image into.
        groups: What identifies related images: a column name, `folders`, a directory depth, or `none`.
        masks: A glob for the mask images or the COCO or VOC files, or `none`. By default, masks are detected.
        mask_ignore: The mask value, `R,G,B` colour or class name of unlabelled pixels, or `none`.
        frame_interval: The seconds between the frames that are read from a video. The default is 1. If it is set,
            videos are also read beside images.
    """
    sources = _resolve_sources(source)
    if not all(isinstance(item, str) for item in sources):
        raise UsageError("prepare expects paths or names as its source: pass images in memory to `train` or `eval`")
    name = _join_source_names(sources)
    if size is not None and size < MIN_SIZE:
        raise UsageError(f"--size {size} is too small: expected at least {MIN_SIZE}")
    for flag, value, choices in (("format", format, StorageFormat), ("encoding", encoding, Encoding)):
        if value not in (None, *get_args(choices)):
            raise UsageError(f"--{flag} cannot be {value!r}: expected one of {', '.join(get_args(choices))}")
    requested = ReadOptions.from_arguments(
        labels, include, exclude, bands, axes, tile, groups, masks, mask_ignore, frame_interval
    )
    options = requested.remove_resets()
    path = _resolve_source_path(name, from_) if len(sources) == 1 or from_ else None
    location = _resolve_output(out, list(map(_get_source_name, sources)), path, format) if out else None
    local_directory = location if isinstance(location, Path) else get_cache_prefix(location or name)
    with lock_directory(local_directory):
        cache = DatasetCache(name)
        previous = cache.get_default_spec()
        if isinstance(location, Path):
            finish_interrupted_replacement(location, name)
        dataset = try_open_dataset(location) if location else None
        if dataset and dataset.manifest.name == name:
            previous = PrepareSpec.from_manifest(dataset.manifest)
        elif location:
            previous = PrepareSpec(name, source=previous.source)
        spec = previous._replace(
            format="wds" if is_url(location) else format or previous.format,
            size=size or _resolve_size(options, previous),
            encoding=encoding or previous.encoding,
            read_options=options,
            reader_version=READER_VERSION,
        )
        if len(sources) > 1:
            spec, write = _plan_merge(spec, _open_inputs(sources, spec, None, requested, NO_INPUT_SPEC), "")
        else:
            spec, file_source = _open_source(spec, path) if path else (spec, None)
            write = partial(_write_source, spec, file_source, replaced=dataset, is_incremental=bool(location))
        if location:
            if not dataset or not PrepareSpec.from_manifest(dataset.manifest).is_equivalent(spec):
                if isinstance(location, str):
                    dataset = write_output_url(location, name, overwrite, write)
                else:
                    dataset = write_output_directory(location, name, overwrite, write)
            else:
                remove_committed_workspace(local_directory, dataset.url)
            _log_summary(dataset.manifest.summary)
            return dataset
        version = cache.find_version(spec)
        if not version and not is_writable((cache_root := get_cache_root()) / "data"):
            raise UsageError(f"{cache_root} is read-only: pass --out, or set FASTSSL_HOME to a writable directory")
        record, dataset = version or cache.add_version(write)
        cache.set_default(record)
        _log_summary(record.summary)
        return dataset


def _open_prepared(directory: str, options: ReadOptions, input_spec: ModelInputSpec) -> PreparedDataset:
    dataset = PreparedDataset(directory)
    stored_options = PrepareSpec.from_manifest(dataset.manifest).read_options
    if options.with_defaults(stored_options).remove_resets() != stored_options:
        raise UsageError(f"{directory} is prepared already, so {options} cannot apply: pass its source instead")
    if input_spec.read_options.bands not in (None, dataset.manifest.picked_bands):
        expected = ReadOptions(bands=input_spec.read_options.bands)
        raise UsageError(f"the run requires {expected}, and {directory} was prepared without: pass its source instead")
    warn_if_misread(dataset)
    return dataset


def _plan_single_source(
    cache: DatasetCache,
    data: SourceArgument,
    view_size: int | None,
    options: ReadOptions,
    input_spec: ModelInputSpec,
    overrides: dict[str, Any] | None = None,
) -> tuple[PrepareSpec, Source | MemorySource | None]:
    """`overrides` replace the `size` and `encoding` that the source was last prepared with."""
    name = _get_source_name(data)
    spec = cache.get_default_spec()._replace(reader_version=READER_VERSION)
    options = options.with_defaults(input_spec.read_options).inherit_prepared(spec.read_options, name)
    spec = spec._replace(size=_resolve_size(options, spec), read_options=options)._replace(**overrides or {})
    spec = spec._replace(size=max(spec.size, view_size or 0), intensity_range=input_spec.intensity_range)
    if isinstance(data, MemorySource):
        return spec._replace(fingerprint=data.fingerprint), data
    return _open_source(spec, name) if is_absolute_location(name) else (spec, None)


def _open_single_source(
    data: SourceArgument,
    view_size: int | None,
    options: ReadOptions,
    input_spec: ModelInputSpec,
    overrides: dict[str, Any] | None = None,
) -> PreparedDataset:
    name = _get_source_name(data)
    if is_absolute_location(name) and storage.is_prepared_dataset(name):
        return _open_prepared(name, options, input_spec)
    with lock_directory(get_cache_prefix(name)):
        cache = DatasetCache(name)
        spec, source = _plan_single_source(cache, data, view_size, options, input_spec, overrides)
        # A torch Dataset has no fingerprint, so it must be read to find out whether it is cached.
        if (not source or source.fingerprint) and (dataset := cache.find_compatible(spec)):
            return dataset
        record, dataset = cache.add_version(partial(_write_source, spec, source))
        _log_summary(record.summary)
        return dataset


def prepare_sample(
    data: Any, view_size: int | None, read_options: ReadOptions, input_spec: ModelInputSpec, output_directory: Path
) -> PreparedDataset | None:
    """Prepare about SAMPLE_IMAGE_COUNT training images of `data` in `output_directory`. See `open_dataset`.

    Return None unless `data` is one source of many image files, which has no masks and was never prepared.
    """
    name, *other_sources = _resolve_sources(data)
    if other_sources or not isinstance(name, str) or not is_absolute_location(name):
        return None
    if storage.is_prepared_dataset(name) or (cache := DatasetCache(name)).records:
        return None
    spec, source = _plan_single_source(cache, name, view_size, ReadOptions.from_arguments(*read_options), input_spec)
    assert isinstance(source, Source)
    if not source.restrict_to_sample(SAMPLE_IMAGE_COUNT) or may_have_masks(source.layout, spec.read_options):
        return None
    logger.info(f"Sampling {source.count_images():,} image files")
    return write_output_directory(output_directory, name, False, partial(_write_source, spec, source))


def _select_common_range(names: Sequence[str], datasets: Sequence[PreparedDataset]) -> IntensityRange | None:
    """Return the intensity range of the prepared sources, or else one that covers all. None if they agree already."""
    ranges = {name: dataset.manifest.levels for name, dataset in zip(names, datasets, strict=True)}
    if len(distinct := {dataset.manifest.levels for dataset in datasets if dataset.manifest.levels}) < 2:
        return None
    fixed = {bounds: name for name, bounds in ranges.items() if bounds and storage.is_prepared_dataset(name)}
    if len(fixed) > 1:
        first, second = (f"{name} ({bounds})" for bounds, name in list(fixed.items())[:2])
        raise UsageError(f"{first} and {second} were prepared with different intensity ranges: pass their sources")
    blacks, whites = zip(*(fixed or distinct), strict=True)
    black, white = np.min(blacks, 0).tolist(), np.max(whites, 0).tolist()
    return IntensityRange(tuple(black), tuple(white)) if isinstance(black, list) else IntensityRange(black, white)


def _open_inputs(
    sources: Sequence[SourceArgument],
    spec: PrepareSpec,
    view_size: int | None,
    options: ReadOptions,
    input_spec: ModelInputSpec,
) -> list[MergeInput]:
    """Prepare each source alone, so that its cache entry and its holdout are independent of the others."""
    names = list(map(_get_source_name, sources))
    source_options = derive_source_options(names, options)
    overrides: dict[str, Any] = {"size": spec.size} if spec.size != DEFAULT_SIZE else {}
    overrides |= {"encoding": spec.encoding} if spec.encoding != "auto" else {}

    def open_sources(input_spec: ModelInputSpec) -> list[PreparedDataset]:
        pairs = zip(sources, source_options, strict=True)
        return [_open_single_source(source, view_size, options, input_spec, overrides) for source, options in pairs]

    datasets = open_sources(input_spec)
    check_same_channels(datasets)
    if intensity_range := _select_common_range(names, datasets):
        datasets = open_sources(input_spec._replace(intensity_range=intensity_range))
    return [MergeInput(dataset, f"{name}/") for dataset, name in zip(datasets, make_short_names(names), strict=True)]


def _plan_merge(spec: PrepareSpec, inputs: Sequence[MergeInput], inherited_splits: str) -> tuple[PrepareSpec, Writer]:
    """Return the cache key of the merged dataset, and the function that writes it."""
    key = ascii([inherited_splits, *(source.fingerprint for source in inputs)])
    options = spec.read_options
    for name in ("axes", "tile"):  # a run records these, and the sources may have them from an earlier `prepare`
        if len(values := {source.manifest.reading.get(name) for source in inputs}) == 1:
            options = options._replace(**{name: values.pop()})
    fingerprint = hashlib.sha256(key.encode()).hexdigest()
    spec = PrepareSpec(spec.name, spec.format, spec.size, spec.encoding, options, fingerprint=fingerprint)
    return spec, partial(write_merged_dataset, spec, inputs, inherited_splits)


def open_dataset(
    data: Any,
    view_size: int | None = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    input_spec: ModelInputSpec = NO_INPUT_SPEC,
    splits: SplitHistory | str = "",
) -> PreparedDataset:
    """Open a prepared directory, or prepare other data on first use.

    Args:
        data: A prepared directory, any source that `prepare` accepts, a torch Dataset, an array of images, or a list
            of these.
        view_size: Images are not downscaled to a shorter edge below this.
        read_options: Overrides both `input_spec` and the options that the source was last prepared with.
        input_spec: How the training images of the model that will read the dataset were read.
        splits: The earlier run whose images keep their splits, or the `inherited_splits` of a dataset to recreate.
    """
    options, sources = ReadOptions.from_arguments(*read_options), _resolve_sources(data)
    name = _join_source_names(sources)
    if len(sources) == 1:
        inputs = [MergeInput(_open_single_source(sources[0], view_size, options, input_spec), "")]
        spec = PrepareSpec.from_manifest(inputs[0].manifest)._replace(name=f"{name} (inherited splits)")
    else:
        spec = DatasetCache(name).get_default_spec()
        options = options.with_defaults(spec.read_options)
        inputs = _open_inputs(sources, spec, view_size, options, input_spec)
        spec = spec._replace(size=max(spec.size, view_size or 0), read_options=options.remove_resets())
    if not isinstance(splits, str):
        splits = inherit_splits([source.dataset for source in inputs], splits)
    if len(inputs) == 1 and splits in ("", inputs[0].manifest.inherited_splits):
        return inputs[0].dataset
    spec, write = _plan_merge(spec, inputs, splits)
    with lock_directory(get_cache_prefix(spec.name)):
        cache = DatasetCache(spec.name)
        if version := cache.find_version(spec):
            return version[1]
        record, dataset = cache.add_version(write)
        _log_summary(record.summary)
        return dataset


def needs_download(data: str) -> bool:
    """Whether `data` names a known dataset that has no valid cached version."""
    return data in KNOWN_DATASETS and not any(map((cache := DatasetCache(data)).open_record, cache.records))


def _find_remote_dataset(content_hash: str, url: str) -> PreparedDataset | None:
    for manifest_name in (storage.MANIFEST_FILE, f"versions/{content_hash}.json"):
        with suppress(FileNotFoundError, UsageError):
            if (dataset := PreparedDataset(url, manifest_name)).manifest.identity == content_hash:
                return dataset
    return None


def find_dataset(content_hash: str, location: str | Path) -> PreparedDataset | None:
    """Search `location`, its archived versions and the cache for a dataset, without preparing it."""
    if is_url(location):
        return _find_remote_dataset(content_hash, location)
    directory = Path(location)
    archived = sorted(storage.get_previous_versions_directory(directory).glob("*"))
    for candidate in [directory, *archived, *sorted((get_cache_root() / "data").glob("[!.]*"))]:
        manifest = storage.read_manifest(candidate)
        if manifest and manifest.identity == content_hash and (dataset := try_open_dataset(candidate)):
            return dataset
    return None


def has_source_changed(dataset: PreparedDataset) -> bool:
    """Whether the files that `dataset` was prepared from still exist, and have changed since."""
    if dataset.url:  # its readers may have no access to its source
        return False
    spec = PrepareSpec.from_manifest(dataset.manifest)
    if not spec.has_source_files:
        inputs = (try_open_dataset(Path(source.directory)) for source in dataset.manifest.sources)
        return any(map(has_source_changed, filter(None, inputs)))
    try:
        _, source = _open_source(spec, spec.source)
    except UsageError:  # it was readable when it was prepared
        return True
    records = (record for record in DatasetCache(spec.name).records if record.directory_name == dataset.directory.name)
    fingerprints = spec.fingerprint, *(record.spec.fingerprint for record in records)
    return not any(matches_stored_fingerprint(source, stored, dataset.manifest.rules) for stored in fingerprints)
