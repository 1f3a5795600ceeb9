"""LeJEPA (Balestriero and LeCun, 2025): invariance to the mean of the global views, regularised by SIGReg.

SIGReg tests whether embeddings are an isotropic Gaussian, by the Epps-Pulley statistic of random 1-D projections.
This module uses only the interface that `fastssl` exports for custom losses.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastssl.config.schema import MethodConfig
from fastssl.objectives.base import ForwardOutputs, LossContext, LossTerm, ViewGroup


class LeJepaLoss(LossTerm):
    direction_count = 256
    # The trapezoidal rule covers [0, max_frequency], because the integrand is even.
    frequency_count = 17
    max_frequency = 3.0
    directions: Tensor

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        self.loss_weights = {"invariance": 1 - self.config.sigreg_weight, "sigreg": self.config.sigreg_weight}
        self.register_buffer("directions", torch.zeros(context.projection_dim, self.direction_count), persistent=False)

    @classmethod
    def get_view_groups(cls, config: MethodConfig) -> list[ViewGroup]:
        group = ViewGroup("local", config.local_crops, config.local_scale, config.local_area)
        return [group] if config.local_crops else []

    def prepare_step(self, progress: float, generator: torch.Generator) -> None:
        directions = torch.randn(self.directions.shape, generator=generator, pin_memory=self.directions.is_cuda)
        self.directions.copy_(directions, non_blocking=True)

    def compute_epps_pulley(self, samples: Tensor) -> Tensor:
        """Return the statistic [views, directions] of all ranks' `samples` [views, N, directions].

        It is N times the integral of |empirical - expected|^2 * expected over the frequency t. These are characteristic
        functions, and that of the standard normal distribution is exp(-t^2 / 2).
        """
        frequencies = torch.linspace(0, self.max_frequency, self.frequency_count, device=samples.device)
        expected = (-frequencies.square() / 2).exp()
        phases = samples[..., None] * frequencies
        real, imaginary = self.all_reduce_mean(torch.stack([phases.cos().mean(1), phases.sin().mean(1)]))
        integral = 2 * torch.trapezoid(((real - expected).square() + imaginary.square()) * expected, frequencies)
        return samples.shape[1] * self.distributed.world_size * integral

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        groups = [outputs.student[name].projections.float() for name in ("global", "local") if name in outputs.student]
        embeddings = torch.cat(groups)
        return {
            "invariance": (embeddings - groups[0].mean(0)).square().mean(),
            "sigreg": self.compute_epps_pulley(embeddings @ F.normalize(self.directions, dim=0)).mean(),
        }
