"""The teacher's cached grids, against timm's feature maps and scikit-learn's PCA."""

import shutil

import numpy as np
import pytest
import timm
import torch
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from fastssl.inference import teacher_features, teacher_grids
from fastssl.inference.cache import FeatureCache
from fastssl.inference.encoders import load_encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl_pipelines.views.renderer import Batch


@pytest.fixture
def image_counts(monkeypatch):
    """The image count of each batch that a teacher runs on. The data spans several parts."""
    counts, extract = [], FeatureExtractor.extract_dense_batch
    monkeypatch.setattr(teacher_features, "PART_IMAGE_COUNT", 32)
    monkeypatch.setattr(teacher_features, "FIRST_PART_IMAGE_COUNT", 20)
    monkeypatch.setattr(
        FeatureExtractor,
        "extract_dense_batch",
        lambda self, batch: counts.append(len(batch.descriptors)) or extract(self, batch),
    )
    return counts


def test_grids_are_the_principal_components_of_the_teachers_tokens(
    make_trainer, local_models, image_counts, monkeypatch
):
    monkeypatch.setattr(teacher_grids, "MAX_GRID_DIM", 3)
    trainer = make_trainer(teacher=local_models["test_vit"], teacher_size=48)
    grids, reader = trainer.teacher_features[0].get_grids(), trainer.splits.train.reader
    assert (grids.shape, grids.dtype, type(grids)) == ((67, 3, 3, 3), np.int8, np.memmap)
    assert trainer.teacher_features[0].get_features("train").shape == (67, 64) and sum(image_counts) == 67

    model = timm.create_model(local_models["test_vit"], pretrained=True, img_size=48).eval()
    images = torch.tensor(np.stack([reader.read_image(index) for index in range(67)])).movedim(3, 1)
    images = TF.normalize(TF.resize(images, [48, 48]) / 255, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    with torch.no_grad():
        tokens = model.forward_features(images)[:, 1:].flatten(0, 1).double().numpy()
    pca = PCA(3).fit(tokens[: 20 * 9])
    expected = normalize(pca.transform(tokens))
    np.testing.assert_allclose(grids.reshape(-1, 3) / 127, expected, atol=0.01)


def test_the_grid_of_a_teacher_that_crops_covers_the_whole_image(make_trainer, local_models):
    pixels = np.zeros((8, 40, 40, 3), np.uint8)
    pixels[:, :3] = 30 * np.arange(8)[:, None, None, None]  # outside the teacher's centre crop of 80%
    np.save("images.npy", pixels)
    trainer = make_trainer(data="images.npy", groups="none", teacher=local_models["test_resnet"])
    assert len(np.unique(trainer.teacher_features[0].get_grids(), axis=0)) == 8


def test_an_elongated_images_windows_are_laid_out_along_its_longer_edge(finished_run):
    extractor = FeatureExtractor.from_encoder(load_encoder(finished_run), torch.device("cpu"), "fp32")
    windows = torch.randint(256, (3, 16, 16, 3), dtype=torch.uint8)
    images = [*windows, torch.cat(list(windows), 0), torch.cat(list(windows), 1)]
    offsets = np.cumsum([0, *(image.numel() for image in images[:-1])])
    descriptors = np.array([(offset, *image.shape[:2]) for offset, image in zip(offsets, images, strict=True)])
    *maps, tall, wide = extractor.extract_feature_maps(
        Batch(torch.cat([image.flatten() for image in images]), descriptors)
    )
    torch.testing.assert_close([tall, wide], [torch.cat(maps, 1), torch.cat(maps, 2)])
    grid = teacher_grids.resize_to_grids([wide], (4, 4))[0].movedim(-1, 0)
    assert F.cosine_similarity(grid.flatten(), F.adaptive_avg_pool2d(wide, 4).flatten(), 0) > 0.99


def test_a_grid_takes_at_most_16_kib():
    assert teacher_grids.get_grid_shape((384, 16, 16)) == teacher_grids.get_grid_shape((1536, 37, 37)) == (16, 16, 64)
    assert teacher_grids.get_grid_shape((32, 7, 7)) == (7, 7, 32)


def test_missing_or_corrupt_grids_are_recomputed_and_cached_features_are_kept(make_trainer, finished_run, image_counts):
    pooled_cache = make_trainer(teacher=finished_run, dense_weight=0).teacher_features[0]
    pooled_cache.get_features("train")
    features_path = pooled_cache.directory / "train.npy"
    modified_time = features_path.stat().st_mtime_ns
    assert image_counts == []
    expected = np.array(make_trainer(teacher=finished_run).teacher_features[0].get_grids())
    for name in ("train-grids.npy", "projection.npy"):
        shutil.copy(__file__, pooled_cache.directory / name)
    assert np.array_equal(make_trainer(teacher=finished_run).teacher_features[0].get_grids(), expected)
    assert features_path.stat().st_mtime_ns == modified_time and sum(image_counts) == 2 * 67


def test_all_parts_use_one_projection_even_if_its_file_is_lost(make_trainer, finished_run, image_counts, monkeypatch):
    cache = make_trainer(teacher=finished_run).teacher_features[0]
    expected, save = np.array(cache.get_grids()), FeatureCache.save
    shutil.rmtree(cache.directory)
    monkeypatch.setattr(FeatureCache, "save", lambda self, name, array: name == "projection" or save(self, name, array))
    assert np.array_equal(make_trainer(teacher=finished_run).teacher_features[0].get_grids(), expected)
