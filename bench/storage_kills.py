"""Kills `prepare` and `train` at random moments, restarts their S3 server, and compares with an uninterrupted job.

The source, the prepared data and the run are all in the bucket. Every attempt has an empty FASTSSL_HOME, like a new
machine. `prepare` alternates between one process and two ranks. At every second kill, the server gets SIGKILL up to
a second before the job, and restarts. It needs SeaweedFS's `weed` on PATH.
"""

import argparse
import hashlib
import io
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from agents import list_child_pids
from fastssl_pipelines.sources.synthetic import SPLIT_SIZES, generate_shape_samples
from fastssl_pipelines.storage.dataset import DECODED_INDEX_FILE, PreparedDataset
from fastssl_pipelines.utils import remote
from fastssl_pipelines.utils.threads import map_in_threads

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import small_parts
from support.object_storage import S3Storage, serve_s3

PART_COUNT = 24  # of segments, and of shards
IMAGE_BYTES = 3 * 32 * 32
TRAIN_OPTIONS = "--recipe cpu --geo affine --batch-size 16 --device cpu --log-every 1"
CHECKPOINT_COUNT = 20
TIMEOUT_SECONDS = 1800
Command = Callable[[int], list[str]]  # maps the attempt's index to the arguments of Python


def upload_source(url: str, image_count: int) -> set[str]:
    """Write one directory for each class, and return the names of the images."""
    files = {}
    for sample in islice(generate_shape_samples(), image_count):
        assert sample.label and isinstance(sample.payload, np.ndarray)
        Image.fromarray(sample.payload).save(buffer := io.BytesIO(), "PNG")
        files[f"{sample.label.name}/{sample.name.split('-')[1]}.png"] = buffer.getvalue()
    list(map_in_threads(lambda name: remote.write_object(f"{url}/{name}", files[name]), files, 8, 8))
    return set(files)


def kill_job(process: subprocess.Popen[bytes]) -> None:
    """torchrun starts its workers in sessions of their own, so each gets its own SIGKILL."""
    with suppress(FileNotFoundError):
        for pid in [process.pid, *list_child_pids(process.pid)]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    process.wait()


def run_job(command: Command, kill_points: list[int], s3: S3Storage, directory: Path, rng: random.Random) -> list[str]:
    """Run `command` until it finishes, killing it when it has made each of `kill_points` uploads in total.

    Return the paths that it uploaded to.
    """
    first_request = len(s3.proxy.requests)

    def list_uploads() -> list[str]:
        return [path for method, path in s3.proxy.requests[first_request:] if method == "PUT"]

    for attempt, kill_point in enumerate([*kill_points, None]):
        home = tempfile.mkdtemp(dir=directory)
        environment = os.environ | {"FASTSSL_HOME": home, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with Path(home, "log").open("wb") as log:
            process = subprocess.Popen([sys.executable, *command(attempt)], env=environment, stdout=log, stderr=log)
        try:
            if kill_point is None:
                if process.wait(TIMEOUT_SECONDS):
                    raise RuntimeError(f"the last attempt failed: {Path(home, 'log').read_text()}")
                break
            deadline, kill_point = time.monotonic() + TIMEOUT_SECONDS, max(kill_point, len(list_uploads()) + 1)
            while len(list_uploads()) < kill_point:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"attempt {attempt} ended before its kill: {Path(home, 'log').read_text()}")
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.02))
            if attempt % 2 == 0:
                s3.server.kill()
                time.sleep(rng.uniform(0, 1))
        finally:
            kill_job(process)
        if attempt % 2 == 0:
            s3.server.start()
        if process.returncode != -signal.SIGKILL:
            raise RuntimeError(f"attempt {attempt} ended before its kill: {Path(home, 'log').read_text()}")
        print(f"killed after upload {len(list_uploads())}{', with the server' * (attempt % 2 == 0)}", flush=True)
    return list_uploads()


def hash_prepared_files(url: str) -> dict[str, str]:
    dataset = PreparedDataset(url)
    names = dataset.manifest.files.keys() - {DECODED_INDEX_FILE}
    return {
        name: hashlib.sha256(remote.read_object(f"{url}/{dataset.manifest.objects[name]}")).hexdigest()
        for name in names
    }


def read_run(url: str) -> tuple[bytes, list[tuple[int, float]]]:
    rows = map(json.loads, remote.read_object(f"{url}/metrics.jsonl").splitlines())
    return remote.read_object(f"{url}/backbone.safetensors"), [(row["step"], row["loss"]) for row in rows]


def run_benchmark(s3: S3Storage, directory: Path, args: argparse.Namespace) -> dict[str, object]:
    rng, source = random.Random(args.seed), f"{s3.url}/source"
    names = upload_source(source, args.images)
    part_size = -(-args.images // PART_COUNT)

    def make_prepare_command(name: str) -> Command:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        arguments = [str(part_size * IMAGE_BYTES), str(part_size), "prepare", source, f"--out={s3.url}/{name}/data"]
        return lambda attempt: [*torchrun * (attempt % 2), small_parts.__file__, *arguments]

    def make_train_command(name: str) -> Command:
        options = [f"--max-steps={args.steps}", f"--checkpoint-every={max(1, args.steps // CHECKPOINT_COUNT)}"]
        urls = [f"--data={s3.url}/{name}/data", f"--out={s3.url}/{name}/run"]
        return lambda _: ["-m", "fastssl", "train", *TRAIN_OPTIONS.split(), *options, *urls]

    for make_command, kill_count in (
        (make_prepare_command, -(-args.kills // 2)),
        (make_train_command, args.kills // 2),
    ):
        upload_count = len(run_job(make_command("reference"), [], s3, directory, rng))
        # One kill falls in each of equal intervals. The last uploads are left for the attempt that finishes.
        interval = 0.9 * upload_count / max(1, kill_count)
        kill_points = [1 + int(interval * (index + rng.random())) for index in range(kill_count)]
        run_job(make_command("killed"), kill_points, s3, directory, rng)

    reference, killed = f"{s3.url}/reference", f"{s3.url}/killed"
    dataset = PreparedDataset(f"{killed}/data")
    stored_names = {name for split in dataset.manifest.splits for name in dataset.read_names(split)}
    read_count = sum(method == "GET" and ".png" in path for method, path in s3.proxy.requests)
    return {
        "images": args.images,
        "steps": args.steps,
        "kills": args.kills,
        "same_data": hash_prepared_files(f"{killed}/data") == hash_prepared_files(f"{reference}/data"),
        "same_weights_and_losses": read_run(f"{killed}/run") == read_run(f"{reference}/run"),
        "lost_images": len(names - stored_names),
        "images_read_again": read_count - 2 * args.images,
        "leftover_objects": len(remote.list_objects(f"{killed}/data")) - len(remote.list_objects(f"{reference}/data")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=SPLIT_SIZES["train"], help="At most the default.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--kills", type=int, default=10, help="Half are of prepare, and half of train.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, serve_s3(Path(directory, "server")) as s3:
        os.environ["FASTSSL_HOME"] = directory
        result = run_benchmark(s3, Path(directory), args)
    print(json.dumps(result))
    sys.exit(not (result["same_data"] and result["same_weights_and_losses"]) or result["lost_images"] != 0)


if __name__ == "__main__":
    main()
