"""Writes one dataset from several prepared ones. Images are copied as stored, so their cached features stay valid."""

import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import batched, chain
from pathlib import Path

import numpy as np

from fastssl_pipelines.decoding.conversion import DecodedImage
from fastssl_pipelines.grouping.components import merge_equal_values, merge_shared_keys
from fastssl_pipelines.grouping.near_duplicates import merge_near_duplicates
from fastssl_pipelines.preparation import inherited_splits, writer
from fastssl_pipelines.preparation.merged_splits import MergedImages, merge_splits
from fastssl_pipelines.preparation.spec import PrepareSpec
from fastssl_pipelines.preparation.split_assignment import NO_LABELS_NOTE, SplitAssignment
from fastssl_pipelines.preparation.writing.encoding import EncodedImage, encode_image
from fastssl_pipelines.preparation.writing.job import WriteJob
from fastssl_pipelines.preparation.writing.split_files import write_splits
from fastssl_pipelines.preparation.writing.spool import Spool
from fastssl_pipelines.preparation.writing.workspace import Workspace
from fastssl_pipelines.sources.annotations.output_tables import split_part_suffix
from fastssl_pipelines.sources.layout.identifiers import parse_identifier
from fastssl_pipelines.sources.read_options import NONE
from fastssl_pipelines.sources.registry import DATASET_NAMES
from fastssl_pipelines.sources.samples import (
    FILE_KEY_PREFIX,
    KeyFilter,
    Label,
    SourceSample,
    compute_sample_key,
    match_class_spellings,
)
from fastssl_pipelines.sources.source import Source
from fastssl_pipelines.storage.dataset import Manifest, PreparedDataset, SourceInfo, TestOrigin
from fastssl_pipelines.storage.masks import IGNORE_INDEX, get_mask_file_name, write_masks
from fastssl_pipelines.storage.split_reader import SplitReader
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list
from fastssl_pipelines.utils.terminal import logger, track_progress
from fastssl_pipelines.utils.threads import get_core_count, map_in_threads

CHUNK_SIZE = 16  # images per thread-pool task
LOCAL_KEY_PREFIXES = ("pair=", FILE_KEY_PREFIX)  # such a key is a file name, which identifies nothing in another source


class MergeInput:
    """One prepared source. `prefix` starts the names of its images in the merged dataset."""

    def __init__(self, dataset: PreparedDataset, prefix: str) -> None:
        self.dataset, self.manifest, self.prefix = dataset, dataset.manifest, prefix

    @cached_property
    def file_source(self) -> Source | None:
        """The files that it was prepared from, if they still exist. Prepared data does not store group keys."""
        spec = PrepareSpec.from_manifest(self.manifest)
        with suppress(UsageError):
            if self.prefix and spec.has_source_files and spec.name not in DATASET_NAMES:
                return Source(spec.source, read_options=spec.read_options)
        return None

    @property
    def fingerprint(self) -> tuple[str, ...]:
        return self.prefix, self.dataset.version, self.file_source.fingerprint if self.file_source else ""

    def read_names(self) -> list[str]:
        return [name for split in self.manifest.splits for name in self.dataset.read_names(split)]

    def read_field(self, name: str, default: int) -> np.ndarray:
        readers = map(self.dataset.open_split, self.manifest.splits)
        return np.concatenate([reader.fields.get(name, np.full(len(reader), default)) for reader in readers])

    def iter_group_keys(self) -> Iterator[list[str]]:
        """Yield each image's keys that may recur in another source."""
        keys: dict[str, tuple[str, ...]] = {}
        with suppress(UsageError):  # the files of prepared data may have changed since
            if (source := self.file_source) and (source.layout.groups or source.layout.container_files):
                keys = {sample.name: sample.groups for sample in source.iter_dataset_samples() if sample.groups}
        detects_groups = self.manifest.reading.get("groups") is None
        for name in self.read_names():
            file_keys = keys.get(name) or keys.get(split_part_suffix(name)[0], ())
            # Alone, a source ignores subject ids if it has one subject, or one image of each.
            parts = (part for part in posixpath.splitext(name)[0].split("/") if part not in self.manifest.classes)
            identifiers = filter(None, map(parse_identifier, parts if detects_groups else ()))
            yield [key for key in file_keys if not key.startswith(LOCAL_KEY_PREFIXES)] + [
                f"{identifier.kind}={identifier.value}" for identifier in identifiers if identifier.is_subject
            ]


def _describe_channels(manifest: Manifest) -> str:
    bands = f" (--bands {' '.join(map(str, manifest.picked_bands))})" if manifest.picked_bands else ""
    return ("RGB or greyscale images" if manifest.colour else f"{manifest.channel_count} band(s)") + bands


def check_same_channels(datasets: Sequence[PreparedDataset]) -> None:
    first, *others = (dataset.manifest for dataset in datasets)
    for other in others:
        if _describe_channels(other) != _describe_channels(first):
            raise UsageError(
                f"{first.name} has {_describe_channels(first)}, and {other.name} has {_describe_channels(other)}: "
                "select common bands with --bands, or remove one of these sources"
            )


