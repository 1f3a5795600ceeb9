import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def get_core_count() -> int:
    """Return the available cores, divided among the ranks on this node."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def map_in_threads[In, Out](
    function: Callable[[In], Out], items: Iterable[In], worker_count: int, prefetch_count: int
) -> Iterator[Out]:
    """Yield the results of `function` in input order, computing at most `prefetch_count` of them in advance."""
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Out]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
