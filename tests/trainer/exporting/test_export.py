"""Embeddings and exports, checked by executing the code that `export` returns."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file

import fastssl
from fastssl import cli
from fastssl.runs.run_directory import RunDirectory
from support.helpers import load_run_weights, make_flags, read_metrics
from support.images import encode_image, make_image_files, make_mixed_files, make_smooth_image, write_files

SIZES = [(32, 32), (91, 50), (20, 33), (700, 420)]


def mark_slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture
def image_directory(tmp_path):
    files = {f"é {index}.png": encode_image(make_smooth_image(index, size)) for index, size in enumerate(SIZES)}
    checkerboard = Image.fromarray((np.indices((90, 90)).sum(0) % 2 * 255).astype(np.uint8))
    return write_files(tmp_path / "images", files | {"board.png": encode_image(checkerboard)})


def assert_reproduces_embed(run, image_directory, out):
    namespace = {}
    exec(usage := fastssl.export(run, out), namespace)
    assert "fastssl" not in usage
    with np.load(fastssl.embed(run, image_directory, "features.npz", device="cpu")) as arrays:
        images = torch.stack(
            [namespace["preprocess"](Image.open(image_directory / name).convert("RGB")) for name in arrays["names"]]
        )
        assert len(images) == 5
        np.testing.assert_allclose(namespace["model"](images).detach(), arrays["embeddings"], atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "backbone",
    ["convnet", *mark_slow("convnet6", "convnet6r", "resnet18", "resnet10t", "convnext_atto", "vit_tiny_patch16_224")],
)
def test_a_backbone_trains_and_its_export_reproduces_embed(tiny, image_directory, backbone):
    run = fastssl.train(
        **tiny | {"backbone": backbone, "max_steps": 2, "size": 32, "geo": "affine", "batch_size": 4},
        optimiser="muon",
        lr=0.01,
    )
    assert_reproduces_embed(run, image_directory, "model.safetensors")
    assert_reproduces_embed(run, image_directory, "model.pt")
    if backbone in ("convnet6", "convnet6r", "vit_tiny_patch16_224"):
        assert_reproduces_embed(run, image_directory, "model.onnx")
    if backbone == "resnet18":
        model = torchvision.models.resnet18()
        model.conv1 = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = model.fc = torch.nn.Identity()
        model.load_state_dict(load_file("model.safetensors"))
        images = torch.randn(2, 3, 32, 32)
        torch.testing.assert_close(model.eval()(images), fastssl.load_backbone(run)(images))


@pytest.mark.slow
def test_init_loads_torchvision_weights_with_their_stem(tiny):
    torch.save(state := torchvision.models.resnet18().state_dict(), "torchvision.pt")
    run = fastssl.train(**tiny | {"backbone": "resnet18", "max_steps": 1}, init="torchvision.pt", lr=0)
    torch.testing.assert_close(load_run_weights(run)["conv1.weight"], state["conv1.weight"])


def test_embed_agrees_across_a_directory_its_archive_and_its_prepared_form(finished_run, image_directory):
    (image_directory / "é 3.png").unlink()  # prepare would shrink it
    results = []
    for source in (
        image_directory,
        shutil.make_archive("images", "zip", image_directory),
        fastssl.prepare(image_directory).directory,
    ):
        with np.load(fastssl.embed(finished_run, source, "features.npz")) as arrays:
            results.append(
                {name: torch.from_numpy(row) for name, row in zip(arrays["names"], arrays["embeddings"], strict=True)}
            )
    torch.testing.assert_close(results[1:], [results[0]] * 2)


@pytest.mark.parametrize("loader", mark_slow("resident", "stream", "ffcv", "dali"))
def test_a_mixed_format_directory_trains_through_each_loader(tiny, tmp_path, needs, loader):
    needs(loader)
    options = tiny | {
        "data": write_files(tmp_path / "mixed", make_mixed_files()),
        "batch_size": 4,
        "max_steps": 7,
        "size": 24,
    }
    run, reference = (fastssl.train(**options, loader=name, lr=0, log_every=1) for name in (loader, "stream"))
    assert [row["loss"] for row in read_metrics(run)] == pytest.approx(
        [row["loss"] for row in read_metrics(reference)], rel=0.02
    )
    with np.load(fastssl.embed(run, options["data"], "features.npz")) as arrays:
        assert set(arrays["names"]) == set(list(make_mixed_files())[:12]) and np.isfinite(arrays["embeddings"]).all()


@pytest.mark.slow
def test_labels_and_globs_reach_training_evaluation_and_embedding(tiny, tmp_path):
    write_files(tmp_path / "images", make_image_files("a", "drafts", count=20))
    Path("labels.csv").write_text("file,label\n" + "".join(f"a/{index}.png,{'xy'[index % 2]}\n" for index in range(19)))
    read_options = {"labels": "labels.csv", "exclude": ["drafts"]}
    cli.main(["train", *make_flags(**tiny | {"data": "images", "max_steps": 2}, **read_options, out="run")])
    assert RunDirectory("run").load_report_data()["classes"].tolist() == ["x", "y"]
    assert fastssl.eval("run", "images", **read_options) == fastssl.eval("run")
    with pytest.raises(fastssl.UsageError, match="not those it trained on"):
        fastssl.train(out="run", exclude=["a/1.png"])
    cli.main(["embed", "run", "images", *make_flags(**read_options, out="e.npz")])
    with np.load("e.npz") as arrays:
        labels = dict(zip(arrays["names"], arrays["labels"], strict=True))
    assert labels == {f"a/{index}.png": "xy"[index % 2] * (index < 19) for index in range(20)}
