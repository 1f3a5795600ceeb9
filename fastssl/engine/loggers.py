"""Dispatch metrics to the trackers and the user's callback. A failure in any of them does not stop the run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from queue import SimpleQueue
from threading import Thread
from typing import Self

from fastssl.config.train_config import TrainConfig
from fastssl.engine.trackers import TRACKERS, MetricsRow
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.utils.errors import UsageError, get_first_line
from fastssl_pipelines.utils.terminal import logger

MetricsCallback = Callable[[MetricsRow], object]
CLOSE_TIMEOUT_SECONDS = 60


def check_loggers(config: TrainConfig, callback: MetricsCallback | None) -> None:
    """Raise UsageError if an enabled tracker is not installed, or if `callback` cannot be called."""
    for name in filter(config.get_option, TRACKERS):
        # A log directory named after the tracker imports as a namespace package, which has no origin.
        if not getattr(find_spec(name), "origin", None):
            raise UsageError(f"--{name} is not installed: run `pip install {name}`")
    if callback is not None and not callable(callback):
        raise UsageError(f"callback cannot be {callback!r}: expected a function that takes a dict of metrics")
    if callback is not None and (devices := config.system.devices) > 1:
        raise UsageError(f"callback cannot run in the subprocesses of devices={devices}: remove it and use torchrun")


class MetricsLogger:
    """A context manager that runs each tracker in a thread, because an unreachable server can block for minutes."""

    def __init__(
        self,
        run: RunDirectory,
        config: TrainConfig,
        start_step: int,
        callback: MetricsCallback | None,
        is_main_process: bool,
    ) -> None:
        """`start_step` is the step count of the resumed checkpoint. Only the main process opens trackers."""
        self.callback = callback
        self.succeeded = False
        self.failed_names: set[str] = set()
        names = [name for name in TRACKERS if is_main_process and config.get_option(name)]
        self.queues = {name: SimpleQueue[MetricsRow | None]() for name in names}
        self.threads = {
            name: Thread(target=self._run_tracker, args=(name, run, config, start_step), daemon=True) for name in names
        }

    @contextmanager
    def _suppress_errors(self, name: str) -> Iterator[None]:
        """Log the first error of each `name`, and ignore the later ones."""
        try:
            yield
        except Exception as error:
            if name not in self.failed_names:
                self.failed_names.add(name)
                reason = f"{type(error).__name__}: {get_first_line(error)}"
                logger.warning(f"{name} failed ({reason}). metrics.jsonl is complete")

    def _run_tracker(self, name: str, run: RunDirectory, config: TrainConfig, start_step: int) -> None:
        with self._suppress_errors(f"--{name}"):
            tracker = TRACKERS[name](run, config, start_step)
            for row in iter(self.queues[name].get, None):
                with self._suppress_errors(f"--{name}"):
                    tracker.log_metrics(row)
            tracker.close(self.succeeded)

    def __enter__(self) -> Self:
        for thread in self.threads.values():
            thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.succeeded = error_type is None
        for queue in self.queues.values():
            queue.put(None)
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        for name, thread in self.threads.items():
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                logger.warning(f"--{name} timed out after {CLOSE_TIMEOUT_SECONDS} s. metrics.jsonl is complete")

    def log_to_trackers(self, row: MetricsRow) -> None:
        for queue in self.queues.values():
            queue.put(dict(row))

    def log_metrics(self, row: MetricsRow) -> None:
        """Send a copy of `row` to each tracker and to the callback."""
        self.log_to_trackers(row)
        if self.callback is not None:
            with self._suppress_errors("The callback"):
                self.callback(dict(row))
