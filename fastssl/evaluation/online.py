"""Cheap evaluation on a fixed sample of images, for the progress line and the report."""

from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from fastssl.config.schema import Probe
from fastssl.evaluation.protocol import EvaluationSplit, FeatureFunction, Predictions
from fastssl.inference.extractor import compute_effective_rank
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.splits import Splits, Subset

COST_FRACTION = 0.005  # of the run's forward passes
MIN_IMAGE_COUNT = 250
MAX_IMAGE_COUNT = 5000


class EvaluationResult(NamedTuple):
    features: Tensor  # [N, D], of the sample's training images
    predictions: Predictions | None
    metrics: dict[str, float]  # `rank`, and with labels each probe's accuracy in percent


class OnlineEvaluator(NamedTuple):
    train: Subset
    split: EvaluationSplit | None  # None without labels

    @classmethod
    def from_dataset(
        cls, dataset: PreparedDataset, splits: Splits, image_count: int = MAX_IMAGE_COUNT, can_pool: bool = True
    ) -> Self:
        """Sample up to `image_count` images, of which 20% are test images. See `EvaluationSplit` for `can_pool`."""
        if not splits.can_evaluate:
            return cls(splits.train.select_first(image_count * 4 // 5), None)
        split = EvaluationSplit.from_dataset(dataset, splits, image_count * 4 // 5, image_count // 5, can_pool)
        return cls(split.train, split)

    @classmethod
    def from_budget(
        cls, dataset: PreparedDataset, splits: Splits, forward_pass_count: float, can_pool: bool = True
    ) -> Self:
        """Size the sample for a run that costs `forward_pass_count` single-image forward passes."""
        image_count = int(np.clip(COST_FRACTION * forward_pass_count, MIN_IMAGE_COUNT, MAX_IMAGE_COUNT))
        return cls.from_dataset(dataset, splits, image_count, can_pool)

    @property
    def image_count(self) -> int:
        return len(self.train.indices) + (len(self.split.test.indices) if self.split else 0)

    def evaluate(self, extract: FeatureFunction, probe: Probe | None = None) -> EvaluationResult:
        if self.split is None:
            features, predictions = extract(self.train), None
        else:
            extracted = self.split.extract_features(extract)
            features, predictions = extracted.train.features[: len(self.train.indices)], extracted.predict(probe)
        accuracies = predictions.accuracies if predictions else {}
        return EvaluationResult(features, predictions, {"rank": compute_effective_rank(features)} | accuracies)
