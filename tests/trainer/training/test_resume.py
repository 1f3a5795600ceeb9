import contextlib
import os
import pty
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import fastssl
import kills
from fastssl import UsageError, cli
from fastssl.config import recipes
from fastssl.engine import trainer
from fastssl.engine.monitor import Monitor
from fastssl.optim.optimizer import Optimizer
from fastssl.runs.run_directory import RunDirectory
from fastssl.training import finalization
from support.helpers import (
    assert_same_weights,
    fail_at_step,
    load_run_weights,
    make_flags,
    make_train_command,
    read_metrics,
    run_command,
    wait_for_step,
)
from support.images import encode_image, make_image_files, make_smooth_image, write_files


@pytest.mark.slow
def test_killed_three_times_a_run_ends_bit_identical(tiny_without_rotation, tmp_path):
    options = tiny_without_rotation | {"branches": 3, "tau_spread": 2, "geo": "affine", "max_steps": 30}
    assert kills.is_identical_after_kills(make_flags(**options), 3, 0, tmp_path)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_saves_and_exits(tiny_without_rotation, tmp_path, monkeypatch, signal_number):
    record_step = Monitor.record_step

    def raise_signal_at_step_5(self, step, *values):
        record_step(self, step, *values)
        if step == 5:
            signal.raise_signal(signal_number)

    monkeypatch.setattr(Monitor, "record_step", raise_signal_at_step_5)
    with pytest.raises(SystemExit, match=str(128 + signal_number)):
        cli.main(["train", *make_flags(**tiny_without_rotation, out="run")])
    assert torch.load(tmp_path / "run" / "checkpoint.pt", weights_only=True)["step"] == 5


@pytest.mark.slow
def test_a_second_process_is_rejected_and_a_full_disk_keeps_the_checkpoint(tiny, tmp_path):
    options, run = tiny | {"max_steps": 10**6, "log_every": 1, "out": "run"}, tmp_path / "run"
    with subprocess.Popen(make_train_command(**options)) as first:
        try:
            wait_for_step(run, 2, first)
            with pytest.raises(UsageError, match="another process"):
                fastssl.train(**options)
        finally:
            first.terminate()
    saved = (run / "checkpoint.pt").read_bytes()
    result = run_command(
        make_train_command(**options, checkpoint_every=1),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6,) * 2),
    )
    assert result.returncode == 1 and result.stderr.splitlines()[-1].startswith("fastssl: the disk is full")
    assert (run / "checkpoint.pt").read_bytes() == saved and not list(run.glob(".partial*"))


def test_checkpoints_are_written_by_time(tiny_without_rotation, monkeypatch):
    steps, save_checkpoint = [], trainer.save_checkpoint
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(
        trainer, "save_checkpoint", lambda run, state: (steps.append(state["step"]), save_checkpoint(run, state))
    )
    fastssl.train(**tiny_without_rotation | {"max_steps": 3})
    assert steps == [1, 2, 3]


def stat_files(directory):
    return {path.name: (path.stat().st_mtime_ns, path.stat().st_size) for path in directory.glob("[!.]*")}


def test_a_finished_run_is_unchanged_and_different_options_are_rejected(tiny, finished_run, tmp_path, capsys):
    before, options = stat_files(finished_run), tiny | {"branches": 3, "geo": "affine", "out": finished_run}
    fastssl.train(**options)
    assert "finished already" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"--lr was 0\.035, is 0\.5"):
        fastssl.train(**options, lr=0.5)
    with pytest.raises(UsageError, match="are not those it trained on"):
        fastssl.train(**options | {"data": write_files(tmp_path / "other", make_image_files("", count=9)), "size": 16})
    assert stat_files(finished_run) == before


@pytest.mark.slow
def test_a_run_never_overwrites_another_run_or_other_files(tiny_without_rotation, tmp_path):
    assert len({fastssl.train(**tiny_without_rotation | {"max_steps": 1}) for _ in range(2)}) == 2
    with pytest.raises(UsageError, match="is not a run"):
        fastssl.train(**tiny_without_rotation, out=write_files(tmp_path / "mine", {"config.toml": b"mine"}))


