"""Exports of transformers models, checked with that library's loaders and by executing the returned code."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import ModelCard
from PIL import Image
from timm.models._hub import save_for_hf

import fastssl
from fastssl import UsageError
from support.helpers import read_csv_rows
from support.images import encode_image, make_smooth_image, write_files
from support.transformers_models import MODELS, compute_library_features, save_model

transformers = pytest.importorskip("transformers")

TIMM_VIT = {"embed_dim": 16, "depth": 3, "num_heads": 2, "img_size": 48, "patch_size": 8}
# The timm architecture and arguments that equal each model of `MODELS`, and that model's config options.
EQUAL_TIMM_MODELS = {
    "dinov2": ("vit_small_patch14_dinov2", TIMM_VIT, {}),
    "dinov2_registers": ("vit_small_patch14_reg4_dinov2", TIMM_VIT, {}),
    "dinov2_swiglu": ("vit_giant_patch14_dinov2", TIMM_VIT | {"mlp_ratio": 6}, {}),
    "vit": ("vit_tiny_patch16_224", TIMM_VIT | {"mlp_ratio": 1.5}, {}),
    "resnet": ("resnet18", {"layers": [1, 2, 1, 1], "channels": [64, 8, 16, 24]}, {"embedding_size": 64}),
}


def mark_slow_except(names, quick_names):
    return [name if name in quick_names else pytest.param(name, marks=pytest.mark.slow) for name in names]


def execute_code(code):
    assert "fastssl" not in code
    exec(code, namespace := {})
    return namespace


def save_timm_model(directory, architecture, arguments):
    model = timm.create_model(architecture, num_classes=0, **arguments)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.pretrained_cfg = model.pretrained_cfg | {"input_size": (3, 48, 48)}
    save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    return model.eval()


@pytest.fixture
def image_directory():
    files = {f"{seed}.png": encode_image(make_smooth_image(seed, (64, 64))) for seed in range(3)}
    return write_files(Path("images"), files)


def embed_images(model, image_directory, **options):
    with np.load(fastssl.embed(model, image_directory, "features.npz", device="cpu", **options)) as arrays:
        return [Image.open(image_directory / name) for name in arrays["names"]], torch.tensor(arrays["embeddings"])


def assert_close_to_embed(actual, expected):
    """The library's processors round the resized image to 8 bits."""
    assert (actual - expected).norm() < 0.05 * (expected - expected.mean(0)).norm()


@pytest.mark.parametrize("name", mark_slow_except(MODELS, ("vit", "clip")))
def test_every_export_at_another_size_gives_the_features_of_the_source(name):
    model, images = save_model(name, "source"), torch.randn(2, 3, 48, 48)
    expected = compute_library_features(model, images, interpolate_pos_encoding=True)
    for out in ("exported", "exported.safetensors", "exported.pt"):
        namespace = execute_code(fastssl.export("local-dir:source", out, size=48))
        torch.testing.assert_close(namespace["model"](images), expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(fastssl.load_backbone(out)(images), expected, atol=1e-5, rtol=0)
    exported, report = transformers.AutoModel.from_pretrained("exported", output_loading_info=True)
    assert not any(report.values())
    outputs = exported(images)
    features = outputs.last_hidden_state[:, 0] if name == "mae" else outputs.pooler_output.flatten(1)
    torch.testing.assert_close(features, expected, atol=1e-5, rtol=0)


def test_a_run_exports_without_its_source_for_the_pipeline(tiny, image_directory):
    save_model("vit", "private-source")
    run = fastssl.train(**tiny | {"backbone": "local-dir:private-source", "max_steps": 2}, init="pretrained", size=24)
    shutil.rmtree("private-source")
    for _ in range(2):
        fastssl.export(run, "exported")
    images, expected = embed_images(run, image_directory)
    pipeline = transformers.pipeline("image-feature-extraction", "exported", device="cpu")
    assert_close_to_embed(torch.cat(pipeline(images, pool=True, return_tensors=True)), expected)
    assert_close_to_embed(embed_images("local-dir:exported", image_directory)[1], expected)
    assert fastssl.load_backbone("local-dir:exported").pretrained_cfg["input_size"] == (3, 24, 24)
    assert ModelCard.load("exported/README.md").data.library_name == "transformers"
    assert not any(b"private-source" in path.read_bytes() for path in Path("exported").iterdir())


def test_the_source_directory_is_not_replaced():
    save_model("dinov2", "source")
    Path("other").mkdir()
    shutil.copy("source/preprocessor_config.json", "other")
    for out in ("source", "other"):
        contents = {path: path.read_bytes() for path in Path(out).iterdir()}
        with pytest.raises(UsageError, match="did not write it"):
            fastssl.export("local-dir:source", out)
        assert contents == {path: path.read_bytes() for path in Path(out).iterdir()}


def test_swin_below_its_window_size_exports_only_as_a_file():
    save_model("swin", "source")
    with pytest.raises(UsageError, match="cannot run this swin at 16 px"):
        fastssl.export("local-dir:source", "exported", size=16)
    assert not Path("exported").exists()
    model, images = (
        execute_code(fastssl.export("local-dir:source", "a.pt", size=16))["model"],
        torch.randn(2, 3, 16, 16),
    )
    torch.testing.assert_close(model(images), fastssl.load_backbone("local-dir:source")(images))


@pytest.mark.parametrize("name", mark_slow_except(EQUAL_TIMM_MODELS, ("dinov2",)))
def test_like_converts_an_equal_timm_model(name):
    architecture, arguments, options = EQUAL_TIMM_MODELS[name]
    stages = {"depths": arguments["layers"], "hidden_sizes": arguments["channels"]} if name == "resnet" else {}
    save_model(name, "template", **options, **stages)
    model, images = save_timm_model("source", architecture, arguments), torch.randn(2, 3, 48, 48)
    fastssl.export("local-dir:source", "exported", like="local-dir:template")
    actual = transformers.AutoModel.from_pretrained("exported")(images).pooler_output.flatten(1)
    torch.testing.assert_close(actual, model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dinov2", {"num_attention_heads": 4}, "computes other features"),
        ("dinov2", {"hidden_size": 32}, r"embeddings.cls_token is \[1, 1, 16\], expected \[1, 1, 32\]"),
        ("vit", {"intermediate_size": 64}, r"layer_scale1.lambda1 is \[16\], expected absent|ls1.gamma is \[16\]"),
        ("swin", {}, "only the types dinov2"),
    ],
)
def test_like_rejects_another_architecture(name, options, message):
    save_model(name, "template", **options)
    save_timm_model("source", "vit_small_patch14_dinov2", TIMM_VIT)
    with pytest.raises(UsageError, match=f"cannot write vit_small_patch14_dinov2 like local-dir:template.*({message})"):
        fastssl.export("local-dir:source", "exported", like="local-dir:template")
    assert not Path("exported").exists()


