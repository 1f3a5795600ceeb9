"""Maps points between views and their source image, with tensor operations that a CUDA graph can capture.

Coordinates are (x, y), from -1 to 1 between the outer edges, as in `grid_sample` with `align_corners=False`.
Matrix products are written as sums, because autocast and TF32 would reduce the precision of a matmul.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_DEPTH = 1e-6


def compute_relative_matrices(matrices: Tensor, reference_matrices: Tensor) -> Tensor:
    """Return [..., 3, 3], from each view to a reference view, given the matrices from both to their image."""
    rows = reference_matrices
    cofactors = torch.linalg.cross(rows.roll(-1, -2), rows.roll(-2, -2))  # `linalg.inv` would synchronise
    determinants = (rows[..., :1, :] * cofactors[..., :1, :]).sum(-1, keepdim=True)
    return ((cofactors / determinants)[..., :, :, None] * matrices[..., :, None, :]).sum(-3)


def map_cell_centers(matrices: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Apply `matrices` [..., 3, 3] to the cell centres of a grid of `shape` (H, W) that covers a view.

    Returns:
        The points [..., H, W, 2], and whether each lies within the edges of the destination, as [..., H, W].
    """
    y, x = ((2 * torch.arange(count, device=matrices.device) + 1) / count - 1 for count in shape)
    x_column, y_column, offset = matrices[..., None, None, :, :].unbind(-1)
    points, depths = (x_column * x[:, None] + y_column * y[:, None, None] + offset).split(2, -1)
    return points / depths.clamp_min(MIN_DEPTH), (points.abs() < depths).all(-1)


def sample_grids(grids: Tensor, points: Tensor) -> Tensor:
    """Interpolate each image's `grids` [N, C, G, G] bilinearly at `points` [views, N, H, W, 2].

    Returns:
        [views, N, H, W, C]. The outermost cells extend to the edges.
    """
    samples = F.grid_sample(grids, points.movedim(0, 1).flatten(1, 2), padding_mode="border", align_corners=False)
    return samples.unflatten(2, (len(points), -1)).permute(2, 0, 3, 4, 1)


def compute_bilinear_weights(points: Tensor, shape: Sequence[int]) -> Tensor:
    """Return [..., H * W]: the weight of each cell of a grid of `shape` when `sample_grids` reads `points` [..., 2]."""
    weights = []
    for coordinates, count in zip(points.flip(-1).unbind(-1), shape, strict=True):
        positions = (((coordinates + 1) * count - 1) / 2).clamp(0, count - 1)
        weights.append((1 - (positions[..., None] - torch.arange(count, device=points.device)).abs()).relu())
    return (weights[0][..., :, None] * weights[1][..., None, :]).flatten(-2)
