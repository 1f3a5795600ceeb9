"""Measures the time and peak memory of `fastssl prepare --tile` on one large tiled TIFF. Linux only.

The file repeats a few precompressed blocks, so it is fast to write. Every block is still decoded.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import cv2
import numpy as np
import tifffile

BLOCK_SIZE = 512
DISTINCT_BLOCKS = 8


def write_tiled_tiff(path: Path, size: int, channel_count: int, dtype: str, filled_fraction: float) -> None:
    """Write data to the first `filled_fraction` of the blocks, and zeros to the rest."""
    rng = np.random.default_rng(0)
    max_value = 255 if dtype == "uint8" else 10_000
    blank = zlib.compress(np.zeros((BLOCK_SIZE, BLOCK_SIZE, channel_count), dtype).tobytes())
    coarse = rng.uniform(0, max_value, (DISTINCT_BLOCKS, 32, 32, channel_count))
    blocks = [zlib.compress(cv2.resize(block, (BLOCK_SIZE, BLOCK_SIZE)).astype(dtype).tobytes(), 1) for block in coarse]
    block_count = (-(-size // BLOCK_SIZE)) ** 2
    tifffile.imwrite(
        path,
        (
            blocks[index % DISTINCT_BLOCKS] if index < filled_fraction * block_count else blank
            for index in range(block_count)
        ),
        shape=(size, size, channel_count),
        dtype=dtype,
        tile=(BLOCK_SIZE, BLOCK_SIZE),
        compression="zlib",
        photometric="rgb" if channel_count == 3 else "minisblack",
        planarconfig="contig",
        bigtiff=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=40_000)
    parser.add_argument("--bands", type=int, default=3)
    parser.add_argument("--dtype", choices=("uint8", "uint16", "float32"), default="uint8")
    parser.add_argument("--filled", type=float, default=1.0, help="The fraction of the image that is not empty.")
    parser.add_argument("--tile", type=int, default=256)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, "scene.tif")
        write_tiled_tiff(path, options.side, options.bands, options.dtype, options.filled)
        start_time = time.monotonic()
        command = [sys.executable, "-m", "fastssl", "prepare", str(path), f"--tile={options.tile}"]
        subprocess.run(command, check=True, env=os.environ | {"FASTSSL_HOME": f"{temp_directory}/home"})
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(
            f"{time.monotonic() - start_time:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time, "
            f"peak {usage.ru_maxrss / 1024:.0f} MiB"
        )


if __name__ == "__main__":
    main()
