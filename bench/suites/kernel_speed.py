"""Benchmarks of hardware limits, augmentation and the EMA update."""

import multiprocessing
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import timm
import torch
from kornia.augmentation import RandomAffine

import fastssl
from baselines.augmentations import (
    AFFINE_RANGES,
    KORNIA_WARMUP_CALLS,
    TorchvisionViews,
    build_kornia_variants,
    get_mean_and_std,
)
from fastssl.config.recipes import load_recipe
from fastssl.config.train_config import ResolvedConfig
from fastssl.models.ema import FlatEMA
from fastssl.runtime import hardware
from timing import Benchmark, Implementation, Row


def _make_copy_baseline(bench: Benchmark, size: int) -> Implementation:
    source = torch.rand(size // 8, device=bench.device)
    return Implementation(partial(torch.empty_like(source).copy_, source))


def benchmark_limits(bench: Benchmark) -> Iterator[Row]:
    yield from bench.compare_speed(
        "limit: 1 GB read plus written", {"copy": _make_copy_baseline(bench, 10**9)}, 1, "GB/s"
    )
    size = 8192 if bench.device.type == "cuda" else 2048
    dtype = hardware.resolve_dtype("auto", bench.device)
    a, b = torch.randn(2, size, size, device=bench.device, dtype=dtype)
    yield from bench.compare_speed(
        f"limit: {size}² matrices, {dtype}", {"matmul": Implementation(lambda: a @ b)}, 2 * size**3 / 1e9, "GFLOP/s"
    )


@cache
def _get_worker_inputs(config: ResolvedConfig, source_size: int) -> tuple[TorchvisionViews, torch.Tensor]:
    torch.set_num_threads(1)
    return TorchvisionViews(config), torch.randint(256, (source_size, source_size, 3), dtype=torch.uint8).permute(
        2, 0, 1
    )


def _run_torchvision_worker(config: ResolvedConfig, source_size: int, count: int) -> None:
    """Discard the views, so that the baseline has no inter-process transfer cost."""
    views, image = _get_worker_inputs(config, source_size)
    for _ in range(count):
        views(image)


def _make_kornia_baselines(config: ResolvedConfig, batch: torch.Tensor) -> dict[str, Implementation]:
    return {
        name: Implementation(partial(variant, batch), KORNIA_WARMUP_CALLS)
        for name, variant in build_kornia_variants(config, batch).items()
    }


def benchmark_augmentation(
    bench: Benchmark, size: int, count: int, view_count: int = 4, recipe: str | None = None
) -> Iterator[Row]:
    """Time the views and a warp, including parameter sampling. torchvision gets one process for each thread."""
    source_size = 256 if size == 224 else size
    thread_count = torch.get_num_threads()
    batch = torch.randint(256, (count, source_size, source_size, 3), dtype=torch.uint8, device=bench.device)
    options: dict[str, Any] = {"recipe": recipe} if recipe else {"recipe": "byol", "blur": 0.5}
    config = load_recipe(branches=view_count - 1, geo="affine", **options).resolve_defaults(size)
    implementations = {
        "fastssl": Implementation(partial(fastssl.Augment(size, view_count, "affine", **options), batch), 2),
        **_make_kornia_baselines(config, batch),
    }
    case = f"{view_count} views and a warp{f' by {recipe}' if recipe else ''}, {size} px, batch {count}"
    with multiprocessing.get_context("fork").Pool(thread_count) as pool:
        chunk_sizes = [len(range(thread, count, thread_count)) for thread in range(thread_count)]
        implementations["torchvision, on the CPU"] = Implementation(
            lambda: pool.map(partial(_run_torchvision_worker, config, source_size), chunk_sizes, 1)
        )
        yield from bench.compare_speed(case, implementations, view_count * count, "views/s")


def benchmark_bands(bench: Benchmark) -> Iterator[Row]:
    """Time four views and a warp. The rate counts channels, so that different channel counts are comparable."""
    size, count = 64, 256 if bench.device.type == "cuda" else 32
    config = load_recipe("byol", branches=3, geo="affine", blur=0.5).resolve_defaults(size)
    for channel_count in (3, 1, 2, 4, 13, 16):
        batch = torch.randint(256, (count, size, size, channel_count), dtype=torch.uint8, device=bench.device)
        mean, std = get_mean_and_std(channel_count)
        implementations = {
            "fastssl": Implementation(
                partial(fastssl.Augment(size, 4, "affine", mean=mean, std=std, blur=0.5), batch), 2
            ),
            **_make_kornia_baselines(config, batch),
        }
        yield from bench.compare_speed(
            f"{channel_count} bands, {size} px, batch {count}", implementations, 4 * count * channel_count, "bands/s"
        )


def benchmark_warp(bench: Benchmark) -> Iterator[Row]:
    for count, size in ((16, 32), (64, 224)):
        images = torch.rand(count, 3, size, size, device=bench.device)
        warps: dict[str, Any] = {"fastssl": fastssl.warp, "kornia": RandomAffine(*AFFINE_RANGES, p=1)}
        implementations = {name: Implementation(partial(call, images), 2) for name, call in warps.items()}
        yield from bench.compare_speed(f"an affine warp, {size} px, batch {count}", implementations, count, "images/s")


def benchmark_ema(bench: Benchmark) -> Iterator[Row]:
    decays = (0.98, 0.99, 0.995)
    model = timm.create_model("resnet50", num_classes=0).to(bench.device)
    online = [parameter.detach().clone() for parameter in model.parameters()]
    targets = [[torch.randn_like(weights) for weights in online] for _ in decays]
    fused = FlatEMA(model, decays)
    fused.averages.normal_()
    size = 4 * (1 + 2 * len(decays)) * sum(weights.numel() for weights in online)

    def update_separately() -> None:
        for target, decay in zip(targets, decays, strict=True):
            torch._foreach_lerp_(target, online, 1 - decay)

    implementations = {
        "fastssl": Implementation(fused.update),
        "3 x _foreach_lerp_": Implementation(update_separately),
        "a copy of as many bytes": _make_copy_baseline(bench, size),
    }
    yield from bench.compare_speed("EMA of ResNet-50, 3 targets", implementations, size / 1e9, "GB/s")
