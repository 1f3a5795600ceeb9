"""Limits the batch size and the length of a run on a CPU, from the counted cost of its networks."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fastssl.config.cpu_defaults import CPU_RECIPE, CpuDefaults
from fastssl.config.train_config import ResolvedConfig
from fastssl.engine.builder import Resources, use_trial_trainer
from fastssl.engine.schedule import Schedule
from fastssl.models.backbones import infer_feature_dim
from fastssl.objectives.objective import collect_view_groups, estimate_forward_pass_cost
from fastssl.optim.muon import NEWTON_SCHULZ_STEPS, Muon
from fastssl.runs.datasets import split_dataset
from fastssl.runs.spec import RunSpec

LENGTH_OPTIONS = ("epochs", "max_steps", "minutes", "budget")
FLOPS_PER_ACTIVATION = 100  # stands for memory traffic, which dominates in depthwise networks
BYTES_PER_ACTIVATION = 4
MIN_BATCH_SIZE_PER_RANK = 4
MIN_STEP_COUNT = 20


class ForwardCost(NamedTuple):
    """The backbone's cost for one full-size view."""

    flops: float
    activation_count: float


def count_forward_cost(backbone: nn.Module, image_size: int, channel_count: int) -> ForwardCost:
    """The activations are the outputs of the layers that have parameters."""
    output_sizes: list[int] = []
    batch_sizes: list[int] = []

    def record_output_size(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            output_sizes.append(output.numel())

    layers = [layer for layer in backbone.modules() if list(layer.parameters(recurse=False))]
    hooks = [layer.register_forward_hook(record_output_size) for layer in layers]
    hooks.append(backbone.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))))
    with FlopCounterMode(display=False) as counter:
        infer_feature_dim(backbone, image_size, channel_count)
    for hook in hooks:
        hook.remove()
    activation_count = sum(output_sizes) / sum(batch_sizes)
    flops = counter.get_total_flops() / sum(batch_sizes)
    return ForwardCost(flops + FLOPS_PER_ACTIVATION * activation_count, activation_count)


def _count_optimizer_flops(spec: RunSpec, backbone: nn.Module, resources: Resources) -> int:
    """Count Muon's Newton-Schulz iterations in one step. The other optimizers are negligible."""
    if spec.config.optimizer.optimiser != "muon":
        return 0
    with use_trial_trainer(spec, backbone, resources) as trainer:
        matrices = filter(Muon.supports_parameter, trainer.step_runner.optimizer.parameters.values())
        shapes = [sorted((len(matrix), matrix[0].numel())) for matrix in matrices]
    return NEWTON_SCHULZ_STEPS * sum(4 * rows**2 * columns + 2 * rows**3 for rows, columns in shapes)


def _limit_batch_size(config: ResolvedConfig, world_size: int, cost: ForwardCost, max_activation_bytes: float) -> int:
    largest_area = max(config.views.scales) ** 2
    view_count = sum(
        group.view_count * group.scale**2 * (1 if group.is_rotated else largest_area)
        for group in collect_view_groups(config)
    )
    max_batch_size = max_activation_bytes / (view_count * cost.activation_count * BYTES_PER_ACTIVATION)
    batch_size = config.schedule.batch_size
    while batch_size > max_batch_size and batch_size // 2 >= MIN_BATCH_SIZE_PER_RANK * world_size:
        batch_size //= 2
    return batch_size - batch_size % config.get_batch_multiple(world_size)


def compute_cpu_limits(
    spec: RunSpec, backbone: nn.Module, resources: Resources, defaults: CpuDefaults, flag_names: set[str]
) -> dict[str, int]:
    """Return a `batch_size` and `max_steps` within `defaults`, where `spec` exceeds them and no flag sets them."""
    has_fixed_length = not flag_names.isdisjoint(LENGTH_OPTIONS)
    has_fixed_batch = not flag_names.isdisjoint(("batch_size", "fit_batch"))
    if has_fixed_length and has_fixed_batch:
        return {}
    config, batch_size = spec.config, spec.config.schedule.batch_size
    cost = count_forward_cost(backbone, spec.image_size, spec.channel_count)
    if not has_fixed_batch:
        batch_size = _limit_batch_size(config, resources.distributed.world_size, cost, defaults.max_activation_bytes)
    limits = {"batch_size": batch_size} if batch_size < config.schedule.batch_size else {}
    if has_fixed_length:
        return limits
    passes_per_step = estimate_forward_pass_cost(config) * batch_size
    flops_per_step = passes_per_step * cost.flops + _count_optimizer_flops(spec, backbone, resources)
    max_steps = max(
        int(min(defaults.max_flops / flops_per_step, defaults.max_budget * 1e6 / passes_per_step)),
        config.schedule.min_steps if "min_steps" in flag_names else MIN_STEP_COUNT,
    )
    image_count = split_dataset(resources.dataset, config.dataset).train.image_count
    is_too_long = max_steps < Schedule(config.replace(**limits), image_count).step_count
    return limits | {"max_steps": max_steps} if is_too_long else limits


def has_cpu_overrides(spec: RunSpec, resources: Resources, flag_names: set[str]) -> bool:
    """Whether the CPU defaults chose the recipe, the length or the image size, rather than the flags or the data."""
    is_size_limited = resources.dataset.manifest.stored_shorter_edge > spec.config.views.max_size
    is_size_limited &= flag_names.isdisjoint(("size", "max_size"))
    return spec.recipe == CPU_RECIPE or is_size_limited or flag_names.isdisjoint(LENGTH_OPTIONS)
