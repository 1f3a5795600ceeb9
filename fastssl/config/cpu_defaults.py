"""The recipe and the limits of a run on a CPU with no --recipe. They depend only on the flags, never on timing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastssl.config import recipes
from fastssl.config.methods import DISTILLATION_ONLY
from fastssl.config.recipes import CPU_RECIPE
from fastssl.config.train_config import MAX_SMALL_IMAGE_SIZE

MAX_SIZE = 128  # a multiple of 32, and above MAX_SMALL_IMAGE_SIZE, so a ResNet keeps its stock stem
# Features of photos are far better at 64 px than at 32, even if the views in training are no larger.
PHOTO_SIZES = {"max_size": MAX_SMALL_IMAGE_SIZE, "max_side": 20}
SIZE_OPTIONS = ("size", "max_size", "max_side", "scales")
SCRATCH_LENGTH = {"epochs": 200, "min_steps": 300}
SCRATCH_MAX_FLOPS = 1.3e14  # slightly over `--recipe cpu --budget 1` at 32 px: about ten minutes on two cores
SCRATCH_MAX_BUDGET = 1  # limits a network so small that its FLOPs do not determine the step time
SCRATCH_MAX_ACTIVATION_BYTES = 2**30
SMALL_BATCH = {"batch_size": 8}  # more steps in the same time, if no loss or BatchNorm needs a large batch
PRETRAINED_MAX_FLOPS = 1e15  # the `adapt` recipe for ResNet-18 on 5,000 images at 224 px


class CpuDefaults(NamedTuple):
    recipe: str
    overrides: dict[str, Any]
    """Options that override the recipe, and that the flags override."""
    max_flops: float
    """Limits the length of the run, unless a flag sets the length."""
    max_budget: float = float("inf")
    """Also limits the length, in the unit of --budget."""
    max_activation_bytes: float = float("inf")
    """Limits the batch size, unless a flag sets it."""


def _is_cpu_recipe_applicable(flags: Mapping[str, Any]) -> bool:
    """Whether `flags` allow the `cpu` recipe's network, whose receptive field and views suit only small images."""
    config = recipes.load_recipe(CPU_RECIPE, **{name: flags.get(name) for name in ("backbone", "size", "max_size")})
    is_same_backbone = config.model.backbone in recipes.CPU_RECIPE_BACKBONES
    is_small = (config.views.size or config.views.max_size) <= MAX_SMALL_IMAGE_SIZE
    return is_same_backbone and is_small and not flags.get("stem")


def choose_cpu_defaults(recipe: str | Path | None, flags: Mapping[str, Any], device_type: str) -> CpuDefaults | None:
    """None on a GPU, and when the user names a `recipe`."""
    if recipe or device_type != "cpu":
        return None
    gpu_recipe = recipes.get_default_recipe(flags)
    if gpu_recipe not in (recipes.DEFAULT_RECIPE, CPU_RECIPE):
        is_distillation_only = recipes.merge_options(gpu_recipe, **flags).get("method") == DISTILLATION_ONLY
        overrides = SMALL_BATCH if is_distillation_only and flags.get("init") else {}
        return CpuDefaults(gpu_recipe, overrides, PRETRAINED_MAX_FLOPS)
    limits = SCRATCH_MAX_FLOPS, SCRATCH_MAX_BUDGET, SCRATCH_MAX_ACTIVATION_BYTES
    if gpu_recipe == CPU_RECIPE or _is_cpu_recipe_applicable(flags):
        sizes = {} if any(flags.get(name) for name in SIZE_OPTIONS) else PHOTO_SIZES
        return CpuDefaults(CPU_RECIPE, SCRATCH_LENGTH | sizes | {"fit_batch": True}, *limits)
    return CpuDefaults(gpu_recipe, SCRATCH_LENGTH | {"max_size": MAX_SIZE}, *limits)


def select_recipe(
    recipe: str | Path | None, flags: Mapping[str, Any], device_type: str
) -> tuple[str | Path, CpuDefaults | None]:
    """Return the recipe of a new run, which is the user's `recipe` or a default, and its CPU defaults, if any."""
    cpu_defaults = choose_cpu_defaults(recipe, flags, device_type)
    return cpu_defaults.recipe if cpu_defaults else recipe or recipes.get_default_recipe(flags), cpu_defaults
