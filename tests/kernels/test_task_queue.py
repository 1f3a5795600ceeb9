"""Work stealing assigns tasks to threads in any order, which must not change a result."""

import numba
import numpy as np
import pytest
import torch

import fastssl
from fastssl_kernels.cpu.matmul import CPU_FEATURES
from fastssl_kernels.cpu.task_queue import create_task_queue, iter_tasks
from fastssl_kernels.ops import transformer
from fastssl_kernels.ops.winograd_conv import winograd_conv3x3


@numba.njit
def list_tasks(task_count, thread_count, thread):
    queue = create_task_queue(task_count, thread_count)
    return list(iter_tasks(queue, thread)), list(iter_tasks(queue, 0))


@pytest.mark.parametrize(
    ("arguments", "expected"), [((6, 3, 1), [2, 3, 4, 5, 0, 1]), ((2, 5, 4), [1, 0]), ((0, 2, 1), [])]
)
def test_a_thread_takes_its_own_share_and_then_all_other_tasks(arguments, expected):
    assert list_tasks(*arguments) == (expected, [])


def run_augmentation():
    batch = torch.from_numpy(np.random.default_rng(0).integers(256, size=(500, 40, 40, 3), dtype=np.uint8))
    return fastssl.Augment(30, 3, "affine", blur=0.5)(batch, seed=0)


def run_convolution():
    x, weight = torch.randn(64, 16, 16, 32, requires_grad=True), torch.randn(64, 3, 3, 32, requires_grad=True)
    y = winograd_conv3x3(x, weight, 1)
    return y, *torch.autograd.grad(y, (x, weight), y)


def run_attention():
    if not CPU_FEATURES.get("avx2"):
        pytest.skip("int16 products need AVX2")
    return transformer.apply_attention(*torch.randn(3, 16, 4, 100, 64))


@pytest.mark.parametrize("run_kernel", [run_augmentation, run_convolution, run_attention])
def test_results_do_not_depend_on_the_thread_count(run_kernel):
    results = []
    for thread_count in (1, 2, 2):
        torch.manual_seed(0)
        torch.set_num_threads(thread_count)
        results.append(run_kernel())
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
