import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import ModelCard
from PIL import Image

import fastssl
from fastssl import UsageError
from support.images import encode_image, make_smooth_image, write_files

EXAMPLE = Path(__file__).parents[3] / "examples" / "torchvision_detector.py"


@pytest.fixture(scope="module")
def resnet_run(tiny, tmp_path_factory):
    options = {"backbone": "test_resnet", "stem": "stock", "size": 32, "max_steps": 2}
    return fastssl.train(**tiny | options, out=tmp_path_factory.mktemp("private-project"))


def assert_timm_reproduces_embed(model, directory, **options):
    namespace = {}
    exec(fastssl.export(model, directory, **options), namespace)
    image_directory = write_files(
        Path("images"), {f"{seed}.png": encode_image(make_smooth_image(seed, (96, 64))) for seed in range(3)}
    )
    with np.load(fastssl.embed(model, image_directory, "e.npz", device="cpu", **options)) as arrays:
        images = torch.stack([namespace["preprocess"](Image.open(image_directory / name)) for name in arrays["names"]])
        error = namespace["model"](images).detach().numpy() - arrays["embeddings"]
        # Pillow rounds the resized image to 8 bits.
        assert np.linalg.norm(error) < 0.05 * np.linalg.norm(arrays["embeddings"] - arrays["embeddings"].mean(0))


def test_timm_loads_an_exported_run_and_the_model_card_is_valid(resnet_run):
    assert_timm_reproduces_embed(resnet_run, "backbone")
    card = ModelCard.load("backbone/README.md")
    assert card.data.library_name == "timm" and card.data.license is None
    assert "by BYOL" in card.text and "24 held-out images" in card.text
    texts = [Path("backbone", name).read_text() for name in ("README.md", "config.json")]
    assert not any("private-project" in text or "prepared" in text for text in texts)


def test_a_transformer_keeps_its_size(local_models):
    assert_timm_reproduces_embed(local_models["test_vit"], "vit.v2/", size=32)


def test_only_a_previous_export_is_replaced(resnet_run, finished_run):
    for out in ("backbone", "backbone", "plain.pt", "plain.pt"):
        fastssl.export(resnet_run, out)
    state = torch.load("plain.pt", weights_only=True, mmap=True)
    timm.create_model("local-dir:backbone").load_state_dict(state)
    Path("backbone/README.md").write_text("user content")
    with pytest.raises(UsageError, match="did not write it"):
        fastssl.export(resnet_run, "backbone")
    with pytest.raises(UsageError, match="belongs to a run"):
        fastssl.export(resnet_run, resnet_run / "checkpoint.previous.pt")
    with pytest.raises(UsageError, match="not a timm model"):
        fastssl.export(finished_run, "other")
    assert Path("backbone/README.md").read_text() == "user content" and not Path("other").exists()


def test_the_detector_starts_from_the_export_and_learns(resnet_run, monkeypatch, capsys):
    fastssl.export(resnet_run, "backbone")
    monkeypatch.setattr(sys, "argv", ["example", "backbone", "--steps", "6"])
    namespace = runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:-1]]
    assert len(losses) == 6 and losses[-1] < losses[0]
    body = namespace["build_detector"]("backbone", 1).backbone.body.eval()
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(body(images)[-1].mean((2, 3)), fastssl.load_backbone(resnet_run)(images))
