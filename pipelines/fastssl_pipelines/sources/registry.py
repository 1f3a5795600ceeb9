"""The datasets that can be prepared by name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class DatasetSpec(NamedTuple):
    hub_path: str | None  # OWNER/REPOSITORY/DIRECTORY on Hugging Face
    md5_by_url: dict[str, str]  # the official files
    image_size: int
    train_count: int
    class_count: int
    classes: tuple[str, ...] = ()  # for copies that have only class indices
    exclude_pattern: str | None = None  # matches the files that published results do not use


KNOWN_DATASETS = {
    "cifar10": DatasetSpec(
        "uoft-cs/cifar10/plain_text",
        {"https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
        image_size=32,
        train_count=50_000,
        class_count=10,
        classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    ),
    "cifar100": DatasetSpec(
        "uoft-cs/cifar100/cifar100",
        {"https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
        image_size=32,
        train_count=50_000,
        class_count=100,
    ),
    "svhn": DatasetSpec(
        "ufldl-stanford/svhn/cropped_digits",
        {
            "http://ufldl.stanford.edu/housenumbers/train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "http://ufldl.stanford.edu/housenumbers/test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
        image_size=32,
        train_count=73_257,
        class_count=10,
        exclude_pattern=r"(^|/)extra[-_./]",
    ),
    "stl10": DatasetSpec(
        None,  # its copies differ in class order, and some lack the unlabelled images
        {"http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz": "91f7769df0f17e558f3565bffb0c7dfb"},
        image_size=96,
        train_count=105_000,
        class_count=10,
        classes=("airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"),
    ),
    "tiny-imagenet": DatasetSpec(
        "zh-plus/tiny-imagenet/data",
        {"http://cs231n.stanford.edu/tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"},
        image_size=64,
        train_count=100_000,
        class_count=200,
        exclude_pattern=r"(^|/)test/images/",
    ),
}
SYNTHETIC_DATASET = "shapes"
DATASET_NAMES = (*KNOWN_DATASETS, SYNTHETIC_DATASET)


def is_excluded_file(name: str | None, file: str) -> bool:
    pattern = KNOWN_DATASETS[name].exclude_pattern if name in KNOWN_DATASETS else None
    return bool(pattern and re.search(pattern, file))


def _is_source(item: Any) -> bool:
    """Whether a list's `item` is a source, as opposed to one image or sample."""
    if hasattr(item, "ndim"):
        return bool(item.ndim == 4)
    is_collection = hasattr(item, "__getitem__") or hasattr(item, "__iter__")
    return isinstance(item, Path) or (is_collection and not isinstance(item, tuple | list | bytes | Mapping))


def list_sources(data: Any) -> list[Any]:
    """Return the sources in `data`. A list of images or of samples is one source."""
    return list(data) if isinstance(data, list | tuple) and any(map(_is_source, data)) else [data]


def format_source(source: str | Path) -> str:
    """Return `source` as a command-line argument. A Path is never a dataset name, although it drops its "./"."""
    return f"./{source}" if isinstance(source, Path) and str(source) in DATASET_NAMES else str(source)
