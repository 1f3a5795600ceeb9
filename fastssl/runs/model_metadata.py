"""What a run, or a weights file that fastssl wrote, records about its architecture and input. Imports no torch."""

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors

from fastssl.config.backbone_spec import BackboneSpec
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec
from fastssl_pipelines.decoding.intensity import IntensityRange
from fastssl_pipelines.preparation.spec import NO_INPUT_SPEC, ModelInputSpec
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.utils.mirrors import get_local_path
from fastssl_pipelines.utils.outputs import is_run_directory, make_provenance_tag


class ModelMetadata(NamedTuple):
    """A field is empty if the model does not record it."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    size: int | None = None
    backbone: BackboneSpec | None = None
    input_spec: ModelInputSpec = NO_INPUT_SPEC
    resizing: tuple[float, str, str] | None = None
    """The `crop_pct`, `crop_mode` and `interpolation` of a pretrained model."""

    @classmethod
    def from_run_spec(cls, spec: RunSpec) -> Self:
        return cls(spec.mean, spec.std, spec.image_size, spec.backbone, spec.input_spec)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Parse the `preprocessing` record of an exported file, or of a run's weights."""
        mean, bands = tuple(record["mean"]), tuple(record.get("bands") or ())
        bounds: list[Any] = [record.get(key) for key in ("black", "white")]
        bounds = [tuple(bound) if isinstance(bound, list) else bound for bound in bounds]
        input_spec = ModelInputSpec(
            ReadOptions(bands=bands if bands not in ((), tuple(range(1, len(mean) + 1))) else None),
            None if None in bounds else IntensityRange(*bounds),
        )
        backbone = BackboneSpec(**record["backbone"]) if "backbone" in record else None
        resizing = tuple(record["timm_resizing"]) if "timm_resizing" in record else None
        return cls(mean, tuple(record["std"]), int(record["size"]), backbone, input_spec, resizing)


def format_statistics(metadata: ModelMetadata, origin: str) -> str:
    mean, std = (" ".join(f"{value:.3g}" for value in values) for values in (metadata.mean, metadata.std))
    return f"the statistics of {origin}: mean {mean}, std {std}"


def make_file_metadata(spec: RunSpec) -> dict[str, str]:
    """Return the safetensors metadata of a run's weights, so that a copy of the file still describes its input."""
    black, white = (np.asarray(bound).tolist() for bound in spec.intensity_range or (None, None))
    record = {"size": spec.image_size, "mean": spec.mean, "std": spec.std, "backbone": spec.backbone.model_dump()}
    return {"preprocessing": json.dumps(record | {"bands": spec.selected_channels, "black": black, "white": white})}


def _read_file_metadata(path: Path) -> dict[str, str]:
    """Return the header of a safetensors file, or the zip comment of a torch file that fastssl wrote."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            origin, _, record = archive.comment.decode(errors="replace").partition("\n")
        is_own = origin in map(make_provenance_tag, ("export", "predict"))
        return {"origin": origin, "preprocessing": record} if is_own else {}
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}


def read_model_metadata(model: object) -> ModelMetadata | None:
    """Return None unless `model` is the path of a run, of its weights, or of a file that fastssl wrote."""
    if not isinstance(model, str | Path) or not (path := get_local_path(model)).exists():
        return None
    run = RunDirectory(path if path.is_dir() else path.parent)
    run_paths = run.weights_path, run.initial_weights_path, run.checkpoint_path, run.previous_checkpoint_path
    if path in (run.path, *run_paths) and is_run_directory(run.path):
        return ModelMetadata.from_run_spec(run.load_spec())
    try:
        metadata = _read_file_metadata(run.weights_path if path.is_dir() else path)
        if metadata.get("preprocessing"):
            return ModelMetadata.from_record(json.loads(metadata["preprocessing"]))
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError, zipfile.BadZipFile):
        return None  # another tool's metadata, or an invalid file, which `read_checkpoint` reports
    return ModelMetadata() if metadata.get("origin") == make_provenance_tag("export") else None
