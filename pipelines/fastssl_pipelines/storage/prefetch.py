"""Fetches the shards of upcoming batches in the background, as far ahead as the shard cache allows."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from fastssl_pipelines.storage.shard_cache import SIZE_VARIABLE
from fastssl_pipelines.utils.terminal import logger

DOWNLOAD_THREAD_COUNT = 8
MAX_LOOKAHEAD_BATCH_COUNT = 1024
CACHE_FRACTION = 0.8  # the rest is for the batches that are being decoded, and for evaluation
MARK_INTERVAL_SECONDS = 0.1


@contextmanager
def _start_downloads(fetch_shard: Callable[[int], None]) -> Iterator[Callable[[int], None]]:
    """Yield a function that queues a shard. Unlike an executor's, the threads do not delay the process's exit."""
    queue: SimpleQueue[int] = SimpleQueue()
    is_closed = threading.Event()

    def fetch_shards() -> None:
        while (shard := queue.get()) >= 0 and not is_closed.is_set():
            with suppress(Exception):  # the batch that needs the shard requests it again, and raises the error
                fetch_shard(shard)

    for _ in range(DOWNLOAD_THREAD_COUNT):
        threading.Thread(target=fetch_shards, name="shard-prefetch", daemon=True).start()
    try:
        yield queue.put
    finally:
        is_closed.set()
        for _ in range(DOWNLOAD_THREAD_COUNT):
            queue.put(-1)


def iter_with_prefetch[Batch](
    batches: Iterable[tuple[Batch, list[int]]],
    shard_sizes: Sequence[int],
    cache_capacity: float,
    fetch_shard: Callable[[int], None],
    mark_used: Callable[[int], None],
) -> Iterator[Batch]:
    """Yield each batch in order, while about one successor of each of its shards is fetched.

    Args:
        batches: Each batch with its distinct shards.
        shard_sizes: The byte count of each shard.
        cache_capacity: In bytes, for all ranks on this node.
        fetch_shard: Fetches a shard unless it is cached.
        mark_used: Defers a shard's eviction. Without it, a prefetched shard would be evicted before a finished one.
    """
    byte_budget = CACHE_FRACTION * cache_capacity / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    pending: deque[tuple[Batch, list[int]]] = deque()
    use_counts: Counter[int] = Counter()  # of the shards in `pending`
    mark_time, has_warned = 0.0, False

    def is_too_far_ahead() -> bool:
        exceeds_count = len(pending) > MAX_LOOKAHEAD_BATCH_COUNT or len(use_counts) > 2 * len(pending[0][1]) + 1
        return exceeds_count or sum(shard_sizes[shard] for shard in use_counts) > byte_budget

    def mark_pending_shards(min_interval: float) -> None:
        nonlocal mark_time
        if time.monotonic() - mark_time >= min_interval:
            mark_time = time.monotonic()
            for shard in reversed(use_counts):  # the shards that are needed last are evicted first
                mark_used(shard)

    def pop_batch() -> Batch:
        mark_pending_shards(MARK_INTERVAL_SECONDS)
        batch, shards = pending.popleft()
        for shard in shards:
            use_counts[shard] -= 1
            if not use_counts[shard]:
                del use_counts[shard]
        return batch

    with _start_downloads(fetch_shard) as queue_shard:
        for batch, shards in batches:
            if not has_warned and (byte_count := sum(shard_sizes[shard] for shard in shards)) > cache_capacity:
                logger.warning(
                    f"One batch reads {byte_count / 1e6:,.1f} MB of shards and the cache holds "
                    f"{cache_capacity / 1e6:,.1f} MB, so they are downloaded repeatedly: raise {SIZE_VARIABLE}"
                )
                has_warned = True
            new_shards = [shard for shard in shards if shard not in use_counts]
            pending.append((batch, shards))
            use_counts.update(shards)
            while len(pending) > 1 and is_too_far_ahead():
                yield pop_batch()
            if new_shards:
                mark_pending_shards(0)
            for shard in new_shards:
                queue_shard(shard)
        while pending:
            yield pop_batch()
