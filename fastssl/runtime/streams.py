"""Runs independent tasks concurrently on CUDA streams."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

SIDE_STREAM_COUNT = 16  # torch reuses streams beyond its pool of 32


@cache
def get_stream(device: int, index: int) -> torch.cuda.Stream:
    """Return a cached stream. Index 0 is reserved for graph capture."""
    return torch.cuda.Stream(device)


@contextmanager
def fork_streams(device: torch.device, count: int) -> Iterator[Sequence[torch.cuda.Stream | None]]:
    """Yield `count` streams that follow the current one, which waits for them on exit. A CPU has None for each."""
    if device.type != "cuda":
        yield [None] * count
        return
    main_stream = torch.cuda.current_stream()
    side_streams = [get_stream(main_stream.device.index, 1 + index % SIDE_STREAM_COUNT) for index in range(count)]
    for stream in side_streams:
        stream.wait_stream(main_stream)
    yield side_streams
    for stream in side_streams:
        main_stream.wait_stream(stream)


def run_on_streams(device: torch.device, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run the tasks and return their results. The first stays on the current stream, which waits for the rest."""
    if device.type != "cuda":
        return [task() for task in tasks]
    results = []
    with fork_streams(device, len(tasks) - 1) as side_streams:
        for stream, task in zip(side_streams, tasks[1:], strict=True):
            with torch.cuda.stream(stream):
                results.append(task())
        return [tasks[0](), *results]
