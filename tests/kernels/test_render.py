import numpy as np
import pytest
import torch

from fastssl_kernels import ops
from fastssl_kernels import parameter_layout as layout
from fastssl_pipelines.views.parameters import (
    AugmentationConfig,
    compute_center_boxes,
    make_crop_params,
    sample_view_params,
)
from support.oracles import render_reference_channels, render_reference_view

SLOW = pytest.mark.slow
STRONG_CONFIG = AugmentationConfig(
    jitter=0.9, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.5, grayscale=0.2, blur=0.5, solarize=0.3
)


def make_normalization(channels):
    return torch.stack([torch.linspace(2, 4, channels), torch.linspace(-1, 0.5, channels)])


def pack_images(images):
    offsets = np.cumsum([0] + [image.size for image in images])
    descriptors = np.array([(offset, *image.shape[:2]) for offset, image in zip(offsets, images, strict=False)])
    return torch.from_numpy(np.concatenate([image.ravel() for image in images])), descriptors


def render_views(device, pixels, descriptors, params, size, radius=0, dtype=torch.float32, channels=3, is_rgb=True):
    """Return the normalised views, and view 0 before normalisation, both channels-first."""
    out = torch.full((*params.shape[:2], size, size, channels), torch.nan, dtype=dtype, device=device)
    unnormalized = ops.allocate_unnormalized(out, len(descriptors), channels, size).fill_(torch.nan)
    tensors = (torch.as_tensor(array).to(device) for array in (pixels, descriptors, params))
    is_upright = bool(params[..., layout.ORIENTATION].max() <= layout.FLIP_X)
    ops.render_views(*tensors, radius, make_normalization(channels).to(device), out, unnormalized, is_upright, is_rgb)
    return out.cpu().movedim(-1, 2), unnormalized.cpu()


def assert_matches_torchvision(device, images, params, size, radius, is_rgb=True):
    channels = images[0].shape[2]
    out, unnormalized = render_views(
        device, *pack_images(images), params, size, radius, channels=channels, is_rgb=is_rgb
    )
    oracle = render_reference_view if is_rgb else render_reference_channels
    expected = torch.stack(
        [torch.stack([oracle(*pair, size, radius) for pair in zip(images, rows, strict=True)]) for rows in params]
    )
    scale, offset = make_normalization(channels).double()[:, :, None, None]
    torch.testing.assert_close((out - offset) / scale, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(unnormalized.double(), expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("shapes", "views", "size", "radius"),
    [
        pytest.param([(32, 32)] * 5, 3, 32, 1, marks=SLOW),
        ([(17, 23), (9, 50), (61, 40), (1, 1), (2, 3), (13, 13), (90, 77)], 2, 13, 4),
        ([(100, 131)], 2, 67, 11),
    ],
)
def test_views_match_torchvision(kernel_device, shapes, views, size, radius):
    rng = np.random.default_rng(size)
    images = [rng.integers(0, 256, (*shape, 3), dtype=np.uint8) for shape in shapes]
    params = sample_view_params(
        size, 0, pack_images(images)[1], [STRONG_CONFIG._replace(blur=1), *[STRONG_CONFIG] * (views - 1)]
    )
    assert_matches_torchvision(kernel_device, images, params, size, radius)


@pytest.mark.parametrize(("size", "radius"), [(32, 1), (64, 3), (96, 4), pytest.param(224, 11, marks=SLOW)])
def test_many_views_at_training_sizes(device, size, radius):
    rng = np.random.default_rng(size)
    shapes = rng.integers(size // 2, 2 * size, (3 + 2000 // size, 2))
    images = [rng.integers(0, 256, (*shape, 3), dtype=np.uint8) for shape in shapes]
    assert_matches_torchvision(
        device, images, sample_view_params(1, 2, pack_images(images)[1], [STRONG_CONFIG] * 2), size, radius
    )


def test_every_orientation_matches_torchvision(kernel_device):
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (9 + 3 * index, 23, 3), dtype=np.uint8) for index in range(8)]
    params = sample_view_params(0, 0, pack_images(images)[1], [STRONG_CONFIG])
    params[..., layout.ORIENTATION] = range(8)
    assert_matches_torchvision(kernel_device, images, params, 11, 2)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, pytest.param(13, marks=SLOW), pytest.param(17, marks=SLOW)])
def test_non_rgb_channels_match_torchvision_grayscale_views(kernel_device, channels):
    rng = np.random.default_rng(channels)
    shapes = [(1, 1), (40, 31), (7, 12)]
    images = [rng.integers(0, rng.integers(50, 256, channels), (*shape, channels), dtype=np.uint8) for shape in shapes]
    config = STRONG_CONFIG._replace(jitter=1, grayscale=0.5, vertical_flip=0.5, rot90=1)
    params = sample_view_params(channels, 0, pack_images(images)[1], [config._replace(blur=1), config._replace(blur=0)])
    assert_matches_torchvision(kernel_device, images, params, 11, 3, is_rgb=False)


