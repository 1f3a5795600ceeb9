"""Opens a fine-tuned run, its ONNX file or a file of `predict --save` as a `Predictor`."""

from pathlib import Path
from typing import NamedTuple, TypeGuard

from torch import nn

from fastssl.config.model_names import is_run_path
from fastssl.config.schema import Device, InferencePrecision
from fastssl.config.task_spec import TaskSpec
from fastssl.inference.encoders import Encoder, load_single_encoder
from fastssl.inference.predictors.file_metadata import parse_metadata, read_weights_metadata
from fastssl.inference.predictors.onnx_predictor import load_onnx_predictor
from fastssl.inference.predictors.outlier_detector import OutlierDetector
from fastssl.inference.predictors.predictor import ClassifierNetwork, Predictor, create_torch_predictor
from fastssl.inference.task_model import load_task_model
from fastssl.models.checkpoints.files import load_file
from fastssl.runs.model_metadata import ModelMetadata
from fastssl.runs.run_directory import RunDirectory
from fastssl.runtime import hardware
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.mirrors import get_local_path
from fastssl_pipelines.utils.outputs import make_provenance_tag
from fastssl_pipelines.utils.terminal import console


class SavedModel(NamedTuple):
    """A fine-tuned run, or a weights file of `predict --save`."""

    task: TaskSpec
    metadata: ModelMetadata
    encoder: Encoder
    network: nn.Module  # as `create_torch_predictor` expects it
    detector: OutlierDetector | None


def is_finetuned_run(model: object) -> bool:
    return is_run_path(model) and RunDirectory(model).load_spec().task is not None


def is_onnx_file(model: object) -> bool:
    return isinstance(model, str | Path) and Path(model).suffix == ".onnx" and not is_run_path(model)


def has_task_head(model: object) -> TypeGuard[str | Path]:
    """Whether `model` is for `load_predictor`, as opposed to a backbone that needs labelled images."""
    if is_finetuned_run(model) or is_onnx_file(model):
        return True
    if not isinstance(model, str | Path) or not (path := get_local_path(model)).is_file():
        return False
    return read_weights_metadata(path).get("origin") == make_provenance_tag("predict")


def _load_run_detector(run: RunDirectory) -> OutlierDetector | None:
    path = run.outlier_detector_path
    try:
        return OutlierDetector.parse(path.read_bytes()) if path.exists() else None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is corrupt: restore it, or delete it to predict without is_outlier") from error


def load_saved_model(model: str | Path, module: nn.Module | None = None) -> SavedModel:
    """Load the network on the CPU and in eval mode. `module` is its custom backbone, if any."""
    if is_run_path(model):
        run, (task, encoder, task_network) = RunDirectory(model), load_task_model(model, module)
        network = task_network if task.is_segmentation else ClassifierNetwork(encoder.backbone, task_network.head)
        metadata = ModelMetadata.from_run_spec(run.load_spec())
        return SavedModel(task, metadata, encoder, network.eval(), _load_run_detector(run))
    path = get_local_path(model)
    task, metadata, detector = parse_metadata(path, read_weights_metadata(path))
    with console.capture():  # it would report the head as not loaded
        tensors, encoder = load_file(path), load_single_encoder(path, module, None)
    head = nn.utils.skip_init(nn.Linear, *tensors["head.weight"].shape[::-1])
    head.load_state_dict({name: tensors[f"head.{name}"] for name in ("weight", "bias")})
    return SavedModel(task, metadata, encoder, ClassifierNetwork(encoder.backbone, head).eval(), detector)


def load_predictor(
    model: str | Path, module: nn.Module | None = None, device: Device = "auto", precision: InferencePrecision = "fp32"
) -> Predictor:
    """Load a `model` for which `has_task_head` is true. `module` is its custom backbone, if any."""
    if is_onnx_file(model):
        if device == "cuda" or precision in ("bf16", "fp16"):
            raise UsageError(f"{model} runs on the CPU in fp32: remove --device and --precision, or pass its run")
        return load_onnx_predictor(get_local_path(model))
    task, metadata, _, network, detector = load_saved_model(model, module)
    torch_device = hardware.resolve_device(device)
    hardware.configure_device(torch_device)
    return create_torch_predictor(
        task, metadata, network, detector, torch_device, hardware.resolve_inference_dtype(precision, torch_device)
    )
