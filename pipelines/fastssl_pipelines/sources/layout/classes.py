"""Decides which directories are classes, once the splits and groups are marked."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from fastssl_pipelines.sources.layout.tree import Node, is_documentation, is_negligible
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.name_parsing import get_non_split_words, is_generic, is_unlabeled, normalize_class_name

NUMBERED_CLASS = re.compile(r"n\d{8}|(class|label|category|digit)[-_ ]?\d+", re.IGNORECASE)  # the first is WordNet's
NUMBERED_PART = re.compile(r"(?<![a-z])(part|shard|batch|chunk|fold)[-_ ]?\d+$", re.IGNORECASE)
SHARD_PATH = re.compile(r"(.*/)?\d{5,}")
METADATA_SUFFIXES = (".parquet", "_stats.json")


class ClassPath(NamedTuple):
    """The components of a directory's path that could name its class."""

    split_node: Node | None = None  # the enclosing split directory
    outer_names: tuple[str, ...] = ()  # above `split_node`
    inner_names: tuple[str, ...] = ()  # below `split_node`
    is_unlabeled: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return () if self.is_unlabeled else self.inner_names or self.outer_names

    @property
    def split(self) -> str | None:
        return self.split_node.split if self.split_node else None


ClassPaths = dict[Node, ClassPath]


def _find_main_directories(children: list[Node], is_top_level: bool) -> set[Node]:
    """Return the children that hold nearly all images and are not classes: generic ones, or a parent of classes."""
    total = sum(child.total_count for child in children)
    generic = {child for child in children if is_generic(child.name)}
    largest = sorted(children, key=lambda child: child.total_count)[-1:]
    for main in (generic, {child for child in largest if is_top_level and child.list_subdirectory_names()}):
        if main and is_negligible(total - sum(child.total_count for child in main), total):
            return main
    return set()


def _find_wrapper_directories(node: Node, children: list[Node]) -> set[Node]:
    """Return shards, archives that hold directories, and the directory that extraction adds, as in `cat/cat`."""
    if len(children) == 1 and children[0].name == node.name:
        return set(children)
    has_only_parts = all(NUMBERED_PART.search(child.name) for child in children)
    stems = {child: re.sub(r"\d+", "", child.name) for child in children if child.is_archive or has_only_parts}
    counts = Counter(stems.values())
    shards = {child for child in stems if counts[stems[child]] > 1 and not NUMBERED_CLASS.fullmatch(child.name)}
    return shards | {child for child in stems if child.is_archive and child.list_subdirectory_names(skip_splits=True)}


def _parse_classes_from_split_names(split_nodes: list[Node]) -> dict[Node, str]:
    """Return the classes of directories named like `train_cat`, `train_dog`, `test_cat` and `test_dog`."""
    names = {node: " ".join(get_non_split_words(node.name)) for node in split_nodes}
    train_names = {name for node, name in names.items() if node.split == "train"}
    return names if len(train_names) > 1 and train_names.issuperset(names.values()) and all(train_names) else {}


def iterate_class_paths(node: Node, path: ClassPath = ClassPath()) -> Iterator[tuple[Node, ClassPath]]:  # noqa: B008
    """Yield each directory of the subtree that directly holds images. `path` is the class path of `node`."""
    if node.direct_count:
        yield node, path
    unlabeled = {child for child in node.children if is_unlabeled(child.name) or is_documentation(child, node)}
    split_classes = _parse_classes_from_split_names([child for child in node.children if child.split])
    others = [child for child in node.children if not child.split and child not in unlabeled]
    if main := _find_main_directories(others, is_top_level=not path.inner_names):
        unlabeled |= set(others) - main
    ignored = main | _find_wrapper_directories(node, others) | set(filter(Node.is_innermost_group, others))
    for child in node.children:
        child_path = path._replace(is_unlabeled=path.is_unlabeled or child in unlabeled)
        if child.split:
            outer_names = (split_classes[child],) if split_classes else path.names
            child_path = ClassPath(child, outer_names, (), is_unlabeled(child.path))
        elif child not in ignored:  # macOS decomposes accents, and one class may come from several machines
            child_path = child_path._replace(inner_names=(*path.inner_names, unicodedata.normalize("NFC", child.name)))
        yield from iterate_class_paths(child, child_path)


