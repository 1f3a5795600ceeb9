"""The sample and label types that every source yields."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from fastssl_pipelines.decoding.images import Payload
from fastssl_pipelines.sources.files import FileEntry
from fastssl_pipelines.sources.name_parsing import normalize_class_name
from fastssl_pipelines.utils.errors import UsageError

# Names and labels are saved as fixed-width arrays, where the longest sets the size of every element.
MAX_TEXT_LENGTH = 1024
# pandas writes 2.0 in a column that has nulls, and NumPy writes 2.000e+00. A value with a leading zero is text.
INTEGER_PATTERN = re.compile(r"[+-]?(?!0\d)\d{1,15}(\.0+)?|-?\d(\.\d+)?[eE]\+0\d")
FILE_KEY_PREFIX = "file="  # of the group key that the frames of a video or the slices of a volume share


class Label(NamedTuple):
    order: int
    name: str


class SourceSample(NamedTuple):
    name: str
    payload: Payload | Exception
    label: Label | None = None
    split: str | None = None  # `train`, `val` or `test`. None is treated as `train`
    origin: str = ""  # the directory or file that determined the split
    skip_reason: str | None = None  # why `prepare` omits it
    parent_id: int | None = None  # shared by the tiles or pages of one file
    groups: tuple[str, ...] = ()  # keys such as `patient_id=17`. Images that share any key stay in one split or fold
    key: int = 0  # for `prepare`: a 64-bit hash of its name and the state of its file, so it changes with the payload


KeyFilter = Callable[[int], bool]  # of `SourceSample.key`
ContainerSamples = Iterator[tuple[FileEntry, SourceSample]]


def compute_sample_key(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest())


def check_text_length(description: str, text: str) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        problem = f"the {description} {text[:40]!r}... has {len(text):,} characters"
        raise UsageError(f"{problem}: expected at most {MAX_TEXT_LENGTH:,}")


def check_sample_text(sample: SourceSample) -> SourceSample:
    """Return `sample` if its name, label and group keys are within MAX_TEXT_LENGTH."""
    check_text_length("image name", sample.name)
    if sample.label:
        check_text_length("label", sample.label.name)
    for key in sample.groups:
        check_text_length("group key", key)
    return sample


def describe_groups(origin: str, keys: Iterable[str]) -> str:
    distinct = set(keys)
    return f"{len(distinct):,} groups are from {origin}, such as {min(distinct)}: --groups overrides this"


def make_label(value: object, classes: list[str] | None = None) -> Label | None:
    """Convert a class index or name. Return None for any other value, such as a list or a fraction."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int) and classes:
        return Label(value, classes[value]) if value >= 0 else None
    if isinstance(value, int):
        return Label(value, str(value))
    return Label(0, value) if isinstance(value, str) and value else None


def parse_label(text: str) -> Label | None:
    """Convert text to a label, normalising Unicode, whitespace and integer formats."""
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()
    return make_label(float(text) if INTEGER_PATTERN.fullmatch(text) else text)


def match_class_spellings(train_labels: Iterable[Label], labels: Iterable[Label]) -> dict[Label, Label]:
    """Map each of `labels` that training lacks to the only training label that differs in case or separators alone."""
    by_name = {label.name: label for label in train_labels}
    spellings = defaultdict(list)
    for label in by_name.values():
        spellings[normalize_class_name(label.name)].append(label)
    matches = ((label, spellings[normalize_class_name(label.name)]) for label in labels if label.name not in by_name)
    return {label: candidates[0] for label, candidates in matches if len(candidates) == 1}


def find_unlabeled_marker(labels: Collection[Label | None]) -> Label | None:
    """Return the label that marks unlabelled images: the only negative one, unless the classes are -1 and 1."""
    distinct = set(filter(None, labels))
    negative = [label for label in distinct if label.order < 0]
    return negative[0] if len(negative) == 1 and {label.name for label in distinct} != {"-1", "1"} else None
