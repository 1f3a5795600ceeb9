import pytest
import torch
from torch.nn import functional as F

from fastssl_kernels.ops.batch_norm import apply_batch_norm, compute_and_track_batch_stats, compute_batch_stats
from fastssl_kernels.ops.batch_norm_relu_pool import apply_batch_norm_relu_pool
from fastssl_kernels.ops.conv1x1_stats import conv1x1_with_stats


def apply_view_norm(x, weight, bias, residual, relu):
    stats = compute_batch_stats(x.detach(), 1e-5, False)
    return apply_batch_norm(x, stats, weight, bias, residual, relu, False), stats


def assert_relative_error(results, expected_results, tolerance):
    for result, expected in zip(results, expected_results, strict=True):
        assert (result.cpu().double() - expected).norm() < tolerance * expected.norm()


def apply_reference_norm(x, weight, bias, residual, relu):
    y = torch.stack([F.batch_norm(view, None, None, weight, bias, training=True) for view in x])
    y = y if residual is None else y + residual
    return y.relu() if relu else y


def assert_matches_torch(device, shape, dtype, has_residual, relu, tolerance):
    x, residual, grad = ((torch.randn(shape) + offset).to(dtype) for offset in (3, 0, 0))
    inputs = [x, torch.randn(shape[2]), torch.randn(shape[2]), *([residual] if has_residual else [])]
    actual_inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    reference_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    y, stats = apply_view_norm(*actual_inputs[:3], actual_inputs[3] if has_residual else None, relu)
    expected = apply_reference_norm(*reference_inputs[:3], reference_inputs[3] if has_residual else None, relu)
    results = y, stats[:, 0], stats[:, 1], *torch.autograd.grad(y, actual_inputs, grad.to(device))
    expected_results = (
        expected,
        reference_inputs[0].mean(1),
        reference_inputs[0].var(1),
        *torch.autograd.grad(expected, reference_inputs, grad.double()),
    )
    assert_relative_error(results, expected_results, tolerance)


@pytest.mark.parametrize("shape", [(1, 3, 5), (3, 37, 70), (2, 280, 8)])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("relu", [False, True])
def test_outputs_and_gradients_match_torch(kernel_device, shape, has_residual, relu):
    assert_matches_torch(kernel_device, shape, torch.float32, has_residual, relu, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 70_000, 64), (3, 256, 4096)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_bfloat16_at_training_sizes(device, shape, has_residual):
    assert_matches_torch(device, shape, torch.bfloat16, has_residual, True, 4e-3)


def test_variance_is_accurate_with_a_large_mean(kernel_device):
    x = (1000 + torch.randn(1, 200, 4)).to(kernel_device)
    _, stats = apply_view_norm(x, x.new_ones(4), x.new_zeros(4), None, False)
    torch.testing.assert_close(stats[:, 1].double(), x.double().var(1), rtol=1e-4, atol=0)


def test_relu_propagates_nan(kernel_device):
    x = torch.randn(1, 8, 4, device=kernel_device)
    x[0, 3, 1] = torch.nan
    y, _ = apply_view_norm(x, x.new_ones(4), x.new_zeros(4), None, True)
    assert y[0, :, 1].isnan().all() and y[0, :, 0].isfinite().all()


@pytest.mark.parametrize("tracked_views", [1, 3])
def test_first_views_update_running_stats_in_order(triton_device, tracked_views):
    x = torch.randn(3, 40, 11) + torch.arange(3).view(3, 1, 1)
    reference = torch.nn.BatchNorm1d(11, momentum=0.3)
    buffers = [buffer.to(triton_device, copy=True) for buffer in reference.buffers()]
    stats = compute_and_track_batch_stats(x.to(triton_device), 1e-5, None, *buffers, tracked_views, 0.3)
    for view in x[:tracked_views]:
        reference(view)
    torch.testing.assert_close(buffers, list(reference.buffers()), check_device=False)
    torch.testing.assert_close(stats[:, 1].cpu(), x.var(1))


@pytest.mark.parametrize("shape", [(1, 7, 1, 1, 3), (2, 2, 5, 8, 70), (2, 3, 6, 3, 8)])
def test_batch_norm_relu_pool_matches_torch(triton_device, shape):
    """Half of the weights are negative, and for those the smallest input is the window's maximum."""
    inputs = [torch.randn(shape) + 3, torch.randn(shape[-1]), torch.randn(shape[-1])]
    x, weight, bias = actual_inputs = [tensor.to(triton_device, copy=True).requires_grad_() for tensor in inputs]
    stats = compute_batch_stats(x.detach().flatten(1, 3), 1e-5, False)
    y = apply_batch_norm_relu_pool(x, stats, weight, bias, False)[0]
    reference_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    normalized = apply_reference_norm(reference_inputs[0].movedim(-1, 2), *reference_inputs[1:], None, True)
    expected = F.max_pool2d(normalized.flatten(0, 1), 3, 2, 1).movedim(1, -1).reshape(y.shape)
    grad = torch.randn_like(y)
    results = y, *torch.autograd.grad(y, actual_inputs, grad)
    assert_relative_error(
        results, (expected, *torch.autograd.grad(expected, reference_inputs, grad.cpu().double())), 1e-4
    )


@pytest.mark.parametrize(("size", "in_channels", "out_channels"), [(1, 5, 3), (9, 80, 64), (5, 64, 130)])
def test_conv1x1_and_its_stats_match_torch(triton_device, size, in_channels, out_channels, monkeypatch):
    monkeypatch.setattr("fastssl_kernels.gpu.tiling.REDUCTION_PROGRAM_COUNT", 4)  # several tiles per program
    inputs = [
        torch.randn(8, size, size, in_channels).add(1).half(),
        torch.randn(out_channels, in_channels, 1, 1).half(),
    ]
    actual_inputs = [tensor.to(triton_device, copy=True).requires_grad_() for tensor in inputs]
    y, sums = conv1x1_with_stats(*actual_inputs, 2)
    stats = compute_batch_stats(y.detach().view(2, -1, out_channels), 1e-5, False, sums)
    reference_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    expected = F.conv2d(reference_inputs[0].movedim(-1, 1), reference_inputs[1]).movedim(1, -1)
    rows, grad = expected.reshape(2, -1, out_channels), torch.randn_like(y)
    results = y, stats[:, 0], stats[:, 1], *torch.autograd.grad(y, actual_inputs, grad)
    expected_results = (
        expected,
        rows.mean(1),
        rows.var(1),
        *torch.autograd.grad(expected, reference_inputs, grad.cpu().double()),
    )
    assert_relative_error(results, expected_results, 2e-3)
