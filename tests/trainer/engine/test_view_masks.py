"""Segmentation masks in rendered views."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

import fastssl
from fastssl.config.recipes import load_recipe
from fastssl.engine.multi_view import InputSpec, MultiViewTransform
from fastssl.objectives.base import GLOBAL, MIXED, ViewGroup
from fastssl_kernels import parameter_layout as layout
from fastssl_pipelines.storage.masks import IGNORE_INDEX
from fastssl_pipelines.views.warp_config import WarpConfig
from support.oracles import apply_orientation, warp_reference_affine, warp_reference_perspective

SIZE = 32  # a power of two, so that torchvision's float32 resize resolves ties exactly
NO_COLOR_CHANGE = {"jitter": (0, 0, 0, 0), "grey": 0, "blur": 0, "solarise": 0}
CLASS_INTENSITY = 60  # the grey level of class c is (c + 1) * CLASS_INTENSITY, and a warp's fill is 0


def make_transform(shapes, device="cpu", kind="affine", mix="cutmix"):
    options = {"size": SIZE, "min_area": 0.3, "vertical_flip": 0.5, "quarter_turns": 1, **NO_COLOR_CHANGE}
    groups = [
        ViewGroup(GLOBAL, 2, mix=mix, mixed_view_count=1),
        ViewGroup("local", 1, scale=0.5, area=(0.3, 0.6)),
        ViewGroup("rotated", 1, is_rotated=True),
        ViewGroup("warped", 2, warp=WarpConfig(kind, 0.5, "all", kind == "homography", 2)),
    ]
    config = load_recipe("byol", **options).resolve_defaults(SIZE).views
    transform = MultiViewTransform(config, groups, InputSpec([0] * 3, [1 / 255] * 3, torch.device(device)))
    offsets = np.cumsum([0, *(3 * height * width for height, width in shapes)])[:-1]
    transform.sample_params(0, 0, np.column_stack([offsets, shapes]), SIZE)
    return transform


def make_quadrant_mask(shape):
    return F.interpolate(torch.randperm(4).byte().view(1, 1, 2, 2), shape)[0, 0]


def pack_tensors(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def crop_reference_mask(mask, row, size):
    box = row[layout.TOP : layout.WIDTH + 1].int().tolist()
    crop = TF.resized_crop(mask[None], *box, [size, size], InterpolationMode.NEAREST_EXACT)
    return apply_orientation(crop, int(row[layout.ORIENTATION]))[0]


def assert_masks_match_pixels(masks, images):
    """Compare the pixels that were not interpolated between two grey levels, which must be the majority."""
    levels = images[..., 0, :, :] / CLASS_INTENSITY
    neighborhood_range = F.max_pool2d(levels, 3, 1, 1) + F.max_pool2d(-levels, 3, 1, 1)
    is_uniform = neighborhood_range < 1e-3
    expected = levels.round().long() - 1
    assert is_uniform.float().mean() > 0.4
    assert torch.equal(masks[is_uniform].long(), expected.where(expected >= 0, IGNORE_INDEX)[is_uniform])


def test_crops_flips_rotations_and_mixing_match_torchvision(device):
    shapes = [(12, 17), (70, 41), (64, 64), (300, 500), (1, 1)] * 7
    sources = [torch.randint(256, shape, dtype=torch.uint8) for shape in shapes]
    for mix in ("cutmix", "mixup"):
        transform = make_transform(shapes, device, mix=mix)
        with torch.autocast(device.type, torch.bfloat16):
            actual = transform.render_masks(pack_tensors(sources).to(device))
        expected = {}
        for name, size in {GLOBAL: SIZE, "local": SIZE // 2, "rotated": SIZE}.items():
            rows = transform.params[name].view_params.flatten(0, 1).cpu()
            crops = [crop_reference_mask(mask, row, size) for mask, row in zip(itertools.cycle(sources), rows)]
            expected[name] = torch.stack(crops).unflatten(0, (-1, len(shapes)))
        for index, rotation in enumerate(transform.params["rotated"].warp_targets[0].tolist()):
            expected["rotated"][:, index] = TF.rotate(expected["rotated"][:, index].clone(), 90 * rotation)
        expected[MIXED] = expected[GLOBAL][1:].clone()
        for index, (*box, opacity) in enumerate(transform.mixer.boxes[0, :-1].tolist()):  # the last has no partner
            top, left, bottom, right = map(int, box)
            source = expected[GLOBAL][1, index ^ 1 if opacity > 0.5 else index]
            expected[MIXED][0, index, top:bottom, left:right] = source[top:bottom, left:right]
        torch.testing.assert_close({name: actual[name].cpu() for name in expected}, expected)


@pytest.mark.parametrize("kind", ["affine", "homography"])
def test_warped_masks_match_torchvision(device, kind):
    """torchvision resamples twice. Its first pass is lossless, since each crop is a whole image of half the size."""
    sources = torch.randint(IGNORE_INDEX, (24, SIZE // 2, SIZE // 2), dtype=torch.uint8)
    transform = make_transform([sources.shape[1:]] * len(sources), device, kind)
    params = transform.params[GLOBAL]
    params.view_params[..., layout.TOP : layout.WIDTH + 1] = torch.tensor([0, 0, SIZE // 2, SIZE // 2])
    actual = transform.render_masks(sources.flatten().to(device))["warped"].cpu()
    expected = torch.empty_like(actual)
    for view, index in np.ndindex(actual.shape[:2]):
        crop = crop_reference_mask(sources[index], params.view_params[view, index].cpu(), SIZE)[None] + 1
        targets = params.warp_targets[view, index].cpu()
        if kind == "affine":
            warped = warp_reference_affine(crop, targets, InterpolationMode.NEAREST)
        else:
            warped = warp_reference_perspective(crop, np.append(targets, 1).reshape(3, 3), InterpolationMode.NEAREST)
        expected[view, index] = (warped[0] - 1).where(warped[0] > 0, IGNORE_INDEX)
    assert torch.equal(actual == IGNORE_INDEX, expected == IGNORE_INDEX) and (expected == IGNORE_INDEX).any()
    assert (actual != expected).float().mean() < 0.003  # the points within TIE_BREAK_OFFSET of a pixel's edge


@pytest.mark.parametrize("kind", ["affine", "homography"])
def test_masks_are_aligned_with_the_rendered_pixels(kernel_device, kind):
    shapes = [(40, 56), (48, 30), (36, 36)]
    sources, transform = list(map(make_quadrant_mask, shapes)), make_transform(shapes, kernel_device, kind)
    packed = pack_tensors(sources).to(kernel_device)
    images, _ = transform.render(((packed + 1) * CLASS_INTENSITY).repeat_interleave(3))
    masks = transform.render_masks(packed)
    assert masks.keys() == images.keys()
    for name in images:
        assert_masks_match_pixels(masks[name], images[name])


def test_masks_need_no_host_synchronization():
    masks = make_transform([(8, 9), (7, 5)], "meta").render_masks(torch.empty(107, dtype=torch.uint8, device="meta"))
    assert masks[MIXED].is_meta and masks["local"].shape == (1, 2, SIZE // 2, SIZE // 2)


@pytest.mark.parametrize(("geo", "dtype"), [("none", torch.uint8), ("homography", torch.int64)])
def test_augment_resamples_masks_with_their_images(device, geo, dtype):
    masks = torch.stack([make_quadrant_mask((50, 40)) for _ in range(6)]).to(device).mT
    batch = ((masks + 1) * CLASS_INTENSITY)[..., None].expand(-1, -1, -1, 3)
    augment = fastssl.Augment(SIZE, 3, geo, mean=[0] * 3, std=[1 / 255] * 3, **NO_COLOR_CHANGE)
    out = torch.compile(augment, fullgraph=True, backend="aot_eager")(batch, masks=masks.to(dtype))
    assert (out.masks.shape, out.masks.dtype) == ((3, 6, SIZE, SIZE), dtype)
    assert_masks_match_pixels(out.masks, out.views)
    if geo == "none":
        assert out.warped_masks is None
    else:
        assert_masks_match_pixels(out.warped_masks, out.warped)
    for invalid_masks in (masks.float(), masks.mT):
        with pytest.raises(fastssl.UsageError, match=r"masks must be .* \[6, 40, 50\], got"):
            augment(batch, masks=invalid_masks)
