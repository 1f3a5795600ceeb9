"""A backbone's feature map, computed in the same pass as its pooled features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.models.backbones import run_on_blank_images
from fastssl.models.convnets import MultiLayerPooling
from fastssl.models.pretrained import get_pooling_dims
from fastssl.models.transformers_backbone import TransformersBackbone
from fastssl.runtime.torch_internals import has_hooks
from fastssl_pipelines.utils.errors import UsageError

UNNORMALIZED_MODULES = ("timm.models.hiera", "timm.models.hieradet_sam2")  # these reject `norm=True`


class BackboneOutput(NamedTuple):
    pooled: Tensor  # [N, D]
    feature_map: Tensor  # [N, C, H, W], over the whole input


def resize_feature_map(feature_map: Tensor, shape: Sequence[int]) -> Tensor:
    """Resample [N, C, H, W] bilinearly to the height and width `shape`."""
    return F.interpolate(feature_map, shape, mode="bilinear").to(feature_map.dtype)


def _is_timm_model(backbone: nn.Module) -> bool:
    """A subclass with its own `forward` is excluded, since `forward_intermediates` would bypass that."""
    return hasattr(backbone, "forward_intermediates") and type(backbone).forward.__module__.startswith("timm.")


def has_feature_map(backbone: nn.Module) -> bool:
    """Whether `DenseBackbone` supports `backbone`."""
    ends_in_pooling = [*map(type, backbone.children())][-2:] == [nn.AdaptiveAvgPool2d, nn.Flatten]
    is_sequential = type(backbone) is nn.Sequential and ends_in_pooling
    is_timm_model = _is_timm_model(backbone) and not get_pooling_dims(backbone)
    extracts_features = isinstance(backbone, MultiLayerPooling | TransformersBackbone | MultiStagePooling)
    return (is_sequential or is_timm_model or extracts_features) and not has_hooks(backbone)


def _count_merged_stages(backbone: Any, max_count: int) -> int:
    """Return the number of different strides among the last `max_count` stages of a timm model, and at least 1."""
    strides = [stage["reduction"] for stage in getattr(backbone, "feature_info", ())]
    return len(set(strides[-max_count:])) or 1


def _extract_stages(backbone: Any, images: Tensor, stage_count: int) -> tuple[Tensor, list[Tensor]]:
    """Return the pooled features, and the outputs [N, C, H, W] of up to the last `stage_count` stages."""
    if _is_timm_model(backbone):
        norm = type(backbone).__module__ not in UNNORMALIZED_MODULES
        indices = _count_merged_stages(backbone, stage_count)
        features, stages = backbone.forward_intermediates(images, indices=indices, norm=norm)
        return backbone.forward_head(features), stages
    pooled, stages = backbone.extract_features(images)
    return pooled, stages[-stage_count:]


class MultiStagePooling(nn.Module):
    """Maps images to [N, D]: a hierarchical model's pooled features, then the means of the two stages before its last.

    The last stage is specialised to the pretraining classes, so the earlier ones often transfer better.
    """

    stage_count = 3

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def extract_features(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        pooled, stages = _extract_stages(self.backbone, images, self.stage_count)
        means = [stage.mean((2, 3), dtype=torch.float32) for stage in stages[:-1]]
        return torch.cat([pooled.flatten(1).float(), *means], 1), stages

    def forward(self, images: Tensor) -> Tensor:
        return self.extract_features(images)[0]


def add_stage_pooling(backbone: nn.Module) -> nn.Module:
    """Return `backbone` in a `MultiStagePooling` if it is a hierarchical model of timm or transformers."""
    if not has_feature_map(backbone):
        return backbone
    if isinstance(backbone, TransformersBackbone):
        return MultiStagePooling(backbone) if backbone.is_hierarchical else backbone
    return (
        MultiStagePooling(backbone) if _count_merged_stages(backbone, MultiStagePooling.stage_count) > 1 else backbone
    )


class DenseBackbone(nn.Module):
    """Maps images [N, C, S, S] to a `BackboneOutput`, whose `pooled` equals `backbone(images)`.

    The feature map of a ViT is its patch tokens after the final norm. That of a hierarchical model is its last
    two stages, concatenated at the resolution of the first: for ResNet-18, 256 + 512 channels at stride 16.
    That of `convnet6` concatenates the blocks that it pools.

    Args:
        backbone: A timm model with `forward_intermediates`, a model of transformers, `convnet6`, or an
            `nn.Sequential` that ends in `AdaptiveAvgPool2d` and `Flatten`, as `convnet` does.
    """

    max_stage_count = 2

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        if not has_feature_map(backbone):
            name = type(backbone).__name__
            raise UsageError(f"{name} has no feature map: use a convnet or a timm model with forward_intermediates")
        self.backbone = backbone
        self.stage_count = _count_merged_stages(backbone, self.max_stage_count)

    def merge_stages(self, stages: Sequence[Tensor]) -> Tensor:
        """Concatenate one or two feature maps at the resolution of the first."""
        if len(stages) == 1:
            return stages[0]
        return torch.cat([stages[0], resize_feature_map(stages[1], stages[0].shape[2:])], 1)

    def forward(self, images: Tensor) -> BackboneOutput:
        if _is_timm_model(self.backbone) or isinstance(self.backbone, TransformersBackbone | MultiStagePooling):
            pooled, stages = _extract_stages(self.backbone, images, self.max_stage_count)
            return BackboneOutput(pooled, self.merge_stages(stages))
        if isinstance(self.backbone, MultiLayerPooling):
            pooled, feature_maps = self.backbone.extract_features(images)
            return BackboneOutput(pooled, torch.cat(feature_maps, 1))
        *blocks, pool, flatten = self.backbone
        feature_map = images
        for block in blocks:
            feature_map = block(feature_map)
        return BackboneOutput(flatten(pool(feature_map)), feature_map)


class LocalFeatureBackbone(DenseBackbone):
    """Like `DenseBackbone`, but a hierarchical model gives the two stages before its last, which resolve small defects.

    Each is averaged over 3 x 3 positions and L2-normalised, so that both have the same weight in a distance.
    """

    max_stage_count = 3

    def merge_stages(self, stages: Sequence[Tensor]) -> Tensor:
        if len(stages) == 1:
            return stages[0]
        averages = (F.avg_pool2d(stage.float(), 3, 1, 1, count_include_pad=False) for stage in stages[:2])
        return super().merge_stages([F.normalize(average) for average in averages])


def infer_feature_map_shape(backbone: nn.Module, image_size: int, in_channels: int = 3) -> tuple[int, ...]:
    """Return the (C, H, W) of the feature map of one image, or () if `backbone` has none."""
    if not has_feature_map(backbone):
        return ()
    return tuple(run_on_blank_images(DenseBackbone(backbone), image_size, in_channels).feature_map.shape[1:])
