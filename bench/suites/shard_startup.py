"""The time to the first step, and the loader's memory, on millions of images with few file descriptors."""

import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fastssl
from fastssl_pipelines.storage.dataset import MANIFEST_FILE, MAX_LOADED_IMAGE_COUNT, PreparedDataset, SplitInfo
from fastssl_pipelines.storage.shard_index import describe_shards, get_shard_name
from fastssl_pipelines.storage.split_reader import compute_index_checksum
from timing import Row

IMAGE_SIZE = 12  # the largest whose pixels fit in one tar block
CLASS_COUNT = 10
DESCRIPTOR_LIMIT = 256
SETUP_SCRIPT = """
import json, os, re, sys, time
from pathlib import Path
from fastssl_pipelines.storage import dataset as storage
storage.MAX_LOADED_IMAGE_COUNT = int(sys.argv[2])
def get_peak_mib():
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024
def report(**row):
    print(json.dumps(row), flush=True)
    os._exit(0)
"""
TRAINING_SCRIPT = """
import fastssl
def report_first_step(row):
    report(first_step_time=time.time(), trainer_mib=get_peak_mib())
fastssl.train(data=sys.argv[1], out=sys.argv[3], device="cpu", log_every=1, callback=report_first_step)
"""
LOADER_SCRIPT = """
import torch
from fastssl.engine.sample_order import select_shard_order
from fastssl_pipelines.loaders.builtin import MmapLoader
from fastssl_pipelines.loaders.sampler import DistributedBatchSampler, WindowedBatchSampler
import_mib, start_time, dataset = get_peak_mib(), time.monotonic(), storage.PreparedDataset(sys.argv[1])
reader, order = dataset.open_split("train"), select_shard_order(dataset)
if order:
    sampler = WindowedBatchSampler(reader.shard_starts, order.window_size, 256, 0)
else:
    sampler = DistributedBatchSampler(len(reader), 256, 0)
batches = MmapLoader(reader, torch.device("cpu")).iter_batches(sampler.iter_epochs(0, len(reader) // 256))
rate = sum(len(batch.descriptors) for batch in batches) / (time.monotonic() - start_time)
report(window=order.window_size if order else 0, loader_mib=get_peak_mib(), import_mib=import_mib, images_per_s=rate)
"""


def _generate_images(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = rng.integers(0, 128, (len(labels), IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    return noise + (12 * labels).astype(np.uint8)[:, None, None, None]


def _prepare_template(directory: Path, image_count: int) -> PreparedDataset:
    arrays: dict[str, np.ndarray] = {}
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        labels = np.arange(image_count) % CLASS_COUNT
        arrays |= {f"x_{split}": _generate_images(labels, rng), f"y_{split}": labels}
    np.savez(directory / "template.npz", allow_pickle=False, **arrays)
    return fastssl.prepare(directory / "template.npz", out=directory / "template", format="wds", groups="none")


def write_shard_copies(template: PreparedDataset, directory: Path, shard_count: int) -> None:
    """Repeat the template's one training shard with new pixels, which is far faster than preparing as many images."""
    shutil.copytree(template.directory, directory)
    records, rng = template.open_split("train").records, np.random.default_rng(1)
    assert not records["file"].any() and "train.groups.bin" not in template.manifest.files
    archive = np.fromfile(directory / get_shard_name("train", 0), np.uint8)
    pixel_offsets, checksums = records["offset"][:, None] + np.arange(3 * IMAGE_SIZE**2), []
    with (directory / "train.names.json").open("w") as names_file:
        for shard in range(shard_count):
            archive[pixel_offsets] = _generate_images(records["label"], rng).reshape(len(records), -1)
            archive.tofile(directory / get_shard_name("train", shard))
            checksums.append(zlib.crc32(archive.data))
            names = (f'"batch-{shard:05}/image-{row:09}.png"' for row in range(len(records)))
            names_file.write(("," if shard else "[") + ",".join(names))
        names_file.write("]")
    table = np.tile(records, shard_count)
    table["file"] = np.arange(len(table)) // len(records)
    np.save(directory / "train.table.npy", table)
    shard_index = describe_shards(directory, "train", table, checksums)
    manifest = template.manifest.model_copy(deep=True)
    manifest.identity = hashlib.sha256(str(checksums).encode()).hexdigest()
    manifest.splits["train"] = SplitInfo(
        images=len(table), index_checksum=compute_index_checksum(table), shard_index=shard_index
    )
    manifest.files = {path.name: path.stat().st_size for path in directory.iterdir() if path.name != MANIFEST_FILE}
    (directory / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2))


def _evict_page_cache(directory: Path) -> None:
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _run_script(script: str, directory: Path, max_loaded_count: int) -> Row:
    """Run `script` in a new process with the descriptor limit, on data that is not in the page cache."""
    _evict_page_cache(directory)
    shutil.rmtree(run_directory := directory.with_name("run"), ignore_errors=True)
    command = [sys.executable, "-c", SETUP_SCRIPT + script, str(directory), str(max_loaded_count), str(run_directory)]
    start_time = time.time()
    output = subprocess.check_output(
        command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))
    )
    row = json.loads(output.splitlines()[-1])
    return {"first_step_s": row.pop("first_step_time") - start_time, **row} if "first_step_time" in row else row


def benchmark_startup(directory: Path, image_count: int, shard_count: int) -> Iterator[Row]:
    """Measure a tenth of the images too. Data whose index is loaded by default is also measured with a lazy one."""
    template = _prepare_template(directory, shard_size := image_count // shard_count)
    _run_script(TRAINING_SCRIPT, template.directory, MAX_LOADED_IMAGE_COUNT)  # compiles the kernels
    for count in (shard_count // 10, shard_count):
        write_shard_copies(template, directory / "shards", count)
        for max_loaded_count in [MAX_LOADED_IMAGE_COUNT, 0][: 1 + (count * shard_size <= MAX_LOADED_IMAGE_COUNT)]:
            row: Row = {"case": "startup", "images": count * shard_size, "shards": count}
            row["index"] = "default" if max_loaded_count else "forced lazy"
            for script in (TRAINING_SCRIPT, LOADER_SCRIPT):
                row |= _run_script(script, directory / "shards", max_loaded_count)
            yield row
        shutil.rmtree(directory / "shards")
