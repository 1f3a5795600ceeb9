import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fastssl.config.recipes import load_recipe
from fastssl.engine.multi_view import InputSpec, MultiViewTransform
from fastssl.objectives.base import GLOBAL, MIXED, ViewGroup
from fastssl_kernels import parameter_layout as layout
from fastssl_pipelines.views.warp_config import WarpConfig

SIZE = 32
SHAPES = [(12, 16), (16, 11), (15, 15)] * 16  # smaller than the views, so that the resize is plain bilinear
GEOMETRY_ONLY = {"jitter": (0, 0, 0, 0), "grey": 0, "blur": 0, "solarise": 0, "vertical_flip": 0.5, "quarter_turns": 1}


def make_ramp(height, width):
    """Return a uint8 image [H, W, 3] that is linear in x and y, and therefore unchanged by repeated interpolation."""
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([16 * x, 16 * y, 255 - 5 * x - 9 * y], -1).byte()


def make_transform(kind, device):
    config = load_recipe("byol", size=SIZE, min_area=0.3, **GEOMETRY_ONLY).resolve_defaults(SIZE).views
    groups = [
        ViewGroup(GLOBAL, 3, mix="mixup", mixed_view_count=1),
        ViewGroup("local", 2, scale=0.75, area=(0.3, 0.6)),
        ViewGroup("rotated", 2, is_rotated=True),
        ViewGroup("warped", 2, warp=WarpConfig(kind, 0.5, "all", kind == "homography", 2)),
    ]
    transform = MultiViewTransform(config, groups, InputSpec([0] * 3, [1] * 3, device))
    offsets = np.cumsum([0, *(3 * height * width for height, width in SHAPES)])[:-1]
    transform.sample_params(0, 0, np.column_stack([offsets, SHAPES]), SIZE)
    return transform


def assert_matches_grid_sample(view, matrix, source, crop_params):
    """Compare the pixels that map to the crop's interior, away from its edge handling, and return their fraction."""
    size, (height, width, _) = view.shape[-1], source.shape
    points = F.affine_grid(torch.eye(3)[None, :2], [1, 1, size, size], align_corners=False)[0]
    points = F.pad(points, (0, 1), value=1) @ matrix.T
    grid = points[..., :2] / points[..., 2:]
    expected = F.grid_sample(source.movedim(-1, 0)[None] / 255, grid[None], align_corners=False)[0]
    crop_start, crop_size = crop_params[[layout.LEFT, layout.TOP]], crop_params[[layout.WIDTH, layout.HEIGHT]]
    position = (grid + 1) / 2 * torch.tensor([width, height]) - crop_start
    is_interior = ((position > 1) & (position < crop_size - 1)).all(-1) & (points[..., 2] > 0)
    torch.testing.assert_close(view[:, is_interior], expected[:, is_interior], atol=1e-4, rtol=0)
    return is_interior.float().mean().item()


@pytest.mark.parametrize("kind", ["affine", "homography"])
def test_view_matrices_reproduce_every_view_with_grid_sample(device, kind):
    transform, sources = make_transform(kind, device), [make_ramp(*shape) for shape in SHAPES]
    images, _ = transform.render(torch.cat([source.flatten() for source in sources]).to(device))
    with torch.autocast(device.type, torch.bfloat16):
        matrices = transform.compute_view_matrices()
    assert {name: value.shape for name, value in matrices.items()} == {
        name: (*value.shape[:2], 3, 3) for name, value in images.items()
    }
    assert torch.equal(matrices[MIXED], matrices[GLOBAL][2:])
    for name in (GLOBAL, "local", "rotated", "warped"):
        params = transform.params[GLOBAL if name == "warped" else name].view_params[: len(images[name])].cpu()
        assert matrices[name].dtype == torch.float32 and len(params[..., layout.ORIENTATION].unique()) == 8
        compared_fractions = [
            assert_matches_grid_sample(view, matrix, source, crop_params)
            for rows in zip(images[name].cpu(), matrices[name].cpu(), params, strict=True)
            for view, matrix, crop_params, source in zip(*rows, sources, strict=True)
        ]
        assert np.mean(compared_fractions) > 0.2


def test_view_matrices_need_no_host_synchronization():
    """The meta device has no values, so `.item()`, a boolean index or a host tensor would raise."""
    matrices = make_transform("homography", torch.device("meta")).compute_view_matrices()
    assert all(matrix.is_meta for matrix in matrices.values())
