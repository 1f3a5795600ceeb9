import re
import types

import pytest

import fastssl
from fastssl.engine import monitor, progress
from fastssl.engine.step import TrainStep
from support.helpers import read_metrics


@pytest.fixture
def clock(monkeypatch):
    """Time passes only where a test says: a second in each step, to begin with."""
    clock, copy_inputs = types.SimpleNamespace(now=0.0), TrainStep.copy_inputs

    def advance_clock(seconds):
        clock.now += seconds

    clock.advance_clock = advance_clock
    monkeypatch.setattr(monitor, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(progress, "time", monitor.time)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(TrainStep, "copy_inputs", lambda *arguments: (advance_clock(1), copy_inputs(*arguments)))
    return clock


def parse_progress(stderr):
    lines = re.findall(r"^(\d+)/\d+  loss (\S+) .* (\d+) images/s  0:(\d+):(\d+) left", stderr, re.MULTILINE)
    return {int(step): (float(loss), int(speed), 60 * int(m) + int(s)) for step, loss, speed, m, s in lines}


def test_speed_and_time_left_count_the_time_spent_logging(tiny_without_rotation, clock, monkeypatch, capsys):
    rank = monitor.compute_effective_rank
    monkeypatch.setattr(monitor, "compute_effective_rank", lambda features: (clock.advance_clock(3), rank(features))[1])
    run = fastssl.train(**tiny_without_rotation, log_every=1, scales=[1])
    assert [row["images_per_s"] for row in read_metrics(run)[1:]] == [8 / 4] * 11
    assert parse_progress(capsys.readouterr().err)[6][1:] == (8 / 4, 6 * 4)


@pytest.mark.slow
def test_the_progress_line_shows_the_loss_of_its_own_step(tiny_without_rotation, clock, capsys):
    fastssl.train(**tiny_without_rotation, log_every=50)
    shown = {step: loss for step, (loss, *_) in parse_progress(capsys.readouterr().err).items()}
    logged = read_metrics(fastssl.train(**tiny_without_rotation, log_every=1))
    assert shown == {row["step"]: round(row["loss"], 3) for row in logged[2:]}


def test_the_expected_duration_is_logged_once(tiny_without_rotation, clock, capsys):
    fastssl.train(**tiny_without_rotation, scales=[1])
    assert re.findall("will take about (.*)", capsys.readouterr().err) == ["9 seconds"]


@pytest.mark.slow
def test_the_start_message_has_the_training_view_sizes(tiny, capsys):
    fastssl.train("cpu", **tiny, size=32)
    assert "on views of 12 to 20 px (evaluated at 32 px)" in capsys.readouterr().err
