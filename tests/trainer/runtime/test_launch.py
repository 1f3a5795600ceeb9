"""`launch_workers`, with a shell script in place of the Python workers."""

import json
import logging
import os
import signal
import sys
from pathlib import Path

import pytest

from fastssl.training.launch import launch_workers

OPTIONS = {"device": "cpu", "out": "run-$$-${local_rank}"}


@pytest.fixture
def set_worker_script(tmp_path, monkeypatch):
    def write_script(script):
        path = tmp_path / "worker.sh"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(path))

    return write_script


def test_workers_receive_the_options_and_the_caller_keeps_its_state(set_worker_script, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    set_worker_script('printf "%s\\n" "$WORLD_SIZE" "$OMP_NUM_THREADS" "$4" > "rank$RANK"')
    handler = signal.getsignal(signal.SIGINT)
    launch_workers(OPTIONS, 2)
    for rank in range(2):
        world_size, thread_count, argument = Path(f"rank{rank}").read_text().splitlines()
        assert world_size == "2" and int(thread_count) >= 1
        assert json.loads(argument.removeprefix("--as-json=")) == OPTIONS
    assert signal.getsignal(signal.SIGINT) is handler and "OMP_NUM_THREADS" not in os.environ
    assert logging.root.manager.disable == logging.NOTSET


@pytest.mark.slow
@pytest.mark.parametrize(("failure", "status"), [("exit 2", 2), ("kill -KILL $$", 128 + signal.SIGKILL)])
def test_the_first_failure_sets_the_exit_status_and_the_launcher_is_silent(set_worker_script, capfd, failure, status):
    set_worker_script(f'if [ "$RANK" = 1 ]; then {failure}; fi; exec sleep 60')
    with pytest.raises(SystemExit) as exit_info:
        launch_workers(OPTIONS, 2)
    assert exit_info.value.code == status and capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["INT", "TERM", "USR1"])
def test_a_stop_signal_is_forwarded_and_the_workers_have_time_to_save(set_worker_script, name):
    set_worker_script(f"""
trap 'sleep 0.2; touch "saved$RANK"; exit 1' {name}
touch "ready$RANK"
if [ "$RANK" = 0 ]; then until [ -e ready1 ]; do sleep 0.05; done; sleep 0.2; kill -{name} $PPID; fi
while :; do sleep 0.05; done
""")
    with pytest.raises(SystemExit) as exit_info:
        launch_workers(OPTIONS, 2)
    assert exit_info.value.code == 128 + signal.Signals[f"SIG{name}"]
    assert Path("saved0").exists() and Path("saved1").exists()
