import pytest
import torch
from torch.nn import functional as F

from fastssl.models.fusion import cpu_layers
from fastssl_kernels.ops import max_pool, winograd_conv
from support.helpers import run_steps


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), pytest.param(torch.bfloat16, 3e-3, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "shape", [(7, 4, 4), (70, 5, 3), (130, 8, 8), (3, 7, 10), (25, 17, 9), (99, 6, 14), (2, 2, 3), (1, 1, 1)]
)
@pytest.mark.parametrize("stride", winograd_conv.STRIDES)
def test_winograd_conv_matches_torch(shape, stride, dtype, tolerance):
    images, weight = torch.randn(*shape, 64).to(dtype).requires_grad_(), torch.randn(32, 3, 3, 64, requires_grad=True)
    actual = winograd_conv.winograd_conv3x3(images, weight, stride)
    reference = F.conv2d(images.double().movedim(3, 1), weight.double().movedim(3, 1), None, stride, 1).movedim(1, 3)
    gradients = torch.randn_like(actual)
    results = ((y, *torch.autograd.grad(y, (images, weight), gradients.to(y.dtype))) for y in (actual, reference))
    for result, expected in zip(*results, strict=True):
        assert result.shape == expected.shape and (result - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("channels", "weights"), [(19, (32, 19)), (32, (24, 32)), (32, (32, 64))])
def test_winograd_conv_rejects_channel_counts_that_its_vectors_would_overrun(channels, weights):
    with pytest.raises(ValueError, match="cannot convolve"):
        winograd_conv.winograd_conv3x3(torch.randn(1, 4, 4, channels), torch.randn(weights[0], 3, 3, weights[1]), 1)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(3, 32, 8, 8), (2, 5, 7, 4), (1, 70, 2, 3)])
def test_max_pooling_matches_torch_on_ties_and_nan_too(kernel_device, shape, dtype):
    x = torch.randint(-2, 3, shape).to(kernel_device, dtype)
    x = x.masked_fill(torch.rand_like(x) < 0.05, torch.nan).requires_grad_()
    actual, reference = cpu_layers.ChannelsLastMaxPool()(x), F.max_pool2d(x, 2)
    gradients = torch.randn_like(reference)
    results = ((y, *torch.autograd.grad(y, x, gradients)) for y in (actual, reference))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_operators_pass_opcheck():
    images = torch.randn(2, 4, 5, 32, requires_grad=True)
    weight = torch.randn(64, 3, 3, 32, requires_grad=True)
    for stride in winograd_conv.STRIDES:
        torch.library.opcheck(winograd_conv.winograd_conv3x3, (images, weight, stride))
    torch.library.opcheck(max_pool.max_pool2x2, (images,))


def test_resnet_gradients_match_with_and_without_winograd_conv(make_trainer, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(
        cpu_layers, "winograd_conv3x3", lambda *inputs: (calls.append(1), winograd_conv.winograd_conv3x3(*inputs))[1]
    )
    results = []
    for min_pixels in (10**9, 1):
        monkeypatch.setattr(cpu_layers, "MIN_PIXELS", dict.fromkeys(winograd_conv.STRIDES, min_pixels))
        trainer = make_trainer(backbone="resnet10t", precision="fp32")
        results.append((run_steps(trainer, 0, 1), trainer.backbone.layer3[0].conv2.weight.grad.flatten()))
    assert len(calls) == 16  # six layers of stride 1 and two of stride 2, online and in the target
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-4)
    assert F.cosine_similarity(results[0][1], results[1][1], 0) > 0.999