def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(tiny_without_rotation, tmp_path, capsys):
    options, run = tiny_without_rotation | {"checkpoint_every": 5, "log_every": 1}, tmp_path / "run"
    with fail_at_step(11):
        fastssl.train(**options, out=run)
    data = bytearray((run / "checkpoint.pt").read_bytes())
    data[len(data) // 2] ^= 1
    (run / "checkpoint.pt").write_bytes(data)
    without_fallback = shutil.copytree(run, tmp_path / "hopeless", ignore=shutil.ignore_patterns("*previous*"))
    torch.testing.assert_close(
        load_run_weights(fastssl.train(**options, out=run)), load_run_weights(fastssl.train(**options)), atol=0, rtol=0
    )
    assert "the previous one, from step 5" in capsys.readouterr().err
    assert [row["step"] for row in read_metrics(run)] == list(range(1, 13))
    with pytest.raises(UsageError, match="no earlier one is valid"):
        fastssl.train(**options, out=without_fallback)


@pytest.mark.slow
def test_a_run_whose_terminal_closes_saves(tiny_without_rotation, tmp_path):
    controller_fd, terminal_fd = pty.openpty()
    command = make_train_command(**tiny_without_rotation | {"max_steps": 10**6}, log_every=1, out="run")
    with subprocess.Popen(
        ["setsid", "--ctty", *command], stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd
    ) as process:
        try:
            wait_for_step(tmp_path / "run", 3, process)
            os.close(controller_fd)
            process.wait(60)
        finally:
            process.kill()
            os.close(terminal_fd)
    assert torch.load("run/checkpoint.pt", weights_only=True)["step"] == read_metrics(tmp_path / "run")[-1]["step"]


@pytest.mark.slow
def test_sighup_is_ignored_under_nohup(tiny_without_rotation, monkeypatch):
    record_step, before = Monitor.record_step, signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr(
        Monitor, "record_step", lambda *values: (record_step(*values), signal.raise_signal(signal.SIGHUP))
    )
    try:
        assert RunDirectory(fastssl.train(**tiny_without_rotation)).is_finished
    finally:
        signal.signal(signal.SIGHUP, before)


def test_the_weights_are_saved_before_any_analysis_and_nothing_trains_after_the_last_step(
    tiny_without_rotation, monkeypatch, capsys
):
    step, updates = Optimizer.step, []
    monkeypatch.setattr(Optimizer, "step", lambda self: (updates.append(1), step(self)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(finalization, "save_report_data", lambda *_: 1 / 0)
        fastssl.train(**tiny_without_rotation, geo="affine", out="run")
    assert "The backbone is saved" in capsys.readouterr().err
    saved = Path("run/backbone.safetensors").read_bytes()
    assert "Warp regression" in (fastssl.train(out="run") / "report.html").read_text()
    assert len(updates) == 12 and Path("run/backbone.safetensors").read_bytes() == saved


@pytest.fixture(scope="module")
def interrupted_template(tiny, finished_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    shutil.copy(finished_run / "backbone.safetensors", directory / "init.safetensors")
    options = tiny | {"recipe": "cpu", "branches": 3, "init": "init.safetensors"}
    options |= {"checkpoint_every": 5, "batch_size": 100}
    with contextlib.chdir(directory), fail_at_step(7):
        fastssl.train(**options, out="interrupted")
    return directory, options


@pytest.fixture
def interrupted(interrupted_template, tmp_path):
    """The options of a run with a recipe and initial weights, which has crashed in the directory `interrupted`."""
    directory, options = interrupted_template
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    return options


@pytest.mark.slow
def test_resuming_needs_neither_the_init_file_nor_the_recipe(interrupted, tmp_path, monkeypatch):
    uninterrupted = fastssl.train(**interrupted)
    for copy in ("by flags", "moved init"):
        shutil.copytree("interrupted", copy)
    Path("init.safetensors").rename("moved.safetensors")
    monkeypatch.setattr(recipes, "RECIPE_DIRECTORY", shutil.copytree(recipes.RECIPE_DIRECTORY, tmp_path / "recipes"))
    (recipes.RECIPE_DIRECTORY / "cpu.toml").write_text("lr = 0.5")
    (recipes.RECIPE_DIRECTORY / "default.toml").write_text("min_area = 0.9")
    assert_same_weights(fastssl.train(**interrupted, out="by flags"), uninterrupted)
    assert_same_weights(fastssl.train(init="moved.safetensors", out="moved init"), uninterrupted)
    Path("init.safetensors").write_text("no weights")
    monkeypatch.chdir(tmp_path / "recipes")
    cli.main(["train", "--out", "../interrupted"])
    assert_same_weights(tmp_path / "interrupted", tmp_path / uninterrupted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "fast"}, "--recipe was cpu, is fast"),
        ({"recipe": "mine.toml"}, "--lr was 0.04, is 0.5"),
        ({"epochs": 200}, "--max-steps was 12, is None"),
        ({"batch_size": 50}, "--batch-size was 67, is 50"),
        ({"branches": 2}, "--branches was 3, is 2"),
        ({"method": "simclr"}, "cannot resume interrupted with these options"),
        ({"init": "init.safetensors"}, "is not the weights that it started from"),
        ({"init": "pretrained"}, "is not the weights that it started from"),
    ],
    ids=str,
)
def test_options_that_contradict_the_run_are_rejected(interrupted, options, message):
    Path("mine.toml").write_text("lr = 0.5")
    save_file({name: 2 * tensor for name, tensor in load_file("init.safetensors").items()}, "other.safetensors")
    Path("other.safetensors").replace("init.safetensors")
    before = stat_files(Path("interrupted"))
    with pytest.raises(UsageError, match=message):
        fastssl.train(out="interrupted", **options)
    assert stat_files(Path("interrupted")) == before


@pytest.mark.slow
def test_a_backbone_with_drop_path_resumes_exactly(tiny):
    backbone = timm.create_model("test_vit", num_classes=0, img_size=16, patch_size=8, drop_path_rate=0.5)
    options = tiny | {"backbone": backbone, "max_steps": 3, "checkpoint_every": 2}
    with fail_at_step(2):
        fastssl.train(**options, out="interrupted")
    assert_same_weights(fastssl.train(backbone=backbone, out="interrupted"), fastssl.train(**options))


@pytest.mark.slow
def test_a_run_keeps_its_data_whatever_is_prepared_meanwhile(tiny_without_rotation, tmp_path, monkeypatch, capsys):
    files = {f"{index % 2}/{index}.png": encode_image(make_smooth_image(index, (300, 280))) for index in range(20)}
    photos = write_files(tmp_path / "photos", files)
    options = tiny_without_rotation | {"data": photos, "size": 16, "checkpoint_every": 5}
    uninterrupted = fastssl.train(**options)
    with fail_at_step(7):
        fastssl.train(**options, out="interrupted")
    record_step = Monitor.record_step

    def change_source_at_step_3(self, step, result):
        record_step(self, step, result)
        if step == 3:
            fastssl.preview("views.png", data=photos, size=272)
            for name in list(files)[:9]:
                (photos / name).unlink()
            fastssl.prepare(photos)

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "record_step", change_source_at_step_3)
        disturbed = fastssl.train(**options)
    for run in (disturbed, fastssl.train(**options, out="interrupted")):
        assert_same_weights(run, uninterrupted)
        assert (
            RunDirectory(run).load_report_data()["neighbour_names"].tolist()
            == RunDirectory(uninterrupted).load_report_data()["neighbour_names"].tolist()
        )
        assert fastssl.eval(run) == fastssl.eval(uninterrupted)
    assert "keeps its original images" in capsys.readouterr().err
    fastssl.train(**options, out=uninterrupted)
    assert "has changed since this run started" in (stderr := capsys.readouterr().err) and "finished already" in stderr


def test_a_signal_during_the_last_checkpoint_stops_the_run(tiny_without_rotation, monkeypatch):
    save_checkpoint = trainer.save_checkpoint
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        patch.setattr(
            trainer,
            "save_checkpoint",
            lambda *arguments: (signal.raise_signal(signal.SIGTERM), save_checkpoint(*arguments)),
        )
        fastssl.train(**tiny_without_rotation | {"max_steps": 2}, out="run")
    assert not RunDirectory("run").is_finished
    assert RunDirectory(fastssl.train(out="run")).is_finished


def test_a_dangling_runs_link_is_an_error(tiny, capsys):
    Path("runs").symlink_to("unmounted/runs")
    with pytest.raises(SystemExit, match="1"):
        cli.main(["train", *make_flags(**tiny)])
    assert "cannot use runs" in capsys.readouterr().err
