"""Measures the dense losses on the CPU: 10-mask mIoU, 10-shot accuracy, step time, and time against lightly-train.

Each measurement is saved to --out under all the options that determine it, and is not repeated. Runs have equal time:
a few timed steps convert --minutes to a step count, which all seeds share. The teacher's pass is outside --minutes.
lightly-train is AGPL-licensed: install it in a separate environment, and pass that interpreter as --peer-python.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torch import nn

import fastssl
from fastssl.engine.builder import Resources, build_trainer
from fastssl.engine.trainer import Trainer
from fastssl.evaluation.protocol import EvaluationSplit
from fastssl.evaluation.segmentation_protocol import SegmentationTask
from fastssl.evaluation.shared_pass import SharedPassExtractor
from fastssl.inference.encoders import get_run_preprocessing
from fastssl.inference.extractor import FeatureExtractor
from fastssl.runs.arguments import TrainArguments, resolve_config
from fastssl.runs.datasets import split_dataset
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec
from fastssl.runtime import hardware
from fastssl.training import finalization
from fastssl.training.run_spec import build_run_spec
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.splits import Splits
from fastssl_pipelines.utils.cache_paths import get_cache_root
from timing import CPU, ResultStore, Row, record_time

PEER_SCRIPT = Path(__file__).resolve().parent / "baselines" / "lightly_train_distillation.py"
POOLED_OPTIONS = {"recipe": "distil", "dense_weight": 0}  # distillation of pooled features alone
STUDENT_OPTIONS: dict[str, Any] = {"backbone": "resnet18.a1_in1k", "init": "pretrained"}
TEACHER = "dinov2"
SHOTS = 10
ACCURACY_SIZE = 96  # as in the results of own_images.py
PEER_TIME_FRACTIONS = (0.025, 0.05, 0.1, 0.2, 0.4)  # fastssl's budgets, as fractions of --minutes
TITLES = {
    "dense": "Distillation, mIoU",
    "accuracy": "Distillation, 10-shot accuracy",
    "peer": "Time to lightly-train's mIoU",
    "adapt": "`--init pretrained` alone, mIoU",
    "scratch": "`--branches 3` from scratch, without and with `--geo affine`",
    "share": "The dense terms' share of a step, in percent",
}

Options = dict[str, Any]  # the keyword arguments of `fastssl.train`
Cells = dict[str, float]  # one seed's values for one data set, by column


def time_steps(trainers: Sequence[Trainer], round_count: int) -> list[float]:
    """Return each trainer's seconds per step: the median of interleaved rounds, averaged over its view sizes."""
    samples: list[dict[int, list[float]]] = [defaultdict(list) for _ in trainers]
    batches = [trainer.iter_batches(0, (round_count + 1) * len(trainer.schedule.view_sizes)) for trainer in trainers]
    for _ in range(round_count + 1):  # the first round is the warm-up
        for trainer, trainer_batches, seconds_by_size in zip(trainers, batches, samples, strict=True):
            for size, step_index in trainer.schedule.get_step_by_view_size().items():
                with record_time() as times:
                    trainer.train_step(step_index, trainer_batches)
                seconds_by_size[size].append(times["seconds"])
    return [
        fmean(median(seconds_by_size[size][1:]) for size in trainer.schedule.view_sizes)
        for trainer, seconds_by_size in zip(trainers, samples, strict=True)
    ]


