"""Generate the Python source that loads an exported model and preprocesses its input without fastssl."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fastssl.exporting.transformers_code import generate_transformers_code
from fastssl.inference.encoders import Encoder
from fastssl.inference.preprocessing import Resizing
from fastssl.models.backbones import generate_backbone_code
from fastssl.models.pretrained import get_pooling_dims
from fastssl_pipelines.views.parameters import MAX_WINDOWS

_TORCH_MODEL = """\
import {libraries}
{imports}from torchvision.transforms.v2 import functional as F

{model}
model.eval()

class WindowMean(type(model)):
    def forward(self, x):
        if x.ndim == 5:  # [N, windows, C, H, W], for an aspect ratio of 2 or more
            return self.forward(x.flatten(0, 1)).unflatten(0, x.shape[:2]).mean(1)
        return super().forward(x)

model.__class__ = WindowMean
"""
_ONNX_MODEL = """\
import onnxruntime, torch
from torchvision.transforms.v2 import functional as F

session = onnxruntime.InferenceSession({path!r})

def model(images):
    if images.ndim == 5:  # [N, windows, C, H, W], for an aspect ratio of 2 or more
        return model(images.flatten(0, 1)).unflatten(0, images.shape[:2]).mean(1)
    return torch.from_numpy(session.run(None, {{"images": images.numpy()}})[0])
"""
_POOLING = """

class Pooled(type(model)):
    def forward(self, x):
        return super().forward(x).mean({dims})

model.__class__ = Pooled"""
_HEAD = "\nmodel = nn.Sequential(OrderedDict(backbone=model, flatten=nn.Flatten(), head=nn.Linear({}, {})))"
_TIMM_TRANSFORM = """
from timm.data import create_transform

{name} = create_transform({size}, mean={mean}, std={std}{resizing})  # takes an upright RGB PIL image
"""
_TIMM_WINDOWS = """\
window_transform = create_transform({size}, mean={mean}, std={std}{resizing})

def preprocess(image):
    if image.width == image.height:
        return square_transform(image)
    windows = [F.to_pil_image(window) for window in split_windows(F.to_image(image))]
    return torch.stack([window_transform(window) for window in windows]).squeeze(0)
