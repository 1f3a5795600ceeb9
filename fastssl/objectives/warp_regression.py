"""Warp regression: predict a warp's parameters from the student's outputs for a view and its warped copy."""

import math

import torch
from torch import Tensor, nn

from fastssl.config.schema import GeometryConfig
from fastssl.models.heads import build_mlp
from fastssl.objectives.base import GLOBAL, WARPED, ForwardOutputs, LossContext, LossTerm, ViewGroup

HIDDEN_DIM = 512  # unspecified in the paper; this is its projector's


def compute_log_cosh(errors: Tensor) -> Tensor:
    return (torch.logaddexp(errors, -errors) - math.log(2)).mean()


class WarpRegressionLoss(LossTerm):
    config_class = GeometryConfig
    config: GeometryConfig

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        config = self.config
        assert config.warp_config
        self.loss_weights = {"geo": config.geo_weight}
        embedding_dim = context.projection_dim if config.geo_input == "projector" else context.feature_dim
        input_dim = 2 * embedding_dim if config.geo_combine == "concat" else embedding_dim
        head_count = 0 if config.geo_target == "invariant" else config.geo_modules
        heads = (build_mlp(input_dim, HIDDEN_DIM, len(config.warp_config.parameter_names)) for _ in range(head_count))
        self.heads = nn.ModuleList(context.wrap_head(head) for head in heads)

    @classmethod
    def get_view_groups(cls, config: GeometryConfig) -> list[ViewGroup]:
        is_projected = config.geo_input == "projector"
        return [ViewGroup(WARPED, config.geo_modules, warp=config.warp_config, is_projected=is_projected)]

    def _predict_warp(self, outputs: ForwardOutputs, view: int) -> Tensor:
        """Return the predicted warp parameters of `view` or, without heads, the change in its embedding."""
        field = "projections" if self.config.geo_input == "projector" else "features"
        original, warped = (getattr(outputs.student[name], field)[view] for name in (GLOBAL, WARPED))
        inputs = torch.cat([original, warped], 1) if self.config.geo_combine == "concat" else original - warped
        return self.heads[view](inputs[None])[0] if self.heads else inputs.float()

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        loss = outputs.augmentation.warp_params.new_zeros(())
        for view in range(self.config.geo_modules):
            predictions = self._predict_warp(outputs, view)
            errors = predictions - outputs.augmentation.warp_params[view] if self.heads else predictions
            loss = loss + (errors.square().mean() if self.config.geo_loss == "mse" else compute_log_cosh(errors))
        return {"geo": loss}

    def collect_report_data(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        if not self.heads:
            return {}
        return {"warp_true": outputs.augmentation.warp_params[0], "warp_guess": self._predict_warp(outputs, 0)}
