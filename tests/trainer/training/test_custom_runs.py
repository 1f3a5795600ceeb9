"""Whole runs with loss classes and teacher modules."""

import copy
import json
import os
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

import fastssl
from fastssl import UsageError, ViewGroup, cli
from fastssl.inference.teacher_modules import load_module_teacher
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.storage.dataset import PreparedDataset
from support.custom_terms import Alignment, DenseAlignment
from support.helpers import assert_same_weights, fail_at_step, load_run_weights, make_flags, read_metrics

TERMS = {"method": DenseAlignment, "losses": [Alignment.configure(noise_std=0.2)]}


@pytest.fixture
def options(tiny):
    return tiny | {"recipe": "byol", "max_steps": 4, "checkpoint_every": 2, "log_every": 1}


@pytest.mark.slow
def test_a_run_resumes_only_with_the_same_classes(options):
    with fail_at_step(3):
        fastssl.train(**options, **TERMS, out="run")
    stored_spec = Path("run/run.json").read_text()

    def build_wider_head(self, context):
        Alignment.__init__(self, context)
        self.head.weight = nn.Parameter(torch.ones(4, 16))
        self.scale = nn.Parameter(torch.ones(2))

    changed_term = type("Alignment", (TERMS["losses"][0],), {"__init__": build_wider_head})
    for arguments, message in [
        ({}, r"does not store its code: call fastssl.train with method=DenseAlignment, losses=\[Alignment\]"),
        ({"method": DenseAlignment}, r"losses=\[Alignment\], and the call has method=DenseAlignment\)"),
        (TERMS | {"losses": [type("Other", (Alignment,), {})]}, r"the call has .*losses=\[Other\]"),
        (TERMS | {"losses": [Alignment]}, "Alignment.noise_std was 0.2, is 0.1"),
        (TERMS | {"losses": [changed_term]}, r"Alignment has changed .*scale was absent, is \[2\]"),
    ]:
        with pytest.raises(UsageError, match=message):
            fastssl.train(**arguments, out="run")
    assert Path("run/run.json").read_text() == stored_spec
    assert_same_weights(fastssl.train(**options, **TERMS, out="run"), fastssl.train(**options, **TERMS))
    assert {"dense_loss", "prediction_loss", "alignment_loss"} < read_metrics(Path("run"))[-1].keys()


@pytest.mark.slow
def test_other_commands_need_no_class(options, tiny_without_projector, capsys):
    term = Alignment.configure(view_groups=[ViewGroup("local", 1, 0.5)])
    fastssl.train(**options | {"backbone": "test_resnet", "stem": "stock"}, method="simclr", losses=[term], out="run")
    assert "by simclr + Alignment" in capsys.readouterr().err
    # Importing this name would create a file.
    Path("Alignment.py").write_text("open('imported', 'w')")
    short_run = make_flags(**{key: tiny_without_projector[key] for key in ("data", "batch_size")}, max_steps=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")
        for arguments in (
            ["train", "--out", "run"],
            ["eval", "run"],
            ["embed", "run", options["data"], "--out", "features.npz"],
            ["export", "run", "--out", "exported/"],
            ["report", "run"],
            ["train", "--init", "run", "--teacher", "run", "--stem", "stock", "--blend", "1", *short_run],
        ):
            cli.main(arguments)
        with pytest.raises(UsageError, match=r"call fastssl.train with losses=\[Alignment\]"):
            fastssl.train("run/config.toml")
    assert "by SimCLR and Alignment" in Path("exported/README.md").read_text() and not Path("imported").exists()
    assert "noise_std" in (report := Path("run/report.html").read_text()) and "Loss terms" in report


@pytest.mark.slow
def test_the_example_runs_with_a_time_budget(tiny, monkeypatch):
    monkeypatch.setattr(
        fastssl, "train", partial(fastssl.train, "byol", **tiny | {"max_steps": None, "minutes": 1e-4}), raising=False
    )
    monkeypatch.setattr(sys, "argv", ["example", tiny["data"]])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "custom_loss.py"), run_name="__main__")
    row = read_metrics(Path("runs/barlow"))[-1]
    assert row["loss"] == pytest.approx(row["invariance_loss"] + row["redundancy_loss"])
    assert Path("runs/barlow/report.html").exists()


