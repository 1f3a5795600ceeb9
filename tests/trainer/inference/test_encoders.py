"""Modules, and timm models with unusual inputs or outputs."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf
from torch import nn

import fastssl
from fastssl import UsageError
from fastssl.inference.encoders import load_encoder
from support.images import encode_image, make_smooth_image, write_files


def save_model(architecture, config, **model_args):
    model = timm.create_model(architecture, pretrained_cfg_overlay=config, **model_args)
    save_for_hf(model, "source", model_args=model_args, safe_serialization=True)
    return "local-dir:source"


def assert_embed_and_export_match_timm(name, sizes, pool=lambda output: output):
    files = {f"{index}.png": encode_image(make_smooth_image(index, size)) for index, size in enumerate(sizes)}
    directory = write_files(Path("images"), files)
    with np.load(fastssl.embed(name, directory, "embeddings.npz", device="cpu")) as arrays:
        actual = torch.from_numpy(arrays["embeddings"])
        images = [Image.open(directory / file) for file in arrays["names"]]
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = pool(model(torch.stack(list(map(transform, images)))))
    tolerance = 0.03 * (expected - expected.mean(0)).norm()
    assert actual.shape == expected.shape and (actual - expected).norm() < tolerance
    for output_path in ("model.pt", "hub/"):
        scope = {}
        exec(fastssl.export(name, output_path), scope)
        assert (scope["model"](torch.stack(list(map(scope["preprocess"], images)))) - expected).norm() < tolerance


@pytest.mark.parametrize("crop_pct", [1.0, 0.8])
def test_crop_mode_border_pads_as_timm_does(crop_pct):
    config = {"input_size": (3, 32, 32), "crop_mode": "border", "crop_pct": crop_pct, "mean": (0.2, 0.4, 0.6)}
    assert_embed_and_export_match_timm(save_model("test_resnet", config), [(50, 50), (91, 50), (21, 130)])


def test_the_tokens_of_an_encoder_are_pooled():
    config = {"input_size": (3, 64, 64)}
    name = save_model("qwen3_vit_88m_enc", config, depth=1, embed_dim=32, num_heads=2, out_features=16)
    assert_embed_and_export_match_timm(name, [(64, 64)] * 3, lambda tokens: tokens.mean(1))


def test_a_fixed_input_that_is_not_square_is_rejected(tiny_data):
    name = save_model("vit_tiny_patch16_224", {"input_size": (3, 64, 32)}, img_size=(64, 32), depth=1)
    with pytest.raises(UsageError, match="accepts only 32 x 64 px"):
        fastssl.eval(name, tiny_data)


def test_an_exported_dinov2_keeps_its_size():
    name = save_model("vit_small_patch14_dinov2", {}, depth=1, embed_dim=12, num_heads=1)
    assert load_encoder(name).preprocessing.size == 224
    for size in (126, 518):
        fastssl.export(name, "first", size=size)
        fastssl.export("local-dir:first", "second")
        assert [load_encoder(f"local-dir:{path}").preprocessing.size for path in ("first", "second")] == [size] * 2


@pytest.mark.slow
def test_a_large_onnx_export_has_its_weights_beside_it(finished_run, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    fastssl.export(finished_run, "export/model.onnx")
    assert sorted(path.name for path in Path("export").iterdir()) == ["model.onnx", "model.onnx.data"]
    Path("export").rename("moved")
    images = torch.randn(2, 3, 16, 16)
    (actual,) = onnxruntime.InferenceSession("moved/model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(actual, fastssl.load_backbone(finished_run)(images).detach(), atol=1e-4)
    Path("moved/model.onnx").unlink()
    with pytest.raises(UsageError, match=r"model\.onnx\.data exists"):
        fastssl.export(finished_run, "moved/model.onnx")


def test_a_module_is_evaluated_and_embeds_without_being_modified(tiny_data):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert fastssl.eval(module, data=tiny_data)["linear"] == 100
    assert list(fastssl.eval([module, module], data=tiny_data)) == ["module:Sequential", "module:Sequential#1"]
    assert module.training
    images = write_files(Path("images"), {"0.png": encode_image(make_smooth_image(0, (16, 16)))})
    with np.load(fastssl.embed(module, images, "embeddings.npz", device="cpu", size=16)) as arrays:
        inputs = timm.data.create_transform(16, crop_pct=1)(Image.open(images / "0.png"))[None]
        np.testing.assert_allclose(arrays["embeddings"], module.eval()(inputs).detach(), atol=1e-5)
    with pytest.raises(UsageError, match="data="):
        fastssl.eval(module)
    with pytest.raises(UsageError, match="pooled features"):
        fastssl.eval(module[:2], data=tiny_data)