def _unite_classes(class_lists: Sequence[list[str]]) -> tuple[list[str], list[list[int]]]:
    """Return the classes in order of appearance, and each list's indices in them. `Cat` matches an earlier `cat`."""
    indices: dict[str, int] = {}
    mappings = []
    for names in class_lists:
        unmatched = [Label(0, name) for name in indices if name not in names]
        spellings = match_class_spellings(unmatched, (Label(0, name) for name in names if name not in indices))
        labels = (spellings.get(Label(0, name), Label(0, name)) for name in names)
        mappings.append([indices.setdefault(label.name, len(indices)) for label in labels])
    return list(indices), mappings


def _infer_directory_labels(source: MergeInput, classes: list[str]) -> np.ndarray:
    """Label a source that has no classes of its own, if its only image directory is named after one of `classes`."""
    directories = [posixpath.basename(posixpath.dirname(name)) for name in source.read_names()]
    # A source with several directories has rejected them as classes, for example as groups or shards.
    names, options = set(directories) - {""}, PrepareSpec.from_manifest(source.manifest).read_options
    if len(names) != 1 or options.labels or options.group_level:
        return np.full(len(directories), -1)
    _, (_, [index]) = _unite_classes([classes, list(names)])
    return np.array([index if directory and index < len(classes) else -1 for directory in directories])


def _unite_labels(inputs: Sequence[MergeInput], ignores_labels: bool) -> tuple[list[str], np.ndarray]:
    """Return the classes, and each image's index in them or -1."""
    if ignores_labels:
        return [], np.full(sum(source.manifest.image_count for source in inputs), -1)
    classes, mappings = _unite_classes([source.manifest.classes for source in inputs])
    labels = [
        np.array([*mapping, -1])[source.read_field("label", -1)]
        if mapping
        else _infer_directory_labels(source, classes)
        for source, mapping in zip(inputs, mappings, strict=True)
    ]
    return classes, np.concatenate(labels)


class _StoredImageProducer:
    """An `ImageProducer` of the images of `inputs`. `sample_keys` has one key for each, in order."""

    def __init__(self, inputs: Sequence[MergeInput]) -> None:
        self.splits = [(source.dataset, source.prefix, split) for source in inputs for split in source.manifest.splits]
        self.input_paths = [source.dataset.directory for source in inputs]
        self.sample_keys = np.concatenate([self._compute_keys(*split) for split in self.splits])

    @staticmethod
    def _compute_keys(dataset: PreparedDataset, prefix: str, split: str) -> np.ndarray:
        first_key = np.uint64(compute_sample_key(dataset.version, prefix, split))
        return first_key + np.arange(dataset.manifest.splits[split].images, dtype=np.uint64)

    def iter_images(self, is_required: KeyFilter, is_main_process: bool) -> Iterator[tuple[SourceSample, EncodedImage]]:
        for dataset, prefix, split in self.splits:
            names, keys = dataset.read_names(split), self._compute_keys(dataset, prefix, split).tolist()
            indices = [index for index, key in enumerate(keys) if is_required(key)]
            encode = partial(_encode_stored_images, dataset.open_split(split), dataset.manifest.colour)
            chunks = batched(indices, CHUNK_SIZE)
            results = chain.from_iterable(map_in_threads(encode, chunks, get_core_count(), 2 * get_core_count()))
            for index, image in zip(indices, track_progress(results, "Merging", len(indices)), strict=True):
                yield SourceSample(prefix + names[index], b"", key=keys[index]), image


def _encode_stored_images(reader: SplitReader, is_color: bool, indices: Sequence[int]) -> list[EncodedImage]:
    images = []
    for index in indices:
        pixels = reader.read_image(index)
        jpeg = reader.read_bytes(index).tobytes() if reader.records[index]["jpeg"] else None
        image = DecodedImage(pixels, min(pixels.shape[:2]), jpeg, is_color)
        images.append(encode_image(image, "jpeg" if jpeg else "raw", with_signature=True))
    return images


def _describe_images(
    inputs: Sequence[MergeInput], spool: Spool, labels: np.ndarray, inherited: str, scratch_directory: Path
) -> MergedImages:
    datasets, hashes = [source.dataset for source in inputs], spool.records["hash"]
    source_ids = inherited_splits.expand_to_images(datasets, np.arange(len(inputs)))
    stored_ids = np.concatenate([source.read_field("group", -1) for source in inputs]).astype(np.int64)
    grouped = np.flatnonzero(stored_ids >= 0)
    local_ids = merge_equal_values(np.arange(len(labels)), (stored_ids * len(inputs) + source_ids)[grouped], grouped)
    if any(source.manifest.repeats for source in inputs):  # formats 1 and 2 store no groups for exact duplicates
        local_ids = merge_equal_values(local_ids, hashes + source_ids.astype(np.uint64))
    group_ids = local_ids
    if len(inputs) > 1:
        keys = chain.from_iterable(source.iter_group_keys() for source in inputs)
        group_ids = merge_shared_keys(merge_equal_values(local_ids, hashes), keys)
        group_ids = merge_near_duplicates(group_ids, spool.load_signatures(scratch_directory), labels)
    return MergedImages(
        source_ids=source_ids,
        labels=labels,
        has_mask=np.concatenate([source.read_field("has_mask", 0) for source in inputs]).astype(bool),
        hashes=hashes,
        is_test=inherited_splits.get_test_mask(datasets),
        is_given=inherited_splits.get_given_mask(datasets),
        inherited_splits=inherited_splits.decode_splits(inherited, len(labels)),
        local_group_ids=local_ids,
        group_ids=group_ids,
    )


