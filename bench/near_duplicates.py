"""Measures the overhead of near-duplicate detection in `fastssl prepare` on small images, where it is largest.

Each size is prepared with and without signatures and search, in alternating rounds. Medians are reported.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

from fastssl_pipelines.preparation import writer
from fastssl_pipelines.preparation.prepare import prepare

IMAGE_SIZE = 32
COPY_QUALITY = 50


def generate_images(image_count: int, copy_count: int, has_fixed_background: bool) -> np.ndarray:
    """The last `copy_count` images are JPEG copies of the first ones."""
    rng = np.random.default_rng(0)
    images = np.empty((image_count, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    for index, coarse in enumerate(rng.integers(0, 256, (image_count, 6, 6, 3), np.uint8)):
        if has_fixed_background and index:
            top, left = rng.integers(0, IMAGE_SIZE - 6, 2)
            images[index] = images[0]
            images[index, top : top + 6, left : left + 6] = coarse
        else:
            images[index] = cv2.resize(coarse, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    for index in range(copy_count):
        data = cv2.imencode(".jpg", images[index, ..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, COPY_QUALITY])[1]
        images[-1 - index] = np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB))
    return images


def time_prepare(source: Path, detects_duplicates: bool) -> tuple[float, float, int]:
    """Return wall seconds, CPU seconds and the number of images that joined another's group."""
    # Sources in `DATASET_NAMES` get no signatures and no search.
    detection = nullcontext() if detects_duplicates else patch.object(writer, "DATASET_NAMES", [str(source)])
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, FASTSSL_HOME=home), detection:
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        dataset = prepare(source)
        wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
        group_ids = dataset.open_split("train").fields.get("group")
    return wall_seconds, cpu_seconds, 0 if group_ids is None else len(group_ids) - len(np.unique(group_ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[50_000, 100_000, 200_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--copy-fraction", type=float, default=0.05)
    parser.add_argument("--fixed-background", action="store_true", help="Images differ only in a 6 px patch.")
    options = parser.parse_args()
    for image_count in options.counts:
        copy_count = round(options.copy_fraction * image_count)
        with tempfile.TemporaryDirectory() as directory:
            source = Path(directory, "images.npy").resolve()
            np.save(source, generate_images(image_count, copy_count, options.fixed_background))
            rounds = [[time_prepare(source, mode) for mode in (False, True)] for _ in range(options.rounds)]
        result = {"images": image_count, "planted_copies": copy_count, "grouped_images": rounds[0][1][2]}
        seconds: dict[str, float] = {}
        for column, clock in enumerate(("wall", "cpu")):
            baseline, total = (statistics.median(results[mode][column] for results in rounds) for mode in (0, 1))
            seconds[f"{clock}_seconds_without"] = round(baseline, 2)
            seconds[f"{clock}_seconds_with"] = round(total, 2)
            seconds[f"{clock}_added_percent"] = round(100 * (total / baseline - 1), 1)
        print(json.dumps(result | seconds), flush=True)


if __name__ == "__main__":
    main()
