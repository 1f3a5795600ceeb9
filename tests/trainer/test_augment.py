"""`Augment`, `warp` and `MultiTargetEMA`, as an external training loop uses them."""

import pytest
import torch
from torch import nn

import fastssl
from support.oracles import warp_reference_affine

NO_NORMALIZATION = {"mean": [0, 0, 0], "std": [1, 1, 1]}


def test_augment_returns_the_warp_of_view_zero_with_its_parameters(device):
    batch = torch.randint(256, (5, 20, 31, 3), dtype=torch.uint8, device=device)
    out = fastssl.Augment(size=17, views=4, geo="affine", **NO_NORMALIZATION)(batch)
    assert out.views.shape == (4, 5, 3, 17, 17) and out.views.device == out.params.device == batch.device
    assert out.views[0].is_contiguous(memory_format=torch.channels_last)
    expected = torch.stack([warp_reference_affine(*pair) for pair in zip(out.views[0].cpu(), out.params, strict=True)])
    torch.testing.assert_close(out.warped.cpu().double(), expected, atol=1e-4, rtol=0)


def test_the_warp_is_black_outside_before_normalisation(device):
    batch = torch.randint(256, (4, 16, 16, 3), dtype=torch.uint8, device=device)
    unnormalized = fastssl.Augment(16, geo="homography", **NO_NORMALIZATION)(batch, seed=1).warped
    normalized = fastssl.Augment(16, geo="homography", mean=[0.5] * 3, std=[0.25] * 3)(batch, seed=1).warped
    assert (unnormalized == 0).float().mean() > 0.2
    torch.testing.assert_close(normalized, (unnormalized - 0.5) / 0.25)


def test_seed_reproduces_a_call_on_any_device_and_any_strides(device):
    strided = torch.randint(256, (3, 3, 24, 12), dtype=torch.uint8).to(device).permute(0, 2, 3, 1)[:, ::2]
    augment = fastssl.Augment(16)
    expected = augment(strided.cpu().contiguous(), seed=3)
    assert expected.warped is None and expected.params is None
    torch.testing.assert_close(augment(strided, seed=3).views.cpu(), expected.views, atol=1e-4, rtol=0)


def test_jitter_does_not_saturate_a_bright_grayscale_image(device):
    gray = torch.randint(215, 245, (200, 16, 16, 1), dtype=torch.uint8, device=device).expand(-1, -1, -1, 3)
    saturated_by_default, saturated_without_limit = (
        fastssl.Augment(16, 1, **options, **NO_NORMALIZATION)(gray, seed=0).views[0].flatten(1).amin(1) > 0.99
        for options in ({}, {"recipe": "mt-paper"})
    )
    assert not saturated_by_default.any() and saturated_without_limit.sum() > 20


def test_colour_photos_are_brightened_as_torchvision_does(device):
    bright = torch.randint(215, 245, (50, 16, 16, 3), dtype=torch.uint8, device=device)
    assert torch.equal(*(fastssl.Augment(16, keep_highlights=keep)(bright, seed=0).views for keep in (True, False)))


@pytest.mark.parametrize(
    ("options", "corners"),
    [
        ({"domain": "scan"}, {0}),
        ({"domain": "photo"}, {0, 1}),
        ({"flip": 0, "vertical_flip": 0.5}, {0, 2}),
        ({"domain": "overhead"}, {0, 1, 2, 3}),
    ],
)
def test_options_select_the_possible_orientations(options, corners):
    batch = torch.zeros(40, 16, 16, 3, dtype=torch.uint8)
    batch[:, :6, :6] = 200
    views = fastssl.Augment(16, 1, min_area=1, **options, **NO_NORMALIZATION)(batch, seed=0).views[0]
    assert set(views[:, 0, ::15, ::15].flatten(1).argmax(1).tolist()) == corners


