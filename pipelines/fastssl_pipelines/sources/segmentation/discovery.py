"""Finds the mask file or the annotation of each image in a listing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fastssl_pipelines.sources.file_types import IMAGES, get_suffix
from fastssl_pipelines.sources.layout.masks import find_masks
from fastssl_pipelines.sources.listing import EXCLUDED, MASK, NOT_INCLUDED, UNASSIGNED_REASONS, Listing
from fastssl_pipelines.sources.name_parsing import make_word_set, split_words
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.sources.segmentation import annotation_files
from fastssl_pipelines.sources.segmentation.annotation_files import BACKGROUND, ImageAnnotation
from fastssl_pipelines.sources.segmentation.pairing import ImageMatcher, have_equivalent_directories
from fastssl_pipelines.storage.masks import IGNORE_INDEX
from fastssl_pipelines.utils.errors import UsageError

NON_CLASS_WORDS = make_word_set("depth disparity instance instances inst object panoptic")
PREVIEW_WORDS = make_word_set("color colour colored coloured rgb vis viz visualization overlay preview")
PARSERS = {"json": annotation_files.parse_coco, "xml": annotation_files.parse_voc}


class MaskError(UsageError):
    """The masks as a whole are unusable. It is only a warning unless the user asked for masks."""


class MaskSource(NamedTuple):
    file: int
    annotation: ImageAnnotation | None = None  # None if `file` is a mask image


class MaskPairs(NamedTuple):
    sources: dict[int, MaskSource]  # by image file
    classes: list[str]  # of the annotations; empty for mask images


class MaskFinder:
    """`problems` receives a message for each mask that is left out, and `notes` receives other summary lines."""

    def __init__(self, listing: Listing, options: ReadOptions, problems: list[str], notes: list[str]) -> None:
        self.listing, self.options, self.problems, self.notes = listing, options, problems, notes

    def _list_mask_files(self) -> list[int]:
        listing, reasons = self.listing, self.listing.skip_reasons
        if self.options.mask_glob:
            return listing.select_requested_masks()
        masks = {file for file, reason in enumerate(reasons) if reason == MASK}
        if NOT_INCLUDED in reasons:  # masks apply to whichever images are read
            candidates = listing.select_files(IMAGES, (MASK, NOT_INCLUDED, EXCLUDED))
            masks.update(file for file in find_masks(listing, candidates) if reasons[file] == NOT_INCLUDED)
        return sorted(masks.union(listing.find_mask_arrays()))

    def _create_matcher(self, masks: Sequence[int]) -> ImageMatcher:
        """Skipped images are included, so that their masks are not matched to other images."""
        files = set(self.listing.select_files(IMAGES, (EXCLUDED, NOT_INCLUDED, *UNASSIGNED_REASONS)))
        files -= {*masks, *self.listing.joined_files}
        return ImageMatcher({file: self.listing.get_path(file) for file in sorted(files)})

    def _match_sources(self, matcher: ImageMatcher, sources: Iterable[MaskSource]) -> dict[int, list[MaskSource]]:
        listing = self.listing
        by_image = defaultdict(list)
        unmatched = []
        for source in sources:
            path = source.annotation.path if source.annotation else listing.get_path(source.file)
            matches = matcher.find_images(path, bool(source.annotation))
            images = [file for file in matches if not listing.skip_reasons[file]]
            if not matches:
                unmatched.append(path)
            elif len(images) > 1 or (images and not have_equivalent_directories(map(listing.get_path, matches))):
                first, second = map(listing.get_path, matches[:2])
                self.problems.append(f"{path} matches both {first} and {second}, expected one image")
            elif images:
                by_image[images[0]].append(source)
        if unmatched:
            self.notes.append(f"{len(unmatched):,} mask(s) match no image, such as {unmatched[0]}")
        return by_image

    def _get_distinct_words(self, mask: int, image: int) -> set[str]:
        return set(split_words(self.listing.get_path(mask))) - set(split_words(self.listing.get_path(image)))

    def _pair_mask_images(self, matcher: ImageMatcher, files: Sequence[int]) -> dict[int, list[MaskSource]]:
        by_image = self._match_sources(matcher, map(MaskSource, files))
        if self.options.mask_glob:
            return by_image
        selected = {}
        for image, sources in by_image.items():
            words = {source: self._get_distinct_words(source.file, image) for source in sources}
            if sources := [source for source in sources if NON_CLASS_WORDS.isdisjoint(words[source])]:
                selected[image] = [source for source in sources if PREVIEW_WORDS.isdisjoint(words[source])] or sources
        if by_image and not selected:
            path = self.listing.get_path(next(iter(by_image.values()))[0].file)
            self.problems.append(f"{path} is named like an instance or depth map, expected a mask of classes")
        return selected

    def _iter_annotations(self, files: Sequence[int], class_ids: dict[str, int]) -> Iterator[MaskSource]:
        box_paths = []
        for file in files:
            path = self.listing.get_path(file)
            try:
                parsed = PARSERS[get_suffix(path)](path, self.listing.get_entry(file).read())
            except Exception as error:  # each parser and decompressor has its own error types
                self.problems.append(f"{path} is not valid COCO or VOC ({error!r:.100})")
                continue
            regions = [region for annotation in parsed.images for region in annotation.regions]
            if not self.options.mask_glob and regions and all(region.is_box for region in regions):
                box_paths.append(path)
                continue
            class_ids |= parsed.class_ids
            yield from (MaskSource(file, annotation) for annotation in parsed.images)
        if box_paths:
            glob = f"*.{get_suffix(box_paths[0])}"
            self.notes.append(
                f"Annotations such as {box_paths[0]} have only boxes: to fill them as masks, pass --masks '{glob}'"
            )

    def _pair_annotations(self, matcher: ImageMatcher, files: Sequence[int]) -> MaskPairs:
        class_ids: dict[str, int] = {}
        sources = list(self._iter_annotations(files, class_ids))
        names = {region.class_name for _, annotation in sources if annotation for region in annotation.regions}
        if not names:
            return MaskPairs({}, [])
        classes = [BACKGROUND, *sorted(names - {BACKGROUND}, key=lambda name: (class_ids.get(name, 0), name))]
        if len(classes) > IGNORE_INDEX:
            raise MaskError(f"the annotations have {len(classes):,} classes, expected at most {IGNORE_INDEX}")
        return MaskPairs(self._select_unique(self._match_sources(matcher, sources)), classes)

    def _select_unique(self, by_image: dict[int, list[MaskSource]]) -> dict[int, MaskSource]:
        """Keep the images that have one mask. Equal annotations, as in train.json and trainval.json, count as one."""
        unique = {}
        for image, (source, *others) in by_image.items():
            if annotation := source.annotation:
                others = [other for other in others if other.annotation and other.annotation[1:] != annotation[1:]]
            if others:
                image_path, first, second = map(self.listing.get_path, (image, source.file, others[0].file))
                self.problems.append(f"{image_path} has both {first} and {second}: select one with --masks GLOB")
            else:
                unique[image] = source
        return unique

    def find_pairs(self) -> MaskPairs:
        """Mask images take precedence over annotation files."""
        listing = self.listing
        files = self._list_mask_files()
        masks = [file for file in files if get_suffix(listing.names[file]) not in PARSERS]
        annotations = sorted(set(files) - set(masks)) if self.options.mask_glob else listing.find_annotation_files()
        if not masks and not annotations:
            return MaskPairs({}, [])
        matcher = self._create_matcher(masks)
        if sources := self._select_unique(self._pair_mask_images(matcher, masks)):
            return MaskPairs(sources, [])
        mask_problem_count = len(self.problems)
        pairs = self._pair_annotations(matcher, annotations)
        if pairs.sources:
            del self.problems[:mask_problem_count]
        return pairs
