"""Inference of an array's axis order: N is the image index, H the height, W the width and C the channel."""

import numpy as np

from fastssl_pipelines.decoding.bands import MAX_BANDS
from fastssl_pipelines.utils.errors import UsageError

MAX_COLOR_CHANNELS = 4  # an axis this short is not a height or a width
MAX_TYPICAL_CHANNELS = 16
MAX_STACK_FILES = 16  # with more files of one shape, each is as likely a single image as a stack


def parse_axes(value: str | None) -> str | None:
    if value is None:
        return None
    axes = value.upper()
    if len(set(axes)) < len(axes) or not {"H", "W"} <= set(axes) <= set("NHWC"):
        raise UsageError(f"--axes cannot be {value!r}: expected H, W and optionally N and C, such as CHW or NHW")
    return axes


def infer_image_axes(shape: tuple[int, ...]) -> str | None:
    """Return the axis order of one 3-D image, or None if the channels could be first or last."""
    first, middle, last = shape
    if last <= MAX_COLOR_CHANNELS:
        return None if first <= MAX_COLOR_CHANNELS < middle else "HWC"
    if first <= MAX_COLOR_CHANNELS:
        return "CHW"
    if (first == middle) != (middle == last):  # a square image
        return "HWC" if first == middle else "CHW"
    for axes, channel_count, edge in (("HWC", last, first), ("CHW", first, last)):
        if channel_count <= MAX_TYPICAL_CHANNELS < min(middle, edge) or 2 * channel_count <= min(middle, edge):
            return axes
    return None


def _infer_3d_axes(shape: tuple[int, ...], file_count: int) -> str | None:
    """Distinguish one multi-channel image from a stack of greyscale images."""
    first, middle, last = shape
    if last <= MAX_COLOR_CHANNELS or first in (1, 3):
        return infer_image_axes(shape)
    if first == middle == last:
        return "NHW" if file_count == 1 and first > MAX_TYPICAL_CHANNELS else None
    if first == middle:
        return "HWC" if last < first or (file_count > 1 and last <= MAX_TYPICAL_CHANNELS) else None
    if last <= MAX_TYPICAL_CHANNELS and infer_image_axes(shape) == "HWC":
        return "HWC" if file_count > 1 else None
    if file_count > 1 and first <= MAX_TYPICAL_CHANNELS:
        return infer_image_axes(shape)
    return None if file_count > MAX_STACK_FILES and first <= MAX_BANDS else "NHW"


def infer_axes(shape: tuple[int, ...], file_count: int = 1) -> str | None:
    """Return the axis order, or None if it is ambiguous. A large `file_count` suggests one image in each file."""
    if len(shape) == 4:
        image_axes = infer_image_axes(shape[1:])
        return image_axes and f"N{image_axes}"
    return "HW" if len(shape) == 2 else _infer_3d_axes(shape, file_count)


def resolve_axes(shape: tuple[int, ...], requested: str | None, inferred: str | None) -> str:
    """Return `requested` (--axes, which may omit a leading N) if it is set, and otherwise `inferred`."""
    if requested and len(shape) > 2:
        axes = requested if len(requested) == len(shape) or "N" in requested else f"N{requested}"
        if len(axes) != len(shape):
            raise UsageError(f"--axes {requested} does not fit the shape {list(shape)}: pass one letter for each axis")
        return axes
    if not inferred:
        choices = (
            "NHWC or NCHW"
            if len(shape) == 4
            else "HWC or CHW for a multi-channel image, or NHW or HWN for greyscale images"
        )
        raise UsageError(f"the axes of the shape {list(shape)} are ambiguous: pass --axes {choices}")
    return inferred


def to_nhwc(values: np.ndarray, axes: str) -> np.ndarray:
    """Return a view [N, H, W, C] of `values`, whose axis order is `axes`."""
    missing = "".join(axis for axis in "NC" if axis not in axes)
    values = values[(None,) * len(missing)]
    return values.transpose([(missing + axes).index(axis) for axis in "NHWC"])
