import pytest
import torch

from fastssl_kernels import ops


@pytest.mark.parametrize(("target_count", "numel"), [(1, 1), (3, 5003), (4, 8192)])
def test_each_target_is_updated_at_its_own_rate(kernel_device, target_count, numel):
    online, targets, rates = torch.randn(numel), torch.randn(target_count, numel), torch.rand(target_count)
    expected = torch.lerp(targets, online, rates[:, None])
    targets = targets.to(kernel_device)
    ops.update_ema(online.to(kernel_device), rates.to(kernel_device), targets, None)
    torch.testing.assert_close(targets.cpu(), expected)


@pytest.mark.parametrize("target_count", [0, 2])
def test_cache_receives_online_weights_and_updated_targets(kernel_device, target_count):
    online, targets, rates = (
        torch.rand(shape).to(kernel_device) for shape in ([1500], [target_count, 1500], [target_count])
    )
    expected = torch.cat([online[None], torch.lerp(targets, online, rates[:, None])])
    cache = torch.zeros_like(expected, dtype=torch.float16)
    ops.update_ema(online, rates, targets, cache)
    torch.testing.assert_close(cache, expected.half())


def test_a_thousand_slow_updates_match_float64(device):
    online, targets = torch.randn(1000, 64, device=device), torch.randn(1, 64, device=device)
    expected, rates = targets.double(), torch.tensor([1 - 0.999], device=device)
    for weights in online:
        ops.update_ema(weights, rates, targets, None)
        expected = 0.999 * expected + 0.001 * weights.double()
    torch.testing.assert_close(targets.double(), expected, atol=1e-5, rtol=0)
