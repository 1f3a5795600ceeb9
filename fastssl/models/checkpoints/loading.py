"""Loads a checkpoint into a backbone, and reports what was loaded or why it does not fit."""

from torch import nn

from fastssl.models.checkpoints.architectures import UnknownArchitectureError, infer_backbone_spec
from fastssl.models.checkpoints.checkpoint import Checkpoint
from fastssl.models.checkpoints.mapping import TensorMapping, find_mapping, list_ancestors
from fastssl.models.weights import StateDict
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list
from fastssl_pipelines.utils.terminal import logger

MAX_LISTED_NAMES = 6


def _describe_mismatch(mapping: TensorMapping) -> str:
    if not mapping.mismatched_names:
        names, tensor_count = mapping.unexpected_names, len(mapping.checkpoint.tensors)
        return f", which lacks {len(names)} of its {tensor_count} tensors ({format_truncated_list(names)})"
    name = next((name for name in mapping.mismatched_names if name in mapping.sources), mapping.mismatched_names[0])
    key = mapping.sources.get(name)
    actual = f"has shape {list(mapping.checkpoint.all_tensors[key].shape)}" if key else "is missing"
    return f" at {key or name}, which {actual} in the file, expected {list(mapping.expected[name].shape)}"


def _suggest_architecture(checkpoint: Checkpoint) -> str:
    try:
        spec = infer_backbone_spec(checkpoint)
    except UnknownArchitectureError as error:
        names = error.candidates
        return (
            f"it fits {', '.join(names)}, so pass one as --backbone" if names else "pass its architecture as --backbone"
        )
    details = [f"{key}={value}" for key, value in spec.timm_arguments.items() if key != "img_size"]
    details += ["a small stem"] if spec.small_stem else []
    return f"its architecture is {spec.name}" + (f" with {', '.join(details)}" if details else "")


def find_complete_mapping(backbone: nn.Module, checkpoint: Checkpoint, architecture_name: str) -> TensorMapping:
    """Every tensor of `backbone` must be in `checkpoint`, whose backbone may have only heads in addition."""
    mapping = find_mapping(checkpoint, backbone)
    if not mapping.error_count:
        return mapping
    if checkpoint.ambiguous_prefixes:
        raise UsageError(checkpoint.describe_ambiguity())
    mismatch = _describe_mismatch(mapping)
    raise UsageError(
        f"{checkpoint.name} does not fit {architecture_name}{mismatch}: {_suggest_architecture(checkpoint)}"
    )


def convert_checkpoint(backbone: nn.Module, checkpoint: Checkpoint, architecture_name: str) -> StateDict:
    """Return the weights for `backbone`. They omit optional buffers, such as batch counts, that the file lacks."""
    return find_complete_mapping(backbone, checkpoint, architecture_name).convert()


def _summarize_unused_keys(mapping: TensorMapping) -> list[str]:
    """Return the outermost modules of which no tensor is used, without the prefix that all tensors have."""
    used_paths = {path for key in mapping.sources.values() for path in list_ancestors(key)}
    keys = mapping.checkpoint.all_tensors
    shared_prefix = next(path for path in list_ancestors(mapping.prefix) if all(key.startswith(path) for key in keys))
    names = []
    for key in mapping.unused_keys:
        name = next((path for path in reversed(list_ancestors(key)) if path not in used_paths), key)
        names.append(name.removeprefix(shared_prefix).removesuffix("."))
    return list(dict.fromkeys(names))


def _warn_about_head_count(backbone: nn.Module, checkpoint: Checkpoint) -> None:
    head_counts = {getattr(module, "num_heads", 12) for module in backbone.modules()}
    if checkpoint.conventions.has_twelve_heads and (head_count := min(head_counts)) < 12:
        logger.warning(
            f"The layout of {checkpoint.name} implies 12 attention heads, but the backbone has {head_count}, "
            "so its features differ from those of the original model"
        )


def load_checkpoint_weights(backbone: nn.Module, checkpoint: Checkpoint, architecture_name: str) -> None:
    mapping = find_complete_mapping(backbone, checkpoint, architecture_name)
    state = mapping.convert()
    backbone.load_state_dict(state, strict=False)
    location = f" under {mapping.prefix.removesuffix('.')}" if mapping.prefix else ""
    message = f"Loaded {len(state)} tensors{location} of {checkpoint.name} into {architecture_name}"
    if names := mapping.list_converted("resample"):
        message += f", and resampled {format_truncated_list(names, 1)}"
    if names := mapping.list_converted("adapt_channels"):
        message += f", and adapted {names[0]} from 3 input channels to {state[names[0]].shape[1]}"
    if names := _summarize_unused_keys(mapping):
        message += f". Not loaded: {format_truncated_list(names, MAX_LISTED_NAMES)}"
    logger.info(message)
    _warn_about_head_count(backbone, checkpoint)
