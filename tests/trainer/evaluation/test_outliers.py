"""The outlier detector, on Gaussian clusters whose false-alarm rate can be counted on new samples."""

import numpy as np
import pytest
import torch

from fastssl.evaluation import outliers
from fastssl.inference.predictors.outlier_detector import OutlierDetector

CENTERS = 3 * np.eye(4, 16)


def draw_features(labels, rng):
    return torch.tensor(CENTERS[labels] + 0.3 * rng.standard_normal((len(labels), 16)), dtype=torch.float32)


def test_false_alarm_rate_holds_with_duplicates_and_a_bounded_bank(monkeypatch):
    monkeypatch.setattr(outliers, "MAX_BANK_SIZE", 90)
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [300, 290, 10])
    features = draw_features(labels, rng).repeat(3, 1)  # each image three times
    fitted = outliers.fit_outlier_detector(features, np.tile(labels, 3), np.tile(np.arange(len(labels)), 3))
    detector = OutlierDetector.parse(fitted.serialize())
    assert detector.codes.nbytes == 90 * 16 and detector.false_alarm_rate == 0.05
    common, rare, unknown = (detector.compute_scores(draw_features([label] * 2000, rng)) > 1 for label in (0, 2, 3))
    assert common.mean() == pytest.approx(0.05, abs=0.03) and rare.mean() < 0.3 and unknown.all()


def test_there_is_no_detector_for_few_groups_or_diverged_features():
    labels = np.arange(20) % 2
    features = draw_features(labels, np.random.default_rng(0))
    assert outliers.fit_outlier_detector(features, labels, np.arange(20) % 4) is None
    assert outliers.fit_outlier_detector(features * torch.nan, labels, np.arange(20)) is None
