"""Selects a new run's sample order, and creates the sampler of a stored one."""

import zlib

import numpy as np

from fastssl.runs.spec import RunSpec, ShardOrder
from fastssl.runtime.distributed import DistributedContext
from fastssl_pipelines.loaders.sampler import (
    BatchSampler,
    DistributedBatchSampler,
    WindowedBatchSampler,
    select_window_size,
)
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.sharded_reader import ShardedReader
from fastssl_pipelines.storage.splits import SplitSample, Subset
from fastssl_pipelines.utils.errors import UsageError


def _compute_layout_hash(reader: ShardedReader) -> int:
    return zlib.crc32(reader.shard_starts.astype("<i8").data)


def select_shard_order(dataset: PreparedDataset) -> ShardOrder | None:
    """Return None if all samples can be shuffled together: the index fits in memory, and the shards on the disk."""
    if not (dataset.url or dataset.has_lazy_index):
        return None
    reader = dataset.open_split("train")
    if not isinstance(reader, ShardedReader) or (reader.fits_on_disk and not dataset.has_lazy_index):
        return None
    return ShardOrder(window_size=select_window_size(len(reader.shard_sizes)), layout_hash=_compute_layout_hash(reader))


def create_sampler(
    spec: RunSpec, epoch: Subset, distributed: DistributedContext
) -> tuple[BatchSampler, np.ndarray | None]:
    """Return a sampler, and the indices of `epoch` that it permutes, or None if it yields sample indices itself."""
    reader, order, schedule = epoch.reader, spec.shard_order, spec.config.schedule
    arguments = schedule.batch_size, schedule.seed, distributed.rank, distributed.world_size
    indices = None if isinstance(epoch, SplitSample) else epoch.indices
    if order is None:
        return DistributedBatchSampler(epoch.image_count, *arguments), indices
    if not isinstance(reader, ShardedReader) or _compute_layout_hash(reader) != order.layout_hash:
        raise UsageError(
            f"{spec.data_directory} is not divided into the shards that determine this run's sample order: "
            "restore the prepared data that it started on"
        )
    if indices is None:
        return WindowedBatchSampler(reader.shard_starts, order.window_size, *arguments), None
    indices = np.sort(indices)
    shard_starts = np.unique(indices.searchsorted(reader.shard_starts))
    return WindowedBatchSampler(shard_starts, order.window_size, *arguments), indices
