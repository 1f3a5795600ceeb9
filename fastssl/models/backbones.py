"""Builds backbones by name. A backbone maps images [N, C, S, S] to globally pooled features [N, D]."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fastssl.config.backbone_spec import TRANSFORMERS_PREFIX, BackboneSpec
from fastssl.config.schema import BackboneConfig
from fastssl.config.train_config import MAX_SMALL_IMAGE_SIZE
from fastssl.models import convnets, pretrained, transformers_backbone
from fastssl.models.convnets import CONVNETS
from fastssl.runtime.lazy_imports import timm
from fastssl_pipelines.utils.errors import UsageError, format_suggestion

# The arguments with which timm's transformers accept sizes other than `img_size`.
DYNAMIC_SIZE_ARGUMENTS = {"dynamic_img_size": True, "strict_img_size": False}
SIZE_ARGUMENTS = {"img_size", *DYNAMIC_SIZE_ARGUMENTS}


def _apply_small_stem(model: Any, padding: int) -> list[str]:
    """Replace a ResNet's stem by the CIFAR one. Returns the equivalent source lines, which `export` prints."""
    if isinstance(conv := model.conv1, nn.Conv2d):
        model.conv1 = nn.Conv2d(conv.in_channels, conv.out_channels, 3, padding=padding, bias=False)
        conv_code = f"model.conv1 = nn.Conv2d({conv.in_channels}, {conv.out_channels}, 3, {padding=}, bias=False)"
    else:
        conv[0].stride = (1, 1)
        conv_code = "model.conv1[0].stride = (1, 1)"
    model.maxpool = nn.Identity()
    return [conv_code, "model.maxpool = nn.Identity()"]


def is_resnet(name: str) -> bool:
    return (
        name not in CONVNETS and timm.is_model(name) and timm.model_entrypoint(name).__module__ == "timm.models.resnet"
    )


@cache
def _build_meta_model(name: str) -> nn.Module:
    if name.startswith(TRANSFORMERS_PREFIX):
        raise UsageError(f"--backbone {name} needs its model as --init: pass hf-hub:OWNER/NAME or local-dir:DIRECTORY")
    if not timm.is_model(name):
        hint = format_suggestion(name, [*CONVNETS, *timm.list_models()]) or ": see timm.list_models()"
        raise UsageError(f"timm has no model {name!r}{hint}")
    with torch.device("meta"):
        return timm.create_model(name)


