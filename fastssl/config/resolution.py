"""Resolves the config of a new run from the user's recipe and flags and the device type."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastssl.config import recipes
from fastssl.config.conditions import RunContext
from fastssl.config.cpu_defaults import select_recipe
from fastssl.config.train_config import TrainConfig
from fastssl.config.user_options import check_flags, check_recipe_file
from fastssl_pipelines.utils.errors import UsageError


def _resolve_for_device(recipe: str | Path | None, flags: Mapping[str, Any], device_type: str) -> TrainConfig:
    selected_recipe, cpu_defaults = select_recipe(recipe, flags, device_type)
    config = recipes.load_recipe(selected_recipe, cpu_defaults.overrides if cpu_defaults else {}, **flags)
    # With --devices 1 or one torchrun process, the same script is distributed on another machine.
    is_distributed = flags.get("devices") is not None or config.system.devices > 1 or "WORLD_SIZE" in os.environ
    check_flags(config, flags, RunContext(is_distributed=is_distributed))
    check_recipe_file(config, recipe, flags)
    return config


def resolve_new_run(recipe: str | Path | None, flags: Mapping[str, Any], device_type: str | None = None) -> TrainConfig:
    """Raise UsageError for an invalid option, and for one that the user set and that has no effect.

    `device_type` is what --device auto selects. Without it, this raises only if every device that --device allows
    rejects the options. The data and system options of the result are the same on all devices.
    """
    device = flags["device"] if flags.get("device") in ("cpu", "cuda") else device_type
    try:
        return _resolve_for_device(recipe, flags, "cpu" if device == "cpu" else "cuda")
    except UsageError:
        if device not in ("cpu", "cuda"):
            with suppress(UsageError):
                return _resolve_for_device(recipe, flags, "cpu")
        raise
