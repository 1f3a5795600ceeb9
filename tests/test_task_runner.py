import sys
import time

import pytest

from task_runner import Task, TaskRunner
from timing import ResultStore

pytestmark = pytest.mark.slow


def make_task(name, code, estimated_seconds=0, writes_rows=False):
    return Task(name, [sys.executable, "-S", "-c", code], estimated_seconds, writes_rows)


def run_tasks(path, tasks, seconds=60):
    runner = TaskRunner(ResultStore(path), seconds, {}, "abc")
    runner.run_tasks(tasks)
    return runner.deferred_names, {row["key"]["task"]: row["result"] for row in ResultStore(path).record["rows"]}


def test_a_second_invocation_runs_only_the_tasks_without_a_result(tmp_path):
    calls, marker = tmp_path / "calls", tmp_path / "marker"
    record_call = f"open({str(calls)!r}, 'a').write('x')"
    write_rows = """import sys; open(sys.argv[-1], 'w').write('{"rows": [{"ms": 2}]}')"""
    tasks = [
        make_task("passes", f"{record_call}; {write_rows}", writes_rows=True),
        make_task("fails", f"{record_call}; raise ValueError('cause')"),
        make_task("waits", f"import os, time\nwhile not os.path.exists({str(marker)!r}): time.sleep(0.01)"),
    ]
    deferred_names, results = run_tasks(tmp_path / "out.json", tasks, seconds=3)
    assert deferred_names == ["waits"] and list(results) == ["passes", "fails"]
    assert results["passes"]["rows"] == [{"ms": 2}]
    assert results["fails"]["outcome"] == "failed" and "ValueError: cause" in results["fails"]["log"]
    marker.touch()
    deferred_names, results = run_tasks(tmp_path / "out.json", tasks)
    assert not deferred_names and results["waits"]["outcome"] == "passed" and calls.read_text() == "xx"


def test_a_task_that_does_not_fit_is_deferred_without_starting(tmp_path):
    runner = TaskRunner(ResultStore(tmp_path / "out.json"), 100, {}, "abc")
    runner.deadline = time.monotonic() + 30
    runner.run_tasks([make_task("long", f"open({str(tmp_path / 'started')!r}, 'w')", 40), make_task("short", "", 1)])
    assert runner.deferred_names == ["long"] and not (tmp_path / "started").exists()
    assert runner.store.get_result({"task": "short"})["outcome"] == "passed"
