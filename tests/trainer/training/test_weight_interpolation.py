import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors

import fastssl
from fastssl import UsageError, cli
from fastssl.models import weights as weight_files
from fastssl.runs.run_directory import RunDirectory
from fastssl.training.feature_retention import compute_neighbor_recall
from support import small_networks  # noqa: F401  # the stored runs' backbones
from support.helpers import assert_same_weights, fail_at_step, load_run_weights
from support.images import encode_image, make_smooth_image, write_files

DESTRUCTIVE_OPTIONS = {"optimiser": "sgd", "lr": 1, "weight_decay": 1, "backbone_rate": 1, "layer_decay": 1}


@pytest.fixture(scope="module")
def discarded_run(tiny, finished_run, tmp_path_factory):
    """A finished run whose backbone has its initial weights."""
    return fastssl.train(**tiny | {"max_steps": 3}, init=finished_run, blend=[0], out=tmp_path_factory.mktemp("run"))


def read_trained_weights(run):
    return torch.load(RunDirectory(run).checkpoint_path, weights_only=True)["backbone"]


def assert_has_first_layer(run, expected_weights):
    assert not torch.equal(
        read_trained_weights(run)["0.0.weight"],
        weight_files.load_weights(RunDirectory(run).initial_weights_path)["0.0.weight"],
    )
    assert torch.equal(load_run_weights(run)["0.0.weight"], expected_weights["0.0.weight"])


@pytest.fixture
def unlabeled_data():
    np.save("images.npy", np.stack([make_smooth_image(seed, (16, 16)) for seed in range(60)]))
    return {"data": "images.npy"}


def test_neighbor_recall_matches_scikit_learn():
    reference = torch.randn(100, 8) + 3
    features = reference + torch.randn(100, 8)
    expected, retrieved = (
        NearestNeighbors(metric="cosine").fit(values - values.mean(0)).kneighbors(None, count, False)
        for values, count in ((reference, 3), (features, 10))
    )
    recall = np.mean([np.isin(*rows) for rows in zip(expected, retrieved, strict=True)])
    assert compute_neighbor_recall(reference, features) == pytest.approx(recall)


def test_without_labels_mild_training_is_kept(tiny, finished_run, unlabeled_data):
    run = fastssl.train(**tiny | unlabeled_data, init=finished_run)
    assert_has_first_layer(run, read_trained_weights(run))


def test_without_labels_destructive_training_is_discarded(tiny, finished_run, unlabeled_data, capsys):
    run = fastssl.train(**tiny | unlabeled_data, init=finished_run, blend=[0, 1], **DESTRUCTIVE_OPTIONS)
    assert_has_first_layer(run, load_run_weights(finished_run))
    assert "prefers the initial weights" in capsys.readouterr().err


def test_without_labels_destructive_distillation_is_discarded(tiny_without_projector, finished_run, unlabeled_data):
    options = tiny_without_projector | unlabeled_data | DESTRUCTIVE_OPTIONS
    run = fastssl.train(**options, init=finished_run, teacher=finished_run, blend=[0, 1])
    assert_has_first_layer(run, load_run_weights(finished_run))


def test_a_teacher_trained_from_scratch_does_not_judge_pretrained_weights(
    tiny_without_projector, finished_run, unlabeled_data, capsys
):
    torch.save(timm.create_model("test_resnet").state_dict(), "init.pth")
    options = tiny_without_projector | unlabeled_data | {"backbone": "test_resnet", "size": 16, "max_steps": 1}
    fastssl.train(**options, init="init.pth", teacher=finished_run)
    assert "Initial nearest neighbours retained" in capsys.readouterr().err


