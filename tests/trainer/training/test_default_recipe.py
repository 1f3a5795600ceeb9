"""The default recipe fits itself to the backbone, the images and the time."""

import math
import types
from pathlib import Path

import pytest
from torch import nn

import fastssl
from fastssl.config.recipes import load_recipe
from fastssl.engine.schedule import Schedule
from fastssl.engine.step import TrainStep
from fastssl.runs.run_directory import RunDirectory
from fastssl.training import time_budget, train
from fastssl_pipelines.utils.errors import UsageError
from support.helpers import assert_same_weights


def plan_run(images, image_size, ranks=1, **flags):
    config = load_recipe(**flags).resolve_defaults(image_size).fit_batch_size(images, ranks)
    return config, Schedule(config, images)


@pytest.mark.parametrize(
    ("images", "image_size", "batch_size", "epochs"),
    [(50_000, 32, 512, 60), (2_000, 256, 64, 97), (1_000_000, 256, 128, 60), (300, 64, 32, 333)],
)
def test_the_batch_and_the_length_suit_the_images(images, image_size, batch_size, epochs):
    config, schedule = plan_run(images, image_size)
    assert (config.schedule.batch_size, round(schedule.step_count / schedule.steps_per_epoch)) == (batch_size, epochs)


def test_explicit_batch_size_is_kept_and_a_fitted_one_splits_into_pairs():
    assert plan_run(2_000, 256, batch_size=512)[0].schedule.batch_size == 512
    assert plan_run(50_000, 32, ranks=3)[0].schedule.batch_size == 510


def test_a_longer_run_has_a_lower_lr():
    peaks = [plan_run(50_000, 32, max_steps=steps)[1].peak_lr for steps in (100, 6_000, 24_000)]
    assert peaks == pytest.approx([0.035, 0.035, 0.0175])


def test_a_recipe_file_starts_from_byol_unless_it_names_a_base():
    Path("own.toml").write_text("seed = 3")
    assert load_recipe("own.toml") == load_recipe("byol", seed=3) and load_recipe("byol").optimizer.optimiser == "lars"
    Path("own.toml").write_text('base = "default"\nseed = 3')
    assert load_recipe("own.toml") == load_recipe(seed=3)
    Path("own.toml").write_text('base = "best"')
    with pytest.raises(UsageError, match="cannot be 'best'"):
        load_recipe("own.toml")


def test_a_lars_lr_is_rejected_for_muon(tiny):
    with pytest.raises(UsageError, match="--recipe byol"):
        fastssl.train(**tiny, lr=1)


def test_a_fixed_size_backbone_trains_at_full_size_unless_scales_are_set(tiny):
    options = tiny | {"backbone": nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 8)), "max_steps": 3}
    config = RunDirectory(fastssl.train(**options, out="run")).load_spec().config
    assert config.views.scales == (1,) and not config.geometry.turn_weight
    fastssl.train(**options, out="run")
    with pytest.raises(UsageError, match="for 8 px views"):
        fastssl.train(**options, scales=[0.5, 1])


@pytest.fixture
def clock(monkeypatch):
    """Only steps take time: a second at 16 px, and a quarter at 8."""
    clock, copy_inputs = types.SimpleNamespace(now=0.0), TrainStep.copy_inputs

    def copy_inputs_and_advance_clock(step, step_index, batch):
        clock.now += (step.schedule.get_view_size(step_index) / 16) ** 2
        copy_inputs(step, step_index, batch)

    for module in (time_budget, train):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(TrainStep, "copy_inputs", copy_inputs_and_advance_clock)
    return clock


def test_minutes_fits_the_whole_run_and_records_its_steps(tiny_without_rotation, clock):
    options = tiny_without_rotation | {"max_steps": None, "scales": [0.5, 0.5, 0.5, 1]}
    run = fastssl.train(**options, minutes=0.25, out="run")
    assert math.isclose(clock.now, 15, abs_tol=1)
    steps = RunDirectory(run).load_spec().step_count
    assert_same_weights(run, fastssl.train(**options | {"max_steps": steps}))
    assert load_recipe(run / "config.toml").schedule.max_steps == steps
    for minutes in (0.25, "0.25"):  # the command line passes a string
        fastssl.train(**options, minutes=minutes, out="run")
    with pytest.raises(UsageError, match=r"--minutes was 0\.25"):
        fastssl.train(**options, minutes=1, out="run")
