"""Random affine warps, homographies and 90-degree rotations, with the parameters that the objective predicts."""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from fastssl_kernels.cpu.jit import compile_parallel, compile_serial
from fastssl_pipelines.views.rng import MIN_PARALLEL_IMAGE_COUNT, WARP_STREAM, derive_key, sample_uniform
from fastssl_pipelines.views.warp_config import COMPONENTS, PARAMETER_COUNTS, ROTATION_COUNT

# The half-widths of the sampling ranges, from the geometric-transformation paper.
MAX_ANGLE = 90.0  # degrees
MAX_TRANSLATION = 0.25  # a fraction of the image size
MAX_SCALE_CHANGE = 0.3
MAX_SHEAR = 25.0  # degrees

_ROT90_INVERSE = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]], np.float32)
_ROTATION_INVERSES = np.stack([np.linalg.matrix_power(_ROT90_INVERSE, k) for k in range(ROTATION_COUNT)])

Row = tuple[float, float, float]
Matrix = tuple[Row, Row, Row]


class WarpParams(NamedTuple):
    params: np.ndarray
    """Affine: (angle / 360, ty / H, tx / W, scale, shear_y / 25, shear_x / 25). Homography: 8 entries of `matrix`."""
    matrix: np.ndarray
    """[N, 3, 3], source to output, with the origin at the centre, y down and the outer edges at -1 and 1."""
    inverse: np.ndarray
    """[N, 3, 3], output to source, in pixels from the centre, as `ops.warp_images` expects."""


@compile_serial
def _build_affine_matrix(
    angle: float, shift_y: float, shift_x: float, scale: float, shear_y: float, shear_x: float, aspect_ratio: float
) -> Matrix:
    """Shear along x, then along y, then rotate, scale and translate, as torchvision does."""
    cos, sin = scale * math.cos(math.radians(angle)), scale * math.sin(math.radians(angle))
    tan_x, tan_y = math.tan(math.radians(shear_x)), math.tan(math.radians(shear_y))
    a, c = cos + sin * tan_y, sin - cos * tan_y
    b, d = -a * tan_x - sin, -c * tan_x + cos
    return (a, b / aspect_ratio, 2 * shift_x), (c * aspect_ratio, d, 2 * shift_y), (0.0, 0.0, 1.0)


@compile_serial
def _compute_cross(a: Row, b: Row) -> Row:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@compile_serial
def _compute_dot(a: Row, b: Row) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compile_serial
def _combine_rows(weights: Row, rows: Matrix) -> Row:
    a, b, c = rows
    x, y, z = (a[0], b[0], c[0]), (a[1], b[1], c[1]), (a[2], b[2], c[2])
    return _compute_dot(weights, x), _compute_dot(weights, y), _compute_dot(weights, z)


@compile_serial
def _sample_corner(key: np.uint64, counter: int, x: float, y: float, distortion: float) -> Row:
    x *= 1 - sample_uniform(key, counter, 0.0, distortion)
    return x, y * (1 - sample_uniform(key, counter + 1, 0.0, distortion)), 1.0


@compile_serial
def _append_perspective(m: Matrix, key: np.uint64, distortion: float) -> Matrix:
    """Compose `m` with a homography that moves each corner of the image inwards."""
    p, q = _sample_corner(key, 6, -1.0, -1.0, distortion), _sample_corner(key, 8, 1.0, -1.0, distortion)
    r, s = _sample_corner(key, 10, -1.0, 1.0, distortion), _sample_corner(key, 12, 1.0, 1.0, distortion)
    # Before the move, s = q + r - p in homogeneous coordinates. Cramer's rule gives the weights of the moved
    # p, q and r that preserve this relation.
    wp = -_compute_dot(s, _compute_cross(q, r))
    wq, wr = _compute_dot(s, _compute_cross(r, p)), _compute_dot(s, _compute_cross(p, q))
    x, y = _combine_rows((-wp, wq, 0.0), (p, q, r)), _combine_rows((-wp, 0.0, wr), (p, q, r))
    origin = _combine_rows((0.0, wq, wr), (p, q, r))
    a, b, c = (x[0], y[0], origin[0]), (x[1], y[1], origin[1]), (x[2], y[2], origin[2])
    return _combine_rows(a, m), _combine_rows(b, m), _combine_rows(c, m)


