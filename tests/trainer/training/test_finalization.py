import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import fastssl
from fastssl.runs.run_directory import RunDirectory
from fastssl.training import finalization
from support.helpers import assert_same_weights, fail_at_step, load_run_weights


def test_a_run_ends_with_the_scores_that_eval_gives(tiny_without_rotation, capsys):
    run = fastssl.train(**tiny_without_rotation)
    scores = json.loads((run / "eval.json").read_text())
    assert "<td>24 held-out images" in (run / "report.html").read_text()
    assert (
        f"Accuracy on 24 held-out images (the given test split):\n  kNN {scores['knn']:.1f}%" in capsys.readouterr().err
    )
    assert scores == fastssl.eval(run, precision="fp32", device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["MAX_EVALUATION_FLOPS", "MAX_EVALUATION_IMAGE_COUNT"])
def test_a_large_evaluation_of_a_short_run_is_left_to_the_user(tiny_without_rotation, monkeypatch, capsys, limit):
    monkeypatch.setitem(getattr(finalization, limit), "cpu", 1)
    run = fastssl.train(**tiny_without_rotation)
    assert not (run / "eval.json").exists() and "Next: fastssl eval" in capsys.readouterr().err
    monkeypatch.setattr(finalization, "MAX_EVALUATION_FRACTION", 1)
    finalization.finalize_run(run)
    assert (run / "eval.json").exists()


def test_results_are_rebuilt_from_the_run_directory_alone(finished_run):
    results = shutil.ignore_patterns("backbone.safetensors", "findings.npz", "report.html", "eval*")
    run = shutil.copytree(finished_run, Path("run"), ignore=results)
    finalization.finalize_run(run)
    assert_same_weights(run, finished_run)
    report_data = RunDirectory(run).load_report_data()
    assert {"warp_true", "stage_seconds"} <= report_data.keys() and (run / "report.html").exists()
    np.testing.assert_equal(report_data, RunDirectory(finished_run).load_report_data())


def test_an_unfinished_run_is_not_finalized(tiny_without_rotation):
    with fail_at_step(3):
        fastssl.train(**tiny_without_rotation, checkpoint_every=2, out="run")
    with pytest.raises(fastssl.UsageError, match="is at step 2 of 12"):
        finalization.finalize_run("run")


class ZeroInitializedResidual(nn.Linear):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)

    def forward(self, x):
        return x + super().forward(x)


def test_a_muon_run_with_a_zero_initialized_matrix_is_finalized(tiny_without_rotation):
    layers = nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), ZeroInitializedResidual(8, 8, bias=False)
    run = fastssl.train(
        **tiny_without_rotation | {"backbone": nn.Sequential(*layers), "max_steps": 3}, optimiser="muon"
    )
    assert load_run_weights(run)["3.weight"].any()
