"""Lets the ranks agree on flags, such as a stop signal, without a collective in every step."""

import time
from collections.abc import Sequence

from fastssl.runtime.distributed import DistributedContext

POLL_SECONDS = 0.5
MAX_POLL_STEPS = 100  # bounds the delay if steps suddenly become slower


class FlagPoller:
    """All-reduces flags about every POLL_SECONDS. Each all-reduce also fixes the step of the next one on all ranks."""

    def __init__(self, distributed: DistributedContext) -> None:
        self.distributed = distributed
        self._interval = self._remaining_steps = 1
        self._poll_time = time.monotonic()

    def poll_flags(self, *flags: int) -> Sequence[int]:
        """Call after every step. Return each flag's maximum over the ranks, or zeros if this step has no poll."""
        if self.distributed.world_size == 1:
            return flags
        self._remaining_steps -= 1
        if self._remaining_steps:
            return [0] * len(flags)
        microseconds = 1 + int(1e6 * (time.monotonic() - self._poll_time))
        microseconds, *maxima = self.distributed.all_reduce_max(microseconds, *flags)
        # The host enqueues its first steps faster than a GPU runs them, so the interval at most doubles.
        target_interval = int(self._interval * POLL_SECONDS * 1e6 / microseconds)
        self._interval = self._remaining_steps = max(1, min(target_interval, 2 * self._interval, MAX_POLL_STEPS))
        self._poll_time = time.monotonic()
        return maxima
