import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F
from torchmetrics.classification import MulticlassJaccardIndex

from fastssl.evaluation import segmentation
from fastssl.evaluation.segmentation import LabeledCells, SegmentationProbe
from fastssl.evaluation.segmentation_protocol import draw_masks, summarize_overlaps
from fastssl_pipelines.storage.masks import IGNORE_INDEX


@pytest.mark.parametrize("class_count", [6, 255])
def test_miou_matches_torchmetrics(class_count):
    """Class 1 is only predicted, class 2 is never predicted, and class 4 is predicted only at ignored pixels."""
    rng, last_class, overlaps = np.random.default_rng(0), class_count - 1, []
    oracles = [MulticlassJaccardIndex(class_count, average, ignore_index=IGNORE_INDEX) for average in ("macro", "none")]
    for shape in ((7, 9), (30, 20), (1, 5)):
        mask = rng.choice(np.uint8([0, 2, last_class, IGNORE_INDEX]), shape)
        predicted = np.where(mask == IGNORE_INDEX, 4, rng.choice(np.uint8([0, 1, last_class]), shape))
        confusion_matrix = segmentation.compute_confusion_matrix(mask, predicted, class_count)
        overlaps.append(segmentation.count_overlaps(confusion_matrix))
        for oracle in oracles:
            oracle.update(torch.tensor(predicted[None]).long(), torch.tensor(mask[None]).long())
    miou, _ = summarize_overlaps(np.array([overlaps]), np.arange(3))
    assert miou == pytest.approx(100 * oracles[0].compute().item(), abs=0.006)
    class_iou = segmentation.compute_class_iou(sum(overlaps))
    np.testing.assert_allclose(class_iou.filled(0), oracles[1].compute(), atol=1e-6)
    assert np.flatnonzero(~class_iou.mask).tolist() == [0, 1, 2, last_class]


@pytest.mark.parametrize("grid_shape", [(1, 1), (3, 5), (40, 40)])
def test_a_predicted_mask_is_the_argmax_of_all_upsampled_logits(device, grid_shape):
    probe = SegmentationProbe(*(x.to(device) for x in (2 * torch.arange(60), torch.randn(60, 4), torch.randn(60))))
    feature_map = torch.randn(4, *grid_shape).to(device)
    logits = F.conv2d(feature_map[None], probe.weights[..., None, None], probe.biases)
    expected = 2 * F.interpolate(logits, (31, 50), mode="bilinear", align_corners=False)[0].argmax(0)
    np.testing.assert_array_equal(probe.predict_mask(feature_map, (31, 50)), expected.cpu())


def test_soft_labels_are_class_areas_without_ignored_pixels():
    mask = np.uint8([[0, 2, 255, 255, 255, 255], [2, 2, 255, 0, 255, 255]])
    cells = segmentation.sample_cells(torch.arange(3.0).view(1, 1, 3), mask, 3, 10, 0)
    assert cells.features.tolist() == [[0], [1]] and cells.soft_labels.tolist() == [[0.25, 0, 0.75], [0.25, 0, 0]]


def test_sampled_cells_keep_a_rare_class_and_the_class_areas():
    mask = np.zeros((40, 40), np.uint8)
    mask[3, 5:9] = 1
    samples = [segmentation.sample_cells(torch.zeros(1, 40, 40), mask, 2, 100, seed) for seed in range(50)]
    areas = torch.stack([cells.soft_labels.sum(0) for cells in samples])
    assert {len(cells.features) for cells in samples} == {100} and areas.min() > 0
    assert areas.mean(0).tolist() == pytest.approx([1596, 4], rel=0.04)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_the_probe_matches_scikit_learn_at_any_feature_scale(device, scale):
    features = torch.randn(300, 16)
    features = (features - features.mean(0)) / (features - features.mean(0)).square().mean().sqrt()
    soft_labels = (3 * features[:, :3] + torch.tensor([3, 0, -2])).softmax(1) * torch.rand(300, 1)
    weights = (soft_labels / soft_labels.sum(0).sqrt()).T.flatten()
    rows = F.pad(features, (0, 1), value=4)
    oracle = LogisticRegression(alpha=segmentation.PENALTY * weights.sum().item(), fit_intercept=False, tol=1e-8)
    oracle.fit(rows.repeat(3, 1).numpy(), np.arange(3).repeat(300), weights.numpy())
    shifted = (scale * (features + 5)).to(device)
    probe = segmentation.fit_probe([LabeledCells(shifted, F.pad(soft_labels, (1, 0)).to(device))])
    assert probe.classes.tolist() == [1, 2, 3]
    probabilities = F.linear(shifted, probe.weights, probe.biases).softmax(1)
    np.testing.assert_allclose(probabilities.cpu(), oracle.predict_proba(rows.numpy()), atol=0.01)


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_degenerate_features_give_a_constant_mask(value):
    feature_map, mask = torch.full((4, 2, 2), float(value)), np.uint8([[1, 1], [1, 2]])
    probe = segmentation.fit_probe([segmentation.sample_cells(feature_map, mask, 3, 10, 0)])
    assert probe.predict_mask(feature_map, (2, 2)).tolist() == [[1, 1], [1, 1]]


def test_draws_cover_every_class_and_take_background_masks_last():
    has_class = np.zeros((200, 5), bool)
    has_class[:, 0], has_class[:30, 1], has_class[30:32, 2], has_class[32, 4] = True, True, True, True
    draws = [draw_masks(has_class, 3, seed) for seed in range(10)]
    assert all(has_class[draw].any(0).tolist() == [True, True, True, False, True] for draw in draws)
    assert len(set(map(tuple, draws))) > 5
    assert draw_masks(has_class, 33, 0).tolist() == list(range(33))
    assert draw_masks(has_class, 999, 0).tolist() == list(range(200))


@pytest.mark.parametrize(("group_std", "draw_std"), [(0.1, 0), (0, 0.05), (0.1, 0.05)])
def test_intervals_cover_the_variation_of_groups_and_of_draws(group_std, draw_std):
    rng, group_ids, covered_count = np.random.default_rng(0), np.arange(8).repeat(6), 0
    for _ in range(200):
        ious = 0.5 + rng.normal(0, group_std, 8)[group_ids] + rng.normal(0, draw_std, (5, 1))
        _, (lower, upper) = summarize_overlaps(np.stack([ious, np.ones_like(ious)], 2)[..., None], group_ids)
        covered_count += lower <= 50 <= upper
    assert 180 <= covered_count < 200
