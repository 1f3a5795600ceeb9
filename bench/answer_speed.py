"""Times `embed` on 12-megapixel JPEGs against timm with a DataLoader, and `similar` against faiss's exact index.

The default clock is CPU time, including workers, so other jobs barely affect it. Set OMP_NUM_THREADS=1 with it, because
idle threads spin. On an idle machine, `--clock wall` does not need that.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import fastssl
from fastssl.inference.encoders import load_encoder
from fastssl.runtime import hardware
from fastssl_pipelines.utils.threads import get_core_count
from timing import Row, format_record

PHOTO_SIZE = (4032, 3024)
NOISE_STD = 3  # simulated sensor noise: at quality 92, files are about 3 MB, like a phone's
NEIGHBOR_COUNT = 5
CLUSTER_COUNT = 1000
FAISS_QUERY_FRACTION = 0.1
# getrusage would attribute this process's memory to its child.
CLI_WITH_STATUS = "from fastssl.cli import main; main(); print(open('/proc/self/status').read())"
CLOCKS: dict[str, Callable[[], float]] = {"cpu": lambda: sum(os.times()[:4]), "wall": time.perf_counter}


def write_mosaics(source_directory: Path, directory: Path, count: int) -> None:
    """Tile small photos into large ones, which then have realistic detail at full resolution."""
    rng = np.random.default_rng(0)
    paths = sorted(source_directory.rglob("*.jpg"))
    tiles = [Image.open(paths[index]).convert("RGB") for index in rng.choice(len(paths), 200)]
    noise = rng.normal(0, NOISE_STD, (*PHOTO_SIZE[::-1], 1)).round().astype(np.int16)
    (directory / "photos").mkdir(parents=True)
    for index in range(count):
        mosaic = Image.new("RGB", PHOTO_SIZE)
        for top in range(0, PHOTO_SIZE[1], tiles[0].height):
            for left in range(0, PHOTO_SIZE[0], tiles[0].width):
                mosaic.paste(tiles[rng.integers(len(tiles))], (left, top))
        noisy = (np.asarray(mosaic) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(directory / "photos" / f"{index:04}.jpg", quality=92)


def embed_with_timm(model: str, size: int | None, directory: Path) -> np.ndarray:
    encoder = load_encoder(model, size=size)  # a plain timm model, at fastssl's input size
    network = encoder.backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    config = timm.data.resolve_model_data_config(network) | {"input_size": encoder.preprocessing.size}
    config |= {"crop_mode": "squash", "crop_pct": 1.0}  # fastssl resizes a non-square photo without cropping it
    images = ImageFolder(directory, timm.data.create_transform(**config))
    # A fork server's workers would reimport torch, and os.times() would not count them.
    loader = DataLoader(images, 16, num_workers=get_core_count(), multiprocessing_context="fork")
    with torch.inference_mode():
        return torch.cat([network(x.contiguous(memory_format=torch.channels_last)) for x, _ in loader]).numpy()


def embed_with_fastssl(model: str, size: int | None, directory: Path) -> np.ndarray:
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["FASTSSL_HOME"] = temp_directory  # an empty cache
        with np.load(fastssl.embed(model, directory, f"{temp_directory}/out.npz", device="cpu", size=size)) as arrays:
            return arrays["embeddings"]


def benchmark_embed(model: str, size: int | None, directory: Path, rounds: int, clock: Callable[[], float]) -> Row:
    """Time each implementation from loading the model, in fp32, to returning the array."""
    image_size = load_encoder(model, size=size).preprocessing.size
    times: dict[str, list[float]] = {"fastssl": [], "timm": []}
    results = {}
    for _ in range(rounds):
        for name, call in {"fastssl": embed_with_fastssl, "timm": embed_with_timm}.items():
            start_time = clock()
            results[name] = torch.from_numpy(call(model, size, directory))
            times[name].append(round(clock() - start_time, 2))
    return {
        "case": f"embed {model} at {image_size} px",
        "images": len(results["timm"]),
        "seconds": times,
        "speed_up": round(statistics.median(times["timm"]) / statistics.median(times["fastssl"]), 2),
        "lowest_cosine": round(torch.cosine_similarity(results["fastssl"], results["timm"]).min().item(), 4),
    }


def run_similar(
    model: str, vectors: np.ndarray, temp_directory: str, clock: Callable[[], float]
) -> tuple[float, float]:
    """Return the command's duration in seconds and its peak memory in MiB."""
    embeddings_path = f"{temp_directory}/e.npz"
    np.savez(embeddings_path, embeddings=vectors, names=[f"photos/{row:08}.jpg" for row in range(len(vectors))])
    flags = [f"--out={temp_directory}/pairs.csv", f"--count={NEIGHBOR_COUNT}", "--overwrite"]
    command = [sys.executable, "-c", CLI_WITH_STATUS, "similar", model, embeddings_path, *flags]
    start_time = clock()
    status = subprocess.check_output(command, text=True)
    return clock() - start_time, int(status.partition("VmHWM:")[2].split()[0]) / 1024


