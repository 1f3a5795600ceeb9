"""Fits an `OutlierDetector`: selects its labelled images, and calibrates its threshold on held-out ones."""

import numpy as np
import torch
from torch import Tensor

from fastssl.evaluation.conformal import compute_threshold, select_calibration_rows
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.predictors.outlier_detector import OutlierDetector, quantize_features
from fastssl_pipelines.storage.splits import Subset

FALSE_ALARM_RATE = 0.05
NEIGHBOR_COUNT = 10
MIN_GROUP_COUNT = 5
MAX_BANK_SIZE = 2048
MAX_CALIBRATION_COUNT = 1000
# A fine-tuned run computes features only for its detector, so it uses fewer images.
MIN_RUN_BANK_SIZE = 256
MAX_RUN_CALIBRATION_COUNT = 256


def _calibrate_detector(
    bank: Tensor, bank_group_ids: np.ndarray, queries: Tensor, group_ids: np.ndarray
) -> OutlierDetector | None:
    """Score each of `queries` without the rows of `bank` in its own group. Return None if the groups are too few."""
    is_related = group_ids[:, None] == bank_group_ids
    neighbor_count = min(NEIGHBOR_COUNT, int((~is_related).sum(1).min()))
    if len(np.unique(group_ids)) < MIN_GROUP_COUNT or not neighbor_count:
        return None
    detector = OutlierDetector(quantize_features(bank), neighbor_count)
    distances = detector.compute_scores(queries, torch.from_numpy(is_related))
    if not np.isfinite(distances).all():  # the weights have diverged
        return None
    threshold, rate = compute_threshold(distances, group_ids, FALSE_ALARM_RATE)
    return OutlierDetector(detector.codes, neighbor_count, threshold, rate)


def fit_outlier_detector(features: Tensor, labels: np.ndarray, group_ids: np.ndarray) -> OutlierDetector | None:
    """Fit to the `features` [N, D] of a backbone that did not train on `labels`, so that every row can calibrate."""
    bank_rows = select_calibration_rows(labels, MAX_BANK_SIZE)  # balanced, so that rare classes are kept
    rows = select_calibration_rows(group_ids, MAX_CALIBRATION_COUNT)
    return _calibrate_detector(features[bank_rows], group_ids[bank_rows], features[rows], group_ids[rows])


def _get_group_ids(images: Subset) -> np.ndarray:
    return images.indices if images.group_ids is None else images.group_ids


def fit_run_outlier_detector(extractor: FeatureExtractor, train: Subset, validation: Subset) -> OutlierDetector | None:
    """Fit to a backbone that trained on `train`, whose features are closer to each other than those of new images."""
    if not len(validation.indices):
        return None
    bank_size = np.clip(NEIGHBOR_COUNT * len(np.unique(train.labels)), MIN_RUN_BANK_SIZE, MAX_BANK_SIZE)
    bank = train._replace(indices=train.indices[select_calibration_rows(train.labels, bank_size)])
    rows = select_calibration_rows(_get_group_ids(validation), MAX_RUN_CALIBRATION_COUNT)
    queries = validation._replace(indices=validation.indices[rows])
    return _calibrate_detector(
        extractor(bank).cpu(), _get_group_ids(bank), extractor(queries).cpu(), _get_group_ids(queries)
    )
