"""Readers for the official files of CIFAR, SVHN, STL-10 and Tiny ImageNet."""

import pickle
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from fastssl_pipelines.sources.files import FileEntry
from fastssl_pipelines.sources.name_parsing import parse_split
from fastssl_pipelines.sources.registry import KNOWN_DATASETS
from fastssl_pipelines.sources.samples import ContainerSamples, Label, SourceSample, make_label
from fastssl_pipelines.utils.errors import UsageError

FILE_PATTERNS = {
    "cifar10": re.compile(r"(^|/)(data_batch_\d|test_batch|batches\.meta)$"),
    "cifar100": re.compile(r"(^|/)(train|test|meta)$"),
    "svhn": re.compile(r"(^|/)(train|test|extra)_32x32\.mat$"),
    "stl10": re.compile(r"(^|/)(train|test|unlabeled)_[xy]\.bin$"),
}
WORDNET_ID = re.compile(r"(?:^|/)(n\d{8})[/_]")


class _PickleStub:
    """Replaces NumPy's constructors, and only records their arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: Any) -> None:
        self.parts = state

    def get_bytes(self) -> bytes:
        """Return an array's buffer, which is its longest argument. Old protocols store it as a Latin-1 string."""
        parts = [part.get_bytes() if isinstance(part, _PickleStub) else part for part in self.parts]
        longest = max((part for part in parts if isinstance(part, str | bytes | bytearray)), key=len, default=b"")
        return longest.encode("latin-1") if isinstance(longest, str) else bytes(longest)


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads a CIFAR batch without executing any callable that it references."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "encode"):
            raise pickle.UnpicklingError(f"it references the callable {module}.{name}")
        return _PickleStub


def _make_samples(
    entry: FileEntry, images: Iterable[np.ndarray], labels: Iterable[int], classes: list[str] | None = None
) -> ContainerSamples:
    name = PurePosixPath(entry.name).name
    split = parse_split(name) or "train"
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        yield entry, SourceSample(f"{name}#{index}", image, make_label(label, classes), split)


def _load_cifar_batch(entry: FileEntry) -> dict[str, Any]:
    with entry.open() as file:
        batch = _RestrictedUnpickler(file, encoding="latin-1").load()
    # CIFAR-100 has coarse and fine labels, and the standard task uses the fine ones.
    return {(key.decode() if isinstance(key, bytes) else key).removeprefix("fine_"): batch[key] for key in batch}


def read_cifar_samples(entries: list[FileEntry]) -> ContainerSamples:
    batches = {entry: _load_cifar_batch(entry) for entry in entries}
    classes = next((batch["label_names"] for batch in batches.values() if "label_names" in batch), None)
    for entry, batch in sorted(batches.items(), key=lambda pair: pair[0].name):
        if "data" in batch:
            images = np.frombuffer(batch["data"].get_bytes(), np.uint8).reshape(len(batch["labels"]), 3, 32, 32)
            yield from _make_samples(entry, images.transpose(0, 2, 3, 1).copy(), batch["labels"], classes)


def read_svhn_samples(entries: list[FileEntry]) -> ContainerSamples:
    from scipy.io.matlab import MatReadError, loadmat

    for entry in entries:
        with entry.open() as file:
            try:
                arrays = loadmat(file, variable_names=("X", "y"))
            except (MatReadError, OSError) as error:
                raise ValueError(f"{entry.name}: {error}") from error
        digits = arrays["y"].ravel().astype(int) % 10  # the digit 0 has label 10
        yield from _make_samples(entry, np.moveaxis(arrays["X"], 3, 0), digits.tolist())


def read_stl_samples(entries: list[FileEntry]) -> ContainerSamples:
    """Each image is three column-major planes, and labels start at 1."""
    size, classes = KNOWN_DATASETS["stl10"].image_size, list(KNOWN_DATASETS["stl10"].classes)
    label_files = {entry.name[:-6]: entry.read() for entry in entries if entry.name.lower().endswith("_y.bin")}
    for entry in (entry for entry in entries if entry.name.lower().endswith("_x.bin")):
        stem = entry.name[:-6]
        count, remainder = divmod(entry.size, 3 * size * size)
        if stem not in label_files and not stem.lower().endswith("unlabeled"):
            raise UsageError(f"{entry.name} has no label file: pass the directory that also contains {stem}_y.bin")
        labels = [label - 1 for label in label_files[stem]] if stem in label_files else [-1] * count
        if remainder or not count or len(labels) != count:
            raise ValueError(f"{entry.name} has {entry.size:,} bytes: expected one image for each label")
        with entry.open() as file:
            images = (np.frombuffer(file.read(3 * size * size), np.uint8).reshape(3, size, size).T for _ in labels)
            yield from _make_samples(entry, images, labels, classes)


def get_tiny_imagenet_label(name: str, annotated_label: Label | None) -> Label:
    """Return the WordNet id in the path `name`, or else `annotated_label`. Every image must have one."""
    if match := WORDNET_ID.search(name):
        return Label(0, match[1])
    if annotated_label:
        return annotated_label
    raise UsageError(f"{name} is in no class directory, nor in val_annotations.txt: pass --from all of Tiny ImageNet")


READERS = {
    "cifar10": read_cifar_samples,
    "cifar100": read_cifar_samples,
    "svhn": read_svhn_samples,
    "stl10": read_stl_samples,
}