@dataclass
class Measurements:
    """The measurements on one data set. `store` caches each."""

    dataset: PreparedDataset
    store: ResultStore
    args: argparse.Namespace

    def get_result(self, kind: str, compute_result: Callable[[], Row], **key: Any) -> Row:
        shared_options = {"validation": self.args.validation} | self.args.options
        identity = {"data": Path(self.dataset.manifest.name).name, "data_version": self.dataset.version}
        return self.store.get_or_compute(
            {"kind": kind, **identity, "shared_options": shared_options, **key}, compute_result
        )

    def merge_options(self, options: Options) -> Options:
        defaults = {"data": str(self.dataset.directory), "validation": self.args.validation, "device": "cpu"}
        return defaults | self.args.options | options

    def build_spec(self, options: Options) -> tuple[RunSpec, nn.Module]:
        """Return the spec and the initial backbone that `fastssl.train` derives from `options`."""
        options = self.merge_options(options)
        arguments = TrainArguments.parse(options.pop("recipe", None), None, options)
        config = resolve_config(arguments, CPU.type)
        return build_run_spec(arguments, config, Resources(self.dataset, CPU), None, time.monotonic())

    def create_trainer(self, options: Options) -> Trainer:
        return build_trainer(*self.build_spec(options), Resources(self.dataset, CPU))

    def compute_scores(self, spec: RunSpec, backbone: nn.Module, metrics: Sequence[str]) -> Row:
        """Return `metrics` as `fastssl eval` computes them, without its other metrics and its other models."""
        dtype = hardware.resolve_dtype(spec.config.system.precision, CPU)
        extractor = SharedPassExtractor(FeatureExtractor(backbone, get_run_preprocessing(spec), CPU, dtype))
        splits = split_dataset(self.dataset, spec.config.dataset)
        scores: Row = {}
        if "miou" in metrics:
            task = SegmentationTask.from_splits(self.dataset.manifest, splits, SHOTS)
            assert task is not None  # `main` checked the data
            scores |= task.compute_scores(extractor.iter_feature_maps)
        if {"few_shot", "linear"} & set(metrics) and splits.can_evaluate:
            features = EvaluationSplit.from_dataset(self.dataset, splits).extract_features(extractor.extract_features)
            scores |= features.predict("lbfgs").scores if "linear" in metrics else features.score_few_shot(SHOTS)
        return {name: scores[name] for name in metrics if name in scores}

    def score_frozen(self, variants: Sequence[Options]) -> float:
        """Return the mIoU of the pretrained student, at the image size of the first of `variants`."""

        def compute_result() -> Row:
            return self.compute_scores(*self.build_spec(variants[0]), ["miou"])

        return self.get_result("frozen", compute_result, size=self.calibrate_steps(variants)["sizes"][0])["miou"]

    def time_teacher(self, options: Options) -> float:
        """Return the seconds of the teacher's pass on an empty cache. The user's cache then receives its output."""

        def compute_result() -> Row:
            cache_root = get_cache_root()
            with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, FASTSSL_HOME=home):
                trainer = self.create_trainer(options)
                with record_time() as times:
                    trainer.cache_teacher_features()
                for directory in Path(home).glob("*/*/"):
                    if not (destination := cache_root / directory.relative_to(home)).exists():
                        shutil.copytree(directory, destination)
            return times

        return self.get_result("teacher", compute_result, options=options)["seconds"]

    def calibrate_steps(self, variants: Sequence[Options]) -> Row:
        """Return the lists `step_seconds`, `default_steps` and `sizes`, each with a value for each of `variants`."""

        def compute_result() -> Row:
            trainers = [self.create_trainer(options) for options in variants]
            for trainer in trainers:
                trainer.cache_teacher_features()
            return {
                "step_seconds": time_steps(trainers, self.args.timing_rounds),
                "default_steps": [trainer.spec.step_count for trainer in trainers],
                "sizes": [trainer.spec.image_size for trainer in trainers],
            }

        return self.get_result("steps", compute_result, variants=variants, rounds=self.args.timing_rounds)

    def apply_budget(self, variants: Sequence[Options], fraction: float = 1) -> list[Options]:
        """Return `variants`, each with the `max_steps` that takes `fraction` of --minutes."""
        seconds = 60 * self.args.minutes * fraction
        return [
            options | {"max_steps": max(1, round(seconds / step_seconds))}
            for options, step_seconds in zip(variants, self.calibrate_steps(variants)["step_seconds"], strict=True)
        ]

    def train_and_score(self, options: Options, seed: int, metrics: Sequence[str] = ("miou",)) -> Row:
        """Return `metrics` and the time of `fastssl.train`, which includes --blend but no evaluation or report."""

        def compute_result() -> Row:
            skip_call = mock.Mock(return_value=False)
            with (
                tempfile.TemporaryDirectory() as directory,
                mock.patch.multiple(
                    finalization, _should_evaluate=skip_call, save_report_data=skip_call, report=skip_call
                ),
            ):
                with record_time() as times:
                    run = fastssl.train(**self.merge_options(options), seed=seed, out=Path(directory, "run"))
                return times | self.compute_scores(RunDirectory(run).load_spec(), fastssl.load_backbone(run), metrics)

        return self.get_result("run", compute_result, options=options, seed=seed, metrics=metrics)

    def run_peer(self, options: Options, seed: int) -> Row:
        """Train lightly-train on the images, at the size and in the precision of `options`, and score its student."""

        def compute_result() -> Row:
            spec, backbone = self.build_spec(options)
            is_bf16 = hardware.resolve_dtype(spec.config.system.precision, CPU) == torch.bfloat16
            flags = [f"--student={spec.config.model.backbone}", f"--size={spec.image_size}", f"--seed={seed}"]
            flags += [f"--seconds={60 * self.args.minutes}", f"--precision={'bf16-mixed' if is_bf16 else '32-true'}"]
            if seed != self.args.seeds[0]:
                flags.append(f"--step-seconds={self.run_peer(options, self.args.seeds[0])['step_seconds']}")
            with tempfile.TemporaryDirectory() as directory:
                (image_directory := Path(directory, "images")).mkdir()
                images = split_dataset(self.dataset, spec.config.dataset).train
                for index in images.indices:
                    image = Image.fromarray(images.reader.read_image(index).squeeze())
                    image.save(image_directory / f"{index}.png", compress_level=0)
                command = [self.args.peer_python, PEER_SCRIPT, image_directory, f"--out={directory}", *flags]
                subprocess.run(command, check=True)
                backbone.load_state_dict(torch.load(Path(directory, "student.pt")))
                result = json.loads(Path(directory, "result.json").read_text())
            return result | self.compute_scores(spec, backbone, ["miou"])

        return self.get_result("peer", compute_result, options=options, seed=seed, minutes=self.args.minutes)


