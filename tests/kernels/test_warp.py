import numpy as np
import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from fastssl_kernels import ops
from fastssl_pipelines.views.geometry import sample_warps
from support.oracles import warp_reference_affine, warp_reference_perspective

SHAPES = [(5, 3, 32, 32), (3, 1, 13, 29), (1, 4, 41, 7)]


def apply_warp(device, images, inverse, memory_format=torch.contiguous_format):
    out = torch.full_like(images, torch.nan, device=device, memory_format=memory_format)
    normalization = torch.tensor([[1.0], [0.0]]).repeat(1, images.shape[1])
    ops.warp_images(images.to(device), torch.as_tensor(inverse).to(device), normalization.to(device), out)
    return out.cpu()


@pytest.mark.parametrize("shape", SHAPES)
def test_affine_matches_torchvision_from_its_parameters(kernel_device, shape):
    images = torch.rand(shape)
    warps = sample_warps(0, 0, shape[0], *shape[2:], "affine", 0.5)
    expected = torch.stack([warp_reference_affine(*pair) for pair in zip(images, warps.params, strict=True)])
    torch.testing.assert_close(apply_warp(kernel_device, images, warps.inverse).double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["affine", "homography"])
def test_warps_match_torchvision_from_their_matrix(kernel_device, kind, shape):
    images = torch.rand(shape)
    warps = sample_warps(1, 0, shape[0], *shape[2:], kind, 0.5)
    expected = torch.stack([warp_reference_perspective(*pair) for pair in zip(images, warps.matrix, strict=True)])
    torch.testing.assert_close(apply_warp(kernel_device, images, warps.inverse).double(), expected, atol=1e-4, rtol=0)


def test_identity_and_90_degree_rotation_are_exact(kernel_device):
    images = torch.rand(1, 3, 11, 11)
    assert torch.equal(apply_warp(kernel_device, images, torch.eye(3)[None]), images)
    rot90_inverse = torch.tensor([[[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]]])
    rotated = apply_warp(kernel_device, images, rot90_inverse)
    assert torch.equal(rotated, images.rot90(-1, (2, 3)))
    torch.testing.assert_close(rotated, TF.affine(images, 90, [0, 0], 1, [0, 0], InterpolationMode.BILINEAR))


def test_pixels_behind_the_horizon_are_black(kernel_device):
    # If the denominator's sign were ignored, the negated identity would map every pixel into the image.
    for inverse in (-torch.eye(3), torch.diag(torch.tensor([1.0, 1, 0]))):
        assert not apply_warp(kernel_device, torch.ones(1, 3, 9, 9), inverse[None]).any()


@pytest.mark.slow
def test_strided_input_and_output(kernel_device):
    images = torch.rand(3, 20, 14, 3).to(kernel_device).permute(0, 3, 1, 2)[:, :, ::2]
    inverse = sample_warps(0, 0, 3, 10, 14, "homography", 0.5).inverse
    expected = apply_warp(kernel_device, images.contiguous(), inverse)
    np.testing.assert_allclose(apply_warp(kernel_device, images, inverse, torch.channels_last), expected, atol=1e-5)
