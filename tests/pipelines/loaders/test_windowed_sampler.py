import tracemalloc

import numpy as np
import pytest

from fastssl_pipelines.loaders import sampler
from fastssl_pipelines.loaders.sampler import WindowedBatchSampler

SHARD_STARTS = np.cumsum([0, *np.random.default_rng(0).integers(1, 90, 60)])
BATCH_SIZE = 12
EPOCH_STEPS = SHARD_STARTS[-1] // BATCH_SIZE


def list_batches(start, stop, window_size=5, seed=3, rank=0, world_size=1):
    batch_sampler = WindowedBatchSampler(SHARD_STARTS, window_size, BATCH_SIZE, seed, rank, world_size)
    return np.concatenate(list(batch_sampler.iter_epochs(start, stop)))


def find_shards(indices):
    return np.searchsorted(SHARD_STARTS, indices, "right") - 1


@pytest.mark.parametrize("window_size", [1, 5, 12, 32])
def test_each_epoch_has_every_sample_once_except_for_the_remainder(window_size):
    epochs = list_batches(0, 2 * EPOCH_STEPS, window_size).reshape(2, -1)
    for epoch in epochs:
        assert len(np.unique(epoch)) == EPOCH_STEPS * BATCH_SIZE and 0 <= epoch.min() <= epoch.max() < SHARD_STARTS[-1]
    assert np.mean(epochs[0] == epochs[1]) < 0.05
    assert np.mean(epochs[0] == list_batches(0, EPOCH_STEPS, window_size, seed=4).ravel()) < 0.05
    assert np.mean(np.abs(np.diff(epochs[0].reshape(EPOCH_STEPS, -1), axis=0)) == 1) < 0.1  # shards are shuffled too


@pytest.mark.parametrize("world_size", [1, 2, 3, 12])
def test_the_first_step_the_chunk_size_and_the_world_size_change_nothing(world_size, monkeypatch):
    expected = list_batches(0, 2 * EPOCH_STEPS + 7)
    monkeypatch.setattr(sampler, "CHUNK_SAMPLE_COUNT", 200)
    for start in (0, 31, EPOCH_STEPS - 1, EPOCH_STEPS, 2 * EPOCH_STEPS + 6):
        parts = [list_batches(start, len(expected), rank=rank, world_size=world_size) for rank in range(world_size)]
        np.testing.assert_array_equal(np.hstack(parts), expected[start:])


def test_batches_mix_the_window_and_ranks_read_separate_shards():
    shards = find_shards(list_batches(0, EPOCH_STEPS, window_size=4))
    assert np.median([len(set(batch)) for batch in shards]) == 4
    first_steps = [np.flatnonzero((shards == shard).any(1)) for shard in np.unique(shards)]
    assert sum(np.count_nonzero(np.diff(steps) > 1) for steps in first_steps) <= 3  # only those cut between two slots
    assert len(set(shards[:, :6].ravel()) & set(shards[:, 6:].ravel())) <= 1


def test_the_order_is_pinned():
    """Stored runs resume in this order."""
    expected = [[543, 567, 482, 487, 2299, 2359, 2348, 274, 272, 97, 92, 88]]
    assert list_batches(EPOCH_STEPS + 5, EPOCH_STEPS + 6).tolist() == expected


def test_a_step_of_a_billion_samples_needs_little_memory():
    tracemalloc.start()
    batches = next(WindowedBatchSampler(np.arange(100_001) * 10_000, 32, 4096, 0).iter_epochs(10**6, 10**7))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batches.shape[1] == 4096 and peak_bytes < 10**7
