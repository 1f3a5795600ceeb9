"""Writes a classifier or a segmenter as one ONNX file that takes raw pixels, after verifying it against torch."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fastssl.exporting.task_usage_code import generate_task_usage_code
from fastssl.exporting.usage_code import serialize_preprocessing
from fastssl.inference.predictors.file_metadata import FALSE_ALARM_RATE_KEY, serialize_task
from fastssl.inference.predictors.loading import SavedModel, load_saved_model
from fastssl.inference.predictors.onnx_predictor import load_onnx_predictor
from fastssl.inference.predictors.predictor import ImageOutput, Predictor, create_torch_predictor
from fastssl.inference.predictors.sliding_windows import iter_blended_strips
from fastssl.models.dense_features import resize_feature_map
from fastssl.models.transformers_backbone import TransformersBackbone
from fastssl_pipelines.decoding.bands import REST
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.outputs import make_provenance_tag

MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit, less space for the nodes
MAX_ERROR = 2e-3
MAX_UINT8_RESIZE_ERROR = 2e-2  # timm's transform resizes in fixed point, so that some pixels differ by one level
TEST_SCALES = ((1, 1), (0.4, 0.7), (1.7, 1.3), (0.9, 2.9), (1.5, 0.6))  # (height, width), in input or tile sizes


def trace_network(network: nn.Module, images: torch.Tensor, **options: Any) -> Any:
    """Return the ONNX program of `network`, with a dynamic batch size. `options` are those of `torch.onnx.export`."""
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for module in network.modules():
        if isinstance(module, TransformersBackbone):  # the exporter fails on SDPA with a position bias, as in Swin
            module.model.set_attn_implementation("eager")
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(network, (images,), dynamic_shapes=({0: "batch"},), verbose=False, **options)


def _make_test_image(channel_count: int, shape: tuple[int, ...], generator: torch.Generator) -> np.ndarray:
    """Return uint8 [H, W, C]: smooth regions, plus noise that a resize without antialiasing would not average."""
    regions = resize_feature_map(torch.rand(1, channel_count, 5, 5, generator=generator), shape)[0]
    pixels = 192 * regions + 63 * torch.rand(regions.shape, generator=generator)
    return pixels.byte().movedim(0, 2).contiguous().numpy()


def _compute_output(predictor: Predictor, pixels: np.ndarray, tile_size: int | None = None) -> ImageOutput:
    if not tile_size:
        return next(predictor.iter_outputs([pixels]))
    strips = iter_blended_strips(predictor, lambda *window: pixels[window], pixels.shape[:2], tile_size)
    return ImageOutput(np.concatenate([probabilities for _, probabilities in strips], 1))


def _verify_file(path: Path, model: SavedModel) -> None:
    task, metadata, encoder, network, detector = model
    reference = create_torch_predictor(task, metadata, network, detector, torch.device("cpu"), torch.float32)
    predictor, generator = load_onnx_predictor(path), torch.Generator().manual_seed(0)
    tile_size = metadata.input_spec.read_options.tile if task.is_segmentation else None
    max_error = MAX_UINT8_RESIZE_ERROR if metadata.resizing else MAX_ERROR
    for scales in TEST_SCALES:
        height, width = shape = tuple(round(scale * (tile_size or encoder.preprocessing.size)) for scale in scales)
        pixels = _make_test_image(len(metadata.mean), shape, generator)
        actual, expected = _compute_output(predictor, pixels), _compute_output(reference, pixels, tile_size)
        distance_error = abs(actual.outlier_score - expected.outlier_score) * (detector.threshold if detector else 0)
        error = np.maximum(np.abs(actual.probabilities - expected.probabilities).max(), distance_error)
        if not error <= max_error:
            raise UsageError(
                f"at {width} x {height} px, onnxruntime's outputs differ from torch's by {error:.2g}, expected at most "
                f"{max_error}: nothing was written, so pass the model itself to `fastssl predict`"
            )


def _check_exportable(name: str | Path, model: SavedModel) -> None:
    if (byte_count := sum(tensor.nbytes for tensor in model.network.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise UsageError(f"{name} has {byte_count / 2**30:.1f} GiB of weights, and one ONNX file holds under 2 GiB")
    hint = "write it with `predict --save FILE.onnx`, which takes preprocessed images"
    if (resizing := model.encoder.preprocessing.resizing) and resizing.crop_mode == "border":
        raise UsageError(f"{name} pads its images (crop_mode=border), which the ONNX graph does not: {hint}")
    channel_count = len(model.metadata.mean)
    if (bands := model.metadata.input_spec.read_options.bands) and (REST in bands or len(bands) != channel_count):
        raise UsageError(f"{name} has --bands {' '.join(map(str, bands))}, expected {channel_count} indices: {hint}")


def export_task_model(name: str | Path, path: Path, module: nn.Module | None) -> str:
    """Write the ONNX file `path`, and return Python source that runs it. `module` is the custom backbone, if any."""
    import onnx

    from fastssl.exporting.onnx_graph import OPSET_VERSION, build_task_graph

    task, metadata, encoder, network, detector = model = load_saved_model(name, module)
    _check_exportable(name, model)
    images = torch.zeros(2, len(metadata.mean), *[encoder.preprocessing.size] * 2)
    graph = build_task_graph(trace_network(network, images, opset_version=OPSET_VERSION).model_proto, model)
    graph.doc_string = origin = make_provenance_tag("export")
    entries = {"usage": generate_task_usage_code(model, Path(path.name))}
    entries |= serialize_task(task, metadata.input_spec.read_options)
    entries |= {"preprocessing": serialize_preprocessing(encoder), "origin": origin}
    entries |= {FALSE_ALARM_RATE_KEY: str(detector.false_alarm_rate)} if detector else {}
    onnx.helper.set_model_props(graph, entries)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())
        _verify_file(temporary_path, model)
    return generate_task_usage_code(model, path)
