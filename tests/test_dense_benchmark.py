import json
import math
import sys

import numpy as np
import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

import dense
import fastssl

# Has the interface of the lightly-train script, and returns the student's initial weights.
PEER_STUB = """
import json, pathlib, sys, safetensors.torch, torch
flags = dict(flag[2:].split("=") for flag in sys.argv[2:])
out = pathlib.Path(flags["out"])
torch.save(safetensors.torch.load_file("student.safetensors"), out / "student.pt")
image_count = len(list(pathlib.Path(sys.argv[1]).iterdir()))
(out / "result.json").write_text(json.dumps(dict(seconds=100, step_seconds=1, image_count=image_count)))
"""


def test_a_reopened_store_measures_only_new_keys(tmp_path):
    path = tmp_path / "results.json"
    assert dense.ResultStore(path).get_or_compute({"seed": 0, "metrics": ("miou",)}, lambda: {"miou": 1}) == {"miou": 1}
    store = dense.ResultStore(path)
    assert store.get_or_compute({"metrics": ("miou",), "seed": 0}, pytest.fail) == {"miou": 1}
    assert store.get_or_compute({"seed": 1, "metrics": ("miou",)}, lambda: {"miou": 2}) == {"miou": 2}
    assert [row["result"] for row in json.loads(path.read_text())["rows"]] == [{"miou": 1}, {"miou": 2}]


def test_a_store_rejects_results_of_another_machine(tmp_path):
    (path := tmp_path / "results.json").write_text(json.dumps({"environment": {"device": "other"}, "rows": []}))
    with pytest.raises(SystemExit, match="was measured on"):
        dense.ResultStore(path)


def test_the_mean_uses_only_complete_seeds():
    first = [{"A": 10, "B": 1}, {"A": 20, "B": math.nan}, {"A": 90, "B": 3}]
    second = [{"A": 30, "C": 5}, {"A": 40, "C": 5}]
    assert dense.format_table("Title", {"first": first, "second": second}).splitlines()[2:] == [
        "| Data | Seeds | A | B | C |",
        "| --- | --- | --- | --- | --- |",
        "| first | 3 | 40.0 (10.0 to 90.0) | not reached in 1 of 3 |  |",
        "| second | 2 | 35.0 (30.0 to 40.0) |  | 5.0 |",
        "| **Mean** | 2 | 25.0 (20.0 to 30.0) | not reached in 1 of 2 | 5.0 |",
    ]


def test_rows_require_their_arguments(capsys):
    assert dense.parse_arguments(["data"]).rows == ["dense", "adapt", "scratch", "share"]
    assert dense.parse_arguments(["--labelled", "data"]).rows == ["accuracy"]
    with pytest.raises(SystemExit):
        dense.parse_arguments(["data", "--rows", "peer"])
    assert "--rows peer requires --peer-python" in capsys.readouterr().err


@pytest.mark.slow
def test_every_row_is_measured_once_and_matches_eval(tmp_path, local_models, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    for index in range(48):
        directory = tmp_path / "data" / ("train" if index < 36 else "test") / f"class{index % 2}"
        directory.mkdir(parents=True, exist_ok=True)
        mask = rng.integers(2, size=(4, 4), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        pixels = rng.integers(128, size=(32, 32, 3), dtype=np.uint8) + 100 * mask[..., None]
        Image.fromarray(pixels).save(directory / f"{index}.png")
        Image.fromarray(255 * mask).save(directory / f"{index}_mask.png")
    save_file(timm.create_model("test_resnet", num_classes=0).state_dict(), "student.safetensors")
    (peer_script := tmp_path / "peer.py").write_text(PEER_STUB)
    monkeypatch.setattr(dense, "PEER_SCRIPT", peer_script)
    monkeypatch.setattr(dense, "TEACHER", local_models["test_vit"])
    monkeypatch.setattr(dense, "STUDENT_OPTIONS", {"backbone": "test_resnet", "init": "student.safetensors"})
    options = {"size": 32, "batch_size": 8, "precision": "fp32"}
    arguments = ["data", "--labelled", "data", "--peer-python", sys.executable, "--options", json.dumps(options)]
    arguments += ["--seeds", "0", "--minutes", "0.002", "--timing-rounds", "1"]

    dense.main(arguments)
    tables = capsys.readouterr().out.partition("###")[2]
    assert all(title in tables for title in dense.TITLES.values())
    rows = json.loads((tmp_path / "dense.json").read_text())["rows"]
    (frozen,), (peer,) = ([row["result"] for row in rows if row["key"]["kind"] == kind] for kind in ("frozen", "peer"))
    assert peer["image_count"] == 36 and peer["miou"] == frozen["miou"]

    run = next(row for row in rows if row["key"].get("metrics") == ["miou", "linear"])
    scores = fastssl.eval(
        fastssl.train(data="data", device="cpu", **run["key"]["options"] | options), shots=dense.SHOTS
    )
    assert (run["result"]["miou"], run["result"]["linear"]) == (scores["miou"], scores["linear"])

    monkeypatch.setattr(dense, "build_run_spec", pytest.fail)
    monkeypatch.setattr(fastssl, "train", pytest.fail)
    dense.main(arguments)
    assert capsys.readouterr().out.partition("###")[2] == tables
