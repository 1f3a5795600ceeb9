import io
import json
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fastssl
from fastssl import UsageError
from fastssl_pipelines.sources import archives
from support.cifar_files import CLASSES, IMAGES, LABELS, assert_matches_cifar_sample, write_batches, write_parquet
from support.images import encode_image, make_image_files, read_samples, write_files


def read_assignments(dataset):
    return {name: (split, label) for name, (split, label, _) in read_samples(dataset).items()}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("archive", [None, "gztar", "zip"])
def test_cifar_batches(tmp_path, protocol, archive):
    source = write_batches(tmp_path / "in", protocol)
    assert_matches_cifar_sample(
        fastssl.prepare("cifar10", shutil.make_archive("copy", archive, source) if archive else source)
    )


def test_cifar_batches_as_torchvision_reads_them_beside_their_archive(tmp_path, monkeypatch):
    from torchvision.datasets import cifar

    root = write_batches(tmp_path / "data")
    shutil.move(shutil.make_archive("cifar-10-python", "gztar", root), root)
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    reference, actual = cifar.CIFAR10(root), read_samples(fastssl.prepare("cifar10", root)).values()
    expected = {(reference.classes[label], np.asarray(image).tobytes()) for image, label in reference}
    assert {(label, pixels.tobytes()) for split, label, pixels in actual if split == "train"} == expected


def test_a_python_2_pickle(tmp_path):
    """The official archive stores an array's bytes as a Python 2 string, which no Python 3 writes."""
    rows = IMAGES["train"].transpose(0, 3, 1, 2).reshape(-1, 3072)
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x14M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
        b"T" + rows.nbytes.to_bytes(4, "little") + rows.tobytes() + b"tb"
    )
    labels = b"](" + b"".join(b"K" + bytes([label]) for label in LABELS["train"]) + b"e"
    batch = b"\x80\x02}(U\x04data" + array + b"U\x06labels" + labels + b"u."
    np.testing.assert_array_equal(pickle.loads(batch, encoding="latin1")["data"], rows)
    directory = write_batches(tmp_path / "in") / "cifar-10-batches-py"
    for path in directory.glob("data_batch_*"):
        path.unlink()
    (directory / "data_batch_1").write_bytes(batch)
    assert_matches_cifar_sample(fastssl.prepare("cifar10", directory))


@pytest.mark.parametrize("name", ["data_batch_1", "images.npy"])
def test_a_pickle_never_runs_code(tmp_path, name):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(UsageError, match="corrupt"):
        fastssl.prepare(write_files(tmp_path / "in", {name: pickle.dumps({"data": Payload()})}))
    assert not (tmp_path / "ran").exists()


def test_cifar_from_parquet_directories_arrays_and_beton(tmp_path):
    assert_matches_cifar_sample(first := fastssl.prepare("cifar10", write_parquet(tmp_path / "parquet"), out="first"))
    pngs = {
        f"{split}/{CLASSES[LABELS[split][i]]}/{i}.png": encode_image(Image.fromarray(x))
        for split in IMAGES
        for i, x in enumerate(IMAGES[split])
    }
    assert_matches_cifar_sample(fastssl.prepare("cifar10", write_files(tmp_path / "png", pngs)))
    for split in IMAGES:
        (tmp_path / "npy").mkdir(exist_ok=True)
        np.save(tmp_path / "npy" / f"X_{split}.npy", IMAGES[split].transpose(0, 3, 1, 2) / 255)
        np.save(tmp_path / "npy" / f"y_{split}.npy", LABELS[split][:, None])
    assert_matches_cifar_sample(fastssl.prepare("cifar10", tmp_path / "npy"))
    (first.directory / "dataset.json").unlink()
    assert_matches_cifar_sample(fastssl.prepare("cifar10", first.directory))


def test_from_rejects_other_data(tmp_path):
    with pytest.raises(UsageError, match="is not cifar10"):
        fastssl.prepare("cifar10", write_files(tmp_path / "in", make_image_files("a", "b")))
    assert list((tmp_path / "home" / "data").iterdir()) == []


def test_parquet_takes_class_names_from_its_metadata(tmp_path):
    features = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["zebra", "ant"]}}}})}
    cells = [{"bytes": data, "path": name} for name, data in make_image_files("", count=3).items()]
    pq.write_table(pa.table({"image": cells, "label": [1, 0, -1]}, metadata=features), "a.parquet")
    assert read_assignments(fastssl.prepare("a.parquet")) == {
        "0.png": ("train", "ant"),
        "1.png": ("train", "zebra"),
        "2.png": ("train", None),
    }


@pytest.mark.parametrize(
    "directories", [[""], ["only"], ["2021/a", "2021/b", "2022/c/d"], ["", "", "x"], ["train"], ["test"]]
)
def test_flat_and_nested_directories_have_no_labels(tmp_path, directories):
    assignments = read_assignments(fastssl.prepare(write_files(tmp_path / "in", make_image_files(*directories))))
    assert assignments == dict.fromkeys(make_image_files(*directories), ("train", None))


