import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastssl
from fastssl import UsageError, cli
from fastssl.evaluation import probes
from support.helpers import read_csv_rows
from support.images import encode_image, write_files


def write_table(path, labels, **options):
    with Path(path).open("w", newline="") as file:
        csv.writer(file, **options).writerows([("name", "label"), *labels.items()])
    return path


def select_first(photo_labels, count):
    return dict(list(photo_labels.items())[:count])


def read_labels(path):
    return {row["name"]: row["label"] for row in read_csv_rows(path)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [80, 600])
def test_the_classifier_is_calibrated_and_as_accurate_as_scikit_learn(count):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    train_rows, test_rows = order[:count], order[count:]
    oracle = make_pipeline(StandardScaler(), LogisticRegressionCV(Cs=5, cv=3)).fit(
        images[train_rows], labels[train_rows]
    )
    vectors = torch.from_numpy(images).float()
    layer, out_of_fold = probes.fit_classifier(vectors[train_rows], torch.from_numpy(labels[train_rows]), 10)
    confidences, predictions = (tensor.numpy() for tensor in layer(vectors[test_rows]).softmax(1).max(1))
    is_correct = predictions == labels[test_rows]
    assert is_correct.mean() > oracle.score(images[test_rows], labels[test_rows]) - 0.01
    assert np.abs(np.bincount((10 * confidences).astype(int), confidences - is_correct)).sum() / len(is_correct) < 0.05
    assert np.mean(out_of_fold.argmax(1).numpy() == labels[train_rows]) == pytest.approx(
        is_correct.mean(), abs=0.7 / count**0.5
    )


def test_from_a_table_every_image_gets_its_label(finished_run, photo_labels, capsys):
    table = write_table("labels.csv", select_first(photo_labels, 9), delimiter=";")
    cli.main(["predict", str(finished_run), "photos", "--labelled", table, "--out", "all.csv"])
    rows = read_csv_rows("all.csv")
    assert list(rows[0]) == ["name", "label", "confidence", "is_outlier"] and read_labels("all.csv") == photo_labels
    assert {row["name"] for row in rows if float(row["confidence"]) == 1} == select_first(photo_labels, 9).keys()
    assert "accuracy on 9 labelled images of 3 classes: 100.0%" in capsys.readouterr().out


def test_label_spellings_are_normalized(finished_run, photo_labels):
    table = write_table(
        "labels.csv", select_first(photo_labels, 12) | {"0.png": "Red", "1.png": "green.", "2.png": " blue "}
    )
    assert read_labels(fastssl.predict(finished_run, "photos", table, out="all.csv").path) == photo_labels


def test_labeled_images_may_be_other_files_with_the_same_names(finished_run, photo_labels, write_photos):
    write_photos(
        "sorted", {f"{color}/{index}.png": color for color in set(photo_labels.values()) for index in (0, 1)}, 1
    )
    others = write_photos("others", {f"{index}.png": photo_labels[f"{index + 1}.png"] for index in range(6)}, seed=2)
    for labelled in ("sorted", shutil.make_archive("z", "zip", "sorted"), write_table("others/mine.csv", others)):
        assert read_labels(fastssl.predict(finished_run, "photos", labelled, out="all.csv").path) == photo_labels


def test_images_in_memory_and_in_containers_are_matched_by_name(finished_run, photo_labels):
    images = np.stack([Image.open(f"photos/{name}") for name in photo_labels])
    np.save("pack.npy", images)
    for source in (images, "pack.npy", fastssl.embed(finished_run, "pack.npy", "e.npz")):
        names = [row["name"] for row in read_csv_rows(fastssl.select(finished_run, source, 6, "next.csv"))]
        table = write_table("labels.csv", {name: photo_labels[f"{name.split('#')[-1]}.png"] for name in names})
        result = fastssl.predict(finished_run, source, table, out="all.csv")
        assert list(read_labels(result.path).values()) == list(photo_labels.values())


def test_a_wrong_label_is_listed_and_a_later_table_overrides_it(finished_run, photo_labels):
    table = write_table("labels.csv", photo_labels | {"4.png": "red"})
    result = fastssl.predict(finished_run, "photos", table, out="all.csv")
    assert [suspect[:3] for suspect in result.suspects] == [("4.png", "red", "green")]
    assert result.accuracy == pytest.approx(100 * 29 / 30, abs=0.01) and read_labels("all.csv")["4.png"] == "red"
    corrected = fastssl.predict(
        finished_run, "photos", [table, write_table("b.csv", {"4.png": "green"})], out="all.csv"
    )
    assert not corrected.suspects and read_labels("all.csv") == photo_labels