def _collect_names(paths: ClassPaths, depth: int = 0) -> set[str]:
    return {path.names[depth] for path in paths.values() if path.names}


def _has_class_structure(paths: ClassPaths) -> bool:
    """Whether at least two directories directly hold most of the images, and on average two or more each."""
    counts = Counter[tuple[str, ...]]()
    for node, path in paths.items():
        if len(path.names) == 1:
            counts[path.names] += node.direct_count
    total = sum(node.direct_count for node, path in paths.items() if not path.is_unlabeled)
    return len(counts) > 1 and 2 * counts.total() > total and counts.total() >= 2 * len(counts)


def _has_split_specific_directories(by_split: dict[str | None, ClassPaths]) -> bool:
    """Whether the evaluation splits have directories too, such as cities, but share none with training."""
    names = {split: set(map(normalize_class_name, _collect_names(paths))) for split, paths in by_split.items()}
    train_names = names.pop("train", None) or names.pop(None, None)
    if not train_names or not any(_has_class_structure(by_split[split]) for split in names):
        return False
    return all(map(train_names.isdisjoint, names.values()))


def _remove_constant_inner_name(paths: ClassPaths) -> ClassPaths:
    """In `bottle/train/good` and `cable/train/good`, only the outer directories distinguish the training images."""
    train_paths = [path for path in paths.values() if path.split == "train"]
    if len({path.inner_names for path in train_paths}) > 1 or len({path.outer_names for path in train_paths}) < 2:
        return paths
    return {node: path._replace(inner_names=()) if path.split else path for node, path in paths.items()}


def infer_directory_classes(paths: ClassPaths, force: bool) -> dict[Node, str]:
    """Return the class of each directory that has one. With `force`, nested directories are a fallback."""
    paths = _remove_constant_inner_name(paths)
    by_split: dict[str | None, ClassPaths] = defaultdict(dict)
    for node, path in paths.items():
        by_split[path.split][node] = path
    if "train" in by_split:  # then directories outside the splits define no classes
        by_split.pop(None, None)
    if not force and _has_split_specific_directories(by_split):
        return {}
    splits = list(by_split.values())
    labeled = list(filter(_has_class_structure, splits))
    known = {path.names[0].casefold() for split in labeled for path in split.values() if len(path.names) == 1}
    for split in splits:  # a small test split has classes if its names overlap with the known ones
        names = set(map(str.casefold, _collect_names(split)))
        if split in labeled or 2 * len(names & known) >= len(names):
            known |= names
    classes = {node: path.names[0] for node, path in paths.items() if path.names and path.names[0].casefold() in known}
    if classes or not force:
        return classes
    # If the splits share only the outer names, the inner ones are patients or videos.
    outer, inner = (set.intersection(*(_collect_names(split, depth) for split in splits)) for depth in (0, -1))
    depth = 0 if len(outer) > 1 and not inner else -1
    return {node: path.names[depth] for node, path in paths.items() if path.names}


def has_shard_directories(listing: Listing, image_files: Iterable[int], directories: Collection[str]) -> bool:
    """Whether `directories` are numbered download shards: most have a metadata file, or all prefix their images."""
    if not directories or not all(map(SHARD_PATH.fullmatch, directories)):
        return False
    metadata = {listing.get_path(file) for file, name in enumerate(listing.names) if name.endswith(METADATA_SUFFIXES)}
    shard_count = sum(any(path + suffix in metadata for suffix in METADATA_SUFFIXES) for path in directories)

    def has_directory_prefix(file: int) -> bool:
        path, stem = listing.get_directory(file).path, listing.names[file].partition(".")[0]
        return path not in directories or (stem.isdecimal() and stem.startswith(path.rpartition("/")[2]))

    return 2 * shard_count > len(directories) or all(map(has_directory_prefix, image_files))
