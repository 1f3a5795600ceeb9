"""Container formats, text length limits and the fingerprint of a source."""

import hashlib
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastssl
from fastssl import UsageError
from fastssl_pipelines.preparation.migrations import matches_stored_fingerprint
from fastssl_pipelines.sources.source import Source
from support.images import encode_tar, encode_zip, make_file_names, make_noise_files, read_stored_pixels, write_files

SOURCE = Path("in")


def swap_names(first, second):
    first.rename("swapped")
    second.rename(first)
    Path("swapped").rename(second)


@pytest.mark.parametrize("change", ["swap files", "swap directories", "overwrite"])
def test_change_with_equal_size_and_mtime_is_prepared_again(change):
    files = make_noise_files(["a/0.bmp", "b/0.bmp"])
    write_files(SOURCE, files)
    for name in files:
        os.utime(SOURCE / name, ns=(0, 0))
    before = read_stored_pixels(fastssl.prepare(SOURCE))
    if change == "overwrite":
        shutil.copy2(SOURCE / "b/0.bmp", SOURCE / "a/0.bmp")
    else:
        swap_names(*(SOURCE / name / ("0.bmp" if change == "swap files" else "") for name in "ab"))
    np.testing.assert_array_equal(read_stored_pixels(fastssl.prepare(SOURCE))["a/0.bmp"], before["b/0.bmp"])


def test_moving_a_source_keeps_its_fingerprint():
    expected = Source(write_files(SOURCE, make_noise_files(make_file_names("a")))).fingerprint
    assert Source(SOURCE.rename("moved")).fingerprint == expected


def test_fingerprint_without_ctimes_from_an_earlier_release_matches():
    files = make_noise_files(["0.bmp"])
    os.utime(write_files(SOURCE, files) / "0.bmp", ns=(7, 7))
    stored = hashlib.sha256(f"('0.bmp', {len(files['0.bmp'])}, 7){{}}".encode()).hexdigest()
    assert matches_stored_fingerprint(Source(SOURCE), stored, reader_version=3)
    os.utime(SOURCE / "0.bmp", ns=(8, 8))
    assert not matches_stored_fingerprint(Source(SOURCE), stored, reader_version=3)


def test_overlong_file_name_is_rejected():
    Path("a.tar").write_bytes(encode_tar(make_noise_files(["0.png", "x" * 59_996 + ".png"])))
    with pytest.raises(
        UsageError, match=r"file name 'a\.tar/x+'\.\.\. has 60,0\d\d characters: expected at most 1,024"
    ):
        list(Source(Path("a.tar")).iter_all_samples())


@pytest.mark.parametrize("column", ["label", "path", "patient_id"])
def test_overlong_parquet_text_is_rejected(column):
    cells = {"label": "a", "path": "0.png", "patient_id": "1"} | {column: "x" * 1025}
    image = {"bytes": make_noise_files("a")["a"], "path": cells.pop("path")}
    pq.write_table(pa.Table.from_pylist([{"image": image, **cells}]), "a.parquet")
    with pytest.raises(UsageError, match="characters: expected at most 1,024"):
        fastssl.prepare(Path("a.parquet"))


@pytest.mark.parametrize("in_struct", [False, True])
@pytest.mark.parametrize(
    ("binary", "string"), [(pa.binary_view(), pa.string_view()), (pa.large_binary(), pa.large_string())]
)
def test_parquet_view_and_large_types_are_read(binary, string, in_struct):
    files = make_noise_files(["0.png", "1.png"])
    images = pa.array(files.values(), binary)
    if in_struct:
        images = pa.StructArray.from_arrays([images, pa.array(files, string)], ["bytes", "path"])
    pq.write_table(pa.table({"image": images, "label": pa.array(["cat", "dog"], string)}), "a.parquet")
    samples = Source(Path("a.parquet")).iter_dataset_samples()
    assert [(sample.payload, sample.label.name) for sample in samples] == list(
        zip(files.values(), ["cat", "dog"], strict=True)
    )


def test_zstandard_archives_are_read():
    pytest.importorskip("compression.zstd")
    files = make_noise_files(make_file_names("cat", "dog"))
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_ZSTANDARD) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    with tarfile.open("a.tar.zst", "w:zst") as archive:
        archive.add(write_files(SOURCE, files), "")
    for name in ("a.zip", "a.tar.zst"):
        assert {sample.name: sample.payload for sample in Source(Path(name)).iter_dataset_samples()} == files


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [("a.fits.gz", "FITS"), ("db/data.mdb", "LMDB"), ("a.MAT", "MATLAB"), ("a.tfrecord-0-of-2", "TFRecord")],
)
def test_unread_format_is_named(file_name, expected):
    files = {file_name: bytes(200)}
    write_files(SOURCE, files)
    Path("a.zip").write_bytes(encode_zip(files))
    for path in (SOURCE, SOURCE / file_name, Path("a.zip")):
        with pytest.raises(UsageError, match=rf"contains no images.*\({expected}\)"):
            fastssl.prepare(path)
    write_files(SOURCE, make_noise_files(["0.png"]))
    assert any(line.startswith("Left out 1 ") and expected in line for line in Source(SOURCE).get_notes())
