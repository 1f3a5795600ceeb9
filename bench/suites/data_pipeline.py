"""Benchmarks of data loading, preparation and the linear probe."""

import itertools
import multiprocessing
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import fastssl
from baselines.augmentations import TorchvisionViews
from fastssl.config.recipes import load_recipe
from fastssl.engine.multi_view import InputSpec, build_group_renderer
from fastssl.evaluation import probes
from fastssl.inference.encoders import get_run_preprocessing
from fastssl.inference.extractor import FeatureExtractor
from fastssl.objectives.base import GLOBAL, ViewGroup
from fastssl.runs.run_directory import RunDirectory
from fastssl.runtime import hardware
from fastssl_pipelines.loaders import factory
from fastssl_pipelines.loaders.builtin import PREFETCH_BATCH_COUNT
from fastssl_pipelines.loaders.sampler import DistributedBatchSampler
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.preparation.spec import DEFAULT_SIZE
from fastssl_pipelines.storage.split_reader import SplitReader
from fastssl_pipelines.storage.splits import Splits
from fastssl_pipelines.utils.threads import get_core_count
from timing import Benchmark, Implementation, Row

BATCH_SIZE = 32


def write_photos(directory: Path, count: int) -> None:
    """Write ImageNet-sized JPEGs of about 100 kB, with detail at every scale, like photographs."""
    rng = np.random.default_rng(0)
    octaves = (cv2.resize(rng.normal(0, 18, (size, size, 3)), (1200, 1200)) for size in (6, 20, 60, 200, 400))
    texture = sum(octaves, np.float64(128)).clip(0, 255).astype(np.uint8)
    for index in range(count):
        (height, width) = rng.permutation([375, 500])
        (top, left) = rng.integers(0, 700, 2)
        (directory / str(index % 4)).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(directory / str(index % 4) / f"{index}.jpg"), texture[top : top + height, left : left + width])


def _make_fastssl_loader(name: str, reader: SplitReader, device: torch.device) -> Implementation:
    renderer = build_group_renderer(
        load_recipe("byol").resolve_defaults(224).views, ViewGroup(GLOBAL, 4), InputSpec([0.5] * 3, [0.25] * 3, device)
    )
    batches = factory.create_loader(name, reader, device, BATCH_SIZE).iter_batches(
        DistributedBatchSampler(len(reader), BATCH_SIZE, 0).iter_epochs(0, 10**6)
    )
    steps = zip(itertools.count(), batches)

    def load_batch() -> Tensor:
        step, batch = next(steps)
        return renderer.render(batch.pixels.to(device), renderer.sample_params(0, step, batch.descriptors))

    return Implementation(load_batch, 4, PREFETCH_BATCH_COUNT)


def benchmark_loaders(bench: Benchmark) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temp_directory:
        write_photos(photos := Path(temp_directory, "photos"), 1200)
        reader = fastssl.prepare(photos, out=Path(temp_directory, "prepared")).open_split("train")
        names = ["stream", "resident", *filter(factory.is_installed, factory.INSTALL_COMMANDS)]
        views = TorchvisionViews(load_recipe("byol", branches=3).resolve_defaults(224))
        dataset = ImageFolder(photos, v2.Compose([v2.PILToTensor(), views]))
        sampler, worker_count = RandomSampler(dataset, num_samples=10**9), get_core_count()
        batches = iter(DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=worker_count))
        implementations = {f"fastssl, {name}": _make_fastssl_loader(name, reader, bench.device) for name in names}
        implementations["torchvision DataLoader"] = Implementation(
            lambda: next(batches)[0].to(bench.device), 4, 2 * worker_count
        )
        long_bench = bench._replace(seconds=max(bench.seconds, 3), drain=True)
        yield from long_bench.compare_speed("4 views of 224 px from JPEGs", implementations, BATCH_SIZE, "images/s")


def _write_with_fastssl(photos: Path) -> None:
    shutil.rmtree(out := photos.with_name("prepared"), ignore_errors=True)
    fastssl.prepare(photos, out=out)


def _write_with_ffcv(photos: Path, **options: Any) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    multiprocessing.set_start_method("fork", force=True)  # so that its workers do not reimport torch
    # FFCV limits the longer edge, so this gives the same stored size.
    fields = {"image": RGBImageField("jpg", DEFAULT_SIZE * 500 // 375 + 1), "label": IntField()}
    writer = DatasetWriter(str(photos.with_name("ffcv.beton")), fields, num_workers=get_core_count())
    writer.from_indexed_dataset(ImageFolder(photos, **options))


def _read_with_opencv(path: str) -> np.ndarray | None:
    return cv2.imread(path, cv2.IMREAD_COLOR_RGB)


def benchmark_prepare(bench: Benchmark) -> Iterator[Row]:
    """Run each writer in a separate process, since FFCV's forks slow down whatever runs next in their parent."""
    writers: dict[str, Callable[[Path], None]] = {
        "fastssl": _write_with_fastssl,
        "FFCV's writer": _write_with_ffcv,
        "FFCV's writer, fed by OpenCV": partial(_write_with_ffcv, loader=_read_with_opencv),
    }
    with tempfile.TemporaryDirectory() as temp_directory, ExitStack() as stack:
        write_photos(photos := Path(temp_directory, "photos"), count := 3000)

        def wrap_in_process(write: Callable[[Path], None]) -> Implementation:
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            return Implementation(lambda: process.submit(write, photos).result(), 0)

        implementations = {name: wrap_in_process(write) for name, write in writers.items()}
        yield from bench.compare_speed(f"prepare {count} JPEGs", implementations, count, "images/s")


def _predict_with_sgd(features: Tensor, labels: Tensor, queries: Tensor, class_count: int) -> Tensor:
    mean = features.mean(0)
    std = features.std(0) + 1e-6
    features, model = (features - mean) / std, nn.Linear(features.shape[1], class_count, device=features.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        for batch in torch.randperm(len(features), device=features.device).split(256):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return model((queries - mean) / std).argmax(1)


def benchmark_probe(bench: Benchmark, run: Path) -> Iterator[Row]:
    spec = RunDirectory(run).load_spec()
    extractor = FeatureExtractor(
        fastssl.load_backbone(run),
        get_run_preprocessing(spec),
        bench.device,
        hardware.resolve_dtype("auto", bench.device),
    )
    train, test = Splits.from_dataset(
        open_dataset(spec.data_directory), spec.config.dataset.validation, spec.config.dataset.classes
    )
    labels, test_labels = (torch.from_numpy(subset.labels).to(bench.device) for subset in (train, test))
    inputs = extractor(train), labels, extractor(test), int(labels.max()) + 1
    classifiers: dict[str, Callable[..., Tensor]] = {
        "fastssl": probes.predict_lbfgs,
        "100 epochs of SGD": _predict_with_sgd,
    }
    case = f"linear probe on {len(labels):,} x {inputs[0].shape[1]}"
    yield from bench.compare_speed(
        case,
        {name: Implementation(partial(classify, *inputs), 0) for name, classify in classifiers.items()},
        len(labels),
        "images/s",
    )
    for name, classify in classifiers.items():
        yield {
            "case": case,
            "contender": name,
            "value": probes.compute_accuracy(classify(*inputs), test_labels),
            "unit": "% accuracy",
        }
