"""Measures the time in which fastssl reaches the kNN accuracy that tuned lightly reaches in --minutes, from scratch.

lightly trains SimCLR on ResNet-18 with the fastest loop of `baselines.lightly_training`. Short runs on held-out
training images select its optimiser. Its time excludes start-up, and its score is the best of several image sizes.
fastssl runs `fastssl train` with its defaults. Each measurement is saved to --out, and is not repeated.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from lightly.utils.scheduler import CosineWarmupScheduler
from torch import nn

from accuracy import measure_accuracy
from baselines.lightly_training import LightlyTrainStep
from fastssl.augment import IMAGENET_MEAN, IMAGENET_STD
from fastssl.config.recipes import load_recipe
from fastssl.evaluation.protocol import EvaluationSplit
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.preprocessing import Preprocessing
from fastssl.runtime import hardware
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.splits import Splits
from timing import CPU, ResultStore, Row, record_time

# With fastssl's crops, jitter and temperature, which were tuned for short runs.
PEER_OPTIONS: dict[str, Any] = {
    "recipe": "cpu",
    "backbone": "resnet18",
    "stem": "stock",
    "size": 64,
    "scales": [1],
    "simclr_views": 2,
}
PEER_SOURCE_SIZE = 96  # kornia crops from images of one size
PEER_EVALUATION_SIZES = (64, 80, 96)
PEER_BATCH_SIZE = 128
PEER_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD 0.06": partial(torch.optim.SGD, lr=0.06, momentum=0.9, weight_decay=5e-4),  # lightly's Imagenette benchmark
    "AdamW 0.001": partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.05),
    "AdamW 0.003": partial(torch.optim.AdamW, lr=3e-3, weight_decay=0.05),
}
WARMUP_FRACTION = 0.05
TIMED_STEP_COUNT = 10
TUNING_STEP_COUNT = 60
VALIDATION_COUNT = 1500


def build_peer(dataset: PreparedDataset, splits: Splits) -> LightlyTrainStep:
    config = load_recipe(data=str(dataset.directory), batch_size=PEER_BATCH_SIZE, **PEER_OPTIONS).resolve_defaults(
        PEER_SOURCE_SIZE
    )
    images = map(splits.train.reader.read_image, splits.train.indices)
    resized = [cv2.resize(image, (PEER_SOURCE_SIZE,) * 2, interpolation=cv2.INTER_AREA) for image in images]
    torch.manual_seed(0)
    hardware.configure_device(CPU)  # lightly gains from the same allocator settings
    return LightlyTrainStep(np.stack(resized), config, CPU, tuned=True)


def score_knn(backbone: nn.Module, split: EvaluationSplit, size: int) -> float:
    extractor = FeatureExtractor(backbone, Preprocessing(size, IMAGENET_MEAN, IMAGENET_STD), CPU, torch.float32)
    return split.extract_features(extractor).predict(None).accuracies["knn"]


def time_peer_step(dataset: PreparedDataset) -> Row:
    run_step = build_peer(dataset, Splits.from_dataset(dataset, 0))
    samples = []
    for _ in range(TIMED_STEP_COUNT):
        with record_time() as times:
            run_step()
        samples.append(times["seconds"])
    return {"seconds": min(samples), "threads": torch.get_num_threads()}


def train_peer(dataset: PreparedDataset, optimizer_name: str, step_count: int, validation: int = 0) -> Row:
    splits = Splits.from_dataset(dataset, validation)
    run_step = build_peer(dataset, splits)
    run_step.optimizer = PEER_OPTIMIZERS[optimizer_name](run_step.optimizer.param_groups[0]["params"], fused=True)
    scheduler = CosineWarmupScheduler(run_step.optimizer, round(WARMUP_FRACTION * step_count), step_count)
    with record_time() as times:
        for _ in range(step_count):
            run_step()
            scheduler.step()
    split = EvaluationSplit.from_dataset(dataset, splits)
    sizes = PEER_EVALUATION_SIZES[:1] if validation else PEER_EVALUATION_SIZES
    knn_by_size = {size: score_knn(run_step.backbone, split, size) for size in sizes}
    return {"knn": max(knn_by_size.values()), "knn_by_size": knn_by_size, "cpu_seconds": round(times["cpu_seconds"])}


def measure_peer(dataset: PreparedDataset, minutes: float, store: ResultStore) -> Row:
    """The fastest of a few steps converts `minutes` to a step count, so that a busy machine cannot slow lightly."""

    def get_result(compute_result: Callable[..., Row], **arguments: object) -> Row:
        key = {"data": Path(dataset.manifest.name).name, "function": compute_result.__name__, **arguments}
        return store.get_or_compute(key, partial(compute_result, dataset, **arguments))

    step_count = round(60 * minutes / get_result(time_peer_step)["seconds"])
    tune_peer = partial(get_result, train_peer, step_count=TUNING_STEP_COUNT, validation=VALIDATION_COUNT)
    optimizer_name = max(PEER_OPTIMIZERS, key=lambda name: tune_peer(optimizer_name=name)["knn"])
    return get_result(train_peer, optimizer_name=optimizer_name, step_count=step_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="labelled photos with a test split, such as Imagenette")
    parser.add_argument("--minutes", type=float, default=40, help="lightly's time; 0 omits lightly")
    parser.add_argument("--row", action="append", default=[], help="options of `fastssl train`, as --row='...'")
    parser.add_argument("--out", type=Path, default=Path("photos.json"), help="the results file")
    args = parser.parse_args()
    dataset, store = open_dataset(args.data, None), ResultStore(args.out)
    if args.minutes:
        print(f"lightly in {args.minutes:g} minutes: {measure_peer(dataset, args.minutes, store)}")
    for options in args.row:
        train_fastssl = partial(measure_accuracy, ["--data", str(dataset.directory), *options.split()], "cpu")
        store.get_or_compute({"data": Path(dataset.manifest.name).name, "options": options}, train_fastssl)


if __name__ == "__main__":
    main()
