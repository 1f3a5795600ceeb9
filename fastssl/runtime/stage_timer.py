"""Times the stages of a step."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastssl.runtime import torch_internals

QUEUE_DELAY_CYCLES = 60_000_000  # about 30 ms, which is longer than the host takes to enqueue a stage


class StageTimer:
    """Records each stage's duration in every step. On a GPU it synchronises, so stages do not overlap."""

    def __init__(self, device: torch.device) -> None:
        self.is_cuda = device.type == "cuda"
        self.seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def time_stage(self, name: str, on_host: bool = False) -> Iterator[None]:
        with torch.profiler.record_function(name):
            if on_host or not self.is_cuda:
                start_time = time.perf_counter()
                yield
                self.seconds[name].append(time.perf_counter() - start_time)
                return
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch_internals.block_gpu_stream(QUEUE_DELAY_CYCLES)  # kernels then run back to back, as in a graph replay
            start.record()
            yield
            end.record()
            end.synchronize()
            self.seconds[name].append(start.elapsed_time(end) / 1000)

    def compute_medians(self) -> dict[str, float]:
        """Return each stage's median in seconds. The first of several steps is excluded, as it allocates memory."""
        return {name: statistics.median(times[1:] or times) for name, times in self.seconds.items()}
