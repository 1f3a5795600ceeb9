"""Configuration of the geometric transforms whose parameters the objective predicts."""

from typing import NamedTuple

ROTATION_COUNT = 4  # 0, 90, 180 and 270 degrees
PARAMETER_COUNTS = {"affine": 6, "homography": 8}
AFFINE_NAMES: tuple[str, ...] = ("angle", "shift y", "shift x", "scale", "shear y", "shear x")
MATRIX_NAMES = tuple(f"matrix[{index // 3}, {index % 3}]" for index in range(8))
COMPONENTS: dict[str, slice] = {
    "all": slice(0, 6),
    "rotation": slice(0, 1),
    "translation": slice(1, 3),
    "scale": slice(3, 4),
    "shear": slice(4, 6),
}


class WarpConfig(NamedTuple):
    kind: str  # a key of PARAMETER_COUNTS
    distortion: float  # how far a homography can move each corner inwards, as a fraction of half the image size
    component: str  # the affine parameters that are sampled; the others keep their identity values
    as_matrix: bool  # whether the targets are matrix entries instead of affine parameters
    view_count: int  # the first `view_count` views are warped, each independently

    @property
    def parameter_names(self) -> tuple[str, ...]:
        if self.as_matrix:
            return MATRIX_NAMES[: PARAMETER_COUNTS[self.kind]]
        return AFFINE_NAMES[COMPONENTS[self.component]]


class RotationConfig(NamedTuple):
    """Rotations by multiples of 90 degrees instead of warps. The target is the anticlockwise multiple."""

    view_count: int
