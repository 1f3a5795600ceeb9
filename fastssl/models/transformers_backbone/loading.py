"""Creates a `TransformersBackbone` from a checkpoint, a stored config or a model in memory."""

import copy
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from fastssl.models.transformers_backbone.image_processor import (
    load_processor_config,
    log_assumed_statistics,
    make_default_processor_config,
)
from fastssl.models.transformers_backbone.library import use_transformers
from fastssl.models.transformers_backbone.wrapper import TransformersBackbone, has_pooler_head
from fastssl.runtime.lazy_imports import timm
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list, get_first_line
from fastssl_pipelines.utils.terminal import logger

# Keys of config.json that describe a head, a file or an export, or that select code, such as attention kernels.
OMITTED_KEY_PATTERN = re.compile(
    r"_.*|.*_implementation|auto_map|(fusion|kernel)_config|transformers_.*|architectures|id2label|label2id"
    r"|origin|preprocessing|problem_type|dtype|output_attentions|output_hidden_states|return_dict"
)
# Tensors that a checkpoint may lack: the first two do not affect features, and BEiT's pooler starts from constants.
OPTIONAL_KEY_PATTERN = re.compile(r".*(mask_token|num_batches_tracked)|pooler\.layernorm\..*")


def _filter_config(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not OMITTED_KEY_PATTERN.fullmatch(key)}


def serialize_model_config(model_config: Any) -> dict[str, Any]:
    return _filter_config(json.loads(model_config.to_json_string(use_diff=False)))


def _get_vision_config(model_config: Any) -> Any:
    return getattr(model_config, "vision_config", None) or model_config


def _get_model_class(transformers: Any, model_config: Any, name: str) -> Any:
    model_class = transformers.MODEL_MAPPING.get(type(model_config), None)
    is_composite = getattr(model_config, "is_encoder_decoder", False) or model_config.sub_configs
    is_encoder = not is_composite and model_config.model_type != "timm_wrapper"
    if not is_encoder or getattr(model_class, "main_input_name", None) != "pixel_values":
        raise UsageError(
            f"{name} is a transformers model of type {model_config.model_type}, which is not an image encoder: "
            "pass a model such as DINOv2, ViT, ResNet or CLIP"
        )
    if getattr(model_config, "quantization_config", None):
        raise UsageError(f"{name} is a quantised transformers model: pass one with floating-point weights")
    return model_class


def _parse_config(transformers: Any, config: dict[str, Any]) -> tuple[Any, Any]:
    """Return the model's class and its config object."""
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise UsageError(f"transformers {transformers.__version__} lacks model type {config['model_type']}: upgrade it")
    model_config = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_filter_config(config["model"]))
    return _get_model_class(transformers, model_config, "the backbone"), model_config


