"""Infers splits and roles from the words in the name of a directory, file, array or column."""

import re

from fastssl_pipelines.utils.errors import UsageError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
}
PARTITION_WORDS = {"split", "splits", "partition", "partitions"}
UNLABELED_WORDS = {"unlabeled", "unlabelled"}


def make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These indicate that a directory contains images, and say nothing about their class.
GENERIC_WORDS = make_word_set(
    "image images img imgs picture pictures pics photo photos jpeg jpg png data dataset datasets set sets files "
    "all labeled labelled part shard batch chunk split dir folder"
)
# These often accompany a split word.
QUALIFIERS = GENERIC_WORDS | make_word_set("of public private final extra stage fold input inputs label labels list")
MASK_WORDS = make_word_set(
    "mask masks seg segs segmentation segmentations annotation annotations gt groundtruth truth label labels "
    "annot trimap trimaps depth"
)
SUBJECT_WORDS = make_word_set("patient lesion subject participant person donor specimen slide")
RECORDING_WORDS = make_word_set("video clip sequence session study series exam recording")
# Casefolded placeholders that identify no group.
MISSING_VALUES = {
    "",
    *make_word_set("na n/a #n/a <na> nan none null unknown missing anonymous anonymized - -- ? -1 -1.0"),
}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_A-Za-z]+")
_JOINED = re.compile(rf"([xy]?)({'|'.join(SPLIT_WORDS)})([xy]|sets?|data|images?|imgs?|labels?|list|masks?|annot)?")
# A two-letter abbreviation is a split only after a known prefix, as in `imagesTr` and `X_te`.
_ABBREVIATED = re.compile(r"(images|labels|[xy])_?(tr|te|ts)", re.IGNORECASE)


def split_words(name: str) -> list[str]:
    """Return the lower-case words of `name`. `trainX`, `xtrain` and `x_train2017` each contain `train` and `x`."""
    if match := _ABBREVIATED.fullmatch(name):
        return [match[1].lower(), "train" if match[2].lower() == "tr" else "test"]
    words: list[str] = []
    for word in _WORD.findall(name):
        joined = _JOINED.fullmatch(word.lower())
        words += filter(None, joined.groups()) if joined else [word.lower()]
    return words


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for spellings of one class, such as `Red Fox` and `red_fox`."""
    return re.sub(r"[-_ ]+", " ", name.casefold())


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def strip_archive_suffix(name: str) -> str:
    return next((name[: -len(suffix)] for suffix in ARCHIVE_SUFFIXES if name.lower().endswith(suffix)), name)


def parse_split(name: str) -> str | None:
    """Return the split that `name` mentions. `train_test` has none, and `train_val` is `train`, like `trainval`."""
    splits = {SPLIT_WORDS[word] for word in split_words(name) if word in SPLIT_WORDS}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def get_non_split_words(name: str) -> tuple[str, ...]:
    """Return the words other than splits and qualifiers: `tube` for `test_tube`, and none for `test_set_2`."""
    return tuple(word for word in split_words(name) if word not in SPLIT_WORDS and word not in QUALIFIERS)


def is_plain_split(name: str) -> bool:
    """Whether `name` contains a split and no other word. Single letters, as in `trainX`, are ignored."""
    has_split = parse_split(name) is not None
    return has_split and all(len(word) == 1 and word.isascii() for word in get_non_split_words(name))


def is_generic(name: str) -> bool:
    words = split_words(name)
    return bool(words) and GENERIC_WORDS.issuperset(words)


def is_unlabeled(name: str) -> bool:
    return not UNLABELED_WORDS.isdisjoint(split_words(name))


def is_split_column(name: str) -> bool:
    words = set(split_words(name))
    return bool(words & {"split", "subset", "partition"}) or words in ({"set"}, {"usage"}, {"phase"}, {"dataset"})


def is_group_column(name: str) -> bool:
    """Whether the column identifies related images, as `patient`, `lesion_id` and `StudyInstanceUID` do."""
    subject = "".join(split_words(name))
    entity = re.sub(r"(instance)?(uu?id|id|name|number|no|nr|code|key)$", "", subject)
    # Without a suffix, the others may contain a category or a flag, such as a lesion's type.
    if entity == subject:
        return entity in ("patient", "participant", "video")
    return entity in SUBJECT_WORDS | RECORDING_WORDS | {"case", "group"}


def has_split_word(name: str) -> bool:
    return any(word in SPLIT_WORDS or word in PARTITION_WORDS for word in split_words(name))


def is_multi_split_name(name: str) -> bool:
    """True for `splits`, `train_test`, `train_val_split` and `eval_partition`. False for `test_split`."""
    words = set(split_words(name))
    splits = words & SPLIT_WORDS.keys()
    if words.isdisjoint(PARTITION_WORDS):
        return bool(splits) and parse_split(name) is None
    return len(splits) != 1 or {"eval", "partition"} <= words


def parse_split_cell(text: str, column: str, table: str) -> str | None:
    """Parse a cell. A column named `split` must contain valid splits, or test images could leak into training."""
    split = parse_split(text)
    if not split and text and not is_unlabeled(text) and text.lower() != "extra" and "split" in split_words(column):
        raise UsageError(f"{table} has {text!r} in its column {column}: expected train, val or test")
    return split