def test_like_checks_the_library_and_the_output_type(local_models):
    save_model("dinov2", "source")
    with pytest.raises(UsageError, match=r"cannot write transformers:dinov2 like .* test_vit"):
        fastssl.export("local-dir:source", "exported", like=local_models["test_vit"])
    with pytest.raises(UsageError, match="must be a directory"):
        fastssl.export("local-dir:source", "exported.pt", like="local-dir:source")
    fastssl.export("local-dir:source", "exported", like="local-dir:source")
    assert json.loads(Path("exported/config.json").read_text())["model_type"] == "dinov2"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "suffix"), [("dinov2_swiglu", ".safetensors"), ("resnet", ".pt"), ("swin", ".onnx")])
def test_a_saved_classifier_gives_the_predicted_classes(name, suffix, image_directory):
    save_model(name, "source")
    files = {f"{seed % 2}/{seed}.png": encode_image(make_smooth_image(seed, (40, 40))) for seed in range(12)}
    write_files(Path("labeled"), files)
    result = fastssl.predict("local-dir:source", image_directory, "labeled", out="a.csv", save=f"classifier{suffix}")
    namespace, rows = execute_code(result.usage), read_csv_rows("a.csv")
    images = torch.stack([namespace["preprocess"](Image.open(image_directory / row["name"])) for row in rows])
    confidences, predictions = namespace["model"](images).softmax(1).max(1)
    assert [namespace["classes"][prediction] for prediction in predictions] == [row["label"] for row in rows]
    assert confidences.tolist() == pytest.approx([float(row["confidence"]) for row in rows], abs=0.02)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("FASTSSL_DOWNLOADS"), reason="set FASTSSL_DOWNLOADS to download real weights")
@pytest.mark.parametrize("repository", ["facebook/dinov2-small", "microsoft/resnet-50"])
@torch.no_grad()
def test_real_weights_give_the_librarys_features(repository, image_directory):
    model, inputs = transformers.AutoModel.from_pretrained(repository), torch.randn(2, 3, 224, 224)
    expected = model(inputs).pooler_output.flatten(1)
    torch.testing.assert_close(fastssl.load_backbone(f"hf-hub:{repository}")(inputs), expected, atol=1e-4, rtol=0)
    fastssl.export(f"hf-hub:{repository}", "exported")
    exported = transformers.AutoModel.from_pretrained("exported")
    torch.testing.assert_close(exported(inputs).pooler_output.flatten(1), expected, atol=1e-4, rtol=0)
    images, embeddings = embed_images(f"hf-hub:{repository}", image_directory, precision="fp32")
    int8_embeddings = embed_images(f"hf-hub:{repository}", image_directory)[1]
    assert (int8_embeddings - embeddings).norm() < 0.08 * embeddings.norm()
    for name in (repository, "exported"):
        inputs = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
        torch.testing.assert_close(embeddings, model(**inputs).pooler_output.flatten(1), atol=1e-3, rtol=0)
