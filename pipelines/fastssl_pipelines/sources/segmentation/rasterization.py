"""Draws the polygons and run-length encodings of COCO and VOC annotations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Region(NamedTuple):
    class_name: str
    geometry: list[list[float]] | dict[str, Any]  # as COCO's `segmentation`: polygons [x, y, x, y, ...], or an RLE
    is_box: bool = False

    @classmethod
    def from_box(cls, class_name: str, left: float, top: float, right: float, bottom: float) -> "Region":
        return cls(class_name, [[left, top, right, top, right, bottom, left, bottom]], True)


def _decode_counts(text: str) -> list[int]:
    """Decode COCO's compressed RLE: signed base-32 digits, and from the fourth count on, differences at lag 2."""
    counts: list[int] = []
    value = shift = 0
    for digit in (code - 48 for code in text.encode()):
        value |= (digit & 31) << shift
        shift += 5
        if not digit & 32:
            counts.append(value - (1 << shift if digit & 16 else 0) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _list_rle_pixels(rle: dict[str, Any], shape: tuple[int, int]) -> np.ndarray:
    counts = _decode_counts(rle["counts"]) if isinstance(rle["counts"], str) else rle["counts"]
    if tuple(rle["size"]) != shape or sum(counts) != shape[0] * shape[1]:
        raise ValueError(f"an RLE has size {rle['size']} and {sum(counts):,} pixels, expected size {list(shape)}")
    return np.flatnonzero(np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(shape[::-1]).T)


def _concatenate_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)


def _list_polygon_pixels(polygon: list[float], shape: tuple[int, int]) -> np.ndarray:
    """Return the flat indices of the pixels whose centre is inside `polygon`, by the even-odd rule."""
    x, y = (np.array(polygon, float).reshape(-1, 2) - 0.5).T
    next_x, next_y = np.roll(x, -1), np.roll(y, -1)
    first_rows, end_rows = np.ceil(np.sort([y, next_y], 0)).clip(0, shape[0]).astype(int)
    rows, edges = _concatenate_ranges(first_rows, end_rows), np.repeat(np.arange(len(x)), end_rows - first_rows)
    columns = x[edges] + (rows - y[edges]) * (next_x - x)[edges] / (next_y - y)[edges]
    crossings = np.sort(rows * shape[1] + np.ceil(columns).clip(0, shape[1]).astype(int))
    return _concatenate_ranges(crossings[::2], crossings[1::2])


def rasterize_regions(regions: Sequence[Region], shape: tuple[int, int], classes: list[str]) -> np.ndarray:
    """Return uint8 indices into `classes` [H, W], with 0 outside `regions`. A smaller region covers a larger one."""
    layers = []
    for class_name, geometry, _ in regions:
        if isinstance(geometry, dict):
            pixels = _list_rle_pixels(geometry, shape)
        else:
            pixels = np.concatenate([_list_polygon_pixels(polygon, shape) for polygon in geometry])
        layers.append((pixels, classes.index(class_name)))
    mask = np.zeros(shape[0] * shape[1], np.uint8)
    for pixels, class_index in sorted(layers, key=lambda layer: -len(layer[0])):
        mask[pixels] = class_index
    return mask.reshape(shape)
