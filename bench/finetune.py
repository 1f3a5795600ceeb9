"""Measures `finetune` on the CPU: against timm's train.py, with 10 labels for each class, and with 20 masks.

Each measurement is saved to --out under all the options that determine it, and is not repeated. Times are CPU seconds
with one thread, without imports and reports. Each peer's hyperparameters are selected on held-out training images.
Pass prepared data, and as --timm-script the train.py of timm's repository at the installed release.
"""

import argparse
import contextlib
import csv
import io
import itertools
import os
import runpy
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import fastssl
from baselines import lraspp
from fastssl.runs.run_directory import RunDirectory
from fastssl.training import finalization
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.storage.splits import Splits, Subset
from fastssl_pipelines.utils.terminal import console
from timing import ResultStore, Row

MODEL = "resnet18.a1_in1k"
SHOTS = 10
MASK_COUNT = 20
TUNING_IMAGE_COUNT = 700
TIMM_BATCH_SIZE = 16
# The milder crops and the short warm-up suit a short run. The script's own defaults are for ImageNet from scratch.
TIMM_FLAGS = (
    "--pretrained --device cpu --channels-last --workers 0 --no-persistent-workers --no-prefetcher --opt adamw "
    "--weight-decay 0.01 --sched cosine --sched-on-updates --warmup-epochs 1 --scale 0.4 1 --crop-pct 1 "
    "--train-split train --val-split test --checkpoint-hist 1 --experiment run"
)


@contextlib.contextmanager
def record_cpu_seconds() -> Iterator[Row]:
    result: Row = {}
    start_seconds = sum(os.times()[:4])
    yield result
    result["cpu_seconds"] = round(sum(os.times()[:4]) - start_seconds, 1)


def save_image(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=95, compress_level=1)


