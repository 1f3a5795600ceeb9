"""Lets code that runs on rank 0 divide a list among the other ranks, which wait in `serve_rank_pool`.

Outside `open_rank_pool`, a pool has only the calling process, and torch is not imported.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from fastssl_pipelines.utils.errors import StorageError, UsageError

_world_size = ContextVar("world_size", default=1)


def _run_request(function: Callable[[Any], Any] | None, items_by_rank: list[list[Any]] | None) -> list[Any] | None:
    """Call rank 0's `function` on each rank's items. Return each rank's results or error, or None for no function."""
    from torch import distributed

    is_main_process, request, local_items = items_by_rank is not None, [function], [list[Any]()]
    distributed.broadcast_object_list(request, 0)
    if not (function := function or request[0]):
        return None
    distributed.scatter_object_list(local_items, items_by_rank, 0)
    results: list[Any] | Exception
    try:
        results = list(map(function, local_items[0]))
    except (UsageError, StorageError, OSError) as error:
        results = error
    gathered: list[Any] = [None] * distributed.get_world_size() if is_main_process else []
    distributed.gather_object(results, gathered or None, 0)
    return gathered


@contextmanager
def open_rank_pool(world_size: int) -> Iterator[None]:
    """Make all ranks available to `get_rank_pool` on rank 0. They are released unless the context raises."""
    token = _world_size.set(world_size)
    try:
        yield
    finally:
        _world_size.reset(token)
    _run_request(None, [])


def serve_rank_pool() -> None:
    """Run the requests of rank 0 until it leaves `open_rank_pool`."""
    while _run_request(None, None) is not None:
        pass


class RankPool(NamedTuple):
    ranks: tuple[int, ...] = (0,)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def map_items[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return the results in order. Item i runs on `ranks[i % size]`, so the arguments must be picklable."""
        if self.size == 1:
            return list(map(function, items))
        items_by_rank: list[list[Item]] = [[] for _ in range(_world_size.get())]
        for index, rank in enumerate(self.ranks):
            items_by_rank[rank] += items[index :: self.size]
        gathered = _run_request(function, items_by_rank) or []
        if error := next((results for results in gathered if isinstance(results, Exception)), None):
            raise error
        return [gathered[self.ranks[index % self.size]][index // self.size] for index in range(len(items))]


def get_rank_pool() -> RankPool:
    return RankPool(tuple(range(_world_size.get())))
