"""Decides which directories are splits. A name that has a split word is classified together with its siblings."""

import re
from collections.abc import Sequence

from fastssl_pipelines.sources import name_parsing
from fastssl_pipelines.sources.layout.tree import Node, is_documentation, is_negligible
from fastssl_pipelines.sources.name_parsing import SPLIT_WORDS, get_non_split_words, is_plain_split, parse_split

EVALUATION_WORD = re.compile("|".join(word for word, split in SPLIT_WORDS.items() if split != "train"), re.IGNORECASE)
SHARD_NAME = re.compile(r"(.*[-_.])?\d{3,}")
NEGATIONS = ("in", "un", "no", "non", "not")


def _contains_splits(node: Node) -> bool:
    return len({child.split for child in node.children if child.split}) > 1


def _is_strong_split_name(name: str, named: list[Node]) -> bool:
    """True for `test_set`, and for `seg_test` beside `seg_train`. False for `test_tube`."""
    words, split = set(get_non_split_words(name)), parse_split(name)
    related = (node for node in named if words.intersection(get_non_split_words(node.name)))
    return is_plain_split(name) or any(parse_split(node.name) != split for node in related)


def _has_negated_sibling(named: list[Node], others: list[Node]) -> bool:
    """True for `valid` beside `invalid`."""
    negated = {prefix + "".join(name_parsing.split_words(node.name)) for node in named for prefix in NEGATIONS}
    return any("".join(name_parsing.split_words(node.name)) in negated for node in others)


def _collect_generic_words(nodes: list[Node]) -> set[str]:
    return {word for node in nodes for word in name_parsing.split_words(node.name)} & name_parsing.GENERIC_WORDS


def _collect_subdirectory_names(nodes: list[Node]) -> set[str]:
    return set().union(*map(Node.list_subdirectory_names, nodes))


def _classify_as_splits(named: list[Node], others: list[Node], has_sibling_images: bool) -> bool | None:
    """Return whether `named`, whose names have a split word, are splits and not classes. None means ambiguous."""
    strong = [node for node in named if _is_strong_split_name(node.name, named)]
    subdirectories = _collect_subdirectory_names(strong if others else named)
    if not others:
        if subdirectories or has_sibling_images:
            return True
        if len(named) == 1:
            return bool(strong)
        if len({parse_split(node.name) for node in named}) == 1:  # shards, unlike `blood_test` and `eye_test`
            return len({get_non_split_words(node.name) for node in named}) == 1
        return len(strong) == len(named) or None
    splits = {parse_split(node.name) for node in strong}
    if not splits:
        return False
    if len(splits) > 1:
        return bool(subdirectories) or None
    # One split word among other names is a class, unless its directory holds the classes or is like `test_set`.
    if not subdirectories:
        return splits != {"train"} and bool(_collect_generic_words(strong) - _collect_generic_words(others))
    if len(others) == 1 or subdirectories.intersection(node.name.casefold() for node in others):
        return True
    if other_subdirectories := _collect_subdirectory_names(others):
        return splits != {"train"} and not subdirectories.isdisjoint(other_subdirectories)
    return None


def _describe_ambiguity(named: list[Node], others: list[Node]) -> str:
    siblings = f", beside {', '.join(node.path for node in others[:3])}," if others else ""
    return (
        f"{' and '.join(node.path for node in named[:3])}{siblings} may be classes or splits: pass --labels folders "
        f"for classes or --labels none for splits{', or skip the others with --exclude' if others else ''}"
    )


def _is_remainder_directory(node: Node, named: list[Node]) -> bool:
    """Whether it holds the images that are in no sibling split, as `images` does, or `pets` beside `pets_test`."""
    is_shard = node.is_archive and bool(SHARD_NAME.fullmatch(node.name))
    split_stems = {get_non_split_words(sibling.name) for sibling in named} - {()}
    return name_parsing.is_generic(node.name) or is_shard or get_non_split_words(node.name) in split_stems


def _clear_nested_splits(node: Node) -> None:
    """Inside a split, as in `test/train`, a single split word is a class."""
    if not _contains_splits(node):
        for child in node.children:
            child.split = None
            _clear_nested_splits(child)


def mark_splits(node: Node, default: bool | None, table_classes: set[str], ambiguities: list[str]) -> None:
    """Set `split` on each split directory below `node`. `table_classes` are the tables' casefolded class names.

    `default` is whether ambiguous directories are splits. If it is None, a message is appended to `ambiguities`.
    """
    for child in node.children:
        mark_splits(child, default, table_classes, ambiguities)
    candidates = [child for child in node.children if not _contains_splits(child)]
    named = [child for child in candidates if parse_split(child.name)]
    if not named or (len(node.children) == 1 and named[0].name == node.name):
        return
    others = [child for child in candidates if not (parse_split(child.name) or name_parsing.is_unlabeled(child.name))]
    remainder = {child for child in others if _is_remainder_directory(child, named)}
    others = [child for child in others if child not in remainder and not is_documentation(child, node)]
    if _has_negated_sibling(named, others):
        return
    is_class = [child.name.casefold() in table_classes for child in named + others]
    has_other_classes = table_classes and not any(is_class) and any(is_plain_split(child.name) for child in named)
    if has_other_classes or is_negligible(sum(child.total_count for child in others), node.total_count):
        others = []
    has_sibling_images = bool(remainder) or not is_negligible(node.direct_count, node.total_count)
    are_splits = _classify_as_splits(named, others, has_sibling_images)
    if are_splits is None and not all(is_class):
        are_splits = default
        if default is None:
            ambiguities.append(_describe_ambiguity(named, others))
    for child in named if are_splits else ():
        child.split = parse_split(child.name)
        _clear_nested_splits(child)


def parse_file_name_splits(names: Sequence[str]) -> list[str | None] | None:
    """Return each file's split if the names partition the files, as `train_1.png` and `test_1.png` do."""
    if not any(map(EVALUATION_WORD.search, names)):
        return None
    splits = []
    unrelated_count = 0
    for name in names:
        stem = name.rpartition(".")[0] or name
        splits.append(parse_split(stem))
        unrelated_count += not splits[-1] and bool(get_non_split_words(stem))
        if not is_negligible(unrelated_count, len(names)):
            return None
    evaluation_count = sum(split in ("val", "test") for split in splits)
    is_rare = evaluation_count == 1 or is_negligible(evaluation_count, len(names))
    return splits if 0 < evaluation_count < len(names) and ("train" in splits or not is_rare) else None
