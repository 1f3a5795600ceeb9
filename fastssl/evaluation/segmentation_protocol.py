"""The segmentation protocol: which masks fit and test the probes, and the resulting mean IoU (mIoU)."""

from collections.abc import Callable, Iterable
from itertools import cycle, islice
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from fastssl.evaluation import segmentation
from fastssl.evaluation.confidence_intervals import compute_jackknife_interval, to_percent
from fastssl.evaluation.probes import list_folds
from fastssl.evaluation.segmentation import MAX_CELL_COUNT, SegmentationProbe
from fastssl.runs.scores import Scores, get_protocol
from fastssl_pipelines.storage.dataset import Manifest
from fastssl_pipelines.storage.splits import Splits, Subset
from fastssl_pipelines.utils.terminal import track_progress

DRAW_COUNT = 5
MAX_CANDIDATE_COUNT = 5000  # the masks that are read to find their classes
MAX_FITTED_MASK_COUNT = 200  # without `shots`
MAX_SCORED_MASK_COUNT = 500
MIN_HOLDOUT_MASK_COUNT = 10

FeatureMapFunction = Callable[[Subset], Iterable[Tensor]]  # such as `FeatureExtractor.iter_feature_maps`


def _find_classes(subset: Subset, class_count: int) -> tuple[Subset, np.ndarray]:
    """Return the images whose mask has a class, and whether each contains each class [N, class_count]."""
    subset = subset.select_masked().select_first(MAX_CANDIDATE_COUNT)
    has_class = np.zeros((len(subset.indices), class_count), bool)
    for row, index in zip(has_class, subset.indices, strict=True):
        row[:] = np.bincount(subset.reader.read_mask(index).ravel(), minlength=class_count)[:class_count]
    return subset.select_by_mask(has_class.any(1)), has_class[has_class.any(1)]


def _get_group_ids(subset: Subset) -> np.ndarray:
    return subset.indices if subset.group_ids is None else subset.group_ids


def draw_masks(has_class: np.ndarray, mask_count: int, seed: int) -> np.ndarray:
    """Return up to `mask_count` random row indices of `has_class` [N, classes], each row having a class.

    Each row contains the class that the earlier rows contain least often. Rows with only the background, which is
    the class of the most rows, are drawn last.
    """
    remaining = np.random.default_rng(seed).permutation(len(has_class))
    has_foreground = np.delete(has_class, has_class.sum(0).argmax(), 1).any(1)
    remaining = remaining[np.argsort(~has_foreground[remaining], kind="stable")]
    drawn, drawn_counts, total_counts = [], np.zeros(has_class.shape[1], int), has_class.sum(0)
    for _ in range(min(mask_count, len(has_class))):
        class_index = np.lexsort((total_counts, drawn_counts, drawn_counts == total_counts))[0]
        position = has_class[remaining, class_index].argmax()
        drawn.append(remaining[position])
        drawn_counts += has_class[drawn[-1]]
        remaining = np.delete(remaining, position)
    return np.sort(drawn)


