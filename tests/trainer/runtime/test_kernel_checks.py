"""Without a GPU, Triton's interpreter runs the kernels under test, and Numba still computes the reference."""

import pytest
import torch

from fastssl import UsageError
from fastssl.runtime import kernel_checks
from fastssl_kernels import cpu, gpu

# For each check, the functions of the GPU back end that it must exercise, and how to find their output.
KERNEL_FUNCTIONS = [
    ("render_views", "render", "render_views", lambda result, tensors, *_: tensors[4]),
    ("limit_brightness", "render", "limit_brightness", lambda result, *arguments: arguments[4]),
    ("warp_images", "warp", "warp_images", lambda result, *arguments: arguments[3]),
    ("update_ema", "ema", "update_ema", lambda result, *arguments: arguments[2]),
    *(
        ("batch_norm", "batch_norm", function, lambda result, *_: result)
        for function in ("compute_stats", "forward", "compute_grad_sums", "backward")
    ),
]


@pytest.fixture
def device(triton_device, monkeypatch):
    compute_reference = kernel_checks._compute_reference

    def compute_with_numba(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fastssl_kernels.ops.dispatch.get_backend", lambda tensor: cpu)
            return compute_reference(name)

    if triton_device.type == "cpu":
        monkeypatch.setattr(kernel_checks, "_compute_reference", compute_with_numba)
        monkeypatch.setattr(kernel_checks, "_describe_platform", lambda device: "the interpreter")
    kernel_checks.verify_kernel.cache_clear()
    return triton_device


@pytest.mark.parametrize("dtype", kernel_checks.MAX_ERRORS)
@pytest.mark.parametrize("name", kernel_checks.KERNEL_CASES)
def test_correct_kernels_pass_with_a_margin(device, name, dtype):
    with torch.inference_mode():
        assert kernel_checks.check_kernel(name, device, dtype) < kernel_checks.MAX_ERRORS[dtype] / 3


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1.05, torch.nan])
@pytest.mark.parametrize(("name", "module", "function", "get_output"), KERNEL_FUNCTIONS)
def test_a_wrong_kernel_is_named_on_every_use(device, monkeypatch, name, module, function, get_output, factor):
    run_kernel = getattr(getattr(gpu, module), function)

    def run_wrong_kernel(*arguments):
        result = run_kernel(*arguments)
        get_output(result, *arguments).mul_(factor)
        return result

    monkeypatch.setattr(getattr(gpu, module), function, run_wrong_kernel)
    for _ in range(2):
        with pytest.raises(UsageError, match=f"the GPU kernel {name} is wrong"):
            kernel_checks.verify_kernel(name, device, torch.float16)


def test_a_success_is_cached_for_one_platform_and_dtype(device, monkeypatch):
    kernel_checks.verify_kernel("update_ema", device, torch.float32)
    monkeypatch.setattr(gpu.ema, "update_ema", lambda *_: None)
    kernel_checks.verify_kernel.cache_clear()
    kernel_checks.verify_kernel("update_ema", device, torch.float32)
    with pytest.raises(UsageError, match="float16"):
        kernel_checks.verify_kernel("update_ema", device, torch.float16)
    kernel_checks.verify_kernel.cache_clear()
    monkeypatch.setattr(kernel_checks, "_describe_platform", lambda device: "another GPU")
    with pytest.raises(UsageError, match="another GPU"):
        kernel_checks.verify_kernel("update_ema", device, torch.float32)
