"""`fastssl doctor`: print the environment, test the kernels and the compiler, and suggest fixes."""

import time
from importlib.util import find_spec

import numpy as np
import torch
from torchvision.transforms.v2 import functional as TF

from fastssl.augment import warp
from fastssl.config.recipes import load_recipe
from fastssl.config.schema import Device
from fastssl.engine.multi_view import InputSpec, MultiViewTransform
from fastssl.engine.schedule import Schedule
from fastssl.engine.step import TrainStep
from fastssl.engine.trackers import TRACKERS
from fastssl.models.convnets import build_convnet
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.fusion.registry import select_fusions
from fastssl.objectives.objective import Objective
from fastssl.optim.optimizer import Optimizer
from fastssl.optim.parameter_groups import build_parameter_groups
from fastssl.runtime import gpu_support, hardware, kernel_checks
from fastssl_pipelines.loaders import factory as loaders
from fastssl_pipelines.utils.errors import get_first_line
from fastssl_pipelines.views.renderer import Batch

INSTALL_COMMANDS = {
    "pillow_heif": "pip install pillow-heif",
    "h5py": "pip install h5py",
    "nibabel": "pip install nibabel",
    "onnxscript": "pip install onnx onnxscript onnxruntime",
    "transformers": "pip install transformers",
    **{name: f"pip install {name}" for name in TRACKERS},
}
TOLERANCE = 1e-4


def _check_cpu_kernels(_device: torch.device) -> str:
    image = torch.rand(1, 3, 32, 32)
    warped, params, _ = warp(image, seed=0)
    rotation, shift_y, shift_x, scale, shear_y, shear_x = params[0].tolist()
    shift, shear = [32 * shift_x, 32 * shift_y], [25 * shear_x, 25 * shear_y]
    expected = TF.affine(image, 360 * rotation, shift, scale, shear, TF.InterpolationMode.BILINEAR)
    if not (error := (warped - expected).abs().max().item()) < TOLERANCE:
        raise ValueError(f"the output differs from torchvision by {error:.1e}, expected under {TOLERANCE:.0e}")
    return f"within {error:.0e} of torchvision"


def _check_gpu_kernels(device: torch.device) -> str:
    gpu_support.check_gpu_support(device)
    dtype = hardware.resolve_dtype("auto", device)
    errors = [kernel_checks.check_kernel(name, device, dtype) for name in kernel_checks.KERNEL_CASES]
    return f"within {max(errors):.0e} of the CPU kernels, in {dtype}"


def _check_compiled_step(device: torch.device) -> str:
    if not hardware.has_compiler():
        raise FileNotFoundError("there is no C++ compiler")
    start_time = time.monotonic()
    config = load_recipe("byol", backbone="convnet", hidden=64, projection=16, batch_size=8).resolve_defaults(16)
    backbone = build_convnet().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    dtype = hardware.resolve_dtype("auto", device)
    execution = ExecutionConfig(device, dtype, fusions=select_fusions(config.system, device, dtype))
    objective = Objective(config, backbone, backbone[-3][0].out_channels, execution)
    objective.compile_modules(fullgraph=True)
    transform = MultiViewTransform(config.views, objective.view_groups, InputSpec([0.5] * 3, [0.25] * 3, device, dtype))
    optimizer = Optimizer(config.optimizer, build_parameter_groups(config.optimizer, objective, backbone), dtype)
    step = TrainStep(objective, transform, optimizer, Schedule(config, 8), seed=0)
    image_bytes = 16 * 16 * 3
    pixels = torch.randint(256, (8 * image_bytes,), dtype=torch.uint8, device=device)
    batch = Batch(pixels, np.array([(image_bytes * index, 16, 16) for index in range(8)]))
    loss = step(0, iter([batch])).losses["loss"].item()
    if not 0 < loss < 8:
        raise ValueError(f"the loss is {loss}, expected between 0 and 8")
    return f"ran in {time.monotonic() - start_time:.0f} s"


# Each check, with the fix to suggest if it fails.
CHECKS = {
    "CPU kernels": (_check_cpu_kernels, "reinstall numba"),
    "GPU kernels": (_check_gpu_kernels, "install gcc and the Triton version that torch requires"),
    "compiled step": (_check_compiled_step, "install g++ and Python's headers, or train with --compile off"),
}


def doctor(device: Device = "auto") -> bool:
    """Print the environment and run the checks on `device` ("auto", "cpu" or "cuda"). Return whether all passed."""
    torch_device = hardware.resolve_device(device)
    is_cuda, has_bf16 = torch_device.type == "cuda", hardware.has_native_bf16(torch_device)
    rows = hardware.describe_environment(torch_device)
    rows["backend"] = f"{'Triton' if is_cuda else 'Numba'}, {'with' if has_bf16 else 'no'} native bf16"
    for name, command in (loaders.INSTALL_COMMANDS | INSTALL_COMMANDS).items():
        is_installed = find_spec(name) if name in INSTALL_COMMANDS else loaders.is_installed(name)
        rows[name] = "installed" if is_installed else f"optional: {command}"
    print("\n".join(f"{name:<16}{value}" for name, value in rows.items()))
    all_passed = True
    for name, (check, fix) in CHECKS.items():
        if is_cuda or check is not _check_gpu_kernels:
            try:
                result = check(torch_device)
            except Exception as error:  # any failure is a result to print
                all_passed, result = False, f"FAILED ({get_first_line(error)}): {fix}"
            print(f"{name:<16}{result}", flush=True)
    return all_passed
