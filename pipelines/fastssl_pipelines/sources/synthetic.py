"""The `shapes` demo dataset: shapes in random colours, sizes and poses on a noisy background."""

from collections.abc import Callable, Iterator
from itertools import cycle

import numpy as np

from fastssl_pipelines.sources.samples import Label, SourceSample

IMAGE_SIZE = 32
SPLIT_SIZES = {"train": 12_000, "test": 2_000}
DistanceField = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _make_polygon(corner_count: int) -> DistanceField:
    wedge = 2 * np.pi / corner_count
    return lambda x, y: np.hypot(x, y) * np.cos(np.arctan2(y, x) % wedge - wedge / 2) - np.cos(wedge / 2)


def _compute_disc_distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.hypot(x, y) - 0.9


# Each field is negative inside its shape.
SHAPES: dict[str, DistanceField] = {
    "disc": _compute_disc_distance,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.75) - 0.17,
    "triangle": _make_polygon(3),
    "square": _make_polygon(4),
    "frame": lambda x, y: abs(_make_polygon(4)(x, y) + 0.1) - 0.15,
    "cross": lambda x, y: np.maximum(np.minimum(abs(x), abs(y)) - 0.2, _compute_disc_distance(x, y)),
    "star": lambda x, y: np.hypot(x, y) - 0.7 - 0.3 * np.cos(5 * np.arctan2(y, x)),
    "crescent": lambda x, y: np.maximum(_compute_disc_distance(x, y), -_compute_disc_distance(x - 0.55, y)),
    "stripes": lambda x, y: np.maximum(_compute_disc_distance(x, y), 0.1 * np.cos(10 * x)),
    "dots": lambda x, y: np.hypot(abs(x) - 0.5, abs(y) - 0.5) - 0.28,
}


def _render_shape(field: DistanceField, rng: np.random.Generator) -> np.ndarray:
    radius = rng.uniform(8, 13)
    angle = rng.uniform(0, 2 * np.pi)
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] - rng.uniform(radius - 1, IMAGE_SIZE - radius, (2, 1, 1))
    rotated = (x + 1j * y) * np.exp(1j * angle) / radius
    coverage = (0.5 - radius * field(rotated.real, rotated.imag)).clip(0, 1)[..., None]
    background = rng.uniform(0, 1, 3)
    color = (background + rng.uniform(0.3, 0.7, 3)) % 1
    shading = (rng.normal(0, 0.008) * x + rng.normal(0, 0.008) * y)[..., None]
    pixels = background + coverage * (color - background) + shading + rng.normal(0, 0.03, (IMAGE_SIZE, IMAGE_SIZE, 3))
    return (255 * pixels.clip(0, 1)).astype(np.uint8)


def generate_shape_samples() -> Iterator[SourceSample]:
    rng = np.random.default_rng(0)
    for split, count in SPLIT_SIZES.items():
        for index, (label, (name, field)) in zip(range(count), cycle(enumerate(SHAPES.items()))):
            yield SourceSample(f"{split}-{index}-{name}", _render_shape(field, rng), Label(label, name), split)
