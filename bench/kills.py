"""Kills a run with SIGKILL at seeded random steps, and checks that its result equals an uninterrupted run's."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OPTIONS = "--data shapes --recipe cpu --geo affine --batch-size 16 --max-steps 300 --device cpu"


def _read_metric_lines(run: Path) -> list[str]:
    path = run / "metrics.jsonl"
    return path.read_text().splitlines() if path.exists() else []


def _read_weights_and_losses(run: Path) -> tuple[bytes, list[tuple[int, float]]]:
    losses = [(row["step"], row["loss"]) for row in map(json.loads, _read_metric_lines(run))]
    return (run / "backbone.safetensors").read_bytes(), losses


def is_identical_after_kills(options: list[str], kill_count: int, seed: int, temp_directory: Path) -> bool:
    """Every second kill is sent while a checkpoint is being written."""
    reference = temp_directory / "reference"
    killed = temp_directory / "killed"
    rng = random.Random(seed)
    command = [sys.executable, "-m", "fastssl", "train", *options, "--log-every=1", "--checkpoint-every=3", "--out"]
    subprocess.run([*command, reference], check=True, stderr=subprocess.DEVNULL)
    for index, step in enumerate(sorted(rng.sample(range(1, len(_read_metric_lines(reference)) - 12), kill_count))):
        start_step = len(_read_metric_lines(killed))
        partial_checkpoint = killed / ".partial-checkpoint.pt"
        with subprocess.Popen([*command, killed], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and (
                len(_read_metric_lines(killed)) <= max(step, start_step)
                or (index % 2 == 0 and not partial_checkpoint.exists())
            ):
                time.sleep(0.0005)
            time.sleep(rng.uniform(0, 0.02) * (index % 2))
            process.kill()
        print(
            f"killed at step {len(_read_metric_lines(killed))}{', while saving' * partial_checkpoint.exists()}",
            flush=True,
        )
        if process.returncode != -9:
            return False
    subprocess.run([*command, killed], check=True, stderr=subprocess.DEVNULL)
    return _read_weights_and_losses(killed) == _read_weights_and_losses(reference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        is_identical = is_identical_after_kills(OPTIONS.split(), args.kills, args.seed, Path(temp_directory))
    print("The weights and losses are bit-identical." if is_identical else "The runs DIFFER.")
    sys.exit(not is_identical)


if __name__ == "__main__":
    main()
