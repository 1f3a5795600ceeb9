"""Correspondence: each position of a view must find the position of another view that shows the same point.

The loss is InfoNCE. Its negatives are the other positions of that view, and one position of each of a few other images.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.schema import DenseConfig
from fastssl.objectives.base import EMA_TEACHERS, GLOBAL, WARPED, ForwardOutputs, LossContext, LossTerm
from fastssl_pipelines.views.correspondence import compute_bilinear_weights

EMBEDDING_DIM = 64
TEMPERATURE = 0.3
MAX_GRID_SIZE = 16  # larger feature maps are pooled, because the cost grows with the square of their area
NEGATIVE_IMAGE_COUNT = 32  # the first images of the global batch, so the loss is the same on any number of ranks
LOSS_SCALE = 5  # the mean includes unmatched positions, which are about half and contribute 0


def _get_grid_shape(feature_map: Tensor) -> tuple[int, int]:
    return min(feature_map.size(3), MAX_GRID_SIZE), min(feature_map.size(4), MAX_GRID_SIZE)


def find_correspondences(outputs: ForwardOutputs, key_view_count: int) -> tuple[list[int], Tensor]:
    """Pair each unmixed global view with the next key view, and then each warped view with the view that it warps.

    Returns:
        The key view's index for each of these query views, and [query views, N, positions, positions]: the bilinear
        weights of the key positions around each query position's point, or zeros if either view does not show it.
    """
    feature_map, warped_matrices = outputs.get_feature_map(GLOBAL), outputs.get_view_matrices(WARPED)
    key_indices = [(view + 1) % key_view_count for view in range(len(feature_map))] + list(range(len(warped_matrices)))
    matrices, shape = outputs.get_view_matrices(GLOBAL), _get_grid_shape(feature_map)
    query_matrices = torch.cat([matrices[: len(feature_map)], warped_matrices])
    key_matrices = torch.stack([matrices[index] for index in key_indices])
    points, is_visible = outputs.map_positions(query_matrices, key_matrices, shape)
    if key_view_count == 1:  # the only global view would match itself
        is_visible[0].zero_()
    return key_indices, (compute_bilinear_weights(points, shape) * is_visible[..., None]).flatten(2, 3)


class CorrespondenceLoss(LossTerm):
    """The keys are the EMA teachers' feature maps or, without teachers, the student's. They receive no gradient."""

    config_class = DenseConfig
    required_inputs = ("view_matrix",)
    requires_feature_map = True
    requires_ema_feature_map = True

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        self.loss_weights = {"correspondence": self.config.dense_weight}
        norm = nn.BatchNorm1d(context.feature_map_dim, affine=False, track_running_stats=False)
        head = nn.Sequential(norm, nn.Linear(context.feature_map_dim, EMBEDDING_DIM, bias=False))
        self.head = context.wrap_head(head)

    def _embed_positions(self, feature_map: Tensor) -> Tensor:
        """Map [views, N, C, H, W] to unit vectors [views, N, positions, EMBEDDING_DIM]."""
        view_and_batch_shape = feature_map.shape[:2]
        if max(feature_map.shape[3:]) > MAX_GRID_SIZE:
            pooled = F.adaptive_avg_pool2d(feature_map.flatten(0, 1), _get_grid_shape(feature_map))
            feature_map = pooled.unflatten(0, view_and_batch_shape)
        embeddings = self.head(feature_map.movedim(2, -1).flatten(1, 3))
        return F.normalize(embeddings, dim=-1).view(*view_and_batch_shape, -1, EMBEDDING_DIM)

    def _compute_negative_logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return [views, N, positions, negative images], with -inf for a query's own image."""
        batch_size, position_count = keys.shape[1:3]
        local_indices = torch.arange(batch_size, device=keys.device)
        sample_indices = local_indices + self.distributed.rank * batch_size
        positions = sample_indices * position_count // NEGATIVE_IMAGE_COUNT % position_count
        negatives = self.distributed.all_gather(keys[:, local_indices, positions])[:, :NEGATIVE_IMAGE_COUNT]
        is_own_image = sample_indices[:, None, None] == torch.arange(negatives.shape[1], device=keys.device)
        return torch.einsum("vnpd,vmd->vnpm", queries, negatives).masked_fill(is_own_image, -torch.inf)

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        embeddings = [self._embed_positions(outputs.get_feature_map(group)) for group in (GLOBAL, WARPED)]
        with torch.no_grad():
            teacher_map = outputs.teachers[EMA_TEACHERS].feature_map if EMA_TEACHERS in outputs.teachers else None
            keys = embeddings[0] if teacher_map is None else self._embed_positions(teacher_map)
            key_indices, weights = find_correspondences(outputs, len(keys))
            keys = torch.stack([keys[index] for index in key_indices])
        queries = torch.cat(embeddings) / TEMPERATURE
        logits = queries @ keys.mT
        log_normalizers = torch.cat([logits, self._compute_negative_logits(queries, keys)], -1).logsumexp(-1)
        return {"correspondence": LOSS_SCALE * (log_normalizers * weights.sum(-1) - (logits * weights).sum(-1)).mean()}