class Comparisons:
    """Each `compare_ROW` method returns one seed's cells of that row, for one data set."""

    def __init__(self, measurements: Measurements) -> None:
        self.measurements = measurements
        self.distilled = STUDENT_OPTIONS | {"teacher": TEACHER}
        # The variants in a list are timed in interleaved steps.
        self.distillation_variants = [self.distilled, self.distilled | {"dense_weight": 0}]
        scratch: Options = {"backbone": "convnet6", "size": 32, "branches": 3}
        warped = scratch | {"geo": "affine"}
        self.scratch_variants: list[Options] = [warped, warped | {"dense_weight": 0}, scratch]

    def compare_dense(self, seed: int) -> Cells:
        measurements = self.measurements
        default_options, pooled_options = measurements.apply_budget(self.distillation_variants)
        frozen = measurements.score_frozen(self.distillation_variants)
        pooled = measurements.train_and_score(pooled_options | {"blend": [1]}, seed)["miou"]
        cells = {"Frozen": frozen, "Pooled": pooled}
        if measurements.args.pooled_blend:
            cells["Pooled, with `--blend`"] = measurements.train_and_score(pooled_options, seed)["miou"]
        default = measurements.train_and_score(default_options, seed)["miou"]
        return cells | {"Default": default, "Over pooled": default - pooled, "Over frozen": default - frozen}

    def compare_accuracy(self, seed: int) -> Cells:
        options = self.distilled | {"size": self.measurements.args.options.get("size", ACCURACY_SIZE)}
        pooled, default = (
            self.measurements.train_and_score(variant, seed, ["few_shot"])["few_shot"]
            for variant in self.measurements.apply_budget([options | POOLED_OPTIONS, options])
        )
        return {"Pooled recipe": pooled, "Default": default, "Difference": default - pooled}

    def compare_peer(self, seed: int) -> Cells:
        """fastssl's budget doubles until it reaches the peer's mIoU. If it never does, the speed-up is NaN."""
        measurements = self.measurements
        teacher_seconds = measurements.time_teacher(self.distilled)
        peer = measurements.run_peer(self.distilled, seed)
        for fraction in PEER_TIME_FRACTIONS:
            run = measurements.train_and_score(measurements.apply_budget(self.distillation_variants, fraction)[0], seed)
            if is_reached := run["miou"] >= peer["miou"]:
                break
        seconds = teacher_seconds + run["seconds"]
        return {
            "Frozen": measurements.score_frozen(self.distillation_variants),
            "lightly-train": peer["miou"],
            "lightly-train, s": peer["seconds"],
            "fastssl": run["miou"],
            "fastssl with the teacher's pass, s": seconds,
            "Teacher's pass, s": teacher_seconds,
            "Speed-up": peer["seconds"] / seconds if is_reached else math.nan,
        }

    def compare_adapt(self, seed: int) -> Cells:
        """The run has its default length, unless that exceeds --minutes."""
        (options,) = self.measurements.apply_budget([STUDENT_OPTIONS])
        (default_step_count,) = self.measurements.calibrate_steps([STUDENT_OPTIONS])["default_steps"]
        options["max_steps"] = min(options["max_steps"], default_step_count)
        frozen = self.measurements.score_frozen([STUDENT_OPTIONS])
        adapted = self.measurements.train_and_score(options, seed)["miou"]
        return {"Frozen": frozen, "Adapted": adapted, "Difference": adapted - frozen}

    def compare_scratch(self, seed: int) -> Cells:
        warped, plain = (
            self.measurements.train_and_score(options, seed, ["miou", "linear"])
            for options in self.measurements.apply_budget(self.scratch_variants)[::2]
        )
        cells: Cells = {}
        for metric, title in {"miou": "mIoU", "linear": "Linear"}.items():
            if metric in plain:
                cells |= {f"{title} without": plain[metric], f"{title} with": warped[metric]}
                cells[f"{title} difference"] = warped[metric] - plain[metric]
        return cells

    def compare_share(self, seed: int) -> Cells:
        """The steps are timed once, so all seeds have the same values."""
        cells: Cells = {}
        for title, variants in {"`--teacher`": self.distillation_variants, "`--geo`": self.scratch_variants}.items():
            dense_seconds, pooled_seconds, *_ = self.measurements.calibrate_steps(variants)["step_seconds"]
            cells[title] = 100 * (1 - pooled_seconds / dense_seconds)
        return cells


