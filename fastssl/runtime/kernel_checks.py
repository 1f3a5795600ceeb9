"""Compares the default GPU kernels with the CPU back end, once for each GPU model and software version."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import fastssl_kernels
from fastssl_kernels import ops
from fastssl_kernels import parameter_layout as layout
from fastssl_kernels.ops.batch_norm import apply_batch_norm, compute_batch_stats
from fastssl_pipelines.utils.cache_paths import get_cache_root, is_writable
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.views.parameters import AugmentationConfig, sample_view_params

CPU = torch.device("cpu")
# Relative L2 errors. Rounding to bf16 alone causes about 0.002.
MAX_ERRORS = {torch.float32: 1e-3, torch.bfloat16: 2e-2, torch.float16: 2e-2}
IMAGE_SHAPES = ((24, 24), (13, 41), (50, 37), (30, 22))
VIEW_SIZE = 20
NORMALIZATION = ((4.0, 4.5, 5.0), (-2.0, -1.5, -2.5))
STRONG_AUGMENTATION = AugmentationConfig(0.2, 0.5, 0.8, 0.8, 0.4, 0.4, 0.2, grayscale=0.2, blur=0.5, solarize=0.3)


def _make_values(seed: int, *shape: int) -> Tensor:
    """Return normal float32 values that 16-bit types represent, so that both back ends receive the same input."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32)).bfloat16().float()


def _make_batch(device: torch.device, config: AugmentationConfig, brightness: int = 0) -> list[Tensor]:
    """Return the pixels, the descriptors and the parameters of two views, as `render_views` takes them."""
    sizes = 3 * np.prod(IMAGE_SHAPES, 1)
    descriptors = np.c_[sizes.cumsum() - sizes, IMAGE_SHAPES]
    pixels = np.random.default_rng(0).integers(brightness, 256, sizes.sum(), np.uint8)
    arrays = pixels, descriptors, sample_view_params(0, 0, descriptors, [config] * 2)
    return [torch.from_numpy(array).to(device) for array in arrays]


def _run_render_views(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    outputs, normalization = [], torch.tensor(NORMALIZATION, device=device)
    for is_upright in (True, False):  # the GPU has a kernel for each
        pixels, descriptors, params = _make_batch(device, STRONG_AUGMENTATION._replace(rot90=1 - is_upright))
        out = pixels.new_zeros((*params.shape[:2], VIEW_SIZE, VIEW_SIZE, 3), dtype=dtype)
        unnormalized = ops.allocate_unnormalized(pixels, len(descriptors), 3, VIEW_SIZE).zero_()
        ops.render_views(pixels, descriptors, params, 2, normalization, out, unnormalized, is_upright)
        outputs += [*out.flatten(0, 1), unnormalized]
    return outputs


def _run_limit_brightness(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    pixels, descriptors, params = _make_batch(device, STRONG_AUGMENTATION, brightness=128)
    ops.limit_brightness(pixels, descriptors, 3, False, params)
    return [params[..., layout.FACTOR + layout.BRIGHTNESS]]


def _run_warp_images(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    images = _make_values(0, 4, 3, VIEW_SIZE, VIEW_SIZE).to(device)
    inverse = torch.eye(3) + _make_values(1, 4, 3, 3) * torch.tensor([[0.2, 0.2, 2], [0.2, 0.2, 2], [0.005, 0.005, 0]])
    out = torch.zeros_like(images, dtype=dtype, memory_format=torch.channels_last)
    ops.warp_images(images, inverse.to(device), torch.tensor(NORMALIZATION, device=device), out)
    return list(out)


def _run_batch_norm(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    x, residual, grad = (_make_values(seed, 2, 150, 64).to(device, dtype).requires_grad_() for seed in range(3))
    weight, bias = (_make_values(seed, 64).to(device).requires_grad_() for seed in (3, 4))
    stats = compute_batch_stats(x.detach(), 1e-5, False)
    outputs = list(stats.unbind(1))
    for addend, relu in (None, False), (None, True), (residual, True):
        y = apply_batch_norm(x, stats, weight, bias, addend, relu, False)
        outputs += [y, *torch.autograd.grad(y, [x, weight, bias] + [residual] * (addend is not None), grad)]
    return outputs


def _run_update_ema(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    online, targets = _make_values(0, 5000).to(device), _make_values(1, 3, 5000).to(device)
    ops.update_ema(online, torch.tensor([0.5, 0.25, 0.1], device=device), targets, None)
    return list(targets)


KERNEL_CASES: dict[str, Callable[[torch.device, torch.dtype], list[Tensor]]] = {
    "render_views": _run_render_views,
    "limit_brightness": _run_limit_brightness,
    "warp_images": _run_warp_images,
    "batch_norm": _run_batch_norm,
    "update_ema": _run_update_ema,
}
AUGMENTATION_KERNELS = ("render_views", "limit_brightness", "warp_images")


def _compute_reference(name: str) -> list[Tensor]:
    return KERNEL_CASES[name](CPU, torch.float32)


def _describe_platform(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__} and Triton {metadata.version('triton')}"


def check_kernel(name: str, device: torch.device, dtype: torch.dtype) -> float:
    """Return the largest relative L2 error of the outputs of the kernel `name`, or raise UsageError if it is wrong."""
    with torch.inference_mode(False), torch.enable_grad():
        pairs = zip(KERNEL_CASES[name](device, dtype), _compute_reference(name), strict=True)
    errors = [(actual.float().cpu() - expected).norm() / expected.norm() for actual, expected in pairs]
    if not (error := torch.stack(errors).max().item()) <= MAX_ERRORS[dtype]:
        raise UsageError(
            f"the GPU kernel {name} is wrong with {_describe_platform(device)}: in {dtype}, its relative error against "
            f"the CPU is {error:.2g}, expected at most {MAX_ERRORS[dtype]}. Pass --device cpu, or install another torch"
        )
    return error


@cache
def verify_kernel(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Call `check_kernel`, unless it has passed on this platform with the same kernel sources."""
    sources = map(Path.read_bytes, sorted(Path(fastssl_kernels.__file__).parent.rglob("*.py")))
    digest = hashlib.sha256(b"".join([f"{_describe_platform(device)} {dtype}".encode(), *sources]))
    marker_path = get_cache_root() / "kernel-checks" / f"{name}-{digest.hexdigest()[:16]}"
    if not marker_path.exists():
        logger.info(f"Checking the GPU kernel {name} against the CPU, once for this GPU and version")
        check_kernel(name, device, dtype)
        if is_writable(marker_path.parent):
            marker_path.touch()


def verify_kernels(device: torch.device, dtype: torch.dtype, names: Iterable[str] = KERNEL_CASES) -> None:
    """Call `verify_kernel` for each of `names`, if `device` is a GPU."""
    for name in names if device.type == "cuda" else ():
        verify_kernel(name, device, dtype)
