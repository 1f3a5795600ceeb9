"""Training from S3, with latency and a small cache, against training on a local copy with a full shuffle."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import fastssl
from fastssl.config.recipes import load_recipe
from fastssl.runs.run_directory import RunDirectory
from fastssl.training.run_spec import create_trainer
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.storage import shard_cache, shards
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.utils import remote
from timing import Row

FASTSSL = [sys.executable, "-m", "fastssl"]
CASE = "training from S3"
LATENCY_SECONDS = 0.02
CACHE_FRACTION = 0.1  # of the training shards
POLL_SECONDS = 0.25
BLOCK_STEP_COUNT = 15  # several shards, so that few downloads overlap the other trainer's block


def prepare_sorted_source(data: str, directory: Path, shard_count: int) -> PreparedDataset:
    """Prepare a copy of `data` whose source lists the images by class."""
    dataset, arrays = open_dataset(data), {}
    for split in ("train", "test"):
        reader = dataset.open_split(split)
        order = reader.fields["label"].argsort(kind="stable")
        arrays[f"x_{split}"] = np.stack([reader.read_image(index) for index in order])
        arrays[f"y_{split}"] = reader.fields["label"][order]
    np.savez(directory / "sorted.npz", allow_pickle=False, **arrays)
    with mock.patch.object(shards, "MAX_SHARD_SAMPLES", len(arrays["y_train"]) // shard_count):
        return fastssl.prepare(directory / "sorted.npz", out=directory / "prepared", format="wds")


def _measure_cache_bytes(directory: Path) -> int:
    byte_count = 0
    for path in directory.glob("*.*"):
        with suppress(FileNotFoundError):
            byte_count += path.stat().st_size
    return byte_count


def _compile_kernels(data: Path, options: list[str], run: RunDirectory) -> None:
    """Run one step, so that no timed run compiles."""
    command = [*FASTSSL, "train", "--data", str(data), "--device", "cpu", "--out", str(run.path), *options]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (run.metrics_path.exists() and run.metrics_path.stat().st_size):
            time.sleep(POLL_SECONDS)
        process.kill()


def _measure_run(data: str, options: list[str], run: RunDirectory, cache_bytes: int) -> Row:
    """Train with an empty cache. The speed covers all steps, including the wait for the first shards."""
    cache_directory, peak_cache_bytes = run.path.with_name(f"{run.path.name}-cache"), 0
    variables = {shard_cache.DIRECTORY_VARIABLE: str(cache_directory), shard_cache.SIZE_VARIABLE: str(cache_bytes)}
    environment = os.environ | variables | {"FASTSSL_HOME": f"{run.path}-home"}
    command = [*FASTSSL, "train", "--data", data, "--device", "cpu", "--out", str(run.path), *options]
    with subprocess.Popen(command, env=environment) as process:
        while process.poll() is None:
            peak_cache_bytes = max(peak_cache_bytes, _measure_cache_bytes(cache_directory))
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    if not run.scores_path.exists():  # only a long run is evaluated automatically
        subprocess.run([*FASTSSL, "eval", run.path, "--device", "cpu"], check=True, env=environment)
    spec, metrics, scores = run.load_spec(), run.read_metrics(), json.loads(run.scores_path.read_text())
    durations = np.diff([0, *(row["seconds"] for row in metrics)])
    return {
        "window": spec.shard_order.window_size if spec.shard_order else 0,
        "images_per_s": spec.step_count * spec.config.schedule.batch_size / metrics[-1]["seconds"],
        "data_wait": float(np.average([row["data_wait"] for row in metrics], weights=durations)),
        "peak_cache_mb": peak_cache_bytes / 1e6,
        **{name: scores[name] for name in ("knn", "linear", "start_linear")},
    }


def _summarize_runs(rows: list[Row]) -> Iterator[Row]:
    local_speed = statistics.median(row["images_per_s"] for row in rows if row["storage"] == "local")
    for storage in ("local", "s3"):
        speeds, accuracies = (
            [row[key] for row in rows if row["storage"] == storage] for key in ("images_per_s", "linear")
        )
        yield {
            "case": CASE,
            "storage": storage,
            "seed_count": len(speeds),
            "relative_speed": statistics.median(speeds) / local_speed,
            "linear_mean": statistics.mean(accuracies),
            "linear_std": statistics.stdev(accuracies) if len(accuracies) > 1 else None,
        }


@contextmanager
def _serve_dataset(dataset: PreparedDataset, directory: Path) -> Iterator[Any]:
    """Yield an `S3Storage` with the files of `dataset`. The server and its proxy share the cores with the training."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from support.object_storage import serve_s3

    with serve_s3(directory / "server") as s3:
        for path in dataset.directory.iterdir():
            remote.upload_file(path, remote.join_url(s3.url, path.name))
        s3.proxy.latency = LATENCY_SECONDS
        yield s3


