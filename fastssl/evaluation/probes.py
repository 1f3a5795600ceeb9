"""Probes on frozen features (weighted k-nearest neighbours and logistic regression), and their cross-validation.

Each `predict_` function fits `features` [N, D] to `labels` [N], and returns a class index for each of `queries`
[M, D]. `group_ids` [N] keep related images on one side of any validation split.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.inference.neighbors import find_neighbors, matmul_transposed
from fastssl.runtime.cpu_scheduler import wait_for_time_slice
from fastssl_pipelines.grouping.partition import assign_folds, compute_scorable_mask, select_last_groups
from fastssl_pipelines.utils.terminal import track_progress

# The kNN protocol of lightly's benchmarks, after Wu et al. (2018).
MAX_NEIGHBOR_COUNT = 200
TEMPERATURE = 0.1
SMALL_DATA_NEIGHBOR_COUNT = 10
IMAGES_PER_NEIGHBOR = 200
QUERY_CHUNK_SIZE = 8192
PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
# The linear protocol of the published `geo-` tables of `fastssl reproduce`.
ADAM_LR = 3e-4
ADAM_BATCH_SIZE = 64
ADAM_EPOCHS = 200
# Few labels barely constrain the temperature, so it has a log-normal prior: a training image's target logit exceeds
# its mean logit by PRIOR_MARGIN + log(class count). Both values were tuned on one half of NEU and TrashNet.
PRIOR_MARGIN = 4.2
PRIOR_LOG_STD = 0.3
SMOOTHED_LABEL_COUNT = 0.3  # total label smoothing; without it, 100% accuracy drives the temperature to 0
MIN_LOSS_IMPROVEMENT = 0.01
LABEL_ISSUE_ODDS = 8


def list_folds(labels: np.ndarray, group_ids: np.ndarray | None = None) -> list[np.ndarray]:
    """Return the validation mask [N] of each non-empty stratified fold. A group is never split."""
    fold_ids = assign_folds(labels, group_ids)
    return [fold_ids == fold_id for fold_id in np.unique(fold_ids)]


def merge_folds(folds: list[np.ndarray], outputs: Iterable[Tensor]) -> Tensor:
    """Combine each fold's outputs for its validation images into one tensor [N, ...], in image order."""
    order = np.concatenate([np.flatnonzero(mask) for mask in folds]).argsort()
    return torch.cat(list(outputs))[order]


def compute_accuracy(predictions: Tensor, labels: Tensor) -> float:
    return 100 * (predictions == labels).sum().item() / len(labels)


