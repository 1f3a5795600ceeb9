"""Detects segmentation masks. Names select the candidates, and their siblings or their pixels confirm them."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from fastssl_pipelines.decoding.bands import get_display_channels
from fastssl_pipelines.decoding.conversion import convert_image
from fastssl_pipelines.decoding.decoder_warnings import suppress_warnings
from fastssl_pipelines.decoding.images import open_images
from fastssl_pipelines.sources import name_parsing
from fastssl_pipelines.sources.file_types import get_suffix
from fastssl_pipelines.sources.layout.classes import NUMBERED_CLASS
from fastssl_pipelines.sources.layout.pairs import MAX_PARALLEL_DIRECTORIES, is_pair_name
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.name_parsing import MASK_WORDS, SPLIT_WORDS, make_word_set, parse_split, split_words

SAMPLE_COUNT = 5  # files decoded from each candidate set
MAX_COLOR_COUNT = 32
MAX_MASKS_PER_IMAGE = 4  # Cityscapes has three
MIN_FLAT_FRACTION = 0.85  # of a mask's pixels equal their right neighbour, even after JPEG compression
MAX_CROP_SIZE = 2048
MASK_WORD_PATTERN = re.compile("|".join(MASK_WORDS), re.IGNORECASE)
NEUTRAL_WORDS = make_word_set("image images img imgs jpeg jpg png data set dir folder ground class object")
NEUTRAL_WORDS = NEUTRAL_WORDS.union(SPLIT_WORDS)


class CandidateSet(NamedTuple):
    """The key of images that are classified together."""

    trigger: str  # the directory name or word that makes them candidates
    is_certain: bool  # true for `masks` beside `images`, or `1_mask.png` beside `1.png`
    suffix: str


def _is_mask_like(payload: str | bytes) -> bool:
    """Test a centre crop at full resolution, since downscaling would blend a mask's colours."""
    with suppress_warnings(), open_images(payload) as (images, _):
        image = next(images)
        if image.affine is not None:  # the outer slices of any volume may be blank
            slices = [image, *images]
            image = slices[len(slices) // 2]
        sizes = image.height, image.width
        window = (slice(max(0, size - MAX_CROP_SIZE) // 2, min(size, (size + MAX_CROP_SIZE) // 2)) for size in sizes)
        pixels = convert_image(image.read_window(*window), MAX_CROP_SIZE).pixels
    pixels = np.nan_to_num(pixels[..., get_display_channels(pixels.shape[2])])
    color_count, pixel_count = len(np.unique(pixels.astype(np.float64) @ (1, 256, 65536))), pixels[..., 0].size
    if color_count == 1:  # an empty mask is never coloured
        return bool(pixels.min() == pixels.max())
    has_few_colors = color_count <= min(MAX_COLOR_COUNT, pixel_count / 2)
    return has_few_colors or (pixels[:, 1:] == pixels[:, :-1]).all(2).sum() >= MIN_FLAT_FRACTION * pixel_count


def _has_mask_pixels(listing: Listing, files: Sequence[int]) -> bool:
    results = []
    for index in np.unique(np.linspace(0, len(files) - 1, SAMPLE_COUNT).astype(int)):
        with suppress(Exception):  # a corrupt file is reported when the images are decoded
            results.append(_is_mask_like(listing.read_payload(files[index])))
    return 2 * sum(results) > len(results)


def _has_only_words(name: str, allowed_words: frozenset[str]) -> bool:
    words = split_words(name_parsing.strip_archive_suffix(name))
    return bool(words) and allowed_words.issuperset(words)


def _find_candidate_directories(counts: dict[str, int]) -> dict[str, tuple[str, bool]]:
    """Return the trigger and certainty of each path through a directory that has a mask word or mirrors `images`."""
    children: dict[str, Counter[str]] = defaultdict(Counter)
    for path, count in counts.items():
        while path:
            path, _, name = path.rpartition("/")
            children[path][name] += count

    @cache
    def count_images_by_split(parent: str) -> dict[str | None, int]:
        """Return the file count of each child with a neutral name, such as `images` or `train`."""
        siblings = children[parent]
        return {parse_split(name): count for name, count in siblings.items() if _has_only_words(name, NEUTRAL_WORDS)}

    def count_paired_images(parent: str, name: str) -> int:
        """Return the file count of `name` if two time point directories beside it, such as A and B, have the same."""
        siblings = children[parent]
        if len(siblings) > MAX_PARALLEL_DIRECTORIES or len(name) == 1 or is_pair_name(name):
            return 0
        return siblings[name] * ([siblings[other] for other in siblings if is_pair_name(other)] == 2 * [siblings[name]])

    @cache
    def find_trigger(path: str) -> tuple[str, bool] | None:
        if not path:
            return None
        parent, _, name = path.rpartition("/")
        if len(children[parent]) > 1 and not (NUMBERED_CLASS.fullmatch(name) or _has_only_words(name, NEUTRAL_WORDS)):
            image_count = count_images_by_split(parent).get(parse_split(name)) or count_paired_images(parent, name)
            if MASK_WORDS.intersection(split_words(name)):
                return name, image_count > 0 and _has_only_words(name, MASK_WORDS | NEUTRAL_WORDS)
            if image_count == children[parent][name]:
                return find_trigger(parent) or (name, False)
        return find_trigger(parent)

    return {path: trigger for path in counts if (trigger := find_trigger(path))}


def _find_candidate_files(names: list[str]) -> Iterator[tuple[int, tuple[str, bool]]]:
    """Yield the index, trigger and certainty of each candidate among one directory's file `names`."""
    mask_words = {}
    for index, name in enumerate(names):
        if MASK_WORD_PATTERN.search(name) and (words := MASK_WORDS.intersection(split_words(name))):
            mask_words[index] = min(words)
    if mask_words:
        others = [name for index, name in enumerate(names) if index not in mask_words]
        # In WebDataset, a sample's key ends at the first dot.
        keys = {key for name in others for key in (name.rpartition(".")[0], name.partition(".")[0])}
        for index, word in mask_words.items():
            key = re.split(f"[-_. ]?{word}", names[index], maxsplit=1, flags=re.IGNORECASE)[0]
            yield index, (word, key in keys)
    if len(set(map(get_suffix, names))) > 1:
        stem_counts = Counter(name.rpartition(".")[0] for name in names)
        for index, name in enumerate(names):
            if stem_counts[name.rpartition(".")[0]] > 1 and index not in mask_words:
                yield index, ("same stem", False)


def find_masks(listing: Listing, image_files: Sequence[int]) -> list[int]:
    """Return those of `image_files` that are masks. A video is never one."""
    image_files = array("i", filterfalse(listing.is_video, image_files))
    by_directory: dict[str, array] = defaultdict(lambda: array("i"))
    for file in image_files:
        by_directory[listing.get_directory(file).path].append(file)
    directory_triggers = _find_candidate_directories({path: len(files) for path, files in by_directory.items()})
    candidates: dict[int, CandidateSet] = {}
    for path, files in by_directory.items():
        names = [listing.names[file] for file in files]
        trigger = directory_triggers.get(path)
        triggers = dict.fromkeys(range(len(files)), trigger) if trigger else {}
        if not (trigger and trigger[1]):  # a certain directory takes precedence over its file names
            triggers.update(_find_candidate_files(names))
        candidates |= {files[index]: CandidateSet(*triggers[index], get_suffix(names[index])) for index in triggers}
    if not candidates:
        return []
    members: dict[CandidateSet | None, list[int]] = defaultdict(list)
    for file in image_files:
        members[candidates.get(file)].append(file)
    mask_like = {key for key, files in members.items() if (key and key.is_certain) or _has_mask_pixels(listing, files)}
    # Line drawings resemble masks too, so pixels count only if enough other images do not.
    max_count = MAX_MASKS_PER_IMAGE * sum(len(files) for key, files in members.items() if key not in mask_like)
    masks = [key for key in mask_like if key and (key.is_certain or len(members[key]) <= max_count)]
    return [file for key in masks for file in members[key]]
