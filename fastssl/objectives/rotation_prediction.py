"""Rotation prediction (Dangovski et al., "Equivariant Contrastive Learning"): classify a view's 90° rotation.

Unlike warp regression, which can compare the edges of two views, it requires recognising the object.
"""

from torch import Tensor
from torch.nn import functional as F

from fastssl.config.schema import GeometryConfig
from fastssl.models.heads import build_mlp
from fastssl.objectives.base import ROTATED, ForwardOutputs, LossContext, LossTerm, ViewGroup
from fastssl_pipelines.views.warp_config import ROTATION_COUNT

VIEW_COUNT = 2
VIEW_SCALE = 0.5  # half-size views work nearly as well, at a quarter of the cost
HIDDEN_DIM = 2048


class RotationPredictionLoss(LossTerm):
    config_class = GeometryConfig

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        self.loss_weights = {"turn": self.config.turn_weight}
        self.head = context.wrap_head(build_mlp(context.feature_dim, HIDDEN_DIM, ROTATION_COUNT))

    @classmethod
    def get_view_groups(cls, config: GeometryConfig) -> list[ViewGroup]:
        return [ViewGroup(ROTATED, VIEW_COUNT, VIEW_SCALE, is_projected=False, is_rotated=True)]

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        logits = self.head(outputs.student[ROTATED].features)
        assert outputs.augmentation.rotations is not None
        return {"turn": F.cross_entropy(logits.flatten(0, 1), outputs.augmentation.rotations.flatten())}
