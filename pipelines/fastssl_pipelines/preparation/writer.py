"""Writes a prepared dataset from a source: samples are decoded, assigned to splits, and stored in shuffled order."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastssl_pipelines.decoding.intensity import IntensityRange, IntensityScaler
from fastssl_pipelines.preparation.masks import write_dataset_masks
from fastssl_pipelines.preparation.spec import PrepareSpec
from fastssl_pipelines.preparation.split_assignment import NO_LABELS_NOTE, SampleIndex, SplitAssignment, assign_splits
from fastssl_pipelines.preparation.writing.encoding import EncodedImage, encode_image
from fastssl_pipelines.preparation.writing.increments import PreviousVersion, write_decoded_index
from fastssl_pipelines.preparation.writing.job import WriteJob
from fastssl_pipelines.preparation.writing.scaling import estimate_intensity_range, scale_images
from fastssl_pipelines.preparation.writing.split_files import StoredSplits, write_splits
from fastssl_pipelines.preparation.writing.spool import Spool
from fastssl_pipelines.preparation.writing.workspace import Workspace
from fastssl_pipelines.sources.memory import MemorySource
from fastssl_pipelines.sources.parallel_decode import DecodeLog, iter_decoded_images
from fastssl_pipelines.sources.registry import DATASET_NAMES, KNOWN_DATASETS
from fastssl_pipelines.sources.samples import KeyFilter, SourceSample, check_sample_text
from fastssl_pipelines.sources.source import Source
from fastssl_pipelines.storage.dataset import DECODED_INDEX_FILE, MANIFEST_FILE, Manifest, PreparedDataset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger, track_progress

MAX_MISMATCH_FRACTION = 0.1  # of the images may have another channel count, and are skipped
SampleReader = Callable[[KeyFilter], Iterable[SourceSample]]  # yields all samples, and reads the selected ones


@dataclass
class _SourceDecoder:
    """An `ImageProducer`. On rank 0, it also fills `index`."""

    spec: PrepareSpec
    source: Source | MemorySource | None
    read_samples: SampleReader
    sample_count: int | None
    index: SampleIndex = field(default_factory=SampleIndex)

    @property
    def input_paths(self) -> list[Path] | None:
        if not isinstance(self.source, Source):
            return None
        return [self.source.path] if isinstance(self.source.path, Path) else []

    def iter_images(
        self, is_required: KeyFilter, is_main_process: bool
    ) -> Iterator[tuple[SourceSample, EncodedImage | DecodeLog]]:
        spec, source = self.spec, self.source

        def iter_required_samples() -> Iterator[SourceSample]:
            for sample in track_progress(self.read_samples(is_required), "Reading", self.sample_count):
                check_sample_text(sample)
                if is_main_process:
                    self.index.add_sample(sample)
                if is_required(sample.key):
                    yield sample._replace(groups=()) if sample.groups else sample  # so that the decoder's keys show

        encode = partial(encode_image, encoding=spec.encoding, with_signature=spec.name not in DATASET_NAMES)
        for sample, result in iter_decoded_images(iter_required_samples(), spec.size, encode, spec.read_options):
            if isinstance(result, DecodeLog) and isinstance(source, Source):
                source.check_storage()  # an outage must not be recorded as a corrupt file
            yield sample, result


def _filter_by_channel_count(spool: Spool, skipped: dict[str, str]) -> np.ndarray:
    """Return a mask of the images with the most common channel count, and add the others to `skipped`."""
    counts = spool.records["channels"]
    expected = int(np.bincount(counts).argmax())
    keep_mask = counts == expected
    if mismatches := dict(zip(spool.get_names(np.flatnonzero(~keep_mask)), counts[~keep_mask], strict=True)):
        name, count = next(iter(mismatches.items()))
        if len(mismatches) > MAX_MISMATCH_FRACTION * len(counts):
            (reference,) = spool.get_names(keep_mask.argmax(keepdims=True))
            raise UsageError(
                f"{reference} has {expected} bands, and {name} has {count} (greyscale counts as 3): "
                "select one kind with --include or --exclude, or common bands with --bands"
            )
        skipped |= {name: f"it has {count} band(s), and most have {expected}" for name, count in mismatches.items()}
        logger.warning(f"Skipped {len(mismatches):,} image(s) that do not have {expected} bands, such as {name}")
    return keep_mask


def _select_intensity_range(
    job: WriteJob, spool: Spool, spec: PrepareSpec, previous: PreviousVersion | None, is_color: bool
) -> IntensityRange | None:
    """Added images take the range of the images that were scaled for `previous`."""
    records = spool.records[["high_bit_depth", "sample_size", "channels"]][spool.records["high_bit_depth"]]
    if not len(records):
        return None
    if previous and not records["sample_size"].all():
        return previous.manifest.levels
    if spec.intensity_range and np.size(spec.intensity_range.black) in (1, records["channels"][0]):
        return spec.intensity_range
    return estimate_intensity_range(job, spool, is_color)


def _describe_pixels(bands: Iterable[int], is_color: bool, intensity_range: IntensityRange | None) -> Iterator[str]:
    if not is_color:
        names = list(map(str, bands))
        hint = f": teachers and previews use {', '.join(names[:3])}, and --bands selects others" * (len(names) > 3)
        yield f"Each image has {len(names)} band(s), which are not treated as RGB{hint}"
    if intensity_range:
        scope = "" if isinstance(intensity_range.black, float) else " per band"
        yield f"High-bit-depth images are scaled to 8 bits{scope}, from {intensity_range}"


def describe_dataset(
    workspace: Workspace, spec: PrepareSpec, spool: Spool, assignment: SplitAssignment, stored: StoredSplits
) -> dict[str, Any]:
    """Return the manifest fields that these arguments determine. All other files must be written."""
    train = assignment.splits["train"]
    paths = (path for path in workspace.dataset_directory.iterdir() if path.name != MANIFEST_FILE)
    objects = {path.name: (f"{stored.key_prefix}/{path.name}", path.stat().st_size) for path in paths} | stored.objects
    means, deviations = spool.get_moments(train).swapaxes(0, 1)
    variance = (means**2 + deviations**2).mean(0) - means.mean(0) ** 2
    return {
        "format": spec.format,
        "encoding": spec.encoding,
        "size": spec.size,
        "name": spec.name,
        "source": spec.source,
        "source_fingerprint": spec.fingerprint,
        "classes": assignment.classes,
        "median_short_side": int(np.median(spool.records["shorter_edge"][train])),
        "mean": means.mean(0).round(4).tolist(),
        "std": np.sqrt(variance.clip(1e-4)).round(4).tolist(),  # a constant channel must not cause a division by zero
        "files": {name: size for name, (_, size) in sorted(objects.items())},
        "objects": {name: key for name, (key, _) in sorted(objects.items())} if workspace.url else {},
        "identity": stored.identity,
        "splits": stored.infos,
        "reading": spec.read_options._asdict(),
        "rules": spec.reader_version,
        "is_holdout": assignment.test_origin == "holdout",
        "test_origin": assignment.test_origin,
    }


def write_manifest(directory: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(exclude=None if manifest.sources else {"sources", "inherited_splits"})
    (directory / MANIFEST_FILE).write_text(json.dumps(fields, indent=2) + "\n")


def write_dataset(
    workspace: Workspace,
    read_samples: SampleReader,
    spec: PrepareSpec,
    source: Source | MemorySource | None,
    replaced: PreparedDataset | None,
    is_incremental: bool,
) -> Manifest:
    """Write the samples of `source`, and keep the unchanged shards of `replaced`.

    If `is_incremental`, DECODED_INDEX_FILE is written, so that the next version can keep shards of this one.
    """
    directory, options = workspace.dataset_directory, spec.read_options
    previous = PreviousVersion.from_dataset(replaced, spec)
    job = WriteJob(workspace, spec, previous.dataset.version if previous else "")
    total = source.count_images() if isinstance(source, Source) else source.count if source else None
    decoder = _SourceDecoder(spec, source, read_samples, total)
    segments = job.decode_images(decoder, [previous.segment] if previous else [])
    spool, log = Spool(segments, np.asarray(decoder.index.sample_keys)), DecodeLog()
    for sample_log in spool.logs.values():
        log.extend(sample_log)
    notes, skipped = log.report(len(spool.records)), dict(log.skipped)
    spool.filter_images(keep_mask := _filter_by_channel_count(spool, skipped))
    is_color = bool(2 * spool.records["color"].sum() >= len(spool.records))
    intensity_range = _select_intensity_range(job, spool, spec, previous, is_color)
    if intensity_range and spool.records["sample_size"].any():
        spool = scale_images(job, spool, intensity_range, spec.encoding)
        spool.filter_images(keep_mask)

    records, is_published = spool.records, spec.name in KNOWN_DATASETS
    channel_count = int(records["channels"][0])
    signatures = None if spec.name in DATASET_NAMES else spool.load_signatures(workspace.scratch_directory)
    positions = previous.find_positions(records) if previous else np.empty(0)
    assignment = assign_splits(
        decoder.index.expand_to_images(spool.sample_indices, records),
        records["hash"],
        signatures,
        is_published,
        bool(options.tile),
        previous.find_holdout_splits(positions) if previous else None,
    )
    splits, kept_shards = previous.select_kept_shards(assignment, positions) if previous else (assignment.splits, {})
    assignment = assignment._replace(splits=splits)
    stored = write_splits(job, spec.format, spool, assignment, previous, kept_shards)
    if is_incremental and spec.format == "wds" and signatures is not None:
        with (directory / DECODED_INDEX_FILE).open("wb") as file:
            write_decoded_index(file, spool, signatures, splits, stored.tables)

    shapes = {
        split: np.c_[records["height"][rows], records["width"][rows]] for split, rows in assignment.splits.items()
    }
    layout = source.layout if isinstance(source, Source) and not is_published else None
    masks = write_dataset_masks(directory, layout, options, shapes)
    if isinstance(source, Source):
        source_notes = source.get_notes(has_masks=bool(masks.classes))
    else:
        source_notes = source.get_notes() if source else []
    summary = [line for line in assignment.summary if line != NO_LABELS_NOTE or not masks.classes]
    selected_bands = spool.selected_bands[channel_count]
    pixel_notes = _describe_pixels(selected_bands or range(1, channel_count + 1), is_color, intensity_range)
    scaler = IntensityScaler(intensity_range, int(records["scaled_individually"].sum()))
    if skipped:
        notes.append(f"Left out {len(skipped):,} (skipped images, listed in {MANIFEST_FILE})")
    manifest = Manifest(
        **describe_dataset(workspace, spec, spool, assignment, stored),
        shrunk=bool(records["shorter_edge"].max() > spec.size),
        colour=is_color,
        picked_bands=selected_bands,
        levels=intensity_range,
        given_levels=bool(intensity_range and spec.intensity_range),
        all_deep=bool(records["high_bit_depth"].all()),
        skipped=skipped,
        summary=[*summary, *masks.summary, *pixel_notes, *scaler.get_warnings(), *source_notes, *notes],
        leaked_count=assignment.leaked_count,
        mask_classes=masks.classes,
        mask_values=list(masks.values),
        mask_hash=masks.content_hash,
        has_box_masks=masks.has_boxes,
        is_shuffled=not previous or previous.is_shuffled_with(splits, kept_shards),
    )
    write_manifest(directory, manifest)
    return manifest
