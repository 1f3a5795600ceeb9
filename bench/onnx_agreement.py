"""Measures how often the code that `export` prints agrees with `predict`, for a run or a saved classifier."""

import argparse
import csv
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import fastssl
from fastssl.inference.predictors.loading import load_saved_model
from fastssl_pipelines.utils.outputs import MASK_INDEX_FILE
from fastssl_pipelines.utils.spreadsheets import unescape_cell


def compare_labels(csv_path: Path, images: Path, scope: dict[str, Any]) -> dict[str, float]:
    with csv_path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    results: list[Any] = [(row, *scope["predict"](images / unescape_cell(row["name"]))) for row in rows]
    return {
        "images": len(rows),
        "equal_labels": sum(unescape_cell(row["label"]) == label for row, label, _, _ in results),
        "equal_outlier_flags": sum((row["is_outlier"] == "1") == bool(flag) for row, *_, flag in results),
        "max_confidence_error": max(abs(float(row["confidence"]) - confidence) for row, _, confidence, _ in results),
    }


def compare_masks(directory: Path, images: Path, scope: dict[str, Any]) -> dict[str, float]:
    """The run's masks must be class indices or colours, which `predict` writes as palette indices."""
    records = map(json.loads, (directory / MASK_INDEX_FILE).read_text().splitlines())
    masks = {record["image"]: record["file"] for record in records if record["file"].startswith("masks/")}
    del masks[None]  # classes.txt
    image_count, pixel_count, equal_count = len(masks), 0, 0
    for name, file in masks.items():
        is_equal = scope["predict"](images / name) == np.asarray(Image.open(directory / file))
        pixel_count, equal_count = pixel_count + is_equal.size, equal_count + int(is_equal.sum())
    return {"images": image_count, "pixels": pixel_count, "equal_pixels": equal_count}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A segmenter, or a classifier with one label for each image.")
    parser.add_argument("images", type=Path, help="A directory of image files.")
    arguments = parser.parse_args()
    is_segmentation = load_saved_model(arguments.run).task.is_segmentation
    with tempfile.TemporaryDirectory() as directory:
        scope: dict[str, Any] = {}
        exec(fastssl.export(arguments.run, Path(directory, "model.onnx")), scope)
        output_path = Path(directory, "masks" if is_segmentation else "labels.csv")
        fastssl.predict(arguments.run, arguments.images, out=output_path)
        compare_outputs = compare_masks if is_segmentation else compare_labels
        print(json.dumps(compare_outputs(output_path, arguments.images, scope)))


if __name__ == "__main__":
    main()
