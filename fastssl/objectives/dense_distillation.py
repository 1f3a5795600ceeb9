"""Dense distillation: at each position of a view, predict a frozen teacher's feature at that point of the image."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.schema import DenseConfig
from fastssl.objectives.base import GLOBAL, MIXED, WARPED, ForwardOutputs, LossContext, LossTerm
from fastssl_pipelines.views.correspondence import map_cell_centers, sample_grids

HEAD_INIT_STD = 0.003  # the loss ignores the scale of the head, so small weights adapt in fewer steps


def sample_targets(grids: Tensor, outputs: ForwardOutputs, group: str) -> Tensor:
    """Return unit targets [views, N, H, W, C] for the feature maps of `group`, from the teacher's `grids`.

    A mixed view's targets are mixed with the weights of its pixels. Where a warped view is black, they are zero.
    """
    view_count, _, _, *shape = outputs.get_feature_map(group).shape
    matrices = outputs.get_view_matrices(group)[:view_count]
    targets = F.normalize(sample_grids(grids, map_cell_centers(matrices, shape)[0]), dim=-1)
    if group == WARPED:
        is_visible = outputs.map_positions(matrices, outputs.get_view_matrices(GLOBAL)[:view_count], shape)[1]
        return targets * is_visible[..., None]
    if group == MIXED and (mixing := outputs.augmentation.mixing):
        return mixing.mix_dense_targets(targets)
    return targets


class DenseDistillationLoss(LossTerm):
    config_class = DenseConfig
    required_inputs = ("view_matrix",)
    requires_feature_map = True

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        self.heads = nn.ModuleDict()
        for name, grid_dim in context.teacher_grid_dims.items():
            # The head is linear and rescales no channel, so the teacher's components become the directions of highest
            # variance in the feature map. Those are the ones that a probe finds from few masks.
            head = nn.Linear(context.feature_map_dim, grid_dim, bias=False)
            nn.init.normal_(head.weight, std=HEAD_INIT_STD)
            self.heads[name] = context.wrap_head(head)
        self.loss_weights = {f"{name}_dense": self.config.dense_weight / len(self.heads) for name in self.heads}

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        """Return, for each teacher, the mean squared distance between centred unit predictions and targets."""
        losses = {}
        for name, head in self.heads.items():
            distances = []
            for group in outputs.student:
                grids = outputs.teachers[name].feature_map
                assert grids is not None
                targets = sample_targets(grids, outputs, group).flatten(1, 3)
                features = outputs.get_feature_map(group).movedim(2, -1).flatten(1, 3)
                predictions = head(features)
                center = self.distributed.all_gather(predictions.mean(1, keepdim=True)).mean(1, keepdim=True)
                predictions = F.normalize(predictions - center, dim=-1)
                distances.append(2 * (targets.norm(dim=-1) - (predictions * targets).sum(-1)).mean(1))
            losses[f"{name}_dense"] = torch.cat(distances).mean()
        return losses
