"""Writes a backbone's weights in the layout of another checkpoint."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fastssl.models.checkpoints import search
from fastssl.models.checkpoints.checkpoint import read_checkpoint
from fastssl.models.checkpoints.files import detect_format
from fastssl.models.checkpoints.loading import MAX_LISTED_NAMES, find_complete_mapping
from fastssl.models.checkpoints.unpickling import Placeholder
from fastssl.models.weights import StateDict
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list
from fastssl_pipelines.utils.terminal import logger


def _find_copy_prefixes(tensors: StateDict, backbone: StateDict) -> list[str]:
    """Return each prefix under which `tensors` has the names and shapes of `backbone`."""
    anchor = max(backbone, key=len)
    prefixes = [key.removesuffix(anchor) for key in tensors if key == anchor or key.endswith(f".{anchor}")]
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    return [p for p in prefixes if all(shapes.get(p + name) == tensor.shape for name, tensor in backbone.items())]


def _is_plain(value: Any) -> bool:
    """Whether `value` consists only of tensors and built-in values."""
    if isinstance(value, dict):
        return not isinstance(value, Placeholder) and _is_plain([*value, *value.values()])
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, Tensor | str | int | float | None)


def _replace_tensors(content: dict, tensors: StateDict, prefix: str, dropped_keys: list[str]) -> dict:
    """Copy `content` with the values in `tensors`, and append the keys that are not copied to `dropped_keys`."""
    result: dict = {}
    for key, value in content.items():
        name = f"{prefix}{key}"
        is_dict = isinstance(value, dict) and (
            not isinstance(value, Placeholder) or any(other.startswith(f"{name}.") for other in tensors)
        )
        if search.is_pickled_module(value) or search.is_optimizer_state(name, value) or not _is_plain(key):
            dropped_keys.append(name)
        elif isinstance(value, Tensor):
            result[key] = tensors[name]
        elif is_dict:
            result[key] = _replace_tensors(value, tensors, f"{name}.", dropped_keys)
        elif _is_plain(value):
            result[key] = value
        else:
            dropped_keys.append(name)
    return result


def write_checkpoint_like(
    template: Path, backbone: nn.Module, out: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write a copy of `template` to `out` in which every copy of the backbone has the weights of `backbone`.

    The format is safetensors, with `metadata`, if that is the template's, and else torch's zip format. The new
    weights keep their precision, so that a half-precision template does not round them.
    """
    checkpoint = read_checkpoint(template)
    mapping = find_complete_mapping(backbone, checkpoint, "the model to export")
    if names := mapping.list_converted("adapt_channels"):
        channel_count = mapping.expected[names[0]].shape[1]
        raise UsageError(f"{template} has 3 input channels, but the model has {channel_count}: export without --like")
    state = search.select_prefix(mapping.invert(), mapping.prefix)
    prefixes = _find_copy_prefixes(checkpoint.all_tensors, state)
    tensors = checkpoint.all_tensors | {prefix + name: tensor for prefix in prefixes for name, tensor in state.items()}
    tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    dropped_keys: list[str] = []
    content = _replace_tensors(checkpoint.content, tensors, "", dropped_keys)
    if not set(mapping.sources.values()) <= dict(search.iter_tensors(content)).keys():
        raise UsageError(f"{template} holds a pickled module, which cannot be rewritten: pass a file of its state dict")
    if detect_format(template) == "safetensors":
        out.write_bytes(safetensors.torch.save(tensors, {"format": "pt"} | (metadata or {})))
    else:
        with out.open("wb") as file:
            torch.save(content, file)
    locations = " and ".join(prefix.removesuffix(".") or "the backbone" for prefix in prefixes)
    dropped = f". Not copied: {format_truncated_list(dropped_keys, MAX_LISTED_NAMES)}" if dropped_keys else ""
    logger.info(f"Replaced the weights of {locations} in a copy of {template}{dropped}")
