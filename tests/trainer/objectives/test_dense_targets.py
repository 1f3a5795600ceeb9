"""The geometry of the dense losses, against torchvision's transforms of the teacher's grid."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from fastssl.config.recipes import load_recipe
from fastssl.engine.multi_view import InputSpec, MultiViewTransform
from fastssl.objectives.base import GLOBAL, MIXED, WARPED, EncoderOutput, ForwardOutputs, ViewGroup
from fastssl.objectives.correspondence import find_correspondences
from fastssl.objectives.dense_distillation import sample_targets
from fastssl_kernels import parameter_layout as layout
from fastssl_pipelines.views.correspondence import compute_bilinear_weights
from fastssl_pipelines.views.warp_config import WarpConfig
from support.oracles import apply_orientation, warp_reference_affine, warp_reference_perspective

SIZE, STRIDE = 90, 9  # an odd stride puts each cell's centre on a pixel's
SHAPES = [(120, 160), (150, 110), (130, 130)] * 4
GROUPS = [GLOBAL, MIXED, "local", "rotated", WARPED]


def render_step(kind, mix, device):
    """Return the transform, and outputs whose feature maps have the shapes of a network of stride `STRIDE`."""
    config = load_recipe("byol", size=SIZE, min_area=0.3, vertical_flip=0.5, quarter_turns=1).resolve_defaults(SIZE)
    groups = [
        ViewGroup(GLOBAL, 3, mix=mix, mixed_view_count=1),
        ViewGroup("local", 2, scale=0.5, area=(0.1, 0.4)),
        ViewGroup("rotated", 2, is_rotated=True),
        ViewGroup(WARPED, 2, warp=WarpConfig(kind, 0.5, "all", kind == "homography", 2)),
    ]
    transform = MultiViewTransform(config.views, groups, InputSpec([0] * 3, [1] * 3, device))
    offsets = np.cumsum([0, *(3 * height * width for height, width in SHAPES)])
    transform.sample_params(0, 0, np.column_stack([offsets[:-1], SHAPES]), SIZE)
    images, augmentation = transform.render(torch.zeros(offsets[-1], dtype=torch.uint8, device=device))
    images[GLOBAL] = images[GLOBAL][:2]  # the mixed view replaces the student's last global view
    student = {name: EncoderOutput(None, None, views[..., ::STRIDE, ::STRIDE]) for name, views in images.items()}
    inputs = {f"{name}_view_matrix": matrices for name, matrices in transform.compute_view_matrices().items()}
    return transform, ForwardOutputs(student, {}, augmentation, inputs)


def transform_with_torchvision(transform, group, view, index, field):
    """Apply to `field` [C, H, W] what produced one view, and return it at the cell centres as [H, W, C]."""
    renderer_name = GLOBAL if group in (MIXED, WARPED) else group
    params, size = transform.params[renderer_name], transform.renderers[renderer_name].size
    row = params.view_params[-1 if group == MIXED else view, index].tolist()
    box = (int(row[column]) for column in (layout.TOP, layout.LEFT, layout.HEIGHT, layout.WIDTH))
    field = TF.resized_crop(TF.resize(field, SHAPES[index]), *box, [size, size])
    field = apply_orientation(field, int(row[layout.ORIENTATION]))
    if group in ("rotated", WARPED):
        target = params.warp_targets[view, index].cpu()
        if group == "rotated":
            field = TF.rotate(field, 90 * target.item())
        elif len(target) == 6:
            field = warp_reference_affine(field, target)
        else:
            field = warp_reference_perspective(field, F.pad(target, (0, 1), value=1).view(3, 3))
    return field[:, STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE].movedim(0, -1).float()


def transform_all(transform, group, view_count, fields):
    views = [
        [transform_with_torchvision(transform, group, view, index, field) for index, field in enumerate(fields)]
        for view in range(view_count)
    ]
    return torch.stack([torch.stack(view) for view in views])


@pytest.mark.parametrize(("kind", "mix"), [("affine", "cutmix"), ("homography", "mixup")])
@pytest.mark.parametrize("group", GROUPS)
def test_sampled_targets_equal_torchvisions_view_of_the_grid(device, kind, mix, group):
    transform, outputs = render_step(kind, mix, device)
    grids = torch.randn(len(SHAPES), 16, 5, 4)
    with torch.autocast(device.type, torch.bfloat16):
        actual = sample_targets(grids.to(device), outputs, group).cpu()
    expected = F.normalize(transform_all(transform, group, len(actual), grids), dim=-1)
    coverage = transform_all(transform, group, len(actual), torch.ones(len(SHAPES), 1, 1, 1))[..., 0]
    if group == MIXED:
        weights = torch.zeros(len(SHAPES), SIZE, SIZE)
        for weight, (*box, opacity) in zip(weights, transform.mixer.boxes[0].tolist(), strict=True):
            top, left, bottom, right = map(int, box)
            weight[top:bottom, left:right] = opacity
        partners = expected[:, torch.arange(len(SHAPES)) ^ 1]
        expected = expected.lerp(partners, F.avg_pool2d(weights, STRIDE)[..., None])
    is_black, is_visible = coverage < 1e-3, coverage > 0.999
    assert is_visible.float().mean() > 0.4 and is_black.any() == (group == WARPED)
    assert not actual[is_black].any()
    torch.testing.assert_close(actual[is_visible], expected[is_visible], atol=0.03, rtol=0)


@pytest.mark.parametrize("kind", ["affine", "homography"])
def test_corresponding_cells_show_the_same_point_of_the_image(device, kind):
    transform, outputs = render_step(kind, "mixup", device)
    key_indices, weights = find_correspondences(outputs, key_view_count=3)
    assert key_indices == [1, 2, 0, 1]
    y, x = torch.meshgrid(*[torch.linspace(0, 1, 200)] * 2, indexing="ij")
    coordinates = torch.stack([x, y, torch.ones_like(x)]).expand(len(SHAPES), -1, -1, -1)
    keys = transform_all(transform, GLOBAL, 3, coordinates).flatten(2, 3)
    queries = torch.cat([keys[:2], transform_all(transform, WARPED, 2, coordinates).flatten(2, 3)])
    keys, weights = keys[key_indices], weights.cpu()
    # Between a key view's outermost cell centres, interpolation reproduces the coordinates exactly.
    low, high = keys[..., :2].amin(2, keepdim=True), keys[..., :2].amax(2, keepdim=True)
    margin = (high - low) / (SIZE // STRIDE - 1)
    is_inside = ((queries[..., :2] > low) & (queries[..., :2] < high)).all(-1) & (queries[..., 2] > 0.999)
    is_outside = ((queries[..., :2] < low - margin) | (queries[..., :2] > high + margin)).any(-1)
    is_outside = (is_outside & (queries[..., 2] > 0.999)) | (queries[..., 2] < 1e-3)
    assert all(mask.flatten(1).any(1).all() for mask in (is_inside, is_outside))
    torch.testing.assert_close((weights @ keys)[is_inside], queries[is_inside], atol=3e-3, rtol=0)
    assert not weights[is_outside].any()


def test_bilinear_weights_equal_grid_sample():
    grid, points = torch.randn(1, 3, 4, 7), torch.rand(1, 1, 200, 2) * 2.4 - 1.2
    expected = F.grid_sample(grid, points, padding_mode="border", align_corners=False)[0, :, 0].T
    torch.testing.assert_close(compute_bilinear_weights(points[0, 0], (4, 7)) @ grid[0].flatten(1).T, expected)
