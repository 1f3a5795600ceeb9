"""Compares the few-shot accuracy of a run, its initial weights and its teachers on your labelled images.

Other options go to `fastssl train`. A seeded 30% of the labelled images is held out from training. Each seed starts
with an empty feature cache, so its time includes the teachers' forward pass.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import fastssl
from fastssl.runtime import hardware
from fastssl_pipelines.storage.dataset import PreparedDataset
from timing import Row, format_record, run_timed

VALIDATION_FRACTION = 0.3


def measure_accuracy(dataset: PreparedDataset, options: list[str], seed: int, shots: int) -> Row:
    sizes = {split: part.images for split, part in dataset.manifest.splits.items()}
    validation = round(VALIDATION_FRACTION * sizes["train"])
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["FASTSSL_HOME"] = f"{temp_directory}/home"
        flags = [
            f"--data={dataset.directory}",
            f"--validation={validation}",
            f"--seed={seed}",
            f"--out={temp_directory}/run",
        ]
        times = run_timed([sys.executable, "-m", "fastssl", "train", *flags, *options])
        scores = fastssl.eval(f"{temp_directory}/run", shots=shots)
    teachers = {name: teacher_scores["few_shot"] for name, teacher_scores in scores.get("teachers", {}).items()}
    score_keys = ("images", "few_shot", "few_shot_interval", "start_few_shot", "linear", "start_linear")
    case = {"data": Path(dataset.manifest.name).name, "options": " ".join(options), "seed": seed}
    return case | times | {key: scores[key] for key in score_keys} | {"teachers": teachers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source", help="labelled images")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--shots", type=int, default=10)
    parser.add_argument("--json", type=Path, default=Path("own-images.json"), help="the results file to append to")
    args, options = parser.parse_known_args()
    dataset = fastssl.prepare(args.source)
    environment = hardware.describe_environment(hardware.resolve_device("auto"))
    record: dict[str, Any] = {"environment": environment, "rows": []}
    if args.json.exists():
        record = json.loads(args.json.read_text())
    rows = []
    for seed in args.seeds:
        rows.append(measure_accuracy(dataset, options, seed, args.shots))
        record["rows"].append(rows[-1])
        print(rows[-1], flush=True)
        args.json.write_text(format_record(record))
    trained, initial = (np.mean([row[key] for row in rows]) for key in ("few_shot", "start_few_shot"))
    print(f"{args.shots}-shot accuracy: {trained:.1f}%, from {initial:.1f}%")


if __name__ == "__main__":
    main()