@contextmanager
def _report_load_errors(source: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # from the Hub, the files or the architecture
        reason = get_first_line(error).partition(". ")[0]
        raise UsageError(f"cannot load the transformers model {source}: {reason}") from error


def _check_loaded_keys(model: Any, report: dict[str, Any], source: str) -> None:
    """Reject a checkpoint that lacks or adds tensors of the encoder, and log the heads that were not loaded."""
    mismatch = f"{source} does not fit the transformers model {type(model).__name__} of its config.json"
    if report["mismatched_keys"]:
        key, actual, expected = min(report["mismatched_keys"])
        raise UsageError(f"{mismatch}: {key} has shape {list(actual)}, expected {list(expected)}")
    head_keys = {key for key in model.state_dict() if key.startswith("pooler.") and has_pooler_head(model.config)}
    absent_keys = set(report["missing_keys"])
    if keys := sorted(key for key in absent_keys - head_keys if not OPTIONAL_KEY_PATTERN.fullmatch(key)):
        raise UsageError(f"{mismatch}: its weights lack {len(keys)} tensor(s) ({format_truncated_list(keys)})")
    child_names = [name for name, _ in model.named_children()]
    prefix = "" if model.base_model_prefix in child_names else f"{model.base_model_prefix}."
    unused_keys = {key.removeprefix(prefix) for key in report["unexpected_keys"]}
    block_pattern = rf"({'|'.join(child_names)})\.(.+\.)?\d+\."
    if keys := sorted(key for key in unused_keys if re.match(block_pattern, key)):
        raise UsageError(f"{mismatch}, which lacks {len(keys)} of its tensors ({format_truncated_list(keys)})")
    unused_keys |= head_keys - absent_keys
    if names := sorted({key.removeprefix("embeddings.").partition(".")[0] for key in unused_keys}):
        logger.info(f"Loaded {type(model).__name__} from {source}, without its {format_truncated_list(names, 6)}")


def read_transformers_config(name_or_directory: str, revision: str | None = None) -> dict[str, Any]:
    """Return the config of the image encoder of a Hub repository or a directory, without loading its weights."""
    with use_transformers() as transformers, _report_load_errors(name_or_directory):
        options = {"revision": revision, "trust_remote_code": False}
        model_config = _get_vision_config(transformers.AutoConfig.from_pretrained(name_or_directory, **options))
        _get_model_class(transformers, model_config, name_or_directory)
        processor_config = load_processor_config(name_or_directory, revision=revision)
    return {
        "model_type": model_config.model_type,
        "model": serialize_model_config(model_config),
        "image_processor": processor_config or make_default_processor_config(model_config),
    }


def get_transformers_config(backbone: Any) -> dict[str, Any]:
    """Return the JSON from which `build_transformers_backbone` rebuilds `backbone`."""
    model = backbone.model
    return {
        "model_type": model.config.model_type,
        "model": serialize_model_config(model.config),
        "image_processor": backbone.processor_config,
    } | ({"has_pooler": False} if getattr(model, "pooler", True) is None and not has_pooler_head(model.config) else {})


def build_transformers_backbone(config: dict[str, Any], in_channels: int = 3) -> TransformersBackbone:
    """Build the backbone that `config` describes, with random weights and no network access."""
    with use_transformers() as transformers:
        model_class, model_config = _parse_config(transformers, config)
        model_config.num_channels = in_channels
        model = model_class(model_config)
    if not config.get("has_pooler", True):
        model.pooler = None
    return TransformersBackbone(model.requires_grad_(), config["image_processor"])


def load_transformers_backbone(
    name_or_directory: str, revision: str | None = None, in_channels: int = 3
) -> TransformersBackbone:
    """Load the image encoder of a Hub repository or a directory, in training mode. None of its code is executed."""
    config = read_transformers_config(name_or_directory, revision)
    channel_count = config["model"].get("num_channels", 3)
    if channel_count not in (3, in_channels):
        raise UsageError(f"{name_or_directory} has {channel_count} input channel(s), expected {in_channels}")
    with use_transformers() as transformers, _report_load_errors(name_or_directory):
        model_class, model_config = _parse_config(transformers, config)
        model, report = model_class.from_pretrained(
            name_or_directory,
            revision=revision,
            config=model_config,
            dtype=torch.float32,
            weights_only=True,
            ignore_mismatched_sizes=True,  # so that they are in `report`
            output_loading_info=True,
        )
        if hasattr(model, "peft_config"):
            raise UsageError(f"{name_or_directory} has a PEFT adapter: save the result of merge_and_unload() instead")
        _check_loaded_keys(model, report, name_or_directory)
        backbone = TransformersBackbone(model.requires_grad_().train(), config["image_processor"])
    log_assumed_statistics(config["image_processor"], name_or_directory)
    if channel_count == in_channels:
        return backbone
    adapted, state = build_transformers_backbone(config, in_channels), backbone.state_dict()
    for key, tensor in adapted.state_dict().items():
        if tensor.shape != state[key].shape:  # the first convolution
            state[key] = timm.models.adapt_input_conv(in_channels, state[key])
    adapted.load_state_dict(state)
    return adapted


def wrap_if_transformers[Module](module: Module) -> Module | nn.Module:
    """Return a backbone that holds a copy of the image encoder of a transformers model, or else `module` itself."""
    is_library_class = type(module).__module__.startswith("transformers.")
    if not is_library_class or not isinstance(module, sys.modules["transformers"].PreTrainedModel):
        return module
    source: Any = module
    name = type(module).__name__
    with use_transformers() as transformers:
        model_class = _get_model_class(transformers, _get_vision_config(source.config), name)
    model = next((submodule for submodule in source.modules() if isinstance(submodule, model_class)), None)
    if model is None:
        raise UsageError(f"{name} returns no pooled features: pass a {model_class.__name__}")
    processor_config = None
    if source.name_or_path:
        with suppress(OSError):  # the processor was never downloaded, or its directory has been deleted
            processor_config = load_processor_config(source.name_or_path, local_files_only=True)
    processor_config = processor_config or make_default_processor_config(model.config)
    log_assumed_statistics(processor_config, name)
    return TransformersBackbone(copy.deepcopy(model), processor_config)
