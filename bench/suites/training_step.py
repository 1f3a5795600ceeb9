"""Benchmarks of the training step: by stage, and end to end against lightly."""

import gc
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastssl
from fastssl.config.recipes import load_recipe
from fastssl.config.schema import Experimental
from fastssl.engine.trainer import Trainer
from fastssl.runtime.cuda_graph import WARMUP_CALLS
from fastssl.training.run_spec import create_trainer
from fastssl_pipelines.loaders.builtin import PREFETCH_BATCH_COUNT
from fastssl_pipelines.preparation.prepare import open_dataset
from suites.data_pipeline import write_photos
from timing import Benchmark, Implementation, Row

MAX_STEPS = 100_000
LARGE_BACKBONES = ("resnet50", "vit_small_patch16_224", "convnext_tiny")
BASELINE_COMPILE_MODES: dict[str, str | None] = {"": None, ", compiled": "default"}


def _count_conv_grad_flops(grad_shape: torch.Size, operand_shape: torch.Size, *_: Any, **__: Any) -> int:
    return 18 * grad_shape.numel() * operand_shape[3]


# Fast convolutions are counted as the direct ones that they replace.
DIRECT_CONV_FLOPS = {
    torch.ops.fastssl.winograd_conv3x3: lambda _, weight, *__, out_shape: 18 * out_shape.numel() * weight[3],
    torch.ops.fastssl.winograd_conv3x3_input_grad: _count_conv_grad_flops,
    torch.ops.fastssl.winograd_conv3x3_weight_grad: _count_conv_grad_flops,
}


def _build_trainer(bench: Benchmark, options: dict[str, Any], **overrides: Any) -> Trainer:
    overrides["max_steps"] = MAX_STEPS
    config = load_recipe(**options | overrides)
    return create_trainer(config, open_dataset(config.dataset.data, config.views.size), bench.device)


def _make_step(trainer: Trainer) -> Implementation:
    step_indices = itertools.count()
    batches = trainer.iter_batches(0, MAX_STEPS)
    return Implementation(
        lambda: trainer.train_step(next(step_indices), batches),
        WARMUP_CALLS + 1 if trainer.step_runner.uses_cuda_graph else 1,
    )


def _make_preaugmented_step(trainer: Trainer) -> Implementation:
    """Return the same step without loading or augmentation, as a lower bound on its time."""
    step = trainer.step_runner
    step.copy_inputs(0, batch := next(trainer.iter_batches(0, 1)))
    views = step.transform.render(step.pixels)
    step.transform.render = lambda pixels: views  # type: ignore[method-assign]
    step.transform.sample_params = lambda *_: None  # type: ignore[method-assign, assignment]
    batches = itertools.repeat(batch)
    return Implementation(lambda: step(0, batches), WARMUP_CALLS + 1 if step.uses_cuda_graph else 1)


def _describe_case(trainer: Trainer) -> str:
    config = trainer.config
    method = f"{config.objective.branches} branches" if config.objective.branches > 1 else config.objective.method
    geometry = f" + {config.geometry.geo}" if config.geometry.geo != "none" else ""
    shape = f"{trainer.schedule.get_view_size(0)} px, batch {config.schedule.batch_size}"
    return f"{config.model.backbone}, {method}{geometry}, {shape}"


def benchmark_stages(bench: Benchmark, options: dict[str, Any], trace: Path | None) -> Iterator[Row]:
    trainer = _build_trainer(bench, options)
    (total,) = bench.compare_speed(
        _describe_case(trainer), {"whole step": _make_step(trainer)}, trainer.config.schedule.batch_size, "images/s"
    )
    yield total
    timer = trainer.step_runner.start_timing()
    run_step = _make_step(trainer).call
    with torch.profiler.profile() if trace else nullcontext() as profile:
        for _ in range(1 + bench.rounds):
            run_step()
    times = timer.compute_medians()
    if profile:
        profile.export_chrome_trace(str(trace))
    for name, seconds in times.items():
        yield {
            "case": _describe_case(trainer),
            "contender": name,
            "ms": 1000 * seconds,
            "share": seconds / sum(times.values()),
        }
    with FlopCounterMode(display=False, custom_mapping=DIRECT_CONV_FLOPS) as counter:
        trainer.step_runner.run_on_device()
    rate = counter.get_total_flops() / total["ms"] / 1e6
    yield {"case": _describe_case(trainer), "contender": "arithmetic", "value": rate, "unit": "GFLOP/s"}


def _make_experimental_steps(bench: Benchmark, options: dict[str, Any]) -> dict[str, Implementation]:
    """Return the step with all experimental optimisations, on a GPU. Few of them apply to a CPU."""
    if bench.device.type != "cuda":
        return {}
    return {"fastssl, experimental": _make_step(_build_trainer(bench, options, experimental=get_args(Experimental)))}


