"""Layer freezing, and parameter groups with their learning-rate scales and weight decay."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from statistics import median
from typing import NamedTuple

from timm.models import group_parameters
from torch import Tensor, nn

from fastssl.config.schema import OptimizerConfig
from fastssl.models.split_batch_norm import find_batch_norms
from fastssl.runtime.torch_internals import BatchNorm
from fastssl_pipelines.utils.errors import UsageError

REFERENCE_WEIGHT_RMS = 0.25  # about that of resnet18.a1_in1k


class ParameterGroup(NamedTuple):
    name: str
    parameters: dict[str, nn.Parameter]
    lr_scale: float = 1.0
    has_weight_decay: bool = True


def freeze_parameters(backbone: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze the layers or parameters that match the glob `patterns`, and the running statistics of frozen norms."""
    names = [name for name, _ in backbone.named_parameters()]
    frozen: set[Tensor] = set()
    for pattern in patterns:
        matched_names = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matched_names:
            layer_names = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            raise UsageError(f"--freeze {pattern} matches no parameter: the backbone has {layer_names}")
        frozen |= {backbone.get_parameter(name).requires_grad_(False) for name in matched_names}
    for norm in find_batch_norms(backbone).values():
        if norm.affine and frozen.issuperset(norm.parameters(recurse=False)):
            norm.training = False
    if not any(parameter.requires_grad for parameter in backbone.parameters()):
        raise UsageError("the backbone has no parameter left to train: freeze fewer layers")


def freeze_batch_norms(backbone: nn.Module) -> None:
    for norm in find_batch_norms(backbone).values():
        norm.requires_grad_(False)
        norm.training = False


def _get_layer_indices(backbone: nn.Module) -> dict[str, int]:
    """Map each parameter name to its timm block or, outside timm, to the index of the latest weight matrix."""
    if hasattr(backbone, "group_matcher"):
        return group_parameters(backbone, backbone.group_matcher(coarse=False), reverse=True)  # type: ignore[operator]
    indices = {}
    matrix_count = 0
    for name, parameter in backbone.named_parameters():
        matrix_count += parameter.ndim > 1
        indices[name] = max(0, matrix_count - 1)
    return indices


def _list_block_indices(backbone: nn.Module, layers: dict[str, int]) -> list[int]:
    """Return the sorted indices of the `layers` that have a weight matrix. The first is the stem's."""
    return sorted({layer for name, layer in layers.items() if backbone.get_parameter(name).ndim > 1})


def freeze_all_but_first_blocks(backbone: nn.Module, block_count: int) -> None:
    """Train only the stem and the first `block_count` blocks."""
    layers = _get_layer_indices(backbone)
    first_frozen = min(_list_block_indices(backbone, layers)[block_count + 1 :], default=math.inf)
    freeze_parameters(backbone, [name for name, layer in layers.items() if layer >= first_frozen])


def freeze_all_but_last_blocks(backbone: nn.Module, block_count: int) -> None:
    """Train only the last `block_count` blocks. A final norm counts as part of the last block."""
    layers = _get_layer_indices(backbone)
    first_trainable = _list_block_indices(backbone, layers)[-block_count:][0]
    freeze_parameters(backbone, [name for name, layer in layers.items() if layer < first_trainable])


def scale_backbone_rate(config: OptimizerConfig, backbone: nn.Module) -> OptimizerConfig:
    """Make --backbone-rate proportional to the median root mean square (RMS) of the initial weight matrices.

    Adam's step size is independent of the weights, whose RMS differs by a factor of 18 between pretrained ResNets.
    """
    rms = median(tensor.detach().square().mean().sqrt().item() for tensor in backbone.parameters() if tensor.ndim > 1)
    return config.model_copy(update={"backbone_rate": config.backbone_rate * rms / REFERENCE_WEIGHT_RMS})


def build_parameter_groups(
    config: OptimizerConfig, model: nn.Module, backbone: nn.Module, pretrained: bool = False
) -> list[ParameterGroup]:
    """Group the trainable parameters of `model`, keyed by their names in it.

    Args:
        backbone: The part of `model` that --backbone-rate and --layer-decay apply to. The rest are heads.
        pretrained: Whether `backbone` is pretrained. If it also has no BatchNorm, --transformer-rate applies.
    """
    backbone_names = {parameter: name for name, parameter in backbone.named_parameters()}
    layers = _get_layer_indices(backbone) if config.layer_decay < 1 else {}
    last_layer = max(layers.values(), default=0)
    exempt_patterns = backbone.no_weight_decay() if hasattr(backbone, "no_weight_decay") else ()  # type: ignore[operator]
    is_transformer = pretrained and not any(isinstance(layer, BatchNorm) for layer in backbone.modules())
    backbone_scale = config.backbone_rate * (config.transformer_rate if is_transformer else 1)
    groups: dict[str, ParameterGroup] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        group_name, lr_scale = "heads", 1.0
        backbone_name = backbone_names.get(parameter)
        if backbone_name is not None:
            layer = layers.get(backbone_name, last_layer)
            group_name = f"backbone layer {layer}" if layers else "backbone"
            lr_scale = backbone_scale * config.layer_decay ** (last_layer - layer)
        # By convention, AdamW does not decay biases, norm gains, tokens or position embeddings.
        is_exempt = parameter.ndim < 2 or any(fnmatchcase(backbone_name or "", pattern) for pattern in exempt_patterns)
        has_decay = not (config.optimiser == "adamw" and is_exempt)
        group_name += "" if has_decay else ", no decay"
        groups.setdefault(group_name, ParameterGroup(group_name, {}, lr_scale, has_decay)).parameters[name] = parameter
    return list(groups.values())
