"""Confidence intervals of accuracies and of mIoU."""

import math

import numpy as np

Z_SCORE = 1.96  # for 95% intervals


def to_percent(fraction: float) -> float:
    return round(100 * float(fraction), 2)


def compute_wilson_interval(accuracy: float, sample_size: float, extra_error: float = 0.0) -> list[float]:
    """Return Wilson's 95% interval in percent. `accuracy` and the independent `extra_error` are fractions."""
    correction = Z_SCORE**2 / sample_size
    center = (accuracy + correction / 2) / (1 + correction)
    standard_error = math.sqrt((accuracy * (1 - accuracy) + correction / 4) / sample_size) / (1 + correction)
    half_width = Z_SCORE * math.hypot(standard_error, extra_error)
    return [to_percent(max(0, center - half_width)), to_percent(min(1, center + half_width))]


def compute_effective_size(labels: np.ndarray, group_ids: np.ndarray | None = None, balanced: bool = False) -> float:
    """Return Kish's effective sample size of a mean over images, or classes if `balanced`. A group is one sample."""
    weights = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    if group_ids is not None:
        weights = np.bincount(np.unique(group_ids, return_inverse=True)[1], weights)
    return float(weights.sum() ** 2 / np.square(weights).sum())


def compute_jackknife_interval(draw_scores: np.ndarray, leave_one_out_scores: np.ndarray) -> list[float]:
    """Return Student's 95% interval in percent, for the mean of `draw_scores` over draws and test groups.

    `leave_one_out_scores` has that mean without each test group. Both arrays hold fractions.
    """
    from scipy.special import stdtrit  # slow to import

    draw_count, group_count = len(draw_scores), len(leave_one_out_scores)
    if group_count < 2:
        return [0.0, 100.0]
    half_width = stdtrit(group_count - 1, 0.975) * leave_one_out_scores.std() * math.sqrt(group_count - 1)
    if draw_count > 1:
        draw_error = draw_scores.std(ddof=1) / math.sqrt(draw_count)
        half_width = math.hypot(half_width, stdtrit(draw_count - 1, 0.975) * draw_error)
    return [to_percent(max(0, draw_scores.mean() - half_width)), to_percent(min(1, draw_scores.mean() + half_width))]
