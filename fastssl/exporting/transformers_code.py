"""Generate the Python source that loads an exported model of transformers."""

import pprint
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastssl.inference.encoders import Encoder
from fastssl.models.transformers_backbone import get_transformers_config

_FROM_FILE = """\
state = {load}({path!r})
{split_state}config = transformers.AutoConfig.for_model(**{config})
encoder = transformers.{class_name}.from_pretrained(None, config=config, state_dict=state{options})
"""
_SPLIT_STATE = """\
head = nn.Linear({}, {})
head.load_state_dict({{name: state.pop(f"head.{{name}}") for name in ("weight", "bias")}})
state = {{key.removeprefix("backbone."): tensor for key, tensor in state.items()}}
"""
_PAD_WINDOWS = """\
for layer in encoder.modules():  # pad a feature map that is smaller than a window
    if hasattr(layer, "set_shift_and_window_size"):
        layer.set_shift_and_window_size = lambda size, layer=layer, shift=layer.shift_size: setattr(
            layer, "shift_size", shift * (min(size) > layer.window_size)
        )
"""
_MODEL = """
class Backbone(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x):
        return self.encoder(x{options}).{pooling}

model = {model}"""


@torch.no_grad()
def _generate_pooling_code(encoder: Encoder) -> str:
    """Return the expression that `TransformersBackbone.pool_outputs` evaluates for this model."""
    backbone: Any = encoder.backbone
    outputs = backbone.run_model(torch.zeros(1, encoder.spec.bands, *[encoder.preprocessing.size] * 2))
    if outputs.get("pooler_output") is not None:
        return "pooler_output.flatten(1)"
    if outputs.last_hidden_state.ndim == 4:
        return "last_hidden_state.mean((2, 3))"
    return "last_hidden_state[:, 0]" if backbone.has_class_token else "last_hidden_state.mean(1)"


def generate_transformers_code(encoder: Encoder, path: Path, head: nn.Linear | None, load: str | None) -> str:
    """Define `model` from the file `path`, which the function named `load` reads, or else from that directory."""
    backbone: Any = encoder.backbone
    code = f"encoder = transformers.AutoModel.from_pretrained({str(path)!r})\n"
    if load:
        code = _FROM_FILE.format(
            load=load,
            path=str(path),
            split_state=_SPLIT_STATE.format(head.in_features, head.out_features) if head else "",
            config=pprint.pformat(get_transformers_config(backbone)["model"], compact=True, width=120),
            class_name=type(backbone.model).__name__,
            options=", add_pooling_layer=False" if getattr(backbone.model, "pooler", True) is None else "",
        )
        code += _PAD_WINDOWS if any(hasattr(layer, "configured_shift_size") for layer in backbone.modules()) else ""
    return code + _MODEL.format(
        options="".join(f", {key}={value}" for key, value in backbone.forward_options.items()),
        pooling=_generate_pooling_code(encoder),
        model="nn.Sequential(Backbone(encoder), head)" if head else "Backbone(encoder)",
    )
