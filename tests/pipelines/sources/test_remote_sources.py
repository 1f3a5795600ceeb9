"""The reference for a source in object storage is its local copy."""

import gc
import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from fastssl_pipelines.preparation.prepare import has_source_changed, open_dataset, prepare
from fastssl_pipelines.sources import remote_files
from fastssl_pipelines.utils import remote
from fastssl_pipelines.utils.errors import StorageError, UsageError
from support.images import (
    encode_npy,
    encode_tar,
    encode_zip,
    make_file_names,
    make_mask_files,
    make_noise_files,
    write_files,
)
from support.object_storage import ACCESS_KEY, BUCKET

CLASS_FILES = make_noise_files(make_file_names("cat", "cat-2", "dog", count=6))
FLAT_FILES = make_noise_files(make_file_names("", count=12))


def make_table(labels):
    return "".join(["file,label\n", *map("{},{}\n".format, FLAT_FILES, labels)]).encode()


def encode_parquet(files):
    images = [{"bytes": content, "path": name} for name, content in files.items()]
    parquet.write_table(pa.table({"image": images}), buffer := io.BytesIO())
    return buffer.getvalue()


def upload_files(url, files):
    for name, content in files.items():
        remote.write_object(f"{url}/{name}", content)
    return url


def describe_content(dataset):
    names = {split: dataset.read_names(split) for split in dataset.manifest.splits}
    return dataset.manifest.model_dump(include={"identity", "classes", "mask_hash", "summary", "skipped"}), names


@pytest.fixture
def url(tmp_path):
    return f"memory://{tmp_path.name}/data"


MASK_FILES = make_mask_files(make_file_names("masks", count=12))
SEGMENTATION_FILES = MASK_FILES | {
    name.replace("masks", "images"): content for name, content in zip(MASK_FILES, FLAT_FILES.values(), strict=True)
}
SOURCES = {
    "classes": ("", CLASS_FILES | {".git/a/1.png": b"1", ".git/2.png": b"2", "dog/empty.png": b""}),
    "outputs": ("", CLASS_FILES | {"run/run.json": b'{"data_identity": 1}', "run/a/1.png": b"1"}),
    "table": ("", FLAT_FILES | {"labels.csv": make_table("ab" * 6)}),
    "masks": ("", SEGMENTATION_FILES),
    "zip": ("/a.zip", {"a.zip": encode_zip(CLASS_FILES)}),
    "tars": ("", {"a.tar": encode_tar(CLASS_FILES), "b.tar": encode_tar(make_noise_files(list(CLASS_FILES), 1))}),
    "parquet": ("/a.parquet", {"a.parquet": encode_parquet(FLAT_FILES)}),
    "array": ("/a.npy", {"a.npy": encode_npy(np.random.default_rng(0).integers(256, size=(9, 8, 8, 3), dtype="u1"))}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_remote_source_matches_its_local_copy(kind, url):
    suffix, files = SOURCES[kind]
    expected = prepare(f"{write_files(Path('data'), files)}{suffix}")
    assert describe_content(prepare(upload_files(url, files) + suffix)) == describe_content(expected)
    assert bool(expected.manifest.mask_hash) == (kind == "masks")


@pytest.mark.parametrize("table", ["data/labels.csv", "data/meta/notes.dat", "elsewhere.csv"])
def test_changed_table_invalidates_the_cache(url, table):
    table_url = f"{url.removesuffix('data')}{table}"
    labels = None if table == "data/labels.csv" else f"{table_url}:label"
    remote.write_object(table_url, make_table("ab" * 6))
    dataset = prepare(upload_files(url, FLAT_FILES), labels=labels)
    assert dataset.manifest.classes == ["a", "b"] and not has_source_changed(dataset)
    remote.write_object(table_url, make_table("cd" * 6))
    assert prepare(url, labels=labels).manifest.classes == ["c", "d"]


def test_large_files_pass_through_temporary_copies(url, monkeypatch, tmp_path):
    expected = prepare(write_files(Path("data"), CLASS_FILES))
    monkeypatch.setattr(remote_files, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert describe_content(prepare(upload_files(url, CLASS_FILES))) == describe_content(expected)
    gc.collect()
    assert not list(tmp_path.glob("fastssl-*"))


def test_remote_and_local_sources_merge(url):
    directory = write_files(Path("local"), make_noise_files(list(CLASS_FILES), seed=1))
    assert prepare([upload_files(url, CLASS_FILES), f"{url}/dog", directory]).manifest.image_count == 36


def test_missing_source_is_named(url):
    with pytest.raises(UsageError, match=f"{url} does not exist"):
        prepare(url.replace("//", "//user:secret@"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [("classes", "dog/3.png"), ("masks", "masks/3.png"), ("tars", "b.tar")])
def test_outage_never_skips_a_file(s3, monkeypatch, kind, name):
    monkeypatch.setenv("FASTSSL_STORAGE_TIMEOUT", "0")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    upload_files(url := f"{s3.url}/data", files := SOURCES[kind][1])
    s3.proxy.choose_fault = lambda method, path: "cut" if path.endswith(name) else None
    with pytest.raises(StorageError, match=f"cannot read {url}/{name}"):
        prepare(url)
    s3.proxy.choose_fault = lambda method, path: None
    assert describe_content(prepare(url)) == describe_content(prepare(write_files(Path("data"), files)))
    s3.proxy.requests.clear()
    open_dataset(url)
    assert not any(path.endswith((".png", ".tar")) for _, path in s3.proxy.requests)


@pytest.mark.slow
def test_signature_is_neither_logged_nor_stored(s3, capsys):
    upload_files(s3.url, {"a.zip": encode_zip(CLASS_FILES)})
    parameters = {"Bucket": BUCKET, "Key": f"{s3.url.rpartition('/')[2]}/a.zip"}
    assert (
        prepare(s3.server.create_client().generate_presigned_url("get_object", parameters)).manifest.image_count == 18
    )
    assert ACCESS_KEY not in "".join(capsys.readouterr())
    assert not any(ACCESS_KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())
