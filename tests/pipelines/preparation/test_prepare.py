import errno

import pytest

import fastssl
from fastssl import UsageError
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.storage import beton
from fastssl_pipelines.storage.dataset import PreparedDataset
from support.images import encode_image, make_image_files, make_smooth_image, read_samples, write_files


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "photos", make_image_files(""))


def get_manifest_mtime(dataset):
    return (dataset.directory / "dataset.json").stat().st_mtime_ns


def test_a_source_is_prepared_once_and_again_when_it_changes(source):
    first = get_manifest_mtime(open_dataset(str(source)))
    (source / "notes.txt").write_text("not data")
    assert get_manifest_mtime(open_dataset(str(source))) == first
    (source / "0.png").write_bytes(encode_image(make_smooth_image(99)))
    assert read_samples(open_dataset(str(source)))["0.png"][2].shape == (32, 48, 3)


def test_training_keeps_the_format_that_was_prepared(source):
    fastssl.prepare(source, format="wds")
    (source / "0.png").unlink()
    assert open_dataset(str(source)).manifest.format == "wds"


def test_larger_view_size_prepares_a_larger_version(tmp_path):
    source = str(write_files(tmp_path / "photos", {"a.png": encode_image(make_smooth_image(size=(400, 400)))}))
    assert [open_dataset(source, size).open_split("train").records["height"][0] for size in (224, 320, 64)] == [
        256,
        320,
        256,
    ]


def test_output_inside_the_source_is_not_read_as_data(source):
    first = fastssl.prepare(source, out=source / "prepared", format="wds")
    assert get_manifest_mtime(first) == get_manifest_mtime(fastssl.prepare(source, out=source / "prepared"))


@pytest.mark.parametrize("is_prepared", [False, True])
def test_directory_with_user_files_is_never_replaced(source, tmp_path, is_prepared):
    if is_prepared:
        fastssl.prepare(source, out="out")
    write_files(
        tmp_path / "out", {"thesis.txt": b"mine"} if is_prepared else {"dataset.json": b"{}", "train.beton": b"mine"}
    )
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    with pytest.raises(UsageError, match="did not write"):
        fastssl.prepare(source, out="out", size=8)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_failed_write_preserves_the_previous_output(source, tmp_path, monkeypatch):
    def raise_disk_full(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    fastssl.prepare(source, out="out")
    monkeypatch.setattr(beton, "write_beton_images", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fastssl.prepare(source, out="out", size=8)
    assert len(read_samples(PreparedDataset(tmp_path / "out"))) == 5
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "out", "home"}


def test_fewer_than_half_readable_is_an_error(source):
    write_files(source, {f"bad{number}.jpg": b"?" for number in range(6)})
    with pytest.raises(UsageError, match="only 5 of 11"):
        fastssl.prepare(source)


def test_a_truncated_file_is_named_or_prepared_again(source):
    directory = fastssl.prepare(source).directory
    with (directory / "train.beton").open("r+b") as file:
        file.truncate(5000)
    with pytest.raises(UsageError, match=r"train\.beton is corrupt"):
        open_dataset(str(directory))
    assert len(read_samples(open_dataset(str(source)))) == 5


@pytest.mark.parametrize("out", ["notes.txt/data", "notes.txt/my/data"])
def test_out_beneath_a_file_is_rejected(out, tmp_path):
    source = write_files(tmp_path / "in", make_image_files("a"))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"notes\.txt is a file.*--out"):
        fastssl.prepare(source, out=tmp_path / out)
