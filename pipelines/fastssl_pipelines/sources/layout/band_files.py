"""Joins the files that each hold one band of a scene into one entry of the listing."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fastssl_pipelines.decoding.band_stacks import COLOR_BANDS, RGB, select_band_channels
from fastssl_pipelines.decoding.decoder_warnings import suppress_warnings
from fastssl_pipelines.decoding.images import open_images
from fastssl_pipelines.sources.file_types import IMAGES, get_suffix
from fastssl_pipelines.sources.layout.band_names import AUXILIARY, VISIBLE_BANDS, Band, parse_band_name
from fastssl_pipelines.sources.listing import EXCLUDED, JOINED, NOT_INCLUDED, Listing
from fastssl_pipelines.sources.name_parsing import parse_split, strip_archive_suffix

UNUSED_LAYER = "layers beside the bands that are joined"
SAMPLED_NAME_COUNT = 200
SAMPLED_SCENE_COUNT = 3
SAMPLED_WINDOW_SIZE = 256
MIN_BAND_FILE_FRACTION = 0.5  # well plates also have names such as B02, in one row of eight
TIFF_SUFFIXES = ("tif", "tiff")
SCIENTIFIC_SUFFIXES = (*TIFF_SUFFIXES, "jp2", "npy")
RESOLUTION_DIRECTORY = re.compile(r"(^|/)R\d0m$")  # of Sentinel-2's level 2A products


class SceneKey(NamedTuple):
    directory: str
    stem: str


class BandFile(NamedTuple):
    file: int
    band: Band
    resolution: int
    in_band_directory: bool
    has_band_name: bool


Scenes = dict[SceneKey, list[BandFile]]


def _get_directory(listing: Listing, file: int) -> str:
    return listing.get_directory(file).path.removeprefix(listing.archive_name).lstrip("/")


def _remove_band_directory(path: str, file_bands: set[Band]) -> tuple[str, Band | None]:
    """Return `path` without the band in its innermost component that names one, and that band.

    `file_bands` are the bands in its files' names. `red_clover` is no band directory if it holds `0_nir.png`.
    """
    parts = path.split("/")
    for index in reversed(range(len(parts))):
        parsed = parse_band_name(strip_archive_suffix(parts[index]))
        if parsed and parsed.band.name != AUXILIARY and file_bands <= {parsed.band}:
            parts[index] = parsed.remainder
            return "/".join(filter(None, parts)), parsed.band
    return RESOLUTION_DIRECTORY.sub("", path), None


def _collect_scenes(listing: Listing, files: Sequence[int]) -> Scenes:
    files_by_path = defaultdict(list)
    for file in files:
        files_by_path[_get_directory(listing, file)].append(file)
    scenes = defaultdict(list)
    for path, directory_files in files_by_path.items():
        names = [posixpath.splitext(listing.names[file]) for file in directory_files]
        parsed_names = [parse_band_name(stem, suffix[1:].lower() in TIFF_SUFFIXES) for stem, suffix in names]
        directory, directory_band = _remove_band_directory(path, {parsed.band for parsed in parsed_names if parsed})
        for file, (stem, _), parsed in zip(directory_files, names, parsed_names, strict=True):
            if parsed:
                member = BandFile(file, parsed.band, parsed.resolution, bool(directory_band), True)
                scenes[SceneKey(directory, parsed.remainder)].append(member)
            elif directory_band:
                scenes[SceneKey(directory, stem)].append(BandFile(file, directory_band, 0, True, False))
    return scenes


def _select_bands(scenes: Collection[list[BandFile]]) -> list[Band]:
    """Return the most common set of bands, extended by those that half of the scenes with any of them have."""
    band_sets = Counter(frozenset(member.band for member in members) for members in scenes if len(members) > 1)
    if not band_sets:
        return []
    most_common = max(band_sets, key=lambda bands: (band_sets[bands], len(bands)))
    counts = Counter(band for bands in band_sets.elements() if bands & most_common for band in bands)
    bands = {band for band, count in counts.items() if band in most_common or 2 * count >= max(counts.values())}
    names = {band.name for band in bands}
    unused = {AUXILIARY} if "nir" in names and names.isdisjoint(COLOR_BANDS) else {AUXILIARY, RGB}
    return sorted((band for band in bands if band.name not in unused), reverse=names - unused == set(COLOR_BANDS))


def _has_unambiguous_names(listing: Listing, bands: list[Band], members: list[BandFile]) -> bool:
    """Reject colours and short codes that could as well be classes or product variants."""
    names = {band.name for band in bands}
    suffixes = {get_suffix(listing.names[member.file]) for member in members}
    has_band_names = all(member.has_band_name for member in members)
    if names <= VISIBLE_BANDS:
        in_directories = any(member.in_band_directory for member in members)
        return not in_directories and names >= set(COLOR_BANDS) and suffixes <= {"png", *SCIENTIFIC_SUFFIXES}
    if all(re.fullmatch(r"(B|ch)\d+", name) for name in names):
        is_zero_padded = any(re.search(r"\bB0\d\b", listing.get_path(member.file)) for member in members)
        are_png_bands = suffixes == {"png"} and len(names) > 2 and (has_band_names or is_zero_padded)
        return are_png_bands or suffixes <= set(SCIENTIFIC_SUFFIXES)
    return len(names) > 1


def _has_band_pixels(listing: Listing, members: list[BandFile]) -> bool:
    """Whether no readable member is a colour image, a video or a stack of pages."""
    for member in members:
        if listing.is_video(member.file):
            return False
        try:
            with suppress_warnings(), open_images(listing.read_payload(member.file)) as (images, has_several_images):
                image = next(images)
                sizes = image.height, image.width
                window = (slice(size // 2, min(size, size // 2 + SAMPLED_WINDOW_SIZE)) for size in sizes)
                raw_image = image.read_window(*window)
        except Exception:  # a corrupt file is reported when its scene is decoded
            continue
        try:
            select_band_channels(raw_image, member.band.name)
        except ValueError:
            return False
        if has_several_images:
            return False
    return True


def _validate_band_files(listing: Listing, scenes: Scenes, bands: list[Band], file_count: int) -> bool:
    band_set = set(bands)
    members = ([member for member in members if member.band in band_set] for members in scenes.values())
    complete = [scene for scene in members if {member.band for member in scene} == band_set]
    covered_count = sum(len(members) for members in scenes.values() if len(members) > 1)
    if len(bands) < 2 or not complete or covered_count <= MIN_BAND_FILE_FRACTION * file_count:
        return False
    samples = complete[:: -(-len(complete) // SAMPLED_SCENE_COUNT)]
    if not _has_unambiguous_names(listing, bands, samples[0]):
        return False
    return 2 * sum(_has_band_pixels(listing, scene) for scene in samples) > len(samples)


def _find_scene_directories(scenes: Scenes) -> set[str]:
    """Return the directories that are one scene each, and therefore name it."""
    counts = Counter(key.directory for key in scenes)
    has_one_stem = len(scenes) > 1 and len({key.stem for key in scenes}) == 1
    return {
        directory
        for directory, stem in scenes
        if directory
        and counts[directory] == 1
        and (name := strip_archive_suffix(posixpath.basename(directory)))
        and (not stem or (not parse_split(name) and (has_one_stem or name in stem or stem in name)))
    }


def _add_scene(listing: Listing, key: SceneKey, members: list[BandFile], is_directory: bool) -> int:
    if is_directory:
        directory, name = posixpath.split(key.directory)
        return listing.add_joined_image(directory, strip_archive_suffix(name))
    suffix = posixpath.splitext(listing.names[members[0].file])[1]
    return listing.add_joined_image(key.directory, (key.stem or "scene") + suffix)


def join_band_files(listing: Listing) -> list[str]:
    """Add an entry for each scene whose bands are separate files, and return the band names in order.

    A glob may select scenes, by their joined name or their files' names, and may remove a band from all scenes.
    """
    reasons = listing.skip_reasons
    files = listing.select_files(IMAGES, (EXCLUDED, NOT_INCLUDED))
    sample = [] if listing.dataset_name else files[:: 1 + len(files) // SAMPLED_NAME_COUNT]  # rejects most sources fast
    if sum(map(len, _collect_scenes(listing, sample).values())) <= MIN_BAND_FILE_FRACTION / 2 * len(sample):
        return []
    scenes = _collect_scenes(listing, files)
    bands = _select_bands(scenes.values())
    if not _validate_band_files(listing, scenes, bands, len(files)):
        return []
    unused_keys = [key for key, members in scenes.items() if all(member.band not in bands for member in members)]
    other_files = {member.file for key in unused_keys for member in scenes.pop(key)}

    scene_directories = _find_scene_directories(scenes)
    entries = {}
    for key, members in scenes.items():
        entries[key] = _add_scene(listing, key, members, key.directory in scene_directories)
        for member in members:
            if reasons[member.file] == NOT_INCLUDED and not reasons[entries[key]]:
                reasons[member.file] = None
    selected_bands = {member.band for members in scenes.values() for member in members if not reasons[member.file]}
    bands = [band for band in bands if band in selected_bands]

    for key, members in scenes.items():
        entry = entries[key]
        # The finest file of each band is assigned last.
        ordered = sorted(members, key=lambda member: -member.resolution)
        by_band = {member.band: member.file for member in ordered if not reasons[member.file]}
        listing.band_files[entry] = {band.name: by_band.get(band) for band in bands}
        if reasons[entry] != EXCLUDED:
            reasons[entry] = None if by_band else reasons[members[0].file]
        used_files = set(listing.band_files[entry].values())
        for member in members:
            listing.joined_files[member.file] = entry
            reasons[member.file] = reasons[member.file] or (JOINED if member.file in used_files else UNUSED_LAYER)
    for file in files:
        directory = _get_directory(listing, file)
        is_preview = (directory, posixpath.splitext(listing.names[file])[0]) in scenes
        if not reasons[file] and (is_preview or file in other_files or directory in scene_directories):
            reasons[file] = UNUSED_LAYER
    return [band.name for band in bands]