@compile_serial
def _sample_warp(key: np.uint64, height: int, width: int, distortion: float, limits: np.ndarray, out: tuple) -> None:
    params, matrix, inverse = out
    angle, scale = sample_uniform(key, 0, -limits[0], limits[0]), sample_uniform(key, 3, 1 - limits[3], 1 + limits[3])
    shift_y, shift_x = sample_uniform(key, 1, -limits[1], limits[1]), sample_uniform(key, 2, -limits[2], limits[2])
    shear_y, shear_x = sample_uniform(key, 4, -limits[4], limits[4]), sample_uniform(key, 5, -limits[5], limits[5])
    affine_params = (angle / 360, shift_y, shift_x, scale, shear_y / MAX_SHEAR, shear_x / MAX_SHEAR)
    m = _build_affine_matrix(angle, shift_y, shift_x, scale, shear_y, shear_x, width / height)
    is_homography = len(params) == 8
    if is_homography:
        m = _append_perspective(m, key, distortion)
    cofactors = _compute_cross(m[1], m[2]), _compute_cross(m[2], m[0]), _compute_cross(m[0], m[1])
    half_size = (width / 2, height / 2, 1.0)
    for i in range(3):
        for j in range(3):
            matrix[i, j] = m[i][j] / m[2][2]
            inverse[i, j] = cofactors[j][i] * m[2][2] / _compute_dot(m[0], cofactors[0]) * half_size[i] / half_size[j]
    for i in range(len(params)):
        params[i] = matrix[i // 3, i % 3] if is_homography else affine_params[i]


@compile_parallel
def _sample_warps_kernel(
    seed: int,
    step: int,
    sample_offset: int,
    view: int,
    height: int,
    width: int,
    distortion: float,
    limits: np.ndarray,
    params: np.ndarray,
    matrix: np.ndarray,
    inverse: np.ndarray,
) -> None:
    for index in prange(len(params)):
        key = derive_key(seed, step, sample_offset + np.int64(index), WARP_STREAM - view)
        _sample_warp(key, height, width, distortion, limits, (params[index], matrix[index], inverse[index]))


def sample_warps(
    seed: int,
    step: int,
    image_count: int,
    height: int,
    width: int,
    kind: str,
    distortion: float,
    sample_offset: int = 0,
    component: str = "all",
    view: int = 0,
) -> WarpParams:
    """Sample a warp of view number `view` for each image. `WarpConfig` describes the other arguments."""
    shapes = (image_count, PARAMETER_COUNTS[kind]), (image_count, 3, 3), (image_count, 3, 3)
    warps = WarpParams(*(np.empty(shape, np.float32) for shape in shapes))
    limits, sampled = np.zeros(6), COMPONENTS[component]
    limits[sampled] = (MAX_ANGLE, MAX_TRANSLATION, MAX_TRANSLATION, MAX_SCALE_CHANGE, MAX_SHEAR, MAX_SHEAR)[sampled]
    arguments = seed, step, sample_offset, view, height, width, float(distortion), limits
    _sample_warps_kernel(*arguments, *warps, single_thread=image_count < MIN_PARALLEL_IMAGE_COUNT)
    return warps


@compile_parallel
def _sample_rotations_kernel(seed: int, step: int, sample_offset: int, view_offset: int, out: np.ndarray) -> None:
    for index in prange(out.shape[1]):
        for view in range(len(out)):
            key = derive_key(seed, step, sample_offset + np.int64(index), WARP_STREAM - view_offset - view)
            out[view, index] = int(sample_uniform(key, 0, 0.0, float(ROTATION_COUNT)))


def sample_rotations(
    seed: int, step: int, view_count: int, image_count: int, sample_offset: int = 0, view_offset: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return multiples of 90 degrees [views, N], and their inverse matrices [views, N, 3, 3]."""
    rotations, single_thread = np.empty((view_count, image_count), np.int64), image_count < MIN_PARALLEL_IMAGE_COUNT
    _sample_rotations_kernel(seed, step, sample_offset, view_offset, rotations, single_thread=single_thread)
    return rotations.astype(np.float32), _ROTATION_INVERSES[rotations]
