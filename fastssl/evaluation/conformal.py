"""A threshold on scores with a chosen false-alarm rate, from the scores of held-out images that form groups."""

import math

import numpy as np

TOLERANCE = 1e-9


def get_min_sample_count(false_alarm_rate: float) -> int:
    """Return the smallest n for which a new score exceeds n independent ones with at most this probability."""
    return math.ceil(1 / false_alarm_rate - 1 - TOLERANCE)


def select_calibration_rows(group_ids: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` sorted rows, drawn at random from as many groups as possible."""
    rows = np.random.default_rng(0).permutation(len(group_ids))
    order = np.argsort(group_ids[rows], kind="stable")
    sorted_ids = group_ids[rows[order]]
    rank_in_group = np.empty(len(rows), int)
    rank_in_group[order] = np.arange(len(rows)) - np.searchsorted(sorted_ids, sorted_ids)
    return np.sort(rows[np.argsort(rank_in_group, kind="stable")[:max_count]])


def compute_threshold(scores: np.ndarray, group_ids: np.ndarray, false_alarm_rate: float) -> tuple[float, float]:
    """Return the conformal quantile of `scores`, and the rate at which an image of a new group exceeds it.

    Every group has the same weight. With n groups, a rate below 1 / (n + 1) cannot be guaranteed, so the threshold
    is then the largest score, and that rate is returned.
    """
    _, inverse, sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
    rate = max(false_alarm_rate, 1 / (len(sizes) + 1))
    level = (1 - rate) * (1 + 1 / len(sizes)) - TOLERANCE
    return float(np.quantile(scores, level, weights=1 / sizes[inverse], method="inverted_cdf")), rate