@pytest.mark.slow
def test_two_devices_match_one_process(options, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options |= TERMS | {"backbone": "test_efficientnet", "size": 32, "optimiser": "sgd", "lr": 1e-3}
    environment = dict(os.environ)
    run = fastssl.train(**options, devices=2)
    assert dict(os.environ) == environment
    reference = fastssl.train(**options)
    for key in ("dense_loss", "prediction_loss", "alignment_loss"):
        actual, expected = ([row[key] for row in read_metrics(path)] for path in (run, reference))
        assert actual == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(load_run_weights(run), load_run_weights(reference), atol=1e-4, rtol=1e-3)


def test_workers_reject_what_they_cannot_rebuild(options):
    class LocalTerm(Alignment):
        pass

    for arguments, message in [
        ({"method": LocalTerm}, "workers cannot import LocalTerm.*torchrun"),
        ({"method": Alignment.configure(noise_std=torch.ones(()))}, "not a literal"),
        ({"method": "simclr", "teacher": make_teacher()}, "workers cannot rebuild module:Sequential.*torchrun"),
    ]:
        with pytest.raises(UsageError, match=message):
            fastssl.train(**options, **arguments, devices=2)


def make_teacher(activation=None):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), activation or nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def test_a_teachers_hash_covers_its_code(tiny_data):
    def compute_hash(module):
        return load_module_teacher("teacher", module, PreparedDataset(tiny_data).manifest).compute_hash()

    constant = torch.ones(3)
    functions = [
        lambda x: x.mean((2, 3)),
        lambda x: x.mean((1, 3)),
        lambda x: x.amax((2, 3)),
        lambda x: (x.sin() - x.cos()).mean((2, 3)),
        lambda x: (lambda first, second: second - first)(x.sin(), x.cos()).mean((2, 3)),
        lambda x: x.mean((2, 3)) * constant,
        lambda x, other=constant + 1: x.mean((2, 3)) * other,
    ]
    activations = nn.ReLU(), nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)
    modules = [*map(FunctionModule, functions), *map(make_teacher, activations)]
    hashes = list(map(compute_hash, modules))
    assert len(set(hashes)) == len(modules)
    assert hashes == [compute_hash(copy.deepcopy(module).eval()) for module in modules]


@pytest.mark.parametrize(("is_dynamic", "expected_size"), [(True, 32), (False, 160)])
def test_a_teacher_module_is_limited_to_the_teacher_size_if_it_accepts_it(tiny_data, is_dynamic, expected_size):
    module = timm.create_model("test_vit", num_classes=0, dynamic_img_size=is_dynamic)
    encoder = load_module_teacher("teacher", module, PreparedDataset(tiny_data).manifest, max_size=32)
    assert encoder.preprocessing.size == expected_size


@pytest.mark.slow
def test_a_transformers_model_is_a_backbone_and_a_dense_teacher(tiny_without_projector):
    pytest.importorskip("transformers")
    from support.transformers_models import create_model

    model = create_model("dinov2")
    options = tiny_without_projector | {"backbone": model, "teacher": model, "max_steps": 1, "size": 28, "blend": [1]}
    run = fastssl.train(**options)
    assert RunDirectory(run).load_spec().teachers[0].name == "module:Dinov2Model"
    assert read_metrics(run)[-1]["teacher1_dense_loss"] > 0
    assert fastssl.load_backbone(run, backbone=model)(torch.zeros(1, 3, 28, 28)).ndim == 2


@pytest.mark.slow
def test_teacher_modules_are_cached_and_checked_when_resuming(tiny_without_projector, finished_run, capsys):
    dense, pooled = make_teacher(), FunctionModule(lambda x: x.mean((2, 3)))
    initial_state = copy.deepcopy(dense.state_dict())
    options = tiny_without_projector | {"max_steps": 4, "checkpoint_every": 2, "teacher_hidden": 16}
    teachers = [dense, finished_run, pooled, make_teacher(nn.Tanh())]
    reference = fastssl.train(**options, teacher=teachers)
    assert dense.training and dense[0].weight.requires_grad
    torch.testing.assert_close(dense.state_dict(), initial_state, atol=0, rtol=0)
    specs = RunDirectory(reference).load_spec().teachers
    assert [teacher.grid_shape for teacher in specs[::2]] == [(7, 7, 8), ()]
    assert {"teacher1_dense_loss", "teacher3_loss"} < read_metrics(reference)[-1].keys()
    assert len(json.loads((reference / "eval.json").read_text())["teachers"]) == 4

    capsys.readouterr()
    with fail_at_step(3):
        fastssl.train(**options, teacher=teachers, out="run")
    assert "Running" not in capsys.readouterr().err
    shutil.copytree("run", "uncached")
    for other, message in [(make_teacher(nn.GELU()), "other weights or code"), (pooled, "is module:FunctionModule")]:
        for out in ("run", reference):
            with pytest.raises(UsageError, match=message):
                fastssl.train(teacher=[other, *teachers[1:]], out=out)
    assert_same_weights(fastssl.train(out="run"), reference)

    shutil.rmtree("home/features")
    with pytest.raises(UsageError, match="does not store the teacher module:Sequential"):
        fastssl.train(out="uncached")
    assert_same_weights(fastssl.train(teacher=teachers, out="uncached"), reference)
