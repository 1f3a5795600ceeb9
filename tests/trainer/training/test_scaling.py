"""Real processes, over gloo on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import agents
import fastssl
from fastssl.runtime.distributed import SINGLE_PROCESS
from support import rank_results
from support.helpers import load_run_weights, make_flags, make_train_command, read_metrics, run_command, wait_for_step
from support.images import make_image_files, write_files

pytestmark = pytest.mark.slow
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]


@pytest.fixture
def options(tiny):
    """A low learning rate and dense weight, so that rounding differences stay small over a run."""
    objective = {"branches": 2, "geo": "affine", "dense_weight": 0.1}
    return tiny | objective | {"optimiser": "sgd", "lr": 1e-4, "max_steps": 40, "log_every": 1}


def assert_same_run(run, reference):
    assert [row["step"] for row in read_metrics(run)] == [row["step"] for row in read_metrics(reference)]
    assert [row["loss"] for row in read_metrics(run)] == pytest.approx(
        [row["loss"] for row in read_metrics(reference)], rel=1e-3
    )
    torch.testing.assert_close(load_run_weights(run), load_run_weights(reference), atol=1e-3, rtol=1e-3)


def test_two_ranks_match_one_process(tiny, address, finished_run):
    Path("teacher").symlink_to(finished_run)
    run_command([*TORCHRUN, *address, "--nproc-per-node", "2", rank_results.__file__, json.dumps(tiny)], check=True)
    for case, distributed_results, expected_results in zip(
        rank_results.CASES, torch.load("results.pt"), rank_results.collect_results(tiny, SINGLE_PROCESS), strict=True
    ):
        assert torch.equal(distributed_results["views"], expected_results["views"]) and torch.equal(
            distributed_results["schedules"], expected_results["schedules"]
        )
        torch.testing.assert_close(distributed_results["centres"], expected_results["centres"])
        for name in ("losses", "statistics", "gradients"):
            agree = (distributed_results[name] - expected_results[name]).norm() < 1e-4 * expected_results[name].norm()
            assert agree == ("batch_norm" not in case), (case, name)
    exact, halved = torch.load("overlaps.pt")
    assert (
        exact["early_bucket_count"] == halved["early_bucket_count"] == 3
    )  # each matrix that the backward pass reached
    assert max(*exact["errors"], *halved["errors"][3:]) < 1e-5
    assert all(1e-4 < error < 2**-7 for error in halved["errors"][:3])


def test_two_agents_prepare_once_and_write_one_run(options, address, tmp_path):
    options |= {"data": write_files(tmp_path / "photos", make_image_files("", count=20)), "max_steps": 5}
    command = ["-m", "fastssl", "train", *make_flags(**options)]
    agents = [
        subprocess.Popen(
            [*TORCHRUN, *address, "--nnodes", "2", "--node-rank", node, *command], stderr=subprocess.PIPE, text=True
        )
        for node in "01"
    ]
    stderr = "".join(agent.communicate(timeout=200)[1] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0] and stderr.count("Preparing") == stderr.count("Next:") == 1
    (run,) = (tmp_path / "runs").iterdir()
    assert_same_run(run, fastssl.train(**options))


def test_a_run_moves_from_one_process_to_two_and_back(options, tmp_path):
    for devices, step in ((1, 3), (2, 15)):
        with subprocess.Popen(make_train_command(**options, out="run", devices=devices)) as process:
            wait_for_step(
                tmp_path / "run", max(step, len(read_metrics(tmp_path / "run")) + 1 if devices > 1 else 0), process
            )
            process.send_signal(signal.SIGUSR1)
        assert process.returncode == 128 + signal.SIGUSR1
    assert_same_run(fastssl.train(**options, out="run"), fastssl.train(**options))


def test_when_a_rank_dies_torchrun_restarts_and_resumes(options, address, tmp_path):
    command = ["-m", "fastssl", "train", *make_flags(**options, out="run", checkpoint_every=4)]
    with subprocess.Popen(
        [*TORCHRUN, *address, "--nproc-per-node", "2", "--max-restarts", "1", *command],
        stderr=subprocess.PIPE,
        text=True,
    ) as agent:
        wait_for_step(tmp_path / "run", 10, agent)
        os.kill(agents.list_child_pids(agent.pid)[-1], signal.SIGKILL)
        stderr = agent.communicate(timeout=200)[1]
    assert agent.returncode == 0 and "Resuming after step" in stderr
    assert_same_run(tmp_path / "run", fastssl.train(**options))


def test_two_agents_resume_after_a_worker_dies(options, tmp_path):
    assert agents.can_resume_after_kill(make_flags(**options), agent_index=1, step=10, run=tmp_path / "run")
    assert_same_run(tmp_path / "run", fastssl.train(**options))


def test_rendezvous_ignores_restart_counts_and_stale_store_keys(tmp_path):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    program = (
        "import torch; from fastssl.runtime.distributed import init_distributed\n"
        "with init_distributed(torch.device('cpu')) as context: assert context.all_reduce_max(context.rank) == [1]"
    )
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", **os.environ}
    for counts in (("0", "0"), ("1", "0")):
        workers = [
            subprocess.Popen(
                [sys.executable, "-c", program], env=shared | {"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": count}
            )
            for rank, count in enumerate(counts)
        ]
        try:
            assert [worker.wait(60) for worker in workers] == [0, 0]
        finally:
            for worker in workers:
                worker.kill()


def test_workers_save_and_exit_when_torchrun_dies(options, address, tmp_path):
    command = ["-m", "fastssl", "train", *make_flags(**options | {"max_steps": 10**6}, out="run")]
    with subprocess.Popen([*TORCHRUN, *address, "--nproc-per-node", "2", *command], stderr=subprocess.PIPE) as agent:
        wait_for_step(tmp_path / "run", 3, agent)
        workers = agents.list_child_pids(agent.pid)
        agent.send_signal(signal.SIGUSR1)
        try:
            agent.communicate(timeout=60)  # the pipe closes when the last worker has gone
        except subprocess.TimeoutExpired:
            for worker in workers:
                os.kill(worker, signal.SIGKILL)
            raise
    assert torch.load("run/checkpoint.pt", weights_only=True)["step"] == read_metrics(tmp_path / "run")[-1]["step"]


def test_a_usage_error_is_printed_once_on_several_ranks(tiny):
    result = run_command(make_train_command(**tiny | {"batch_size": 9}, devices=2))
    assert (
        result.returncode == 2
        and result.stderr.count("does not split over 2") == 1
        and "Traceback" not in result.stderr
    )
