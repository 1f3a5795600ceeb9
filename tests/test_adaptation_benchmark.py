import json

import pytest
import timm
import torch

import adaptation


def test_each_rule_selects_its_own_fraction():
    blend = {
        "0": {"train": 70, "retention": 1, "test": 10},
        "0.5": {"train": 60, "retention": 0.6, "test": 20},
        "1": {"train": 65, "retention": 0.5, "test": 30},
    }
    row = adaptation.format_result({"steps": 4, "cpu_seconds": 2, "blend": blend})
    assert row == "4 | 2 s | 10.0 | 30.0 | 10.0 | 20.0"


@pytest.mark.slow
def test_the_benchmark_scores_each_variant_and_resumes(tiny_data, tmp_path, monkeypatch):
    torch.save(timm.create_model("test_vit", num_classes=0, img_size=32).state_dict(), "vit.pt")
    options = json.dumps({"backbone": "test_vit", "init": "vit.pt", "size": 32, "batch_size": 8})
    arguments = [str(tiny_data), "--steps", "2", "--options", options, "--out", "results.json"]
    monkeypatch.setattr(adaptation, "time_steps", lambda trainer, step_count: [1.0] * step_count)
    adaptation.main(arguments)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["key"]["variant"] for row in rows] == list(adaptation.VARIANTS)
    assert all(row["result"]["steps"] == 2 and list(row["result"]["blend"]) == ["0", "0.5", "1"] for row in rows)
    monkeypatch.setattr(adaptation, "create_trainer", pytest.fail)
    adaptation.main(arguments)
