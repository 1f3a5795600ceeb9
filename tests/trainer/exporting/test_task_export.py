"""The ONNX file of a fine-tuned run, against torchvision's resizing and against `predict`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageCms
from sklearn.neighbors import NearestNeighbors
from torchvision.transforms.v2 import functional as TF

import fastssl
from fastssl.exporting import onnx_graph
from fastssl.inference.task_model import load_task_model
from fastssl_pipelines.decoding import icc
from support.helpers import read_csv_rows
from support.images import encode_tiff, write_files
from support.task_runs import CLASS_NAMES, add_outlier_detector, evaluate_without_torch, make_task_run

pytestmark = pytest.mark.slow


def make_pixels(height, width, channel_count=3, seed=0):
    blocks = np.random.default_rng(seed).integers(256, size=(-(-height // 5), -(-width // 5), channel_count))
    return blocks.repeat(5, 0).repeat(5, 1)[:height, :width].astype(np.uint8)


def write_unusual_files():
    Path("images").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(make_pixels(30, 70)).save("images/rotated.jpg", exif=exif)
    Image.fromarray(make_pixels(40, 33, 4)).save("images/rgba.png")
    Image.fromarray(make_pixels(21, 19)[..., 0]).save("images/gray.png")
    Image.fromarray(make_pixels(12, 9, 2)).save("images/gray-alpha.png")
    Image.fromarray(make_pixels(25, 25)).convert("P").save("images/palette.png")
    Image.fromarray(make_pixels(25, 31)).save("images/p3.png", icc_profile=icc._create_profile(12))
    Image.fromarray(make_pixels(25, 37)).save("images/invalid-profile.png", icc_profile=b"invalid")
    lab_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    Image.fromarray(make_pixels(25, 27)).save("images/other-profile.png", icc_profile=lab_profile)
    return sorted(path.name for path in Path("images").iterdir())


def assert_rows_equal(rows, results, tolerance):
    """Compare the CSV `rows` of `predict` with the `results` of the printed code."""
    labels, confidences, flags = map(list, zip(*results, strict=True))
    assert [row["label"].removeprefix("'") for row in rows] == labels
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences, abs=tolerance)
    assert [bool(int(row["is_outlier"])) for row in rows] == flags


def test_classifier_matches_torchvision_and_predict(finished_run):
    run, names = make_task_run(finished_run, "classification"), write_unusual_files()
    detector = add_outlier_detector(run)
    usage = fastssl.export(run, "out/model.onnx")
    assert [path.name for path in Path("out").iterdir()] == ["model.onnx"]

    _, encoder, network = load_task_model(run)
    size, mean, std, *_ = encoder.preprocessing
    images = np.stack([make_pixels(50, 153, seed=seed) for seed in range(2)])
    windows = torch.from_numpy(images).movedim(3, 1).div(255).chunk(3, 3)
    inputs = [TF.normalize(TF.resize(window, [size, size]), mean, std) for window in windows]
    logits = torch.stack(list(map(network, inputs))).mean(0).detach()
    features = torch.nn.functional.normalize(torch.stack(list(map(encoder.backbone, inputs))), dim=2).mean(0).detach()
    probabilities, scores = onnxruntime.InferenceSession("out/model.onnx").run(None, {"images": images})
    np.testing.assert_allclose(probabilities, logits.softmax(1), atol=1e-4)
    distances, _ = NearestNeighbors(n_neighbors=3, metric="cosine").fit(detector.codes).kneighbors(features)
    np.testing.assert_allclose(scores, distances.mean(1) / detector.threshold, atol=1e-4)

    results = evaluate_without_torch(usage, f"[predict('images/' + name) for name in {names}]")
    for model in (run, "out/model.onnx"):
        rows = read_csv_rows(fastssl.predict(model, "images", out="labels.csv").path)
        assert_rows_equal(rows, results, 1e-3)
    assert fastssl.export(run, "out/model.onnx") == usage  # it replaces its own file


@pytest.mark.parametrize(("name", "file"), [("test_resnet", "saved.safetensors"), ("test_vit", "saved.pt")])
def test_saved_classifier_exports_with_the_pretrained_transform(local_models, name, file):
    names = write_unusual_files()
    for index in range(12):
        Path(f"known/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_pixels(40, 40, seed=index + 1)).save(f"known/{index % 2}/{index}.png")
    rows = read_csv_rows(fastssl.predict(local_models[name], "images", "known", out="labels.csv", save=file).path)
    results = evaluate_without_torch(fastssl.export(file, "model.onnx"), f"[predict('images/' + n) for n in {names}]")
    assert_rows_equal(rows, results, 1e-2)
    assert_rows_equal(read_csv_rows(fastssl.predict("model.onnx", "images", out="labels.csv").path), results, 1e-3)
    fastssl.predict(local_models[name], "known", out="labels.csv", save=file, bands=2)
    with pytest.raises(fastssl.UsageError, match="--bands 2, expected 3 indices"):
        fastssl.export(file, "model.onnx")


def test_multi_label_file_selects_and_scales_raw_bands(finished_run):
    fields = {"mean": (0.4, 0.5), "std": (0.2, 0.3), "is_rgb": False, "selected_channels": (5, 2)}
    run = make_task_run(finished_run, "multi_label", intensity_range=((100, 0), (2000, 2550)), **fields)
    pixels = 10 * make_pixels(24, 30, 6).astype(np.float32)
    pixels[:5, :10] = np.nan
    write_files(Path("scenes"), {"a.tif": encode_tiff(pixels, photometric="minisblack", planarconfig="contig")})
    exec(fastssl.export(run, "model.onnx"), scope := {})
    (probabilities,) = scope["session"].run(None, {"images": pixels[None]})[0]
    for model in (run, "model.onnx"):
        (row,) = read_csv_rows(fastssl.predict(model, "scenes", out="labels.csv").path)
        assert row["label"].removeprefix("'") == "|".join(scope["predict"](pixels)[0])
        assert float(row["confidence"]) == pytest.approx(0.5 + abs(probabilities - 0.5).min(), abs=1e-3)


@pytest.mark.parametrize("tile", [None, 24])
def test_segmenter_matches_predict(finished_run, tile):
    run, names = make_task_run(finished_run, "segmentation", tile=tile), write_unusual_files()
    usage = fastssl.export(run, "model.onnx")
    classes, *masks = evaluate_without_torch(usage, f"[classes] + [predict('images/' + n).tolist() for n in {names}]")
    assert tuple(classes) == CLASS_NAMES and len(np.unique(masks[-1])) > 1
    for model in (run, "model.onnx"):
        fastssl.predict(model, "images", out="predicted")
        for name, mask in zip(names, masks, strict=True):
            assert np.mean(np.asarray(Image.open(Path("predicted/masks", name).with_suffix(".png"))) == mask) > 0.995
    images = np.stack([make_pixels(20, 61, seed=seed) for seed in range(2)])
    session = onnxruntime.InferenceSession("model.onnx")
    batched, single = (session.run(["probabilities"], {"images": batch})[0] for batch in (images, images[1:]))
    np.testing.assert_allclose(batched[1:], single, atol=1e-4)
    if tile:
        with pytest.raises(fastssl.UsageError, match="windows of 24 px built in"):
            fastssl.predict("model.onnx", "images", out="predicted", tile=0)


def test_file_that_differs_from_torch_is_not_written(finished_run, monkeypatch):
    monkeypatch.setattr(onnx_graph, "_RESIZE", onnx_graph._RESIZE.replace(", antialias = 1, exclude_outside = 1", ""))
    with pytest.raises(fastssl.UsageError, match="outputs differ"):
        fastssl.export(make_task_run(finished_run, "classification"), "out/model.onnx")
    assert not list(Path("out").iterdir())