def test_random_shapes_and_channel_counts_on_the_cpu():
    """The CPU's vector loads and stores extend past each pixel and row."""
    rng = np.random.default_rng(0)
    config = STRONG_CONFIG._replace(vertical_flip=0.5, rot90=0.5)
    for seed in range(20):
        size, channels = int(rng.integers(2, 24)), int(rng.choice([3, rng.integers(1, 20)]))
        images = [rng.integers(0, 256, (*rng.integers(1, 50, 2), channels), dtype=np.uint8) for _ in range(5)]
        params = sample_view_params(seed, 0, pack_images(images)[1], [config] * 2)
        assert_matches_torchvision("cpu", images, params, size, int(rng.integers(1, size)), is_rgb=channels == 3)


def test_brightness_is_limited_only_for_bright_grayscale_crops(kernel_device):
    halves = np.full((16, 40, 3), 51, np.uint8)
    halves[:, 20:] = 204
    tinted = halves.copy()
    tinted[:4, :8, 2] = 0
    pixels, descriptors = pack_images([halves, tinted, np.full_like(halves, 250), np.zeros_like(halves)])
    params = np.repeat(make_crop_params(compute_center_boxes(descriptors)), 3, 0)
    params[..., layout.LEFT] = [[0], [24], [24]]
    params[..., layout.FACTOR + layout.BRIGHTNESS] = [[1.5], [1.5], [0.5]]
    for is_rgb, tinted_factor in ((True, 1.5), (False, 0.9 / 0.8)):
        tensors = [torch.as_tensor(array).to(kernel_device, copy=True) for array in (pixels, descriptors, params)]
        ops.limit_brightness(*tensors[:2], 3, is_rgb, tensors[2])
        expected = params.copy()
        expected[:2, :, layout.FACTOR + layout.BRIGHTNESS] = [[1.5, 1.5, 1, 1.5], [0.9 / 0.8, tinted_factor, 1, 1.5]]
        np.testing.assert_allclose(tensors[2].cpu(), expected, rtol=1e-6)


def test_jitter_on_black_grey_and_primaries(kernel_device):
    corners = [(r, g, b) for r in (0, 255) for g in (0, 255) for b in (0, 255)]
    images = [np.array([*corners, (128, 128, 128)], np.uint8).reshape(3, 3, 3)] * 12
    params = sample_view_params(0, 0, pack_images(images)[1], [STRONG_CONFIG._replace(jitter=1, blur=0)])
    params[..., : layout.WIDTH + 1] = 0, 0, 3, 3
    assert_matches_torchvision(kernel_device, images, params, 3, 0)


def test_sigma_is_the_standard_deviation_of_a_blurred_impulse(kernel_device):
    image = np.zeros((23, 23, 3), np.uint8)
    image[11, 11] = 255
    pixels, descriptors = pack_images([image])
    params = make_crop_params(compute_center_boxes(descriptors))
    params[..., layout.SIGMA] = 1.7
    profile = render_views(kernel_device, pixels, descriptors, params, 23, 11)[1][0, 0].sum(0)
    assert (profile * (torch.arange(23) - 11) ** 2).sum().sqrt() == pytest.approx(1.7, abs=1e-3)


def test_downsampled_checkerboard_is_gray(kernel_device):
    board = (np.indices((60, 60)).sum(0) % 2 * 255).astype(np.uint8)
    pixels, descriptors = pack_images([np.stack([board] * 3, -1)])
    params = make_crop_params(compute_center_boxes(descriptors))
    assert (render_views(kernel_device, pixels, descriptors, params, 12)[1] - 0.5).abs().max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("size", [9, 32])
def test_bfloat16_is_the_rounded_float32_view(device, size):
    pixels, descriptors = pack_images(list(np.random.default_rng(0).integers(0, 256, (5, 20, 20, 3), dtype=np.uint8)))
    params = sample_view_params(0, 0, descriptors, [STRONG_CONFIG] * 2)
    exact, half = (
        render_views(device, pixels, descriptors, params, size, 1, dtype)[0]
        for dtype in (torch.float32, torch.bfloat16)
    )
    torch.testing.assert_close(half.float(), exact, rtol=2**-8, atol=1e-5)


def test_source_offset_beyond_two_gigabytes(device):
    image = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    pixels = torch.empty(2**31 + 1000, dtype=torch.uint8, device=device)
    pixels[-image.size :] = torch.from_numpy(image).flatten()
    descriptors = np.array([[len(pixels) - image.size, 8, 8]])
    unnormalized = render_views(device, pixels, descriptors, make_crop_params(compute_center_boxes(descriptors)), 8)[1]
    torch.testing.assert_close(unnormalized[0], torch.from_numpy(image).permute(2, 0, 1) / 255)
