"""Measures how often `predict` sets `is_outlier` with a fine-tuned run, and with a file of `predict --save`.

SOURCE has a directory for each class. Each seed withholds another class, and draws labelled and test images from the
rest. Each of --others is a directory of images of another kind.
"""

import argparse
import csv
import json
import shutil
from pathlib import Path

import numpy as np

import fastssl


def copy_images(paths: list[Path], directory: Path) -> None:
    for path in paths:
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / path.parent.name)


def write_split(args: argparse.Namespace, seed: int, directory: Path) -> list[str]:
    """Write labelled/, and a directory in test/ for each kind of image. Return those kinds."""
    rng = np.random.default_rng(seed)

    def list_images(root: Path) -> list[Path]:
        paths = sorted(path for path in root.rglob("*") if path.suffix in (".jpg", ".png", ".bmp"))
        return [paths[index] for index in rng.permutation(len(paths))]

    withheld = sorted(filter(Path.is_dir, args.source.iterdir()))[seed]
    known = [path for path in list_images(args.source) if path.parent != withheld]
    copy_images(known[: args.label_count], directory / "labelled")
    kinds = {"same": known[args.label_count :], "withheld": list_images(withheld)}
    kinds |= {path.name: list_images(path) for path in args.others}
    for kind, paths in kinds.items():
        copy_images(paths[: args.test_count], directory / "test" / kind)
    return list(kinds)


def measure_flags(model: Path, kinds: list[str], directory: Path) -> dict[str, float]:
    """Return the percentage of flagged images of each kind."""
    path = fastssl.predict(model, directory / "test", out=model.with_suffix(".csv")).path
    with path.open(encoding="utf-8-sig", newline="") as file:
        flags = [(row["name"].partition("/")[0], int(row["is_outlier"])) for row in csv.DictReader(file)]
    return {kind: round(100 * float(np.mean([flag for key, flag in flags if key == kind])), 1) for kind in kinds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--others", type=Path, nargs="+", default=[])
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--label-count", type=int, default=300)
    parser.add_argument("--test-count", type=int, default=200, help="of each kind of image")
    parser.add_argument("--work", type=Path, default=Path("runs/bench-outliers"))
    args = parser.parse_args()
    for seed in args.seeds:
        directory = args.work / f"{args.label_count}-{seed}"
        kinds, labeled = write_split(args, seed, directory), directory / "labelled"
        run = fastssl.finetune(args.model, labeled, directory / "finetuned", size=args.size, seed=seed, blend=[1])
        saved = directory / "saved.safetensors"
        fastssl.predict(args.model, labeled, out=directory / "labelled.csv", save=saved, size=args.size)
        for model in (run, saved):
            print(json.dumps({"seed": seed, "model": model.stem, **measure_flags(model, kinds, directory)}), flush=True)


if __name__ == "__main__":
    main()
