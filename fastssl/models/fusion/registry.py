"""The registry of fusions, and the functions that select and apply them."""

import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, fx, nn

from fastssl.config.schema import Experimental, Fusion, SystemConfig
from fastssl.models.fusion import cpu_layers, folding, fp8, graph_passes
from fastssl.runtime import hardware
from fastssl_pipelines.utils.errors import UsageError, get_first_line
from fastssl_pipelines.utils.terminal import logger


class FusionSpec(NamedTuple):
    """A fusion and its requirements. One with neither callback is enabled through `ExecutionConfig`.

    Attributes:
        rewrite_graph: Edits the traced graph of a root module in place, and returns the number of matches.
        replace_module: Receives each submodule, whether traceable or not. Returns None, or a replacement
            that holds the same parameters under the same names.
        no_match_error: If set, a network in which nothing matches is rejected with this message.
    """

    rewrite_graph: Callable[[nn.Module, fx.Graph], int] | None = None
    replace_module: Callable[[nn.Module], nn.Module | None] | None = None
    requires_triton: bool = False
    requires_16_bit: bool = False
    no_match_error: str | None = None


# Module replacements run first and graph rewrites second, each in this order.
FUSIONS = {
    "norm": FusionSpec(graph_passes.fuse_norm_add_relu),
    "folding": FusionSpec(
        folding.fold_conv_norm,
        no_match_error="--fold-targets finds no convolution with a batch norm in this backbone: remove it",
    ),
    "stem": FusionSpec(graph_passes.fuse_stem_pool, requires_triton=True),
    "pointwise": FusionSpec(graph_passes.fuse_pointwise_conv, requires_triton=True, requires_16_bit=True),
    "winograd": FusionSpec(cpu_layers.replace_convolutions),
    "frozen": FusionSpec(folding.fold_frozen_norms),
    "pooling": FusionSpec(cpu_layers.replace_pooling),
    "fp8": FusionSpec(
        replace_module=fp8.replace_linear,
        no_match_error="--fp8-targets finds no linear layer to quantise in this backbone: remove it, or use a ViT",
    ),
    "statistics": FusionSpec(requires_triton=True),
    "muon": FusionSpec(requires_triton=True),
    "copies": FusionSpec(requires_16_bit=True),
    "overlap": FusionSpec(),
}


def select_fusions(config: SystemConfig, device: torch.device, dtype: torch.dtype) -> set[str]:
    """Return the enabled fusions. Unsupported ones are skipped, since a run may resume on other hardware."""
    defaults = set(get_args(Fusion)).difference(get_args(Experimental) if device.type == "cuda" else ())
    requested = defaults.union(config.experimental).difference(config.unfused)
    unsupported = {name for name in requested if FUSIONS[name].requires_triton and not hardware.supports_triton(device)}
    unsupported |= {name for name in requested if FUSIONS[name].requires_16_bit and dtype == torch.float32}
    if unsupported:
        names = " ".join(sorted(unsupported))
        logger.warning(f"This device or precision has no --experimental {names}, so training runs without")
    return requested - unsupported


def _replace_submodules(module: nn.Module, replace_module: Callable[[nn.Module], nn.Module | None]) -> int:
    match_count = 0
    for name, child in module.named_children():
        if (replacement := replace_module(child)) is not None:
            module.register_module(name, replacement)
        match_count += 1 if replacement is not None else _replace_submodules(child, replace_module)
    return match_count


def apply_fusions(
    network: nn.Module, names: Collection[str], error_level: int = logging.WARNING
) -> tuple[Callable[[Tensor], Any], dict[str, int]]:
    """Apply the named fusions to `network`, whose submodules change in place. A tracing error is logged.

    Returns:
        The function to call in place of `network`, and the number of matches of each fusion that matched.
    """
    specs = {name: spec for name, spec in FUSIONS.items() if name in names}
    counts = {
        name: _replace_submodules(network, spec.replace_module) for name, spec in specs.items() if spec.replace_module
    }
    root = nn.Sequential(network)  # so that `network` is traced with its default arguments
    forward = nn.Sequential.forward
    if rewrites := {name: spec.rewrite_graph for name, spec in specs.items() if spec.rewrite_graph}:
        try:
            graph = graph_passes.BatchNormTracer().trace(root)
        except Exception as error:  # input-dependent control flow raises many exception types
            message = f"Cannot trace {type(network).__name__}, so its layers are not fused: {get_first_line(error)}"
            logger.log(error_level, message)
        else:
            counts |= {name: counts.get(name, 0) + rewrite(root, graph) for name, rewrite in rewrites.items()}
            forward = type(fx.GraphModule(root, graph)).forward
    counts = {name: count for name, count in counts.items() if count}
    for name, spec in specs.items():
        if spec.no_match_error and name not in counts:
            raise UsageError(spec.no_match_error)
    logger.debug(f"Fusions applied to {type(network).__name__}: {counts}")
    return lambda x: forward(root, x), counts  # not a module, which would register the weights a second time
