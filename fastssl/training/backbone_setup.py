"""Builds a run's backbone with its initial weights."""

import torch
from torch import nn

from fastssl.config.backbone_spec import CUSTOM_MODULE_PREFIX, BackboneSpec
from fastssl.config.schema import BackboneConfig
from fastssl.config.train_config import ResolvedConfig
from fastssl.engine.builder import get_training_sizes
from fastssl.models import backbones, custom_backbone
from fastssl.models.convnets import CONVNETS
from fastssl.runs.initialization import open_initial_model, resolve_architecture
from fastssl_pipelines.utils.errors import UsageError, get_first_line


class UnsupportedViewSizeError(UsageError):
    """The backbone accepts full-size views, but not all of the smaller ones."""


def check_backbone_options(config: BackboneConfig, module: nn.Module | None) -> None:
    if module is None and config.backbone.startswith(CUSTOM_MODULE_PREFIX):
        raise UsageError(f"the backbone {config.backbone} is a custom module: pass it from Python, as backbone=")
    if module is not None and (config.init == "pretrained" or config.stem == "small"):
        raise UsageError("a custom module is not modified: remove init='pretrained' and stem, and initialise it first")
    if config.init == "pretrained" and (config.backbone in CONVNETS or config.stem == "small"):
        raise UsageError(
            "timm has no weights for a `convnet` or for --stem small: remove --init, or choose a stock timm model"
        )


def build_initial_backbone(
    config: ResolvedConfig, module: nn.Module | None = None, channel_count: int = 3
) -> tuple[nn.Module, BackboneSpec]:
    """Seed torch, and return the backbone before training, on the CPU, with the spec that rebuilds it.

    Args:
        config: The run's options. The backbone is run once at each of their view sizes.
        module: The user's custom backbone, which is copied, or None to build the one that `config` names.
        channel_count: The number of input channels.
    """
    model, full_size = config.model, config.views.size
    check_backbone_options(model, module)
    torch.manual_seed(config.schedule.seed)
    source, architecture = open_initial_model(model), resolve_architecture(model)
    patch_size = backbones.get_patch_size(architecture if module is None else module, channel_count)
    view_sizes = get_training_sizes(config, patch_size)
    size = full_size
    try:
        if module is None:
            small_stem = backbones.has_small_stem(model, architecture, size)
            spec = backbones.make_backbone_spec(architecture, size, view_sizes, small_stem, channel_count)
            backbone = source.build_backbone(spec) if source else backbones.build_backbone(spec)
        else:
            spec = custom_backbone.make_module_spec(model.backbone, module, channel_count, patch_size)
            backbone = custom_backbone.prepare_custom_backbone(module, size, channel_count)
            backbone = source.load_weights(backbone, spec.name) if source else backbone
        for size in sorted({full_size, *view_sizes}, reverse=True):
            backbones.infer_feature_dim(backbone, size, channel_count)
    except UsageError:
        raise
    except Exception as error:  # each architecture, and the download, raises its own type
        views = f"{size} px views" + ("" if channel_count == 3 else f" of {channel_count} channel(s)")
        message = f"cannot set up {model.backbone} for {views} ({get_first_line(error)}): change --backbone"
        if size == full_size:
            raise UsageError(f"{message}, --size or --init") from error
        raise UnsupportedViewSizeError(f"{message}, --scales or --local-scale") from error
    return backbone, spec