"""
_SPLIT_WINDOWS = f"""
def split_windows(x):  # floor(aspect ratio) windows along the longer edge of [C, H, W]
    length = max(x.shape[1:])
    count = min(length // min(x.shape[1:]), {MAX_WINDOWS})
    return x.tensor_split([length * i // count for i in range(1, count)], 1 if x.shape[1] == length else 2)
"""
_FROM_PIL_IMAGE = """
def preprocess(image):  # an upright RGB PIL image
    x = F.to_dtype(F.to_image(image), torch.float32, scale=True)
"""
_FROM_ARRAY = """
import numpy as np

def preprocess(image):  # raw pixel values, as an array [H, W] or [H, W, C]
    x = np.atleast_3d(image){channel_index}
{rescale}    x = torch.tensor(np.ascontiguousarray(x)).permute(2, 0, 1).float(){expand} / 255
"""
_RESCALE = """\
    if x.dtype != np.uint8:  # pass no-data pixels as NaN
        black, white = np.float32({black}), np.float32({white})
        x = np.rint(np.nan_to_num((x - black) * (255 / (white - black))).clip(0, 255))
"""
_REQUIRE_UINT8 = '    assert x.dtype == np.uint8, f"expected uint8, got {x.dtype}: the model has no intensity range"\n'
_RESIZE_WINDOWS = """\
    x = torch.stack([F.resize(window, [{size}, {size}]) for window in split_windows(x)]).squeeze(0)
    return F.normalize(x, {mean}, {std})
"""


def accepts_pil_images(encoder: Encoder) -> bool:
    """Return whether the input is 8-bit RGB, with no channel selection or intensity range."""
    return encoder.is_color and not encoder.selected_channels and not encoder.preprocessing.levels


def describe_preprocessing(encoder: Encoder) -> dict[str, Any]:
    """Return the preprocessing as JSON metadata, for other languages. `bands` holds one-based channel indices."""
    size, mean, std, resizing, intensity_range = encoder.preprocessing
    black, white = (np.asarray(bound).tolist() for bound in intensity_range or (None, None))
    channels = encoder.selected_channels or range(1, len(mean) + 1)
    statistics = {"black": black, "white": white, "mean": list(mean), "std": list(std)}
    is_padded = resizing and resizing.crop_mode == "border"
    return {"size": size, "bands": list(channels), **statistics, "max_windows": 1 if is_padded else MAX_WINDOWS}


def serialize_preprocessing(encoder: Encoder) -> str:
    """Return the record that `ModelMetadata.from_record` parses."""
    record = describe_preprocessing(encoder) | {"backbone": encoder.spec.model_dump()}
    resizing = encoder.preprocessing.resizing
    return json.dumps(record | ({"timm_resizing": list(resizing)} if resizing else {}))


def _format_resizing(resizing: Resizing) -> str:
    return "".join(f", {key}={value!r}" for key, value in resizing._asdict().items())


def _generate_preprocessing_code(encoder: Encoder) -> str:
    """Define `preprocess`, which returns [C, H, W], or [windows, C, H, W] for an aspect ratio of 2 or more."""
    fields = describe_preprocessing(encoder)
    if resizing := encoder.preprocessing.resizing:
        if resizing.crop_mode == "border":
            return _TIMM_TRANSFORM.format(**fields, name="preprocess", resizing=_format_resizing(resizing))
        square_code = _TIMM_TRANSFORM.format(**fields, name="square_transform", resizing=_format_resizing(resizing))
        window_resizing = _format_resizing(resizing._replace(crop_pct=1.0, crop_mode="squash"))
        return square_code + _TIMM_WINDOWS.format(**fields, resizing=window_resizing) + _SPLIT_WINDOWS
    resize_code = _RESIZE_WINDOWS.format(**fields) + _SPLIT_WINDOWS
    if accepts_pil_images(encoder):
        return _FROM_PIL_IMAGE + resize_code
    channel_index = f"[..., {[band - 1 for band in fields['bands']]}]" if encoder.selected_channels else ""
    rescale = _RESCALE.format(**fields) if encoder.preprocessing.levels else _REQUIRE_UINT8
    expand = ".expand(3, -1, -1)" if encoder.is_color else ""
    return _FROM_ARRAY.format(channel_index=channel_index, rescale=rescale, expand=expand) + resize_code


def generate_template_usage_code(encoder: Encoder, path: Path, template: Path) -> str:
    """Return source that defines only `preprocess`, for a file that the user's own code loads."""
    imports = "import torch\nfrom torchvision.transforms.v2 import functional as F\n"
    return f"# Load {str(path)!r} as you load {str(template)!r}.\n{imports}{_generate_preprocessing_code(encoder)}"


def generate_usage_code(encoder: Encoder, path: Path, head: nn.Linear | None = None, is_hub: bool = False) -> str:
    """Return source that defines `model` and `preprocess` for a file, or for a directory if `is_hub`."""
    if path.suffix == ".onnx" and not is_hub:
        return _ONNX_MODEL.format(path=str(path)) + _generate_preprocessing_code(encoder)
    load = "load_file" if path.suffix == ".safetensors" else "torch.load"
    imports = "from safetensors.torch import load_file\n" if load == "load_file" and not is_hub else ""
    # A backbone that returns a feature map or tokens is pooled as in `pretrained.add_pooling`.
    pooling = _POOLING.format(dims=dims) if (dims := get_pooling_dims(encoder.backbone)) else ""
    libraries = "timm, torch"
    if encoder.spec.is_transformers_model:
        libraries, imports = "torch, transformers", f"{imports}from torch import nn\n"
        model = generate_transformers_code(encoder, path, head, None if is_hub else load)
    elif is_hub:  # timm's own transform lacks windows, channel selection and intensity scaling
        model = f"model = timm.create_model({f'local-dir:{path}'!r}, pretrained=True){pooling}"
    else:
        imports += "from torch import nn\n"
        model = generate_backbone_code(encoder.spec) + pooling
        if head:
            imports += "from collections import OrderedDict\n"
            model += _HEAD.format(head.in_features, head.out_features)
        model += f"\nmodel.load_state_dict({load}({str(path)!r}))"
    code = _TORCH_MODEL.format(libraries=libraries, imports=imports, model=model)
    return code + _generate_preprocessing_code(encoder)
