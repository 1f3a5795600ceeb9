"""DINO (Caron et al., 2021) with K teachers: match their centred, sharpened prototype distribution across views."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.schema import MethodConfig
from fastssl.models.heads import build_mlp
from fastssl.objectives.base import GLOBAL, ForwardOutputs, LossContext, LossTerm, ViewGroup

LOCAL = "local"
CENTER_MOMENTUM = 0.9  # as in the paper


class Prototypes(nn.Linear):
    """Outputs the cosine similarity between the input and each row of the weight."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.normalize(x.float()), F.normalize(self.weight))


def compute_cross_entropy(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the mean over pairs of a student view and a different teacher view. The global views come first."""
    pair_losses = -torch.einsum("tnd,snd->ts", targets, log_probabilities) / targets.shape[1]
    return (pair_losses.sum() - pair_losses.diagonal().sum()) / (pair_losses.numel() - len(targets))


class DinoLoss(LossTerm):
    centres: Tensor

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        config = self.config
        # With round-robin pairing each view has one teacher, so the teachers share one centre.
        center_count = 1 if config.pairing == "rotate" and len(set(config.target_decays)) > 1 else config.branches
        shape = (center_count, 1, 1, config.prototypes)
        self.register_buffer("centres", torch.zeros(shape, device=context.execution.device))

    @classmethod
    def get_view_groups(cls, config: MethodConfig) -> list[ViewGroup]:
        group = ViewGroup(LOCAL, config.local_crops, config.local_scale, config.local_area)
        return [group] if config.local_crops else []

    @classmethod
    def build_projector(cls, config: MethodConfig, feature_dim: int) -> nn.Module:
        bottleneck = build_mlp(feature_dim, config.hidden, config.projection, layer_count=3)
        return nn.Sequential(bottleneck, Prototypes(config.projection, config.prototypes, bias=False))

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        logits = torch.cat([outputs.student[name].projections for name in (GLOBAL, LOCAL) if name in outputs.student])
        log_probabilities = (logits.float() / self.config.temperature).log_softmax(-1)
        teacher_logits = outputs.get_ema_targets().features
        # The loss is linear in a teacher's probabilities, so their mean replaces a loop over teachers.
        targets = ((teacher_logits - self.centres) / self.config.teacher_temperature).softmax(-1).mean(0)
        means = self.distributed.all_gather(teacher_logits.mean((1, 2))[:, None]).mean(1)
        self.centres.lerp_(means.view_as(self.centres), 1 - CENTER_MOMENTUM)
        return {"dino": compute_cross_entropy(log_probabilities, targets)}