def _compute_cache_bytes(dataset: PreparedDataset) -> int:
    return int(CACHE_FRACTION * sum(path.stat().st_size for path in dataset.open_split("train").paths))


def benchmark_steps(directory: Path, data: str, shard_count: int, round_count: int) -> Iterator[Row]:
    """Alternate blocks of steps between the two trainers, since a shared machine's speed drifts between whole runs."""
    dataset = prepare_sorted_source(data, directory, shard_count)
    config = load_recipe("cpu", backbone="convnet", device="cpu")  # its first views are the smallest, and the fastest
    variables = {
        shard_cache.DIRECTORY_VARIABLE: str(directory / "cache"),
        shard_cache.SIZE_VARIABLE: str(_compute_cache_bytes(dataset)),
    }
    with _serve_dataset(dataset, directory) as s3, mock.patch.dict(os.environ, variables):
        datasets, step_count = {"local": dataset, "s3": open_dataset(s3.url)}, BLOCK_STEP_COUNT * (1 + round_count)
        trainers = {name: create_trainer(config, value, torch.device("cpu")) for name, value in datasets.items()}
        batches = {name: trainer.iter_batches(0, trainer.spec.step_count) for name, trainer in trainers.items()}
        seconds = dict.fromkeys(trainers, 0.0)
        for first_step in range(0, step_count, BLOCK_STEP_COUNT):
            for name, trainer in trainers.items():
                start_time = time.perf_counter()
                for step_index in range(first_step, first_step + BLOCK_STEP_COUNT):
                    trainer.train_step(step_index, batches[name])
                seconds[name] += (time.perf_counter() - start_time) * bool(first_step)  # the first block warms up
    for name, trainer in trainers.items():
        yield {
            "case": "steps from S3",
            "storage": name,
            "execution": trainer.describe_execution(),
            "images_per_s": round_count * BLOCK_STEP_COUNT * config.schedule.batch_size / seconds[name],
            "relative_speed": seconds["local"] / seconds[name],
        }


def benchmark_training(
    directory: Path, data: str, shard_count: int, seeds: list[int], options: list[str]
) -> Iterator[Row]:
    dataset, rows = prepare_sorted_source(data, directory, shard_count), []
    cache_bytes, shard_count = _compute_cache_bytes(dataset), len(dataset.open_split("train").paths)
    yield {"case": CASE, "options": " ".join(options), "shards": shard_count, "cache_mb": cache_bytes / 1e6}
    _compile_kernels(dataset.directory, options, RunDirectory(directory / "warm-up"))
    with _serve_dataset(dataset, directory) as s3:
        locations = [("s3", s3.url), ("local", str(dataset.directory))]
        for seed in seeds:
            locations.reverse()  # so that neither always runs first
            for storage, location in locations:
                run, s3.proxy.response_sizes = RunDirectory(directory / f"{storage}-{seed}"), []
                row = _measure_run(location, [*options, "--seed", str(seed)], run, cache_bytes)
                row["downloaded_mb"] = sum(s3.proxy.response_sizes) / 1e6  # evaluation included
                rows.append({"case": CASE, "storage": storage, "seed": seed, **row})
                yield rows[-1]
    yield from _summarize_runs(rows)
