"""Distillation: from each view, predict a frozen teacher's features of the whole, unaugmented image."""

from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.schema import MethodConfig, TeacherConfig
from fastssl.models.heads import build_mlp
from fastssl.objectives.base import EncoderOutput, ForwardOutputs, LossContext, LossTerm, TeacherOutput
from fastssl.objectives.teachers import Teacher
from fastssl_pipelines.views.renderer import pin_if_cuda

CENTERING_SAMPLE_COUNT = 20_000


class TeacherCache(Protocol):
    """A frozen teacher's outputs for every image of a split. They are computed on first use."""

    feature_dim: int
    grid_shape: tuple[int, ...]

    def get_features(self, split: str) -> np.ndarray: ...

    def get_grids(self) -> np.ndarray: ...


class FrozenTeacher(Teacher):
    """Copies each batch's rows of `cache` to static device buffers. Its centre is the mean over `train_indices`."""

    def __init__(self, cache: TeacherCache, train_indices: np.ndarray, batch_size: int, device: torch.device) -> None:
        self.cache, self.train_indices, self.device = cache, train_indices, device
        self.feature_dim, self.grid_shape = cache.feature_dim, cache.grid_shape
        self.batch_features = torch.zeros(batch_size, self.feature_dim, dtype=torch.float16, device=device)
        self.batch_grids = torch.zeros(batch_size, *self.grid_shape, dtype=torch.int8, device=device)
        self.center = torch.zeros(self.feature_dim, device=device)  # `cache` is not read before the first step

    @cached_property
    def mean_features(self) -> Tensor:
        features = self.cache.get_features("train")[self.train_indices[:CENTERING_SAMPLE_COUNT]]
        return torch.from_numpy(features.mean(0, np.float32)).to(self.device)

    def _copy_rows(self, rows: np.ndarray, buffer: Tensor) -> None:
        buffer.copy_(pin_if_cuda(torch.from_numpy(rows), self.device), non_blocking=True)

    def prepare_step(self, step: int, cosine_factor: float, sample_indices: np.ndarray) -> None:
        self.center = self.mean_features
        self._copy_rows(self.cache.get_features("train")[sample_indices], self.batch_features)
        if self.grid_shape:
            self._copy_rows(self.cache.get_grids()[sample_indices], self.batch_grids)

    def compute_targets(self, results: list[EncoderOutput]) -> TeacherOutput:
        grids = self.batch_grids.movedim(-1, 1).float() if self.grid_shape else None
        return TeacherOutput(F.normalize(self.batch_features - self.center), grids)


class DistillationLoss(LossTerm):
    config_class = TeacherConfig

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        self.heads = nn.ModuleDict()
        for name, teacher_dim in context.teacher_dims.items():
            head = build_mlp(context.feature_dim, self.config.teacher_hidden, teacher_dim)
            self.heads[name] = context.wrap_head(head)
        self.loss_weights = dict.fromkeys(self.heads, self.config.teacher_weight / len(self.heads))

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        """Return, for each teacher, the mean squared distance between unit predictions and targets."""
        features = outputs.concatenate_global_views().features
        losses = {}
        for name, head in self.heads.items():
            predictions = F.normalize(head(features), dim=-1)
            targets = outputs.mix_targets(outputs.teachers[name].features[None])
            losses[name] = 2 - 2 * (predictions * targets).sum(-1).mean()
        return losses


class DistillationOnly(LossTerm):
    """`--method none`: no projector and no loss besides the auxiliary terms."""

    @classmethod
    def build_projector(cls, config: MethodConfig, feature_dim: int) -> nn.Module:
        return nn.Identity()

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        return {}
