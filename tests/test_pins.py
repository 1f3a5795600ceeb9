"""Losses and hashes that a refactoring must not change. The expected values are in fixtures/pins.json."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastssl
from fastssl.inference.encoders import load_encoder
from support import small_networks  # noqa: F401  # registers the backbone of the stored teacher
from support.helpers import run_steps

FIXTURES = Path(__file__).parent / "fixtures"
PINS = json.loads((FIXTURES / "pins.json").read_text())


@pytest.mark.parametrize("name", PINS["losses"])
def test_losses_equal_those_of_format_2(name, make_trainer, tmp_path):
    pin = PINS["losses"][name]
    if "teacher" in pin["options"]:
        shutil.unpack_archive(FIXTURES / "center-crop.tar.xz", tmp_path, filter="data")
    trainer = make_trainer(**pin["options"], dense_weight=0)  # format 2 had no dense losses
    # The tolerance covers the rounding of other CPUs.
    assert run_steps(trainer, 0, len(pin["losses"])) == pytest.approx(pin["losses"], rel=1e-3)


@pytest.mark.parametrize("storage_format", ["beton", "wds"])
def test_content_hash_of_prepared_data(storage_format):
    images = (np.arange(12 * 8 * 8 * 3) * 7 % 251).astype(np.uint8).reshape(12, 8, 8, 3)
    np.savez("images.npz", x_train=images[:8], y_train=np.arange(8) % 2, x_test=images[8:], y_test=np.arange(4) % 2)
    fastssl.prepare("images.npz", out="prepared", format=storage_format)
    assert json.loads(Path("prepared/dataset.json").read_text())["identity"] == PINS["data_hash"]


def test_hashes_of_a_run_and_of_pretrained_models(local_models, tmp_path):
    shutil.unpack_archive(FIXTURES / "center-crop.tar.xz", tmp_path, filter="data")
    hashes = {}
    for name, model in {"run": "teacher", **local_models}.items():
        encoder = load_encoder(model)
        if name != "run":  # random initial weights differ between CPUs
            for index, tensor in enumerate(encoder.backbone.state_dict().values()):
                tensor.fill_(index)
        hashes[name] = encoder.compute_hash()
    assert hashes == PINS["model_hashes"]
