import itertools
import os
import threading
import time
import uuid

import pytest
import torch

import fastssl
from fastssl.inference.extractor import compute_effective_rank
from fastssl.runtime import cpu_scheduler

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def isolated_locks(monkeypatch):
    monkeypatch.setattr(cpu_scheduler, "NAMESPACE", uuid.uuid4().hex)
    monkeypatch.setattr(cpu_scheduler, "MIN_TIME_SLICE_SECONDS", 0.02)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def run_concurrently(monkeypatch, thread_count, run_count):
    """Return, for each unit of work, the run that started it and the number of runs then active."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    active, log, start = set(), [], threading.Barrier(run_count)

    def run_worker(name):
        start.wait()
        with cpu_scheduler.enable_cpu_time_slicing(CPU):
            for _ in range(40):
                cpu_scheduler.wait_for_time_slice()
                active.add(name)
                log.append((name, len(active)))
                time.sleep(0.005)
                active.remove(name)

    workers = [threading.Thread(target=run_worker, args=(name,)) for name in range(run_count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return log


@pytest.mark.parametrize(("thread_count", "run_count", "max_active"), [(2, 2, 1), (2, 3, 1), (1, 2, 2), (1, 3, 2)])
def test_runs_never_have_more_active_threads_than_cores(monkeypatch, thread_count, run_count, max_active):
    log = run_concurrently(monkeypatch, thread_count, run_count)
    assert max(count for _, count in log) == max_active
    assert len(list(itertools.groupby(name for name, _ in log))) > 2 * run_count  # none waited for another to finish


def test_a_suspended_run_blocks_the_others_only_once(monkeypatch):
    monkeypatch.setattr(cpu_scheduler, "TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(cpu_scheduler, "MIN_TIME_SLICE_SECONDS", 0)
    suspended, polls = cpu_scheduler._CoreLocks(), []
    assert suspended.try_acquire(["core/0", "core/1"], 2)
    with cpu_scheduler.enable_cpu_time_slicing(CPU):
        cpu_scheduler.wait_for_time_slice(lambda: polls.append("first"))
        cpu_scheduler.wait_for_time_slice(lambda: polls.append("second"))
    suspended.release_all()
    assert set(polls) == {"first"}


@pytest.mark.slow
def test_training_acquires_time_slices_and_releases_the_cores(tiny, monkeypatch):
    monkeypatch.setattr(cpu_scheduler, "MIN_TIME_SLICE_SECONDS", 0)
    wait, waits = cpu_scheduler._CpuScheduler.acquire_time_slice, []
    monkeypatch.setattr(
        cpu_scheduler._CpuScheduler, "acquire_time_slice", lambda *arguments: (waits.append(1), wait(*arguments))
    )
    fastssl.train(**tiny)
    locks = cpu_scheduler._CoreLocks()
    assert len(waits) >= 12 and locks.try_acquire(["core/0", "core/1"], 2)
    locks.release_all()


def test_effective_rank_is_computed_on_one_thread(monkeypatch):
    eigvalsh, thread_counts, before = torch.linalg.eigvalsh, [], torch.get_num_threads()
    monkeypatch.setattr(
        torch.linalg, "eigvalsh", lambda x: (thread_counts.append(torch.get_num_threads()), eigvalsh(x))[1]
    )
    torch.set_num_threads(2)
    compute_effective_rank(torch.randn(9, 4))
    assert thread_counts == [1] and torch.get_num_threads() == 2
    torch.set_num_threads(before)