def test_one_directory_per_image_has_no_classes(tmp_path):
    assert fastssl.prepare(write_files(tmp_path / "in", make_image_files(*"abcdef", count=1))).manifest.classes == []


@pytest.mark.parametrize("archive", [None, "zip", "tar", "gztar", "xztar"])
@pytest.mark.parametrize("test_directory", ["test", "Val", "validation"])
def test_classes_map_by_name_across_splits(tmp_path, archive, test_directory):
    directories = {
        "train/ant": "ant",
        "train/bee": "bee",
        "train/caf\u00e9": "caf\u00e9",
        f"{test_directory}/cafe\u0301": "caf\u00e9",
    }
    source = write_files(tmp_path / "in" / "wrapper", make_image_files(*directories, "train/.hidden")).parent
    assignments = read_assignments(fastssl.prepare(shutil.make_archive("copy", archive, source) if archive else source))
    expected = {
        directory: ("train" if "train" in directory else "test", label) for directory, label in directories.items()
    }
    assert assignments == {
        f"wrapper/{name}": expected[name.rpartition("/")[0]] for name in make_image_files(*directories)
    }


def test_without_a_test_split_a_random_holdout_is_used(tmp_path, capsys):
    source = write_files(tmp_path / "in", make_image_files("a", "b", count=30))
    dataset = fastssl.prepare(source)
    assert {name: split.images for name, split in dataset.manifest.splits.items()} == {"train": 54, "test": 6}
    assert "seeded 10%" in capsys.readouterr().err and set(dataset.open_split("train").records["label"][:8]) == {0, 1}
    assert fastssl.prepare(source, out="again").read_names("test") == dataset.read_names("test")


def test_prepared_shards_are_a_webdataset_source(tmp_path):
    shards = fastssl.prepare("cifar10", write_batches(tmp_path / "in"), out="shards", format="wds").directory
    (shards / "dataset.json").unlink()
    assert_matches_cifar_sample(fastssl.prepare("cifar10", shards))


def test_links_are_followed_and_loops_end(tmp_path):
    source, outside = (
        write_files(tmp_path / "in", make_image_files("z")),
        write_files(tmp_path / "outside", make_image_files("")),
    )
    for link, target in {
        source / "z/loop": source,
        source / "a": source / "z",
        source / "far": outside,
        outside / "back": outside,
    }.items():
        link.symlink_to(target)
    assert set(read_samples(fastssl.prepare(source))) == set(make_image_files("z", "far"))


def test_an_archive_writes_nothing_outside(tmp_path):
    (tmp_path / "deep").mkdir()
    with tarfile.open("deep/a.tar", "w") as archive:
        for name in ("../escaped.png", str(tmp_path / "absolute.png")):
            member, data = tarfile.TarInfo(name), make_image_files("")["0.png"]
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert len(read_samples(fastssl.prepare("deep/a.tar"))) == 2 and not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize("kind", ["zip", "gztar", "npz"])
def test_expansion_over_the_limit_is_rejected(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 10**6)
    np.savez_compressed("a.npz", images=np.zeros((10**4, 20, 20), np.uint8))
    source = (
        "a.npz"
        if kind == "npz"
        else shutil.make_archive("a", kind, write_files(tmp_path / "in", {"a.bmp": bytes(10**7)}))
    )
    with pytest.raises(UsageError, match="expands"):
        fastssl.prepare(source)


@pytest.mark.parametrize(
    "name", ["a.zip", "a.tar", "a.tar.gz", "a.parquet", "a.npz", "a.npy", "a.beton", "a.png", "a.txt"]
)
def test_file_with_invalid_content_is_rejected(tmp_path, name):
    with pytest.raises(UsageError):
        fastssl.prepare(write_files(tmp_path, {name: b"nonsense" * 100}) / name, out="out")
    assert {path.name for path in tmp_path.iterdir()} <= {name, "home"}


def test_truncated_archive_is_rejected(tmp_path):
    source = write_files(tmp_path / "in", make_image_files("", count=40))
    for kind in ("zip", "tar", "gztar"):
        path = tmp_path / shutil.make_archive("a", kind, source)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with pytest.raises(UsageError, match="corrupt"):
            fastssl.prepare(path)


@pytest.mark.parametrize("offset", [0, 100])
def test_tar_truncated_at_a_header_is_rejected(tmp_path, offset):
    path = tmp_path / shutil.make_archive("a", "tar", write_files(tmp_path / "in", make_image_files("")))
    with tarfile.open(path) as archive:
        path.write_bytes(path.read_bytes()[: archive.getmembers()[3].offset + offset])
    with pytest.raises(UsageError, match="corrupt"):
        fastssl.prepare(path)


def test_corrupt_zip_member_is_skipped(tmp_path):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, data in make_image_files("").items():
            archive.writestr(name, data)
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"IDAT", b"IDAX", 1))
    assert list(fastssl.prepare("a.zip").manifest.skipped) == ["0.png"]
