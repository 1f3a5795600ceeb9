"""Times implementations in interleaved rounds, so that background load affects all of them equally."""

import gc
import itertools
import json
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastssl.runtime import hardware
from fastssl_pipelines.utils.atomic import atomic_write

CPU = torch.device("cpu")
Row = dict[str, Any]


class Implementation(NamedTuple):
    call: Callable[[], object]
    warmup_calls: int = 1
    prefetch_count: int = 0  # the calls that background workers complete between rounds


class Benchmark(NamedTuple):
    device: torch.device
    rounds: int
    seconds: float  # the minimum duration of a round
    drain: bool  # whether to consume prefetched results before a round is timed
    only: Collection[str] = ()  # the implementations to time; all if empty

    def read_clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def time_calls(self, call: Callable[[], object], repeats: int) -> float:
        start_time = self.read_clock()
        for _ in range(repeats):
            call()
        return self.read_clock() - start_time

    def _warm_up(self, implementation: Implementation) -> tuple[float, float]:
        """Return the warm-up time in seconds, and the peak increase of tensor memory in MiB."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            seconds = self.time_calls(implementation.call, implementation.warmup_calls)
            return seconds, (torch.cuda.max_memory_allocated() - before) / 2**20
        seconds = self.time_calls(implementation.call, implementation.warmup_calls)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            implementation.call()
        changes = sorted((event.start_ns(), event.nbytes()) for event in profile.kineto_results.events())
        return seconds, max(itertools.accumulate(size for _, size in changes), default=0) / 2**20

    def _time_round(self, implementation: Implementation, repeats: int) -> float:
        """Return the mean seconds per call."""
        drain_count = implementation.prefetch_count * self.drain
        self.time_calls(implementation.call, drain_count)
        seconds = self.time_calls(implementation.call, count := max(repeats, drain_count)) / count
        time.sleep(2 if implementation.prefetch_count else 0)  # let the workers become idle
        return seconds

    def compare_speed(
        self, case: str, implementations: dict[str, Implementation], work: float, unit: str
    ) -> Iterator[Row]:
        """Yield a row for each implementation, relative to the first. One call processes `work` of `unit`."""
        warmups, repeats = {}, {}
        for name, implementation in implementations.items():
            if self.only and name not in self.only:
                continue
            try:
                warmups[name] = self._warm_up(implementation)
                repeats[name] = math.ceil(self.seconds / self._time_round(implementation, 1))
            except Exception as error:  # the other implementations are still timed
                yield {"case": case, "contender": name, "error": repr(error)[:300]}
        # After a DataLoader forks, the next write to each heap page faults. An untimed call absorbs that cost.
        has_workers = any(implementation.prefetch_count for implementation in implementations.values())
        for name in repeats:
            if has_workers and not implementations[name].prefetch_count:
                self.time_calls(implementations[name].call, 1)
        samples: dict[str, list[float]] = {name: [] for name in repeats}
        for _, name in itertools.product(range(self.rounds), repeats):
            samples[name].append(self._time_round(implementations[name], repeats[name]))
        medians = {name: statistics.median(times) for name, times in samples.items()}
        for name, median in medians.items():
            yield {
                "case": case,
                "contender": name,
                "ms": 1000 * median,
                "spread": (max(samples[name]) - min(samples[name])) / median,
                "rate": work / median,
                "unit": unit,
                "relative_time": median / next(iter(medians.values())),
                "warm_up_s": warmups[name][0],
                "peak_mib": warmups[name][1],
            }


def format_row(row: Row) -> str:
    start = f"{row['case']:<52}{row['contender']:<30}"
    if "error" in row:
        return f"{start}FAILED {row['error']}"
    if "share" in row:
        return f"{start}{row['ms']:10.3f} ms {row['share']:6.1%}"
    if "rate" not in row:
        return f"{start}{row['value']:10.2f} {row['unit']}"
    timing = f"{row['ms']:10.3f} ms ±{row['spread'] / 2:4.0%} {row['relative_time']:7.2f}x"
    cost = f"{row['peak_mib']:7.0f} MiB, warm in {row['warm_up_s']:.1f} s"
    return f"{start}{timing} {row['rate']:12,.0f} {row['unit']:<9}{cost}"


def run_timed(command: list[str | Path]) -> Row:
    """Run `command`, and return its wall time and CPU time, including child processes."""
    before = os.times()
    subprocess.run(command, check=True)
    after = os.times()
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return {"seconds": round(after.elapsed - before.elapsed), "cpu_seconds": round(cpu_seconds)}


def format_record(record: dict[str, Any]) -> str:
    """Serialise `record` as JSON, with one line for each row."""
    rows = ",\n".join(f"  {json.dumps(row)}" for row in record["rows"])
    rest = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in record.items() if key != "rows")
    return f'{{\n{rest} "rows": [\n{rows}\n ]\n}}\n'


class ResultStore:
    """The measurements in a JSON file, each under the key that determines it."""

    def __init__(self, path: Path, device: torch.device = CPU) -> None:
        self.path = path
        environment = hardware.describe_environment(device)
        self.record: Row = json.loads(path.read_text()) if path.exists() else {"environment": environment, "rows": []}
        if (stored := self.record["environment"]) != environment:
            raise SystemExit(f"--out {path} was measured on {stored}, expected {environment}: choose another file")

    def get_result(self, key: Row) -> Row | None:
        key = json.loads(json.dumps(key))
        return next((row["result"] for row in self.record["rows"] if row["key"] == key), None)

    def save_result(self, key: Row, result: Row) -> None:
        self.record["rows"].append({"key": json.loads(json.dumps(key)), "result": result})
        print(self.record["rows"][-1], flush=True)
        with atomic_write(self.path) as temporary_path:
            temporary_path.write_text(format_record(self.record))

    def get_or_compute(self, key: Row, compute_result: Callable[[], Row]) -> Row:
        """Return the stored result for `key`, or else call `compute_result` and save its result."""
        if (result := self.get_result(key)) is None:
            self.save_result(key, result := compute_result())
            gc.collect()  # traced networks have reference cycles
        return result


@contextmanager
def record_time() -> Iterator[Row]:
    """Yield a dict that receives the wall time and the CPU time of the block."""
    times: Row = {}
    start_time, cpu_start_time = time.monotonic(), time.process_time()
    yield times
    times |= {"seconds": time.monotonic() - start_time, "cpu_seconds": time.process_time() - cpu_start_time}
