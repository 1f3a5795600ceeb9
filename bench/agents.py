"""Starts a job on two torchrun agents over loopback, kills one of its workers, and checks that it resumes."""

import argparse
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OPTIONS = "--data shapes --recipe cpu --geo affine --batch-size 16 --max-steps 60 --device cpu"
TIMEOUT_SECONDS = 120


def list_child_pids(pid: int) -> list[int]:
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def _start_agents(options: list[str], run: Path) -> list[subprocess.Popen[bytes]]:
    """Start two agents with the flags that docs/scaling.md documents."""
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe_socket.getsockname()[1]}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=job", "--local-addr=127.0.0.1"]
    train = ["-m", "fastssl", "train", *options, "--log-every=1", "--checkpoint-every=4", f"--out={run}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with run.with_suffix(".log").open("ab") as log:
        return [subprocess.Popen([*torchrun, *rendezvous, *train], env=environment, stderr=log) for _ in range(2)]


def can_resume_after_kill(options: list[str], agent_index: int, step: int, run: Path) -> bool:
    """Whether the job finishes from a checkpoint, when the worker of agent `agent_index` is killed after `step`."""
    agents = _start_agents(options, run)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    metrics = run / "metrics.jsonl"
    try:
        while not (metrics.exists() and metrics.read_text().count("\n") >= step):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        os.kill(list_child_pids(agents[agent_index].pid)[-1], signal.SIGKILL)
        exit_codes = [agent.wait(max(0, deadline - time.monotonic())) for agent in agents]
    except subprocess.TimeoutExpired:
        return False
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    resumed = "Resuming after step" in run.with_suffix(".log").read_text()
    return exit_codes == [0, 0] and resumed and (run / "backbone.safetensors").exists()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    args = parser.parse_args()
    rng = random.Random(0)
    resumed_count = 0
    with tempfile.TemporaryDirectory() as temp_directory:
        for index in range(args.kills):
            resumed_count += can_resume_after_kill(
                OPTIONS.split(), index % 2, rng.randint(6, 40), Path(temp_directory, str(index))
            )
            print(f"{resumed_count} of {index + 1} resumed", flush=True)
    sys.exit(resumed_count < args.kills)


if __name__ == "__main__":
    main()
