import shutil
from pathlib import Path

import numpy as np
import pytest

import fastssl
from fastssl.curation import selection
from fastssl.curation.selection import select_representatives
from support.helpers import read_csv_rows

NO_LABELED_VECTORS = np.empty((0, 8))


def make_clusters(*sizes):
    rng = np.random.default_rng(0)
    members = np.repeat(np.arange(len(sizes)), sizes)
    return (np.eye(8)[members] + 0.05 * rng.normal(size=(len(members), 8))).astype(np.float32), members


def select_names(*arguments, **options):
    return [row["name"] for row in read_csv_rows(fastssl.select(*arguments, out="next.csv", **options))]


def test_lazy_evaluation_matches_the_naive_greedy_algorithm():
    vectors = np.random.default_rng(0).normal(size=(150, 8)).astype(np.float32)
    unit = (centered := vectors - vectors.mean(0)) / np.linalg.norm(centered, axis=1, keepdims=True)
    kernel = np.exp(selection.KERNEL_SHARPNESS * (unit @ unit.T - 1))
    expected = []
    for _ in range(12):
        expected.append(np.maximum(kernel, kernel[expected].max(0, initial=0)).sum(1).argmax())
    assert select_representatives(vectors, np.arange(150), NO_LABELED_VECTORS, 12) == expected


def test_each_unlabeled_cluster_gets_a_representative(monkeypatch):
    monkeypatch.setattr(selection, "MIN_CANDIDATE_COUNT", 200)
    vectors, members = make_clusters(150, 60, 30, 15)
    assert members[select_representatives(vectors, np.arange(255), NO_LABELED_VECTORS, 4)].tolist() == [0, 1, 2, 3]
    assert members[select_representatives(vectors, np.arange(1, 255), vectors[:1], 3)].tolist() == [1, 2, 3]


def test_near_duplicates_are_selected_last():
    originals = np.random.default_rng(0).normal(size=(20, 8))
    vectors = np.concatenate([originals, originals + 1e-3]).astype(np.float32)
    assert len({row % 20 for row in select_representatives(vectors, np.arange(40), NO_LABELED_VECTORS, 20)}) == 20


def test_duplicates_and_labeled_images_are_skipped(finished_run, photo_labels, capsys):
    assert {photo_labels[name] for name in select_names(finished_run, "photos", 3)} == {"red", "green", "blue"}
    shutil.copy("photos/1.png", "photos/copy of 1.png")
    shutil.copy("photos/2.png", "photos/copy of 2.png")
    Path("done.csv").write_text("name,label\n2.png,blue\n3.png,\n")
    for name in ("sorted/red/a.png", "sorted/red/b.png", "sorted/green/a.png", "sorted/green/b.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("photos/0.png" if "red" in name else "photos/4.png", name)
    names = select_names(finished_run, "photos", 100, labelled=["done.csv", "sorted"])
    assert sorted(names) == sorted(photo_labels.keys() - {"0.png", "2.png", "4.png"})
    assert "Only 27 distinct images" in capsys.readouterr().err


def test_the_sources_own_labels_count_unless_every_image_has_one(model, write_photos):
    write_photos("photos", {f"{color}/{index}.png": color for color in ("red", "blue") for index in range(3)})
    assert len(select_names(model, "photos", 9)) == 6
    with pytest.raises(fastssl.UsageError, match="every image is labelled"):
        select_names(model, "photos", 9, labelled="photos")
    write_photos("photos", {"unlabelled/new.png": "green"})
    assert select_names(model, "photos", 9) == ["unlabelled/new.png"]
