"""`fastssl export`: write a model that loads without fastssl."""

import warnings
import zipfile
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from fastssl.config.model_names import is_model_path
from fastssl.config.task_spec import TaskSpec
from fastssl.exporting import hub, transformers_directory
from fastssl.exporting.conversion import convert_to_transformers
from fastssl.exporting.task_export import export_task_model, trace_network
from fastssl.exporting.usage_code import generate_template_usage_code, generate_usage_code, serialize_preprocessing
from fastssl.inference.encoders import Encoder, load_single_encoder
from fastssl.inference.predictors.file_metadata import DETECTOR_KEY, append_torch_metadata, serialize_task
from fastssl.inference.predictors.loading import has_task_head, is_onnx_file
from fastssl.inference.predictors.outlier_detector import OutlierDetector
from fastssl.inference.predictors.predictor import ClassifierNetwork
from fastssl.models import checkpoints, weights
from fastssl.runs.model_loader import open_model
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.utils.atomic import atomic_write, sync_to_disk
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.mirrors import get_local_path
from fastssl_pipelines.utils.outputs import check_replaceable, is_run_directory, make_provenance_tag, write_zip_comment
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.url_arguments import accept_urls

FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx")
ONNX_TOLERANCE = 1e-3  # relative L2 error of onnxruntime's output


def _write_onnx(network: nn.Module, images: torch.Tensor, path: Path, metadata: dict) -> None:
    """Trace `network` on a part of `images`, and verify the file on all, which also tests the dynamic batch size."""
    import onnxruntime

    is_classifier = isinstance(network, ClassifierNetwork)
    output_names = ["logits", "features"] if is_classifier else ["features"]
    path.parent.mkdir(parents=True, exist_ok=True)
    # A large model refers to its external weights file by name, so both are staged under their final names.
    with warnings.catch_warnings(action="ignore"), TemporaryDirectory(prefix=".partial-", dir=path.parent) as staging:
        model_path = Path(staging, path.name)
        program = trace_network(network, images[:2], input_names=["images"], output_names=output_names)
        program.model.doc_string = metadata["origin"]
        program.model.metadata_props.update(metadata)
        program.save(model_path, external_data=False)
        actual = torch.from_numpy(onnxruntime.InferenceSession(model_path).run(None, {"images": images.numpy()})[0])
        expected = (network(images)[0] if is_classifier else network(images)).detach()
        if not (actual - expected).norm() <= ONNX_TOLERANCE * expected.norm():
            raise UsageError(f"onnxruntime differs from torch by more than {ONNX_TOLERANCE:.1%}: export .safetensors")
        for staged_path in sorted(Path(staging).iterdir(), reverse=True):  # NAME.data before NAME
            sync_to_disk(staged_path)
            staged_path.replace(path.with_name(staged_path.name))
        sync_to_disk(path.parent)


def _check_output_file(path: Path, command: str, overwrite: bool) -> None:
    check_replaceable(path, make_provenance_tag(command), overwrite)
    if not overwrite and is_run_directory(path.parent):
        # A run would load a file with one of these names, even if it has not written that file yet.
        run = RunDirectory(path.parent)
        weights_paths = run.weights_path, run.initial_weights_path, run.head_weights_path
        if path in (*weights_paths, run.checkpoint_path, run.previous_checkpoint_path):
            raise UsageError(f"{path} belongs to a run: choose another --out, or pass --overwrite")
    if path.suffix == ".onnx" and not path.exists():  # otherwise NAME.data belongs to the file checked above
        check_replaceable(path.with_name(f"{path.name}.data"), make_provenance_tag(command), overwrite)
    if path.suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UsageError("ONNX export is not installed: run `pip install onnx onnxscript onnxruntime`")


def _write_model(network: nn.Module, encoder: Encoder, path: Path, metadata: dict[str, str]) -> None:
    metadata = metadata | {"preprocessing": serialize_preprocessing(encoder)}
    if path.suffix == ".onnx":
        _write_onnx(network, transformers_directory.make_test_images(encoder), path, metadata)
    elif path.suffix == ".safetensors":
        weights.save_weights(path, network, metadata)
    else:
        with atomic_write(path) as temporary_path:
            with temporary_path.open("wb") as file:
                torch.save({name: tensor.contiguous() for name, tensor in network.state_dict().items()}, file)
            if "classes" in metadata:
                append_torch_metadata(temporary_path, metadata)
            write_zip_comment(temporary_path, f"{metadata['origin']}\n{metadata['preprocessing']}")


def check_classifier_path(save: str | Path, overwrite: bool) -> Path:
    """Validate the --save option of `predict`, and return its path."""
    path = Path(save).expanduser()
    if path.suffix not in FILE_SUFFIXES or path.is_dir():
        raise UsageError(f"cannot write --save {path}: expected a file name that ends in .safetensors, .pt or .onnx")
    _check_output_file(path, "predict", overwrite)
    return path


