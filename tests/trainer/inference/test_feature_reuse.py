"""Only new images go through a teacher again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from timm.models import ResNet

import fastssl
from fastssl.inference import teacher_features
from fastssl.inference.teacher_features import TeacherFeatures
from support.helpers import fail_at_step, load_run_weights

DEVICE = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(0, 256, (60, 16, 16, 3), dtype=np.uint8)


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that reaches a ResNet's pooling. The students are not ResNets."""
    sizes, forward_head = [], ResNet.forward_head
    monkeypatch.setattr(teacher_features, "PART_IMAGE_COUNT", 16)
    monkeypatch.setattr(teacher_features, "FIRST_PART_IMAGE_COUNT", 8)
    monkeypatch.setattr(
        ResNet,
        "forward_head",
        lambda self, maps, **options: sizes.append(len(maps)) or forward_head(self, maps, **options),
    )
    return sizes


@pytest.fixture
def run_teacher(make_trainer, local_models, batch_sizes):
    """Return a function that caches a teacher's outputs of `images`, and returns them with its image count."""

    def cache_outputs(images, **options):
        np.save("images.npy", images)  # an image's name is its position
        options = {"teacher": local_models["test_resnet"]} | options
        (features,) = make_trainer(data="images.npy", **options).teacher_features
        features._get_extractor()  # loading the teacher runs it on a probe image
        batch_sizes.clear()
        features.get_features("train")
        return features, sum(batch_sizes)

    return cache_outputs


def read_outputs(features):
    return [np.array(features.get_features("train")), np.array(features.get_grids()) if features.grid_shape else 0]


@pytest.mark.parametrize("dense_weight", [0, 1])
def test_reused_outputs_equal_recomputed_ones(run_teacher, batch_sizes, dense_weight, capsys):
    assert run_teacher(IMAGES[:30], dense_weight=dense_weight)[1] == 30
    assert run_teacher(IMAGES[:4:-1], dense_weight=dense_weight)[1] == 30  # 5 are removed, and all are renamed
    assert "on 30 train images, and reusing its cached features of 25" in capsys.readouterr().err
    features, image_count = run_teacher(IMAGES, dense_weight=dense_weight)  # no single entry has them all
    assert image_count == 0
    actual = read_outputs(features)
    fastssl.cache([entry.name for entry in fastssl.cache() if entry.name.startswith("features/")])
    expected = read_outputs(TeacherFeatures(features.teacher, features.dataset, DEVICE))
    # torch selects its kernels by batch size, which changes the last bit of a few values.
    np.testing.assert_allclose(actual[0], expected[0], rtol=2e-3, atol=1e-5)
    np.testing.assert_allclose(actual[1], expected[1], atol=1)
    assert sum(batch_sizes) >= 60


def test_another_teacher_or_a_corrupt_entry_is_not_reused(run_teacher):
    features, _ = run_teacher(IMAGES[:30])
    assert run_teacher(IMAGES[:40], teacher_size=16)[1] == 40
    shutil.copy(__file__, features.directory / "train-grids.npy")
    assert run_teacher(IMAGES[:50])[1] == 50


def test_another_architecture_with_the_same_weights_is_not_reused(run_teacher, local_models):
    path = shutil.copytree(local_models["test_resnet"].removeprefix("local-dir:"), Path("gelu")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_args": {"act_layer": "gelu"}}))
    relu_features, _ = run_teacher(IMAGES[:30])
    gelu_features, image_count = run_teacher(IMAGES[:30], teacher="local-dir:gelu")
    assert gelu_features.teacher.model_hash == relu_features.teacher.model_hash and image_count == 30
    assert not np.allclose(gelu_features.get_features("train"), relu_features.get_features("train"))


def test_data_with_few_cached_images_gets_its_own_projection(run_teacher):
    run_teacher(IMAGES[:8])
    features, image_count = run_teacher(IMAGES[5:])
    assert (features.teacher.projection, image_count) == ("", 55)


def test_a_first_run_recomputes_its_own_targets_although_a_later_entry_has_its_images(run_teacher):
    features, _ = run_teacher(IMAGES[:30])
    expected = read_outputs(features)
    shutil.rmtree(features.directory)
    run_teacher(IMAGES)
    np.testing.assert_equal(read_outputs(TeacherFeatures(features.teacher, features.dataset, DEVICE)), expected)


@pytest.mark.slow
def test_a_run_that_reused_grids_resumes_with_the_same_targets_without_any_cache(
    run_teacher, tiny_without_projector, local_models
):
    run_teacher(IMAGES[:30])
    np.save("images.npy", IMAGES)
    options = tiny_without_projector | {"data": "images.npy", "teacher": local_models["test_resnet"], "max_steps": 4}
    uninterrupted = fastssl.train(**options)
    with fail_at_step(3):
        fastssl.train(**options, checkpoint_every=2, out="interrupted")
    shutil.rmtree("home")
    torch.testing.assert_close(load_run_weights(fastssl.train(out="interrupted")), load_run_weights(uninterrupted))
    assert '"reuses_features": true' in Path("interrupted/run.json").read_text()
