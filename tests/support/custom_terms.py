"""Custom loss terms that worker processes can import."""

import torch
from torch import nn
from torch.nn import functional as F

import fastssl


class Alignment(fastssl.LossTerm):
    """Has a plain head, a random input for each step, and statistics of the global batch."""

    noise_std = 0.1

    def __init__(self, context):
        super().__init__(context)
        self.head = nn.Linear(context.projection_dim, 4)
        self.register_buffer("noise", torch.zeros(4))

    def prepare_step(self, progress, generator):
        self.noise.copy_(self.noise_std * (1 - progress) * torch.randn(4, generator=generator))

    def forward(self, outputs):
        first, second = self.head(outputs.student["global"].projections[:2])
        center, std = self.all_reduce_mean(first.mean(0)), self.all_gather(first, 0).std(0)
        return F.mse_loss((first - center) / std + self.noise, second)


class DenseAlignment(fastssl.LossTerm):
    """Has a wrapped head, a warped view, feature maps and EMA targets."""

    warp = "homography"
    requires_ema_targets = True
    requires_feature_map = True
    required_inputs = ("view_matrix",)

    def __init__(self, context):
        super().__init__(context)
        dim = context.projection_dim
        self.predictor = context.wrap_head(nn.Sequential(nn.BatchNorm1d(dim), nn.Linear(dim, dim)))

    def forward(self, outputs):
        original, warped = (outputs.get_feature_map(group)[0] for group in ("global", "warped"))
        matrices = [outputs.get_view_matrices(group)[0] for group in ("warped", "global")]
        grid, is_visible = outputs.map_positions(*matrices, warped.shape[2:])
        distances = (F.grid_sample(original.detach(), grid, align_corners=False) - warped).square().mean(1)
        predictions = self.predictor(outputs.student["global"].projections)
        return {
            "dense": (distances * is_visible).mean(),
            "prediction": F.mse_loss(predictions, outputs.get_ema_targets().features.mean(0).flip(0)),
        }
