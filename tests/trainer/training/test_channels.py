"""Images whose channels are not red, green and blue, from files to an export."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import fastssl
import spectra
from fastssl import UsageError, cli
from fastssl.config.backbone_spec import BackboneSpec
from fastssl.models import backbones
from fastssl.reports.preview import CELL_INCHES
from fastssl.runs.run_directory import RunDirectory
from support.helpers import assert_same_weights, fail_at_step, make_flags


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return spectra.write_tiles(tmp_path_factory.mktemp("tiles"), {"train": 240, "test": 120}, size=16, strength=2)


@pytest.fixture(scope="module")
def options(tiny, tiles):
    return tiny | {"data": str(tiles), "max_steps": 2}


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    """A run on five of the channels, in another order."""
    directory = tmp_path_factory.mktemp("bands")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTSSL_HOME", str(directory / "home"))
        changes = {"backbone": "resnet10t", "stem": "stock", "bands": [9, 2, 13, 4, 5], "geo": "affine"}
        return fastssl.train(**options | changes, out=directory / "run")


@pytest.mark.slow
def test_classes_that_only_the_later_bands_show_are_learned(tiles, large_knn):
    training = {
        "recipe": "cpu",
        "backbone": "convnet",
        "domain": "overhead",
        "scales": 0.5,
        "min_area": 0.5,
        "max_steps": 60,
        "batch_size": 32,
    }
    scores = {}
    for bands in ("1-13", "1-3"):
        cli.main(["train", *make_flags(**training, data=tiles, bands=bands, out=bands)])
        scores[bands] = RunDirectory(bands).load_report_data()
    assert scores["1-13"]["knn"] > 90 and scores["1-13"]["start_knn"] < 70
    assert max(scores["1-3"]["knn"], scores["1-3"]["linear"]) < 30


@pytest.mark.slow
@pytest.mark.parametrize("out", ["model.safetensors", "model.onnx", "hub/"])
def test_exported_code_selects_and_scales_channels_as_embed_does(run, tiles, out):
    scope = {}
    exec(fastssl.export(run, out), scope)
    directory = tiles / "test" / "cover0"
    with np.load(fastssl.embed(run, directory, "features.npz")) as saved_arrays:
        arrays = [np.moveaxis(tifffile.imread(directory / name), 0, 2) for name in saved_arrays["names"]]
        features = scope["model"](torch.stack([scope["preprocess"](array) for array in arrays]))
        np.testing.assert_allclose(features.detach(), saved_arrays["embeddings"], atol=2e-4, rtol=1e-3)
    if out == "model.safetensors":
        with safe_open(out, "pt") as file:
            record = json.loads(file.metadata()["preprocessing"])
        assert record["bands"] == [9, 2, 13, 4, 5]
        assert np.allclose([record["black"], record["white"]], RunDirectory(run).load_spec().intensity_range)


def test_exported_code_scales_16_bit_grayscale(options):
    pixels = np.random.default_rng(0).integers(100, 900, (10, 16, 16), dtype=np.uint16)
    Path("scans").mkdir()
    for index, scan in enumerate(pixels):
        Image.fromarray(scan).save(f"scans/{index}.png")
    run = fastssl.train(**options | {"data": "scans"})
    scope = {}
    exec(fastssl.export(run, "model.pt"), scope)
    with np.load(fastssl.embed(run, "scans", "features.npz")) as saved_arrays:
        images = torch.stack([scope["preprocess"](Image.open(f"scans/{name}")) for name in saved_arrays["names"]])
        np.testing.assert_allclose(scope["model"](images).detach(), saved_arrays["embeddings"], atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("bands", [1, 6])
def test_pretrained_weights_use_every_channel(local_models, name, bands):
    model = backbones.build_backbone(BackboneSpec(name=name, bands=bands), local_models[name]).eval()
    rgb_model = timm.create_model(local_models[name], pretrained=True, num_classes=0).eval()
    images = torch.randn(2, bands, 160, 160)
    rgb_images = images.expand(-1, 3, -1, -1) if bands == 1 else (images[:, :3] + images[:, 3:]) / 2
    torch.testing.assert_close(model(images), rgb_model(rgb_images), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_rgb_init_and_teacher_on_more_channels_resume_exactly(options, finished_run):
    options = options | {"init": finished_run, "teacher": [finished_run], "max_steps": 4, "blend": [1]}
    options |= {"hidden": None, "projection": None}
    uninterrupted = fastssl.train(**options, out="whole")
    stem = "0.0.weight"
    filters = load_file(RunDirectory(finished_run).weights_path)[stem]
    torch.testing.assert_close(
        load_file(RunDirectory(uninterrupted).initial_weights_path)[stem], filters.repeat(1, 5, 1, 1)[:, :13] * 3 / 13
    )
    with fail_at_step(3):
        fastssl.train(**options, out="interrupted", checkpoint_every=2)
    assert_same_weights(fastssl.train(**options, out="interrupted"), uninterrupted)


def test_a_pretrained_model_is_evaluated_on_the_first_three_channels(local_models, tiles, capsys):
    model = local_models["test_resnet"]
    all_bands, three = (fastssl.prepare(tiles, bands=bands).directory for bands in ("7 8 9 rest", "7 8 9"))
    assert fastssl.eval(model, all_bands) == fastssl.eval(model, three)
    assert "sees only the first three of the 13 bands" in capsys.readouterr().err


def test_a_custom_module_must_accept_every_channel(options):
    def make_module(bands):
        return nn.Sequential(nn.Conv2d(bands, 4, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    run = fastssl.train(**options | {"backbone": make_module(13), "size": 15})
    assert RunDirectory(run).load_spec().image_size == 16
    assert fastssl.load_backbone(run, make_module(13))(torch.zeros(2, 13, 16, 16)).shape == (2, 4)
    with pytest.raises(UsageError, match=r"views of 13 channel\(s\)"):
        fastssl.train(**options | {"backbone": make_module(3)})


@pytest.mark.slow
def test_a_run_on_other_channels_is_rejected(options, run, tiny_data):
    for use in ({"init": run}, {"teacher": [run], "branches": 1}):
        with pytest.raises(UsageError, match="trained on --bands 9 2 13 4 5, and the data has 1 2 3 4 5"):
            fastssl.train(**options | use, bands=["1-5"])
    with pytest.raises(UsageError, match="band"):
        fastssl.eval(run, tiny_data)
    fastssl.export(run, "hub/")
    with pytest.raises(UsageError, match="band"):
        fastssl.embed("local-dir:hub", tiny_data, "features.npz")


def test_three_bands_that_are_not_colours_are_never_mixed(make_trainer, tiles):
    data = str(fastssl.prepare(tiles, bands=[8, 4, 3]).directory)
    views = make_trainer(data=data, grey=1, jitter=[0, 0, 1, 0.5], solarise=0).step_runner.transform
    pixels = torch.tensor([200, 100, 0], dtype=torch.uint8).repeat(16 * 16)
    views.sample_params(0, 0, np.array([[0, 16, 16]] * 8), 16)
    gain, offset = views.renderers["global"].normalization
    rendered = (views.render(pixels)[0]["global"].movedim(2, 4) - offset) / gain
    torch.testing.assert_close(rendered, (pixels[:3] / 255).expand_as(rendered))


@pytest.mark.slow
def test_report_and_preview_show_the_first_three_channels(run, tiles):
    saved_arrays = RunDirectory(run).load_report_data()
    source = tifffile.imread(tiles / str(saved_arrays["neighbour_names"][0, 0]))
    for channel, band in enumerate([9, 2, 13]):
        assert (
            np.corrcoef(saved_arrays["neighbours"][0, 0, ..., channel].ravel(), source[band - 1].ravel())[0, 1] > 0.99
        )
    wide, plain = (
        Image.open(fastssl.preview(f"{name}.png", data=data, images=1)).width
        for name, data in {"bands": tiles, "colour": np.zeros((4, 8, 8, 3), np.uint8)}.items()
    )
    assert wide - plain == round(100 * CELL_INCHES)  # a column of all the bands
