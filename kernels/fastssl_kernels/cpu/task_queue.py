"""Work stealing for prange loops, whose equal shares leave a thread idle when the cores differ in speed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types

from .jit import compile_serial, intrinsic
from .simd import CACHE_LINE, Lowering

NEXT_TASK, STOP = 0, 1  # the columns of a queue, which has a row for each thread's share


@intrinsic
def _increment_atomically(_: Any, array: Any, index: Any) -> Lowering:
    """Increment an element of a flat int64 array, and return its previous value."""

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        return builder.atomic_rmw("add", address, values[1].type(1), "monotonic")

    return types.int64(array, types.int64), emit_code


@compile_serial
def create_task_queue(task_count: int, thread_count: int) -> np.ndarray:
    queue = np.empty((thread_count, CACHE_LINE), np.int64)  # the padding avoids false sharing
    for thread in range(thread_count):
        queue[thread, NEXT_TASK] = thread * task_count // thread_count
        queue[thread, STOP] = (thread + 1) * task_count // thread_count
    return queue


@compile_serial
def iter_tasks(queue: np.ndarray, thread: int) -> Iterator[int]:
    """Yield the task indices of the share of `thread`, then those that remain of the other shares."""
    for offset in range(len(queue)):
        owner = (np.int64(thread) + offset) % len(queue)
        while queue[owner, NEXT_TASK] < queue[owner, STOP]:
            task = _increment_atomically(queue, owner * CACHE_LINE + NEXT_TASK)
            if task < queue[owner, STOP]:
                yield task
