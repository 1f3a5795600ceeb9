"""The evaluation protocol: which labelled images fit and test the probes, and the resulting scores."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastssl.config.schema import Probe
from fastssl.evaluation.confidence_intervals import compute_effective_size, compute_wilson_interval, to_percent
from fastssl.evaluation.few_shot import evaluate_few_shot
from fastssl.evaluation.probes import (
    list_folds,
    merge_folds,
    predict_adam,
    predict_calibrated,
    predict_knn,
    predict_lbfgs,
)
from fastssl.runs.scores import Scores
from fastssl_pipelines.preparation.leakage import HOLDOUT_FRACTION
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.migrations import FIRST_FORMAT_WITH_GROUPS
from fastssl_pipelines.storage.splits import Splits, Subset

# These bound the features that are held in memory.
MAX_TRAIN_COUNT = 200_000
MAX_TEST_COUNT = 50_000
MIN_TEST_COUNT = 200  # with fewer images, the interval of an 80% accuracy exceeds five points
IMBALANCE_RATIO = 1.5  # of the largest class to the smallest

FeatureFunction = Callable[[Subset], Tensor]
ProbeFunction = Callable[[Tensor, Tensor, Tensor, int, np.ndarray | None], Tensor]
LINEAR_PROBES = {"lbfgs": predict_lbfgs, "adam": predict_adam, "calibrated": predict_calibrated}


class Predictions(NamedTuple):
    """The class ids [N] of the scored images, and those that each probe (`knn`, `linear`) predicts."""

    targets: np.ndarray
    by_probe: dict[str, np.ndarray]
    group_ids: np.ndarray | None = None

    @property
    def accuracies(self) -> dict[str, float]:
        return {name: to_percent(np.mean(predicted == self.targets)) for name, predicted in self.by_probe.items()}

    @property
    def scores(self) -> Scores:
        """The accuracies with their intervals, and the balanced accuracies if the classes are imbalanced."""
        classes, class_sizes = np.unique(self.targets, return_counts=True)
        scores: Scores = {}
        for name, predicted in self.by_probe.items():
            is_correct = predicted == self.targets
            accuracies = {name: is_correct.mean()}
            if class_sizes.max() > IMBALANCE_RATIO * class_sizes.min():
                recalls = [is_correct[self.targets == label].mean() for label in classes]
                accuracies[f"balanced_{name}"] = np.mean(recalls)
            for key, accuracy in accuracies.items():
                sample_size = compute_effective_size(self.targets, self.group_ids, balanced=key != name)
                scores |= {key: to_percent(accuracy), f"{key}_interval": compute_wilson_interval(accuracy, sample_size)}
        return scores


class LabeledFeatures(NamedTuple):
    features: Tensor
    labels: np.ndarray
    group_ids: np.ndarray | None = None

    def predict_labels(self, probe: ProbeFunction, queries: Tensor) -> Tensor:
        """Fit `probe` to these features, and return the class ids of `queries` on the CPU."""
        classes, class_indices = map(torch.from_numpy, np.unique(self.labels, return_inverse=True))
        class_indices = class_indices.to(self.features.device)
        return classes[probe(self.features, class_indices, queries, len(classes), self.group_ids).cpu()]

    def cross_validate(self, probe: ProbeFunction) -> Tensor:
        """Return each image's class id by a probe that was fitted without its group."""
        folds, predictions = list_folds(self.labels, self.group_ids), []
        for mask in folds:
            group_ids = None if self.group_ids is None else self.group_ids[~mask]
            train = LabeledFeatures(self.features[~mask], self.labels[~mask], group_ids)
            predictions.append(train.predict_labels(probe, self.features[mask]))
        return merge_folds(folds, predictions)


class EvaluationFeatures(NamedTuple):
    """One backbone's features of an `EvaluationSplit`."""

    train: LabeledFeatures
    test: LabeledFeatures | None  # None for cross-validation, where `train` holds the training, then the test images

    def predict(self, probe: Probe | None) -> Predictions:
        """Run kNN, and the linear probe unless `probe` is None."""
        train, test = self
        by_probe = {
            name: (train.predict_labels(function, test.features) if test else train.cross_validate(function)).numpy()
            for name, function in ({"knn": predict_knn} | ({"linear": LINEAR_PROBES[probe]} if probe else {})).items()
        }
        return Predictions((test or train).labels, by_probe, (test or train).group_ids)

    def score_few_shot(self, shots: int) -> Scores:
        train, test = self
        queries = (test.features, test.labels) if test else None
        result = evaluate_few_shot(train.features, train.labels, shots, queries, (test or train).group_ids)
        accuracy = result.accuracies.mean()
        episode_error = result.accuracies.std(ddof=1) / math.sqrt(len(result.accuracies))
        interval = compute_wilson_interval(accuracy, result.effective_size, episode_error)
        return {"few_shot": to_percent(accuracy), "few_shot_interval": interval}


class EvaluationSplit(NamedTuple):
    """The labelled images that fit the probes, and those that test them."""

    train: Subset
    test: Subset
    is_cross_validated: bool  # the two are pooled if fastssl's holdout is too small
    leaked_count: int = 0  # the images of the source's test split that were excluded for leakage

    @classmethod
    def from_dataset(
        cls,
        dataset: PreparedDataset,
        splits: Splits,
        max_train_count: int = MAX_TRAIN_COUNT,
        max_test_count: int = MAX_TEST_COUNT,
        can_pool: bool = True,
    ) -> "EvaluationSplit":
        """`can_pool` must be False for a backbone that trained on the labels, which cross-validation would recall."""
        train, test = (subset.select_labeled() for subset in splits)
        manifest, test_count = dataset.manifest, len(test.indices)
        is_holdout = manifest.is_holdout
        if manifest.format_version < FIRST_FORMAT_WITH_GROUPS:  # only its size identifies a holdout
            is_holdout |= abs(test_count - HOLDOUT_FRACTION * (len(train.indices) + test_count)) <= 1
        # The user's own split is never pooled, since it may separate related images.
        is_pooled = can_pool and test.split == "test" and is_holdout and test_count < MIN_TEST_COUNT
        if is_pooled:  # an exact duplicate in another fold would leak
            train = train._replace(indices=np.setdiff1d(train.indices, manifest.repeats))
        leaked_count = manifest.leaked_count if test.split == "test" else 0
        return cls(train.select_first(max_train_count), test.select_first(max_test_count), is_pooled, leaked_count)

    @property
    def image_count(self) -> int:
        """The number of images that are scored."""
        return len(self.test.indices) + len(self.train.indices) * self.is_cross_validated

    def extract_features(self, extract: FeatureFunction) -> EvaluationFeatures:
        train, test = (LabeledFeatures(extract(part), part.labels, part.group_ids) for part in (self.train, self.test))
        if not self.is_cross_validated:
            return EvaluationFeatures(train, test)
        features, labels = torch.cat([train.features, test.features]), np.append(train.labels, test.labels)
        if train.group_ids is None or test.group_ids is None:
            return EvaluationFeatures(LabeledFeatures(features, labels), None)
        return EvaluationFeatures(LabeledFeatures(features, labels, np.append(train.group_ids, test.group_ids)), None)
