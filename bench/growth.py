"""Measures how the time and private memory of preparing and streaming grow with the image count. Linux only."""

import argparse
import io
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

STREAM_SCRIPT = """
import sys, torch
from fastssl_pipelines.loaders.builtin import MmapLoader
from fastssl_pipelines.loaders.sampler import DistributedBatchSampler
from fastssl_pipelines.preparation.prepare import open_dataset
reader = open_dataset(sys.argv[1]).open_split("train")
epochs = DistributedBatchSampler(len(reader), 256, 0).iter_epochs(0, len(reader) // 256)
for _ in MmapLoader(reader, torch.device("cpu")).iter_batches(epochs):
    pass
"""


def measure_process(*arguments: str | Path) -> str:
    start_time = time.monotonic()
    peak_kib = 0
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            if match := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak_kib = max(peak_kib, int(match[1]))
            time.sleep(0.02)
    return "FAILED" if process.returncode else f"{time.monotonic() - start_time:5.1f} s {peak_kib / 1024:4.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[20_000, 200_000])
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((64, 48)).save(jpeg := io.BytesIO(), "JPEG")
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as temp_directory:
            for index in range(count):
                path = Path(temp_directory, "photos", f"class-{index % 100}", f"photo-{index}.jpg")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(jpeg.getvalue() + str(index).encode())  # exact duplicates would be removed
            source, output = f"{temp_directory}/photos", f"{temp_directory}/out"
            prepared = measure_process("-m", "fastssl", "prepare", source, "--encoding=jpeg", f"--out={output}")
            streamed = measure_process("-c", STREAM_SCRIPT, output)
            print(f"{count:9,} images: prepare {prepared}, stream one epoch {streamed}", flush=True)


if __name__ == "__main__":
    main()
