"""Few-shot accuracy of ridge regression, averaged over random episodes."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastssl.evaluation.confidence_intervals import compute_effective_size
from fastssl.evaluation.probes import list_folds
from fastssl_pipelines.grouping.components import has_groups

EPISODE_COUNT = 100
RIDGE_PENALTY = 0.5  # for unit vectors


class FewShotResult(NamedTuple):
    accuracies: np.ndarray  # each episode's balanced accuracy, as a fraction
    effective_size: float  # the effective sample size of an episode's queries


def predict_ridge(support: Tensor, labels: Tensor, queries: Tensor, class_count: int) -> Tensor:
    """Fit ridge regression to one-hot labels, in its primal or dual form, whichever is smaller."""
    targets = F.one_hot(labels, class_count).to(support.dtype)
    is_dual = len(support) < support.shape[1]
    gram = support @ support.T if is_dual else support.T @ support
    gram.diagonal().add_(RIDGE_PENALTY)
    solution = torch.linalg.solve(gram, targets if is_dual else support.T @ targets)
    return (queries @ (support.T @ solution if is_dual else solution)).argmax(1)


def _sample_support_sets(
    labels: np.ndarray, shots: int, group_ids: np.ndarray | None, has_test: bool
) -> Iterator[np.ndarray]:
    """Yield each episode's support indices. Without a test set, one image of each class or one fold is withheld."""
    is_grouped = not has_test and has_groups(group_ids)
    folds = list_folds(labels, group_ids) if is_grouped else [np.zeros(len(labels), bool)]
    pools = [np.flatnonzero(~mask) for mask in folds]
    members_by_pool = [[pool[labels[pool] == label] for label in np.unique(labels[pool])] for pool in pools]
    reserved_count = int(not has_test and not is_grouped)
    rng = np.random.default_rng(0)
    for members in islice(cycle(members_by_pool), EPISODE_COUNT):
        counts = (max(1, min(shots, len(indices) - reserved_count)) for indices in members)
        yield np.concatenate([rng.choice(*pair, replace=False) for pair in zip(members, counts, strict=True)])


def evaluate_few_shot(
    bank: Tensor,
    labels: np.ndarray,
    shots: int,
    test: tuple[Tensor, np.ndarray] | None = None,
    group_ids: np.ndarray | None = None,
) -> FewShotResult:
    """Fit up to `shots` images of each class in each episode, and score the queries.

    Args:
        bank: The features [N, D] from which support sets are drawn.
        labels: Their class ids [N].
        shots: The maximum number of support images for each class.
        test: The features and class ids of the queries. By default the queries are the rest of `bank`.
        group_ids: The queries' group ids. Without `test`, no query shares a group with a support image.
    """
    queries, targets = test or (bank, labels)
    center = bank.mean(0)
    bank, queries = (F.normalize(features - center) for features in (bank, queries))
    classes, class_indices = np.unique(labels, return_inverse=True)
    query_ids = np.arange(len(targets)) if group_ids is None else group_ids
    accuracies = []
    for support in _sample_support_sets(class_indices, shots, group_ids, test is not None):
        support_labels = torch.from_numpy(class_indices[support]).to(bank.device)
        predictions = classes[predict_ridge(bank[support], support_labels, queries, len(classes)).cpu().numpy()]
        is_scored = ~np.isin(query_ids, query_ids[support] if test is None else [])
        sizes = np.bincount(targets[is_scored])
        correct_counts = np.bincount(targets[is_scored], (predictions == targets)[is_scored])
        accuracies.append(np.mean(correct_counts[sizes > 0] / sizes[sizes > 0]))
    effective_size = compute_effective_size(targets[is_scored], query_ids[is_scored], balanced=True)
    return FewShotResult(np.array(accuracies), effective_size)