def save_classifier(
    encoder: Encoder,
    head: nn.Linear,
    detector: OutlierDetector | None,
    classes: list[str],
    path: Path,
    read_options: ReadOptions,
) -> str:
    """Write one network from images to logits. Return Python source that defines `model`, `preprocess`, `classes`."""
    classes_code = f"\nclasses = {classes!r}  # model(images).softmax(1) gives the class probabilities\n"
    usage = generate_usage_code(encoder, Path(path.name), head) + classes_code
    metadata = {"origin": make_provenance_tag("predict"), "usage": usage}
    metadata |= serialize_task(TaskSpec(kind="classification", class_names=tuple(classes)), read_options)
    metadata |= {DETECTOR_KEY: detector.serialize()} if detector else {}
    _write_model(ClassifierNetwork(encoder.backbone, head).eval(), encoder, path, metadata)
    return generate_usage_code(encoder, path, head) + classes_code


def _check_template_output(path: Path, template: Path, overwrite: bool) -> None:
    suffixes = (".safetensors",) if template.suffix == ".safetensors" else (template.suffix, ".pt", ".pth")
    if path.suffix not in suffixes or path.is_dir():
        raise UsageError(f"cannot write --out {path} like {template}: expected a file name that ends in {suffixes[0]}")
    check_replaceable(path, make_provenance_tag("export"), overwrite, template)
    _check_output_file(path, "export", overwrite)


def _write_like_template(encoder: Encoder, template: Path, path: Path) -> str:
    metadata = {"origin": make_provenance_tag("export"), "preprocessing": serialize_preprocessing(encoder)}
    with atomic_write(path) as temporary_path:
        checkpoints.write_checkpoint_like(template, encoder.backbone, temporary_path, metadata)
        if zipfile.is_zipfile(temporary_path):
            write_zip_comment(temporary_path, "\n".join(metadata.values()))
    return generate_template_usage_code(encoder, path, template)


def _write_directory(model: str | Path, encoder: Encoder, path: Path, overwrite: bool) -> str:
    is_transformers_model = encoder.spec.is_transformers_model
    for name in transformers_directory.FILE_NAMES if is_transformers_model else hub.FILE_NAMES:
        check_replaceable(path / name, make_provenance_tag("export"), overwrite)
    if is_transformers_model:
        return transformers_directory.write_transformers_directory(model, encoder, path)
    return hub.write_hub_directory(model, encoder, path)


def _export_backbone(
    run: str | Path,
    out: str | Path,
    overwrite: bool,
    size: int | None,
    backbone: nn.Module | str | None,
    like: str | Path | None,
) -> str:
    path = Path(out).expanduser()
    if like is not None and is_model_path(like) and (template := get_local_path(like)).is_file():
        _check_template_output(path, template, overwrite)
        return _write_like_template(load_single_encoder(run, backbone, size), template, path)
    like_spec = None if like is None else open_model(like).get_architecture()
    if path.suffix in FILE_SUFFIXES and not path.is_dir():
        if like is not None:
            raise UsageError(f"--like {like} is not a file, so --out {path} must be a directory")
        _check_output_file(path, "export", overwrite)
        encoder = load_single_encoder(run, backbone, size)
        metadata = {"origin": make_provenance_tag("export"), "usage": generate_usage_code(encoder, Path(path.name))}
        _write_model(encoder.backbone, encoder, path, metadata)
        return generate_usage_code(encoder, path)
    is_directory = not path.suffix or path.is_dir() or str(out).endswith("/")
    if not is_directory or path.is_file() or path.suffix in FILE_SUFFIXES:
        raise UsageError(f"cannot write --out {path}: expected a name that ends in .safetensors, .pt, .onnx or a slash")
    encoder = load_single_encoder(run, backbone, size)
    if like_spec and like_spec.transformers_config:
        encoder = convert_to_transformers(encoder, like_spec.transformers_config, str(like))
    elif like_spec and not like_spec.has_architecture(encoder.spec.name):
        raise UsageError(f"cannot write {encoder.spec.name} like {like}, which is a {like_spec.name}: remove --like")
    return _write_directory(run, encoder, path, overwrite)


@accept_urls()
def export(
    run: str | Path,
    out: str | Path,
    overwrite: bool = False,
    size: int | None = None,
    backbone: nn.Module | str | None = None,
    like: str | Path | None = None,
) -> str:
    """Export a backbone, and return Python source that defines `model` and `preprocess` for it.

    The .onnx file of a fine-tuned run, or of a weights file of `predict --save`, is its whole classifier or segmenter,
    from raw pixels, and the source defines `predict` and `classes`. Other formats hold only its backbone.

    Args:
        run: A run directory, a checkpoint file or a pretrained model.
        out: A .safetensors, .pt or .onnx file, or a directory for timm or transformers and the Hugging Face Hub.
        overwrite: Replace existing files that `export` did not write.
        size: The input size in pixels. Default: the model's.
        backbone: An instance of the custom module that the run trained, or the architecture of a checkpoint file.
        like: A checkpoint file, `hf-hub:` repository or `local-dir:` directory whose layout to write. For a file,
            the source defines only `preprocess`.
    """
    path = Path(out).expanduser()
    if has_task_head(run) and not is_onnx_file(run) and path.suffix == ".onnx" and not path.is_dir() and like is None:
        if size or isinstance(backbone, str):
            raise UsageError(f"{run} has its own input size and architecture: remove size= and backbone=")
        _check_output_file(path, "export", overwrite)
        return export_task_model(run, path, backbone)
    usage = _export_backbone(run, out, overwrite, size, backbone, like)
    if has_task_head(run):
        logger.warning(f"{out} holds the backbone of {run} without its head: for the whole model, pass --out FILE.onnx")
    return usage
