"""VICReg (Bardes et al., 2022): invariance between two views, with variance and covariance regularisation."""

from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.schema import MethodConfig
from fastssl.models.heads import build_mlp
from fastssl.objectives.base import GLOBAL, ForwardOutputs, LossContext, LossTerm

VARIANCE_EPSILON = 1e-4  # as in the paper


def compute_variance_loss(centered: Tensor) -> Tensor:
    """Return the hinge loss on standard deviations below 1, for embeddings [views, N, D]."""
    return F.relu(1 - (centered.var(1) + VARIANCE_EPSILON).sqrt()).mean()


def compute_covariance_loss(centered: Tensor) -> Tensor:
    """Return the sum over views of the squared off-diagonal covariances, divided by D."""
    _, batch_size, dim = centered.shape
    # X X' and X' X have the same sum of squares, so compute the smaller one.
    products = centered @ centered.mT if batch_size < dim else centered.mT @ centered
    diagonal = centered.square().sum(1)
    return (products.square().sum() - diagonal.square().sum()) / ((batch_size - 1) ** 2 * dim)


class VicRegLoss(LossTerm):
    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        self.loss_weights = dict(zip(("invariance", "variance", "covariance"), self.config.vicreg_weights, strict=True))

    @classmethod
    def build_projector(cls, config: MethodConfig, feature_dim: int) -> nn.Module:
        # All three losses would cancel a last bias.
        return build_mlp(feature_dim, config.hidden, config.projection, layer_count=3, last_bias=False)

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        embeddings = outputs.student[GLOBAL].projections.float()
        global_batch = self.distributed.all_gather(embeddings)
        centered = global_batch - global_batch.mean(1, keepdim=True)
        return {
            "invariance": F.mse_loss(embeddings[0], embeddings[1]),
            "variance": compute_variance_loss(centered),
            "covariance": compute_covariance_loss(centered),
        }
