"""Checks, before any work starts, that the GPU and toolchain can run the Triton kernels."""

import os
import re
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from fastssl_pipelines.utils.errors import UsageError

MIN_TRITON_CAPABILITY = 70  # Volta, as in torch's check


def _has_torch_kernels(capability: int) -> bool:
    """A binary (`sm_XY`) runs on later GPUs of the same major version, and PTX (`compute_XY`) on all later ones."""
    builds = [(kind, int(arch)) for kind, arch in re.findall(r"(\w+?)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    return any(built <= capability and (kind == "compute" or built // 10 == capability // 10) for kind, built in builds)


def _get_python_header_path() -> Path:
    """Return where Triton looks for Python.h. Debian's `posix_local` scheme names a directory without it."""
    scheme = sysconfig.get_default_scheme()
    return Path(sysconfig.get_path("include", "posix_prefix" if scheme == "posix_local" else scheme), "Python.h")


def _find_unmet_requirement(device: torch.device) -> str | None:
    if not torch.version.hip:
        major, minor = torch.cuda.get_device_capability(device)
        gpu = f"the {torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
        if 10 * major + minor < MIN_TRITON_CAPABILITY:
            return f"Triton does not run on {gpu}: use a newer GPU"
        if not _has_torch_kernels(10 * major + minor):
            return f"this build of torch has no kernels for {gpu}: install one that has, from pytorch.org"
    if not find_spec("triton"):
        return "the GPU kernels need Triton: run `pip install triton`"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler, but none is on PATH: run `apt-get install gcc`"
    if not (header := _get_python_header_path()).exists():
        return f"Triton needs {header}: run `apt-get install python{sysconfig.get_python_version()}-dev`"
    return None


def check_gpu_support(device: torch.device) -> None:
    if message := _find_unmet_requirement(device):
        raise UsageError(f"{message}, or use --device cpu")
