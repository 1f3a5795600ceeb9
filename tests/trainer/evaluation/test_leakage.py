"""With random labels, any accuracy above chance is leakage between related images."""

import errno
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import accuracy_score

import fastssl
from fastssl import UsageError, cli
from fastssl.evaluation import few_shot, probes, protocol
from fastssl.evaluation.confidence_intervals import compute_wilson_interval
from fastssl_pipelines.grouping import near_duplicates
from fastssl_pipelines.storage.splits import Splits
from support.images import encode_image, make_smooth_image, write_files

CLASS_NAMES = "abcd"
MAX_CHANCE_ACCURACY = 45  # chance is 25%
MIN_LEAKED_ACCURACY = 65


@pytest.fixture
def model(local_models):
    return local_models["test_resnet"]


def write_jpeg_copies(directory, image_count=60):
    files = {
        f"{CLASS_NAMES[seed % 4]}/{seed * 3 + index}.jpg": encode_image(
            make_smooth_image(seed), "JPEG", quality=quality
        )
        for seed in range(image_count)
        for index, quality in enumerate((95, 75, 50))
    }
    return write_files(Path(directory), files)


def write_lesions(directory, lesion_count=60):
    """Each lesion's three photos differ by an occluding square, so that only the table relates them."""
    files, rows = {}, ["image_id,lesion_id,label"]
    for index in range(3 * lesion_count):
        pixels = np.array(make_smooth_image(index // 3, (64, 64)))
        pixels[24:32, 16 + 12 * (index % 3) : 24 + 12 * (index % 3)] = 255 * (pixels[28, 32].mean() < 128)
        files[f"{index}.png"] = encode_image(Image.fromarray(pixels))
        rows.append(f"{index}.png,L{index // 3},{CLASS_NAMES[index // 3 % 4]}")
    return write_files(Path(directory), files | {"labels.csv": "\n".join(rows).encode()})


def write_explicit_split(directory, leaked_count, clean_count):
    files = {f"train/{CLASS_NAMES[seed % 4]}/{seed}.png": encode_image(make_smooth_image(seed)) for seed in range(60)}
    for seed in (*range(leaked_count), *range(100, 100 + clean_count)):
        files[f"test/{CLASS_NAMES[seed % 4]}/{seed + 1000}.jpg"] = encode_image(
            make_smooth_image(seed), "JPEG", quality=60
        )
    return write_files(Path(directory), files)


def measure_accuracies(model, source, monkeypatch, **read_options):
    """Return the cross-validated kNN, linear and few-shot accuracies, the holdout's, and that of `predict`."""
    scores = fastssl.eval(model, source, shots=10, **read_options)
    assert scores["cross_validated"]
    with monkeypatch.context() as patch:
        patch.setattr(protocol, "MIN_TEST_COUNT", 0)
        holdout_scores = fastssl.eval(model, source, **read_options)
    assert not holdout_scores["cross_validated"]
    prediction = fastssl.predict(model, source, out="predictions.csv", **read_options)
    return [scores["knn"], scores["linear"], scores["few_shot"], holdout_scores["linear"], prediction.accuracy]


@pytest.mark.slow
def test_random_labels_with_planted_copies_score_at_chance(model, monkeypatch):
    assert max(measure_accuracies(model, write_jpeg_copies("copies"), monkeypatch)) < MAX_CHANCE_ACCURACY
    monkeypatch.setattr(near_duplicates, "find_near_duplicates", lambda signatures: np.arange(len(signatures)))
    _, linear, _, holdout, predicted = measure_accuracies(model, write_jpeg_copies("ungrouped"), monkeypatch)
    assert min(linear, holdout, predicted) > MIN_LEAKED_ACCURACY


def test_random_labels_with_a_lesion_column_score_at_chance(model, monkeypatch):
    source = write_lesions("lesions")
    assert max(measure_accuracies(model, source, monkeypatch)) < MAX_CHANCE_ACCURACY
    assert max(measure_accuracies(model, source, monkeypatch, groups="none")) > MIN_LEAKED_ACCURACY


def test_an_embedding_file_and_prepared_data_keep_their_groups(model):
    for source in (
        fastssl.embed(model, write_jpeg_copies("copies"), "e.npz"),
        fastssl.prepare(write_lesions("in")).directory,
    ):
        assert fastssl.predict(model, source, out="predictions.csv").accuracy < MAX_CHANCE_ACCURACY


def test_groups_none_keeps_near_duplicates_together_in_the_validation_split():
    dataset = fastssl.prepare(write_jpeg_copies("copies"), groups="none")
    names = dataset.read_names("train")
    train, validation = (
        {int(Path(names[i]).stem) // 3 for i in subset.indices} for subset in Splits.from_dataset(dataset, 30)
    )
    assert len(validation) == 10 and train.isdisjoint(validation)


def test_leaking_test_images_are_excluded_and_counted(model, capsys):
    source = write_explicit_split("split", leaked_count=7, clean_count=24)
    fastssl.prepare(source)
    assert "Left out 7 (test images with a near-duplicate" in capsys.readouterr().err
    cli.main(["eval", model, "--data", str(source)])
    assert "Excluded 7 given test images" in capsys.readouterr().out
    cli.main(["eval", model, "--data", str(source), "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert (scores["images"], scores["leaked_images"], scores["cross_validated"]) == (24, 7, False)


def test_a_test_split_of_copies_is_replaced(model, capsys):
    scores = fastssl.eval(model, write_explicit_split("split", leaked_count=60, clean_count=0))
    assert "The given test split is not used" in capsys.readouterr().err
    assert max(scores["knn"], scores["linear"]) < MAX_CHANCE_ACCURACY and scores["leaked_images"] == 60


def test_one_group_for_each_class_gives_no_accuracy(model):
    source = write_jpeg_copies("copies", image_count=4)
    with pytest.raises(UsageError, match="cannot be scored without leakage"):
        fastssl.eval(model, source)
    assert fastssl.predict(model, source, out="predictions.csv").accuracy is None


@pytest.mark.parametrize("data", ["shapes", np.zeros((8, 8, 8, 3), np.uint8)], ids=["generated", "in memory"])
def test_groups_that_cannot_apply_are_rejected(model, data):
    with pytest.raises(UsageError, match="--groups patient cannot apply"):
        fastssl.eval(model, data, groups="patient")


def test_few_shot_queries_share_no_group_with_the_support():
    group_ids = np.arange(40).repeat(5)
    features, labels = torch.randn(40, 300)[group_ids], group_ids % 4
    assert few_shot.evaluate_few_shot(features, labels, 20).accuracies.mean() > 0.8
    assert few_shot.evaluate_few_shot(features, labels, 20, group_ids=group_ids).accuracies.mean() < 0.35


def test_the_linear_probe_validates_its_penalty_on_whole_groups(monkeypatch):
    group_ids = np.tile(np.arange(40), 5)
    features, labels = torch.randn(40, 300)[group_ids], torch.from_numpy(group_ids % 4)
    accuracies = []

    def record_accuracy(predicted, targets):
        accuracies.append(accuracy_score(targets, predicted))
        return accuracies[-1]

    monkeypatch.setattr(probes, "compute_accuracy", record_accuracy)
    probes.predict_lbfgs(features, labels, features, 4)
    assert accuracies[0] == 1
    accuracies.clear()
    probes.predict_lbfgs(features, labels, features, 4, group_ids)
    assert max(accuracies) < 1


def test_the_interval_counts_groups():
    group_ids = np.arange(20).repeat(10)
    scores = protocol.Predictions(group_ids % 2, {"knn": np.zeros(200, int)}, group_ids).scores
    assert scores["knn_interval"] == compute_wilson_interval(0.5, 20)


def test_knn_finds_a_small_class_among_few_images():
    labels = torch.tensor([0] * 280 + [1] * 20)
    features = torch.tensor([[5.0, 1.0], [5.0, -0.5]])[labels] + 0.1 * torch.randn(300, 2)
    assert probes.predict_knn(features, labels, features[-20:], 2).all()


@pytest.mark.slow
def test_data_opens_and_trains_with_a_read_only_home(tiny, model, tmp_path, monkeypatch):
    prepared, unprepared = write_jpeg_copies("prepared", 12), write_jpeg_copies("unprepared", 8)
    fastssl.prepare(prepared)
    home = tmp_path / "home"
    files_before = {path for path in home.rglob("*") if path.is_file()}
    open_temporary_file = tempfile.TemporaryFile

    def reject_home(*args, dir=None, **options):  # file permissions do not apply to root
        if dir and Path(dir).is_relative_to(home):
            raise OSError(errno.EROFS, "Read-only file system")
        return open_temporary_file(*args, dir=dir, **options)

    monkeypatch.setattr(tempfile, "TemporaryFile", reject_home)
    run = fastssl.train(**tiny | {"data": str(prepared), "max_steps": 2}, out="run")
    assert fastssl.eval(run)["images"] == 36 and fastssl.eval(model, unprepared)["images"] == 24
    with pytest.raises(UsageError, match="is read-only"):
        fastssl.prepare(unprepared)
    assert {path for path in home.rglob("*") if path.is_file()} == files_before
