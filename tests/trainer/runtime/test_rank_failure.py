"""A rank that fails reports its error and exits, without waiting for the others."""

import sys

import pytest
import torch
from torch import distributed

from fastssl.runtime import cuda_graph, torch_internals
from fastssl.runtime.distributed import close_process_group
from support.helpers import make_flags, run_command

FAIL_ON_RANK_1 = """
import os, sys
import fastssl
from fastssl import cli
from fastssl.engine.step import TrainStep

def fail_step(*arguments):
    raise fastssl.UsageError("shard 7 is corrupt")

if os.environ["RANK"] == "1":
    TrainStep.copy_inputs = fail_step
cli.main(sys.argv[1:])
"""


@pytest.mark.slow
def test_an_error_on_rank_1_alone_is_printed(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "fail.py").write_text(FAIL_ON_RANK_1)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = run_command([*torchrun, "--nproc-per-node", "2", "fail.py", "train", *make_flags(**tiny)])
    assert result.returncode and result.stderr.count("fastssl: shard 7 is corrupt") == 1


@pytest.mark.parametrize(
    ("device_type", "has_failed", "expected"),
    [("cuda", True, "abort"), ("cuda", False, "destroy"), ("cpu", True, "destroy")],
)
def test_graphs_are_released_before_the_group_closes(monkeypatch, device_type, has_failed, expected):
    calls = []

    class RecordingGraph:
        def reset(self):
            calls.append("reset")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordingGraph)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(cuda_graph, "get_stream", lambda *_: None)
    monkeypatch.setattr(torch_internals, "abort_process_group", lambda: calls.append("abort"))
    monkeypatch.setattr(distributed, "destroy_process_group", lambda: calls.append("destroy"))
    runner = cuda_graph.CudaGraphRunner(list)
    close_process_group(torch.device(device_type), has_failed)
    assert calls == ["reset", expected]
    del runner


def test_a_failed_rank_closes_a_real_group(device, monkeypatch):
    """On a GPU the group is NCCL's, and a graph holds one of its collectives."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    values = torch.ones(4, device=device)
    if device.type == "cuda":
        runner = cuda_graph.CudaGraphRunner(lambda: distributed.all_reduce(values))
        for _ in range(cuda_graph.WARMUP_CALLS + 2):
            runner()
    close_process_group(torch.device("cuda"), has_failed=True)
    assert not distributed.is_initialized()
