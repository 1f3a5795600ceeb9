"""SimCLR (Chen et al., 2020): contrast an image's other view with all views of the global batch."""

from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.schema import MethodConfig
from fastssl.objectives.base import GLOBAL, ForwardOutputs, LossTerm


def compute_nt_xent_loss(queries: Tensor, keys: Tensor, sample_offset: int, temperature: float) -> Tensor:
    """Return the NT-Xent loss of unit vectors [2, N, D], which start at `sample_offset` of all ranks' `keys`."""
    indices = torch.arange(sample_offset, sample_offset + queries.shape[1], device=queries.device)
    self_indices = torch.cat([indices, indices + keys.shape[1]])
    positive_indices = torch.cat([indices + keys.shape[1], indices])
    logits = queries.flatten(0, 1) @ keys.flatten(0, 1).T / temperature
    return F.cross_entropy(logits.scatter(1, self_indices[:, None], -torch.inf), positive_indices)


class SimClrLoss(LossTerm):
    @classmethod
    def build_projector(cls, config: MethodConfig, feature_dim: int) -> nn.Module:
        if config.hidden:
            return super().build_projector(config, feature_dim)
        return nn.Sequential(nn.BatchNorm1d(feature_dim, affine=False))

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        queries = F.normalize(outputs.student[GLOBAL].projections.float(), dim=-1)
        sample_offset = self.distributed.rank * queries.shape[1]
        keys = self.distributed.all_gather(queries)
        pairs = (slice(i, j + 1, j - i) for i, j in combinations(range(len(queries)), 2))
        losses = [
            compute_nt_xent_loss(queries[pair], keys[pair], sample_offset, self.config.temperature) for pair in pairs
        ]
        return {"simclr": torch.stack(losses).mean()}
