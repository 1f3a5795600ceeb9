"""Shuffled batches of decoded 224 px images, against the webdataset library and a DataLoader on the same shards."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import simplejpeg
import torch
from torch.utils.data import DataLoader

import fastssl
from fastssl_pipelines.loaders.builtin import PREFETCH_BATCH_COUNT, MmapLoader
from fastssl_pipelines.loaders.sampler import WindowedBatchSampler, select_window_size
from fastssl_pipelines.storage import shards
from fastssl_pipelines.storage.sharded_reader import ShardedReader
from fastssl_pipelines.storage.split_reader import JPEG_QUALITY
from fastssl_pipelines.utils.threads import get_core_count
from suites.data_pipeline import write_photos
from timing import Benchmark, Implementation, Row

IMAGE_SIZE = 224
SHARD_COUNT = 12
SHUFFLE_BUFFER_SIZE = 1000
BATCH_SIZES = (64, 256)  # the first suits the processor's cache and the allocator better
CPU = torch.device("cpu")


def prepare_crops(photo_directory: Path, directory: Path, image_count: int) -> ShardedReader:
    """Prepare random square crops, each of which covers at least half of its photo's shorter edge."""
    paths, rng = sorted(photo_directory.rglob("*.jpg"))[:image_count], np.random.default_rng(0)
    (directory / "crops").mkdir()
    for first_index, path in enumerate(paths):
        photo = cv2.imread(str(path))
        assert photo is not None, path
        for index in range(first_index, image_count, len(paths)):
            size = int(min(photo.shape[:2]) * rng.uniform(0.5, 1))
            top, left = rng.integers(0, np.array(photo.shape[:2]) - size + 1)
            crop = cv2.resize(
                photo[top : top + size, left : left + size], (IMAGE_SIZE,) * 2, None, 0, 0, cv2.INTER_AREA
            )
            cv2.imwrite(str(directory / "crops" / f"{index}.jpg"), crop, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    with mock.patch.object(shards, "MAX_SHARD_SAMPLES", -(-image_count // SHARD_COUNT)):
        dataset = fastssl.prepare(directory / "crops", out=directory / "prepared", format="wds", groups="none")
    reader = dataset.open_split("train")
    assert isinstance(reader, ShardedReader) and reader.records["jpeg"].all()
    return reader


def _is_jpeg_name(name: str) -> bool:
    return name.endswith(".jpg")


def _decode_into_shared_memory(samples: list[dict[str, Any]]) -> torch.Tensor:
    """Use fastssl's decoder, and write where the DataLoader would copy the batch to."""
    storage = torch.UntypedStorage._new_shared(len(samples) * 3 * IMAGE_SIZE**2)
    batch = torch.empty(0, dtype=torch.uint8).set_(storage).view(len(samples), IMAGE_SIZE, IMAGE_SIZE, 3)
    for sample, pixels in zip(samples, batch.numpy(), strict=True):
        simplejpeg.decode_jpeg(sample["jpg"], buffer=pixels)
    return batch


def _make_webdataset_loader(paths: list[Path], batch_size: int, worker_count: int, is_tuned: bool) -> Implementation:
    """Like fastssl's loader, it reads no labels."""
    import webdataset

    dataset = webdataset.WebDataset(
        list(map(str, paths)), resampled=True, shardshuffle=False, select_files=_is_jpeg_name
    )
    dataset = dataset.shuffle(SHUFFLE_BUFFER_SIZE)
    options: dict[str, Any] = {"num_workers": worker_count, "multiprocessing_context": "fork"}
    if is_tuned:
        batches = iter(DataLoader(dataset, batch_size, collate_fn=_decode_into_shared_memory, **options))
    else:
        batches = iter(DataLoader(dataset.decode("rgb8").to_tuple("jpg"), batch_size, **options))
    return Implementation(lambda: next(batches), 4, 2 * worker_count)


def _make_fastssl_loader(reader: ShardedReader, batch_size: int) -> Implementation:
    sampler = WindowedBatchSampler(reader.shard_starts, select_window_size(len(reader.paths)), batch_size, 0)
    batches = MmapLoader(reader, CPU).iter_batches(sampler.iter_epochs(0, 10**8))
    return Implementation(lambda: next(batches), 4, PREFETCH_BATCH_COUNT)


def benchmark_decoding(
    directory: Path, photo_directory: Path | None, image_count: int, round_count: int, seconds: float
) -> Iterator[Row]:
    if photo_directory is None:
        write_photos(photo_directory := directory / "generated", 200)
    reader, core_count = prepare_crops(photo_directory, directory, image_count), get_core_count()
    description = f"{photo_directory.name} JPEGs of {reader.records['size'].mean() / 1000:.0f} kB"
    for batch_size in BATCH_SIZES:
        peers = {
            "webdataset, Pillow": (core_count, False),
            "webdataset, tuned": (core_count, True),
            "webdataset, tuned, one more worker": (core_count + 1, True),
        }
        implementations = {"fastssl": _make_fastssl_loader(reader, batch_size)}
        for name, arguments in peers.items():
            implementations[name] = _make_webdataset_loader(reader.paths, batch_size, *arguments)
        bench = Benchmark(CPU, round_count, seconds, drain=True)
        yield from bench.compare_speed(
            f"{description}, batches of {batch_size}", implementations, batch_size, "images/s"
        )
