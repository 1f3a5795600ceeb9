"""Compatibility of the storage formats with FFCV and DALI, and detection of corruption."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastssl
from fastssl import UsageError
from fastssl_pipelines.storage import beton, shards
from fastssl_pipelines.storage.dataset import PreparedDataset
from support.helpers import run_command
from support.images import encode_image, make_image_files, make_smooth_image, read_samples, write_files

IMAGES = np.stack([make_smooth_image(seed, (400, 300)) for seed in range(30)])  # more than one page

FFCV_WRITER_SCRIPT = """
import sys, numpy as np
from ffcv.fields import *
from ffcv.writer import DatasetWriter
fields = {"image": RGBImageField(sys.argv[1]), "label": IntField()}
samples = [(image, index % 7) for index, image in enumerate(np.load("images.npy"))]
if sys.argv[1] == "jpg":
    fields = {"weight": FloatField(), "notes": JSONField(), **fields, "vector": NDArrayField(np.dtype("f4"), (2,))}
    samples = [(0.5, {}, *sample, np.zeros(2, "f4")) for sample in samples]
DatasetWriter("reference.beton", fields, num_workers=int(sys.argv[2])).from_indexed_dataset(samples, chunksize=4)
"""


def write_with_ffcv(mode, worker_count):
    np.save("images.npy", IMAGES)
    run_command([sys.executable, "-c", FFCV_WRITER_SCRIPT, mode, str(worker_count)], check=True)
    return Path("reference.beton")


@pytest.mark.slow
def test_write_beton_matches_ffcv_byte_for_byte(needs):
    needs("ffcv")
    reader = beton.read_beton(write_with_ffcv("raw", 1))
    assert reader.records["label"].tolist() == [index % 7 for index in range(30)]
    offsets = beton.write_beton_index(Path("actual.beton"), reader.records)
    beton.write_beton_images(Path("actual.beton"), offsets, (image.tobytes() for image in IMAGES))
    assert Path("actual.beton").read_bytes() == Path("reference.beton").read_bytes()


@pytest.mark.slow
def test_ffcv_jpeg_field_is_read_among_other_fields(needs):
    needs("ffcv")
    samples = read_samples(fastssl.prepare(write_with_ffcv("jpg", 2), size=300))
    for index, image in enumerate(IMAGES):
        _, label, pixels = samples[f"reference.beton#{index}"]
        assert label == str(index % 7) and np.abs(pixels.astype(int) - image).mean() < 2


@pytest.mark.parametrize(("encoding", "os_cache"), [("raw", True), ("jpeg", False)])
@pytest.mark.slow
def test_ffcv_reads_prepared_data(needs, encoding, os_cache):
    needs("ffcv")
    import ffcv

    np.savez("a.npz", images=IMAGES, labels=np.arange(30) % 7)
    dataset = fastssl.prepare("a.npz", size=300, encoding=encoding)
    indices = [int(name.rpartition("#")[2]) for name in dataset.read_names("train")]
    loader = ffcv.Loader(str(dataset.directory / "train.beton"), len(indices), 1, os_cache)
    ((images, labels),) = list(loader)
    assert labels.flatten().tolist() == [index % 7 for index in indices]
    assert np.abs(images.numpy().astype(int) - IMAGES[indices]).mean() <= 2 * (encoding == "jpeg")


def test_an_image_larger_than_a_page():
    np.save("a.npy", large := np.stack([make_smooth_image(seed, (1800, 1700)) for seed in range(2)]))
    samples = read_samples(fastssl.prepare("a.npy", size=2000, encoding="raw"))
    np.testing.assert_array_equal([samples[f"a.npy#{index}"][2] for index in range(2)], large)


def test_dali_reads_the_shards_and_builds_the_same_indexes(needs, tmp_path, monkeypatch):
    needs("dali")
    from nvidia.dali import Pipeline, fn

    monkeypatch.setattr(shards, "MAX_SHARD_SAMPLES", 4)
    files = make_image_files("train/a", "train/b") | {
        "train/b/large.png": encode_image(make_smooth_image(size=(200, 150)))
    }
    reader = fastssl.prepare(write_files(tmp_path / "in", files), format="wds").open_split("train")
    assert len(reader.paths) == 3
    for path in reader.paths:
        subprocess.run([sys.executable, Path(sys.executable).with_name("wds2idx"), path, "reference.idx"], check=True)
        assert Path("reference.idx").read_text() == path.with_suffix(".idx").read_text()
    with Pipeline(len(reader), 1, None) as pipeline:
        paths = {
            "paths": [str(path) for path in reader.paths],
            "index_paths": [str(path.with_suffix(".idx")) for path in reader.paths],
        }
        data, label = fn.readers.webdataset(**paths, ext=["jpg;ppm", "cls"], missing_component_behavior="error")
        pipeline.set_outputs(fn.decoders.image(data), label)
    for index, (image, label) in enumerate(zip(*pipeline.run(), strict=True)):
        assert int(np.array(label).tobytes()) == reader.records["label"][index]
        assert (
            np.abs(np.array(image).astype(int) - reader.read_image(index)).mean() <= 1.5 * reader.records["jpeg"][index]
        )


def corrupt_file(path, rng, spans):
    """Truncate the file, or overwrite one byte in one of `spans`."""
    with path.open("r+b") as file:
        if rng.random() < 0.15:
            file.truncate(rng.integers(path.stat().st_size))
        else:
            file.seek(rng.integers(*spans[rng.integers(len(spans))]))
            file.write(rng.bytes(1))


def get_beton_index_spans(path):
    """Return the byte ranges of the header, the start of each descriptor, the rows and the allocation table."""
    return [(0, 24), (24, 41), (1065, 1082), (2106, 2106 + 9 * 24), (path.stat().st_size - 9 * 24, path.stat().st_size)]


@pytest.mark.parametrize(("format", "name"), [("beton", "train.beton"), ("wds", "train.table.npy")])
def test_a_corrupt_index_returns_correct_images_or_raises(tmp_path, monkeypatch, format, name):
    monkeypatch.setattr(beton, "DEFAULT_PAGE_SIZE", 4096)
    dataset = fastssl.prepare(write_files(tmp_path / "in", make_image_files("a", "b")), format=format)
    path, expected, rng, error_count = dataset.directory / name, read_samples(dataset), np.random.default_rng(0), 0
    shutil.copy(path, "original")
    for _ in range(300):
        shutil.copy("original", path)
        corrupt_file(path, rng, get_beton_index_spans(path) if format == "beton" else [(0, path.stat().st_size)])
        try:
            np.testing.assert_equal(read_samples(PreparedDataset(dataset.directory)), expected)
        except UsageError:
            error_count += 1
    assert 100 < error_count < 300


def test_a_corrupt_external_beton_never_reads_out_of_bounds(tmp_path, monkeypatch):
    """An external file has no checksum, so only corruption that makes it inconsistent is detected."""
    monkeypatch.setattr(beton, "DEFAULT_PAGE_SIZE", 4096)
    original = fastssl.prepare(write_files(tmp_path / "in", make_image_files("a", "b"))).directory / "train.beton"
    path, rng, error_count = tmp_path / "a.beton", np.random.default_rng(1), 0
    for _ in range(300):
        shutil.copy(original, path)
        corrupt_file(path, rng, get_beton_index_spans(path))
        try:
            reader = beton.read_beton(path)
            assert all(reader.read_image(index).shape == (10, 12, 3) for index in range(len(reader)))
        except UsageError:
            error_count += 1
    assert 100 < error_count < 300
