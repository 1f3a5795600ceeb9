"""Runs commands within a time limit, and saves each result, so that the next invocation runs only the rest."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from timing import ResultStore, Row

ROOT = Path(__file__).parents[1]
LOG_TAIL_LENGTH = 4000


class Task(NamedTuple):
    name: str
    command: Sequence[str]
    estimated_seconds: float
    writes_rows: bool = False  # whether the command takes --json, and writes a record of `rows` there


class TaskRunner:
    """A failure is a result too, so it is not repeated until its row is deleted. A timeout is not a result."""

    def __init__(self, store: ResultStore, seconds: float, environment: dict[str, str], commit: str) -> None:
        self.store = store
        self.time_limit = seconds
        self.deadline = time.monotonic() + seconds
        self.environment = environment
        self.commit = commit
        self.deferred_names: list[str] = []

    def _run_task(self, task: Task, environment: dict[str, str]) -> Row | None:
        """Return None if `task` does not finish before the deadline."""
        start_time = time.monotonic()
        if start_time + min(task.estimated_seconds, self.time_limit / 2) > self.deadline:
            return None
        with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w+", errors="replace") as log:
            rows_path = Path(directory, "rows.json")
            command = [*task.command, *["--json", str(rows_path)] * task.writes_rows]
            environment = os.environ | self.environment | environment
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
            try:
                has_failed = process.wait(self.deadline - start_time) != 0
            except subprocess.TimeoutExpired:
                return None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            output = log.read()
            return {
                "outcome": "failed" if has_failed else "passed",
                "seconds": round(time.monotonic() - start_time),
                "commit": self.commit,
                "log": output[-LOG_TAIL_LENGTH:] if has_failed else output.strip().rpartition("\n")[2],
                "rows": json.loads(rows_path.read_text())["rows"] if rows_path.exists() else [],
            }

    def run_tasks(self, tasks: Sequence[Task], worker_count: int = 1, **environment: str) -> None:
        """Run those of `tasks` that have no result yet, in order, and `worker_count` at a time."""
        pending = [task for task in tasks if self.store.get_result({"task": task.name}) is None]
        with ThreadPoolExecutor(worker_count) as pool:
            futures = {pool.submit(self._run_task, task, environment): task.name for task in pending}
            try:
                for future in as_completed(futures):
                    if result := future.result():
                        self.store.save_result({"task": futures[future]}, result)
                    else:
                        self.deferred_names.append(futures[future])
                        print(f"Deferred to the next invocation: {futures[future]}", file=sys.stderr)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
