"""The job of docs/scaling.md, on two torchrun agents that share nothing but an S3 server."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastssl
from fastssl import cli
from fastssl_pipelines.utils import remote
from support.helpers import fail_at_step, make_flags
from support.images import make_file_names, make_noise_files, write_files
from support.object_storage import find_free_ports

PAGE = Path(__file__).parents[3] / "docs" / "scaling.md"


def read_documented_commands(replacements):
    section = PAGE.read_text().partition("## One job from a bucket")[2].partition("\n## ")[0].replace("\\\n", "")
    for documented, actual in replacements.items():
        section = section.replace(documented, actual)
    return [shlex.split(block)[1:] for block in re.findall(r"```bash\n(.*?)```", section, re.DOTALL)]


def run_agents(arguments):
    """Return the output of two agents, each with its own working directory and FASTSSL_HOME."""
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *arguments]
    agents, log_path = [], Path("agents.log")
    try:
        for directory in (Path("node0").resolve(), Path("node1").resolve()):
            directory.mkdir()
            environment = os.environ | {"FASTSSL_HOME": str(directory), "GLOO_SOCKET_IFNAME": "lo"}
            with log_path.open("a") as log:
                agents.append(subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log))
        assert [agent.wait(600) for agent in agents] == [0, 0], log_path.read_text()
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    return log_path.read_text()


@pytest.mark.slow
def test_two_agents_resume_a_job_from_a_bucket(s3, tiny, monkeypatch, capsys):
    endpoint = f"127.0.0.1:{find_free_ports(1)[0]}"
    replacements = {"s3://bucket": s3.url, "node0:29500": endpoint, "--nproc-per-node 8": "--nproc-per-node 1"}
    prepare_arguments, torchrun_arguments, eval_arguments = read_documented_commands(replacements)
    files = make_noise_files(make_file_names("cat", "dog", count=20))
    for name, content in files.items():
        remote.write_object(f"{s3.url}/images/{name}", content)
    cli.main(prepare_arguments)
    options = {name: value for name, value in tiny.items() if name != "data"}
    options |= {"recipe": "byol", "optimiser": "sgd", "lr": 1e-4, "max_steps": 8, "checkpoint_every": 2}
    run_url = f"{s3.url}/runs/large"
    with fail_at_step(3):
        fastssl.train(data=f"{s3.url}/prepared", out=run_url, **options)

    s3.proxy.latency = 0.02
    assert "Resuming after step 2" in run_agents([*torchrun_arguments, *make_flags(**options)])

    monkeypatch.setenv("FASTSSL_HOME", str(Path("another-machine").resolve()))
    cli.main(eval_arguments)
    assert run_url in capsys.readouterr().out
    local_run = fastssl.train(data=write_files(Path("images"), files), **options)
    actual, expected = (fastssl.load_backbone(run).state_dict() for run in (run_url, local_run))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_run_keeps_its_data_after_the_bucket_is_prepared_again(tiny, tmp_path, monkeypatch):
    data_url, run_url = f"file://{tmp_path}/prepared", f"file://{tmp_path}/run"
    images = write_files(Path("images"), make_noise_files(make_file_names("cat", "dog", count=10)))
    options = tiny | {"data": data_url, "recipe": "byol", "max_steps": 4, "checkpoint_every": 2}
    fastssl.prepare(images, out=data_url)
    expected = fastssl.load_backbone(fastssl.train(**options)).state_dict()
    with fail_at_step(3):
        fastssl.train(**options, out=run_url)
    fastssl.prepare(write_files(images, make_noise_files(make_file_names("cat", count=12), seed=1)), out=data_url)
    monkeypatch.setenv("FASTSSL_HOME", str(tmp_path / "another-machine"))
    torch.testing.assert_close(fastssl.load_backbone(fastssl.train(out=run_url)).state_dict(), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_commands_read_urls(tiny, tmp_path):
    """Each output equals that of the same command with local paths."""
    finished_run = fastssl.train(**tiny | {"max_steps": 2}, recipe="byol", out=tmp_path / "run")
    files = make_noise_files(make_file_names("cat", "dog", count=20))
    write_files(Path("images"), files)
    Path("labels.csv").write_text("file,label\n" + "".join(f"{name},{name[:3]}\n" for name in list(files)[::2]))
    for kind, prefix in {"local": "", "remote": "file://"}.items():
        run, images, table = (
            f"{prefix}{path}" for path in (finished_run, tmp_path / "images", tmp_path / "labels.csv")
        )
        cli.main(["predict", run, images, "--labelled", table, "--out", f"{kind}/predict.csv"])
        cli.main(["similar", run, images, "--out", f"{kind}/similar.csv"])
        cli.main(["anomalies", run, f"{images}/cat", "--normal", f"{images}/dog", "--out", f"{kind}/anomalies.csv"])
        cli.main(["export", run, "--out", f"{kind}/model.safetensors"])
        cli.main(["embed", run, images, "--out", f"{kind}/features.npz"])
        cli.main(["select", run, images, "--count", "3", "--out", f"{kind}/select.csv"])
        cli.main(["eval", "--data", images, f"{prefix}{tiny['data']}", run])
        cli.main(["finetune", run, "--data", images, "--max-steps", "2", "--out", f"{prefix}{tmp_path}/{kind}/tuned"])
        cli.main(["predict", f"{prefix}{tmp_path}/{kind}/tuned", images, "--out", f"{kind}/tuned.csv"])
    for name in ("predict.csv", "similar.csv", "anomalies.csv", "tuned.csv", "tuned/head.safetensors"):
        assert Path("remote", name).read_bytes() == Path("local", name).read_bytes()
