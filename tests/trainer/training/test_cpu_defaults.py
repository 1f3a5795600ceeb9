"""With no --recipe, the network, the batch size and the length of a run suit the device."""

import numpy as np
import pytest
import timm
import torch
from torch import nn

import fastssl
from fastssl import UsageError
from fastssl.config import cpu_defaults, recipes
from fastssl.config.resolution import resolve_new_run
from fastssl.engine.builder import Resources, build_trainer
from fastssl.engine.schedule import Schedule
from fastssl.runs.arguments import TrainArguments, resolve_config
from fastssl.runs.run_directory import RunDirectory
from fastssl.training.cpu_limits import FLOPS_PER_ACTIVATION, count_forward_cost
from fastssl.training.run_spec import build_run_spec
from support.helpers import assert_same_weights, fail_at_step


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """By name: 100 images of 224 px, and 5,000 of 32 px."""
    directory, rng = tmp_path_factory.mktemp("datasets"), np.random.default_rng(0)
    prepared = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTSSL_HOME", str(directory / "home"))
        for name, (image_count, size) in {"photos": (100, 224), "thumbnails": (5000, 32)}.items():
            np.save(directory / f"{name}.npy", rng.integers(256, size=(image_count, size, size, 3), dtype=np.uint8))
            prepared[name] = fastssl.prepare(directory / f"{name}.npy", out=directory / name)
    return prepared


def build_cpu_trainer(dataset, recipe=None, module=None, **flags):
    arguments, resources = TrainArguments.parse(recipe, None, flags), Resources(dataset, torch.device("cpu"))
    return build_trainer(*build_run_spec(arguments, resolve_config(arguments, "cpu"), resources, module, 0), resources)


@pytest.mark.parametrize(
    "flags", [{}, {"branches": 3, "geo": "affine"}, {"backbone": "resnet50"}, {"init": "pretrained"}], ids=str
)
def test_gpu_settings_are_those_of_the_implied_recipe(flags):
    assert cpu_defaults.choose_cpu_defaults(None, flags, "cuda") is None
    assert resolve_new_run(None, flags, "cuda") == recipes.load_recipe(
        "adapt" if "init" in flags else "default", **flags
    )


@pytest.mark.parametrize("recipe", recipes.RECIPE_NAMES)
def test_explicit_recipe_is_unchanged_on_a_cpu(recipe):
    assert cpu_defaults.choose_cpu_defaults(recipe, {}, "cpu") is None
    assert resolve_new_run(recipe, {}, "cpu") == recipes.load_recipe(recipe)


def test_hundred_photos_take_a_short_run_of_the_cpu_recipe(datasets, capsys):
    trainer = build_cpu_trainer(datasets["photos"])
    config = trainer.config
    assert (trainer.spec.recipe, config.model.backbone, config.views.size, config.schedule.batch_size) == (
        "cpu",
        "convnet6r",
        64,
        32,
    )
    assert set(trainer.schedule.view_sizes) == {20}
    assert trainer.spec.step_count == 600
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "No --recipe on a CPU" in line]
    assert all(text in line for text in ("convnet6r", "600 steps", "--minutes", "--recipe default"))


def test_many_images_take_the_cpu_recipe_with_a_budget_of_one(datasets):
    flags = {"branches": 3, "geo": "affine"}
    trainer = build_cpu_trainer(datasets["thumbnails"], **flags)
    expected = recipes.load_recipe("cpu", budget=1, max_size=64, max_side=20, **flags).resolve_defaults(32)
    length_options = {"epochs", "min_steps", "max_steps", "budget"}
    assert trainer.config.to_options(exclude=length_options) == expected.to_options(exclude=length_options)
    assert trainer.spec.step_count == pytest.approx(Schedule(expected, 50_000).step_count, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "backbone", "smallest_view", "max_batch_size", "max_steps"),
    [
        ({"size": 224}, "resnet18", 112, 8, 400),
        ({"backbone": "vit_tiny_patch16_224"}, "vit_tiny_patch16_224", 64, 32, 500),
        ({"method": "dino"}, "convnet6r", 20, 32, 600),
        ({"mix": "cutmix"}, "convnet6r", 20, 32, 600),
        ({"backbone": "convnet6"}, "convnet6", 20, 32, 600),
        ({"size": 32}, "convnet6r", 12, 32, 600),
    ],
    ids=str,
)
def test_flags_win_within_the_limits(datasets, flags, backbone, smallest_view, max_batch_size, max_steps):
    trainer = build_cpu_trainer(datasets["photos"], **flags)
    assert trainer.config.to_options().items() >= (flags | {"backbone": backbone}).items()
    assert min(trainer.schedule.view_sizes) == smallest_view
    assert trainer.config.schedule.batch_size <= max_batch_size and 100 <= trainer.spec.step_count <= max_steps