def _make_baselines(bench: Benchmark, trainer: Trainer, modes: dict[str, str | None]) -> dict[str, Implementation]:
    """Return lightly's steps, which read decoded images of one shape from memory."""
    from baselines.lightly_training import WORKER_COUNT, LightlyTrainStep

    reader = trainer.splits.train.reader
    size = trainer.data.dataset.manifest.stored_shorter_edge
    images = np.stack([reader.read_image(index)[:size, :size] for index in range(min(len(reader), 10_000))])
    make_baseline = partial(LightlyTrainStep, images, trainer.config, bench.device)
    warmup_calls = 4 if bench.device.type == "cuda" else 1
    tuned = {
        f"lightly tuned{suffix}": Implementation(make_baseline(True, mode), warmup_calls)
        for suffix, mode in modes.items()
    }
    return {"lightly as documented": Implementation(make_baseline(False), 1, 2 * WORKER_COUNT), **tuned}


def benchmark_step(bench: Benchmark, options: dict[str, Any]) -> Iterator[Row]:
    trainer = _build_trainer(bench, options)
    config = trainer.config
    implementations = {
        "fastssl": _make_step(trainer),
        "fastssl on ready-made views": _make_preaugmented_step(_build_trainer(bench, options)),
        "fastssl, compiled": _make_step(_build_trainer(bench, options, compile="on")),
        **_make_experimental_steps(bench, options),
    }
    if config.objective.branches > 1:
        implementations["fastssl, rotate"] = _make_step(_build_trainer(bench, options, pairing="rotate"))
        implementations["fastssl, equal decays"] = _make_step(_build_trainer(bench, options, tau_spread=1))
    graphs = {", CUDA graphs": "reduce-overhead"} if bench.device.type == "cuda" else {}
    implementations |= _make_baselines(bench, trainer, BASELINE_COMPILE_MODES | graphs)
    yield from bench.compare_speed(_describe_case(trainer), implementations, config.schedule.batch_size, "images/s")


def benchmark_experimental(bench: Benchmark, options: dict[str, Any]) -> Iterator[Row]:
    """Time each experimental optimisation separately."""
    trainer = _build_trainer(bench, options)
    implementations = {"fastssl": _make_step(trainer), **_make_experimental_steps(bench, options)}
    for name in get_args(Experimental):
        if name != "overlap":  # it needs several processes
            implementations[name] = _make_step(_build_trainer(bench, options, experimental=[name]))
    yield from bench.compare_speed(
        _describe_case(trainer), implementations, trainer.config.schedule.batch_size, "images/s"
    )


def _compare_with_baselines(bench: Benchmark, options: dict[str, Any]) -> Iterator[Row]:
    trainer = _build_trainer(bench, options, loader="resident")
    implementations = {
        "fastssl": _make_step(trainer),
        **_make_experimental_steps(bench, options),
        **_make_baselines(bench, trainer, BASELINE_COMPILE_MODES),
    }
    yield from bench.compare_speed(
        _describe_case(trainer), implementations, trainer.config.schedule.batch_size, "images/s"
    )


def _compare_with_streaming(bench: Benchmark, options: dict[str, Any]) -> Iterator[Row]:
    trainer = _build_trainer(bench, options, loader="stream")
    implementations = {
        "fastssl on ready-made views": _make_preaugmented_step(_build_trainer(bench, options, loader="resident")),
        "fastssl, streaming JPEGs": _make_step(trainer)._replace(prefetch_count=PREFETCH_BATCH_COUNT),
    }
    yield from bench.compare_speed(
        _describe_case(trainer), implementations, trainer.config.schedule.batch_size, "images/s"
    )


def benchmark_large_steps(bench: Benchmark, options: dict[str, Any]) -> Iterator[Row]:
    """Time steps at 224 px on generated photos. Memory is freed between cases, which would not fit a GPU together."""
    on_gpu = bench.device.type == "cuda"
    backbones = [options["backbone"]] if "backbone" in options else LARGE_BACKBONES
    with tempfile.TemporaryDirectory() as temp_directory:
        write_photos(photos := Path(temp_directory, "photos"), 2000 if on_gpu else 200)
        data = str(fastssl.prepare(photos, out=Path(temp_directory, "prepared")).directory)
        defaults = {"data": data, "recipe": "byol", "size": 224, "batch_size": 128 if on_gpu else 8}
        for backbone, compare in itertools.product(backbones, (_compare_with_baselines, _compare_with_streaming)):
            yield from compare(bench, defaults | options | {"backbone": backbone})
            gc.collect()
            torch.cuda.empty_cache()
