"""These tests use the trackers' real offline and local stores, without network access."""

import json
import os
import struct
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

import fastssl
from fastssl import UsageError
from fastssl.engine import loggers, trackers
from fastssl.runs.run_directory import RunDirectory
from support.helpers import fail_at_step, read_metrics


@pytest.fixture(autouse=True)
def local_stores(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-files"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def iter_wandb_records(path):
    """A .wandb file is a LevelDB log of protobuf records, in blocks of 32 KiB with headers of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if -offset % 32768 in range(1, 7):
            offset += -offset % 32768
        _, length, record_type = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if record_type in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(payload)
            payload = b""


@pytest.mark.slow
def test_a_resumed_run_is_one_run_in_wandb_and_in_mlflow(tiny, capsys):
    import wandb
    from mlflow import MlflowClient

    with fail_at_step(6):
        fastssl.train(**tiny, log_every=1, checkpoint_every=6, wandb=True, mlflow=True, out="resumed")
    client = MlflowClient()
    experiment = [client.get_experiment_by_name("fastssl").experiment_id]
    assert [run.info.status for run in client.search_runs(experiment)] == ["FAILED"]
    losses = [(row["step"], row["loss"]) for row in read_metrics(fastssl.train(out="resumed"))]
    wandb.teardown()
    linear = json.loads(Path("resumed/eval.json").read_text())["linear"]
    assert len(losses) == 12 and "failed" not in capsys.readouterr().err

    (run,) = client.search_runs(experiment)
    assert (run.info.status, run.info.run_name, run.data.params["backbone"]) == ("FINISHED", "resumed", "convnet")
    assert (
        sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "loss")) == losses
    )
    assert run.data.metrics["final_linear"] == linear

    files = sorted(Path("resumed/wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in iter_wandb_records(file)]
    assert len({(record.run.run_id, record.run.project) for record in records if record.HasField("run")}) == 1
    histories = [record.history.item for record in records if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in histories]
    assert [(row["step"], row["loss"]) for row in rows[:-1]] == losses and rows[-1]["final_linear"] == linear


@pytest.fixture
def log_loss(finished_run):
    """Log one row to a tracker, as a run in the directory `run_name` does, and return that directory."""
    base_config = RunDirectory(finished_run).load_spec().config

    def log_loss(tracker_name, loss, run_name="run"):
        run, config = RunDirectory(run_name), base_config.replace(**{tracker_name: True})
        run.path.mkdir(exist_ok=True)
        with loggers.MetricsLogger(run, config, start_step=0, callback=None, is_main_process=True) as logger:
            logger.log_metrics({"step": 1, "loss": loss})
        return run.path

    return log_loss


def read_wandb_history(directory):
    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    items = [item for record in iter_wandb_records(path) for item in record.history.item]
    values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
    return {key: value for key, value in values.items() if not key.startswith("_")}


@pytest.mark.parametrize("sweep_id", [None, "sweep"])
def test_wandb_logs_while_the_caller_has_a_run_open(sweep_id, log_loss, monkeypatch, tmp_path, capsys):
    import wandb

    wandb.teardown()
    monkeypatch.delenv("WANDB_MODE")  # the session's mode is then "online", which requires the login check
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    if sweep_id:  # as a sweep agent sets them
        monkeypatch.setenv("WANDB_SWEEP_ID", sweep_id)
        monkeypatch.setenv("WANDB_RUN_ID", "trial")
    try:
        caller_run = wandb.init(mode="offline", dir=tmp_path, settings=wandb.Settings(console="off"))
        caller_run.log({"before": 1})
        run_directory = log_loss("wandb", 0.5)
        assert wandb.run is caller_run and wandb.setup().settings.sweep_id == sweep_id
        wandb.log({"after": 2})
    finally:
        wandb.teardown()
    assert "failed" not in capsys.readouterr().err
    assert read_wandb_history(run_directory) == {"step": 1, "loss": 0.5}
    assert read_wandb_history(tmp_path) == {"before": 1, "after": 2}


@pytest.mark.slow
def test_mlflow_logs_to_the_requested_experiment_or_to_the_replacement_of_a_deleted_one(log_loss, monkeypatch, capsys):
    import mlflow

    client = mlflow.MlflowClient()

    def read_losses(experiment_name):
        experiment_id = client.get_experiment_by_name(experiment_name).experiment_id
        return {run.info.run_name: run.data.metrics.get("loss") for run in client.search_runs([experiment_id])}

    client.delete_experiment(client.create_experiment("fastssl"))
    log_loss("mlflow", 0.25, "default")
    assert read_losses("fastssl-2") == {"default": 0.25} and "logs to 'fastssl-2'" in capsys.readouterr().err
    assert client.get_experiment_by_name("fastssl").lifecycle_stage == "deleted"

    requested_id = client.create_experiment("requested")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", requested_id)
    with mlflow.start_run(run_name="caller") as caller_run:
        log_loss("mlflow", 0.5)
        assert mlflow.active_run() is caller_run and client.get_run(caller_run.info.run_id).info.status == "RUNNING"
    assert read_losses("requested") == {"run": 0.5, "caller": None}

    client.delete_experiment(requested_id)
    log_loss("mlflow", 0.75)  # resumes a run that was deleted with its experiment
    assert read_losses("requested-2") == {"run": 0.75} and "failed" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_survives_an_invalid_store_a_blocked_tracker_and_a_failing_callback(tiny, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "misspelt://store")
    released = threading.Event()
    monkeypatch.setitem(trackers.TRACKERS, "tensorboard", lambda *_: released.wait() and mock.Mock())
    monkeypatch.setattr(loggers, "CLOSE_TIMEOUT_SECONDS", 1)
    rows = []

    def callback(row):
        rows.append(dict(row))
        row.clear()
        raise OSError("no route")

    run = fastssl.train(**tiny, log_every=1, mlflow=True, tensorboard=True, callback=callback)
    released.set()
    output = capsys.readouterr().err
    assert (run / "report.html").exists() and rows == read_metrics(run) and len(rows) == 12
    assert output.count("The callback failed (OSError: no route)") == 1
    assert "--mlflow failed" in output and "--tensorboard timed out" in output


def test_invalid_logging_options_are_rejected_before_training(tiny, monkeypatch):
    monkeypatch.setattr(loggers, "find_spec", lambda name: None)
    for options, message in [
        ({"wandb": True}, "pip install wandb"),
        ({"callback": "print"}, "expected a function"),
        ({"callback": print, "devices": 2}, "torchrun"),
    ]:
        with pytest.raises(UsageError, match=message):
            fastssl.train(**tiny | options)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_notebook_shows_one_completed_progress_bar(tiny):
    import nbclient
    import nbformat
    from jupyter_client import AsyncKernelManager

    cell = nbformat.v4.new_code_cell(f"import fastssl\nfastssl.train(**{tiny!r});")
    manager = AsyncKernelManager(transport="ipc", ip=str(Path("kernel").absolute()))
    manager.kernel_spec.argv[0] = sys.executable
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), manager).execute(cleanup_kc=True)
    (bar,) = [output.data for output in cell.outputs if "images/s" in str(output)]
    assert "12/12  loss" in bar["text/html"] and "━" * 16 in bar["text/html"]
