"""No image is embedded twice, and no stale cache entry is used."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import fastssl
from fastssl.inference import extractor, image_source


def compute_embeddings(model, **options):
    with np.load(fastssl.embed(model, "photos", "e.npz", **options)) as arrays:
        return dict(zip(arrays["names"], arrays["embeddings"], strict=True))


def test_only_new_pixels_are_embedded(model, photo_labels, write_photos, batch_sizes, monkeypatch):
    before = compute_embeddings(model)
    with monkeypatch.context() as patch:
        patch.setattr(image_source, "decode_samples", None)
        fastssl.select(model, "photos", 3, "next.csv")
    assert sum(batch_sizes) == 30
    Path("photos/0.png").rename("photos/moved.png")
    Path("photos/1.png").unlink()
    write_photos("photos", {"2.png": "red", "new.png": "blue"}, seed=1)
    after = compute_embeddings(model)
    assert sum(batch_sizes) == 32 and np.array_equal(after["moved.png"], before["0.png"])
    fastssl.similar(model, shutil.copytree("photos", "elsewhere"), "pairs.csv")
    assert sum(batch_sizes) == 32
    fastssl.cache([entry.name for entry in fastssl.cache()])
    torch.testing.assert_close(after, compute_embeddings(model))
    assert sum(batch_sizes) == 62


def test_a_skipped_image_is_reported_every_time(model, photo_labels, batch_sizes, capsys):
    Path("photos/broken.png").write_bytes(b"not an image")
    assert compute_embeddings(model).keys() == compute_embeddings(model).keys() == photo_labels.keys()
    assert capsys.readouterr().err.count("Skipped broken.png") == 2 and sum(batch_sizes) == 30


def test_other_weights_or_another_size_miss_the_cache(model, photo_labels, batch_sizes):
    directory = shutil.copytree(model.removeprefix("local-dir:"), "copy")
    before = compute_embeddings("local-dir:copy")
    compute_embeddings("local-dir:copy", size=32)
    with pytest.raises(fastssl.UsageError, match="another --size"):
        fastssl.similar("local-dir:copy", "e.npz", "pairs.csv")
    weights = {name: tensor.clone() for name, tensor in load_file(f"{directory}/model.safetensors").items()}
    save_file(weights | {"bn1.bias": weights["bn1.bias"] + 1}, f"{directory}/model.safetensors")
    assert not np.allclose(compute_embeddings("local-dir:copy")["0.png"], before["0.png"]) and sum(batch_sizes) == 90


def test_an_interrupted_pass_resumes(model, photo_labels, batch_sizes, monkeypatch):
    monkeypatch.setitem(extractor.PIXELS_PER_BATCH, "cpu", 1)
    monkeypatch.setattr(extractor, "MIN_INT8_BATCH_SIZE", 16)
    extract_batch = extractor.FeatureExtractor.extract_batch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            extractor.FeatureExtractor,
            "extract_batch",
            lambda *arguments: 1 / 0 if batch_sizes else extract_batch(*arguments),
        )
        compute_embeddings(model, device="cpu")
    assert len(compute_embeddings(model, device="cpu")) == 30 and batch_sizes == [16, 14]


def test_a_data_set_that_changes_in_memory_is_not_stale(model, photo_labels):
    images = [Image.open(f"photos/{name}") for name in photo_labels]
    with np.load(fastssl.embed(model, images, "a.npz")) as a, np.load(fastssl.embed(model, images[::-1], "b.npz")) as b:
        np.testing.assert_array_equal(a["embeddings"], b["embeddings"][::-1])


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"embeddings": np.eye(3)}, {}, "cannot read"),
        ({"embeddings": np.eye(3), "names": ["a"]}, {}, "has `embeddings` .3, 3. and `names` .1., expected"),
        ({"embeddings": np.eye(2) * np.nan, "names": ["a", "b"]}, {}, "not finite"),
        ({"embeddings": np.eye(2), "names": ["a", "b"]}, {"to": "photos"}, "one model"),
        ({"embeddings": np.eye(2), "names": ["a", "b"]}, {"page": "a.html"}, "no pixels"),
        ({"embeddings": np.eye(2), "names": ["a", "b"]}, {"exclude": "a"}, "cannot apply"),
    ],
)
def test_an_invalid_embeddings_file_is_rejected(model, photo_labels, arrays, options, message):
    np.savez("e.npz", **arrays)
    with pytest.raises(fastssl.UsageError, match=message):
        fastssl.similar(model, "e.npz", "pairs.csv", **options)
