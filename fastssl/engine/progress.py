"""The progress line. Its estimates use wall time, so they include logging, checkpoints and other processes."""

import math
import time
from collections import deque
from datetime import timedelta

from rich.progress import BarColumn, TextColumn

from fastssl.engine.schedule import Schedule
from fastssl_pipelines.utils.terminal import create_progress_bar, is_progress_enabled, logger

REFRESH_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 15  # between progress lines, when the output is not a terminal
# Throughput is averaged over this fraction of the elapsed time, so that the window spans periodic work.
WINDOW_FRACTION = 0.2
MIN_WINDOW_SECONDS = 30
ETA_DELAY_SECONDS = 2  # of measured steps, before the expected duration is logged
DAY_SECONDS = 86_400
LONG_RUN_SECONDS = DAY_SECONDS / 8


def _format_duration(seconds: float) -> str:
    return f"{seconds / DAY_SECONDS:,.1f} days" if seconds > DAY_SECONDS else str(timedelta(seconds=round(seconds)))


def _format_rounded_duration(seconds: float) -> str:
    units = {"days": DAY_SECONDS, "hours": 3600, "minutes": 60}
    unit = next((name for name, unit_seconds in units.items() if seconds >= 2 * unit_seconds), "seconds")
    return f"{max(2, seconds / units.get(unit, 1)):,.0f} {unit}"


class ProgressDisplay:
    def __init__(self, schedule: Schedule, batch_size: int, start_step: int, shorter_run_flags: str) -> None:
        """`shorter_run_flags` are suggested if the run will take hours."""
        self.schedule = schedule
        self.batch_size = batch_size
        self.shorter_run_flags = shorter_run_flags
        self.refresh_time = self.log_time = -math.inf
        self.has_logged_eta = False
        columns = BarColumn(16), TextColumn("{task.description}", markup=False)
        self.bar = create_progress_bar(*columns, refresh_per_second=1 / REFRESH_SECONDS)
        self.task = self.bar.add_task("starting", total=schedule.step_count, completed=start_step)
        self.reset_throughput(start_step)

    def reset_throughput(self, step: int) -> None:
        self.start_time = time.monotonic()
        self.window = deque([(step, self.start_time)])

    def is_refresh_due(self, step: int) -> bool:
        return time.monotonic() - self.refresh_time > REFRESH_SECONDS or step == self.schedule.step_count

    def refresh_line(self, step: int, status: str) -> None:
        """Show `status`, the throughput and the remaining time after `step` steps."""
        self.refresh_time = now = time.monotonic()
        self.window.append((step, now))
        while now - self.window[1][1] > max(MIN_WINDOW_SECONDS, WINDOW_FRACTION * (now - self.start_time)):
            self.window.popleft()
        first_step, first_time = self.window[0]
        images_per_second = (step - first_step) * self.batch_size / (now - first_time)
        first_work, remaining_work = map(self.schedule.estimate_remaining_work, (first_step, step))
        eta_seconds = remaining_work * (now - first_time) / (first_work - remaining_work)
        step_count = self.schedule.step_count
        speed = f"{images_per_second:,.0f} images/s  {_format_duration(eta_seconds)} left"
        line = f"{step:,}/{step_count:,}  {status}  {speed}"
        self.bar.update(self.task, completed=step, description=line)
        if not is_progress_enabled() and (step == step_count or now - self.log_time > LOG_INTERVAL_SECONDS):
            self.log_time = now
            logger.info(line)
        is_eta_reliable = now - self.start_time >= ETA_DELAY_SECONDS or eta_seconds > DAY_SECONDS
        if is_eta_reliable and not self.has_logged_eta and step < step_count:
            self.has_logged_eta = True
            hint = f". For a shorter run, pass {self.shorter_run_flags}" if eta_seconds > LONG_RUN_SECONDS else ""
            logger.info(f"Training will take about {_format_rounded_duration(eta_seconds)}{hint}")
