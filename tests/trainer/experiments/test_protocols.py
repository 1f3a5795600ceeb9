"""Every output names the evaluation protocol of its scores."""

from pathlib import Path

import numpy as np
import pytest

import fastssl
from fastssl.evaluation.protocol import EvaluationSplit
from fastssl.exporting import hub
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.scores import get_protocol
from fastssl_pipelines.storage.splits import Splits
from support.helpers import read_csv_rows


def write_source(**image_counts):
    rng, arrays = np.random.default_rng(0), {}
    for split, image_count in image_counts.items():
        arrays[f"x_{split}"] = rng.integers(0, 256, (image_count, 16, 16, 3), dtype=np.uint8)
        arrays[f"y_{split}"] = np.arange(image_count) % 2
    np.savez("source.npz", **arrays)
    return "source.npz"


@pytest.mark.parametrize(
    ("image_counts", "validation_count", "expected"),
    [
        ({"train": 30, "test": 10}, 0, "test"),
        ({"train": 30, "val": 10}, 0, "val"),
        ({"train": 30, "val": 10, "test": 10}, 0, "test"),
        ({"train": 30, "test": 10}, 8, "validation"),
        ({"train": 30}, 0, "cross-validation"),
        ({"train": 2100}, 0, "holdout"),
    ],
)
def test_the_protocol_follows_the_source(image_counts, validation_count, expected):
    dataset = fastssl.prepare(write_source(**image_counts))
    evaluation_split = EvaluationSplit.from_dataset(dataset, Splits.from_dataset(dataset, validation_count))
    assert get_protocol(dataset.manifest, evaluation_split.test.split, evaluation_split.is_cross_validated) == expected


@pytest.mark.slow
def test_reproduce_the_report_and_the_model_card_name_each_cells_protocol(tiny):
    Path("table.toml").write_text("seeds = 1\n[rows]\npooled = {}\ntuning = { validation = 8 }\n")
    summary = fastssl.reproduce("table.toml", **tiny | {"data": write_source(train=40), "max_steps": 2})
    rows = read_csv_rows("reproduced/table.csv")
    assert [(row["protocol"], row["images"]) for row in rows] == [("cross-validation", "40"), ("validation", "8")]
    markdown = Path("reproduced/table.md").read_text()
    assert "test split" not in markdown and markdown.startswith(str(summary))
    descriptions = [
        "40 images (cross-validation that includes training images)",
        "8 held-out images (the --validation holdout)",
    ]
    for row, expected in zip(rows, descriptions, strict=True):
        run = RunDirectory(Path("reproduced/runs", row["runs"]))
        assert f"{row['cell']}: evaluated on {expected}" in markdown and expected in run.report_path.read_text()
        assert expected in hub._describe_run(run)[1]["Linear accuracy"]
