"""Reads a torch Dataset, an array or any other in-memory collection of images as a stream of samples."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
from PIL import Image

from fastssl_pipelines.decoding.axes import MAX_COLOR_CHANNELS, infer_axes, infer_image_axes, resolve_axes, to_nhwc
from fastssl_pipelines.decoding.conversion import RawImage
from fastssl_pipelines.decoding.formats.pillow import to_raw_image
from fastssl_pipelines.sources.samples import Label, SourceSample, make_label
from fastssl_pipelines.utils.errors import UsageError

IMAGE_KEYS = ("image", "img", "pixel_values", "x")
LABEL_KEYS = ("label", "labels", "fine_label", "target", "class", "y")


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")  # an isinstance check would import torch


def _as_array(value: Any) -> np.ndarray:
    if _is_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def _copy_pixels(image: Any, index: int, axes: str | None) -> np.ndarray | RawImage:
    """Return a copy in HWC order, since a dataset may reuse its buffer."""
    if isinstance(image, Image.Image):
        return to_raw_image(image)
    if not _is_tensor(image) and not isinstance(image, np.ndarray):
        expected = "a PIL image, an array or a tensor: alone, in an (image, label) pair or under the key 'image'"
        raise UsageError(f"item {index} of the data contains a {type(image).__name__}: expected {expected}")
    pixels = _as_array(image)
    if pixels.dtype.kind not in "uifb" or pixels.ndim not in (2, 3):
        expected = "a numeric [H, W], [H, W, C] or [C, H, W]"
        raise UsageError(
            f"item {index} of the data is {pixels.dtype} of shape {list(image.shape)}: expected {expected}"
        )
    if pixels.ndim == 2:
        return to_nhwc(pixels, axes if axes == "WH" else "HW")[0].copy()
    default_axes = "CHW" if _is_tensor(image) else "HWC"
    if pixels.shape[default_axes.index("C")] > MAX_COLOR_CHANNELS:
        default_axes = infer_image_axes(pixels.shape) or default_axes
    return to_nhwc(pixels, resolve_axes(pixels.shape, axes, default_axes))[0].copy()


def _unpack_sample(sample: Any, index: int) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        key = next((key for key in IMAGE_KEYS if key in sample), None)
        if key is None:
            raise UsageError(f"item {index} of the data has the keys {list(sample)}: expected its image under 'image'")
        return sample[key], next((sample[key] for key in LABEL_KEYS if key in sample), None)
    if isinstance(sample, tuple | list) and sample:
        return sample[0], sample[1] if len(sample) > 1 else None
    return sample, None


def _convert_target(target: Any, classes: list[str] | None, index: int) -> Label | None:
    if _is_tensor(target) or isinstance(target, np.ndarray | np.generic):
        values = _as_array(target)
        target = values.item() if values.size == 1 else None
    try:
        return make_label(target, classes)
    except IndexError:
        raise UsageError(f"item {index} has the label {target}, which is out of range for `classes`") from None


def _get_class_names(data: Any) -> list[str] | None:
    names = getattr(data, "classes", None)
    if names is None and hasattr(data, "indices") and hasattr(data, "dataset"):  # torch's Subset
        return _get_class_names(data.dataset)
    return [str(name) for name in names] if isinstance(names, list | tuple | np.ndarray) else None


class MemorySource:
    def __init__(self, data: Any) -> None:
        self._is_array = is_array = _is_tensor(data) or isinstance(data, np.ndarray)
        if is_array and (data.ndim not in (3, 4) or (data.ndim == 3 and data.shape[2] <= MAX_COLOR_CHANNELS)):
            raise UsageError(f"the data has shape {list(data.shape)}: expected [N, H, W], [N, H, W, C] or [N, C, H, W]")
        if not isinstance(data, Iterable) and not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
            expected = "a path, an array, or a Dataset with __iter__ or with __len__ and __getitem__"
            raise UsageError(f"data has type {type(data).__name__}: expected {expected}")
        self.data: Any = data
        self._unusable_target_count = 0
        self.name = f"in-memory-{type(data).__name__}"
        self.count = len(data) if isinstance(data, Sized) else None
        self.fingerprint = self._hash_array() if is_array else ""  # a Dataset's content is unknown until it is read

    def _hash_array(self) -> str:
        digest = hashlib.sha256(f"{self.data.dtype} {list(self.data.shape)}".encode())
        for start in range(0, len(self.data), 256):
            digest.update(_as_array(self.data[start : start + 256]).tobytes())
        return digest.hexdigest()

    def get_notes(self) -> list[str]:
        note = f"{self._unusable_target_count:,} targets are not used, since they are not class indices or names"
        return [note] if self._unusable_target_count else []

    def iter_dataset_samples(self, axes: str | None = None) -> Iterator[SourceSample]:
        data = self.data
        if self._is_array:
            shape = tuple(data.shape)
            axes = resolve_axes(shape, axes, infer_axes(shape) or ("NHW" if len(shape) == 3 else None))
            if axes[0] != "N":
                data, axes = to_nhwc(_as_array(data), axes), "NHWC"
        axes = axes and axes.removeprefix("N")
        classes = _get_class_names(data)
        samples = data if isinstance(data, Iterable) else (data[index] for index in range(len(data)))
        for index, sample in enumerate(samples):
            image, target = _unpack_sample(sample, index)
            label = _convert_target(target, classes, index)
            self._unusable_target_count += target is not None and label is None
            yield SourceSample(str(index), _copy_pixels(image, index, axes), label, "train")