def get_patch_size(backbone: BackboneSpec | nn.Module, in_channels: int = 3) -> int:
    """Return the first layer's patch size, or 1. A backbone ignores pixels that do not fill a patch."""
    if isinstance(spec := backbone, BackboneSpec):
        if spec.name in CONVNETS or is_resnet(spec.name):
            return 1
        if spec.is_transformers_model or _remove_size_arguments(spec.arguments):
            with torch.device("meta"):
                return get_patch_size(build_backbone(spec), spec.bands)
        return get_patch_size(_build_meta_model(spec.name))
    assert isinstance(backbone, nn.Module)
    conv = next((layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    if conv is None or conv.in_channels != in_channels or conv.padding not in ((0, 0), "valid"):
        return 1
    return conv.stride[0] if conv.kernel_size[0] % conv.stride[0] == 0 else 1


def has_small_stem(config: BackboneConfig, architecture: BackboneSpec, size: int) -> bool:
    """Resolve --stem. With `auto`, initial weights keep their stem."""
    if config.stem != "auto" or not is_resnet(architecture.name):
        return config.stem == "small"
    return architecture.small_stem if config.init else size <= MAX_SMALL_IMAGE_SIZE


def get_timm_config(name: str) -> "timm.models.PretrainedCfg | None":
    """Return the config of the pretrained weights that `name` selects, or None if it is not a timm architecture."""
    try:
        return timm.get_pretrained_cfg(name) if name not in CONVNETS and timm.is_model(name) else None
    except RuntimeError:
        raise UsageError(f"timm has no model {name!r}: remove its tag, or see timm.list_pretrained()") from None


def get_fixed_size(name: str) -> int | None:
    """Return the default input size of a timm architecture whose parameters depend on it, and else None."""
    config = get_timm_config(name)
    return config.input_size[-1] if config and config.fixed_input_size else None


def _remove_size_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in SIZE_ARGUMENTS}


def is_same_network(first: BackboneSpec, second: BackboneSpec) -> bool:
    """Whether the specs differ only in their tags, input sizes and channel counts."""
    first_fields, second_fields = (
        (spec.small_stem, _remove_size_arguments(spec.arguments), spec.transformers_config) for spec in (first, second)
    )
    return first.has_architecture(second.name) and first_fields == second_fields


def make_backbone_spec(
    architecture: BackboneSpec, size: int, view_sizes: set[int], small_stem: bool, in_channels: int = 3
) -> BackboneSpec:
    """Describe a backbone that is evaluated at `size` pixels and trained on views of `view_sizes` pixels."""
    name, arguments = architecture.name, architecture.arguments
    if small_stem and not is_resnet(name):
        raise UsageError(f"--stem small is for ResNets, not {name}: remove it")
    if get_fixed_size(name):
        arguments = _remove_size_arguments(arguments) | {"img_size": size}
        if view_sizes != {size}:
            classes = type(_build_meta_model(name)).__mro__
            accepted = {key for base in classes for key in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
            arguments |= {key: value for key, value in DYNAMIC_SIZE_ARGUMENTS.items() if key in accepted}
    fields = {"small_stem": small_stem, "arguments": arguments, "patch": get_patch_size(architecture)}
    return architecture.model_copy(update=fields | {"bands": in_channels})


def build_backbone(spec: BackboneSpec, pretrained_name: str | None = None) -> nn.Module:
    """Return the network with random weights, or with those of a timm name, `hf-hub:` or `local-dir:`."""
    if pretrained_name:
        return pretrained.create_pretrained_model(pretrained_name, spec)
    if spec.name in CONVNETS:
        return CONVNETS[spec.name](spec.bands)
    if spec.transformers_config:
        return transformers_backbone.build_transformers_backbone(spec.transformers_config, spec.bands)
    # timm zero-initialises the last BatchNorm of each ResNet block, which the published recipes do not.
    arguments: dict[str, Any] = spec.timm_arguments | ({"zero_init_last": False} if is_resnet(spec.name) else {})
    model = pretrained.add_pooling(timm.create_model(spec.name, num_classes=0, **arguments))
    if spec.small_stem:
        _apply_small_stem(model, spec.stem_padding)
    return model


def generate_backbone_code(spec: BackboneSpec) -> str:
    """Return source code that builds the same network, as `model`, without fastssl."""
    if spec.is_custom_module:
        return f"# `model` is your own {spec.name.partition(':')[2]}."
    if spec.name in CONVNETS:
        return convnets.generate_convnet_code(spec.name, spec.bands)
    arguments = "".join(f", {key}={value!r}" for key, value in spec.timm_arguments.items())
    with torch.device("meta"):
        model = timm.create_model(spec.name, in_chans=spec.bands) if spec.small_stem else None
        stem = _apply_small_stem(model, spec.stem_padding) if model else []
    return "\n".join([f"model = timm.create_model({spec.name!r}, num_classes=0{arguments})", *stem])


def run_on_blank_images(backbone: nn.Module, image_size: int, in_channels: int = 3) -> Any:
    """Run `backbone` on two channels-last images, as training does, and restore its modules' modes."""
    modes = {module: module.training for module in backbone.modules()}
    images = torch.zeros(2, in_channels, image_size, image_size).contiguous(memory_format=torch.channels_last)
    try:
        with torch.no_grad():
            return backbone.eval()(images)
    finally:
        backbone.train()  # clears the caches that some networks fill in eval mode
        for module, training in modes.items():
            module.training = training


def infer_feature_dim(backbone: nn.Module, image_size: int, in_channels: int = 3) -> int:
    features = run_on_blank_images(backbone, image_size, in_channels)
    if not isinstance(features, Tensor) or features.ndim < 2 or features.numel() != 2 * features.shape[1]:
        received = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
        raise ValueError(f"it returns {received} for 2 images, expected pooled features [2, D]")
    return features.shape[1]
