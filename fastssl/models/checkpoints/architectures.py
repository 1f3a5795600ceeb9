"""Infers the architecture of a checkpoint's backbone, by fitting a few candidates that its names suggest."""

import re
from collections.abc import Sequence
from functools import lru_cache
from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import nn

from fastssl.config.backbone_spec import BackboneSpec
from fastssl.models import backbones
from fastssl.models.checkpoints.checkpoint import Checkpoint
from fastssl.models.checkpoints.mapping import find_mapping
from fastssl.models.checkpoints.names import NUMBERED_ARCHITECTURES
from fastssl.models.convnets import CONVNETS
from fastssl.models.weights import StateDict
from fastssl.runtime.lazy_imports import timm
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list

INPUT_LAYER_PATTERN = re.compile(
    r"(conv1(\.0)?|conv_stem|patch_embed\.proj|stem\.(0|conv)|features\.conv0|features\.0"
    r"|(features\.|trunk\.|downsample_layers\.)?0\.0)\.weight"
)
TORCHVISION_RESNET_PATTERN = re.compile(r"(wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d")
VIT_TENSOR_RANKS = {"patch_embed.proj.weight": 4, "pos_embed": 3, "blocks.0.attn.qkv.weight": 2}
VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1280: "huge", 1536: "giant"}
NAMING_HINT = "pass its timm name as --backbone or rename the file to NAME.pth or NAME.safetensors"
DINOV2_HEAD_DIM = 64
MAX_TWELVE_HEAD_WIDTH = 384  # ViT-B has 12 heads in every project