def _get_test_origin(datasets: Sequence[PreparedDataset]) -> TestOrigin:
    origins: set[TestOrigin] = {
        "test" if source_split else dataset.manifest.test_origin
        for dataset, source_split in zip(datasets, inherited_splits.find_source_splits(datasets), strict=True)
        if source_split or "test" in dataset.manifest.splits
    }
    return origins.pop() if len(origins) == 1 else "mixed"


def _write_masks(directory: Path, inputs: Sequence[MergeInput], assignment: SplitAssignment) -> tuple[list[str], str]:
    """Return the united mask classes, and the hash of the mask files."""
    classes, mappings = _unite_classes([source.manifest.mask_classes for source in inputs])
    if not classes:
        return [], ""
    if len(classes) > IGNORE_INDEX:
        raise UsageError(f"the masks of all sources have {len(classes)} classes: expected at most {IGNORE_INDEX}")
    readers = [
        (source.dataset.open_split(split), np.array(mapping + [IGNORE_INDEX] * (256 - len(mapping)), np.uint8))
        for source, mapping in zip(inputs, mappings, strict=True)
        for split in source.manifest.splits
    ]
    starts = np.cumsum([0, *(len(reader) for reader, _ in readers)])

    def read_mask(index: int) -> np.ndarray | None:
        position = starts.searchsorted(index, "right") - 1
        (reader, class_indices), row = readers[position], index - starts[position]
        return class_indices[reader.read_mask(row)] if reader.masks and reader.masks.has_mask[row] else None

    digest = hashlib.sha256()
    for split, indices in assignment.splits.items():
        digest.update(write_masks(directory / get_mask_file_name(split), map(read_mask, indices), len(indices)))
    return classes, digest.hexdigest()


def write_merged_dataset(spec: PrepareSpec, inputs: Sequence[MergeInput], inherited: str, workspace: Workspace) -> None:
    """Write `inputs` as one dataset. `inherited` is the result of `inherit_splits`, or ""."""
    logger.info(f"Preparing {spec.name}")
    manifests = [source.manifest for source in inputs]
    classes, labels = _unite_labels(inputs, spec.read_options.labels == NONE)
    job, producer, directory = WriteJob(workspace, spec), _StoredImageProducer(inputs), workspace.dataset_directory
    spool = Spool(job.decode_images(producer), producer.sample_keys)
    images = _describe_images(inputs, spool, labels, inherited, workspace.scratch_directory)
    assignment = merge_splits(images, classes, _get_test_origin([source.dataset for source in inputs]))
    stored = write_splits(job, spec.format, spool, assignment)
    mask_classes, mask_hash = _write_masks(directory, inputs, assignment)
    summary = []
    for split, indices in assignment.splits.items():
        counts = np.bincount(images.source_ids[indices], minlength=len(inputs))
        parts = [f"{count:,} from {source.prefix}" for source, count in zip(inputs, counts, strict=True)]
        summary.append(f"{split}: {len(indices):,} images" + f" ({format_truncated_list(parts)})" * (len(inputs) > 1))
    summary += [line for line in assignment.summary if line != NO_LABELS_NOTE or not mask_classes]
    summary += [f"{len(mask_classes)} mask classes: {format_truncated_list(mask_classes, 20)}"] * bool(mask_classes)
    manifest = Manifest(
        **writer.describe_dataset(workspace, spec, spool, assignment, stored),
        shrunk=any(manifest.shrunk for manifest in manifests),
        colour=manifests[0].colour,
        picked_bands=manifests[0].picked_bands,
        levels=next((manifest.levels for manifest in manifests if manifest.levels), None),
        all_deep=all(manifest.all_deep for manifest in manifests),
        skipped={source.prefix + name: why for source in inputs for name, why in source.manifest.skipped.items()},
        summary=summary,
        leaked_count=assignment.leaked_count + sum(manifest.leaked_count for manifest in manifests),
        mask_classes=mask_classes,
        mask_values=next((source.mask_values for source in manifests if source.mask_classes == mask_classes), []),
        mask_hash=mask_hash,
        has_box_masks=any(manifest.has_box_masks for manifest in manifests),
        sources=[
            SourceInfo(name=source.manifest.name, prefix=source.prefix, directory=str(source.dataset.directory))
            for source in inputs
        ],
        inherited_splits=inherited,
    )
    writer.write_manifest(directory, manifest)
