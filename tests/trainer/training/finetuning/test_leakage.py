"""The probes of `eval` and of the report are never scored on labels that a run trained on."""

from pathlib import Path

import fastssl
from fastssl.runs.run_directory import RunDirectory
from support.images import make_noise_files, write_files


def test_a_small_holdout_is_not_pooled_with_finetuned_images(local_models):
    write_files(Path("images"), make_noise_files([f"{name}/{index}.bmp" for name in "ab" for index in range(15)]))
    model = local_models["test_resnet"]
    run = fastssl.finetune(model, "images", size=24, max_steps=2, device="cpu")
    assert RunDirectory(run).load_report_data()["protocol"] == fastssl.eval(run)["protocol"] == "holdout"
    assert fastssl.eval(model, "images", size=24)["protocol"] == "cross-validation"
