"""Times fastssl against baselines. Options of `fastssl train` configure the step that is timed."""

import argparse
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fastssl import UsageError
from fastssl.commands import parser as arguments
from fastssl.runtime import hardware
from timing import Benchmark, Row, format_record, format_row

STEP_SUITES = ("step", "step-large", "speed-ups")
SUITES = (
    "stages",
    "augment",
    "augment-large",
    *STEP_SUITES,
    "bands",
    "warp",
    "ema",
    "limits",
    "loaders",
    "prepare",
    "probe",
)
BASELINE_PACKAGES = ("torchvision", "kornia", "lightly", "ffcv")
THREE_BRANCHES = {"branches": 3, "geo": "affine"}


def _run_suite(name: str, bench: Benchmark, options: dict[str, Any], args: argparse.Namespace) -> Iterator[Row]:
    from suites import data_pipeline, kernel_speed, training_step

    on_gpu = bench.device.type == "cuda"
    has_method_options = bool(options.keys() & {"recipe", "method", "branches", "geo"})
    # The baselines implement BYOL as published, so steps are compared on that recipe.
    base = {"data": "shapes", "recipe": "byol"} | ({} if on_gpu or "recipe" in options else {"batch_size": 64})
    match name:
        case "stages":
            yield from training_step.benchmark_stages(
                bench, base | (options if has_method_options else THREE_BRANCHES | options), args.profile
            )
        case "step":
            base["dense_weight"] = 0  # the baselines have no dense loss
            for case in [{}] if has_method_options else [{}, THREE_BRANCHES]:
                yield from training_step.benchmark_step(bench, base | case | options)
        case "step-large":
            yield from training_step.benchmark_large_steps(bench, options)
        case "speed-ups":
            yield from training_step.benchmark_experimental(bench, {"data": "shapes", "recipe": "fast"} | options)
        case "augment":
            yield from kernel_speed.benchmark_augmentation(bench, 32, 256)
            yield from kernel_speed.benchmark_augmentation(bench, 32, 384, 3, "geo-paper")
        case "augment-large":
            for size, count in [(32, 4096), (224, 256)] if on_gpu else [(96, 128), (224, 32)]:
                yield from kernel_speed.benchmark_augmentation(bench, size, count)
        case "bands" | "warp" | "ema" | "limits":
            yield from getattr(kernel_speed, f"benchmark_{name}")(bench)
        case "probe":
            yield from data_pipeline.benchmark_probe(bench, args.run)
        case _:
            yield from getattr(data_pipeline, f"benchmark_{name}")(bench)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES[:2], help="default: stages augment")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds for each implementation")
    parser.add_argument("--seconds", type=float, default=0.5, help="the minimum duration of a round")
    parser.add_argument("--only", nargs="+", default=(), metavar="NAME", help="the implementations to time")
    parser.add_argument("--run", type=Path, help="a finished run, whose features the probe suite uses")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="write the results to FILE, or print them")
    parser.add_argument(
        "--profile", nargs="?", const="trace.json", type=Path, metavar="FILE", help="a Chrome trace of the stages"
    )
    args, rest = parser.parse_known_args()
    options = {key: value for key, value in arguments.parse_arguments(["train", *rest]).items() if key != "command"}
    if missing := [package for package in ("kornia", "lightly") if not any(metadata.distributions(name=package))]:
        raise UsageError(f"the benchmarks need the baseline packages: run `pip install {' '.join(missing)}`")
    if "probe" in args.suites and not args.run:
        raise UsageError("the probe suite needs real features: pass --run")
    torch.set_num_threads(args.threads)
    device = hardware.resolve_device(options.get("device", "auto"))
    # On a CPU the workers share the step's cores, so prefetching is already counted in the same round.
    bench = Benchmark(device, args.rounds, args.seconds, device.type == "cuda", args.only)
    hardware.configure_device(bench.device)  # also applies to the baselines
    versions = {
        package: distribution.version
        for package in BASELINE_PACKAGES
        for distribution in metadata.distributions(name=package)
    }
    record: dict[str, Any] = {
        "command": sys.argv[1:],
        "environment": hardware.describe_environment(bench.device) | versions,
        "rows": [],
    }
    stream = sys.stderr if args.json == "-" else sys.stdout
    print(", ".join(f"{key} {value}" for key, value in record["environment"].items()), file=stream)
    for suite in args.suites:
        for row in _run_suite(suite, bench, options, args):
            print(format_row(row), file=stream, flush=True)
            record["rows"].append(
                {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}
            )
            if args.json not in (None, "-"):
                Path(args.json).write_text(format_record(record))
    if args.json == "-":
        print(format_record(record))
    sys.exit(any("error" in row for row in record["rows"]))


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.exit(f"throughput: {error}")
