"""Times one `fastssl train` alone, then several concurrently. Other options go to `fastssl train`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import Row

OPTIONS = "--data shapes --recipe cpu --backbone convnet --branches 3 --batch-size 128 --geo affine --max-steps 200"


def time_concurrent_runs(options: list[str], count: int, temp_directory: Path) -> Row:
    run_directories = [temp_directory / f"{index}-of-{count}" for index in range(count)]
    start_time = time.monotonic()
    command = [sys.executable, "-m", "fastssl", "train", *options, "--out"]
    processes = [subprocess.Popen([*command, path], stderr=subprocess.DEVNULL) for path in run_directories]
    if any([process.wait() for process in processes]):  # noqa: C419  # wait for all before the cleanup
        sys.exit("A run failed.")
    last_rows = [json.loads((path / "metrics.jsonl").read_text().splitlines()[-1]) for path in run_directories]
    return {
        "runs": count,
        "command seconds": round(time.monotonic() - start_time, 1),
        "loop seconds": [round(row["seconds"], 1) for row in last_rows],
        "last losses": [row["loss"] for row in last_rows],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=2)
    args, rest = parser.parse_known_args()
    options = [*OPTIONS.split(), *rest]
    with tempfile.TemporaryDirectory() as temp_directory:
        time_concurrent_runs([*options, "--max-steps", "2"], 1, Path(temp_directory, "warm-up"))
        single, concurrent = (time_concurrent_runs(options, count, Path(temp_directory)) for count in (1, args.runs))
    print(single, concurrent, sep="\n")
    print(f"Concurrent runs take {concurrent['command seconds'] / single['command seconds']:.2f} times as long.")


if __name__ == "__main__":
    main()
