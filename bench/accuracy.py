"""Measures accuracy against training time, through the command line. Rows that are already in --json are skipped."""

import argparse
import itertools
import json
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from fastssl.evaluation import probes
from fastssl.evaluation.protocol import EvaluationSplit
from fastssl.inference.encoders import load_encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl.runs.datasets import open_run_splits
from fastssl.runs.run_directory import RunDirectory
from fastssl.runtime import hardware
from timing import ResultStore, Row, run_timed

FASTSSL = [sys.executable, "-m", "fastssl"]


def score_knn(run: RunDirectory, neighbor_count: int, device: str) -> float:
    """Return the accuracy with the votes of `eval`, but a fixed k, as published benchmarks have."""
    extractor = FeatureExtractor.from_encoder(load_encoder(run.path), hardware.resolve_device(device))
    train, test = EvaluationSplit.from_dataset(*open_run_splits(run.load_spec()))[:2]
    classifier = KNeighborsClassifier(
        neighbor_count, metric="cosine", weights=lambda distances: np.exp(-distances / probes.TEMPERATURE)
    )
    classifier.fit(extractor(train).cpu().numpy(), train.labels)
    return round(100 * classifier.score(extractor(test).cpu().numpy(), test.labels), 2)


def measure_accuracy(options: list[str], device: str, neighbor_count: int | None = None) -> Row:
    """Run `fastssl train` with `options`. `seconds` is the time up to the last step."""
    with tempfile.TemporaryDirectory() as run_directory:
        times = run_timed([*FASTSSL, "train", *options, "--device", device, "--out", run_directory])
        run = RunDirectory(run_directory)
        if not run.scores_path.exists():  # only a long run is evaluated automatically
            subprocess.run([*FASTSSL, "eval", run_directory, "--device", device], check=True)
        last, scores = run.read_metrics()[-1], json.loads(run.scores_path.read_text())
        return {
            "epoch": round(last["epoch"], 1),
            "seconds": round(last["seconds"]),
            **{f"command_{name}": value for name, value in times.items()},
            **{name: scores[name] for name in ("knn", "linear", "start_linear")},
            **({f"knn{neighbor_count}": score_knn(run, neighbor_count, device)} if neighbor_count else {}),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", action="append", help="options of `fastssl train` (default: --row='--recipe cpu')")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--neighbors", type=int, help="also score kNN with this k")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--json", type=Path, default=Path("accuracy.json"), help="the results file to append to")
    args = parser.parse_args()
    device = hardware.resolve_device(args.device)
    store = ResultStore(args.json, device)
    for seed, options in itertools.product(args.seeds, args.row or ["--recipe cpu"]):
        arguments = [*shlex.split(options), "--seed", str(seed)]
        measure_row = partial(measure_accuracy, arguments, device.type, args.neighbors)
        store.get_or_compute({"options": options, "seed": seed}, measure_row)


if __name__ == "__main__":
    main()
