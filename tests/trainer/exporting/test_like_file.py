"""`export --like FILE`. The layouts themselves are tested with the checkpoints package."""

from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

import fastssl
from fastssl import UsageError, cli

PREFIX = "module.encoder_q."


@pytest.fixture
def template():
    state = {PREFIX + key: tensor for key, tensor in timm.create_model("test_resnet").state_dict().items()}
    torch.save({"epoch": 7, "state_dict": state}, "moco.pth.tar")
    return Path("moco.pth.tar")


def test_the_copy_loads_as_the_template_does(template, local_models, capsys):
    for _ in range(2):
        cli.main(["export", local_models["test_resnet"], "--like", str(template), "--out", "continued.pth.tar"])
        exec(capsys.readouterr().out, namespace := {})
    content, model = torch.load("continued.pth.tar"), timm.create_model("test_resnet").eval()
    model.load_state_dict({key.removeprefix(PREFIX): tensor for key, tensor in content["state_dict"].items()})
    model.reset_classifier(0)
    images = namespace["preprocess"](Image.effect_noise((40, 40), 50).convert("RGB"))[None]
    assert content["epoch"] == 7 and images.shape == (1, 3, 24, 24)
    for name in (local_models["test_resnet"], "continued.pth.tar"):
        torch.testing.assert_close(model(images), fastssl.load_backbone(name)(images))


def test_the_template_is_not_replaced_and_keeps_its_format(template, local_models):
    content = template.read_bytes()
    with pytest.raises(UsageError, match="is an input of this command"):
        fastssl.export(local_models["test_resnet"], template, like=template)
    for out in ("continued.onnx", "continued.safetensors", "continued/"):
        with pytest.raises(UsageError, match=r"expected a file name that ends in \.tar"):
            fastssl.export(local_models["test_resnet"], out, like=template)
    with pytest.raises(UsageError, match=r"moco\.pth\.tar"):
        fastssl.export(local_models["test_vit"], "vit.pt", like=template)
    assert template.read_bytes() == content and not list(Path().glob("*vit.pt"))
