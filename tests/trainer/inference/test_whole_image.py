"""Evaluation, embeddings, exports and training crops cover the whole image, whatever its aspect ratio."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as F

import fastssl
from fastssl import UsageError
from fastssl.inference.preprocessing import EvalTransform, Preprocessing, Resizing
from fastssl.runs.run_directory import RunDirectory
from fastssl_kernels import parameter_layout as col
from fastssl_pipelines.views.parameters import AugmentationConfig, sample_view_params
from fastssl_pipelines.views.renderer import Batch
from support import small_networks  # noqa: F401  # the stored runs' backbone
from support.helpers import read_csv_rows, read_metrics
from support.images import encode_image, make_smooth_image, write_files

ARCHIVE = Path(__file__).parents[2] / "fixtures" / "center-crop.tar.xz"
IMAGE_SIZES = [(32, 32), (40, 30), (91, 50), (64, 32), (20, 67), (203, 20), (9, 400)]


@pytest.fixture(params=["run", "pretrained"])
def model(request, finished_run, local_models):
    return finished_run if request.param == "run" else local_models["test_resnet"]


def write_images(directory, sizes):
    files = {f"{index}.png": encode_image(make_smooth_image(index, size)) for index, size in enumerate(sizes)}
    return write_files(Path(directory), files)


def write_strips(directory, seeds):
    """Each strip twice: clean, and with a defect in its first or last 3%."""
    files = {}
    for seed in seeds:
        pixels = np.random.default_rng(seed).integers(100, 140, (20, 200, 3), dtype=np.uint8)
        files[f"clean/{seed}.png"] = encode_image(Image.fromarray(pixels))
        pixels[4:16, slice(0, 6) if seed % 2 else slice(-6, None)] = (255, 0, 0)
        files[f"defect/{seed}.png"] = encode_image(Image.fromarray(pixels))
    return write_files(Path(directory), files)


def compute_embeddings(model, source, output_path="embeddings.npz"):
    with np.load(fastssl.embed(model, source, output_path, device="cpu")) as arrays:
        return dict(zip(arrays["names"], torch.from_numpy(arrays["embeddings"]), strict=True))


@pytest.mark.parametrize("resizing", [None, Resizing(0.8, "center", "bicubic")], ids=["run", "pretrained"])
@pytest.mark.parametrize("shape", [(8, 11), (15, 8), (8, 26), (50, 8), (2, 100)], ids=str)
def test_each_corner_pixel_changes_the_windows(shape, resizing):
    images = torch.zeros(5, *shape, 3, dtype=torch.uint8)
    for index, (row, column) in enumerate([(0, 0), (0, -1), (-1, 0), (-1, -1)]):
        images[index, row, column] = 255
    batch = Batch(images.flatten(), np.array([(index * images[0].numel(), *shape) for index in range(5)]))
    transform = EvalTransform(Preprocessing(8, (0,) * 3, (1,) * 3, resizing), torch.device("cpu"), torch.float32)
    _, chunks = transform(batch, 16)
    assert (torch.cat(list(chunks)).reshape(5, -1).amax(1) > 0.1).tolist() == [True] * 4 + [False]


def test_a_strip_has_the_mean_embedding_of_its_windows(finished_run):
    images = write_images("images", [(16, 16)] * 3)
    strip = np.hstack([Image.open(images / f"{index}.png") for index in range(3)])
    Image.fromarray(strip).save(images / "strip.png")
    embeddings = compute_embeddings(finished_run, images)
    torch.testing.assert_close(embeddings.pop("strip.png"), torch.stack(list(embeddings.values())).mean(0))


def test_a_defect_at_the_end_of_a_strip_is_learned_and_is_not_a_copy(model):
    write_strips("train", range(8))
    write_strips("new", range(8, 14))
    fastssl.predict(model, "new", labelled="train", out="predictions.csv")
    rows = read_csv_rows("predictions.csv")
    assert len(rows) == 12 and all(row["name"].startswith(row["label"]) for row in rows)
    fastssl.similar(model, "new/defect", to="new/clean", above=0, out="pairs.csv")
    assert max(float(row["similarity"]) for row in read_csv_rows("pairs.csv")) < 1


@pytest.mark.parametrize(
    "output_path",
    ["model.pt", pytest.param("model.onnx", marks=pytest.mark.slow), pytest.param("hub/", marks=pytest.mark.slow)],
)
def test_exported_code_reproduces_embed_for_any_aspect_ratio(local_models, tiny, output_path):
    images = write_images("images", IMAGE_SIZES)
    model = local_models["test_resnet"]
    if output_path == "hub/":
        model = fastssl.train(**tiny | {"backbone": "test_resnet", "stem": "stock", "size": 32, "max_steps": 1})
    scope = {}
    exec(fastssl.export(model, output_path), scope)
    embeddings = compute_embeddings(model, images)
    actual = torch.cat([scope["model"](scope["preprocess"](Image.open(images / name))[None]) for name in embeddings])
    expected = torch.stack(list(embeddings.values()))
    # Pillow and torchvision round 8-bit pixels differently.
    assert (actual - expected).norm() < 0.03 * (expected - expected.mean(0)).norm()


def test_a_saved_classifier_reproduces_predict_on_strips(finished_run):
    images = write_strips("images", range(6))
    fastssl.predict(finished_run, write_strips("new", [7, 8]), labelled=images, out="out.csv", save="model.safetensors")
    scope = {}
    with safetensors.safe_open("model.safetensors", "pt") as file:
        exec(file.metadata()["usage"], scope)
    for row in read_csv_rows("out.csv"):
        probabilities = scope["model"](scope["preprocess"](Image.open(Path("new", row["name"])))[None]).softmax(1)
        assert scope["classes"][probabilities.argmax()] == row["label"]
        assert probabilities.max().item() == pytest.approx(float(row["confidence"]), abs=2e-3)


def test_images_of_one_row_or_column_are_embedded_and_shown(model):
    images = write_images("images", [(400, 1), (1, 400), (60_000, 1), (1, 60_000), (1, 1)])
    with torch.profiler.profile(profile_memory=True) as profiler:
        embeddings = compute_embeddings(model, images)
    assert len(embeddings) == 5 and max(event.self_cpu_memory_usage for event in profiler.events()) < 1 << 24
    fastssl.select(model, images, 5, out="selection.csv", page="page.html")
    assert Path("page.html").read_text().count("<img") == 5


def test_fallback_crops_reach_both_ends_of_elongated_images_and_are_unchanged_for_others():
    def sample_crops(shape, random_fallback):
        return sample_view_params(
            0, 0, np.tile([0, *shape], (500, 1)), [AugmentationConfig(0.9, random_fallback=random_fallback)]
        )[0]

    for shape, offset_column in (((10, 300), col.LEFT), ((300, 10), col.TOP)):
        assert set(sample_crops(shape, 0)[:, offset_column]) == {143}
        offsets = sample_crops(shape, 1)[:, offset_column]
        assert offsets.min() < 5 and 282 < offsets.max() <= 287
    np.testing.assert_array_equal(sample_crops((90, 160), 0), sample_crops((90, 160), 1))


@pytest.mark.parametrize("has_cache", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_center_crop_run_resumes_to_its_losses_and_a_new_run_sees_whole_images(has_cache):
    """The archive holds non-square images, a teacher, its cached features and a student stopped at step 3 of 7."""
    shutil.unpack_archive(ARCHIVE, filter="data")
    if has_cache:
        shutil.copytree("features", "home/features")
    expected_losses = json.loads(Path("losses.json").read_text())
    run = fastssl.train(out="stopped", data="data", teacher="teacher")
    assert [row["loss"] for row in read_metrics(run)] == pytest.approx(expected_losses, rel=1e-4)
    (old_table,) = ("home" / path for path in Path("features").glob("*/train.npy"))

    new_run = fastssl.train(data="data", teacher="teacher", backbone="small_traceable", size=16, max_steps=1)
    assert RunDirectory(run).load_spec().center_crop and not RunDirectory(new_run).load_spec().center_crop
    (new_table,) = set(Path("home/features").glob("*/train.npy")) - {old_table}
    expected = torch.stack(list(compute_embeddings("teacher", "data").values()))
    assert torch.cdist(torch.from_numpy(np.load(new_table)).float(), expected).amin(1).max() < 2e-3
    assert torch.cdist(torch.from_numpy(np.load(old_table)).float(), expected).amin(1).max() > 2e-2


def test_a_center_crop_embeddings_file_is_never_mixed_with_whole_images(capsys):
    shutil.unpack_archive(ARCHIVE, filter="data")
    fastssl.similar("teacher", "photos", to="embeddings.npz", above=0.99999, out="pairs.csv")
    assert "center crops" in capsys.readouterr().err
    assert sum(row["name"] == row["other"] for row in read_csv_rows("pairs.csv")) == 12
    embeddings = compute_embeddings("teacher", "photos", "new.npz")
    with np.load("embeddings.npz") as arrays:
        old_embeddings = dict(zip(arrays["names"], torch.from_numpy(arrays["embeddings"]), strict=True))
    for name, embedding in embeddings.items():
        height, width = F.get_size(Image.open(Path("photos", name)))
        assert torch.allclose(embedding, old_embeddings[name], atol=1e-5) == (height == width)
    with pytest.raises(UsageError, match="center crops"):
        fastssl.similar("teacher", "new.npz", to="embeddings.npz", out="pairs.csv")