def _fit_probes(
    extract: FeatureMapFunction, train: Subset, draws: list[np.ndarray], class_count: int
) -> list[SegmentationProbe]:
    """Fit a probe to each array of sample indices in `draws`. An image in several draws is extracted once."""
    images = train._replace(indices=np.unique(np.concatenate(draws)))
    cell_count = max(1, MAX_CELL_COUNT // max(map(len, draws)))
    cells = {
        index: segmentation.sample_cells(feature_map, train.reader.read_mask(index), class_count, cell_count, index)
        for index, feature_map in zip(images.indices.tolist(), extract(images), strict=True)
    }
    return [segmentation.fit_probe([cells[index] for index in draw]) for draw in draws]


def fit_subset_probe(
    extract: FeatureMapFunction, train: Subset, class_count: int, mask_count: int = MAX_FITTED_MASK_COUNT
) -> SegmentationProbe | None:
    """Fit one probe to a draw of up to `mask_count` masks of `train`. Returns None if no mask has a class."""
    train, has_class = _find_classes(train, class_count)
    if not len(has_class):
        return None
    return _fit_probes(extract, train, [train.indices[draw_masks(has_class, mask_count, 0)]], class_count)[0]


class SegmentationTask(NamedTuple):
    """The masks that fit and test the probes. They are independent of the model, so comparisons are paired."""

    manifest: Manifest
    train: Subset
    test: Subset
    draws: list[np.ndarray]  # the sample indices that fit each probe
    is_scored: np.ndarray  # [probes, test images]
    is_cross_validated: bool
    merges_folds: bool  # whether the probes are the folds of one prediction, instead of independent draws
    leaked_count: int = 0  # the evaluation masks that were excluded for sharing a group with a training image

    @classmethod
    def from_splits(
        cls, manifest: Manifest, splits: Splits, shots: int | None = None, max_test_count: int = MAX_SCORED_MASK_COUNT
    ) -> Self | None:
        """Fit training masks and score evaluation masks, or else cross-validate the split that has more masks.

        Returns None unless two groups of images have masks.
        """
        if not manifest.mask_classes:
            return None
        train, has_class = _find_classes(splits.train, len(manifest.mask_classes))
        masked = test = splits.evaluation.select_masked()
        if masked.group_ids is not None and splits.train.group_ids is not None:
            test = masked.select_by_mask(~np.isin(masked.group_ids, splits.train.group_ids))
        leaked_count = len(masked.indices) - len(test.indices)
        test, _ = _find_classes(test.select_first(max_test_count), len(manifest.mask_classes))
        is_holdout = manifest.is_holdout and test.split == "test"
        if not len(has_class) or len(test.indices) < (MIN_HOLDOUT_MASK_COUNT if is_holdout else 1):
            subset = train if len(has_class) >= len(test.indices) else splits.evaluation
            return cls.from_subset(manifest, subset, shots, max_test_count)
        draw_count = DRAW_COUNT if shots and shots < len(has_class) else 1
        mask_count = shots or MAX_FITTED_MASK_COUNT
        draws = [train.indices[draw_masks(has_class, mask_count, seed)] for seed in range(draw_count)]
        is_scored = np.ones((draw_count, len(test.indices)), bool)
        return cls(manifest, train, test, draws, is_scored, False, False, leaked_count)

    @classmethod
    def from_subset(
        cls, manifest: Manifest, subset: Subset, shots: int | None = None, max_test_count: int = MAX_SCORED_MASK_COUNT
    ) -> Self | None:
        """Cross-validate: no probe is scored on a group that it was fitted to. Returns None without two groups."""
        train, has_class = _find_classes(subset, len(manifest.mask_classes))
        group_ids = _get_group_ids(train)
        if len(np.unique(group_ids)) < 2:
            return None
        # Each mask's rarest class stratifies the folds.
        folds = list_folds(np.where(has_class, has_class.sum(0), np.inf).argmin(1), group_ids)
        # If a draw takes every mask outside its fold, the folds are too small to be scored separately.
        merges_folds = shots is None or shots >= len(has_class) - max(int(fold.sum()) for fold in folds)
        draws, is_scored = [], []
        for seed, fold in enumerate(folds if merges_folds else islice(cycle(folds), DRAW_COUNT)):
            draw = np.flatnonzero(~fold)[draw_masks(has_class[~fold], shots or MAX_FITTED_MASK_COUNT, seed)]
            draws.append(train.indices[draw])
            is_scored.append((fold if merges_folds else ~np.isin(group_ids, group_ids[draw]))[:max_test_count])
        return cls(manifest, train, train.select_first(max_test_count), draws, np.array(is_scored), True, merges_folds)

    @property
    def forward_pass_count(self) -> int:
        """The number of feature maps that one model's score needs."""
        return len(np.unique(np.concatenate(self.draws))) + len(self.test.indices)

    def get_metadata(self) -> Scores:
        return {
            "miou_masks": max(map(len, self.draws)),
            "miou_draws": 1 if self.merges_folds else len(self.draws),
            "miou_images": int(self.is_scored.any(0).sum()),
            "miou_protocol": get_protocol(self.manifest, self.test.split, self.is_cross_validated),
            "miou_leaked_images": self.leaked_count,
            "box_masks": self.manifest.has_box_masks,
        }

    def count_overlaps(self, extract: FeatureMapFunction, description: str | None = None) -> np.ndarray:
        """Return intersections and unions [draws, test images, 2, classes]. A `description` enables a progress bar."""
        class_count = len(self.manifest.mask_classes)
        probes = _fit_probes(extract, self.train, self.draws, class_count)
        overlaps = np.zeros((*self.is_scored.shape, 2, class_count), np.int64)
        feature_maps = extract(self.test)
        if description:
            feature_maps = track_progress(feature_maps, description, len(self.test.indices))
        for position, feature_map in enumerate(feature_maps):
            mask = self.test.reader.read_mask(self.test.indices[position])
            for draw in np.flatnonzero(self.is_scored[:, position]):
                predicted = probes[draw].predict_mask(feature_map, mask.shape)
                confusion_matrix = segmentation.compute_confusion_matrix(mask, predicted, class_count)
                overlaps[draw, position] = segmentation.count_overlaps(confusion_matrix)
        return overlaps.sum(0, keepdims=True) if self.merges_folds else overlaps

    def compute_scores(self, extract: FeatureMapFunction, description: str | None = None) -> Scores:
        """Return `miou`, `miou_interval` and `class_iou` in percent."""
        overlaps = self.count_overlaps(extract, description)
        miou, interval = summarize_overlaps(overlaps, _get_group_ids(self.test))
        class_iou = segmentation.compute_class_iou(overlaps.sum(1)).mean(0).tolist()
        named = zip(self.manifest.mask_classes, class_iou, strict=True)
        by_class = {name: to_percent(iou) for name, iou in named if iou is not None}
        return {"miou": miou, "miou_interval": interval, "class_iou": by_class}


def summarize_overlaps(overlaps: np.ndarray, group_ids: np.ndarray) -> tuple[float, list[float]]:
    """Return the mean mIoU of the draws in `overlaps` [draws, N, 2, classes], and its 95% interval, in percent."""
    totals = overlaps.sum(1)
    by_draw = segmentation.compute_class_iou(totals).mean(1).compressed()
    is_scored = overlaps.any((0, 2, 3))
    remainders = [totals - overlaps[:, group_ids == group_id].sum(1) for group_id in np.unique(group_ids[is_scored])]
    leave_one_out = segmentation.compute_class_iou(np.array(remainders)).mean(2).mean(1).filled(0)
    return to_percent(by_draw.mean()), compute_jackknife_interval(by_draw, leave_one_out)
