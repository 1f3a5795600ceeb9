"""Split assignment: duplicates, class matching across splits, and unlabelled data."""

from pathlib import Path

import numpy as np
import pytest

import fastssl
from fastssl_pipelines.storage.splits import Splits
from support.images import make_file_names, make_noise_files, read_samples, write_files

PETS = make_noise_files(make_file_names("train/cat", "train/dog", "test/cat", "test/dog", count=10))
IMAGES = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), dtype=np.uint8)


def prepare_directory(files):
    return fastssl.prepare(write_files(Path("in"), files))


def get_disjoint_sizes(splits):
    train, test = ({subset.reader.read_image(index).tobytes() for index in subset.indices} for subset in splits)
    assert not train & test
    return tuple(len(subset.indices) for subset in splits)


@pytest.mark.parametrize(
    ("extra_files", "sizes", "message"),
    [
        ({f"pets/{name}": data for name, data in PETS.items()}, (20, 20), "Left out 40 (exact copies"),
        ({"train/dog/x.png": PETS["test/cat/0.png"] + b"more"}, (20, 20), "Left out 1 (training images that are"),
        ({name: PETS[name.replace("test", "train")] for name in PETS}, (18, 2), "Left out 20 (test images with"),
    ],
    ids=["a nested copy", "one image in both", "the same files in both"],
)
def test_no_evaluated_image_has_a_copy_in_training(extra_files, sizes, message, capsys):
    assert get_disjoint_sizes(Splits.from_dataset(prepare_directory(PETS | extra_files), 0)) == sizes
    assert message in capsys.readouterr().err


def test_holdout_and_validation_images_have_no_duplicate_in_training():
    np.savez("a.npz", x=np.concatenate([IMAGES, IMAGES]), y=np.arange(80) % 2)
    dataset = fastssl.prepare("a.npz")
    assert sum(get_disjoint_sizes(Splits.from_dataset(dataset, 0))) == 80
    assert get_disjoint_sizes(Splits.from_dataset(dataset, 40))[1] == 40


def test_classes_match_ignoring_case_and_missing_ones_are_reported(capsys):
    dataset = prepare_directory(
        make_noise_files(make_file_names("train/Cat", "train/Sea Lion", "test/cat", "test/sea_lion", "test/owl"))
    )
    assert dataset.manifest.classes == ["Cat", "Sea Lion", "owl"]
    assert read_samples(dataset)["test/sea_lion/0.png"][:2] == ("test", "Sea Lion")
    assert "Training lacks the test classes owl" in capsys.readouterr().err


def test_training_classes_are_case_sensitive():
    dataset = prepare_directory(make_noise_files(make_file_names("train/a", "train/A", "test/a", "test/A")))
    assert [read_samples(dataset)[f"test/{name}/0.png"][1] for name in "aA"] == ["a", "A"]


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ((-1, 1), ["-1", "1"]),
        ((-1, 0, 1), ["0", "1"]),
        ((-2, -1, 0), ["-2", "-1", "0"]),
        ((3,), ["3"]),
        ((-1, 0), ["0"]),
    ],
)
def test_negative_labels_and_minimum_class_count(values, classes):
    labels = np.resize(values, 20)
    np.savez("a.npz", x_train=IMAGES[:20], y_train=labels, x_test=IMAGES[20:], y_test=labels)
    dataset = fastssl.prepare("a.npz")
    assert dataset.manifest.classes == classes
    assert Splits.from_dataset(dataset, 0).can_evaluate == (len(classes) > 1)


def test_without_a_training_split_val_trains_and_test_evaluates():
    samples = read_samples(prepare_directory(make_noise_files(make_file_names("val/a", "val/b", "test/a", "test/b"))))
    assert {(name.split("/")[0], sample[0]) for name, sample in samples.items()} == {("val", "train"), ("test", "test")}


@pytest.mark.parametrize(("split", "expected"), [("test", "test"), ("val", "val"), ("train", "holdout")])
def test_manifest_records_the_origin_of_the_test_split(split, expected):
    files = make_noise_files(make_file_names("train/a", "train/b", f"{split}/a", f"{split}/b", count=10))
    assert prepare_directory(files).manifest.test_origin == expected
