"""The heads of fine-tuned models. Each starts as a linear probe on the backbone's output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.task_spec import TaskSpec
from fastssl.models.backbones import infer_feature_dim, run_on_blank_images
from fastssl.models.dense_features import DenseBackbone, MultiStagePooling, add_stage_pooling, resize_feature_map
from fastssl.models.transformers_backbone import TransformersBackbone

DECODER_DIM, DETAIL_DIM = 64, 16  # at strides 4 and 2
NORM_GROUP_COUNT = 8


class PyramidBackbone(DenseBackbone):
    """Maps images to their pooled features, followed by a pyramid: the images, any early stages and the feature map."""

    max_stage_count = 4

    def __init__(self, backbone: Any) -> None:
        super().__init__(backbone)
        is_transformers_model = isinstance(backbone, TransformersBackbone)
        self.merged_count = (
            DenseBackbone.max_stage_count if is_transformers_model else DenseBackbone(backbone).stage_count
        )

    def merge_stages(self, stages: Sequence[Tensor]) -> Any:
        return [*stages[: -self.merged_count], super().merge_stages(stages[-self.merged_count :])]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        pooled, levels = super().forward(images)
        return pooled, images, *(levels if isinstance(levels, list) else [levels])


class _StageListBackbone(DenseBackbone):
    max_stage_count = MultiStagePooling.stage_count

    def merge_stages(self, stages: Sequence[Tensor]) -> Any:
        return stages


class ClassificationHead(nn.Linear):
    """Maps the output of `add_stage_pooling`, whose parts have `stage_dims`, to logits [N, K]."""

    mean: Tensor
    scales: Tensor

    def __init__(self, stage_dims: Sequence[int], class_count: int) -> None:
        super().__init__(sum(stage_dims), class_count)
        self.stage_dims = list(stage_dims)
        self.register_buffer("mean", torch.zeros(self.in_features))
        self.register_buffer("scales", torch.ones(self.in_features))

    def fit_normalization(self, features: Tensor) -> None:
        """Centre `features` [N, D], and scale each stage to the total variance of the first part."""
        self.mean.copy_(features.mean(0))
        norms = [part.norm() for part in (features - self.mean).split(self.stage_dims, 1)]
        for scales, norm in zip(self.scales.split(self.stage_dims), norms, strict=True):
            scales.fill_(norms[0] / norm if norms[0] and norm else 1)

    def normalize_features(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scales

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.normalize_features(features))


class StageNormalization(nn.Module):
    """Scales each part of the output of `add_stage_pooling` to unit length, so that a cosine weights them equally."""

    def __init__(self, stage_dims: Sequence[int]) -> None:
        super().__init__()
        self.stage_dims = list(stage_dims)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([F.normalize(part) for part in features.flatten(1).split(self.stage_dims, 1)], 1)


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - stride + 1) // 2, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(NORM_GROUP_COUNT, out_channels), nn.ReLU())


def _add_resized(level: Tensor, coarser_level: Tensor) -> Tensor:
    return level + resize_feature_map(coarser_level, level.shape[2:])


class SegmentationHead(nn.Module):
    """Maps a pyramid to logits [N, K, S, S]: a frozen linear `probe` on the feature map, plus a decoder's residuals.

    The residuals, at strides 4 and 2, are initially zero. The top-down decoder also reads the images, since a ViT has
    no stage of a low stride.
    """

    def __init__(self, pyramid_dims: Sequence[int], class_count: int) -> None:
        super().__init__()
        image_dim, *stage_dims = pyramid_dims
        self.probe = nn.Conv2d(stage_dims[-1], class_count, 1).requires_grad_(False)
        self.stem = nn.ModuleList(
            [_build_conv_block(image_dim, DETAIL_DIM, 4, 2), _build_conv_block(DETAIL_DIM, DECODER_DIM, 4, 2)]
        )
        self.laterals = nn.ModuleList(_build_conv_block(dim, DECODER_DIM, 1) for dim in stage_dims)
        self.blocks = nn.ModuleList(_build_conv_block(DECODER_DIM, DECODER_DIM, 3) for _ in range(2))
        self.reduction = nn.Conv2d(DECODER_DIM, DETAIL_DIM, 1, bias=False)
        self.detail_block = _build_conv_block(DETAIL_DIM, DETAIL_DIM, 3)
        self.residuals = nn.ModuleList(nn.Conv2d(dim, class_count, 1, bias=False) for dim in (DECODER_DIM, DETAIL_DIM))
        for weight in self.residuals.parameters():
            nn.init.zeros_(weight)

    def forward(self, pyramid: Sequence[Tensor]) -> Tensor:
        images, *stages = pyramid
        *early_levels, features = (lateral(stage) for lateral, stage in zip(self.laterals, stages, strict=True))
        details = self.stem[0](images)
        for level in (*reversed(early_levels), self.stem[1](details)):
            features = _add_resized(level, features)
        for block in self.blocks:
            features = block(features)
        details = self.detail_block(_add_resized(details, self.reduction(features)))
        logits = self.probe(stages[-1]).float()
        for residual, level in zip(self.residuals, (features, details), strict=True):
            logits = _add_resized(residual(level).float(), logits)
        return F.interpolate(logits, images.shape[2:], mode="bilinear")


def _infer_stage_dims(backbone: nn.Module, image_size: int, channel_count: int) -> list[int]:
    pooled_dim = infer_feature_dim(backbone, image_size, channel_count)
    if add_stage_pooling(backbone) is backbone:
        return [pooled_dim]
    _, stages = run_on_blank_images(_StageListBackbone(backbone), image_size, channel_count)
    return [pooled_dim, *(stage.shape[1] for stage in stages[:-1])]


def build_task_head(task: TaskSpec, backbone: nn.Module, image_size: int, channel_count: int) -> nn.Module:
    """Return an untrained head for `backbone`, which is on the CPU."""
    if not task.is_segmentation:
        return ClassificationHead(_infer_stage_dims(backbone, image_size, channel_count), len(task.class_names))
    _, *pyramid = run_on_blank_images(PyramidBackbone(backbone), image_size, channel_count)
    return SegmentationHead([level.shape[1] for level in pyramid], len(task.class_names))


class TaskNetwork(nn.Module):
    """Maps normalised images [N, C, S, S] to logits [N, K], or for segmentation [N, K, S, S]."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.is_segmentation = isinstance(head, SegmentationHead)
        self.backbone = PyramidBackbone(backbone) if self.is_segmentation else add_stage_pooling(backbone)
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.backbone(images)
        return self.head(outputs[1:] if self.is_segmentation else torch.flatten(outputs, 1))
