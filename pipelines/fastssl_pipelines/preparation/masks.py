"""Writes the masks of a prepared dataset, once its images are stored, so that masks never affect the images.

Masks are cropped, resized and spooled with their source values. They become class indices after all have been read.
"""

import hashlib
import json
import math
import os
import pickle
import re
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fastssl_pipelines.decoding import masks as decoding
from fastssl_pipelines.decoding.conversion import check_pixel_count
from fastssl_pipelines.decoding.decoder_warnings import redirect_warnings, suppress_warnings
from fastssl_pipelines.decoding.masks import ImageGeometry, RawMask
from fastssl_pipelines.decoding.orientation import (
    HORIZONTALLY_FLIPPED,
    TRANSPOSED,
    VERTICALLY_FLIPPED,
    apply_orientation,
)
from fastssl_pipelines.sources.file_types import IMAGES
from fastssl_pipelines.sources.layout.inference import SourceLayout
from fastssl_pipelines.sources.read_options import NONE, ReadOptions
from fastssl_pipelines.sources.segmentation.annotation_files import parse_class_names
from fastssl_pipelines.sources.segmentation.classes import (
    ClassMapping,
    MaskStatistics,
    infer_classes,
    map_annotation_classes,
)
from fastssl_pipelines.sources.segmentation.discovery import MaskError, MaskFinder, MaskPairs
from fastssl_pipelines.sources.segmentation.rasterization import rasterize_regions
from fastssl_pipelines.storage.masks import compress_mask, get_mask_file_name, write_masks
from fastssl_pipelines.utils.errors import format_truncated_list, get_first_line
from fastssl_pipelines.utils.terminal import track_progress
from fastssl_pipelines.utils.threads import get_core_count, map_in_threads

PART_NAME = re.compile(r"(.*?)(?:#(\d+))?(?:#x(\d+),y(\d+))?", re.DOTALL)  # the names of pages and tiles
MAX_LISTED_PROBLEMS = 10
MAX_LISTED_CLASSES = 20
RESIZED = "have another size than their image, and are resized"
IN_STORED_FRAME = "have the size of their image before its EXIF rotation, and are rotated with it"
ASSUMED_AS_DISPLAYED = "belong to images with an EXIF orientation, and are assumed to match them as displayed"


class StoredImage(NamedTuple):
    """A whole image, a page or a tile."""

    split: str
    position: int
    shape: tuple[int, int]
    page: int
    origin: tuple[int, int]  # (top, left) in the source image


class MaskResult(NamedTuple):
    """The fields of the manifest that describe masks."""

    summary: list[str]
    classes: list[str]
    content_hash: str = ""
    has_boxes: bool = False
    values: tuple[int, ...] = ()


class _DecodedPage(NamedTuple):
    statistics: np.ndarray
    palette: np.ndarray | None
    is_lossy: bool
    adjustments: list[str]
    parts: list[tuple[StoredImage, bytes]]


