"""Marks the directories that are groups and therefore not classes, and derives group keys from their paths."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection

from fastssl_pipelines.sources.layout.classes import NUMBERED_CLASS, NUMBERED_PART
from fastssl_pipelines.sources.layout.identifiers import DATE_COMPONENT, has_full_date, is_date, parse_identifier
from fastssl_pipelines.sources.layout.tree import Node
from fastssl_pipelines.sources.name_parsing import is_generic, is_unlabeled
from fastssl_pipelines.sources.read_options import FROM_DIRECTORIES

DATE, IDENTIFIER, PAIR, REQUESTED = "date", "identifier", "pair", "requested"  # values of `Node.group_kind`
CODE = re.compile(r"[A-Za-z]{1,4}[-_]?\d{2,}")


def _mark_dates(node: Node) -> None:
    node.group_kind = DATE
    has_date_children = all(DATE_COMPONENT.fullmatch(child.name) or is_date(child.name) for child in node.children)
    if has_date_children and not has_full_date(node.name):
        for child in node.children:
            _mark_dates(child)


def _is_structural(node: Node) -> bool:
    return bool(node.split) or is_generic(node.name) or is_unlabeled(node.name)


def _has_code_name(node: Node) -> bool:
    return bool(CODE.fullmatch(node.name)) and not NUMBERED_CLASS.fullmatch(node.name)


def _mark_coded_directories(root: Node) -> None:
    """Mark `CLASS/P017`: leaf directories with code names, inside several differently named parents."""
    candidates = (node for node in root.walk() if node is not root and node.children and not _is_structural(node))
    parents = [node for node in candidates if all(map(_has_code_name, node.children))]
    children = [child for parent in parents for child in parent.children if not child.list_subdirectory_names()]
    if len({parent.name for parent in parents}) > 1 and 3 * len({child.name for child in children}) > 2 * len(children):
        for child in children:
            child.group_kind = child.group_kind or IDENTIFIER


def mark_default_groups(root: Node, pair_paths: Collection[str]) -> None:
    """Set `group_kind` on directories that are, with most of their siblings, named by id or date, or are in a pair."""
    if is_date(root.name) and root.children and all(len(child.name) > 1 for child in root.children):
        _mark_dates(root)  # a single year wraps the month directories
    for node in root.walk():
        children = [child for child in node.children if not _is_structural(child) and not child.group_kind]
        identified = [child for child in children if parse_identifier(child.name)]
        dated = [child for child in children if is_date(child.name)]
        if 2 * len(identified) > len(children):
            for child in identified:
                child.group_kind = IDENTIFIER
        elif 2 * len(dated) > len(children):
            for child in dated:
                _mark_dates(child)
        for child in node.children:
            if child.path in pair_paths:
                child.group_kind = PAIR
    _mark_coded_directories(root)


def mark_requested_groups(root: Node, paths: Collection[str], level: str, archive_name: str) -> dict[str, str]:
    """Mark the groups of `--groups folders` or `--groups DEPTH`, and map each image directory to its group's.

    `archive_name` is the source's own name if it is an archive, which does not count as a level.
    """
    directories = {path: path for path in paths if path != archive_name}
    if level != FROM_DIRECTORIES:
        depth = int(level) + bool(archive_name)
        deep_paths = (path for path in directories if int(level) and path.count("/") + 1 >= depth)
        directories = {path: "/".join(path.split("/")[:depth]) for path in deep_paths}
    groups = set(directories.values())
    for node in root.walk():
        if node.path in groups or any(child.path in groups and is_generic(child.name) for child in node.children):
            node.group_kind = REQUESTED
    return directories


def derive_directory_keys(paths: Collection[str], root: Node, class_names: Collection[str]) -> dict[str, str]:
    """Map each group directory to its key: the path without split and class components.

    A generic name (`cat/images`) keeps its class. An index that restarts in each parent (`cat/0`, `dog/0`) keeps its
    whole path. `class_names` are casefolded.
    """
    nodes = {node.path: node for node in root.walk()}
    indices = defaultdict(list)
    for path in paths:
        parent, name = posixpath.split(path)
        if name.isdecimal():
            indices[parent].append(int(name))
    first_indices = Counter(map(min, indices.values()))
    restarts = max(first_indices[0], first_indices[1]) > max(1, len(indices) / 2)

    def derive_key(path: str) -> str:
        node = nodes.get(path)
        if node is None or node.split or (restarts and node.name.isdecimal()):
            return path
        names = [node.name]
        while (path := posixpath.dirname(path)) in nodes and path != root.path:
            parent = nodes[path]
            is_shared = parent.split or parent.name.casefold() in class_names or NUMBERED_PART.search(parent.name)
            if all(map(is_generic, names)) or not (is_shared or is_generic(parent.name)):
                names.insert(0, parent.name)
        return "/".join(names)

    return {path: derive_key(path) for path in paths}