class UnknownArchitectureError(UsageError):
    """No architecture fits the checkpoint, or several do."""

    def __init__(self, message: str, candidates: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.candidates = candidates


class Candidates(NamedTuple):
    """Names or wildcard patterns of timm models."""

    standard: tuple[str, ...] = ()  # what the source libraries mean by their shapes, so the first that fits is chosen
    variants: tuple[str, ...] = ()  # one is chosen only if no other fits


# The keys are patterns that one tensor name of the family matches.
FAMILIES = {
    r"stages\.0\..*\.grn\..*": Candidates(("convnextv2_*",)),
    r"stages\.0\.(blocks\.0\.conv_dw|0\.dwconv)\.weight": Candidates(
        ("convnext_tiny", "convnext_small", "convnext_base", "convnext_large", "test_convnext*", "convnext*")
    ),
    r"layers\.0\.blocks\.0\.attn\.relative_position_bias_table": Candidates(("swin_tiny*", "swin_small*", "swin_*")),
    r"features\.denseblock1\..*": Candidates(("densenet*",)),
    r"s1\.b1\.se\.fc1\.weight": Candidates(("regnety_*",)),
    r"s1\.b1\.conv1\.conv\.weight": Candidates(("regnetx_*",)),
    r"pre_logits\.fc1\.weight": Candidates(("vgg*",)),
    r"(features\.)?1\.(0\.block|conv)\.0\.0\.weight": Candidates(NUMBERED_ARCHITECTURES),
    r"conv_stem\.weight": Candidates(variants=("*efficientnet_b[0-4]", "mobilenetv2_100", "*mobilenetv3_*_100")),
    r"(trunk\.)?0\.2\.running_mean": Candidates(tuple(CONVNETS)),
}


def _count_blocks(state: StateDict, pattern: str) -> int:
    return len({match[0] for name in state if (match := re.match(pattern, name))})


def _list_resnets(state: StateDict) -> Candidates:
    depth = 2 + _count_blocks(state, r"layer\d\.\d+\.conv\d\.")
    names = [name for name in timm.list_models(module="resnet") if re.match(rf"\D+{depth}(?!\d)", name)]
    standard = tuple(filter(TORCHVISION_RESNET_PATTERN.fullmatch, names))
    return Candidates(standard, (*(name for name in names if name not in standard), "test_resnet"))


def _has_swiglu(state: StateDict) -> bool:
    first, second = (state.get(f"blocks.0.mlp.fc{index}.weight") for index in (1, 2))
    return first is not None and second is not None and first.numel() == 2 * second.numel()


def _list_vits(state: StateDict) -> Candidates:
    weight = state["patch_embed.proj.weight"]
    size, patch_size = VIT_SIZES.get(len(weight)), weight.shape[-1]
    if size is None:
        return Candidates(variants=("test_vit*",))
    standard = [f"vit_{size}_patch{patch}_224" for patch in (patch_size, 16, 14)]
    if "blocks.0.ls1.gamma" in state and ("mask_token" in state or patch_size == 14):
        suffix = "reg4_dinov2" if "reg_token" in state else "dinov2"
        standard = [f"vit_{'giant' if _has_swiglu(state) else size}_patch14_{suffix}"]  # timm's only one with SwiGLU
    return Candidates(tuple(standard), (f"vit_{size}_patch{patch_size}_*", f"deit*_{size}_*patch{patch_size}_224"))


def _is_vit(state: StateDict) -> bool:
    return all(name in state and state[name].ndim == rank for name, rank in VIT_TENSOR_RANKS.items())


def _list_candidates(state: StateDict) -> Candidates:
    if _is_vit(state):
        return _list_vits(state)
    if "layer1.0.conv1.weight" in state:
        return _list_resnets(state)
    families = (family for marker, family in FAMILIES.items() if any(map(re.compile(marker).fullmatch, state)))
    return next(families, Candidates())


def _expand_patterns(patterns: tuple[str, ...]) -> list[str]:
    groups = ([pattern] if pattern in CONVNETS else timm.list_models(pattern) for pattern in patterns)
    return list(dict.fromkeys(name for group in groups for name in group))


@lru_cache(maxsize=64)
def _build_meta_backbone(spec_json: str) -> nn.Module | None:
    try:
        with torch.device("meta"):
            return backbones.build_backbone(BackboneSpec.model_validate_json(spec_json))
    except Exception:  # each architecture raises its own type for arguments that it does not support
        return None


def _infer_vit_arguments(checkpoint: Checkpoint, state: StateDict, name: str, is_standard: bool) -> dict[str, Any]:
    width, _, _, patch_size = state["patch_embed.proj.weight"].shape
    arguments: dict[str, Any] = {"img_size": isqrt(state["pos_embed"].shape[1]) * patch_size}
    has_fc_norm = "fc_norm.weight" in state
    default: Any = (is_standard or has_fc_norm) and _build_meta_backbone(BackboneSpec(name=name).model_dump_json())
    if has_fc_norm and default and "fc_norm.weight" not in default.state_dict():
        arguments["global_pool"] = "avg"
    if checkpoint.conventions.has_twelve_heads and width <= MAX_TWELVE_HEAD_WIDTH and width in VIT_SIZES:
        arguments["num_heads"] = 12
    if default and is_standard:
        register_count = state["reg_token"].shape[1] if "reg_token" in state else 0
        values = {
            "patch_size": (patch_size, default.patch_embed.patch_size[0]),
            "depth": (_count_blocks(state, r"blocks\.\d+\."), len(default.blocks)),
            "reg_tokens": (register_count if "dinov2" in name else 0, default.num_reg_tokens),
        }
        arguments |= {key: value for key, (value, default_value) in values.items() if value != default_value}
        if "blocks.0.ls1.gamma" in state and "dinov2" not in name:
            arguments["init_values"] = 1.0  # adds LayerScale, whose values are then loaded
        if width != default.embed_dim and _has_swiglu(state):
            mlp_ratio = (len(state["blocks.0.mlp.fc1.weight"]) + 0.5) / width  # timm rounds the product down
            arguments |= {"embed_dim": width, "num_heads": width // DINOV2_HEAD_DIM, "mlp_ratio": mlp_ratio}
    return arguments


def fit_architecture(checkpoint: Checkpoint, name: str, is_standard: bool = False) -> BackboneSpec | None:
    """Return the spec with which the architecture `name` has the shapes of `checkpoint`, if there is one."""
    state = checkpoint.normalized_tensors
    input_layers = (tensor for key, tensor in state.items() if tensor.ndim == 4 and INPUT_LAYER_PATTERN.fullmatch(key))
    spec = BackboneSpec(name=name, bands=next((tensor.shape[1] for tensor in input_layers), 3))
    config = backbones.get_timm_config(name)
    if _is_vit(state):
        spec.arguments = _infer_vit_arguments(checkpoint, state, name, is_standard)
    elif config and config.fixed_input_size:
        spec.arguments = {"img_size": config.input_size[-1]}
    elif backbones.is_resnet(name) and "conv1.weight" in state:
        spec.small_stem = state["conv1.weight"].shape[-1] == 3
        spec.stem_padding = checkpoint.conventions.stem_padding
    if (backbone := _build_meta_backbone(spec.model_dump_json())) is None:
        return None
    mapping = find_mapping(checkpoint, backbone)
    if mapping.error_count or mapping.list_converted("resample"):
        return None
    spec.patch = backbones.get_patch_size(backbone, spec.bands)
    return spec


def infer_backbone_spec(checkpoint: Checkpoint) -> BackboneSpec:
    """Return the architecture that the file records, or else the one that its names and shapes identify."""
    if checkpoint.ambiguous_prefixes:
        raise UnknownArchitectureError(checkpoint.describe_ambiguity())
    candidates = _list_candidates(checkpoint.normalized_tensors)
    standard_names = _expand_patterns(candidates.standard)
    for name in (*checkpoint.conventions.architectures, *standard_names):
        if spec := fit_architecture(checkpoint, name, name in standard_names):
            return spec
    # Names that differ only in their default image size are one architecture.
    variants = {re.sub(r"(patch.*)_\d{3}$", r"\1", name): name for name in _expand_patterns(candidates.variants)[::-1]}
    specs = [spec for name in sorted(variants.values()) if (spec := fit_architecture(checkpoint, name))]
    if len(specs) == 1:
        return specs[0]
    if specs:
        names = [spec.name for spec in specs]
        message = f"{checkpoint.name} fits several architectures ({', '.join(names)}): {NAMING_HINT}"
        raise UnknownArchitectureError(message, names)
    raise UnknownArchitectureError(
        f"cannot infer the architecture of {checkpoint.name} from its tensors "
        f"({format_truncated_list(list(checkpoint.tensors))}): {NAMING_HINT}"
    )
