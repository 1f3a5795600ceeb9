"""Prepared datasets are immutable, and identical ones are cached once."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL.PngImagePlugin import PngInfo

import fastssl
from fastssl import UsageError, cli
from fastssl_pipelines.preparation.prepare import find_dataset, has_source_changed, needs_download, open_dataset
from fastssl_pipelines.preparation.versions import get_cache_prefix
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.locks import acquire_shared_lock
from fastssl_pipelines.utils.outputs import make_provenance_tag
from support.cifar_files import assert_matches_cifar_sample, write_batches
from support.images import encode_image, make_image_files, make_smooth_image, read_samples, write_files

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1.tar.xz"
LOCKING_SCRIPT = """
import sys
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.storage.locks import acquire_shared_lock
acquire_shared_lock(dataset := open_dataset(sys.argv[1]))
print("torch" in sys.modules, flush=True)
input()
"""


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "photos", make_image_files(""))


def modify_source(source):
    (source / "0.png").unlink()
    write_files(
        source, {"new.png": encode_image(make_smooth_image(99)), "newer.png": encode_image(make_smooth_image(98))}
    )


def list_cache_names():
    return [entry.name for entry in fastssl.cache()]


def convert_to_first_release(dataset, **overrides):
    fields = json.loads((dataset.directory / "dataset.json").read_text()) | overrides
    old_fields = {key: value for key, value in fields.items() if key not in ("reading", "rules", "summary", "repeats")}
    (dataset.directory / "dataset.json").write_text(json.dumps(old_fields, indent=2))
    shutil.rmtree(dataset.directory.parents[1] / "index")
    return dataset.directory.rename(get_cache_prefix(dataset.manifest.name))


def test_larger_views_do_not_modify_a_cached_dataset(tmp_path):
    source = str(write_files(tmp_path / "photos", {"a.png": encode_image(make_smooth_image(size=(400, 400)))}))
    trained = open_dataset(source, 224)
    assert open_dataset(source, 384).manifest.size == 384
    assert PreparedDataset(trained.directory).manifest == trained.manifest == open_dataset(source, 224).manifest


@pytest.mark.parametrize("options", [{}, {"out": "out"}, {"out": "out", "format": "wds"}])
def test_a_run_keeps_its_data_when_the_source_changes(source, options):
    trained = fastssl.prepare(source, **options)
    before = read_samples(trained)
    assert not has_source_changed(trained)
    modify_source(source)
    assert has_source_changed(trained)
    assert len(read_samples(fastssl.prepare(source, **options))) == 6
    np.testing.assert_equal(read_samples(trained), before)
    np.testing.assert_equal(read_samples(find_dataset(trained.manifest.identity, trained.directory)), before)
    assert find_dataset("0" * 64, trained.directory) is None


@pytest.mark.parametrize("options", [{}, {"out": "out"}])
def test_touched_files_are_read_once_more_and_not_stored_again(source, capsys, options):
    first = fastssl.prepare(source, **options)
    entries = list_cache_names()
    os.utime(source / "0.png", (1, 1))
    assert fastssl.prepare(source, **options).directory == first.directory and list_cache_names() == entries
    capsys.readouterr()
    assert not has_source_changed(fastssl.prepare(source, **options))
    assert "Preparing" not in capsys.readouterr().err


def test_small_images_are_stored_once_for_views_of_any_size(source):
    assert len({open_dataset(str(source), size).directory for size in (512, 32, 300)}) == 1


def test_known_dataset_of_the_first_release_is_found_without_its_source(tmp_path):
    directory = convert_to_first_release(fastssl.prepare("cifar10", write_batches(tmp_path / "in"), format="wds"))
    shutil.rmtree(tmp_path / "in")
    assert not needs_download("cifar10") and needs_download("cifar100")
    assert open_dataset("cifar10", 32).directory == fastssl.prepare("cifar10").directory == directory
    assert_matches_cifar_sample(open_dataset("cifar10"))


def test_cache_of_the_first_release_is_reused_until_the_source_changes(source):
    directory = convert_to_first_release(fastssl.prepare(source))
    assert open_dataset(str(source)).directory == directory and len(list_cache_names()) == 1
    modify_source(source)
    assert open_dataset(str(source)).directory != directory and len(read_samples(PreparedDataset(directory))) == 5


@pytest.mark.parametrize(
    ("labels", "hashed_labels"),
    [
        ({}, "{}"),
        ({"labels.csv": b"file,label\n0.png,a\n"}, "{}"),
        ({"0.cls": b"3\n", "1.cls": b"-1"}, "{'0': Label(order=3, name='3'), '1': None}"),
    ],
)
def test_fingerprint_of_the_first_release_reports_no_false_change(source, labels, hashed_labels):
    write_files(source, labels)
    states = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(source.glob("*.png"))]
    fingerprint = hashlib.sha256(("".join(map(str, states)) + hashed_labels).encode()).hexdigest()
    dataset = PreparedDataset(convert_to_first_release(fastssl.prepare(source), source_fingerprint=fingerprint))
    assert not has_source_changed(dataset)
    modify_source(source)
    assert has_source_changed(dataset) == (not labels)  # the first release's hash of label files is not recomputed


@pytest.mark.parametrize("format", ["beton", "wds"])
def test_format_1_opens(tmp_path, format):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(tmp_path, filter="data")
    dataset = open_dataset(f"./{format}")
    assert len(read_samples(dataset)) == sum(split.images for split in dataset.manifest.splits.values())


def test_data_of_another_source_is_replaced_only_with_overwrite(source, tmp_path):
    first = fastssl.prepare(source, out="out")
    other = write_files(tmp_path / "other", make_image_files("", count=7))
    with pytest.raises(UsageError, match=r"prepared data of .*photos.*--overwrite"):
        fastssl.prepare(other, out="out")
    assert len(read_samples(fastssl.prepare(other, out="out", overwrite=True))) == 7
    assert len(read_samples(find_dataset(first.manifest.identity, first.directory))) == 5


def test_overwrite_preserves_user_files(source, tmp_path):
    user_files = {"thesis.txt": b"1", "train.beton": b"2", "test.beton": b"3", "notes/a.txt": b"4"}
    out = write_files(tmp_path / "out", user_files)
    fastssl.prepare(source, out=out, overwrite=True)
    modify_source(source)
    assert len(read_samples(fastssl.prepare(source, out=out, overwrite=True))) == 6
    user_files["train.beton.old"] = user_files.pop("train.beton")
    assert {name: (out / name).read_bytes() for name in user_files} == user_files


def test_run_directories_are_skipped(tmp_path):
    np.save("images.npy", np.stack([make_smooth_image(seed) for seed in range(6)]))
    first = open_dataset(".")
    write_files(tmp_path, {"runs/a/run.json": b'{"data_identity": "0"}'})
    np.savez("runs/a/findings.npz", thumbnails=np.zeros((40, 32, 32, 3), np.uint8))
    assert not has_source_changed(first) and len(read_samples(open_dataset("."))) == 6


@pytest.mark.parametrize("age", ["new", "old"])
def test_previews_are_skipped(tmp_path, age):
    source = write_files(tmp_path / "photos", make_image_files("", count=40))
    first = open_dataset(str(source))
    text = PngInfo()
    text.add_text("Software", make_provenance_tag("preview"))
    make_smooth_image().save(source / "views.png", pnginfo=text)
    if age == "old":
        os.utime(source / "views.png", (1, 1))
    assert has_source_changed(first) == (age == "old")
    assert open_dataset(str(source)).directory == first.directory


@pytest.mark.parametrize("name", ["lost+found", "private"])
def test_unreadable_directory_is_skipped(source, monkeypatch, capsys, name):
    def scan_directory(path, original=os.scandir):
        if str(path).endswith(name):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original(path)

    (source / name).mkdir()
    monkeypatch.setattr(os, "scandir", scan_directory)
    assert len(read_samples(fastssl.prepare(source))) == 5
    assert f"{name}/" in capsys.readouterr().err


def test_the_cache_lists_sizes_and_removes_what_is_named(source, tmp_path, capsys):
    small = fastssl.prepare(source, size=8)
    large = fastssl.prepare(source, size=64)
    write_files(tmp_path / "home", {"downloads/svhn/a.mat": os.urandom(2**16)})
    sizes = {entry.directory: entry.size for entry in fastssl.cache()}
    assert 0 < sizes[small.directory] < 2**20 < (small.directory / "train.beton").stat().st_size
    cli.main(["cache"])
    assert "65.5 kB  downloads/svhn" in capsys.readouterr().out
    for name in ("..", "data", "", str(tmp_path)):
        with pytest.raises(UsageError, match="matches no cache entry"):
            fastssl.cache(["downloads/svhn", name])
    cli.main(["cache", "--remove", small.directory.name, "downloads/svhn"])
    assert list_cache_names() == [f"data/{large.directory.name}"]
    fastssl.cache(source)
    assert list_cache_names() == [] and open_dataset(str(source)).manifest.size == 256


def test_archived_version_can_be_removed_once_its_run_ends(source, tmp_path):
    trained = fastssl.prepare(source, out="out")
    acquire_shared_lock(trained)
    modify_source(source)
    fastssl.prepare(source, out="out")
    with pytest.raises(UsageError, match="is training on"):
        fastssl.cache(list_cache_names())
    del trained
    fastssl.cache(list_cache_names())
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "out", "home"}


def test_dataset_locked_by_another_process_is_not_removed(source):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LOCKING_SCRIPT, source], text=True, **pipes) as process:
        assert process.stdout.readline() == "False\n", "preparing must not import torch"
        with pytest.raises(UsageError, match="is training on"):
            fastssl.cache(source)
        process.kill()
    assert len(fastssl.cache(source)) == 1


def test_out_inside_a_class_directory_is_rejected(tmp_path):
    source = write_files(tmp_path / "pets", make_image_files("cat", "dog"))
    with pytest.raises(UsageError, match="contains files of the source"):
        fastssl.prepare(source, out=source / "cat", overwrite=True)
    assert fastssl.prepare(source, out=source / "prepared").manifest.classes == ["cat", "dog"]
