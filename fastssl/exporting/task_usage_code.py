"""Generate the Python source that runs the ONNX file of `task_export` with only onnxruntime, NumPy and Pillow."""

import json
from pathlib import Path

from fastssl.inference.predictors.loading import SavedModel

_SESSION = """\
import {modules}
import numpy as np
import onnxruntime
{pillow_import}
session = onnxruntime.InferenceSession({path!r})
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
"""
_LOAD_COLOR_IMAGE = """
def load_image(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"{path} has over 8 bits, and the model takes uint8")
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # an invalid profile is ignored
            image = image.convert("RGB") if image.mode == "P" else image
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    return np.asarray(image.convert("RGB"))
"""
_LOAD_HIGH_BIT_DEPTH_IMAGE = """
def load_image(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if not image.mode.startswith(("I", "F")):  # Pillow would truncate high-bit-depth colour
        raise ValueError(f"{path} is not high-bit-depth greyscale: pass its raw values to predict() as an array")
    return np.asarray(image)
"""
_PREDICT = """
def predict(image):  # {description}
    pixels = np.atleast_3d({pixels}){cast}
    {outputs} = {call}
    return {result}
"""
_RESULTS = {
    "classification": "classes[probabilities.argmax()], float(probabilities.max())",
    "multi_label": "{name: float(value) for name, value in zip(classes, probabilities) if value > 0.5}",
    "segmentation": "mask  # uint8 [H, W], whose values index `classes`",
}


def _describe_array(model: SavedModel) -> str:
    options, intensity_range = model.metadata.input_spec
    values = "raw values" if intensity_range else "uint8"
    channels = f"{max(map(int, options.bands))} or more" if options.bands else str(len(model.metadata.mean))
    return f"{values} [H, W, {channels}]" + ", with NaN for no-data" * bool(intensity_range)


def _generate_output_code(model: SavedModel) -> dict[str, str]:
    """Return the fields of `_PREDICT` that run the session. A classifier's last result is `is_outlier`."""
    names, result = ["mask" if model.task.is_segmentation else "probabilities"], _RESULTS[model.task.kind]
    call = 'session.run({}, {{"images": pixels[None]}})'
    if model.detector:
        names, call = [*names, "outlier_score"], f"(batch[0] for batch in {call})"
        result += ", bool(outlier_score > 1)  # the last is is_outlier"
    else:
        call += "[0][0]"
        result += "" if model.task.is_segmentation else ", None  # is_outlier is unknown: too few images were labelled"
    return {"outputs": ", ".join(names), "call": call.format(json.dumps(names)), "result": result}


def generate_task_usage_code(model: SavedModel, path: Path) -> str:
    """Return source that defines `session`, `classes` and `predict`, which takes a path if Pillow reads the bands."""
    options, intensity_range = model.metadata.input_spec
    uses_color_bands = max(map(int, options.bands)) <= 3 if options.bands else model.encoder.is_color
    modules, pillow_modules, loader = "json", "", ""
    if intensity_range and (uses_color_bands or (len(model.metadata.mean) == 1 and not options.bands)):
        pillow_modules, loader = "Image, ImageOps", _LOAD_HIGH_BIT_DEPTH_IMAGE
    elif uses_color_bands:
        modules, pillow_modules, loader = "contextlib, io, json", "Image, ImageCms, ImageOps", _LOAD_COLOR_IMAGE
    pillow_import = f"from PIL import {pillow_modules}\n" if loader else ""
    description = "a path, or " * bool(loader) + _describe_array(model)
    if options.tile and not model.task.is_segmentation:
        description += f". Pass tiles of {options.tile} px, as in training"
    predict = _PREDICT.format(
        description=description,
        pixels="image if isinstance(image, np.ndarray) else load_image(image)" if loader else "image",
        cast=".astype(np.float32)" if intensity_range else "",
        **_generate_output_code(model),
    )
    return _SESSION.format(modules=modules, pillow_import=pillow_import, path=str(path)) + loader + predict