@pytest.mark.parametrize("channel_count", [1, 3, 13])
def test_non_rgb_channels_are_augmented_independently(device, channel_count):
    batch = torch.randint(200, (6, 20, 24, channel_count), dtype=torch.uint8, device=device)
    options = {"size": 12, "geo": "affine", "blur": 0.5, "domain": "overhead", "keep_highlights": False}
    all_channels = fastssl.Augment(
        mean=[0.5] * channel_count, std=range(1, channel_count + 1), colour=False, **options
    )(batch, seed=0)
    last_channel = fastssl.Augment(mean=[0.5], std=[channel_count], **options)(batch[..., -1:], seed=0)
    torch.testing.assert_close(all_channels.views[:, :, -1:], last_channel.views)
    torch.testing.assert_close(all_channels.warped[:, -1:], last_channel.warped)


def test_grayscale_probability():
    batch = torch.randint(256, (20, 8, 8, 3), dtype=torch.uint8)
    for probability in (0, 1):
        views = fastssl.Augment(8, 1, grey=probability, **NO_NORMALIZATION)(batch).views[0]
        assert (views[:, 0] == views[:, 1]).flatten(1).all(1).float().mean() == probability


def test_calls_draw_from_torchs_generator():
    x = torch.rand(2, 3, 8, 8)
    torch.manual_seed(1)
    first, second = fastssl.warp(x)[1], fastssl.warp(x)[1]
    torch.manual_seed(1)
    assert torch.equal(fastssl.warp(x)[1], first) and not torch.equal(first, second)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_warp_keeps_the_precision_and_the_meaning_of_its_parameters(device, dtype):
    x = torch.rand(3, 2, 9, 28).to(device, dtype)[..., ::2]
    images, params, matrix = fastssl.warp(x)
    assert (images.dtype, images.device, params.shape, matrix.shape) == (dtype, x.device, (3, 6), (3, 3, 3))
    expected = torch.stack([warp_reference_affine(*pair) for pair in zip(x.cpu(), params, strict=True)])
    torch.testing.assert_close(images.cpu().double(), expected, atol=max(1e-4, torch.finfo(dtype).eps), rtol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: fastssl.warp(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)),
        lambda: fastssl.warp(torch.zeros(1, 3, 8, 8), "elastic"),
        lambda: fastssl.Augment()(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)),
        lambda: fastssl.Augment()(torch.zeros(1, 8, 8, 3)),
        lambda: fastssl.Augment()(torch.zeros(1, 8, 8, 4, dtype=torch.uint8)),
        lambda: fastssl.Augment(lr=5, backbone="nope"),
        lambda: fastssl.Augment(size=8, blur_radius=8),
        lambda: fastssl.MultiTargetEMA(nn.Linear(2, 2).half()),
        lambda: fastssl.MultiTargetEMA(nn.Linear(2, 2), (1.5,)),
        lambda: fastssl.MultiTargetEMA(nn.Linear(2, 2), ()),
    ],
)
def test_invalid_arguments_are_rejected(call):
    with pytest.raises(fastssl.UsageError):
        call()


def test_targets_match_torchs_averaged_model(device):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5)).to(device, memory_format=torch.channels_last)
    optimizer, swa = torch.optim.SGD(model.parameters(), 0.1), torch.optim.swa_utils
    references = [swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(decay)) for decay in (0.5, 0.9)]
    ema = fastssl.MultiTargetEMA(model, (0.5, 0.9))
    for _ in range(5):
        for reference in references:
            reference.update_parameters(model)
        ema.update()
        model(torch.randn(4, 3, 6, 6, device=device)).pow(3).mean().backward()
        optimizer.step()
    for target, reference in zip(ema.targets, references, strict=True):
        torch.testing.assert_close(target.state_dict(), reference.module.state_dict())
        assert not any(parameter.requires_grad for parameter in target.parameters())
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_update_detects_moved_parameters():
    model = nn.Conv2d(3, 4, 3)
    ema = fastssl.MultiTargetEMA(model)
    model.to(memory_format=torch.channels_last)
    with pytest.raises(fastssl.UsageError, match="moved"):
        ema.update()
