"""A linear probe from feature maps [D, H, W] to segmentation masks, and its intersection over union (IoU).

The probe is fitted at the resolution of the feature map, to the fraction of each cell that each class covers. It
predicts at any resolution, by bilinear upsampling of its logits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastssl.evaluation.probes import LogisticRegression
from fastssl.runtime.cpu_scheduler import wait_for_time_slice
from fastssl_pipelines.storage.masks import IGNORE_INDEX

MAX_CELL_COUNT = 16_384  # for one fit; bounds its memory and time
# Both were selected on held-out training images of CamVid, blood cells, magnetic tiles and weedNet.
PENALTY = 0.1
CLASS_WEIGHT_EXPONENT = 0.5  # a class is weighted by its area to minus this power


class LabeledCells(NamedTuple):
    """Positions of one feature map."""

    features: Tensor  # [N, D]
    soft_labels: Tensor  # [N, classes]: the area of each class, in cells


class SegmentationProbe(NamedTuple):
    classes: Tensor  # [K], the class indices that occur in the fitted masks
    weights: Tensor  # [K, D]
    biases: Tensor  # [K]

    def predict_mask(self, feature_map: Tensor, shape: Sequence[int]) -> np.ndarray:
        """Return the uint8 class indices of the height and width `shape`."""
        logits = (torch.tensordot(self.weights, feature_map, 1) + self.biases[:, None, None]).nan_to_num()
        # An interpolated logit lies between the extrema of 2 x 2 cells, so the other classes are never the argmax.
        maxima, negated_minima = F.max_pool2d(torch.stack([logits, -logits]), 2, 1, 1)
        is_candidate = (maxima >= -negated_minima.amin(0)).flatten(1).any(1)
        upsampled = F.interpolate(logits[None, is_candidate], tuple(shape), mode="bilinear")[0]
        return self.classes[is_candidate][upsampled.max(0).indices].byte().cpu().numpy()


def compute_soft_labels(mask: np.ndarray, grid_shape: Sequence[int], class_count: int) -> Tensor:
    """Return the fraction [cells, class_count] of each cell that each class covers. Ignored pixels have no class."""
    classes = np.flatnonzero(np.bincount(mask.ravel())[:IGNORE_INDEX])
    height, width = grid_shape
    soft_labels = torch.zeros(class_count, height, width)
    for index in classes:
        soft_labels[index] = F.adaptive_avg_pool2d(torch.from_numpy(mask == index)[None].float(), (height, width))[0]
    return soft_labels.flatten(1).T


def sample_cells(feature_map: Tensor, mask: np.ndarray, class_count: int, max_count: int, seed: int) -> LabeledCells:
    """Return up to `max_count` of the cells that have a class, with preference for the rare classes of `mask`.

    This is priority sampling (Duffield et al., 2007): the scaled soft labels are unbiased estimates of class areas.
    """
    soft_labels = compute_soft_labels(mask, feature_map.shape[1:], class_count)
    importances = (soft_labels / soft_labels.sum(0).clamp_min(1).sqrt()).sum(1)
    indices = importances.nonzero()[:, 0]
    if len(indices) > max_count:
        noise = 1 - torch.rand(len(importances), generator=torch.Generator().manual_seed(seed))
        priorities, indices = (importances / noise).topk(max_count + 1)
        indices = indices[:-1]
        soft_labels[indices] *= (priorities[-1] / importances[indices, None]).clamp_min(1)
    return LabeledCells(feature_map.flatten(1).T[indices], soft_labels[indices].to(feature_map.device))


def fit_probe(images: Sequence[LabeledCells]) -> SegmentationProbe:
    """Fit class-weighted logistic regression to the cells of `images`, of which at least one has a class."""
    wait_for_time_slice()
    features, soft_labels = map(torch.cat, zip(*images, strict=True))
    areas = soft_labels.sum(0)
    classes = areas.nonzero()[:, 0]
    soft_labels = soft_labels[:, classes] * areas[classes] ** -CLASS_WEIGHT_EXPONENT
    mean = features.mean(0)
    # A scale for each channel would amplify the rarely active ones, which cost a ResNet-18 3.6 points of mIoU.
    scale = features.sub_(mean).square().mean().sqrt().clamp_min(1e-12)
    intercept = math.sqrt(len(mean))  # the norm of a typical row, so that the penalty barely affects the bias
    features = F.pad(features.div_(scale).nan_to_num_(0, 0, 0), (0, 1), value=intercept)
    model = LogisticRegression(features, soft_labels / soft_labels.sum(1).mean(), len(classes))
    model.fit(PENALTY)
    weights = model.weights[:, :-1] / scale
    return SegmentationProbe(classes, weights, model.weights[:, -1] * intercept - weights @ mean)


def compute_confusion_matrix(mask: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Return the pixel counts [true class, predicted class], without the pixels where `mask` is IGNORE_INDEX."""
    pairs = mask.astype(np.uint16) * np.uint16(class_count) + predicted
    return np.bincount(pairs.ravel(), minlength=class_count**2)[: class_count**2].reshape(class_count, class_count)


def count_overlaps(confusion_matrix: np.ndarray) -> np.ndarray:
    """Return each class's intersection and union [2, classes] in pixels. Like the matrix, they add over images."""
    intersections = confusion_matrix.diagonal()
    return np.stack([intersections, confusion_matrix.sum(0) + confusion_matrix.sum(1) - intersections])


def compute_class_iou(overlaps: np.ndarray) -> np.ma.MaskedArray:
    """Map [..., 2, classes] to IoUs [..., classes], masked where a class is neither present nor predicted."""
    return np.ma.divide(overlaps[..., 0, :], overlaps[..., 1, :])
