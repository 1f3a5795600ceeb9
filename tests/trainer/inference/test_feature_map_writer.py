"""`fastssl embed --dense`."""

import shutil
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.v2 import functional as TF

import fastssl
from fastssl.cli import main
from fastssl.inference.feature_map_writer import create_feature_map_file
from fastssl_pipelines.utils.cache_paths import get_cache_root
from support.images import encode_image, write_files


def write_noise_images(shapes):
    rng = np.random.default_rng(0)
    images = {f"{index:02}.png": rng.integers(0, 256, (*shape, 3), np.uint8) for index, shape in enumerate(shapes)}
    write_files(Path("images"), {name: encode_image(Image.fromarray(pixels)) for name, pixels in images.items()})
    return images


def load_arrays(path):
    with np.load(path) as arrays:
        return dict(arrays)


def make_pixel_backbone(scale=1.0):
    """Its feature map is the normalised input, multiplied by `scale`."""
    convolution = nn.Conv2d(3, 3, 1, bias=False)
    convolution.weight.data = scale * torch.eye(3)[..., None, None]
    return nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_maps_match_timm_and_stay_aligned_with_their_names(local_models):
    images, name = write_noise_images([(160, 160)] * 3), local_models["test_vit"]
    fastssl.embed(name, "images", "cached.npz")
    write_files(Path("images"), {"00-corrupt.png": b"not an image", "01-copy.png": Path("images/00.png").read_bytes()})
    images["01-copy.png"] = images["00.png"]
    assert not main(["embed", name, "images", "--dense", "--out", "dense.npz"])
    arrays, model = load_arrays("dense.npz"), timm.create_model(name, pretrained=True).eval()
    inputs = torch.from_numpy(np.stack([images[file_name] for file_name in arrays["names"]])).movedim(3, 1) / 255
    tokens = model.forward_features(TF.normalize(inputs, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
    assert arrays["feature_maps"].dtype == np.float16 and len(arrays["names"]) == 4
    np.testing.assert_allclose(arrays["feature_maps"], tokens[:, 1:].unflatten(1, (10, 10)).detach(), atol=3e-3)


@pytest.mark.parametrize("shapes", [[(30, 30), (20, 50)], [(30, 40), (70, 20)]])
def test_embeddings_are_unchanged_for_a_model_that_crops(local_models, shapes):
    write_noise_images(shapes)
    model = local_models["test_resnet"]
    dense = load_arrays(fastssl.embed(model, "images", "dense.npz", dense=True))
    shutil.rmtree(get_cache_root() / "embeddings")
    plain = load_arrays(fastssl.embed(model, "images", "plain.npz"))
    assert dense.keys() - plain.keys() == {"feature_maps"}
    np.testing.assert_allclose(dense["embeddings"], plain["embeddings"], atol=1e-5)


def test_the_map_of_an_elongated_image_covers_all_of_it():
    pixels = np.zeros((8, 32, 3), np.uint8)
    pixels[:2, -4:] = 255
    path = fastssl.embed(make_pixel_backbone(), [pixels, pixels.swapaxes(0, 1)], "maps.npz", size=8, dense=True)
    is_bright = load_arrays(path)["feature_maps"][..., 0] > 0
    assert np.argwhere(is_bright).tolist() == [[0, 0, 7], [0, 1, 7], [1, 7, 0], [1, 7, 1]]


def test_a_corrupt_cache_does_not_duplicate_maps(local_models):
    write_noise_images([(24, 24)] * 3)
    expected = load_arrays(fastssl.embed(local_models["test_resnet"], "images", "maps.npz", dense=True))
    next(get_cache_root().rglob("vectors-*.npy")).write_bytes(b"corrupt")
    actual = load_arrays(fastssl.embed(local_models["test_resnet"], "images", "maps.npz", dense=True))
    np.testing.assert_array_equal(actual["feature_maps"], expected["feature_maps"])


def test_other_commands_read_the_file_without_its_maps(local_models):
    write_noise_images([(24, 24)] * 4)
    path = fastssl.embed(local_models["test_resnet"], "images", "maps.npz", dense=True)
    with path.open("r+b") as file:
        file.seek(200)  # in the maps, whose checksum then fails if they are read
        file.write(b"corrupt")
    assert zipfile.ZipFile(path).testzip() == "feature_maps.npy"
    fastssl.select(local_models["test_resnet"], path, count=2, out="selected.csv")
    assert len(Path("selected.csv").read_text().splitlines()) == 3


def test_an_output_inside_the_source_is_not_read_as_images():
    images = write_noise_images([(8, 8)] * 2)
    fastssl.embed(make_pixel_backbone(), "images", "images/maps.npz", size=8, dense=True)
    path = fastssl.embed(make_pixel_backbone(), "images", "images/maps.npz", size=8, dense=True)
    assert load_arrays(path)["names"].tolist() == list(images)


def test_the_writer_keeps_no_maps_in_memory(tmp_path):
    tracemalloc.start()
    with create_feature_map_file(tmp_path / "maps.npz") as writer:
        for index in range(100):
            writer.write_maps(torch.full((10, 8, 8, 256), float(index)), None)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    maps = load_arrays("maps.npz")["feature_maps"]
    assert peak_bytes < maps.nbytes / 3 and maps[:, -1, -1, -1].tolist() == np.arange(100).repeat(10).tolist()


@pytest.mark.parametrize(
    ("backbone", "free_bytes", "message"),
    [
        (make_pixel_backbone(), 1000, r"--dense needs .* for 3 feature maps of shape \[8, 8, 3\]"),
        (make_pixel_backbone(1e6), 1e9, "float16 values up to 65,504"),
        (nn.Sequential(nn.Flatten(), nn.Linear(192, 4)), 1e9, "has no feature map"),
    ],
)
def test_a_failure_names_its_cause_and_keeps_the_previous_file(backbone, free_bytes, message, monkeypatch):
    write_noise_images([(8, 8)] * 3)
    path = fastssl.embed(backbone, "images", "out/maps.npz", size=8)
    previous_content = path.read_bytes()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    with pytest.raises(fastssl.UsageError, match=message):
        fastssl.embed(backbone, "images", path, size=8, dense=True)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == previous_content
