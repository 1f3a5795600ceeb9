"""Runs in object storage. A new FASTSSL_HOME stands for another machine."""

import shutil
import uuid
from pathlib import Path

import pytest
import torch

import fastssl
from fastssl.cli import main
from fastssl.config.recipes import load_recipe
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.utils import mirrors, remote
from support.helpers import assert_same_weights, fail_at_step, read_metrics
from support.object_storage import ACCESS_KEY, SECRET_KEY


@pytest.fixture
def switch_machine(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("FASTSSL_HOME", str(tmp_path / f"home-{uuid.uuid4().hex}"))


@pytest.fixture(scope="module")
def options(tiny):
    return tiny | {"recipe": "byol", "max_steps": 6, "checkpoint_every": 2, "log_every": 1}


@pytest.fixture(scope="module")
def local_run(options, tmp_path_factory):
    return fastssl.train(**options, out=tmp_path_factory.mktemp("local"))


@pytest.fixture
def copied_run(local_run, tmp_path):
    return f"file://{shutil.copytree(local_run, tmp_path / 'bucket' / 'run')}"


@pytest.mark.slow
def test_run_resumes_on_other_machines_despite_faults(s3, options, local_run, switch_machine, monkeypatch, capsys):
    url = f"{s3.url}/run"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    s3.proxy.choose_fault = lambda method, path: {0: "cut", 6: "throttle"}.get(len(s3.proxy.requests) % 23)
    original_url = url.replace("//", f"//{ACCESS_KEY}:{SECRET_KEY}@")
    with fail_at_step(3):
        fastssl.train(**options, out=original_url)
    switch_machine()
    main(["train", f"--out={original_url}"])
    switch_machine()
    mirror = fastssl.train(out=url)
    assert_same_weights(mirror, local_run)
    assert [row["step"] for row in read_metrics(mirror)] == [row["step"] for row in read_metrics(local_run)]
    assert remote.list_objects(url).keys() == {path.name for path in local_run.glob("[!.]*")} | {".writer"}
    output = capsys.readouterr().err
    assert "step 2" in output and url in output and SECRET_KEY not in output
    assert not any(SECRET_KEY.encode() in path.read_bytes() for path in Path.cwd().rglob("*") if path.is_file())


@pytest.mark.slow
def test_outage_during_an_upload_keeps_the_previous_checkpoint(s3, options, local_run, switch_machine, monkeypatch):
    monkeypatch.setenv("FASTSSL_STORAGE_TIMEOUT", "0")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    faults = iter([None, "throttle"])
    s3.proxy.choose_fault = lambda method, path: next(faults, None) if path.endswith("checkpoint.pt") else None
    with pytest.raises(fastssl.StorageError, match=r"cannot write .*checkpoint\.pt .*throttling"):
        fastssl.train(**options, out=s3.url)
    switch_machine()
    rows = []
    assert_same_weights(fastssl.train(out=s3.url, callback=rows.append), local_run)
    assert rows[0]["step"] == 3


def test_run_and_checkpoint_urls_are_models(copied_run, local_run, tmp_path):
    expected = fastssl.load_backbone(local_run).state_dict()
    torch.testing.assert_close(fastssl.load_backbone(copied_run).state_dict(), expected)
    assert [path.name for path in (tmp_path / "home").rglob("*.pt")] == []
    torch.testing.assert_close(fastssl.load_backbone(f"{copied_run}/backbone.safetensors").state_dict(), expected)
    shutil.rmtree(tmp_path / "bucket")
    with pytest.raises(fastssl.UsageError, match=f"{copied_run} is not a run"):
        fastssl.load_backbone(copied_run)


@pytest.mark.slow
def test_init_and_teacher_urls_resume_on_another_machine(copied_run, tiny_without_projector, switch_machine, tmp_path):
    options = tiny_without_projector | {"init": copied_run, "teacher": copied_run, "max_steps": 4}
    url = f"file://{tmp_path}/bucket/student"
    with fail_at_step(3):
        fastssl.train(**options, out=url, checkpoint_every=2)
    shutil.rmtree(tmp_path / "home")
    switch_machine()
    assert_same_weights(fastssl.train(out=url), fastssl.train(**options, out="local"))
    fastssl.train(out=url, blend=[0.25])
    switch_machine()
    assert_same_weights(fastssl.train(out=url), fastssl.train(out="local", blend=[0.25]))
    with pytest.raises(fastssl.UsageError, match=f"--init {url} .* --out {url}-2 "):
        fastssl.train(out=url, max_steps=9)


def test_writer_stops_once_another_machine_resumes(options, tmp_path):
    url = f"file://{tmp_path}/bucket/run"
    with pytest.raises(fastssl.UsageError, match="another process has resumed"):
        fastssl.train(**options, out=url, callback=lambda row: remote.write_object(f"{url}/.writer", b"other"))
    assert "checkpoint.pt" not in remote.list_objects(url)


def test_uploads_remove_only_the_objects_of_deleted_local_files(copied_run):
    with (run := RunDirectory(copied_run)).acquire_lock():
        remote.write_object(f"{copied_run}/checkpoint-copy.pt", b"uploaded by the user")
        run.upload_changes()
        run.report_path.unlink()
        run.upload_changes()
    names = remote.list_objects(copied_run)
    assert "checkpoint-copy.pt" in names and "report.html" not in names


def test_mirror_is_not_modified_or_removed_while_it_has_a_writer(copied_run):
    with (run := RunDirectory(copied_run)).acquire_lock():
        run.append_metrics({"step": 7})
        remote.write_object(f"{copied_run}/notes.txt", b"notes")
        mirrors.fetch_mirror(copied_run)
        assert run.read_metrics()[-1] == {"step": 7}
        with pytest.raises(fastssl.UsageError, match="a run is training"):
            fastssl.cache(remove=run.path)
    assert (mirrors.fetch_mirror(copied_run) / "notes.txt").exists()


def test_repeating_a_finished_run_uploads_a_report_that_is_only_local(copied_run):
    remote.remove_objects([f"{copied_run}/report.html"])
    assert fastssl.report(copied_run).exists()
    fastssl.train(out=copied_run)
    assert "report.html" in remote.list_objects(copied_run)


def test_invalid_outputs_are_rejected(options, local_run, tmp_path):
    remote.write_object(f"file://{tmp_path}/bucket/notes.txt", b"notes")
    with pytest.raises(fastssl.UsageError, match="exists and is not a run"):
        fastssl.train(**options, out=f"file://{tmp_path}/bucket")
    assert list(remote.list_objects(f"file://{tmp_path}/bucket")) == ["notes.txt"]
    with pytest.raises(fastssl.UsageError, match="pass it as a str"):
        fastssl.train(**options, out=Path("s3://bucket/run"))
    with pytest.raises(fastssl.UsageError, match=r"memory://bucket/a\.npz as its out: expected a local path"):
        fastssl.embed(local_run, options["data"], "memory://key:secret@bucket/a.npz")


def test_recipe_urls_lose_their_credentials():
    Path("recipe.toml").write_text('data = ["memory://user:secret@bucket/a", "memory://bucket/b?signature=secret"]')
    assert list(load_recipe("recipe.toml").dataset.sources) == ["memory://bucket/a", "memory://bucket/b"]
