"""Times `fastssl train` from the command to its first step, with empty compiler caches and then with warm ones."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fastssl.runs.run_directory import RunDirectory
from timing import format_record

FASTSSL = [sys.executable, "-m", "fastssl"]
CACHE_VARIABLES = ("FASTSSL_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR")


def time_first_step(options: list[str], run: RunDirectory) -> float:
    start_time = time.monotonic()
    command = [*FASTSSL, "train", "--data", "shapes", *options, "--log-every", "1", "--out", str(run.path)]
    with subprocess.Popen(command) as process:
        while not (run.metrics_path.exists() and run.metrics_path.stat().st_size):
            if process.poll() is not None:
                raise subprocess.CalledProcessError(process.returncode, command)
            time.sleep(0.05)
        process.kill()
        return round(time.monotonic() - start_time, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--json", type=Path, default=Path("first-step.json"))
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {name: f"{directory}/{name}" for name in CACHE_VARIABLES}
        subprocess.run([*FASTSSL, "prepare", "shapes"], check=True)
        runs = {cache: RunDirectory(Path(directory, cache)) for cache in ("cold", "warm")}
        rows = [{"cache": cache, "seconds": time_first_step(options, run)} for cache, run in runs.items()]
    args.json.write_text(format_record({"rows": rows}))


if __name__ == "__main__":
    main()
