"""Backbones that the user passes as an `nn.Module`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastssl.config.backbone_spec import BackboneSpec
from fastssl.models.backbones import infer_feature_dim
from fastssl.models.transformers_backbone import (
    TransformersBackbone,
    build_transformers_backbone,
    get_transformers_config,
    wrap_if_transformers,
)


class _ViewAsReshapeMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_shape_view = function is Tensor.view and not isinstance(args[-1], torch.dtype)
        return (Tensor.reshape if is_shape_view else function)(*args, **(kwargs or {}))


def _allow_channels_last(module: nn.Module) -> None:
    """Run `Tensor.view` as `reshape`, because code such as `x.view(len(x), -1)` fails on channels-last tensors."""
    original_class = type(module)

    def forward(self: nn.Module, images: Tensor) -> Tensor:
        with _ViewAsReshapeMode():
            return original_class.forward(self, images)

    module.__class__ = type(original_class.__name__, (original_class,), {"forward": forward})


def make_module_spec(name: str, module: nn.Module, in_channels: int, patch_size: int = 1) -> BackboneSpec:
    """Describe `module`. A model of transformers with unmodified layers records its config, which `export` needs."""
    spec = BackboneSpec(name=name, patch=patch_size, bands=in_channels)
    if isinstance(module, TransformersBackbone):
        config = get_transformers_config(module)
        with torch.device("meta"):
            rebuilt = build_transformers_backbone(config, in_channels)
        actual, expected = ({key: value.shape for key, value in net.state_dict().items()} for net in (module, rebuilt))
        spec.transformers_config = config if actual == expected else None
    return spec


def prepare_custom_backbone(module: nn.Module, image_size: int, in_channels: int) -> nn.Module:
    """Return a float32 CPU copy in training mode. If only some layers are in eval mode, they stay in it."""
    module = copy.deepcopy(wrap_if_transformers(module)).to("cpu", torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if not module.training:
        module.train()
    try:
        infer_feature_dim(module, image_size, in_channels)
    except RuntimeError:
        _allow_channels_last(module)
    return module
