"""Smooths features over a nearest-neighbour graph, so that a probe on few labels follows unlabelled clusters."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.inference.neighbors import find_neighbors

NEIGHBOR_COUNT = 6  # including the image itself
SIMILARITY_EXPONENT = 3  # as in the label propagation of Iscen et al. (2019)
HOP_COUNT = 2
RIDGE_PENALTY = 0.01


def smooth_features(features: Tensor) -> Tensor:
    """Replace each of the unit vectors `features` [N, D] by the normalised, weighted sum of its neighbourhood."""
    from scipy.sparse import csr_array  # slow to import, and not needed by pretraining

    similarities, indices = find_neighbors(features, NEIGHBOR_COUNT, features)
    rows = torch.arange(len(features)).repeat_interleave(indices.shape[1])
    weights = similarities.clamp_min(0).flatten() ** SIMILARITY_EXPONENT
    graph = csr_array((weights.numpy(), (rows.numpy(), indices.flatten().numpy())), shape=(len(features),) * 2)
    for _ in range(HOP_COUNT):
        features = F.normalize(torch.from_numpy((graph + graph.T) @ features.numpy()))
    return features


def regress_logits(layer: nn.Linear, features: Tensor, logits: Tensor) -> None:
    """Fit `layer` to map `features` [N, D] to `logits` [N, K], by ridge regression."""
    inputs = F.pad(features, (0, 1), value=1)
    solution = torch.linalg.solve(inputs.T @ inputs + RIDGE_PENALTY * torch.eye(inputs.shape[1]), inputs.T @ logits)
    layer.load_state_dict({"weight": solution[:-1].T, "bias": solution[-1]})
