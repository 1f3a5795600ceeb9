"""Offsets beyond 2^31 elements. Only the last elements are checked, against the same kernel run on them alone."""

import numpy as np
import pytest
import torch

from fastssl_kernels import ops
from fastssl_kernels.ops.batch_norm import apply_batch_norm, compute_batch_stats
from fastssl_pipelines.views.parameters import AugmentationConfig
from fastssl_pipelines.views.renderer import Renderer

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def require_gpu_memory():
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def test_render():
    cuda, image_count = torch.device("cuda"), 2**31 // (3 * 224 * 224) + 2
    pixels = torch.randint(256, (3 * 64 * 64,), dtype=torch.uint8, device=cuda)
    renderer = Renderer(224, [0] * 3, [1] * 3, cuda, torch.bfloat16, [AugmentationConfig(blur=1)], 2)
    params = renderer.sample_params(0, 0, np.tile([0, 64, 64], (image_count, 1)))
    last = params._replace(descriptors=params.descriptors[-1:], view_params=params.view_params[:, -1:])
    torch.testing.assert_close(renderer.render(pixels, params)[:, -1:], renderer.render(pixels, last))


def test_warp():
    images = torch.rand(2**31 // 512**2 + 2, 1, 512, 512, dtype=torch.bfloat16, device="cuda")
    out, normalization = torch.zeros_like(images), torch.tensor([[1.0], [0.0]], device="cuda")
    ops.warp_images(images, torch.eye(3, device="cuda").repeat(len(images), 1, 1), normalization, out)
    assert torch.equal(out[-2:], images[-2:])


def test_ema():
    online = torch.rand(2**30 + 64, device="cuda")
    targets = torch.zeros(3, len(online), device="cuda")
    ops.update_ema(online, torch.tensor([1, 0.5, 0.25], device="cuda"), targets, None)
    assert torch.equal(targets[2, -999:], online[-999:] / 4)


def test_norm():
    x = torch.randn(3, 2**24 + 1, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    last, ones = x.detach()[-1:].clone().requires_grad_(), torch.ones(64, device="cuda")
    tails = []
    for tensor in (x, last):
        y = apply_batch_norm(tensor, compute_batch_stats(tensor.detach(), 1e-5, False), ones, ones, None, True, False)
        (grad,) = torch.autograd.grad(y, tensor, y.detach())
        tails.append((y[-1, -999:].clone(), grad[-1, -999:].clone()))
    torch.testing.assert_close(*tails, atol=0.02, rtol=0.02)
