"""The losses of `finetune`. Their heads and buffers are fitted to frozen features before the first step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.schema import MethodConfig
from fastssl.objectives.base import GLOBAL, ForwardOutputs, LossContext, LossTerm
from fastssl_pipelines.storage.masks import IGNORE_INDEX

PSEUDO_LABEL_TEMPERATURE = 0.5


class SupervisedLoss(LossTerm):
    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        assert context.task_head is not None
        self.head: Any = context.task_head
        self.dtype = context.execution.dtype

    @classmethod
    def build_projector(cls, config: MethodConfig, feature_dim: int) -> nn.Module:
        return nn.Identity()


class ClassificationLoss(SupervisedLoss):
    """Cross-entropy, which is binary for multi-hot targets. Probes on the teachers label the unlabelled images."""

    required_inputs = ("target",)
    pseudo_label_weight: Tensor

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        probes = {name: nn.Linear(dim, self.head.out_features) for name, dim in context.teacher_dims.items()}
        self.teacher_probes = nn.ModuleDict(probes).requires_grad_(False)
        self.register_buffer("pseudo_label_weight", torch.ones(()), persistent=bool(probes))

    def _compute_teacher_logits(self, outputs: ForwardOutputs) -> Tensor:
        logits = [probe(outputs.teachers[name].features) for name, probe in self.teacher_probes.items()]
        return torch.stack(logits).mean(0) / PSEUDO_LABEL_TEMPERATURE

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        logits, targets = self.head(outputs.student[GLOBAL].features[0].float()), outputs.inputs["target"]
        is_multi_label, targets = targets.ndim == 2, targets.view(len(targets), -1)
        is_labeled = targets[:, :1] >= 0
        labels = targets.float() if is_multi_label else torch.zeros_like(logits).scatter_(1, targets.clamp_min(0), 1)
        if self.teacher_probes:
            teacher_logits = self._compute_teacher_logits(outputs)
            labels = labels.where(is_labeled, teacher_logits.sigmoid() if is_multi_label else teacher_logits.softmax(1))
        if is_multi_label:
            losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)
        else:
            losses = F.cross_entropy(logits, labels, reduction="none")
        return {"classification": losses.where(is_labeled[:, 0], self.pseudo_label_weight * losses).mean()}


class SegmentationLoss(SupervisedLoss):
    """Cross-entropy of each pixel, with the class weights of the linear probe."""

    required_inputs = ("mask",)
    requires_feature_map = True
    class_weights: Tensor

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        self.head.to(memory_format=torch.channels_last)
        self.register_buffer("class_weights", torch.ones(self.head.probe.out_channels))

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        masks, pyramid = outputs.inputs[f"{GLOBAL}_mask"][0], outputs.student[GLOBAL].pyramid
        assert pyramid is not None
        with torch.autocast("cuda" if masks.is_cuda else "cpu", self.dtype, self.dtype != torch.float32, False):
            logits = self.head([level[0] for level in pyramid])
        # The mean includes ignored pixels, so that it is independent of how ranks divide the batch.
        losses = F.cross_entropy(logits.float(), masks, self.class_weights, ignore_index=IGNORE_INDEX, reduction="none")
        return {"segmentation": losses.mean()}
