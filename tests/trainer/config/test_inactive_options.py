"""An option that the user sets and that has no effect is rejected."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from torch import nn

import fastssl
from fastssl import UsageError
from fastssl.config import recipes
from fastssl.config.conditions import CONDITIONS, find_inactive_options
from fastssl.config.domains import DOMAINS
from fastssl.config.errors import format_flag
from fastssl.config.methods import METHODS
from fastssl.config.resolution import resolve_new_run
from fastssl.config.train_config import OPTION_FIELDS
from fastssl.engine.trainer import Trainer
from fastssl.experiments.grid import ExperimentGrid
from fastssl.runs.run_directory import RunDirectory
from support.helpers import run_command, run_steps

AFFINE, DINO, SIMCLR = {"geo": "affine"}, {"method": "dino"}, {"method": "simclr"}
TEACHER, INIT = {"teacher": "dinov2"}, {"init": "pretrained"}
# Option: its value, flags with which it is active, and the sets of flags with which it is inactive.
CONFIG_CASES = {
    "branches": (1, DINO, [SIMCLR]),
    "decays": ([0.9], {}, [SIMCLR, {"method": "vicreg"}]),
    "pairing": ("rotate", {"tau_spread": 2}, [SIMCLR, {}, {"branches": 1, "tau_spread": None}]),
    "tau": (0.99, DINO, [SIMCLR, TEACHER, {"branches": 0, "mix": "none"}, {"decays": [0.9]}]),
    "tau_spread": (2, {}, [SIMCLR, {"branches": 1}, {"decays": [0.9, 0.8]}]),
    "fold_targets": (True, {}, [SIMCLR, {"branches": 0, "mix": "none"}]),
    "fp8_targets": (False, {}, [SIMCLR, {"branches": 0, "mix": "none"}]),
    "loss": ("contrastive", {}, [SIMCLR, DINO]),
    "mix": ("none", TEACHER, [SIMCLR, DINO]),
    "temperature": (0.2, SIMCLR, [{"method": "vicreg"}, {"loss": "cosine"}, TEACHER]),
    "hidden": (64, TEACHER | {"branches": 1}, [TEACHER]),
    "projection": (64, {}, [SIMCLR | {"hidden": 0}, TEACHER]),
    "simclr_views": (2, SIMCLR, [DINO]),
    "prototypes": (4096, DINO, [SIMCLR]),
    "teacher_temperature": (0.05, DINO, [TEACHER]),
    "local_crops": (0, DINO, [{}]),
    "local_scale": (0.5, DINO, [{}, DINO | {"local_crops": 0}]),
    "local_area": ([0.1, 0.2], DINO, [{}, DINO | {"local_crops": 0}]),
    "vicreg_weights": ([25, 25, 1], {"method": "vicreg"}, [{}]),
    "sigreg_weight": (0.1, {"method": "lejepa"}, [{}]),
    "teacher": (["vit_small_patch16_224"], {"method": "classification"}, [{"method": "segmentation"}]),
    "teacher_size": (112, TEACHER, [{}, {"teacher": "run"}]),
    "teacher_weight": (1, TEACHER, [{}]),
    "teacher_hidden": (64, TEACHER, [{}]),
    "blend": ([1], INIT, [{}, TEACHER]),
    "transformer_rate": (0.1, INIT, [{}]),
    "geo_weight": (1, AFFINE, [{}]),
    "geo_target": ("matrix", AFFINE, [{}, {"geo": "homography"}]),
    "geo_component": ("all", AFFINE, [{}]),
    "geo_loss": ("mse", AFFINE, [{}]),
    "geo_input": ("projector", AFFINE, [{}, AFFINE | TEACHER]),
    "geo_combine": ("difference", AFFINE, [{}, AFFINE | {"geo_target": "invariant"}]),
    "geo_modules": (2, AFFINE, [{}]),
    "dense_weight": (2, AFFINE, [{}, TEACHER | {"patch_drop": 0.5}]),
    "distortion": (0.2, {"geo": "homography"}, [{}, AFFINE]),
    "turn_weight": (1, {}, [{"domain": "overhead"}, {"vertical_flip": 0.5}]),
    "max_size": (96, {}, [{"size": 64}]),
    "pretrained_size": (96, INIT, [{}, INIT | {"size": 64}]),
    "fit_sides": (True, {}, [{"scales": [1], "turn_weight": 0}]),
    "blur_radius": (2, {"blur": 1}, [{"blur": 0}, INIT]),
    "minutes": (1, {}, [{"max_steps": 5}]),
    "budget": (1, {}, [{"max_steps": 5}, {"minutes": 1}]),
    "epochs": (3, {"recipe": "cpu"}, [{"max_steps": 5}, {"minutes": 1}, {"budget": 1}]),
    "min_steps": (3, {"epochs": 3}, [{"max_steps": 5}, {"minutes": 1}, {"recipe": "cpu"}]),
    "weight_decay": (0.1, {"optimiser": "adamw"}, [{}]),
    "trust": (0.01, {"recipe": "byol"}, [{}, {"optimiser": "sgd"}]),
    "clip": (False, {"optimiser": "lars"}, [{}]),
    "batch_norm": ("per-rank", {"devices": 2}, [{}]),
}
WITHOUT_BATCH_NORM = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
# The same for conditions on the backbone or the data, with one set of flags each.
RUN_CASES = {
    "transformer_rate": (0.5, {"backbone": WITHOUT_BATCH_NORM, "init": "weights.pt"}, {"init": "run"}),
    "freeze_norms": (True, {}, {"backbone": WITHOUT_BATCH_NORM}),
    "dense_weight": (2, AFFINE, AFFINE | {"backbone": nn.Sequential(*WITHOUT_BATCH_NORM, nn.Linear(8, 8))}),
    "stem": ("stock", {"backbone": "test_resnet"}, {}),
    "blur_radius": (1, SIMCLR, {}),
    "grey": (0.5, {}, {"data": "two-channels.npy", "axes": "NHWC"}),
    "keep_highlights": (False, {"data": "two-channels.npy", "axes": "NHWC"}, {"data": "red.npy"}),
}


def resolve_on_gpu(recipe=None, **flags):
    return resolve_new_run(recipe, flags, "cuda")


def test_every_conditional_option_has_a_case():
    options = {option for condition in CONDITIONS for option in condition.options}
    assert options == CONFIG_CASES.keys() | RUN_CASES.keys()


@pytest.mark.parametrize("option", CONFIG_CASES)
def test_option_is_accepted_when_active_and_rejected_when_inactive(option):
    value, active_flags, inactive_flag_sets = CONFIG_CASES[option]
    Path("run").mkdir()
    Path("run/run.json").touch()
    expected = tuple(value) if isinstance(value, list) else value
    assert resolve_on_gpu(**active_flags, **{option: value}).get_option(option) == expected
    received = " ".join(map(str, value if isinstance(value, list) else [value]))
    for flags in inactive_flag_sets:
        resolve_on_gpu(**flags)
        with pytest.raises(
            UsageError, match=rf"^{format_flag(option)} does nothing .*\(received {re.escape(received)}\): "
        ):
            resolve_on_gpu(**flags, **{option: value})


@pytest.mark.parametrize("option", RUN_CASES)
def test_option_that_depends_on_backbone_or_data(tiny, finished_run, monkeypatch, option):
    def stop_before_training(*_):
        raise InterruptedError

    value, active_flags, inactive_flags = RUN_CASES[option]
    pixels = np.random.default_rng(0).integers(128, size=(20, 16, 16, 3), dtype=np.uint8)
    np.save("two-channels.npy", pixels[..., :2])
    np.save("red.npy", pixels + np.array([120, 0, 0], np.uint8))
    torch.save(WITHOUT_BATCH_NORM.state_dict(), "weights.pt")
    Path("run").symlink_to(finished_run)
    with pytest.raises(UsageError, match=f"^{format_flag(option)} does nothing"):
        fastssl.train(**tiny | inactive_flags | {option: value}, out="rejected")
    assert not Path("rejected").exists()
    monkeypatch.setattr(Trainer, "train", stop_before_training)
    with pytest.raises(InterruptedError):
        fastssl.train(**tiny | active_flags | {option: value}, out="accepted")
    assert RunDirectory("accepted").load_spec().config.get_option(option) == value


@pytest.mark.parametrize(
    "flags",
    [{"method": "simclr", "optimiser": "muon", "lr": 0.02, "blur": 0}, {"geo": "affine", "vertical_flip": 1}],
    ids=str,
)
def test_inactive_options_do_not_change_the_losses(make_trainer, flags):
    values = {"tau": 0.5, "tau_spread": 5, "temperature": 0.9, "loss": "contrastive", "teacher_weight": 3}
    values |= {"geo_weight": 3, "distortion": 0.1, "turn_weight": 1, "blur_radius": 3, "transformer_rate": 0.1}
    values |= {"weight_decay": 0.5, "trust": 0.5, "clip": False, "batch_norm": "per-rank", "pretrained_size": 8}
    trainer = make_trainer(**flags)
    changes = {name: values[name] for name in find_inactive_options(recipes.load_recipe("byol", **flags), values)}
    assert len(changes) >= 7
    assert run_steps(make_trainer(**flags, **changes), 0, 3) == run_steps(trainer, 0, 3)


@pytest.mark.parametrize("recipe", recipes.RECIPE_NAMES)
def test_built_in_recipes_domains_and_stored_settings_are_accepted(recipe):
    for method, domain in zip(METHODS, [*DOMAINS, None, None], strict=True):
        teacher = ["dinov2"] * METHODS[method].needs_teacher
        config = resolve_on_gpu(recipe, method=method, domain=domain, teacher=teacher).resolve_defaults(32)
        Path("config.toml").write_text(tomli_w.dumps(config.to_options(exclude_none=True)))
        assert (
            resolve_on_gpu("config.toml").to_options()
            == resolve_on_gpu("byol", **config.to_options()).to_options()
            == config.to_options()
        )
    with pytest.raises(UsageError, match="--tau does nothing"):
        resolve_on_gpu("config.toml", tau=0.5)


def test_recipe_file_is_rejected_only_for_keys_that_are_inactive_without_flags_too():
    Path("mine.toml").write_text("tau = 0.9\n[vicreg]\ntemperature = 0.1\n[dino]\nlocal_scale = 0.5")
    assert resolve_on_gpu("mine.toml", method="simclr").objective.method == "simclr"
    assert resolve_on_gpu("mine.toml", method="dino", local_crops=0).objective.local_scale == 0.5
    with pytest.raises(UsageError, match=r"^temperature in recipe mine.toml does nothing in VICReg"):
        resolve_on_gpu("mine.toml", method="vicreg")
    Path("mine.toml").write_text("geo_weight = 0.5")
    assert resolve_on_gpu("mine.toml", geo="affine").geometry.geo_weight == 0.5
    with pytest.raises(UsageError, match=r"^geo_weight in recipe mine.toml does nothing without a warp"):
        resolve_on_gpu("mine.toml")


def test_flag_equal_to_the_recipes_value_still_takes_effect():
    default_tau = OPTION_FIELDS["tau"].default
    assert resolve_on_gpu("fast", tau=default_tau).objective.target_decays[1] == default_tau


def test_system_options_of_a_portable_script_are_accepted():
    flags = {"cuda_graph": "auto", "compile": "auto", "devices": 1, "batch_norm": "per-rank", "unfused": ["norm"]}
    assert resolve_new_run(None, flags, "cpu").system.batch_norm == "per-rank"


def test_existing_run_accepts_its_original_inactive_flags(tiny, finished_run):
    """Earlier versions accepted these flags, and stored their values."""
    stored = (
        RunDirectory(finished_run).load_spec().config.to_options(include={"weight_decay", "teacher_weight", "blend"})
    )
    assert fastssl.train(**tiny, **stored, out=finished_run) == finished_run
    with pytest.raises(UsageError, match="--blend does nothing without initial weights"):
        fastssl.train(blend=[0.5], out=finished_run)


def test_reproduce_rejects_a_flag_that_is_inactive_in_every_cell():
    Path("table.toml").write_text("[rows.plain]\n[rows.warped]\ngeo = 'affine'")
    grid = ExperimentGrid("table.toml", None, {"geo_weight": 0.5})
    assert grid.add_baselines(grid.cells) == grid.cells
    with pytest.raises(UsageError, match="--geo-weight does nothing"):
        grid.add_baselines(grid.cells[:1])


def test_augment_and_preview_reject_inactive_options(tiny):
    with pytest.raises(UsageError, match="--distortion does nothing"):
        fastssl.Augment(geo="affine", distortion=0.2)
    with pytest.raises(UsageError, match="--distortion does nothing"):
        fastssl.preview("views.png", **tiny, distortion=0.2)


def test_rejection_precedes_the_torch_import():
    command = [sys.executable, "-X", "importtime", "-m", "fastssl", "train", "--method", "simclr", "--tau", "0.9"]
    lines = run_command(command).stderr.splitlines()
    assert "torch" not in {line.rpartition("|")[2].strip() for line in lines}
    assert any("--tau does nothing because SimCLR has no target networks (received 0.9)" in line for line in lines)
