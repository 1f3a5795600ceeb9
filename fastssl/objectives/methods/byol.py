"""BYOL (Grill et al., 2020) with K targets (Singh and Mishra): predict the targets' projections of other views."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.schema import MethodConfig
from fastssl.models.heads import build_mlp
from fastssl.objectives.base import EMA_TEACHERS, ForwardOutputs, LossContext, LossTerm
from fastssl_pipelines.views.mixing import MixTargets


def compute_cosine_loss(predictions: Tensor, targets: Tensor, mixing: MixTargets | None = None) -> Tensor:
    """Return twice the mean of |p_i - z_kj|^2 over all k and i != j, where targets[j] is the mean of z_kj over k."""
    other_view_means = (targets.sum(0) - targets) / (len(targets) - 1)
    if mixing:
        other_view_means = mixing.mix_targets(other_view_means)
    return 4 - 4 * (predictions * other_view_means).sum(-1).mean()


def compute_contrastive_loss(
    predictions: Tensor, targets: Tensor, sample_offset: int, temperature: float, mixing: MixTargets | None = None
) -> Tensor:
    """Return the mean InfoNCE loss over view pairs i != j. A mixed view also has its partner's target as a positive.

    `predictions` is [views, N, D]. `targets` is [views, global batch, D], with this rank's from `sample_offset`.
    """
    view_count, batch_size, _ = predictions.shape
    logits = torch.einsum("ind,jmd->ijnm", predictions / temperature, targets)
    log_normalizers = logits.logsumexp(3)
    local_targets = targets[:, sample_offset : sample_offset + batch_size]
    positive_logits = torch.einsum("ind,jnd->ijn", predictions / temperature, local_targets)
    if mixing:
        partner_logits = torch.einsum(
            "ind,jnd->ijn", predictions / temperature, local_targets[:, mixing.partner_indices]
        )
        positive_logits = positive_logits.lerp(partner_logits, mixing.partner_weights[:, None])
    pair_losses = (log_normalizers - positive_logits).mean(2) * (1 - torch.eye(view_count, device=logits.device))
    return pair_losses.sum() / (view_count * (view_count - 1))


class ByolLoss(LossTerm):
    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        predictor = build_mlp(context.projection_dim, self.config.hidden, context.projection_dim)
        self.predictor = context.wrap_head(predictor)

    @classmethod
    def build_projector(cls, config: MethodConfig, feature_dim: int) -> nn.Module:
        # The predictor's BatchNorm would cancel a last bias. Its gradient would be pure rounding
        # error, which Adam amplifies until the bias dominates the targets.
        return build_mlp(feature_dim, config.hidden, config.projection, last_bias=False)

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        projections = outputs.concatenate_global_views().projections
        predictions = F.normalize(self.predictor(projections), dim=-1)
        # With no EMA teacher, the targets are the detached projections, as in SimSiam (Chen and He, 2021).
        teacher = outputs.teachers.get(EMA_TEACHERS)
        teacher_outputs = teacher.features if teacher else projections.detach().float()[None]
        # Both losses are linear in a target, or are defined on the mean, so no loop over teachers is needed.
        targets = F.normalize(teacher_outputs, dim=-1).mean(0)
        mixing = outputs.augmentation.mixing
        if self.config.loss == "cosine":
            return {"byol": compute_cosine_loss(predictions, targets, mixing)}
        sample_offset = self.distributed.rank * predictions.shape[1]
        targets = self.distributed.all_gather(targets)
        return {"byol": compute_contrastive_loss(predictions, targets, sample_offset, self.config.temperature, mixing)}
