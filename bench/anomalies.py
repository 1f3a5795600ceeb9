"""Compares `fastssl anomalies` with anomalib's PatchCore on the magnetic tiles of Huang, Qiu and Yuan (2018).

Install anomalib in a separate environment, and pass that interpreter as --peer-python. Each seed draws a split by
tile. Every implementation runs in a new process, from the image files to the scores and maps of the test images.
Finished runs are kept in --work, and are not repeated.
"""

import argparse
import json
import resource
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

from fastssl.runtime import hardware
from timing import Row, format_record, run_timed

MAX_SERIAL_GAP = 400  # between consecutive exposures of one tile
DEVELOPMENT_STRIDE = 3  # every third tile was used to choose the defaults, and is never scored here
GOOD_DIRECTORY = "MT_Free"
MASK_SHAPE = (256, 256)  # that of anomalib's maps
PEER = "anomalib"
FASTSSL_SCRIPT = """
import sys, numpy, fastssl
from PIL import Image
model, source, normal, out = sys.argv[1:]
result = fastssl.anomalies(model, source, normal, out + ".csv", overwrite=True)
maps = [Image.fromarray(grid.astype("float32")).resize({shape}, Image.Resampling.BILINEAR) for grid in result.maps]
numpy.savez(out, names=result.names, scores=result.scores, maps=numpy.stack(maps), threshold=result.threshold)
""".replace("{shape}", str(MASK_SHAPE))


def list_tiles(root: Path) -> list[list[Path]]:
    """Return the exposures of each physical tile, which have nearby serial numbers."""
    by_serial = sorted((int(path.stem.rpartition("_")[2]), path) for path in root.glob("MT_*/Imgs/*.jpg"))
    tile_ids = np.cumsum(np.diff([serial for serial, _ in by_serial], prepend=0) > MAX_SERIAL_GAP)
    return [[by_serial[index][1] for index in np.flatnonzero(tile_ids == tile_id)] for tile_id in np.unique(tile_ids)]


def is_good(path: Path) -> bool:
    return path.parents[1].name == GOOD_DIRECTORY


def draw_split(tiles: list[list[Path]], seed: int, normal_count: int, test_count: int) -> tuple[list[Path], list[Path]]:
    """Return the normal images, from half of the good tiles, and the test images, from all other tiles."""
    rng = np.random.default_rng(seed)

    def draw_images(paths: list[Path], count: int) -> list[Path]:
        return [paths[index] for index in rng.permutation(len(paths))[:count]]

    good_tiles = [tiles[index] for index in rng.permutation(len(tiles)) if all(map(is_good, tiles[index]))]
    normal, good = ([path for tile in good_tiles[start::2] for path in tile] for start in range(2))
    defective = [path for tile in tiles for path in tile if not is_good(path)]
    return draw_images(normal, normal_count), draw_images(good, test_count) + draw_images(defective, test_count)


def copy_images(paths: list[Path], directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for path in paths:
        shutil.copy(path, directory)
    return directory


def read_mask(image_path: Path) -> np.ndarray:
    mask = Image.open(image_path.with_suffix(".png")).convert("L")
    return np.asarray(mask.resize(MASK_SHAPE, Image.Resampling.BILINEAR)) > 127


def score_outputs(output_path: Path, test_paths: list[Path]) -> Row:
    """Return the metrics in percent. Only fastssl has a threshold that needs no defective images."""
    outputs, paths_by_name = np.load(output_path), {path.name: path for path in test_paths}
    paths = [paths_by_name[name] for name in outputs["names"]]
    is_defective = ~np.array(list(map(is_good, paths)))
    metrics = {
        "image_auroc": roc_auc_score(is_defective, outputs["scores"]),
        "pixel_ap": average_precision_score(np.ravel(list(map(read_mask, paths))), outputs["maps"].ravel()),
    }
    if "threshold" in outputs:
        is_flagged = outputs["scores"] > outputs["threshold"]
        metrics |= {"false_alarms": is_flagged[~is_defective].mean(), "recall": is_flagged[is_defective].mean()}
    return {name: round(100 * float(value), 1) for name, value in metrics.items()}


def run_contender(name: str, seed: int, directory: Path, normal: list[Path], test: list[Path], python: str) -> Row:
    output_path = directory / f"{name.replace('/', '-')}.npz"
    row_path = output_path.with_suffix(".json")
    if not row_path.exists():
        source, normal_source = copy_images(test, directory / "test"), copy_images(normal, directory / "normal")
        command: list[str | Path] = [sys.executable, "-c", FASTSSL_SCRIPT, name, source, normal_source, output_path]
        if name == PEER:
            script = Path(__file__).parent / "baselines" / "anomalib_patchcore.py"
            command = [python, script, source, f"--normal={normal_source}", f"--out={output_path}", f"--seed={seed}"]
        times = run_timed(command)
        row_path.write_text(json.dumps({"contender": name, "seed": seed, **score_outputs(output_path, test), **times}))
    return json.loads(row_path.read_text())


def measure_memory(paths: list[Path], image_count: int, model: str, size: int | None, directory: Path) -> Row:
    """Return the peak resident memory of `fastssl anomalies`, whose normal images are random crops of `paths`."""
    rng, normal_source = np.random.default_rng(0), copy_images([], directory / "normal")
    for index in range(image_count):
        image = Image.open(paths[index % len(paths)])
        box = (rng.uniform(0, 0.2, 4) + np.array([0, 0, 0.8, 0.8])) * np.tile(image.size, 2)
        image.crop(tuple(box)).save(normal_source / f"{index}.jpg")
    source = copy_images(paths[:10], directory / "test")
    flags = [f"--normal={normal_source}", f"--out={directory}/out.csv", "--overwrite", *[f"--size={size}"] * bool(size)]
    times = run_timed([sys.executable, "-m", "fastssl", "anomalies", model, source, *flags])
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
    return {"contender": model, "size": size, "normal_count": image_count, "peak_mib": peak_mib, **times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the directory that holds MT_Free and the defect directories")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--contenders", nargs="+", default=[PEER, "dinov2", "resnet18.a1_in1k"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--normal-count", type=int, default=50)
    parser.add_argument("--test-count", type=int, default=60, help="of good images, and of defective ones")
    parser.add_argument("--memory", type=int, metavar="N", help="only measure the last contender with N normal images")
    parser.add_argument("--size", type=int, help="the input size with --memory. The patch memory fills at any size")
    parser.add_argument("--work", type=Path, default=Path("runs/bench-anomalies"))
    parser.add_argument("--json", type=Path, default=Path("anomalies.json"))
    args = parser.parse_args()
    tiles = [tile for index, tile in enumerate(list_tiles(args.source)) if index % DEVELOPMENT_STRIDE]
    if args.memory:
        good_paths = [path for tile in tiles for path in tile if is_good(path)]
        print(measure_memory(good_paths, args.memory, args.contenders[-1], args.size, args.work / "memory"))
        return
    rows = []
    for seed in args.seeds:
        directory = args.work / f"{args.normal_count}-{args.test_count}-{seed}"
        normal, test = draw_split(tiles, seed, args.normal_count, args.test_count)
        for name in args.contenders:
            rows.append(run_contender(name, seed, directory, normal, test, args.peer_python))
            print(rows[-1], flush=True)
    environment = hardware.describe_environment(hardware.resolve_device("auto"))
    counts = {"normal_count": args.normal_count, "test_count": args.test_count}
    args.json.write_text(format_record({"environment": environment, **counts, "rows": rows}))


if __name__ == "__main__":
    main()
