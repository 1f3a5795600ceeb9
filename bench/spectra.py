"""Measures accuracy on generated 13-band GeoTIFF tiles whose classes differ only in bands 4 to 13.

It trains one run on all bands and one on the first three. Other options go to `fastssl train`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter

from timing import Row, format_record

BAND_COUNT = 13
CLASS_COUNT = 6
# ModelPixelScale, ModelTiepoint and GeoKeyDirectory: pixels of 10 m, in a UTM zone.
GEO_TAGS = [
    (33550, "d", 3, (10, 10, 0), True),
    (33922, "d", 6, (0, 0, 0, 500_000, 5_000_000, 0), True),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32632), True),
]
TRAINING = "--recipe cpu --backbone convnet --branches 3 --domain overhead --max-steps 200 --batch-size 64"


def _generate_random_field(rng: np.random.Generator, size: int, sigma: float) -> np.ndarray:
    field = gaussian_filter(rng.normal(size=(size, size)), sigma, mode="wrap")
    return (field - field.mean()) / field.std()


def generate_tile(rng: np.random.Generator, signature: np.ndarray, size: int) -> np.ndarray:
    """Return uint16 [bands, size, size]. The class `signature` sets band correlations, but not band means."""
    pattern = np.tanh(2 * _generate_random_field(rng, size, 1.5)) * signature[:, None, None]
    noise = np.stack([_generate_random_field(rng, size, 1) for _ in range(BAND_COUNT)])
    brightness = rng.uniform(0.6, 1.4)
    return (brightness * (3000 + 250 * pattern + 250 * noise)).astype(np.uint16)


def write_tiles(directory: Path, counts: dict[str, int], size: int = 32, strength: float = 1) -> Path:
    """Write a directory for each split and class. `strength` is the class pattern's amplitude relative to the noise."""
    rng = np.random.default_rng(0)
    signatures = rng.choice([-strength, strength], (CLASS_COUNT, BAND_COUNT))
    signatures[:, :3] = 0
    for split, count in counts.items():
        for index in range(count):
            path = directory / split / f"cover{index % CLASS_COUNT}" / f"{index}.tif"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = generate_tile(rng, signatures[index % CLASS_COUNT], size)
            tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="separate", extratags=GEO_TAGS)
    return directory


def measure_accuracy(tiles: Path, run: Path, options: list[str]) -> Row:
    command = [sys.executable, "-m", "fastssl"]
    start_time = time.monotonic()
    subprocess.run([*command, "train", f"--data={tiles}", f"--out={run}", *options], check=True)
    seconds = round(time.monotonic() - start_time)
    scores = json.loads(subprocess.check_output([*command, "eval", str(run), "--json"]))
    score_keys = ("images", "knn", "linear", "start_knn", "start_linear")
    return {"options": " ".join(options), "seconds": seconds} | {key: scores[key] for key in score_keys}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--json", type=Path, default=Path("spectra.json"), help="the results file")
    args, options = parser.parse_known_args()
    record: dict[str, Any] = {"rows": []}
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["FASTSSL_HOME"] = f"{temp_directory}/home"
        tiles = write_tiles(Path(temp_directory, "tiles"), {"train": 1800, "test": 600})
        for name, bands in {"all": [], "three": ["--bands", "1-3"]}.items():
            record["rows"].append(
                measure_accuracy(tiles, Path(temp_directory, name), [*TRAINING.split(), *bands, *options])
            )
            print(record["rows"][-1], flush=True)
            args.json.write_text(format_record(record))


if __name__ == "__main__":
    main()