def test_explicit_length_and_batch_size_are_not_limited(datasets):
    trainer = build_cpu_trainer(datasets["thumbnails"], epochs=1000, batch_size=2500)
    assert (trainer.spec.step_count, trainer.config.schedule.batch_size) == (2000, 2500)
    assert build_cpu_trainer(datasets["thumbnails"], min_steps=5000).spec.step_count == 5000


def test_own_module_is_limited_by_its_cost(datasets):
    module = nn.Sequential(nn.Conv2d(3, 256, 7, padding=3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    trainer = build_cpu_trainer(datasets["photos"], module=module, backbone="module:Sequential")
    assert (trainer.config.views.size, trainer.config.schedule.batch_size) == (
        128,
        8,
    ) and trainer.spec.step_count < 1200


def test_adapting_keeps_its_recipe_up_to_the_flop_limit(datasets, finished_run, monkeypatch, capsys):
    flags = {"backbone": "convnet", "init": str(finished_run)}
    expected = build_cpu_trainer(datasets["thumbnails"], "adapt", **flags).spec
    assert build_cpu_trainer(datasets["thumbnails"], **flags).spec == expected
    assert "No --recipe" not in capsys.readouterr().err
    monkeypatch.setattr(cpu_defaults, "PRETRAINED_MAX_FLOPS", 1e12)
    limited = build_cpu_trainer(datasets["thumbnails"], **flags).spec
    assert limited.step_count < expected.step_count / 2 and "--recipe adapt" in capsys.readouterr().err
    assert limited.config == expected.config.replace(max_steps=limited.step_count)


def test_forward_cost_matches_the_published_figure():
    cost = count_forward_cost(timm.create_model("resnet18"), 224, 3)
    multiply_adds = (cost.flops - FLOPS_PER_ACTIVATION * cost.activation_count) / 2
    assert multiply_adds == pytest.approx(1.81e9, rel=0.01)  # torchvision's figure


@pytest.mark.slow
def test_run_resumes_with_its_own_settings_on_any_device(tiny_data, monkeypatch):
    options = {"data": tiny_data, "device": "cpu", "precision": "fp32", "checkpoint_every": 1}
    monkeypatch.setattr(cpu_defaults, "SCRATCH_MAX_BUDGET", 1e-3)
    monkeypatch.setattr("fastssl.training.cpu_limits.MIN_STEP_COUNT", 1)
    with fail_at_step(2):
        fastssl.train(**options, out="run")
    monkeypatch.setattr(cpu_defaults, "SCRATCH_MAX_BUDGET", 1)
    spec = RunDirectory("run").load_spec()
    assert (spec.recipe, spec.step_count) == ("cpu", 10)
    assert resolve_config(TrainArguments.parse(None, "run", options), "cuda").to_options() == spec.config.to_options()
    assert_same_weights(fastssl.train(**options, out="run"), fastssl.train("run/config.toml"))


def test_unknown_device_rejects_only_what_every_device_rejects():
    assert resolve_new_run(None, {"simclr_views": 3}).objective.simclr_views == 3
    with pytest.raises(UsageError, match="--simclr-views does nothing in BYOL"):
        resolve_new_run(None, {"simclr_views": 3, "device": "cuda"})
    with pytest.raises(UsageError, match="--weight-decay does nothing"):
        resolve_new_run(None, {"weight_decay": 0.1})


@pytest.mark.parametrize(
    ("flags", "device_type", "expected"),
    [
        ({"init": "pretrained"}, "cpu", (8, 4)),
        ({"init": "pretrained"}, "cuda", (32, 4)),
        ({"init": "pretrained", "branches": 1}, "cpu", (64, 4)),
        ({"init": "pretrained", "recipe": "distil"}, "cpu", (64, None)),
        ({}, "cpu", (64, None)),
    ],
    ids=str,
)
def test_a_pretrained_student_distils_into_its_last_blocks_in_small_batches(flags, device_type, expected):
    flags = flags | {"teacher": "dinov2"}
    config = resolve_new_run(flags.pop("recipe", None), flags, device_type)
    assert (config.schedule.batch_size, config.model.last_blocks) == expected
