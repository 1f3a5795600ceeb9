"""Export in the layout that `transformers.AutoModel` and `AutoImageProcessor` load."""

import inspect
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fastssl.exporting import hub
from fastssl.exporting.usage_code import describe_preprocessing, generate_usage_code
from fastssl.inference.encoders import Encoder
from fastssl.models.transformers_backbone import get_transformers_config
from fastssl.models.transformers_backbone.image_processor import make_processor_config
from fastssl.models.transformers_backbone.library import use_transformers
from fastssl.models.transformers_backbone.wrapper import has_pooler_head
from fastssl.models.weights import StateDict
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import UsageError, get_first_line

FILE_NAMES = (*hub.FILE_NAMES, "preprocessor_config.json")
TOLERANCE = 1e-4  # relative L2 error of the exported model's features


def make_test_images(encoder: Encoder) -> torch.Tensor:
    size = encoder.preprocessing.size
    return torch.randn(3, encoder.spec.bands, size, size, generator=torch.Generator().manual_seed(0))


def is_within_tolerance(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= TOLERANCE * expected.norm())


def _resample_position_table(model: Any, config: Any, state: StateDict, size: int) -> None:
    """Resample the table in `state` for a model that rejects other sizes than `config.image_size` by default."""
    key = next((key for key in state if "embeddings.position_embedding" in key), None)
    if not key or "interpolate_pos_encoding" not in inspect.signature(model.embeddings.forward).parameters:
        return
    *batch_shape, token_count, width = state[key].shape
    token_count += (size // config.patch_size) ** 2 - (config.image_size // config.patch_size) ** 2
    table = model.embeddings.interpolate_pos_encoding(torch.empty(1, token_count, width), size, size)
    state[key] = table.view(*batch_shape, token_count, width)
    config.image_size = size


@torch.no_grad()
def _make_checkpoint(encoder: Encoder, transformers: Any) -> tuple[Any, StateDict]:
    """Return the config and the weights with which the library's default call gives the features of `encoder`."""
    backbone: Any = encoder.backbone
    model, size = backbone.model, encoder.preprocessing.size
    config = transformers.AutoConfig.for_model(**get_transformers_config(backbone)["model"])
    config.architectures, config.dtype = [type(model).__name__], torch.float32
    state = backbone.state_dict()
    if getattr(config, "image_size", size) != size:
        _resample_position_table(model, config, state, size)
    if has_pooler_head(config):  # an identity, since AutoModel would initialise a missing pooler randomly
        width = config.hidden_size
        config.pooler_act, config.pooler_output_size = "linear", width
        state |= {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}
    state = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}
    images, reason = make_test_images(encoder), f"its features differ by more than {TOLERANCE}"
    try:
        outputs = type(model).from_pretrained(None, config=config, state_dict=dict(state))(images)
        if is_within_tolerance(backbone.pool_outputs(outputs), backbone(images)):
            return config, state
    except (RuntimeError, ValueError) as error:
        reason = get_first_line(error)
    raise UsageError(f"transformers cannot run this {config.model_type} at {size} px ({reason}): export a .pt file")


def write_transformers_directory(model: str | Path, encoder: Encoder, directory: Path) -> str:
    """Write the weights, the two configs and a model card. Return Python source that loads them."""
    size, mean, std, *_ = encoder.preprocessing
    with use_transformers() as transformers, torch.random.fork_rng(devices=[]):
        config, state = _make_checkpoint(encoder, transformers)
    resizing, origin = encoder.preprocessing.resizing or hub.RUN_RESIZING, {"origin": hub.PROVENANCE_TAG}
    processor_config = make_processor_config(size, mean, std, resizing.crop_pct, resizing.interpolation)
    model_config = json.loads(config.to_json_string()) | {"preprocessing": describe_preprocessing(encoder)}
    contents = (
        safetensors.torch.save(state, origin | {"format": "pt"}),
        json.dumps(origin | model_config, indent=2).encode(),
        hub.generate_model_card(model, encoder, directory, config.model_type).encode(),
        json.dumps(origin | processor_config, indent=2).encode(),
    )
    with ExitStack() as stack:  # no file is replaced until all are written
        for name, content in zip(FILE_NAMES, contents, strict=True):
            stack.enter_context(atomic_write(directory / name)).write_bytes(content)
    return generate_usage_code(encoder, directory, is_hub=True)
