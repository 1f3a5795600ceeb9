"""Finds parallel directories that hold the same scenes under the same file names, as in change detection."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import accumulate

from fastssl_pipelines.sources.file_types import IMAGES
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.name_parsing import parse_split

TIME_POINT = re.compile(
    r"(t|time|im|img|image|date|epoch)[-_ ]?[012]|(before|after|pre|post)([-_ ]?(event|change|disaster|images?))?",
    re.IGNORECASE,
)
MAX_PARALLEL_DIRECTORIES = 4
MIN_SHARED_STEM_FRACTION = 0.9


def is_pair_name(name: str) -> bool:
    return name.upper() in ("A", "B") or bool(TIME_POINT.fullmatch(name))


def _list_ancestors(path: str) -> list[str]:
    """Return the directories from the top level down to `path`."""
    return list(accumulate(path.split("/"), posixpath.join)) if path else []


def _group_by_parent(paths: Iterable[str]) -> dict[str, list[str]]:
    siblings = defaultdict(list)
    for path in sorted(paths):
        siblings[posixpath.dirname(path)].append(path)
    return siblings


def _collect_stems(listing: Listing, files: Iterable[int], directories: set[str]) -> dict[str, set[str]]:
    """Return the files below each of `directories`, as relative paths without suffix."""
    stems = defaultdict(set)
    list_ancestors = cache(_list_ancestors)
    for file in files:
        for directory in directories.intersection(list_ancestors(listing.get_directory(file).path)):
            stems[directory].add(posixpath.splitext(listing.get_path(file).removeprefix(directory))[0])
    return stems


def _has_matching_stems(first: set[str], second: set[str]) -> bool:
    return len(first & second) >= MIN_SHARED_STEM_FRACTION * max(len(first), len(second))


def find_parallel_directories(listing: Listing, image_paths: Iterable[str], masks: list[int]) -> set[str]:
    """Return the paths of sibling directories whose equally named files show one scene.

    Equal file names alone are no evidence, because each class may number its files from 0. The directories must also
    be named for time points, or share one mask directory, here or in another split.
    """
    image_directories = {directory for path in image_paths for directory in _list_ancestors(path)}
    mask_paths = {listing.get_directory(file).path for file in masks}
    mask_directories = {directory for path in mask_paths for directory in _list_ancestors(path)} - image_directories
    masks_by_parent = _group_by_parent(mask_directories)
    siblings = _group_by_parent(path for path in image_directories if not parse_split(posixpath.basename(path)))
    candidates = {parent: paths for parent, paths in siblings.items() if 1 < len(paths) <= MAX_PARALLEL_DIRECTORIES}
    names = {parent: frozenset(map(posixpath.basename, paths)) for parent, paths in candidates.items()}
    confirmed_names = {names[parent] for parent in candidates if all(map(TIME_POINT.fullmatch, names[parent]))}
    if not confirmed_names and masks_by_parent.keys().isdisjoint(candidates):
        return set()

    stems = _collect_stems(listing, listing.select_files(IMAGES), set().union(*candidates.values()))
    mask_stems = _collect_stems(listing, masks, mask_directories)
    parallel_parents = []
    for parent, (first, *others) in candidates.items():
        if all(_has_matching_stems(stems[first], stems[path]) for path in others):
            parallel_parents.append(parent)
            if any(_has_matching_stems(stems[first], mask_stems[path]) for path in masks_by_parent[parent]):
                confirmed_names.add(names[parent])
    return {path for parent in parallel_parents if names[parent] in confirmed_names for path in candidates[parent]}