def benchmark_similar(model: str, count: int, feature_dim: int, clock: Callable[[], float]) -> Row:
    """Time only the search for faiss. Its cost per query is constant, so it is extrapolated from a fraction."""
    import faiss

    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temp_directory:
        _, idle_mib = run_similar(model, rng.standard_normal((10, feature_dim), np.float32), temp_directory, clock)
        vectors = rng.standard_normal((count, feature_dim), np.float32)
        vectors += rng.standard_normal((CLUSTER_COUNT, feature_dim), np.float32)[
            rng.integers(CLUSTER_COUNT, size=count)
        ]
        seconds, peak_mib = run_similar(model, vectors, temp_directory, clock)
        with Path(temp_directory, "pairs.csv").open() as file:
            pairs = {(int(row["name"][7:15]), int(row["other"][7:15])) for row in csv.DictReader(file)}
    faiss.normalize_L2(vectors)
    index = faiss.IndexFlatIP(feature_dim)
    index.add(vectors)
    start_time = clock()
    _, neighbors = index.search(vectors[: round(FAISS_QUERY_FRACTION * count)], 1 + NEIGHBOR_COUNT)
    faiss_seconds = (clock() - start_time) * count / len(neighbors)
    return {
        "case": f"similar, {count:,} x {feature_dim}",
        "seconds": {"fastssl": round(seconds, 1), f"faiss {faiss.__version__}": round(faiss_seconds, 1)},
        "speed_up": round(faiss_seconds / seconds, 2),
        "same_pairs": sum((row, other) in pairs for row, others in enumerate(neighbors.tolist()) for other in others),
        "pairs": len(neighbors) * NEIGHBOR_COUNT,
        "mib": {"peak": round(peak_mib), "embeddings": vectors.nbytes >> 20, "with_ten_embeddings": round(idle_mib)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["mosaics", "embed", "similar"])
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int)
    parser.add_argument("--folder", type=Path, default=Path("mosaics"), help="large JPEGs, in subdirectories")
    parser.add_argument("--pictures", type=Path, help="small JPEGs to make the mosaics of")
    parser.add_argument("--count", type=int, help="the number of mosaics [256] or embeddings [200,000]")
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--clock", choices=CLOCKS, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("answer-speed.json"), help="the results file to append to")
    args = parser.parse_args()
    if args.case == "mosaics":
        write_mosaics(args.pictures, args.folder, args.count or 256)
        return
    record: dict[str, Any] = {"environment": hardware.describe_environment(torch.device("cpu")), "rows": []}
    if args.json.exists():
        record = json.loads(args.json.read_text())
    if args.case == "embed":
        record["rows"].append(benchmark_embed(args.model, args.size, args.folder, args.rounds, CLOCKS[args.clock]))
    else:
        record["rows"].append(benchmark_similar(args.model, args.count or 200_000, args.width, CLOCKS[args.clock]))
    record["rows"][-1]["clock"] = args.clock
    print(record["rows"][-1])
    args.json.write_text(format_record(record))


if __name__ == "__main__":
    main()