def _has_same_aspect_ratio(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Allow for the rounding of one edge of the smaller shape."""
    return abs(shape[0] * other[1] - shape[1] * other[0]) < max(*shape[:2], *other[:2])


def _align_mask(mask: RawMask, geometry: ImageGeometry) -> tuple[np.ndarray, list[str]]:
    """Return the mask's pixels in the image's displayed orientation, and the adjustments to report."""
    pixels, adjustments = mask.pixels, []
    if not mask.has_orientation and geometry.orientation in (*HORIZONTALLY_FLIPPED, *VERTICALLY_FLIPPED, *TRANSPOSED):
        is_decidable = geometry.orientation in TRANSPOSED and not _has_same_aspect_ratio(
            geometry.shape, geometry.shape[::-1]
        )
        if not is_decidable:
            adjustments.append(ASSUMED_AS_DISPLAYED)
        elif _has_same_aspect_ratio(pixels.shape, geometry.shape[::-1]):
            pixels, adjustments = apply_orientation(pixels, geometry.orientation), [IN_STORED_FRAME]
    if pixels.shape[:2] in geometry.band_shapes:
        return pixels, adjustments
    if not _has_same_aspect_ratio(pixels.shape, geometry.shape):
        raise ValueError("it is {1} x {0} px, and the image is {3} x {2} px".format(*pixels.shape[:2], *geometry.shape))
    return pixels, adjustments + [RESIZED] * (pixels.shape[:2] != geometry.shape)


def _sample_mask(pixels: np.ndarray, source_shape: tuple[int, int], image: StoredImage, tile: int | None) -> np.ndarray:
    """Return the mask pixel under the centre of each pixel of `image`, which is a part of `source_shape`."""
    for axis, (source_length, start, length) in enumerate(zip(source_shape, image.origin, image.shape, strict=True)):
        extent = min(tile or source_length, source_length)
        centers = 2 * start * length + (2 * np.arange(length) + 1) * extent  # in units of 1 / (2 * length) pixels
        pixels = pixels.take(centers * pixels.shape[axis] // (2 * length * source_length), axis)
    return pixels


class _MaskWriter:
    def __init__(
        self,
        layout: SourceLayout,
        options: ReadOptions,
        directory: Path,
        shapes: dict[str, np.ndarray],
        spool: IO[bytes],
    ) -> None:
        self.listing, self.source_splits = layout.listing, layout.splits
        self.options, self.directory, self.shapes, self.spool = options, directory, shapes, spool
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.statistics = MaskStatistics()
        self.locations: dict[tuple[str, int], tuple[int, int]] = {}  # (split, position) -> (size, offset) in `spool`
        self.adjusted: dict[str, list[tuple[str, list[StoredImage]]]] = defaultdict(list)

    def _group_stored_images(self) -> dict[int, list[StoredImage]]:
        files = {self.listing.get_sample_name(file): file for file in self.listing.select_files(IMAGES)}
        by_file = defaultdict(list)
        for split, shapes in self.shapes.items():
            names = json.loads((self.directory / f"{split}.names.json").read_bytes())
            for position, (name, (height, width)) in enumerate(zip(names, shapes.tolist(), strict=True)):
                match = None if name in files else PART_NAME.fullmatch(name)
                name, page, left, top = match.groups("0") if match else (name, "0", "0", "0")
                if name in files:
                    by_file[files[name]].append(
                        StoredImage(split, position, (height, width), int(page), (int(top), int(left)))
                    )
        return by_file

    def _read_geometries(self, images: list[int]) -> dict[int, ImageGeometry]:
        """Read in listing order, as compressed archives require. A joined image has its largest band's size."""
        listing = self.listing
        members = ((file, image) for image in images for file in listing.band_files.get(image, {"": image}).values())
        geometries: dict[int, ImageGeometry] = {}
        for file, image in sorted((file, image) for file, image in members if file is not None):
            try:
                with suppress_warnings():
                    geometry = decoding.read_image_geometry(listing.read_payload(file), self.options.axes)
            except Exception as error:  # each decoder has its own error types
                self.problems.append(f"the size of {listing.get_path(file)} is unreadable ({get_first_line(error)})")
                continue
            if previous := geometries.get(image):
                shapes = *(previous.band_shapes or [previous.shape]), geometry.shape
                geometry = geometry._replace(shape=max(shapes, key=math.prod), band_shapes=shapes)
            geometries[image] = geometry
        return geometries

    def _decode_pages(
        self, masks: Iterator[RawMask], geometry: ImageGeometry, images: list[StoredImage]
    ) -> list[_DecodedPage]:
        pages = []
        for index, mask in enumerate(masks):
            pixels, adjustments = _align_mask(mask, geometry)
            parts = []
            for image in (image for image in images if image.page == index):
                sampled = _sample_mask(pixels, geometry.shape, image, self.options.tile)
                parts.append((image, pickle.dumps((compress_mask(sampled), sampled.dtype, mask.palette))))
            statistics = decoding.compute_statistics(pixels)
            pages.append(_DecodedPage(statistics, mask.palette, mask.is_lossy, adjustments, parts))
        if len(pages) != geometry.page_count:
            raise ValueError(f"it has {len(pages)} page(s), and the image has {geometry.page_count}")
        return pages

    def _spool_masks(self, pairs: MaskPairs) -> int:
        """Return the number of usable masks."""
        listing, stored_images = self.listing, self._group_stored_images()
        val_images = [image for image in pairs.sources if self.source_splits[image] == "val"]
        if val_images and stored_images.keys().isdisjoint(val_images):
            self.notes.append(
                f"The {len(val_images):,} mask(s) of val are not used: to evaluate on them, --exclude the test images"
            )
        geometries = self._read_geometries([image for image in pairs.sources if image in stored_images])

        def read_task(image: int) -> tuple[int, str | bytes | Exception]:
            try:
                return image, b"" if pairs.classes else listing.read_payload(pairs.sources[image].file)
            except Exception as error:  # each decompressor has its own error type
                return image, error

        def decode_task(task: tuple[int, str | bytes | Exception]) -> tuple[int, list[_DecodedPage] | Exception]:
            image, payload = task
            if isinstance(payload, Exception):
                return image, payload
            geometry, annotation = geometries[image], pairs.sources[image].annotation
            try:
                masks = decoding.iter_mask_pages(payload, geometry.affine)
                if annotation:
                    shape = annotation.shape if all(annotation.shape) else geometry.shape
                    check_pixel_count(*shape)
                    masks = iter([RawMask(rasterize_regions(annotation.regions, shape, pairs.classes)[..., None])])
                return image, self._decode_pages(masks, geometry, stored_images[image])
            except MemoryError:
                raise
            except Exception as error:  # each decoder has its own error types
                return image, error.with_traceback(None)

        tasks = map(read_task, sorted(geometries, key=lambda image: pairs.sources[image].file))
        results = map_in_threads(decode_task, tasks, get_core_count(), 2 * get_core_count())
        mask_count = 0
        for image, pages in track_progress(results, "Reading masks", len(geometries)):
            path = listing.get_path(pairs.sources[image].file)
            if isinstance(pages, Exception):
                self.problems.append(
                    f"{path} is not a valid mask for {listing.get_path(image)}: {get_first_line(pages)}"
                )
                continue
            mask_count += 1
            for page in pages:
                self.statistics.add_mask(path, page.statistics, page.palette, page.is_lossy)
                for stored, data in page.parts:
                    self.locations[stored[:2]] = len(data), self.spool.tell()
                    self.spool.write(data)
            for adjustment in pages[0].adjustments:
                self.adjusted[adjustment].append((path, stored_images[image]))
        self.spool.flush()
        if IN_STORED_FRAME in self.adjusted:
            for path, images in self.adjusted.pop(ASSUMED_AS_DISPLAYED, ()):
                self.problems.append(f"{path} may ignore its image's EXIF orientation, as other masks do")
                mask_count -= 1
                for stored in images:
                    self.locations.pop(stored[:2], None)
        return mask_count

    def _iter_masks(self, split: str, mapping: ClassMapping) -> Iterator[np.ndarray | None]:
        for position, shape in enumerate(self.shapes[split].tolist()):
            if location := self.locations.get((split, position)):
                data, dtype, palette = pickle.loads(os.pread(self.spool.fileno(), *location))
                yield mapping.map_pixels(np.frombuffer(zlib.decompress(data), dtype).reshape(*shape, -1), palette)
            else:
                yield None

    def _describe_masks(self, mapping: ClassMapping) -> Iterator[str]:
        counts = {split: sum(key[0] == split for key in self.locations) for split in self.shapes}
        coverage = " and ".join(f"{counts[split]:,} of {len(self.shapes[split]):,} {split}" for split in counts)
        yield f"Masks ({mapping.kind}): {coverage} images"
        classes = format_truncated_list(
            [f"({name})" if "," in name else name for name in mapping.classes], MAX_LISTED_CLASSES
        )
        yield f"{len(mapping.classes)} mask classes: {classes}. Ignored: {' and '.join(mapping.ignored) or 'nothing'}"
        if not mapping.ignored and self.options.mask_ignore not in (None, NONE):
            yield f"No mask has the value of --mask-ignore {self.options.mask_ignore}"
        for adjustment, masks in self.adjusted.items():
            yield f"{len(masks):,} mask(s) {adjustment}: {format_truncated_list([path for path, _ in masks])}"
        if self.problems:
            yield f"{len(self.problems):,} mask(s) are not used:"
            yield from (f"  {problem}" for problem in self.problems[:MAX_LISTED_PROBLEMS])

    def write_splits(self) -> MaskResult:
        listing, options = self.listing, self.options
        pairs = MaskFinder(listing, options, self.problems, self.notes).find_pairs()
        mask_count = self._spool_masks(pairs) if pairs.sources else 0
        if self.problems and (len(self.problems) > mask_count or options.mask_glob):
            raise MaskError(format_truncated_list(self.problems, 1))
        if not mask_count:
            if options.requires_masks:
                cause = f" ({self.notes[0]})" if self.notes else ""
                raise MaskError(f"{options.mask_options} found no masks{cause}")
            return MaskResult(self.notes, [])
        annotations = [source.annotation for source in pairs.sources.values() if source.annotation]
        box_count = sum(region.is_box for annotation in annotations for region in annotation.regions)
        if annotations:
            boxes = f", with {box_count:,} filled boxes, so mIoU measures boxes and not outlines" if box_count else ""
            mapping = map_annotation_classes(pairs.classes, options.mask_ignore)._replace(
                kind=f"from annotations{boxes}"
            )
        else:
            contents = (listing.get_entry(file).read() for file in listing.find_class_name_files())
            name_tables = [names for content in contents for names in parse_class_names(content) if names]
            mapping = infer_classes(self.statistics, name_tables, options.mask_ignore)
        digest = hashlib.sha256()
        for split, shapes in self.shapes.items():
            path = self.directory / get_mask_file_name(split)
            digest.update(write_masks(path, self._iter_masks(split, mapping), len(shapes)))
        return MaskResult(
            [*self._describe_masks(mapping), *self.notes],
            mapping.classes,
            digest.hexdigest(),
            box_count > 0,
            tuple(mapping.class_values),
        )


def may_have_masks(layout: SourceLayout, options: ReadOptions) -> bool:
    """Return False if `write_dataset_masks` would find no mask to read, and nothing to report."""
    problems: list[str] = []
    with closing(layout.listing), suppress(MaskError):
        has_pairs = options.masks != NONE and MaskFinder(layout.listing, options, problems, []).find_pairs().sources
        return bool(has_pairs or problems or options.requires_masks)
    return True


def write_dataset_masks(
    directory: Path, layout: SourceLayout | None, options: ReadOptions, shapes: dict[str, np.ndarray]
) -> MaskResult:
    """Add mask files to `directory`, whose images have `shapes` [N, 2] by split. `layout` describes the source."""
    if layout is None or options.masks == NONE:
        return MaskResult([], [])
    with tempfile.TemporaryFile(dir=directory) as spool, closing(layout.listing), redirect_warnings():
        try:
            return _MaskWriter(layout, options, directory, shapes, spool).write_splits()
        except MaskError as error:
            if options.requires_masks:
                raise
            return MaskResult([f"Warning: no masks are stored, because {error}"], [])
