import pytest
import torch

from fastssl.runtime import lockstep
from fastssl_kernels.ops.batch_norm import stats_gatherer


@pytest.fixture
def gathered_sizes(monkeypatch):
    """Simulate a second rank whose statistics are the negated ones, and record the size of each collective."""
    sizes = []

    def gather_stats(stats):
        sizes.append(stats.numel())
        return torch.stack([stats, -stats])

    monkeypatch.setattr(lockstep, "gather_rank_stats", gather_stats)
    return sizes


def make_pass(device, width, layer_count, error=None):
    def run_pass():
        values = torch.full((1, width), float(width), device=device)
        for _ in range(layer_count):
            first, second = stats_gatherer.get()(values)
            values = first - second
        if error:
            raise error
        return values

    return run_pass


def test_passes_of_any_depth_share_one_collective_for_each_layer(device, gathered_sizes):
    depths = {1: 2, 10: 3, 100: 0, 1000: 1}
    results = lockstep.run_in_lockstep(device, [make_pass(device, *item) for item in depths.items()])
    assert gathered_sizes == [1011, 11, 10]
    assert [values.tolist() for values in results] == [[[width * 2**depth] * width] for width, depth in depths.items()]


@pytest.mark.parametrize("failing_index", [0, 1, 2])
def test_an_error_in_any_pass_is_raised_and_frees_the_threads(device, gathered_sizes, failing_index):
    passes = [make_pass(device, 1, 3) for _ in range(3)]
    failing_passes = [*passes]
    failing_passes[failing_index] = make_pass(device, 1, 1, torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        lockstep.run_in_lockstep(device, failing_passes)
    assert [values.item() for values in lockstep.run_in_lockstep(device, passes)] == [8, 8, 8]
