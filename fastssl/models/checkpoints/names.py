"""Translates the tensor names of other libraries to timm's."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import nn

from fastssl.models.checkpoints.resampling import TABLE_PATTERN
from fastssl.models.weights import StateDict

Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# A layout is a pattern that one of its names matches, and the substitutions that apply to each name, in order.
LAYOUTS: dict[str, list[Rule]] = {
    # torch.compile, on submodules
    r".*\b_orig_mod\..*": [(r"\b_orig_mod\.", "")],
    # DINOv2, whose training code groups the blocks into chunks
    r"blocks\.0\.0\.norm1\.weight": [(r"^blocks\.\d+\.(?=\d)", "blocks.")],
    r"register_tokens": [(r"^register_tokens$", "reg_token")],
    r"blocks\.0\.mlp\.w12\.weight": [(r"\.w12\.", ".fc1."), (r"\.w3\.", ".fc2.")],
    # A ResNet's children in an nn.Sequential
    r"7\.0\.conv1\.weight": [
        (r"^0\.", "conv1."),
        (r"^1\.", "bn1."),
        (r"^([4-7])\.", lambda match: f"layer{int(match[1]) - 3}."),
    ],
    # torchvision's ViT
    r"encoder\.pos_embedding": [
        (r"^class_token$", "cls_token"),
        (r"^conv_proj\.", "patch_embed.proj."),
        (r"^encoder\.pos_embedding$", "pos_embed"),
        (r"^encoder\.ln\.", "norm."),
        (r"^encoder\.layers\.encoder_layer_", "blocks."),
        (r"\.ln_", ".norm"),
        (r"\.self_attention\.in_proj_", ".attn.qkv."),
        (r"\.self_attention\.out_proj\.", ".attn.proj."),
        (r"\.mlp\.(0|linear_1)\.", ".mlp.fc1."),
        (r"\.mlp\.(3|linear_2)\.", ".mlp.fc2."),
    ],
    # torchvision's ConvNeXt and Swin, whose `features` alternate between downsampling and a stage
    r"features\.1\.0\.layer_scale": [
        (r"^features\.0\.", "stem."),
        (r"^features\.([1357])\.", lambda match: f"stages.{int(match[1]) // 2}.blocks."),
        (r"^features\.([246])\.", lambda match: f"stages.{int(match[1]) // 2}.downsample."),
        (r"\.layer_scale$", ".gamma"),
        (r"\.block\.0\.", ".conv_dw."),
        (r"\.block\.2\.", ".norm."),
        (r"\.block\.3\.", ".mlp.fc1."),
        (r"\.block\.5\.", ".mlp.fc2."),
        (r"^classifier\.0\.", "head.norm."),
    ],
    r"features\.1\.0\.attn\.relative_position_bias_table": [
        (r"^features\.0\.0\.", "patch_embed.proj."),
        (r"^features\.0\.2\.", "patch_embed.norm."),
        (r"^features\.([1357])\.", lambda match: f"layers.{int(match[1]) // 2}.blocks."),
        (r"^features\.([246])\.", lambda match: f"layers.{int(match[1]) // 2}.downsample."),
        (r"\.mlp\.0\.", ".mlp.fc1."),
        (r"\.mlp\.3\.", ".mlp.fc2."),
    ],
    # torchvision's RegNet
    r"trunk_output\.block1\.block1-0\.f\.a\.0\.weight": [
        (r"^trunk_output\.block(\d)\.block\d-(\d+)", lambda match: f"s{match[1]}.b{int(match[2]) + 1}"),
        (r"\.f\.([abc])\.", lambda match: f".conv{'abc'.index(match[1]) + 1}."),
        (r"\.f\.se\.", ".se."),
        (r"\.proj\.", ".downsample."),
        (r"\.0\.", ".conv."),
        (r"\.1\.", ".bn."),
    ],
    # torchvision's DenseNet: its `features` alone, and the released files
    r"denseblock1\..*": [(r"^", "features.")],
    r".*denselayer1\.norm\.1\.weight": [(r"\.(norm|conv)\.([12])\.", r".\1\2.")],
    # torchvision's VGG
    r"classifier\.6\.weight": [(r"^classifier\.0\.", "pre_logits.fc1."), (r"^classifier\.3\.", "pre_logits.fc2.")],
}
# torchvision numbers the layers of these networks in the order of timm's. Its other MobileNets and EfficientNets
# differ from timm's in BatchNorm's epsilon or in their padding.
NUMBERED_ARCHITECTURES = ("mobilenetv2_100", *(f"efficientnet_b{index}" for index in range(5)))


def normalize_names(state: StateDict) -> dict[str, str]:
    """Return a map from timm's name for each tensor to its name in `state`."""
    names = {name: name for name in state}
    for marker, rules in LAYOUTS.items():
        if any(map(re.compile(marker).fullmatch, names)):
            for pattern, replacement in rules:
                names = {re.sub(pattern, replacement, name): original for name, original in names.items()}
    return names


def _trace_timm_filter(state: StateDict, backbone: nn.Module) -> dict[str, str]:
    """Return the renaming that timm applies to the original release of `backbone`'s architecture."""
    modules = [sys.modules[base.__module__] for base in type(backbone).__mro__ if base.__module__.startswith("timm.")]
    if not modules or not hasattr(modules[0], "checkpoint_filter_fn"):
        return {}
    probes = {name: torch.empty(tensor.shape) for name, tensor in state.items()}  # identified by their addresses
    sources = {(probe.data_ptr(), probe.numel()): name for name, probe in probes.items()}
    with suppress(Exception):  # a filter raises any type on the tensors of another architecture
        outputs = modules[0].checkpoint_filter_fn(dict(probes), backbone)
        addresses = {
            name: (output.data_ptr(), output.numel()) for name, output in outputs.items() if output.is_contiguous()
        }
        resampled = {name: name for name in state if TABLE_PATTERN.search(name)}
        return resampled | {name: sources[address] for name, address in addresses.items() if address in sources}
    return {}


def _pair_in_order(state: StateDict, expected: StateDict, get_module: Callable[[str], str]) -> dict[str, str]:
    """Pair the modules of `state`, sorted by their numbers, with those of `expected`, in their order of definition."""
    numbered = [name for name in state if re.match(r"(features\.)?\d+\.", name)]
    numbered.sort(key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(4), name))
    modules = dict(zip(*(dict.fromkeys(map(get_module, names)) for names in (numbered, expected)), strict=False))
    return {
        modules[module] + name.removeprefix(module): name
        for name in numbered
        if (module := get_module(name)) in modules
    }


def iter_name_maps(state: StateDict, expected: StateDict, backbone: nn.Module) -> Iterator[dict[str, str]]:
    """Yield the possible maps from the names in `expected`, the state of `backbone`, to the names in `state`."""
    yield {name: name for name in state}
    source_names = normalize_names(state)
    yield {name: source_names[key] for key, name in normalize_names(expected).items() if key in source_names}
    yield _trace_timm_filter(state, backbone)
    if getattr(backbone, "pretrained_cfg", {}).get("architecture") in NUMBERED_ARCHITECTURES:
        yield _pair_in_order(state, expected, lambda name: name.rpartition(".")[0])
    yield _pair_in_order(state, expected, lambda name: name.partition(".")[0])  # nn.Sequential(*model.children())
