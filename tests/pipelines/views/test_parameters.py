import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import v2

from fastssl_kernels import parameter_layout as layout
from fastssl_pipelines.views.geometry import sample_warps
from fastssl_pipelines.views.parameters import AugmentationConfig, sample_view_params
from support.oracles import apply_orientation

CONFIG = AugmentationConfig(0.08, 0.5, 0.8, 0.4, 1.5, 0.2, 0.1, 0.2, 0.5, 0.3)
SAMPLE_COUNT = 3000


def sample_params(seed=0, step=0, shape=(32, 32), image_count=SAMPLE_COUNT, sample_offset=0):
    return sample_view_params(seed, step, np.tile([0, *shape], (image_count, 1)), [CONFIG] * 2, sample_offset)


def assert_same_distribution(actual, expected):
    for a, b in zip(np.transpose(actual), np.transpose(expected), strict=True):
        assert ks_2samp(a, b, method="asymp").pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(32, 32), (40, 100), (300, 10)])
def test_crops_are_distributed_as_torchvisions(shape):
    crop, image = v2.RandomResizedCrop(8), torch.empty(3, *shape)
    expected = [crop.make_params([image]) for _ in range(SAMPLE_COUNT)]
    assert_same_distribution(
        sample_params(shape=shape)[0, :, :4], [[d[key] for key in ("top", "left", "height", "width")] for d in expected]
    )


def test_jitter_and_blur_are_distributed_as_torchvisions():
    rows, jitter, blur = sample_params()[0], v2.ColorJitter(0.4, 1.5, 0.2, 0.1), v2.GaussianBlur(3)
    samples = [jitter.make_params([]) for _ in range(SAMPLE_COUNT)]
    expected = [
        [sample[f"{name}_factor"] for name in ("brightness", "contrast", "saturation", "hue")] for sample in samples
    ]
    assert_same_distribution(rows[:, layout.FACTOR : layout.FACTOR + 4], expected)
    assert_same_distribution(
        rows[rows[:, layout.SIGMA] > 0][:, [layout.SIGMA]],
        [blur.make_params([])["sigma"][:1] for _ in range(SAMPLE_COUNT)],
    )
    assert len(np.unique(rows[:, layout.ORDER : layout.ORDER + 4], axis=0)) == 24 + 1


def test_binary_choices_have_their_probabilities_and_are_independent():
    rows = sample_params(image_count=20_000)[0]
    choices = np.stack(
        [
            rows[:, layout.ORIENTATION],
            rows[:, layout.ORDER] >= 0,
            rows[:, layout.GRAYSCALE],
            rows[:, layout.SIGMA] > 0,
            rows[:, layout.SOLARIZE],
        ]
    )
    np.testing.assert_allclose(choices.mean(1), [0.5, 0.8, 0.2, 0.5, 0.3], atol=0.012)
    np.testing.assert_allclose(np.corrcoef(choices), np.eye(5), atol=0.03)


def test_orientations_have_their_probabilities_and_do_not_affect_other_parameters():
    descriptors = np.tile([0, 32, 32], (20_000, 1))
    rotating_config = CONFIG._replace(flip=0.1, vertical_flip=0.3, rot90=0.6)
    upright, rotated = (sample_view_params(0, 0, descriptors, [config])[0] for config in (CONFIG, rotating_config))
    np.testing.assert_array_equal(*(np.delete(rows, layout.ORIENTATION, 1) for rows in (upright, rotated)))

    square = np.arange(4).reshape(2, 2)
    expected = Counter()
    for flip_x, flip_y, rotation in itertools.product((0, 1), (0, 1), range(4)):
        result = np.rot90(square[:: -1 if flip_y else 1, :: -1 if flip_x else 1], rotation)
        expected[result.tobytes()] += (0.9, 0.1)[flip_x] * (0.7, 0.3)[flip_y] * (0.15 if rotation else 0.55)
    for bits in range(8):
        result = apply_orientation(torch.from_numpy(square), bits).numpy()
        assert np.mean(rotated[:, layout.ORIENTATION] == bits) == pytest.approx(expected[result.tobytes()], abs=0.01)


def test_parameters_depend_only_on_seed_step_sample_index_and_view():
    rows = np.concatenate(
        [sample_params(seed, step, image_count=50) for seed in range(3) for step in range(3)]
    ).reshape(-1, layout.COLUMN_COUNT)
    assert len(np.unique(rows, axis=0)) == len(rows)
    np.testing.assert_array_equal(sample_params(image_count=7, sample_offset=2000), sample_params()[:, 2000:2007])
    np.testing.assert_array_equal(
        *(
            sample_warps(0, 0, 9 - sample_offset, 8, 8, "affine", 0.5, sample_offset).params[-4:]
            for sample_offset in (0, 5)
        )
    )


def test_affine_parameters_fill_the_papers_ranges():
    params = sample_warps(0, 0, SAMPLE_COUNT, 32, 32, "affine", 0.5).params
    ranges = np.array([(-0.25, 0.25)] * 3 + [(0.7, 1.3)] + [(-1, 1)] * 2)
    assert_same_distribution(params, np.random.default_rng(0).uniform(*ranges.T, (SAMPLE_COUNT, 6)))


@pytest.mark.parametrize("distortion", [0.1, 0.5])
def test_a_homography_is_the_affine_map_and_then_corners_moved_inward(distortion):
    affine, homography = (
        sample_warps(0, 0, SAMPLE_COUNT, 20, 30, kind, distortion) for kind in ("affine", "homography")
    )
    np.testing.assert_array_equal(np.c_[homography.params, np.ones(SAMPLE_COUNT)], homography.matrix.reshape(-1, 9))
    corners = np.array([[-1, 1, -1, 1], [-1, -1, 1, 1], [1, 1, 1, 1]])
    moved = homography.matrix @ np.linalg.inv(affine.matrix.astype(float)) @ corners
    inward = (1 - moved[:, :2] / moved[:, 2:] * corners[:2]).reshape(-1, 8)
    assert_same_distribution(inward, np.random.default_rng(0).uniform(0, distortion, (SAMPLE_COUNT, 8)))
