"""The known datasets, read from their official files."""

import shutil
from pathlib import Path

import pytest
from torchvision import datasets

import fastssl
from fastssl import UsageError
from fastssl.config.recipes import load_recipe
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.sources.registry import KNOWN_DATASETS
from support.cifar_files import assert_matches_cifar_sample, write_batches
from support.images import make_image_files, write_files
from support.native_files import (
    VALIDATION,
    WRITERS,
    build_hub_files,
    read_prepared_splits,
    read_with_torchvision,
    write_official_files,
)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_native_files_read_as_in_torchvision(root, name, packed):
    WRITERS[name](root)
    source = (
        root
        if not packed
        else shutil.make_archive("svhn", "zip", root)
        if name == "svhn"
        else write_official_files(name, root)[0]
    )
    assert read_prepared_splits(fastssl.prepare(name, source)) == read_with_torchvision(name, root)


def test_each_dataset_is_found_in_a_shared_root(root):
    names = ("cifar100", "svhn", "stl10")
    for name in names:
        WRITERS[name](root)
    assert_matches_cifar_sample(fastssl.prepare("cifar10", write_batches(root)))
    for name in names:
        assert read_prepared_splits(fastssl.prepare(name, root)) == read_with_torchvision(name, root)


def test_each_dataset_is_found_among_shared_archives(tmp_path, root):
    root.mkdir()
    shutil.move(shutil.make_archive("cifar-10-python", "gztar", write_batches(tmp_path / "batches")), root)
    for name in ("cifar100", "svhn", "stl10"):
        WRITERS[name](tmp_path / name / "files")
        for path in write_official_files(name, tmp_path / name / "files"):
            shutil.copy(path, root)
    assert_matches_cifar_sample(fastssl.prepare("cifar10", root))
    assert_matches_cifar_sample(fastssl.prepare(root))
    for name in ("cifar100", "svhn", "stl10"):
        assert read_prepared_splits(fastssl.prepare(name, root)) == read_with_torchvision(
            name, tmp_path / name / "files"
        )


def test_hub_copy_of_svhn_excludes_the_extra_split(root, tmp_path):
    WRITERS["svhn"](root)
    expected = read_with_torchvision("svhn", root)
    assert (
        read_prepared_splits(fastssl.prepare("svhn", write_files(tmp_path / "hub", build_hub_files("svhn", expected))))
        == expected
    )


@pytest.mark.parametrize("change", ["sorted", "saved on Windows", "lost"])
def test_tiny_imagenets_validation_labels(root, change):
    WRITERS["tiny-imagenet"](root)
    expected, val = read_with_torchvision("tiny-imagenet", root), root / "tiny-imagenet-200" / "val"
    annotations = (val / "val_annotations.txt").read_bytes()
    (val / "val_annotations.txt").unlink()
    if change == "lost":
        with pytest.raises(UsageError, match=r"val_0\.JPEG .*val_annotations"):
            fastssl.prepare("tiny-imagenet", root)
        return
    if change == "sorted":
        write_files(val, {f"{wnid}/{name}": (val / "images" / name).read_bytes() for name, wnid in VALIDATION.items()})
        shutil.rmtree(val / "images")
    else:
        (val / "val_annotations.txt").write_bytes(b"\xef\xbb\xbf" + annotations.replace(b"\n", b"\r\n") + b"\r\n")
    assert read_prepared_splits(fastssl.prepare("tiny-imagenet", root)) == expected


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("cifar100", "cifar-100-python/train"),
        ("svhn", "test_32x32.mat"),
        ("stl10", "stl10_binary/unlabeled_X.bin"),
        ("stl10", "stl10_binary/train_y.bin"),
    ],
)
@pytest.mark.parametrize("fraction", [0, 0.6])
def test_truncated_file_is_rejected(root, name, file, fraction):
    WRITERS[name](root)
    data = (root / file).read_bytes()
    (root / file).write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(UsageError, match="corrupt"):
        fastssl.prepare(name, root)


def test_stl_images_without_labels_are_rejected(root):
    WRITERS["stl10"](root)
    with pytest.raises(UsageError, match=r"train_y\.bin"):
        fastssl.prepare("stl10", root / "stl10_binary" / "train_X.bin")


@pytest.mark.parametrize(("files", "name"), [("svhn", "cifar10"), ("cifar100", "svhn"), ("stl10", "tiny-imagenet")])
def test_files_of_another_dataset_are_rejected(root, files, name):
    WRITERS[files](root)
    with pytest.raises(UsageError, match=f"contains no images.*files of {name}"):
        fastssl.prepare(name, root)


def test_a_converted_cifar10_is_not_taken_for_cifar100(root):
    shards = fastssl.prepare("cifar10", write_batches(root), out="first")
    files = build_hub_files("cifar100", read_prepared_splits(shards))
    with pytest.raises(UsageError, match="is not cifar100"):
        fastssl.prepare("cifar100", write_files(root.parent / "hub", files))


def test_a_path_is_never_taken_for_a_name():
    directory = write_files(Path("svhn"), make_image_files("a", "b"))
    assert (
        fastssl.prepare(directory).manifest.classes
        == open_dataset(load_recipe(data=directory).dataset.data).manifest.classes
        == ["a", "b"]
    )


def test_urls_and_checksums_match_torchvision():
    archives = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100, "stl10": datasets.STL10}
    for name, reference in archives.items():
        assert KNOWN_DATASETS[name].md5_by_url == {reference.url: reference.tgz_md5}
    assert KNOWN_DATASETS["svhn"].md5_by_url == {
        url: md5 for url, _, md5 in map(datasets.SVHN.split_list.get, ("train", "test"))
    }
