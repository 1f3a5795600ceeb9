"""A run directory: its files, its lock and its metrics."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from filelock import FileLock, Timeout
from pydantic import ValidationError

from fastssl.config.train_config import TrainConfig
from fastssl.runs.migrations import migrate_spec
from fastssl.runs.spec import FORMAT_VERSION, RunSpec
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.mirrors import get_local_path, get_mirror_url, start_writing, upload_changes
from fastssl_pipelines.utils.outputs import (
    CHECKPOINT_FILE,
    PREVIOUS_CHECKPOINT_FILE,
    RUN_FILE,
    RUN_LOCK_FILE,
    WEIGHTS_FILE,
)
from fastssl_pipelines.utils.remote import is_url, join_url, stat_object


def check_format_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a newer fastssl: upgrade to open it")


def write_text_atomically(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, "utf-8", "backslashreplace")


def create_run_directory(config: TrainConfig) -> Path:
    """Create an empty directory under runs/, with a name that no other process has."""
    prefix = f"{Path(config.dataset.sources[0]).name.split('.')[0]}-{config.objective.method}"
    Path("runs").mkdir(exist_ok=True)
    for index in itertools.count(1):
        with suppress(FileExistsError):
            (path := Path("runs", f"{prefix}-{index}")).mkdir()
            break
    return path


class RunDirectory:
    """If `location` is a URL, the paths are those of its local mirror."""

    def __init__(self, location: str | Path) -> None:
        self.path = path = get_local_path(location)
        self.url = location if is_url(location) else get_mirror_url(path)
        self.location = self.url or str(path)
        self.spec_path = path / RUN_FILE
        self.metrics_path = path / "metrics.jsonl"
        self.checkpoint_path = path / CHECKPOINT_FILE
        self.previous_checkpoint_path = path / PREVIOUS_CHECKPOINT_FILE
        self.weights_path = path / WEIGHTS_FILE
        self.initial_weights_path = path / "start.safetensors"
        self.head_weights_path = path / "head.safetensors"  # only a fine-tuned run has this and the next three
        self.probe_weights_path = path / "start-head.safetensors"
        self.task_scores_path = path / "finetune.json"
        self.outlier_detector_path = path / "outliers.json"
        self.report_data_path = path / "findings.npz"
        self.scores_path = path / "eval.json"
        self.predictions_path = path / "eval-predictions.npz"
        self.report_path = path / "report.html"

    @property
    def is_finished(self) -> bool:
        return self.weights_path.exists()

    def has_stored_report(self) -> bool:
        """Whether the report is at `location`. After a failed upload, it is only in the mirror."""
        return bool(stat_object(join_url(self.url, self.report_path.name))) if self.url else self.report_path.exists()

    def get_result_path(self, probe: str) -> Path:
        """Return the file with the scores and predictions of `probe` that `reproduce` needs."""
        return self.path / f"result-{probe}.npz"

    def load_spec(self) -> RunSpec:
        if not self.spec_path.is_file():
            raise UsageError(f"{self.location} is not a run: pass a directory that `fastssl train` wrote")
        try:
            fields = json.loads(self.spec_path.read_bytes())
            check_format_version(self.path, fields["format_version"])
            return RunSpec(**migrate_spec(fields))
        except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, KeyError, TypeError) as error:
            message = f"{self.spec_path} is corrupt, or is not fastssl's: restore it, or use another directory"
            raise UsageError(message) from error

    def save_spec(self, spec: RunSpec) -> None:
        """Write run.json and config.toml. An existing run takes only the paths and the --blend of `spec`.

        A finished run keeps the --blend that produced its weights.
        """
        stored = self.load_spec() if self.spec_path.exists() else spec
        if not stored.is_same_run(spec):
            raise UsageError(f"another run has just started in {self.location}: choose another --out")
        blend = (stored if self.is_finished else spec).config.model.blend
        paths = {"data_directory": spec.data_directory, "teachers": spec.teachers}
        spec = stored.replace_options(teacher=spec.config.distillation.teacher, blend=blend)
        spec = spec.model_copy(update={"format_version": FORMAT_VERSION, **paths})
        write_text_atomically(self.spec_path, json.dumps(spec.model_dump(), indent=2) + "\n")
        if spec.config != stored.config or not (self.path / "config.toml").exists():
            write_text_atomically(self.path / "config.toml", tomli_w.dumps(spec.config.to_options(exclude_none=True)))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory if necessary, and exclude other training processes from it."""
        if self.path.is_file() or (not self.spec_path.exists() and any(self.path.glob("[!.]*"))):
            raise UsageError(f"{self.location} exists and is not a run: choose a new or empty directory for --out")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / RUN_LOCK_FILE).acquire(blocking=False)
        except Timeout:
            message = f"another process is training in {self.location}: wait for it, or choose another --out"
            raise UsageError(message) from None
        with lock:
            if self.url:
                start_writing(self.url)
            yield

    def upload_changes(self) -> None:
        """If the run has a URL, update it from the local files. Call this only within `acquire_lock`."""
        if self.url:
            upload_changes(self.url)

    def load_report_data(self) -> dict[str, np.ndarray]:
        """Return the arrays that `finalize_run` stored for the report, or an empty dict before it has."""
        if not self.report_data_path.exists():
            return {}
        with np.load(self.report_data_path) as arrays:
            return dict(arrays)

    def load_task_scores(self) -> dict[str, Any]:
        """Return the test scores of a fine-tuned run's head, or an empty dict if there are none."""
        return json.loads(self.task_scores_path.read_bytes()) if self.task_scores_path.exists() else {}

    def read_metrics(self) -> list[dict[str, Any]]:
        lines = self.metrics_path.read_bytes().split(b"\n")[:-1] if self.metrics_path.exists() else []
        # A crash can leave a truncated line, or one of NUL bytes.
        return [
            json.loads(line) for line in lines if line.startswith(b"{") and line.endswith(b"}") and b"\0" not in line
        ]

    def truncate_metrics(self, step: int) -> None:
        write_text_atomically(
            self.metrics_path, "".join(f"{json.dumps(row)}\n" for row in self.read_metrics() if row["step"] <= step)
        )

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics_path.open("a") as file:
            file.write(f"{json.dumps(row)}\n")
