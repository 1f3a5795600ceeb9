"""The commands that accept a run also accept a pretrained timm model."""

import json
import os
import socket
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import fastssl
from fastssl import cli
from fastssl.config.model_names import expand_alias
from support.helpers import run_command
from support.images import encode_image, make_smooth_image, write_files


@pytest.fixture
def photos(tmp_path):
    sizes = [(32, 32), (32, 32), (91, 50), (20, 33), (300, 220)]
    return write_files(
        tmp_path / "photos", {f"{n}.png": encode_image(make_smooth_image(n, size)) for n, size in enumerate(sizes)}
    )


def assert_embed_matches_timm_and_export(name, photos, **options):
    model = timm.create_model(expand_alias(name), pretrained=True, num_classes=0, **options)
    config = timm.data.resolve_model_data_config(model)
    if options:
        config["input_size"] = (3, options["img_size"], options["img_size"])
    scope = {}
    exec(fastssl.export(name, "model.safetensors"), scope)
    with np.load(fastssl.embed(name, photos, "features.npz", device="cpu", precision="fp32")) as arrays:
        actual = torch.from_numpy(arrays["embeddings"])
        images = [Image.open(photos / file) for file in arrays["names"]]
    with np.load(fastssl.embed(name, photos, "int8.npz", device="cpu")) as arrays:
        assert torch.cosine_similarity(actual, torch.from_numpy(arrays["embeddings"])).min() > 0.997
    square_transform = timm.data.create_transform(**config)
    whole_transform = timm.data.create_transform(**config | {"crop_pct": 1.0, "crop_mode": "squash"})
    for network, transform in (
        (model.eval(), lambda image: (square_transform if image.width == image.height else whole_transform)(image)),
        (scope["model"], scope["preprocess"]),
    ):
        expected = network(torch.stack(list(map(transform, images)))).detach()
        # The tolerance is relative to the variation between images.
        assert (actual - expected).norm() < 0.03 * (expected - expected.mean(0)).norm()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_embed_and_export_use_the_models_own_preprocessing(local_models, photos, name):
    assert_embed_matches_timm_and_export(local_models[name], photos)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("FASTSSL_DOWNLOADS"), reason="set FASTSSL_DOWNLOADS to download real weights")
def test_real_pretrained_weights(photos, tiny_without_projector):
    assert_embed_matches_timm_and_export("resnet18.a1_in1k", photos)
    assert_embed_matches_timm_and_export("dinov2", photos, img_size=224)
    options = {"backbone": "resnet18", "init": "pretrained", "teacher": "dinov2", "teacher_size": 28}
    scores = fastssl.eval(fastssl.train(**tiny_without_projector | options))
    assert scores["start_linear"] > 80 and scores["teachers"]["vit_small_patch14_dinov2.lvd142m"]["linear"] > 80


@pytest.mark.slow
def test_eval_and_report_compare_several_models(local_models, finished_run, tiny_data, capsys):
    models = [str(finished_run), local_models["test_vit"]]
    cli.main(["eval", *models, "--shots", "2", "--size", "32", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert results[models[1]] == fastssl.eval(models[1], tiny_data, shots=2, size=32)
    assert results[models[0]] == fastssl.eval(finished_run, shots=2)
    cli.main(["eval", *models, "--shots", "2", "--size", "32"])
    header, run, start, pretrained, basis = capsys.readouterr().out.splitlines()[:5]
    assert header.split() == ["kNN", "linear", "2-shot"] and "24 held-out images" in basis
    for line, score in ((run, results[models[0]]["few_shot"]), (start, results[models[0]]["start_knn"])):
        assert f"{score:.2f}%" in line
    assert pretrained.startswith(models[1])
    assert fastssl.report(*models, size=32).read_text().count("Nearest neighbours") == 2
    assert "Curves" not in fastssl.report(models[1], data=tiny_data, size=32).read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval resnet18", "pass its images as --data"),
        ("eval resnet18.a1_in1 --data DATA", "did you mean resnet18.a1_in1k"),
        ("eval local-dir:nowhere --data DATA", "cannot load local-dir:"),
        ("eval RUN --size 64", "keeps the size"),
        ("eval RUN --shots 24", "largest class, at most 23"),
        ("export RUN --size 64 --out a.onnx", "keeps the size"),
        ("train --method none", "add --teacher"),
    ],
)
def test_invalid_arguments_are_rejected(finished_run, tiny_data, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.replace("RUN", str(finished_run)).replace("DATA", str(tiny_data)).split())
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_without_a_network_the_error_is_immediate_and_suggests_a_local_directory(tmp_path):
    with socket.socket() as idle_socket:
        idle_socket.bind(("127.0.0.1", 0))
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{idle_socket.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "fastssl", "export", "dinov2", "--out", "a.safetensors"]
        result = run_command(command, env=os.environ | offline)
    assert "cannot reach Hugging Face" in result.stderr and "local-dir:DIRECTORY" in result.stderr
    assert result.stderr.count("\n") == 1  # no line of any retry
