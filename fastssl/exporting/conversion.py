"""Converts timm's DINOv2, ViT and ResNet to the equal models of transformers, for `export --like`."""

import re
from typing import Any

import torch

from fastssl.config.backbone_spec import TRANSFORMERS_PREFIX, BackboneSpec
from fastssl.exporting.transformers_directory import is_within_tolerance, make_test_images
from fastssl.inference.encoders import Encoder
from fastssl.models.transformers_backbone import build_transformers_backbone
from fastssl.models.weights import StateDict
from fastssl_pipelines.utils.errors import UsageError

# Each maps a pattern of timm's keys to its replacement. They are applied in order.
TRANSFORMER_RENAMES = {
    r"^cls_token": "embeddings.cls_token",
    r"^reg_token": "embeddings.register_tokens",
    r"^pos_embed": "embeddings.position_embeddings",
    r"^patch_embed\.proj": "embeddings.patch_embeddings.projection",
    r"^norm\.": "layernorm.",
    r"^blocks": "encoder.layer",
    r"attn\.proj": "attention.output.dense",
    r"attn\.": "attention.attention.",
}
DINOV2_RENAMES = TRANSFORMER_RENAMES | {r"ls(\d)\.gamma": r"layer_scale\1.lambda1"}
SWIGLU_RENAMES = {"fc1": "weights_in", "fc2": "weights_out"}
RENAMES: dict[str, dict[str, Any]] = {
    "dinov2": DINOV2_RENAMES,
    "dinov2_with_registers": DINOV2_RENAMES,
    "vit": TRANSFORMER_RENAMES
    | {"norm1": "layernorm_before", "norm2": "layernorm_after"}
    | {r"mlp\.fc1": "intermediate.dense", r"mlp\.fc2": "output.dense"},
    "resnet": {
        r"^conv1": "embedder.embedder.convolution",
        r"^bn1": "embedder.embedder.normalization",
        r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
        r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
        r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    },
}


def _convert_state(network: Any, model_config: dict[str, Any]) -> StateDict:
    state = network.state_dict()
    if getattr(network, "no_embed_class", False) and "pos_embed" in state:  # the class token includes its position
        state["pos_embed"] = torch.nn.functional.pad(state["pos_embed"], (0, 0, 1, 0))
    for key in [key for key in state if ".qkv." in key]:
        keys = [key.replace("qkv", name) for name in ("query", "key", "value")]
        state.update(zip(keys, state.pop(key).chunk(3), strict=True))
    renames = RENAMES[model_config["model_type"]] | (SWIGLU_RENAMES if model_config.get("use_swiglu_ffn") else {})
    for pattern, replacement in renames.items():
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    return state


def convert_to_transformers(encoder: Encoder, config: dict[str, Any], like: str) -> Encoder:
    """Return `encoder` as the model of transformers that `config` describes, or raise if they are not equal."""
    spec, model_type = encoder.spec, config["model_type"]
    network: Any = encoder.backbone
    mismatch = f"cannot write {spec.name} like {like}, a transformers model of type {model_type}"
    if spec.transformers_config:
        if spec.transformers_config["model_type"] != model_type:
            raise UsageError(f"{mismatch}: remove --like")
        state = network.state_dict()
        preserved_keys = ("image_size", "layer_norm_eps")
        overrides = {key: value for key, value in spec.transformers_config["model"].items() if key in preserved_keys}
    elif model_type in RENAMES:
        state, overrides = _convert_state(network, config["model"]), {}
        if isinstance(norm := getattr(network, "norm", None), torch.nn.LayerNorm):
            overrides = {"image_size": encoder.preprocessing.size, "layer_norm_eps": norm.eps}
    else:
        raise UsageError(f"{mismatch}: only the types {', '.join(RENAMES)} are converted from timm")
    config = config | {"model": config["model"] | overrides}
    with torch.random.fork_rng(devices=[]):
        converted = build_transformers_backbone(config, spec.bands).eval()
    expected = converted.state_dict()
    state = {key: tensor for key, tensor in expected.items() if key.endswith("mask_token")} | state
    for key in expected | state:
        actual_shape, expected_shape = (list(part[key].shape) if key in part else None for part in (state, expected))
        if actual_shape != expected_shape:
            shapes = f"{actual_shape or 'absent'}, expected {expected_shape or 'absent'}"
            raise UsageError(f"{mismatch}: {key} is {shapes}. Pass a model of the same architecture")
    converted.load_state_dict(state)
    images = make_test_images(encoder)
    with torch.no_grad():
        if not is_within_tolerance(converted(images), network(images)):
            raise UsageError(f"{mismatch}: it computes other features from the same weights")
    name = TRANSFORMERS_PREFIX + model_type
    converted_spec = BackboneSpec(name=name, patch=spec.patch, bands=spec.bands, transformers_config=config)
    return encoder._replace(backbone=converted, spec=converted_spec)
