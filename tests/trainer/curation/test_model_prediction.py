"""`predict` without labelled images: fine-tuned runs and saved classifiers."""

import json
import shutil
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import fastssl
from fastssl import cli
from fastssl.config.task_spec import TaskSpec
from fastssl.curation import mask_prediction
from fastssl.inference.predictors.predictor import ImageOutput, Predictor
from fastssl.inference.predictors.sliding_windows import iter_blended_strips
from fastssl.runs.model_metadata import ModelMetadata
from support.helpers import read_csv_rows
from support.images import encode_tiff, write_files
from support.task_runs import CLASS_NAMES, make_task_run


def make_pixels(seed, height=40, width=30):
    blocks = np.random.default_rng(seed).integers(256, size=(height // 10, width // 10, 3), dtype=np.uint8)
    return blocks.repeat(10, 0).repeat(10, 1)


def write_images(*names):
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_pixels(seed)).save(name)


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


@pytest.fixture
def segmenter(finished_run):
    return make_task_run(finished_run, "segmentation")


@pytest.mark.parametrize("file", ["saved.safetensors", "saved.pt", pytest.param("saved.onnx", marks=pytest.mark.slow)])
def test_saved_classifier_repeats_its_predictions(finished_run, file):
    write_images(*(f"new/{index}.png" for index in range(16)), *(f"known/{'aü'[i % 2]}/{i}.png" for i in range(6)))
    Image.fromarray(make_pixels(0) // 8 + np.uint8([224, 0, 0])).save("new/red.png")
    fitted = fastssl.predict(finished_run, "new", "known", out="expected.csv", save=file, tile=20)
    result = fastssl.predict(file, "new", out="actual.csv", page="page.html")
    actual, expected = map(read_csv_rows, ("actual.csv", "expected.csv"))
    assert list(actual[0]) == list(expected[0]) and "#x" in actual[0]["name"] and min(result.counts.values()) > 0
    assert [(row["name"], row["label"]) for row in actual] == [(row["name"], row["label"]) for row in expected]
    confidences = [[float(row["confidence"]) for row in rows] for rows in (actual, expected)]
    assert confidences[0] == pytest.approx(confidences[1], abs=1e-3)
    assert [row["is_outlier"] for row in actual] == [row["is_outlier"] for row in expected]
    assert 0 < result.outlier_count < len(actual) / 2
    assert result.false_alarm_rate == fitted.false_alarm_rate == 1 / 7
    assert "data:image/jpeg" in Path("page.html").read_text()
    if file == "saved.pt":
        assert "head.weight" in torch.load(file)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_saved_pretrained_model_keeps_its_transform(local_models, name):
    write_images(*(f"known/{'ab'[index % 2]}/{index}.png" for index in range(6)))
    images = [make_pixels(10, 40, 40), make_pixels(11, 20, 50)]  # a square image is cropped, and the other is split
    fastssl.predict(local_models[name], images, "known", out="expected.csv", save="saved.safetensors")
    fastssl.predict("saved.safetensors", images, out="actual.csv")
    actual, expected = ([float(row["confidence"]) for row in read_csv_rows(f)] for f in ("actual.csv", "expected.csv"))
    assert actual == pytest.approx(expected, abs=2e-4)


def test_files_of_earlier_versions(finished_run):
    write_images(*(f"known/{'ab'[index % 2]}/{index}.png" for index in range(6)))
    for file in ("saved.safetensors", "saved.pt"):
        fastssl.predict(finished_run, "known", out="fitted.csv", save=file)
    with zipfile.ZipFile("saved.pt") as archive:
        comment = archive.comment
    origin, record = comment.decode().split("\n")
    tensors = load_file("saved.safetensors")
    save_file(tensors, "old.safetensors", {"origin": origin, "preprocessing": record, "classes": '["a", "b"]'})
    assert "is_outlier is empty" in fastssl.predict("old.safetensors", "known", out="a.csv").summary
    assert [row["is_outlier"] for row in read_csv_rows("a.csv")] == [""] * 6
    torch.save(tensors, "old.pt")
    with zipfile.ZipFile("old.pt", "a") as archive:
        archive.comment = comment
    with pytest.raises(fastssl.UsageError, match="records no class names"):
        fastssl.predict("old.pt", "known", out="a.csv")


def test_labeled_images_replace_the_head(finished_run):
    write_images(*(f"known/{'ab'[index % 2]}/{index}.png" for index in range(6)))
    run = make_task_run(finished_run, "classification")
    assert tuple(fastssl.predict(run, "known", out="a.csv").counts) == CLASS_NAMES
    assert tuple(fastssl.predict(run, "known", "known", out="a.csv").counts) == ("a", "b")


def test_other_export_formats_report_the_missing_head(segmenter, capsys):
    cli.main(["export", str(segmenter), "--out", "weights.safetensors"])
    assert "without its head" in "".join(capsys.readouterr())


@pytest.mark.parametrize("mask_values", [(), (0, 128, 255), (0, 300, 600), ((0, 0, 0), (200, 0, 0), (0, 9, 200))])
def test_prepare_reads_the_masks_back(finished_run, mask_values):
    write_images(*(f"data/images/{index}.png" for index in range(6)))
    result = fastssl.predict(make_task_run(finished_run, "segmentation", mask_values), "data", out="predicted")
    assert min(result.counts.values()) > 0 and sum(result.counts.values()) == 6 * 40 * 30
    mask = Image.open("predicted/masks/images/0.png")
    if mask_values:
        values = np.asarray(mask.convert("RGB") if mask.mode == "P" else mask)
        assert all(value in np.array(mask_values).tolist() for value in values[0].tolist())
    shutil.copytree("predicted/masks", "data/masks")
    dataset = fastssl.prepare("data", masks="masks/*")
    readers = [dataset.open_split(split) for split in dataset.manifest.splits]
    masks = np.stack([reader.read_mask(index) for reader in readers for index in range(len(reader.records))])
    counts = {name: np.sum(masks == index) for index, name in enumerate(dataset.manifest.mask_classes)}
    assert {name: counts[name] for name in CLASS_NAMES} == result.counts


def test_output_names_are_unique_and_inside_the_directory(segmenter):
    write_images("images/b/a.png", "images/v1.2.png")
    for name in ("a.jpg", "a.png", "A.bmp"):  # noise, since flat regions would make a.png a mask of the others
        Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)).save(f"images/{name}")
    fastssl.predict(segmenter, "images", out="predicted")
    expected = ["A.png", "a.jpg.png", "a.png.png", "b/a.png", "classes.txt", "v1.2.png"]
    assert list_files("predicted/masks") == expected and len(list_files("predicted/overlays")) == 5
    records = map(json.loads, Path("predicted/fastssl-masks.jsonl").read_text().splitlines())
    assert ("a.jpg", "masks/a.jpg.png") in {(record["image"], record["file"]) for record in records}
    with tarfile.open("images.tar", "w") as archive:
        archive.add("images/a.png", "../../../up.png")
        archive.add("images/b/a.png", "x/../../down.png")
    assert "2 images" in fastssl.predict(segmenter, "images.tar", out="nested/predicted").summary
    assert all(name.startswith("predicted/") for name in list_files("nested")) and not list(Path().glob("*.png"))
    assert len(list_files("nested/predicted/masks")) == 3


