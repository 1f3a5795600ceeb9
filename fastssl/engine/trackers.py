"""Experiment trackers: TensorBoard, Weights & Biases and MLflow. Each reads its own environment variables."""

import itertools
import os
import time
import uuid
from collections.abc import Callable
from typing import Protocol

from fastssl.config.train_config import TrainConfig
from fastssl.runs.run_directory import RunDirectory, write_text_atomically
from fastssl_pipelines.utils.terminal import logger

DEFAULT_PROJECT = "fastssl"
UPLOAD_TIMEOUT_SECONDS = 50  # without it, a network outage would prevent the process from exiting
MetricsRow = dict[str, float]


class Tracker(Protocol):
    def log_metrics(self, row: MetricsRow) -> None: ...

    def close(self, succeeded: bool) -> None: ...


def _load_or_create_id(run: RunDirectory, tracker_name: str, create_id: Callable[[], str]) -> str:
    """Store the tracker's run id in the run directory, so that a resumed run continues the same curves."""
    path = run.path / f"{tracker_name}.id"
    if not path.exists():
        write_text_atomically(path, create_id())
    return path.read_text()


class TensorBoardTracker:
    def __init__(self, run: RunDirectory, config: TrainConfig, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(run.path.resolve() / "tensorboard"), purge_step=start_step + 1)

    def log_metrics(self, row: MetricsRow) -> None:
        for name, value in row.items():
            self.writer.add_scalar(name, value, row["step"])

    def close(self, succeeded: bool) -> None:
        self.writer.close()


class WandbTracker:
    def __init__(self, run: RunDirectory, config: TrainConfig, start_step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        session_settings = wandb.setup().settings
        mode, sweep_id = session_settings.mode, session_settings.sweep_id
        if mode == "online" and wandb.run is not None:
            # wandb.login() returns False while a run is open. That run is authenticated, unless it does not sync.
            mode = "disabled" if wandb.run.disabled else "offline" if wandb.run.offline else mode
        elif mode == "online" and not wandb.login(prompt=False, verify=False):  # this thread cannot prompt
            raise PermissionError("run `wandb login`, or set WANDB_MODE=offline")
        if wandb.run is not None:  # in a sweep, wandb.init() replaces `id` with the id of the caller's open run
            session_settings.sweep_id = None
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
                name=os.environ.get("WANDB_NAME", run.path.resolve().name),
                id=_load_or_create_id(run, "wandb", lambda: uuid.uuid4().hex),
                resume="allow" if mode == "online" else None,
                reinit="create_new",  # leaves the caller's open run active
                dir=run.path.resolve(),
                config=config.to_options(mode="json", exclude_none=True),
                settings=wandb.Settings(mode=mode, console="off", quiet=True, finish_timeout=UPLOAD_TIMEOUT_SECONDS),
            )
        finally:
            session_settings.sweep_id = sweep_id
        # wandb's internal step cannot decrease, but a run that resumes after a crash repeats steps.
        self.run.define_metric("*", step_metric="step")

    def log_metrics(self, row: MetricsRow) -> None:
        self.run.log(row)

    def close(self, succeeded: bool) -> None:
        self.run.finish(exit_code=0 if succeeded else 1)


class MLflowTracker:
    def __init__(self, run: RunDirectory, config: TrainConfig, start_step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        self.client = MlflowClient()
        self.id = _load_or_create_id(run, "mlflow", lambda: self._create_run(run, config))
        if self.client.get_run(self.id).info.lifecycle_stage == "deleted":
            self.id = self._create_run(run, config)
            write_text_atomically(run.path / "mlflow.id", self.id)
        self.client.update_run(self.id, status="RUNNING")

    def _resolve_experiment_id(self) -> str:
        """A deleted experiment keeps its name, and restoring it would restore its runs, so NAME-2 replaces it."""
        # mlflow.set_experiment() also sets MLFLOW_EXPERIMENT_ID.
        if requested_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            requested_name = self.client.get_experiment(requested_id).name
        else:
            requested_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        name, suffixes = requested_name, itertools.count(2)
        while (experiment := self.client.get_experiment_by_name(name)) and experiment.lifecycle_stage == "deleted":
            name = f"{requested_name}-{next(suffixes)}"
        if name != requested_name:
            logger.warning(f"The MLflow experiment {requested_name!r} is deleted, so --mlflow logs to {name!r}")
        return experiment.experiment_id if experiment else self.client.create_experiment(name)

    def _create_run(self, run: RunDirectory, config: TrainConfig) -> str:
        from mlflow.entities import Param

        run_id = self.client.create_run(self._resolve_experiment_id(), run_name=run.path.resolve().name).info.run_id
        params = [Param(key, str(value)) for key, value in config.to_options(exclude_none=True).items()]
        self.client.log_batch(run_id, params=params)
        return run_id

    def log_metrics(self, row: MetricsRow) -> None:
        from mlflow.entities import Metric

        timestamp_ms = int(1000 * time.time())
        self.client.log_batch(
            self.id, [Metric(name, value, timestamp_ms, int(row["step"])) for name, value in row.items()]
        )

    def close(self, succeeded: bool) -> None:
        self.client.set_terminated(self.id, "FINISHED" if succeeded else "FAILED")


# Each key is both the option that enables the tracker and the name of its package.
TRACKERS: dict[str, Callable[[RunDirectory, TrainConfig, int], Tracker]] = {
    "tensorboard": TensorBoardTracker,
    "wandb": WandbTracker,
    "mlflow": MLflowTracker,
}