@dataclass(frozen=True)
class Sample:
    """A selection of images from prepared data, which fastssl and its peers read from the same files."""

    data: str
    max_train_count: int
    max_test_count: int
    seed: int = 0  # selects the images that keep their labels or masks
    is_tuning: bool = False  # whether held-out training images replace the test split
    shots: int | None = None
    has_unlabeled: bool = False
    has_masks: bool = False

    def _select_images(self) -> tuple[Subset, Subset]:
        dataset = open_dataset(self.data)
        held_out_count = min(TUNING_IMAGE_COUNT, dataset.manifest.splits["train"].images // 3)
        train, test = Splits.from_dataset(dataset, held_out_count * self.is_tuning)
        train = train.select_first(self.max_train_count)
        order = np.random.default_rng(self.seed).permutation(train.indices)
        return train._replace(indices=order), test.select_first(self.max_test_count)

    def write_files(self, root: Path) -> Path:
        """Write class directories, or images and masks. Unlabelled images go to a separate source, `unlabeled`."""
        directory = root / "-".join(map(str, [Path(self.data).name, *list(vars(self).values())[1:]]))
        if (directory / "complete").exists():
            return directory / "source"
        for split, images in zip(("train", "test"), self._select_images(), strict=True):
            images = images.select_first(MASK_COUNT) if self.has_masks and split == "train" else images
            for position, (index, label) in enumerate(zip(images.indices, images.labels, strict=True)):
                pixels, target = images.reader.read_image(index), directory / "source" / split
                if self.has_masks:
                    save_image(pixels, target / "images" / f"{index}.png")
                    save_image(images.reader.read_mask(index), target / "masks" / f"{index}.png")
                elif split == "test" or np.sum(images.labels[:position] == label) < (self.shots or np.inf):
                    save_image(pixels, target / f"class{label:03}" / f"{index}.jpg")
                elif self.has_unlabeled:
                    save_image(pixels, directory / "unlabeled" / f"{index}.jpg")
        (directory / "complete").touch()
        return directory / "source"


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.store = ResultStore(args.out)

    def make_sample(self, data: str, **fields: Any) -> Sample:
        return Sample(data, self.args.train_images, self.args.test_images, **fields)

    def _make_key(self, program: str, sample: Sample, **options: Any) -> Row:
        return {"program": program, **vars(sample), "data": Path(sample.data).name, "size": self.args.size, **options}

    def run_fastssl(self, sample: Sample, model: str = MODEL, **options: Any) -> Row:
        """The time includes the probe, the validation, and testing both the result and the probe."""

        def compute_result() -> Row:
            source = sample.write_files(self.args.work)
            sources = [source, source.with_name("unlabeled")] if sample.has_unlabeled else source
            with tempfile.TemporaryDirectory() as directory, console.capture():
                data = fastssl.prepare(sources).directory
                with (
                    mock.patch.multiple(finalization, report=mock.DEFAULT, save_report_data=mock.DEFAULT),
                    record_cpu_seconds() as result,
                ):
                    run = fastssl.finetune(model, data, directory, size=self.args.size, device="cpu", **options)
                scores, step_count = RunDirectory(run).load_task_scores(), RunDirectory(run).load_spec().step_count
            scores = {"score": scores["finetuned"]["score"], "probe": scores["frozen_probe"]["score"]}
            return result | scores | {"steps": step_count}

        return self.store.get_or_compute(self._make_key("fastssl", sample, model=model, **options), compute_result)

    def run_timm(self, sample: Sample, epochs: int, lr: float, seed: int) -> Row:
        size = self.args.tuning_size if sample.is_tuning else self.args.size

        def compute_result() -> Row:
            source = sample.write_files(self.args.work)
            flags = f"--model {MODEL} --num-classes {len(list((source / 'train').iterdir()))} --img-size {size} "
            flags += f"--batch-size {TIMM_BATCH_SIZE} --epochs {epochs} --val-interval {epochs} --lr {lr} --seed {seed}"
            with tempfile.TemporaryDirectory() as directory:
                argv = ["train.py", "--data-dir", str(source), "--output", directory, *f"{TIMM_FLAGS} {flags}".split()]
                with (
                    mock.patch.object(sys, "argv", argv),
                    mock.patch("timm.utils.setup_default_logging"),
                    contextlib.redirect_stdout(io.StringIO()),
                    record_cpu_seconds() as result,
                ):
                    runpy.run_path(str(self.args.timm_script), run_name="__main__")
                *_, row = csv.DictReader(Path(directory, "run", "summary.csv").read_text().splitlines())
            return result | {"score": round(float(row["eval_top1"]), 2)}

        return self.store.get_or_compute(
            self._make_key("timm", sample, size=size, epochs=epochs, lr=lr, seed=seed), compute_result
        )

    def select_timm_lr(self, sample: Sample, epochs: int) -> float:
        lrs = self.args.timm_lrs
        return lrs[0] if len(lrs) == 1 else max(lrs, key=lambda lr: self.run_timm(sample, epochs, lr, 0)["score"])

    def measure_time(self, data: str) -> Row:
        """Lengthen fastssl's run until its mean accuracy reaches timm's. `speedup` is None if it never does."""
        sample, seeds, epochs = self.make_sample(data), self.args.seeds, self.args.timm_epochs
        lr = self.select_timm_lr(self.make_sample(data, is_tuning=True), epochs)
        peer = average_rows([self.run_timm(sample, epochs, lr, seed) for seed in seeds])
        for own_epochs in self.args.epochs:
            own = average_rows([self.run_fastssl(sample, epochs=own_epochs, seed=seed) for seed in seeds])
            if own["score"] >= peer["score"]:
                return {"timm": peer, "fastssl": own, "speedup": round(peer["cpu_seconds"] / own["cpu_seconds"], 2)}
        return {"timm": peer, "fastssl": own, "speedup": None}

    def measure_few_labels(self, data: str) -> Row:
        """Compare with plain fine-tuning on the labelled images, by timm and by fastssl."""
        args, rows = self.args, []
        lr = self.select_timm_lr(self.make_sample(data, shots=SHOTS, is_tuning=True), args.few_label_epochs)
        for seed in args.seeds:
            labeled = self.make_sample(data, seed=seed, shots=SHOTS)
            results = {
                "timm": self.run_timm(labeled, args.few_label_epochs, lr, seed),
                "fastssl": self.run_fastssl(labeled, seed=seed),
                "teacher": self.run_fastssl(replace(labeled, has_unlabeled=True), seed=seed),
            }
            rows.append({name: result["score"] for name, result in results.items()})
        scores = average_rows(rows)
        plain_error = 100 - max(scores["timm"], scores["fastssl"])
        return scores | {"error_reduction": round(1 - (100 - scores["teacher"]) / plain_error, 3)}

    def run_lraspp(self, sample: Sample, seconds: float, lr: float, weight_exponent: float) -> float:
        def compute_result() -> Row:
            source, class_count = (
                sample.write_files(self.args.work),
                len(open_dataset(sample.data).manifest.mask_classes),
            )
            options = self.args.size, seconds, lr, weight_exponent, sample.seed
            return {"score": lraspp.train_and_score(source, class_count, *options)}

        key = self._make_key("lraspp", sample, seconds=seconds, lr=lr, weight_exponent=weight_exponent)
        return self.store.get_or_compute(key, compute_result)["score"]

    def measure_few_masks(self, data: str) -> Row:
        """LR-ASPP trains on all the masks, for as long as fastssl's whole run took."""
        samples = [self.make_sample(data, seed=seed, has_masks=True) for seed in self.args.seeds]
        results = [self.run_fastssl(sample, self.args.segmenter, seed=sample.seed) for sample in samples]
        tuning_sample = self.make_sample(data, has_masks=True, is_tuning=True)
        best, *others = candidates = list(itertools.product(self.args.lraspp_lrs, self.args.lraspp_weight_exponents))
        if others:
            best = max(candidates, key=lambda pair: self.run_lraspp(tuning_sample, results[0]["cpu_seconds"], *pair))
        pairs = zip(samples, results, strict=True)
        return average_rows(
            [row | {"lraspp": self.run_lraspp(sample, row["cpu_seconds"], *best)} for sample, row in pairs]
        )


def average_rows(rows: list[Row]) -> Row:
    return {key: round(fmean(row[key] for row in rows), 2) for key in rows[0]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", nargs="+", default=[], metavar="DATA", help="Data for the time to timm's accuracy.")
    parser.add_argument("--few-labels", nargs="+", default=[], metavar="DATA")
    parser.add_argument("--few-masks", nargs="+", default=[], metavar="DATA")
    parser.add_argument("--out", type=Path, required=True, help="The JSON file of measurements.")
    parser.add_argument("--work", type=Path, required=True, help="A directory for the sampled image files.")
    parser.add_argument("--timm-script", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--tuning-size", type=int, default=224, help="The size at which timm's --lr is selected.")
    parser.add_argument("--train-images", type=int, default=10**6, help="The maximum number of training images.")
    parser.add_argument("--test-images", type=int, default=10**6)
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 2, 3, 5, 8], help="fastssl's lengths, in order.")
    parser.add_argument("--timm-epochs", type=int, default=10)
    parser.add_argument("--few-label-epochs", type=int, default=30, help="timm's length with few labels.")
    parser.add_argument("--timm-lrs", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3])
    parser.add_argument("--segmenter", default=lraspp.BACKBONE, help="fastssl's backbone for --few-masks.")
    parser.add_argument("--lraspp-lrs", type=float, nargs="+", default=[3e-3, 1e-2, 3e-2, 1e-1])
    parser.add_argument("--lraspp-weight-exponents", type=float, nargs="+", default=[0, 0.5])
    args = parser.parse_args()
    if (args.time or args.few_labels) and not args.timm_script:
        parser.error("--time and --few-labels require --timm-script")
    return args


def main() -> None:
    benchmark = Benchmark(args := parse_arguments())
    for name in ("time", "few_labels", "few_masks"):
        for data in getattr(args, name):
            print(name, Path(data).name, getattr(benchmark, f"measure_{name}")(data), flush=True)


if __name__ == "__main__":
    main()
