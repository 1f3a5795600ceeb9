"""Device and precision selection, and process-wide device settings."""

import ctypes
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

import torch

from fastssl.runtime import gpu_support, torch_internals
from fastssl_pipelines.utils.errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def resolve_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device() if torch.cuda.is_available() else 0))
    gpu_count = torch.cuda.device_count()
    if index >= gpu_count:
        raise UsageError(f"--device {name} needs {index + 1} GPU(s), but torch finds {gpu_count}: pass --device cpu")
    return torch.device("cuda", index)


def supports_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch_internals.has_cpu_bf16()


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "fp16" and device.type != "cuda":
        raise UsageError("--precision fp16 needs a GPU: pass bf16 or fp32")
    return DTYPES[precision if precision != "auto" else "bf16" if has_native_bf16(device) else "fp32"]


def resolve_inference_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`torch.int8` stands for float32 tensors with int8 products in wide linear layers, which needs a CPU."""
    if precision == "int8":
        return torch.int8 if device.type == "cpu" else torch.float32
    return resolve_dtype(precision, device)


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def configure_device(device: torch.device) -> None:
    """Check that the device can run the kernels, and apply the process-wide settings that speed them up."""
    if device.type == "cuda":
        gpu_support.check_gpu_support(device)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc unmaps large blocks when freed, so every step would page-fault them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Run many small operations on one thread. More would spin-wait for any thread that another job preempts."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def get_rng_state(device: torch.device) -> dict[str, torch.Tensor]:
    """Return the state of the generators that dropout and drop path use."""
    cuda_state = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **cuda_state}


def set_rng_state(state: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def describe_environment(device: torch.device) -> dict[str, str]:
    names = ("fastssl-trainer", "torch", "triton", "numba", "timm")
    versions = {name: package.version for name in names for package in metadata.distributions(name=name)}
    return {"device": get_device_name(device), "python": platform.python_version(), **versions}
