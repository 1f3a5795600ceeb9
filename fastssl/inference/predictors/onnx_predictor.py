"""Runs an ONNX file that `export` or `predict --save` wrote, with onnxruntime on the CPU."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastssl.inference.predictors.file_metadata import FALSE_ALARM_RATE_KEY, parse_metadata
from fastssl.inference.predictors.predictor import ImageOutput, Predictor, create_torch_predictor
from fastssl.runtime.cpu_scheduler import wait_for_time_slice
from fastssl_pipelines.preparation.spec import ModelInputSpec
from fastssl_pipelines.utils.errors import UsageError, get_first_line


class _SessionNetwork(nn.Module):
    """The network of `predict --save`, from normalised images to logits and features."""

    def __init__(self, session: Any) -> None:
        super().__init__()
        self.run_session = lambda inputs: session.run(None, inputs)  # unlike a session, a function can be deep-copied

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, self.run_session({"images": images.contiguous().numpy()})))


def restore_raw_pixels(pixels: np.ndarray, input_spec: ModelInputSpec) -> np.ndarray:
    """Invert the intensity scaling and the band selection of decoded `pixels`, since the graph applies both."""
    if input_spec.intensity_range:
        pixels = input_spec.intensity_range.to_source_values(pixels).astype(np.float32)
    if not input_spec.read_options.bands:
        return pixels
    indices = np.array(input_spec.read_options.bands) - 1
    raw_pixels = np.zeros((*pixels.shape[:2], indices.max() + 1), pixels.dtype)
    raw_pixels[..., indices] = pixels
    return raw_pixels


def _create_session(path: Path) -> Any:
    if not find_spec("onnxruntime"):
        raise UsageError(f"{path} needs onnxruntime, which is not installed: run `pip install onnxruntime`")
    import onnxruntime

    if not path.is_file():
        raise UsageError(f"{path} {'is not a file' if path.exists() else 'does not exist'}: expected an ONNX file")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's error types have no common base
        raise UsageError(f"{path} is not a valid ONNX file ({get_first_line(error)}): write it again") from error


def load_onnx_predictor(path: Path) -> Predictor:
    session = _create_session(path)
    entries = session.get_modelmeta().custom_metadata_map
    task, metadata, detector = parse_metadata(path, entries)
    if session.get_outputs()[0].name == "logits":
        network = _SessionNetwork(session)
        return create_torch_predictor(task, metadata, network, detector, torch.device("cpu"), torch.float32)
    false_alarm_rate = float(entries[FALSE_ALARM_RATE_KEY]) if FALSE_ALARM_RATE_KEY in entries else None
    output_names = ["probabilities", "outlier_score"] if false_alarm_rate else ["probabilities"]

    def iter_outputs(images: Iterable[np.ndarray]) -> Iterator[ImageOutput]:
        for pixels in images:
            wait_for_time_slice()
            inputs = {"images": restore_raw_pixels(pixels, metadata.input_spec)[None]}
            yield ImageOutput(*(batch[0] for batch in session.run(output_names, inputs)))

    return Predictor(task, metadata, iter_outputs, false_alarm_rate)