def test_outputs_inside_the_source_are_not_read(segmenter):
    write_images(*(f"images/{index}.png" for index in range(4)))
    for _ in range(2):
        assert "4 images" in fastssl.predict(segmenter, "images", out="images/predicted").summary
    manifest = fastssl.prepare("images").manifest
    assert not manifest.mask_classes and sum(split.images for split in manifest.splits.values()) == 4


def test_edited_and_foreign_files_are_kept(segmenter):
    write_images("images/0.png", "images/1.png")
    with pytest.raises(fastssl.UsageError, match="new or empty directory"):
        fastssl.predict(segmenter, "images", out="images", overwrite=True)
    fastssl.predict(segmenter, "images", out="predicted")
    for name in ("predicted/masks/1.png", "predicted/overlays/2.jpg"):
        write_images(name)
        shutil.copy("images/0.png", "images/2.png")
        content = Path(name).read_bytes()
        with pytest.raises(fastssl.UsageError, match=f"{name} has been edited"):
            fastssl.predict(segmenter, "images", out="predicted")
        assert Path(name).read_bytes() == content
        fastssl.predict(segmenter, "images", out="predicted", overwrite=True)
        assert Path(name).read_bytes() != content


def test_masks_have_the_original_size_and_unreadable_files_are_skipped(segmenter, monkeypatch, capsys):
    monkeypatch.setattr(mask_prediction, "MAX_DECODED_SIZE", 20)
    write_images("images/0.png")
    pages = np.stack([make_pixels(seed, 30, 90) for seed in range(2)])
    write_files(Path("images"), {"pages.tif": encode_tiff(pages, photometric="rgb"), "corrupt.png": b"not an image"})
    cli.main(["predict", str(segmenter), "images", "--out", "predicted"])
    assert "Skipped corrupt.png" in "".join(capsys.readouterr())
    sizes = {path.name: Image.open(path).size for path in Path("predicted/masks").glob("*.png")}
    assert sizes == {"0.png": (30, 40), "pages#0.png": (90, 30), "pages#1.png": (90, 30)}


