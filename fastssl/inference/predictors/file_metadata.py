"""The metadata with which a saved classifier or segmenter runs again: its task, its input and its outlier detector."""

import json
import zipfile
from pathlib import Path

import safetensors

from fastssl.config.task_spec import TaskSpec
from fastssl.inference.predictors.outlier_detector import OutlierDetector
from fastssl.runs.model_metadata import ModelMetadata
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.utils.errors import UsageError, get_first_line

READ_OPTION_NAMES = ("bands", "axes", "tile")
DETECTOR_KEY = "outlier_detector"
FALSE_ALARM_RATE_KEY = "false_alarm_rate"  # of an ONNX file whose graph contains the detector
TORCH_RECORD_NAME = "fastssl.json"  # torch.load ignores other records, and a zip comment holds only 64 KiB


def serialize_task(task: TaskSpec, read_options: ReadOptions) -> dict[str, str]:
    options = {name: getattr(read_options, name) for name in READ_OPTION_NAMES}
    return {
        "classes": json.dumps(task.class_names),
        "task": task.model_dump_json(exclude={"class_names"}),
        "read_options": json.dumps(options),
    }


def parse_metadata(path: Path, entries: dict[str, str]) -> tuple[TaskSpec, ModelMetadata, OutlierDetector | None]:
    """Invert `serialize_task`. Earlier versions of `predict --save` wrote neither `task` nor `read_options`."""
    if "classes" not in entries:
        raise UsageError(
            f"{path} records no class names: expected the ONNX file of a fine-tuned run, "
            "or a file that this version of `predict --save` wrote"
        )
    try:
        fields = json.loads(entries.get("task", '{"kind": "classification"}'))
        task = TaskSpec(class_names=json.loads(entries["classes"]), **fields)
        metadata = ModelMetadata.from_record(json.loads(entries["preprocessing"]))
        options = ReadOptions.from_arguments(**json.loads(entries.get("read_options", "{}")))
        detector = OutlierDetector.parse(entries[DETECTOR_KEY]) if DETECTOR_KEY in entries else None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} has invalid metadata ({get_first_line(error)}): write it again") from error
    input_spec = metadata.input_spec._replace(read_options=options.with_defaults(metadata.input_spec.read_options))
    return task, metadata._replace(input_spec=input_spec), detector


def _get_record_path(archive: zipfile.ZipFile) -> str:
    """All the records of a torch file are in one directory."""
    return f"{archive.namelist()[0].partition('/')[0]}/{TORCH_RECORD_NAME}"


def append_torch_metadata(path: Path, entries: dict[str, str]) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(_get_record_path(archive), json.dumps(entries))


def read_weights_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors or torch file, which is empty if the file is invalid."""
    try:
        if not zipfile.is_zipfile(path):
            with safetensors.safe_open(path, "numpy") as file:
                return file.metadata() or {}
        with zipfile.ZipFile(path) as archive:
            if (name := _get_record_path(archive)) in archive.namelist():
                return json.loads(archive.read(name))
            return {"origin": archive.comment.decode(errors="replace").partition("\n")[0]}
    except (OSError, ValueError, IndexError, safetensors.SafetensorError, zipfile.BadZipFile):
        return {}  # `read_checkpoint` reports the cause
