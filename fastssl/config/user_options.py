"""Rejects the options that the user set and that have no effect. Values from any other source are never rejected."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastssl.config import recipes
from fastssl.config.conditions import UNKNOWN_CONTEXT, RunContext, find_inactive_options
from fastssl.config.train_config import TrainConfig
from fastssl_pipelines.utils.errors import UsageError

# Every run format stores these keys. They belong to unrelated features, so only a complete config has them all.
COMPLETE_CONFIG_KEYS = frozenset(
    {"tau_spread", "geo_combine", "geo_modules", "distortion", "trust", "clip", "min_steps", "batch_norm", "probe"}
)


def _is_complete_config(keys: Collection[str]) -> bool:
    """True for a run's config.toml and for `TrainConfig.to_options()`, which list inactive options too."""
    return COMPLETE_CONFIG_KEYS.issubset(keys)


def get_flag_names(flags: Mapping[str, Any]) -> set[str]:
    """The options in `flags` that the user chose. None stands for an omitted option."""
    names = {name for name, value in flags.items() if value is not None}
    return set() if _is_complete_config(names) else names


def check_flags(config: TrainConfig, flags: Mapping[str, Any], context: RunContext = UNKNOWN_CONTEXT) -> None:
    for name, condition in find_inactive_options(config, get_flag_names(flags), context).items():
        raise UsageError(condition.format_error(config, name))


def check_recipe_file(config: TrainConfig, recipe: str | Path | None, flags: Mapping[str, Any]) -> None:
    """Rejects a key of the user's `recipe` file that is inactive both with `flags` and without them.

    A file serves several commands, so flags may deactivate its keys, and other data or backbones may too.
    """
    if not recipe or str(recipe) in recipes.RECIPE_NAMES:
        return
    top_level, *sections = recipes.read_layers(recipe, config.objective.method, config.dataset.data_name)
    if _is_complete_config(top_level):
        return
    section_flags = config.to_options(include={"method", "data", "teacher"})
    for layer, selecting_flags in ((top_level, {}), *((section, section_flags) for section in sections)):
        inactive = find_inactive_options(config, layer.keys() - get_flag_names(flags))
        if inactive:
            with suppress(UsageError):  # the file may be valid only together with `flags`
                without_flags = find_inactive_options(recipes.load_recipe(recipe, **selecting_flags), inactive)
                inactive = {name: inactive[name] for name in without_flags}
        for name, condition in inactive.items():
            raise UsageError(condition.format_error(config, name, str(recipe)))