def choose_neighbor_count(image_count: int) -> int:
    """Return k for `image_count` labelled images. A k near the size of a class would favour the largest class."""
    minimum = min(SMALL_DATA_NEIGHBOR_COUNT, math.isqrt(image_count))
    return min(MAX_NEIGHBOR_COUNT, max(minimum, image_count // IMAGES_PER_NEIGHBOR))


def predict_knn(
    features: Tensor, labels: Tensor, queries: Tensor, class_count: int, group_ids: np.ndarray | None = None
) -> Tensor:
    bank = F.normalize(features)
    predictions = []
    for chunk in F.normalize(queries).split(QUERY_CHUNK_SIZE):
        similarities, indices = find_neighbors(chunk, choose_neighbor_count(len(bank)), bank)
        votes = chunk.new_zeros(len(chunk), class_count)
        predictions.append(votes.scatter_add_(1, labels[indices], (similarities / TEMPERATURE).exp()).argmax(1))
    return torch.cat(predictions)


class LogisticRegression:
    """Minimises mean cross-entropy + penalty / 2 * |weights|^2 by L-BFGS. The last feature is the constant intercept.

    `labels` is class indices [N], or non-negative soft labels [N, classes] whose row sums weight the rows.
    The feature covariance preconditions the optimisation, which then takes a few dozen passes.
    """

    CURVATURE = 0.05  # a typical p (1 - p) of a fitted classifier

    def __init__(self, features: Tensor, labels: Tensor, class_count: int) -> None:
        self.features = features
        self.labels = labels
        sample = features[:: max(1, len(features) // (16 * features.shape[1]))]
        eigenvalues, eigenvectors = torch.linalg.eigh((sample.T @ sample / len(sample)).double())
        self.eigenvalues = eigenvalues.clamp_min(0).float()
        self.eigenvectors = eigenvectors.float()
        self.weights = features.new_zeros(class_count, features.shape[1])

    def fit(self, penalty: float, row_count: int | None = None) -> None:
        """Fit the first `row_count` rows, or all, starting from the current weights."""
        features, labels = self.features[:row_count], self.labels[:row_count]
        labels = labels.T.contiguous() if labels.ndim == 2 else labels[None]
        whitening = self.eigenvectors * (self.CURVATURE * self.eigenvalues + penalty).rsqrt()
        delta = torch.zeros_like(self.weights)

        def compute_loss_and_gradient() -> Tensor:
            weights = self.weights + delta @ whitening.T
            log_probabilities = matmul_transposed(features, weights).T.contiguous().log_softmax(0)
            if labels.is_floating_point():
                errors = log_probabilities.exp() * labels.sum(0) - labels
                log_likelihoods = (log_probabilities * labels).sum(0)
            else:
                errors = log_probabilities.exp().scatter_add_(0, labels, features.new_full(labels.shape, -1))
                log_likelihoods = log_probabilities.gather(0, labels)
            delta.grad = (matmul_transposed(errors, features.T) / len(features) + penalty * weights) @ whitening
            return penalty / 2 * weights.square().sum() - log_likelihoods.mean()

        torch.optim.LBFGS(
            [delta], max_iter=100, tolerance_change=2e-5, history_size=10, line_search_fn="strong_wolfe"
        ).step(compute_loss_and_gradient)
        self.weights = self.weights + delta @ whitening.T


def predict_lbfgs(
    features: Tensor, labels: Tensor, queries: Tensor, class_count: int, group_ids: np.ndarray | None = None
) -> Tensor:
    """Logistic regression on standardised features. The last 10% of rows, in whole groups, select the penalty."""
    validation_count = max(1, len(features) // 10)
    if group_ids is not None:
        is_validation = select_last_groups(group_ids, validation_count)
        validation_count = int(is_validation.sum())
        order = torch.from_numpy(np.argsort(is_validation, kind="stable")).to(features.device)
        features, labels = features[order], labels[order]
    mean = features.mean(0)
    centered = F.pad(features, (0, 1), value=1)
    centered[:, :-1] -= mean
    std = (sum(chunk.square().sum(0) for chunk in centered.split(1024)) / len(features)) ** 0.5
    # Without a lower bound, a feature that is almost constant in training would dominate a query in which it varies.
    std = std.clamp_min(0.01 * std[:-1].mean() + 1e-12)
    model = LogisticRegression(centered.div_(std), labels, class_count)
    train_count = len(features) - validation_count
    best_accuracy, best_penalty, best_weights, previous_loss = -1.0, PENALTIES[0], model.weights, torch.inf
    for penalty in PENALTIES if train_count else ():
        model.fit(penalty, train_count)
        logits = model.features[train_count:] @ model.weights.T
        accuracy = compute_accuracy(logits.argmax(1), labels[train_count:])
        loss = F.cross_entropy(logits, labels[train_count:]).item()
        if accuracy > best_accuracy:
            best_accuracy, best_penalty, best_weights = accuracy, penalty, model.weights
        elif loss > previous_loss:  # weaker penalties overfit further, and are slower to fit
            break
        previous_loss = loss
    model.weights = best_weights
    model.fit(best_penalty)
    return ((F.pad(queries - mean, (0, 1), value=1) / std) @ model.weights.T).argmax(1)


def predict_adam(
    features: Tensor, labels: Tensor, queries: Tensor, class_count: int, group_ids: np.ndarray | None = None
) -> Tensor:
    """A zero-initialised linear layer, trained by Adam on the raw features."""
    features = F.pad(features, (0, 1), value=1)
    generator = torch.Generator().manual_seed(0)
    weights = features.new_zeros(class_count, features.shape[1])
    weights.grad = torch.empty_like(weights)
    optimizer = torch.optim.Adam([weights], ADAM_LR, fused=True)
    one_hot = F.one_hot(labels, class_count)
    for _ in range(ADAM_EPOCHS):
        for indices in torch.randperm(len(features), generator=generator).to(features.device).split(ADAM_BATCH_SIZE):
            batch = features.index_select(0, indices)
            errors = (batch @ weights.T).softmax(1).sub_(one_hot.index_select(0, indices))
            weights.grad.addmm_(errors.T, batch, beta=0, alpha=1 / len(indices))
            optimizer.step()
    return (F.pad(queries, (0, 1), value=1) @ weights.T).argmax(1)


class _CalibratedFit(NamedTuple):
    loss: float  # the cross-validated loss, including the prior
    weights: Tensor  # [classes, D + 1]
    out_of_fold_logits: Tensor  # [N, classes]


def _fit_temperature(model: LogisticRegression, out_of_fold_logits: Tensor, is_scorable: Tensor) -> _CalibratedFit:
    from scipy.optimize import minimize_scalar  # slow to import, and not needed by training

    train_logits = model.features @ model.weights.T
    margin = (train_logits.gather(1, model.labels[:, None]).mean() - train_logits.mean()).clamp_min(1e-2).item()
    prior_mean = math.log((PRIOR_MARGIN + math.log(train_logits.shape[1])) / margin)
    logits, targets = out_of_fold_logits[is_scorable].double(), model.labels[is_scorable]
    smoothing = SMOOTHED_LABEL_COUNT / len(model.labels)

    def compute_loss(log_scale: float) -> float:
        loss = F.cross_entropy(logits * math.exp(log_scale), targets, reduction="sum", label_smoothing=smoothing)
        return loss.item() + ((log_scale - prior_mean) / PRIOR_LOG_STD) ** 2 / 2

    bounds = prior_mean - 8, prior_mean + 4
    optimum = minimize_scalar(compute_loss, bounds=bounds, method="bounded", options={"xatol": 1e-2})
    return _CalibratedFit(optimum.fun, model.weights * math.exp(optimum.x), out_of_fold_logits * math.exp(optimum.x))


def _fit_penalties(
    features: Tensor, labels: Tensor, class_count: int, group_ids: np.ndarray | None
) -> Iterator[_CalibratedFit]:
    """Yield a fit for each of `PENALTIES`, each warm-started from the previous one."""
    if not compute_scorable_mask(labels.numpy(), group_ids).any():
        group_ids = None  # each class is one group, so only ungrouped folds can select a penalty
    is_scorable = torch.from_numpy(compute_scorable_mask(labels.numpy(), group_ids))
    folds = list_folds(labels.numpy(), group_ids)
    full_model = LogisticRegression(features, labels, class_count)
    fold_models = [LogisticRegression(features[~mask], labels[~mask], class_count) for mask in folds]
    for penalty in track_progress(PENALTIES, "Fitting", len(PENALTIES)):
        for model in (full_model, *fold_models):
            wait_for_time_slice()
            model.fit(penalty)
        logits = (features[mask] @ model.weights.T for mask, model in zip(folds, fold_models, strict=True))
        yield _fit_temperature(full_model, merge_folds(folds, logits), is_scorable)


def fit_classifier(
    vectors: Tensor, labels: Tensor, class_count: int, group_ids: np.ndarray | None = None
) -> tuple[nn.Linear, Tensor]:
    """Return a calibrated layer for the CPU `vectors` [N, D], and their out-of-fold probabilities [N, classes].

    Cross-validation selects the penalty and the temperature. One label for each class is sufficient.
    """
    mean = vectors.mean(0)
    features = vectors - mean
    scale = features.square().mean().sqrt().clamp_min(1e-12)  # shared, since few images give noisy per-feature scales
    # If N < D, the weights lie in the span of the features, where the optimisation is much faster.
    basis = torch.linalg.qr(features.T).Q if len(features) < len(mean) else torch.eye(len(mean))
    intercept = math.sqrt(len(mean))  # the norm of a typical row, so that the penalty barely affects the bias
    fits = _fit_penalties(F.pad(features @ basis / scale, (0, 1), value=intercept), labels, class_count, group_ids)
    best_fit = next(fits)
    for fit in fits:
        if fit.loss > best_fit.loss - MIN_LOSS_IMPROVEMENT:  # weaker penalties overfit further, and are slower to fit
            break
        best_fit = fit
    layer = nn.utils.skip_init(nn.Linear, len(mean), class_count).requires_grad_(False)
    layer.weight.copy_(best_fit.weights[:, :-1] @ basis.T / scale)
    layer.bias.copy_(best_fit.weights[:, -1] * intercept - layer.weight @ mean)
    return layer, best_fit.out_of_fold_logits.softmax(1)


def predict_calibrated(
    features: Tensor, labels: Tensor, queries: Tensor, class_count: int, group_ids: np.ndarray | None = None
) -> Tensor:
    """The probe that scores the classifier of `predict`."""
    if class_count == 1:  # a fold may hold a single image, which cannot be cross-validated again
        return labels.new_zeros(len(queries))
    return fit_classifier(features.cpu(), labels.cpu(), class_count, group_ids)[0](queries.cpu()).argmax(1)


def find_label_issues(labels: Tensor, probabilities: Tensor, group_ids: np.ndarray | None = None) -> list[int]:
    """Return the indices of the labels that the out-of-fold `probabilities` contradict, by descending confidence."""
    confidences = probabilities.amax(1)
    is_issue = (confidences > 0.5) & (confidences > LABEL_ISSUE_ODDS * probabilities.gather(1, labels[:, None])[:, 0])
    is_issue &= torch.from_numpy(compute_scorable_mask(labels.numpy(), group_ids))
    return [index for index in confidences.argsort(descending=True, stable=True).tolist() if is_issue[index]]
