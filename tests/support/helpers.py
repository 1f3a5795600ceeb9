import csv
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file


def make_flags(**options):
    arguments = []
    for key, value in options.items():
        arguments += [f"--{key.replace('_', '-')}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return arguments


def make_train_command(**options):
    return [sys.executable, "-m", "fastssl", "train", *make_flags(**options)]


def run_command(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def load_run_weights(run):
    return load_file(run / "backbone.safetensors")


def run_steps(trainer, start, stop):
    """Return the loss of each step from `start` to `stop`, exclusive."""
    batches = trainer.iter_batches(start, stop)
    return [trainer.train_step(index, batches).losses["loss"].item() for index in range(start, stop)]


@contextmanager
def fail_at_step(step):
    """Expect training inside this context to raise when it reaches `step`."""
    from fastssl.engine.step import TrainStep

    copy_inputs = TrainStep.copy_inputs
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            TrainStep,
            "copy_inputs",
            lambda self, index, batch: copy_inputs(self, index, batch) if index < step else 1 / 0,
        )
        yield


def assert_same_weights(run, other):
    torch.testing.assert_close(load_run_weights(run), load_run_weights(other), atol=0, rtol=0)


def wait_for_step(run, step, process):
    path, deadline = run / "metrics.jsonl", time.monotonic() + 120
    while not (path.exists() and path.read_text().count("\n") >= step):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
