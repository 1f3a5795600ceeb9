"""The order of the training samples. It is a pure function of the seed and the step, for any number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

MIN_WINDOW_SIZE, MAX_WINDOW_SIZE = 2, 32  # in shards
SHARDS_PER_WINDOW_SLOT = 32  # so that a window and its prefetched successors fit in a tenth of the data
CHUNK_SAMPLE_COUNT = 1 << 16  # the indices that `WindowedBatchSampler` generates at once, over all ranks


@dataclass(frozen=True)
class DistributedBatchSampler:
    """Permutes all samples in each epoch. An incomplete last batch is dropped."""

    image_count: int
    batch_size: int  # over all ranks
    seed: int
    rank: int = 0
    world_size: int = 1

    def iter_epochs(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield this rank's sample indices for steps [start, stop), as one array [steps, images] for each epoch."""
        epoch_steps = self.image_count // self.batch_size
        for epoch in range(start // epoch_steps, -(-stop // epoch_steps)):
            indices = np.random.default_rng([self.seed, epoch]).permutation(self.image_count)
            batches = indices[: epoch_steps * self.batch_size].reshape(epoch_steps, self.world_size, -1)[:, self.rank]
            yield batches[max(0, start - epoch * epoch_steps) : stop - epoch * epoch_steps]


@dataclass(frozen=True)
class WindowedBatchSampler:
    """Shuffles the shards, and draws each batch from a window of `window_size` of them.

    An epoch is the concatenation of the shuffled shards, each of which is shuffled too. It is cut into `window_size`
    contiguous slots, and each slot fills its own columns of every batch. A rank therefore reads only the shards of the
    slots in its columns, and any step is found without generating earlier ones. The epoch's remainder is dropped.
    """

    shard_starts: np.ndarray  # [S + 1], the index of each shard's first sample, and then the sample count
    window_size: int
    batch_size: int  # over all ranks
    seed: int
    rank: int = 0
    world_size: int = 1

    def _read_sequence(self, epoch: int, shards: np.ndarray, offsets: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Return the items [start, stop) of the epoch's sequence, in which `shards` [S] begin at `offsets` [S + 1]."""
        parts = []
        for position in range(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop)):
            shard, offset = int(shards[position]), offsets[position]
            rows = np.random.default_rng([self.seed, epoch, shard + 1]).permutation(offsets[position + 1] - offset)
            parts.append(self.shard_starts[shard] + rows[max(0, start - offset) : stop - offset])
        return np.concatenate(parts)

    def iter_epochs(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield this rank's sample indices for steps [start, stop), in arrays [steps, images] of a bounded size."""
        shard_sizes, local_size = np.diff(self.shard_starts), self.batch_size // self.world_size
        epoch_steps, chunk_steps = self.shard_starts[-1] // self.batch_size, -(-CHUNK_SAMPLE_COUNT // self.batch_size)
        first_column, stop_column = self.rank * local_size, (self.rank + 1) * local_size
        bounds = np.unique(np.arange(self.window_size + 1) * self.batch_size // self.window_size).tolist()
        slots = [(left, right) for left, right in pairwise(bounds) if left < stop_column and right > first_column]
        for epoch in range(start // epoch_steps, -(-stop // epoch_steps)):
            shards = np.random.default_rng([self.seed, epoch]).permutation(len(shard_sizes))
            offsets = np.append(0, shard_sizes[shards].cumsum())
            steps = range(max(0, start - epoch * epoch_steps), min(epoch_steps, stop - epoch * epoch_steps))
            for first_step in steps[::chunk_steps]:
                step_count, columns = min(chunk_steps, steps.stop - first_step), []
                for left, right in slots:
                    offset = left * epoch_steps + first_step * (right - left)
                    indices = self._read_sequence(epoch, shards, offsets, offset, offset + step_count * (right - left))
                    columns.append(indices.reshape(step_count, -1))
                yield np.hstack(columns)[:, first_column - slots[0][0] :][:, :local_size]


BatchSampler = DistributedBatchSampler | WindowedBatchSampler


def select_window_size(shard_count: int) -> int:
    return min(max(shard_count // SHARDS_PER_WINDOW_SLOT, MIN_WINDOW_SIZE), MAX_WINDOW_SIZE)
