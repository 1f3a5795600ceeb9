import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import fastssl
from fastssl import UsageError, cli
from fastssl.config.recipes import load_recipe
from fastssl.inference import teacher_features
from fastssl.inference.extractor import FeatureExtractor
from fastssl.objectives.objective import estimate_forward_pass_cost
from fastssl.runs.run_directory import RunDirectory
from support.helpers import assert_same_weights, fail_at_step, make_flags, read_metrics

TRAIN_CACHE_FILES = {"train.npy", "train-grids.npy", "projection.npy", "hashes-train.npy"}


def list_cache_files():
    return {re.sub(r"-[0-9a-f]{10}", "", path.name) for path in Path("home/features").glob("*/*")}


@pytest.fixture
def teacher_image_counts(monkeypatch):
    """The image count of each call of a frozen teacher."""
    counts, call = [], FeatureExtractor.__call__
    monkeypatch.setattr(teacher_features, "PART_IMAGE_COUNT", 16)
    monkeypatch.setattr(teacher_features, "FIRST_PART_IMAGE_COUNT", 16)

    class CountingExtractor(FeatureExtractor):
        def __call__(self, subset):
            counts.append(len(subset.indices))
            return call(self, subset)

        def iter_dense_batches(self, subset):
            counts.append(len(subset.indices))
            return super().iter_dense_batches(subset)

    monkeypatch.setattr(teacher_features, "FeatureExtractor", CountingExtractor)
    return counts


def test_a_teacher_replaces_the_method_unless_a_method_or_branches_are_set():
    alone, with_branches = load_recipe(teacher="dinov2"), load_recipe("cpu", teacher=["dinov2"], branches=2)
    assert (alone.objective.method, alone.optimizer.optimiser) == ("none", "adamw")
    assert alone.distillation.teacher == ("vit_small_patch14_dinov2.lvd142m",)
    assert estimate_forward_pass_cost(alone) == 6 and with_branches.objective.method == "byol"
    assert load_recipe("cpu", teacher="dinov2").objective.method == "none"


@pytest.mark.parametrize("options", [{}, {"branches": 2, "geo": "affine", "loader": "stream"}], ids=str)
def test_each_view_is_compared_with_the_teachers_features_of_its_own_image(
    make_trainer, device, local_models, finished_run, tiny_data, options
):
    teachers = [local_models["test_resnet"], finished_run]
    trainer = make_trainer(device, teacher=teachers, teacher_weight=3, dense_weight=0, validation=7, **options)
    batch = next(trainer.iter_batches(3, 4))
    trainer.step_runner.copy_inputs(3, batch)
    outputs = trainer.step_runner.forward(*trainer.step_runner.transform.render(trainer.step_runner.pixels))
    losses = trainer.objective(outputs)
    rows = next(trainer.sampler.iter_epochs(3, 4))[0]
    for name, teacher in zip(("teacher1", "teacher2"), teachers, strict=True):
        with np.load(fastssl.embed(teacher, tiny_data, "features.npz", precision="auto")) as archive:
            features = torch.from_numpy(archive["embeddings"][:60]).half().float()
        targets = F.normalize(features - features.mean(0))[rows].to(device)
        head = trainer.objective.terms["distillation"].heads[name]
        predictions = F.normalize(head(outputs.student["global"].features), dim=-1)
        assert losses[f"{name}_loss"].item() == pytest.approx(
            (predictions - targets).square().sum(-1).mean().item(), 2e-3
        )
    other_losses = losses.get("byol_loss", 0) + losses.get("geo_loss", 0)
    torch.testing.assert_close(losses["loss"], other_losses + 1.5 * (losses["teacher1_loss"] + losses["teacher2_loss"]))
    assert ("byol_loss" in losses) == bool(options)


@pytest.mark.slow
def test_a_student_learns_and_is_reported_with_its_teacher(tiny_without_projector, finished_run, capsys):
    run = fastssl.train(**tiny_without_projector | {"max_steps": 60}, teacher=finished_run, size=8, log_every=1)
    losses = [row["loss"] for row in read_metrics(run)]
    assert np.mean(losses[-10:]) < 0.7 * losses[0] and "The teacher" in capsys.readouterr().err
    assert f"teacher {finished_run.name}" in (run / "report.html").read_text()
    teacher_scores = fastssl.eval(finished_run)
    assert fastssl.eval(run)["teachers"][str(finished_run)].items() <= teacher_scores.items()


def test_the_teacher_never_sees_a_split_that_is_not_evaluated(tiny_without_projector, local_models):
    fastssl.eval(fastssl.train(**tiny_without_projector, teacher=local_models["test_resnet"], validation=20))
    assert list_cache_files() == TRAIN_CACHE_FILES


@pytest.mark.slow
def test_the_teacher_runs_once_for_all_runs_and_resumes_after_an_interruption(
    tiny_without_projector, local_models, teacher_image_counts, monkeypatch
):
    options = tiny_without_projector | {"teacher": local_models["test_resnet"], "max_steps": 2}
    save = np.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(np, "save", lambda *arguments: save(*arguments) if len(teacher_image_counts) < 3 else 1 / 0)
        fastssl.train(**options)
    fastssl.train(**options)
    fastssl.train(**options | {"seed": 1, "size": 12, "validation": 5})
    assert sum(teacher_image_counts) == 67 + 24 + 16
    (entry,) = fastssl.cache()
    assert entry.name.startswith("features/test_resnet") and fastssl.cache(entry.name) == [entry]
    fastssl.train(**options, teacher_size=16)
    assert fastssl.cache()[0].name != entry.name


def test_processes_that_need_the_same_features_share_the_work(make_trainer, local_models, teacher_image_counts):
    features = [make_trainer(teacher=local_models["test_resnet"]).teacher_features[0] for _ in range(2)]
    for cache in features:
        cache._get_extractor()
    tables = []
    workers = [
        threading.Thread(target=lambda cache=cache: tables.append(cache.get_features("train"))) for cache in features
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert sum(teacher_image_counts) == 67 and np.array_equal(*tables) and isinstance(tables[0], np.memmap)
    assert list_cache_files() == TRAIN_CACHE_FILES


@pytest.mark.slow
def test_a_run_resumes_without_its_teacher_and_rejects_one_that_has_changed(tiny_without_projector, finished_run):
    shutil.copytree(finished_run, "teacher")
    options = tiny_without_projector | {"teacher": "teacher", "checkpoint_every": 5}
    uninterrupted = fastssl.train(**options)
    with fail_at_step(7):
        fastssl.train(**options, out="interrupted")
    for copy in ("moved", "changed"):
        shutil.copytree("interrupted", copy)
    Path("teacher").rename("renamed")
    cli.main(["train", *make_flags(**options, out="interrupted")])
    assert_same_weights(Path("interrupted"), uninterrupted)
    assert_same_weights(fastssl.train(out="moved", teacher="renamed"), uninterrupted)
    shutil.copytree("renamed", "teacher")
    shutil.copy(RunDirectory("teacher").initial_weights_path, RunDirectory("teacher").weights_path)
    fastssl.cache([entry.name for entry in fastssl.cache()])
    with pytest.raises(UsageError, match="has changed since this run began"):
        fastssl.train(out="changed")
