"""Measures training on sharded data: its start-up and memory, its speed and accuracy from S3, and decoding.

Each case replaces its own rows in the --json file. Linux only.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from fastssl.runtime import hardware
from fastssl_pipelines.utils.threads import get_core_count
from suites import shard_decoding, shard_startup, shard_training
from timing import Row, format_record


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("streaming.json"), help="the results file")
    cases = parser.add_subparsers(dest="case", required=True)
    startup = cases.add_parser("startup", help="the first step and the loader's memory; writes 2 kB for each image")
    startup.add_argument("--images", type=int, default=10_000_000)
    startup.add_argument("--shards", type=int, default=2000)
    s3 = cases.add_parser("s3", help="training from an S3 server on loopback; needs SeaweedFS's `weed`")
    steps = cases.add_parser("s3-steps", help="the speed of steps from that server, interleaved with local ones")
    for case in (s3, steps):
        case.add_argument("data", help="a labelled source with images of one size and a test split, such as cifar10")
        case.add_argument("--shards", type=int, default=64)
    steps.add_argument("--rounds", type=int, default=10)
    s3.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    s3.add_argument(
        "--options",
        default="--recipe cpu --backbone convnet --epochs 2",
        help="for `fastssl train`, as --options='...'",
    )
    decoding = cases.add_parser("decoding", help="decoded 224 px images a second; needs webdataset")
    decoding.add_argument("--photos", type=Path, help="a directory of JPEGs to crop, in place of generated ones")
    decoding.add_argument("--images", type=int, default=12_000)
    decoding.add_argument("--rounds", type=int, default=5)
    decoding.add_argument("--seconds", type=float, default=4, help="the minimum duration of a round")
    return parser.parse_args()


def run_case(args: argparse.Namespace, directory: Path) -> Iterator[Row]:
    if args.case == "startup":
        return shard_startup.benchmark_startup(directory, args.images, args.shards)
    if args.case == "s3":
        return shard_training.benchmark_training(directory, args.data, args.shards, args.seeds, args.options.split())
    if args.case == "s3-steps":
        return shard_training.benchmark_steps(directory, args.data, args.shards, args.rounds)
    return shard_decoding.benchmark_decoding(directory, args.photos, args.images, args.rounds, args.seconds)


def main() -> None:
    args = parse_arguments()
    hardware.configure_device(torch.device("cpu"))  # also applies to the baselines
    environment = hardware.describe_environment(torch.device("cpu")) | {"cores": get_core_count()}
    with tempfile.TemporaryDirectory() as temp_directory:
        rows = []
        for row in run_case(args, Path(temp_directory)):
            rows.append({key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()})
            print(rows[-1], flush=True)
    cases = {row["case"] for row in rows}
    earlier_rows = json.loads(args.json.read_text())["rows"] if args.json.exists() else []
    rows = [row for row in earlier_rows if row["case"] not in cases] + rows
    args.json.write_text(format_record({"environment": environment, "rows": rows}))


if __name__ == "__main__":
    main()