def test_scene_is_read_by_windows(finished_run, monkeypatch):
    run, pixels = make_task_run(finished_run, "segmentation", tile=16), make_pixels(0, 70, 50)
    write_files(Path("scenes"), {"tiled.tif": encode_tiff(pixels, photometric="rgb", tile=(32, 16))})
    Image.fromarray(pixels).save("scenes/whole.png")
    monkeypatch.setattr(mask_prediction, "MAX_PREVIEW_SIZE", 25)
    fastssl.predict(run, "scenes", out="predicted")
    tiled, whole = (np.asarray(Image.open(f"predicted/masks/{name}.png")) for name in ("tiled", "whole"))
    assert tiled.shape == (70, 50) and np.array_equal(tiled, whole)
    assert Image.open("predicted/overlays/tiled.jpg").size == (17, 24)
    fastssl.predict(run, [pixels[:16, :16]], out="corner")
    (corner,) = Path("corner/masks").glob("*.png")
    assert np.array_equal(np.asarray(Image.open(corner))[:10, :10], tiled[:10, :10])  # before the second windows


def test_windows_blend_without_seams():
    def iter_outputs(windows):  # constant in each window, so that unblended windows would differ by 1
        for index, window in enumerate(windows):
            probabilities = np.eye(2, dtype=np.float32)[index % 2, :, None, None]
            yield ImageOutput(np.broadcast_to(probabilities, (2, *window.shape[:2])))

    predictor = Predictor(TaskSpec(kind="segmentation", class_names=("a", "b")), ModelMetadata(), iter_outputs)
    pixels = np.zeros((150, 333, 3), np.uint8)
    rows, strips = zip(*iter_blended_strips(predictor, lambda *window: pixels[window], (150, 333), 64), strict=True)
    probabilities = np.concatenate(strips, 1)[0]
    assert probabilities.shape == (150, 333) and rows[-1].stop == 150 and max(map(len, (s[0] for s in strips))) <= 64
    assert np.ptp(probabilities) == 1 and np.abs(np.diff(probabilities)).max() < 1 / 16


def test_a_scene_takes_the_memory_of_one_row_of_windows():
    output, shape = ImageOutput(np.full((10, 256, 256), 0.1, np.float32)), (600, 2000)
    task = TaskSpec(kind="segmentation", class_names=tuple("0123456789"))
    predictor = Predictor(task, ModelMetadata(), lambda windows: (output for _ in windows))
    tracemalloc.start()
    try:
        for _, probabilities in iter_blended_strips(predictor, lambda *window: None, shape, 256):
            probabilities.argmax(0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * output.probabilities.nbytes * shape[1] / 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "masks.csv"}, "directory of masks"),
        ({"page": "page.html"}, "--page applies to classifiers"),
        ({"save": "model.onnx"}, "--save needs --labelled"),
        ({"size": 32}, "--size"),
        ({"run": "missing.onnx"}, "does not exist"),
        ({"run": "invalid.onnx"}, "not a valid ONNX file"),
    ],
)
def test_invalid_arguments(segmenter, options, message):
    write_images("images/0.png")
    Path("invalid.onnx").write_text("text")
    with pytest.raises(fastssl.UsageError, match=message):
        fastssl.predict(**{"run": segmenter, "source": "images", "out": "predicted"} | options)
    assert not Path("predicted").exists()
