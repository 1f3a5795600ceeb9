"""Splits and labels in arrays and parquet, and links and name encodings in archives."""

import io
import json
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastssl
from fastssl import UsageError
from fastssl_pipelines.sources.source import Source
from support.images import encode_zip, make_file_names, make_noise_files, read_layout, read_samples, write_files

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 0, 1, 1, 0])
SPLITS = ["train"] * 4 + ["test"] * 2
EXPECTED = [(split, str(label)) for split, label in zip(SPLITS, LABELS, strict=True)]
FILES = make_noise_files([f"pictures/{index}.png" for index in range(6)])


@pytest.mark.parametrize(
    "names", ["trainX trainY testX testY", "xtrain ytrain xtest ytest", "training_images training_labels X_eval y_eval"]
)
@pytest.mark.parametrize("labels", [LABELS, np.eye(2)[LABELS]], ids=["numbers", "one-hot"])
def test_splits_in_the_names_of_arrays(names, labels):
    arrays = dict(zip(names.split(), (IMAGES[:4], labels[:4], IMAGES[4:], labels[4:]), strict=True))
    np.savez("train_and_test.npz", **arrays, masks=np.zeros((4, 8, 8), np.uint8))
    assert list(read_layout("train_and_test.npz").values()) == EXPECTED


def test_arrays_in_one_directory_per_split():
    for split, part in {"train": slice(4), "test": slice(4, 6)}.items():
        Path("in", split).mkdir(parents=True)
        np.save(f"in/{split}/x.npy", IMAGES[part])
        np.save(f"in/{split}/y.npy", LABELS[part])
    assert list(read_layout("in").values()) == EXPECTED[4:] + EXPECTED[:4]


def test_a_split_column_in_parquet():
    pq.write_table(pa.table({"image": list(FILES.values()), "Label": LABELS, "split": SPLITS}), "a.parquet")
    assert list(read_layout("a.parquet").values()) == EXPECTED


@pytest.mark.parametrize("source", ["in", "in/data.parquet"])
@pytest.mark.parametrize("cells", ["text", "records"])
def test_parquet_with_paths_and_no_bytes(source, cells):
    record = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    column = list(FILES) if cells == "text" else pa.array([{"path": name} for name in FILES], record)
    write_files(Path("in"), FILES)
    pq.write_table(pa.table({"image": column, "label": LABELS, "split": SPLITS}), "in/data.parquet")
    samples = read_samples(fastssl.prepare(source))
    assert [samples[name][:2] for name in FILES] == EXPECTED


def test_invalid_splits_and_labels_fail_prepare_but_not_inference():
    pq.write_table(pa.table({"image": list(FILES.values()), "split": LABELS}), "a.parquet")
    np.savez("a.npz", images=IMAGES, labels=LABELS[:5])
    for name, message in {"a.parquet": "'0' in its column split", "a.npz": "a label for each of its 6"}.items():
        with pytest.raises(UsageError, match=message):
            fastssl.prepare(name)
        assert len(list(Source(Path(name)).iter_all_samples())) == 6


def test_parquet_list_labels_are_ignored_with_a_note(capsys):
    pq.write_table(pa.table({"image": list(FILES.values()), "labels": [[0, 1]] * 6}), "a.parquet")
    assert [sample[:2] for sample in read_samples(fastssl.prepare("a.parquet")).values()] == [("train", None)] * 6
    assert "The column labels is not used for labels" in capsys.readouterr().err


def test_links_in_a_tar_are_read_or_counted(capsys):
    source = write_files(Path("in"), make_noise_files(["a.png"]))
    os.link(source / "a.png", source / "hard.png")
    (source / "soft.png").symlink_to("a.png")
    (source / "broken.png").symlink_to("gone.png")
    with tarfile.open("a.tar.gz", "w:gz") as archive:
        archive.add(source)
    assert set(read_samples(fastssl.prepare("a.tar.gz"))) == {"in/a.png", "in/hard.png", "in/soft.png"}
    assert "in/broken.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("utf-8", ["café", "thé"]),
        ("cp932", ["ソファ", "表"]),
        ("gbk", ["可回收物", "有害垃圾"]),
        ("cp949", ["고양이", "강아지"]),
        ("cp866", ["кошки", "лошади"]),
        ("cp437", ["café", "Größe"]),
    ],
)
def test_zip_name_encoding_is_detected(encoding, classes):
    """In Japanese, the second byte of a character can be a backslash."""
    placeholders = {name: letter * len(name.encode(encoding)) for name, letter in zip(classes, "QW", strict=True)}
    data = encode_zip(make_noise_files(make_file_names(*placeholders.values())))
    for name, placeholder in placeholders.items():
        data = data.replace(f"{placeholder}/".encode(), f"{name}/".encode(encoding))
    Path("a.zip").write_bytes(data)
    assert read_layout("a.zip") == {name: ("train", name.split("/")[0]) for name in make_file_names(*classes)}


def test_deflate64_is_rejected():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.png", FILES["pictures/0.png"])
        archive.infolist()[0].compress_type = 9
    Path("a.zip").write_bytes(buffer.getvalue())
    with pytest.raises(UsageError, match=r"deflate64.*unpack it"):
        fastssl.prepare("a.zip")


def test_an_array_of_class_names_is_not_taken_for_the_labels():
    np.savez("a.npz", images=IMAGES, label_names=["cat", "dog"], labels=LABELS)
    assert list(read_layout("a.npz").values()) == [("train", str(label)) for label in LABELS]


def test_multi_label_arrays_are_ignored_with_a_note(capsys):
    np.savez("a.npz", images=IMAGES, labels=np.ones((6, 3), int))
    assert fastssl.prepare("a.npz").manifest.classes == []
    assert "a.npz:labels is not used for labels" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["category", "ClassId", "breed"])
def test_other_columns_of_labels_in_parquet(column):
    features = {"breed": {"names": ["0", "1"], "_type": "ClassLabel"}}
    table = pa.table({"pixel_values": list(FILES.values()), "mask": [b"x"] * 6, column: LABELS, "split": SPLITS})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, "a.parquet")
    assert list(read_layout("a.parquet").values()) == EXPECTED


def test_unused_columns_of_parquet_are_named(capsys):
    pq.write_table(pa.table({"image": list(FILES.values()), "breed": LABELS}), "a.parquet")
    assert fastssl.prepare("a.parquet").manifest.classes == []
    assert "No labels are taken from the columns breed" in capsys.readouterr().err


def test_positional_labels_belong_to_the_images_of_their_own_file():
    Path("in").mkdir()
    np.savez("in/a.npz", IMAGES, LABELS)
    np.savez("in/b.npz", IMAGES, 1.0 - LABELS[:, None])
    np.savez("in/c.npz", IMAGES)
    assert [label for _, label in read_layout("in").values()] == [*"010110", *"101001", *[None] * 6]


@pytest.mark.parametrize("values", [np.arange(6), LABELS / 2, LABELS[:4]], ids=["row numbers", "fractions", "too few"])
def test_other_positional_arrays_are_not_labels(values):
    np.savez("a.npz", IMAGES, values)
    assert list(read_layout("a.npz").values()) == [("train", None)] * 6


def test_positional_splits_are_rejected():
    np.savez("a.npz", IMAGES[:4], LABELS[:4], IMAGES[4:], LABELS[4:])
    with pytest.raises(UsageError, match=r"x_test.*--labels none"):
        read_layout("a.npz")
    assert len(read_layout("a.npz", labels="none")) == len(list(Source(Path("a.npz")).iter_all_samples())) == 6
