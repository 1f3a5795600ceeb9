"""Lazily opened shards, the lazy index and the shard cache. `file://` URLs take the same path as any other."""

import gc
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import fastssl
from fastssl import UsageError
from fastssl_pipelines.loaders.builtin import MmapLoader
from fastssl_pipelines.loaders.sampler import WindowedBatchSampler
from fastssl_pipelines.storage import dataset as storage
from fastssl_pipelines.storage import dataset_files, shards, splits
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.shard_cache import ShardCache
from fastssl_pipelines.storage.splits import Splits
from fastssl_pipelines.utils import remote
from support.images import encode_image, make_smooth_image, write_files
from support.sharded_data import prepare_shards

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return prepare_shards(tmp_path_factory.mktemp("shards")).directory


@pytest.fixture
def directory(source_directory, tmp_path):
    return shutil.copytree(source_directory, tmp_path / "prepared")


@pytest.fixture(scope="module")
def images(source_directory):
    """The training images, as Python's tarfile and OpenCV read them."""
    decoded = []
    for path in sorted(source_directory.glob("train-*.tar")):
        with tarfile.open(path) as archive:
            files = [archive.extractfile(member).read() for member in archive if member.name.endswith(".ppm")]
        decoded += [cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB) for file in files]
    return np.stack(decoded)


@pytest.fixture
def lazy_index(monkeypatch):
    monkeypatch.setattr(storage, "MAX_LOADED_IMAGE_COUNT", 100)
    monkeypatch.setattr(splits, "SAMPLE_IMAGE_COUNT", 30)


@pytest.fixture
def requests(monkeypatch):
    """The file name and byte count of each remote read."""
    log, read_object = [], remote.read_object

    def record_read(url, *byte_range):
        log.append((url.rpartition("/")[2], len(data := read_object(url, *byte_range))))
        return data

    monkeypatch.setattr(remote, "read_object", record_read)
    return log