def test_one_label_per_class_gives_predictions_and_no_accuracy(finished_run, photo_labels):
    shutil.copy("photos/0.png", "photos/copy.png")
    table = write_table("labels.csv", select_first(photo_labels, 3) | {"copy.png": "red"})
    result = fastssl.predict(finished_run, "photos", table, out="all.csv")
    assert read_labels("all.csv") == photo_labels | {"copy.png": "red"} and (result.examples, result.accuracy) == (
        3,
        None,
    )


def test_tiles_of_one_file_stay_in_one_fold(finished_run):
    """The labels are uninformative, since each colour has a file in both classes."""
    for index, color in enumerate(np.repeat(np.eye(3), 2, 0)):
        pixels = np.random.default_rng(index).integers(0, 16, (32, 48, 3)) + (150 + 80 * (index % 2)) * color
        write_files(
            Path("large_images"),
            {f"{'ab'[index in (1, 2, 5)]}/{index}.png": encode_image(Image.fromarray(np.uint8(pixels)))},
        )
    result = fastssl.predict(finished_run, "large_images", out="all.csv", tile=16)
    assert result.examples == 36 and result.accuracy < 50


@pytest.mark.parametrize("file", ["classifier.safetensors", pytest.param("classifier.onnx", marks=pytest.mark.slow)])
def test_the_saved_classifier_reproduces_the_csv_file(finished_run, photo_labels, file):
    result = fastssl.predict(
        finished_run, "photos", write_table("labels.csv", select_first(photo_labels, 6)), out="a.csv", save=file
    )
    exec(result.usage, scope := {})
    rows = [row for row in read_csv_rows("a.csv") if row["name"] not in select_first(photo_labels, 6)]
    images = torch.stack([scope["preprocess"](Image.open(f"photos/{row['name']}")) for row in rows])
    confidences, predictions = scope["model"](images).softmax(1).max(1)
    assert [scope["classes"][prediction] for prediction in predictions] == [row["label"] for row in rows]
    assert confidences.tolist() == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-3)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("name\n0.png\n1.png\n", "holds no labels"),
        ("name,label\n0.png,\n1.png,\n", "holds no labels"),
        ("name,label\n0.png,red\n3.png,red\n", "every label is 'red'"),
        ("name,label\nx.png,red\ny.png,blue\n", "no row of labels.csv names an image"),
        ("name,colour,shape\n0.png,red,a\n1.png,red,a\n2.png,blue,b\n", "--labelled 'labels.csv:colour'"),
    ],
)
def test_an_invalid_table_is_rejected(model, photo_labels, table, message):
    Path("labels.csv").write_text(table)
    with pytest.raises(UsageError, match=message):
        fastssl.predict(model, "photos", "labels.csv", out="all.csv")
    assert not Path("all.csv").exists()


def test_images_without_labels_are_rejected(model, photo_labels):
    for labelled, message in [(None, "no image has a label"), ("photos", "has no labels"), ("x.csv", "does not exist")]:
        with pytest.raises(UsageError, match=message):
            fastssl.predict(model, "photos", labelled, out="all.csv")


def test_an_image_unlike_the_labeled_ones_is_an_outlier(finished_run, photo_labels):
    Image.new("RGB", (16, 16), "white").save("photos/white.png")
    result = fastssl.predict(finished_run, "photos", write_table("a.csv", select_first(photo_labels, 24)), out="b.csv")
    outliers = [row["name"] for row in read_csv_rows("b.csv") if int(row["is_outlier"])]
    assert "white.png" in outliers and len(outliers) == result.outlier_count <= 2
    assert f"{len(outliers)} image(s) are unlike" in result.summary and "up to 5%" in result.summary
    result = fastssl.predict(finished_run, "photos", write_table("a.csv", select_first(photo_labels, 4)), out="b.csv")
    assert {row["is_outlier"] for row in read_csv_rows("b.csv")} == {""} and "is_outlier is empty" in result.summary
