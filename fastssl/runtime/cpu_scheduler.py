"""Time-slices the CPU between runs that together have more threads than the node has cores.

torch's threads spin-wait for each other, so two runs that preempt each other's threads are over ten times
slower than one. Using fewer threads would make the rounding, and so the result, depend on the load.

A lock is a name in Linux's abstract socket namespace, which is released when its process exits.
"""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

NAMESPACE = "fastssl"
MIN_TIME_SLICE_SECONDS = 0.5
# A slice lasts nearly as long as the previous run's, so that a run with slow steps gets no more than an equal share.
PREVIOUS_SLICE_FRACTION = 0.8
POLL_SECONDS = 0.002
# A suspended run never ends its slice. The others then continue without locks, and retry later.
TIMEOUT_SECONDS = 30
RETRY_AFTER_SECONDS = 600


class _CoreLocks:
    def __init__(self) -> None:
        self.sockets: dict[str, socket.socket] = {}

    def try_acquire(self, names: list[str], count: int) -> bool:
        """Lock free `names` until `count` are held, and return whether they are."""
        for name in names:
            if len(self.sockets) < count and name not in self.sockets:
                lock = socket.socket(socket.AF_UNIX)
                try:
                    lock.bind(f"\0{NAMESPACE}/{name}")
                    self.sockets[name] = lock
                except OSError:
                    lock.close()
        return len(self.sockets) == count

    def release_all(self) -> None:
        while self.sockets:
            self.sockets.popitem()[1].close()


class _CpuScheduler:
    def __init__(self) -> None:
        self.cores = [f"core/{index}" for index in sorted(os.sched_getaffinity(0))]
        self.core_locks = _CoreLocks()
        self.slice_end_time = 0.0
        self.retry_after = 0.0

    def acquire_time_slice(self, is_cancelled: Callable[[], bool]) -> None:
        """Wait for the cores. The holder of the queue lock is next, so a run cannot take two slices in a row."""
        self.core_locks.release_all()
        start_time = time.monotonic()
        deadline = start_time + TIMEOUT_SECONDS * (start_time >= self.retry_after)

        def poll_locks(locks: _CoreLocks, names: list[str], count: int) -> bool:
            while not locks.try_acquire(names, count):
                if time.monotonic() >= deadline or is_cancelled():
                    return False
                time.sleep(POLL_SECONDS)
            return True

        queue_lock = _CoreLocks()
        try:
            is_next = poll_locks(queue_lock, [f"queue/{self.cores[0]}"], 1)
            queue_time = time.monotonic()
            acquired = is_next and poll_locks(
                self.core_locks, self.cores, min(torch.get_num_threads(), len(self.cores))
            )
        finally:
            queue_lock.release_all()
        now = time.monotonic()
        if acquired:
            self.retry_after = 0.0
        elif start_time >= self.retry_after:
            self.retry_after = now + RETRY_AFTER_SECONDS
        self.slice_end_time = now + max(MIN_TIME_SLICE_SECONDS, PREVIOUS_SLICE_FRACTION * (now - queue_time) * acquired)


_current_scheduler: ContextVar[_CpuScheduler | None] = ContextVar("cpu_scheduler", default=None)


@contextmanager
def enable_cpu_time_slicing(device: torch.device, world_size: int = 1) -> Iterator[None]:
    """Enable `wait_for_time_slice`, except in a distributed run, whose ranks also wait for each other."""
    if device.type != "cpu" or world_size > 1 or sys.platform != "linux" or _current_scheduler.get():
        yield
        return
    scheduler = _CpuScheduler()
    token = _current_scheduler.set(scheduler)
    try:
        yield
    finally:
        _current_scheduler.reset(token)
        scheduler.core_locks.release_all()


def wait_for_time_slice(is_cancelled: Callable[[], bool] = lambda: False) -> None:
    """Call between steps or batches. Returns at once during this run's slice, or if no other run is active."""
    scheduler = _current_scheduler.get()
    if scheduler and time.monotonic() >= scheduler.slice_end_time:
        scheduler.acquire_time_slice(is_cancelled)