@pytest.mark.slow
def test_a_tie_on_nine_labels_keeps_the_trained_weights(tiny, finished_run, tmp_path, capsys):
    rng = np.random.default_rng(0)
    tints = 150 * np.eye(3, dtype=np.uint8)
    arrays = [rng.integers(0, 100, (16, 16, 3), np.uint8) + tints[index % 3] for index in range(9)]
    images = [*map(Image.fromarray, arrays), *(make_smooth_image(seed, (16, 16)) for seed in range(31))]
    directory = write_files(tmp_path / "images", {f"{i}.png": encode_image(image) for i, image in enumerate(images)})
    (directory / "labels.csv").write_text("file,label\n" + "".join(f"{i}.png,class{i % 3}\n" for i in range(9)))
    run = fastssl.train(**tiny | {"data": directory}, init=finished_run)
    assert "100.0% at 0%, 100.0% at 50%, 100.0% at 100%" in capsys.readouterr().err
    assert_has_first_layer(run, read_trained_weights(run))


@pytest.mark.slow
@pytest.mark.figures
def test_a_finished_run_is_blended_again_from_its_checkpoint(discarded_run, capsys):
    run = RunDirectory(shutil.copytree(discarded_run, Path("run")))
    old_report_data, old_report = run.report_data_path.read_bytes(), run.report_path.read_bytes()
    run.scores_path.write_text(json.dumps({"knn": -1}))
    cli.main(["train", "--out", "run", "--blend", "1"])
    torch.testing.assert_close(load_run_weights(run.path), read_trained_weights(discarded_run), atol=0, rtol=0)
    assert run.load_spec().config.model.blend == (1,) and tomllib.loads(Path("run/config.toml").read_text())[
        "blend"
    ] == [1]
    assert run.report_data_path.read_bytes() != old_report_data and run.report_path.read_bytes() != old_report
    assert json.loads(run.scores_path.read_text())["knn"] > 0
    assert run.read_metrics() == RunDirectory(discarded_run).read_metrics()
    capsys.readouterr()
    fastssl.train(out="run", blend=[1])
    assert "finished already" in capsys.readouterr().err


def test_a_run_of_format_2_is_blended_again():
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures" / "runs-2.tar.xz", filter="data")
    run = RunDirectory("finished")
    fields = json.loads(run.spec_path.read_text())
    fields["settings"]["init"] = "deleted.pth"
    run.spec_path.write_text(json.dumps(fields))
    initial, trained = weight_files.load_weights(run.initial_weights_path), load_run_weights(run.path)
    fastssl.train(out="finished", data="data", blend=[0.5])
    name = next(name for name, tensor in trained.items() if tensor.ndim == 4)
    torch.testing.assert_close(load_run_weights(run.path)[name], (initial[name] + trained[name]) / 2)


def test_a_crash_while_blending_again_is_recovered_by_resuming(discarded_run, monkeypatch):
    run = RunDirectory(shutil.copytree(discarded_run, Path("run")))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(weight_files, "save_weights", lambda *_: 1 / 0)
        fastssl.train(out="run", blend=[1])
    assert not any(path.exists() for path in (run.weights_path, run.scores_path, run.report_data_path, run.report_path))
    torch.testing.assert_close(
        load_run_weights(fastssl.train(out="run")), read_trained_weights(discarded_run), atol=0, rtol=0
    )


def test_blending_again_without_the_checkpoint_is_rejected(discarded_run):
    run = shutil.copytree(discarded_run, Path("run"), ignore=shutil.ignore_patterns("checkpoint*"))
    with pytest.raises(UsageError, match=r"needs the trained weights in run/checkpoint\.pt"):
        fastssl.train(out=run, blend=[1])
    assert_same_weights(run, discarded_run)


@pytest.mark.slow
def test_a_run_resumes_after_it_and_its_teacher_move_and_records_the_new_path(tiny_without_projector, finished_run):
    shutil.copytree(finished_run, "old/teacher")
    options = tiny_without_projector | {"teacher": "old/teacher", "max_steps": 3, "checkpoint_every": 1}
    expected_run = fastssl.train(**options)
    with fail_at_step(2):
        fastssl.train(**options, out="old/run")
    Path("old").rename("new")
    fastssl.cache([entry.name for entry in fastssl.cache()])
    cli.main(["train", "--out", "new/run", "--teacher", "new/teacher"])
    assert_same_weights(Path("new/run"), expected_run)
    fastssl.cache([entry.name for entry in fastssl.cache()])
    assert list(fastssl.eval("new/run")["teachers"]) == [str(Path("new/teacher").resolve())]
