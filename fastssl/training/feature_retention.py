"""A check of adapted weights that needs no labels: do images keep their nearest neighbours?

Useful adaptation reorders distant images and keeps the closest ones together. Destructive training separates those too.
"""

from torch import Tensor
from torch.nn import functional as F

from fastssl.inference.neighbors import find_neighbors

SAMPLE_SIZE = 400
REFERENCE_NEIGHBOR_COUNT = 3
RETRIEVED_NEIGHBOR_COUNT = 10
MIN_RETENTION = 0.6  # between the adaptations that gained accuracy and those that a high --lr degraded
RECALL_TOLERANCE = 0.02  # the standard error of a difference between two recalls on SAMPLE_SIZE images


def _find_neighbors(features: Tensor, neighbor_count: int) -> Tensor:
    """Return indices [N, neighbor_count], by the cosine similarity of the centred features."""
    return find_neighbors(F.normalize(features - features.mean(0)).cpu(), neighbor_count).indices


def compute_neighbor_recall(reference: Tensor, features: Tensor) -> float:
    """The fraction of each image's 3 nearest neighbours in `reference` that are among its 10 nearest in `features`.

    Both counts are lower for under 40 images, so that unrelated features score at most about 0.25.
    Non-finite features score 0.
    """
    if not features.isfinite().all():
        return 0.0
    retrieved_count = min(RETRIEVED_NEIGHBOR_COUNT, max(1, len(features) // 4))
    expected = _find_neighbors(reference, min(REFERENCE_NEIGHBOR_COUNT, max(1, retrieved_count // 3)))
    retrieved = _find_neighbors(features, retrieved_count)
    return (expected[:, :, None] == retrieved[:, None]).any(2).float().mean().item()