def count_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def iter_epoch(reader, window_size=2):
    """Yield the indices and the images of each batch."""
    sampler = WindowedBatchSampler(reader.shard_starts, window_size, 4, seed=0)
    batches = np.concatenate(list(sampler.iter_epochs(0, len(reader) // 4)))
    for indices, batch in zip(batches, MmapLoader(reader, CPU).iter_batches([batches]), strict=True):
        yield indices, batch.pixels.numpy().reshape(-1, 16, 16, 3)


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_open_descriptors_are_bounded_and_released(directory, images, monkeypatch):
    monkeypatch.setattr(dataset_files, "MAX_OPEN_FILE_COUNT", 4)
    gc.collect()
    initial_count = count_descriptors()
    dataset = PreparedDataset(directory)
    reader = dataset.open_split("train")
    assert len(reader.paths) >= 40 and count_descriptors() == initial_count
    indices = np.random.default_rng(0).permutation(len(reader))
    np.testing.assert_array_equal(MmapLoader(reader, CPU).load_batch(indices).pixels, images[indices].ravel())
    pickle.loads(pickle.dumps(dataset))  # as sent to other ranks; the copy must not close the descriptors
    assert count_descriptors() == initial_count + 4
    del dataset, reader
    assert count_descriptors() == initial_count


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_lazy_index_matches_the_stored_files(directory, lazy_index, requests, images, is_remote):
    dataset = PreparedDataset(f"file://{directory}" if is_remote else directory)
    reader, indices = dataset.open_split("train"), np.array([399, 0, 17, 10, 9, 17])
    table, names = np.load(directory / "train.table.npy"), json.loads((directory / "train.names.json").read_text())
    expected = {"label": table["label"][indices], "group": np.fromfile(directory / "train.groups.bin", "<i4")[indices]}
    np.testing.assert_equal(reader.get_fields(indices), expected)
    np.testing.assert_array_equal(reader.get_records(indices), table[indices])
    np.testing.assert_array_equal(reader.read_image(17), images[17])
    assert dataset.read_sample_names("train", indices) == [names[index] for index in indices]
    assert reader.count_pixels() == 400 * 256 and 12 * 256 <= reader.compute_max_batch_pixels(12) < 24 * 256
    assert not reader.is_index_loaded and sum(size for name, size in requests if ".tar" not in name) < 3000
    assert dataset.version == PreparedDataset(directory).version


def test_names_with_quotes_and_escapes_are_read_by_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_SAMPLES", 2)
    names = ['a","b.png', "c\\.png", "[é,].png", 'd\\".png', "e.png"]
    files = {name: encode_image(make_smooth_image(seed)) for seed, name in enumerate(names)}
    dataset = fastssl.prepare(write_files(tmp_path / "in", files), format="wds")
    assert dataset.read_sample_names("train", np.arange(5)) == dataset.read_names("train")


def test_splits_of_a_lazy_index_sample_the_labeled_shards(directory, lazy_index):
    dataset = PreparedDataset(directory)
    train, _ = Splits.from_dataset(dataset, 0)
    assert train.image_count == 400 and 30 <= len(train.labels) < 50 and not train.reader.is_index_loaded
    dataset.manifest.splits["train"].shard_index.labeled_images[:-2] = [0] * (len(train.reader.paths) - 2)
    np.testing.assert_array_equal(
        Splits.from_dataset(dataset, 0).train.indices, np.arange(train.reader.shard_starts[-3], 400)
    )
    assert [subset.image_count for subset in Splits.from_dataset(dataset, 50)] == pytest.approx([350, 50], abs=1)
    assert Splits.from_dataset(dataset, 0, ["1"]).train.image_count == 133


def test_a_corrupt_part_of_a_lazy_index_is_detected(directory, lazy_index):
    flip_byte(directory / "train.table.npy", -1)
    reader = PreparedDataset(directory).open_split("train")
    reader.read_image(0)
    with pytest.raises(UsageError, match=r"train.table.npy is corrupt \(the checksum of shard"):
        reader.read_image(399)


def test_data_without_a_shard_index_is_read_locally_and_remotely(directory, images, lazy_index):
    manifest = json.loads((directory / "dataset.json").read_text())
    for split in manifest["splits"].values():
        del split["shard_index"]
    (directory / "dataset.json").write_text(json.dumps(manifest))
    for location in (directory, f"file://{directory}"):
        for indices, pixels in iter_epoch(PreparedDataset(location).open_split("train")):
            np.testing.assert_array_equal(pixels, images[indices])


def test_a_reader_never_opens_the_shards_of_another_version(tmp_path, images):
    reader = prepare_shards(tmp_path).open_split("train")
    os.utime(reader.paths[0], (0, 0))
    np.testing.assert_array_equal(reader.read_image(0), images[0])
    flip_byte(reader.paths[1], 600)
    with pytest.raises(UsageError, match="modified or deleted while it was in use"):
        reader.read_image(15)
    prepare_shards(tmp_path, image_count=390)
    np.testing.assert_array_equal(reader.read_image(200), images[200])


def test_an_epoch_downloads_each_shard_once_within_the_cache_size(directory, images, requests, monkeypatch):
    capacity = 8 * (directory / "train-00000.tar").stat().st_size
    monkeypatch.setenv("FASTSSL_SHARD_CACHE", "cache")
    monkeypatch.setenv("FASTSSL_SHARD_CACHE_SIZE", str(capacity))
    write_files(Path("cache"), {"notes.txt": b"not a shard"})
    reader = PreparedDataset(f"file://{directory}").open_split("train")
    for step, (indices, pixels) in enumerate(iter_epoch(reader)):
        np.testing.assert_array_equal(pixels, images[indices])
        assert len(list(Path("cache").glob("*.shard"))) <= 8
        if step == 0:
            assert len(requests) < 12
    download_counts = Counter(name for name, _ in requests if name.endswith(".tar"))
    assert len(download_counts) == len(reader.paths) and download_counts.total() <= 1.2 * len(reader.paths)
    assert Path("cache/notes.txt").exists()


def test_a_cache_smaller_than_one_shard_still_gives_the_same_images(directory, images, monkeypatch, caplog):
    monkeypatch.setenv("FASTSSL_SHARD_CACHE_SIZE", "1kB")
    reader, indices = PreparedDataset(f"file://{directory}").open_split("train"), np.arange(0, 400, 33)
    (batch,) = MmapLoader(reader, CPU).iter_batches([indices[None]])
    np.testing.assert_array_equal(batch.pixels, images[indices].ravel())
    assert "raise FASTSSL_SHARD_CACHE_SIZE" in caplog.text


@pytest.mark.parametrize(("text", "size"), [("1500", 1500), ("2 kB", 2000), ("1.5G", 15 * 10**8), ("1MiB", 2**20)])
def test_cache_sizes_are_parsed(text, size, monkeypatch):
    monkeypatch.setenv("FASTSSL_SHARD_CACHE_SIZE", text)
    assert ShardCache.from_environment().capacity == size
    monkeypatch.setenv("FASTSSL_SHARD_CACHE_SIZE", f"-{text}")
    with pytest.raises(UsageError, match="expected a size such as"):
        ShardCache.from_environment()


def test_a_corrupt_or_missing_remote_shard_is_named_and_not_cached(directory, monkeypatch):
    monkeypatch.setenv("FASTSSL_SHARD_CACHE", "cache")
    reader = PreparedDataset(f"file://{directory}").open_split("train")
    flip_byte(reader_path := directory / "train-00000.tar", 600)
    with pytest.raises(UsageError, match=r"file://.*train-00000.tar is corrupt \(its checksum"):
        list(MmapLoader(reader, CPU).iter_batches([np.zeros((1, 2), int)]))
    reader_path.unlink()
    with pytest.raises(UsageError, match="it is missing"):
        reader.read_image(0)
    assert not list(Path("cache").glob("*.shard"))


@pytest.mark.slow
def test_an_epoch_from_s3_survives_cut_connections_and_throttling(s3, directory, images, lazy_index, monkeypatch):
    for path in directory.iterdir():
        if path.suffix != ".idx":
            remote.upload_file(path, remote.join_url(s3.url, path.name))
    monkeypatch.setenv("FASTSSL_SHARD_CACHE_SIZE", "200kB")
    faults = itertools.chain([None] * 5, ["cut", None, None, "throttle", None, "drop-response"] * 2)
    s3.proxy.choose_fault = lambda method, path: next(faults, None)
    for indices, pixels in iter_epoch(PreparedDataset(s3.url).open_split("train")):
        np.testing.assert_array_equal(pixels, images[indices])


def test_batch_memory_is_reused_only_after_its_last_reference(directory, images):
    loader = MmapLoader(PreparedDataset(directory).open_split("train"), CPU)
    view = loader.load_batch(np.array([0, 1])).pixels[:768].numpy()
    address = loader.load_batch(np.array([2, 3])).pixels.data_ptr()
    other_allocations = [np.ones(1536, np.uint8) for _ in range(8)]
    assert loader.load_batch(np.array([4])).pixels.data_ptr() == address
    np.testing.assert_array_equal(view, images[0].ravel())
    assert all(array.all() for array in other_allocations)


CACHE_CLIENT_SCRIPT = """
import os, random, sys, time
from pathlib import Path
from fastssl_pipelines.storage.shard_cache import ShardCache
cache, rng = ShardCache(Path("cache"), int(sys.argv[1])), random.Random(sys.argv[2])
def download(file):
    with open("downloads", "a") as log:
        log.write(key + "\\n")
    file.write(key.encode() * 50)
    time.sleep(0.002)
    if sys.argv[2] == "killed":
        os._exit(0)
    file.write(key.encode() * 50)
for _ in range(150):
    key = f"{rng.randrange(20):03}".ljust(32, "0")
    descriptor = cache.open_file(key, 3200, download)
    assert os.pread(descriptor, 4000, 0) == key.encode() * 100
    os.close(descriptor)
"""


@pytest.mark.slow
@pytest.mark.parametrize("file_count", [3, 21])
def test_processes_share_the_cache_and_survive_a_killed_download(file_count):
    command = [sys.executable, "-c", CACHE_CLIENT_SCRIPT, str(3200 * file_count)]
    subprocess.run([*command, "killed"], check=True)
    processes = [subprocess.Popen([*command, str(seed)]) for seed in range(3)]
    assert [process.wait(60) for process in processes] == [0] * 3
    assert len(list(Path("cache").glob("*.*"))) == min(file_count, 20)
    assert (len(Path("downloads").read_text().split()) == 21) == (file_count == 21)