def format_cell(values: Sequence[float]) -> str:
    """Format the mean and the range of the seeds' `values`. NaN marks a seed that did not reach its target."""
    if nan_count := sum(map(math.isnan, values)):
        return f"not reached in {nan_count} of {len(values)}"
    if not values:
        return ""
    return f"{fmean(values):.1f}" + f" ({min(values):.1f} to {max(values):.1f})" * (min(values) < max(values))


def format_table(title: str, cells_by_data: dict[str, list[Cells]]) -> str:
    """Format each data set's cells, which are in seed order, and their mean over the seeds that all data sets have."""
    columns = list(dict.fromkeys(column for seeds in cells_by_data.values() for column in seeds[0]))
    if len(cells_by_data) > 1:
        means = [
            {name: fmean(cells[name] for cells in seed if name in cells) for name in columns}
            for seed in zip(*cells_by_data.values(), strict=False)
        ]
        cells_by_data = cells_by_data | {"**Mean**": means}
    lines = [["Data", "Seeds", *columns], ["---"] * (len(columns) + 2)]
    for data, seeds in cells_by_data.items():
        values = ([cells[name] for cells in seeds if name in cells] for name in columns)
        lines.append([data, str(len(seeds)), *map(format_cell, values)])
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("masked", nargs="*", type=Path, help="sources or prepared directories with masks")
    parser.add_argument("--labelled", nargs="+", type=Path, default=[], help="the same with labels, for `accuracy`")
    parser.add_argument("--rows", nargs="+", choices=TITLES, help="default: all that the other arguments allow")
    parser.add_argument("--minutes", type=float, default=15, help="the time of each run's steps")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validation", type=int, default=0, help="score this many held-out training images")
    parser.add_argument("--out", type=Path, default=Path("dense.json"), help="the results file to create or resume")
    parser.add_argument("--peer-python", help="an interpreter that has lightly-train and timm")
    parser.add_argument("--options", type=json.loads, default={}, help='defaults of every run, as in {"size": 112}')
    parser.add_argument("--pooled-blend", action="store_true", help="add a pooled run with the default --blend")
    parser.add_argument("--timing-rounds", type=int, default=4, help="the timed steps of each variant and view size")
    args = parser.parse_args(argv)
    missing = {} if args.masked else dict.fromkeys(TITLES.keys() - {"accuracy"}, "a source with masks")
    if not args.labelled:
        missing["accuracy"] = "--labelled"
    if not args.peer_python:
        missing["peer"] = "--peer-python"
    args.rows = args.rows or [row for row in TITLES if row not in missing] or list(TITLES)
    for row in filter(missing.get, args.rows):
        parser.error(f"--rows {row} requires {missing[row]}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    store = ResultStore(args.out)
    datasets = {source: open_dataset(str(source)) for source in (*args.masked, *args.labelled)}
    for source, dataset in datasets.items():
        splits = Splits.from_dataset(dataset, args.validation)
        if source in args.masked and not SegmentationTask.from_splits(dataset.manifest, splits, SHOTS):
            raise SystemExit(f"{source} has too few masks for mIoU, expected masks in at least two groups of images")
        if source in args.labelled and not splits.can_evaluate:
            raise SystemExit(f"--labelled {source} has no labelled evaluation split, expected at least two classes")
    # The teacher's timed pass fills the cache, so `peer` precedes the rows that would otherwise repeat that pass.
    rows = sorted(args.rows, key=lambda row: row != "peer")
    tables: dict[str, dict[str, list[Cells]]] = defaultdict(dict)
    try:
        for seed, row in itertools.product(args.seeds, rows):
            for source in args.labelled if row == "accuracy" else args.masked:
                comparisons = Comparisons(Measurements(datasets[source], store, args))
                cells = getattr(comparisons, f"compare_{row}")(seed)
                tables[row].setdefault(str(source), []).append(cells)
    finally:
        print(f"\n{args.minutes:g} minutes a run on {store.record['environment']}\n")
        print("\n".join(format_table(title, tables[row]) for row, title in TITLES.items() if row in tables))


if __name__ == "__main__":
    main()
