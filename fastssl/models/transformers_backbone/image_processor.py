"""Translates the config of an image processor into timm's `pretrained_cfg`."""

import json
from typing import Any

import numpy as np
from PIL import Image

from fastssl.models.transformers_backbone.library import has_file, use_transformers
from fastssl.runtime.lazy_imports import timm
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger

DEFAULT_SIZE = 224
CONVNEXT_UNCROPPED_SIZE = 384  # from this size, ConvNextImageProcessor ignores its `crop_pct`
# The name in `timm.data` of the released models' statistics, by `model_type`. All other types default to ImageNet's.
DEFAULT_STATISTICS = {
    **dict.fromkeys(("vit", "beit", "ijepa", "siglip_vision_model"), "IMAGENET_INCEPTION"),
    "clip_vision_model": "OPENAI_CLIP",
}
TEST_COLOR = (40, 120, 230)


def _get_edge_length(size: dict[str, int]) -> int:
    return size.get("shortest_edge") or size["height"]


def make_pretrained_cfg(processor: dict[str, Any]) -> dict[str, Any]:
    """Return the input size, resizing and statistics of the config `processor`, for pixel values in [0, 1]."""
    size = resized_size = _get_edge_length(processor["size"])
    crop_mode = "center" if processor["size"].get("shortest_edge") else "squash"
    if processor.get("do_center_crop"):
        size = _get_edge_length(processor["crop_size"])
    crop_pct = min(1.0, size / resized_size)
    if processor.get("crop_pct"):
        crop_pct, crop_mode = (processor["crop_pct"], "center") if size < CONVNEXT_UNCROPPED_SIZE else (1.0, "squash")
    scale = 255 * (processor["rescale_factor"] if processor.get("do_rescale") else 1)
    is_normalized = processor.get("do_normalize")
    statistics = (processor["image_mean"], processor["image_std"]) if is_normalized else (0, 1)
    mean, std = (np.divide(values if np.ndim(values) else [values] * 3, scale).tolist() for values in statistics)
    return {
        "input_size": (len(mean), size, size),
        "mean": tuple(mean),
        "std": tuple(std),
        "crop_pct": crop_pct,
        "crop_mode": crop_mode,
        "interpolation": "bilinear" if processor.get("resample") == Image.Resampling.BILINEAR else "bicubic",
        "fixed_input_size": False,
    }


def make_processor_config(
    size: int, mean: tuple[float, ...], std: tuple[float, ...], crop_pct: float = 1.0, interpolation: str = "bilinear"
) -> dict[str, Any]:
    """Return the config of a processor that resizes an image to a square, and keeps its central `crop_pct`."""
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": len(mean) == 3,
        "do_resize": True,
        "size": dict.fromkeys(("height", "width"), int(size / crop_pct)),
        "resample": int(Image.Resampling[interpolation.upper()]),
        "do_center_crop": crop_pct < 1,
        "crop_size": dict.fromkeys(("height", "width"), size),
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": list(mean),
        "image_std": list(std),
    }


def make_default_processor_config(model_config: Any) -> dict[str, Any]:
    prefix = DEFAULT_STATISTICS.get(model_config.model_type, "IMAGENET_DEFAULT")
    mean, std = getattr(timm.data, f"{prefix}_MEAN"), getattr(timm.data, f"{prefix}_STD")
    size = np.min(getattr(model_config, "image_size", None) or DEFAULT_SIZE)
    # DINOv2 is configured for the 518 px of its last training phase, but its processor has the default size.
    is_dinov2 = model_config.model_type.startswith("dinov2")
    return make_processor_config(int(min(size, DEFAULT_SIZE) if is_dinov2 else size), mean, std) | {"is_assumed": True}


def log_assumed_statistics(processor: dict[str, Any], name: str) -> None:
    if processor.get("is_assumed"):
        statistics = f"mean {processor['image_mean']} and std {processor['image_std']}"
        logger.warning(f"{name} has no preprocessor_config.json, so its inputs are normalised with {statistics}")


def load_processor_config(source: str, **hub_options: Any) -> dict[str, Any] | None:
    """Return the config of the image processor of `source` with its class's defaults, or None if it has none."""
    with use_transformers() as transformers:
        file_names = ("preprocessor_config.json", "processor_config.json")
        if not any(has_file(source, name, **hub_options) for name in file_names):
            return None
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False, **hub_options)
        config = json.loads(processor.to_json_string())
        pretrained_cfg = make_pretrained_cfg(config)
        if len(pretrained_cfg["mean"]) == 3:
            image = Image.new("RGB", pretrained_cfg["input_size"][1:], TEST_COLOR)
            actual = processor(images=image, return_tensors="pt")["pixel_values"].mean((0, 2, 3))
            expected = (np.divide(TEST_COLOR, 255) - pretrained_cfg["mean"]) / pretrained_cfg["std"]
            if not np.allclose(actual, expected, rtol=1e-3, atol=1e-3):
                raise UsageError(
                    f"{source} has a {type(processor).__name__} that does more than resize and normalise RGB images: "
                    "choose another model"
                )
    return config
