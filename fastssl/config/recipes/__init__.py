"""Merges options in layers: the defaults, the recipe, then the flags. A domain lies just below the layer naming it."""

import itertools
import json
import tomllib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from fastssl.config.domains import DOMAINS
from fastssl.config.errors import format_unknown_option, format_validation_error
from fastssl.config.methods import BUILTIN_METHODS, DISTILLATION_ONLY
from fastssl.config.model_names import is_vit_name
from fastssl.config.schema import OptimizerConfig
from fastssl.config.train_config import OPTION_FIELDS, TrainConfig
from fastssl_pipelines.sources.registry import DATASET_NAMES, format_source, list_sources
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.mirrors import get_local_path
from fastssl_pipelines.utils.outputs import RUN_FILE
from fastssl_pipelines.utils.url_arguments import register_urls

DEFAULT_RECIPE = "default"
CPU_RECIPE = "cpu"
CPU_RECIPE_BACKBONES = ("convnet6", "convnet6r")  # they train the same layers
BASE_RECIPE = "byol"  # every recipe starts from this one, and then from the one that its key `base` names
DEFAULT_METHOD = OPTION_FIELDS["method"].default
RECIPE_DIRECTORY = Path(__file__).parent
RECIPE_NAMES = sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))
# A layer that sets the key resets these options of the layers below, which would otherwise take precedence.
SUPERSEDES: dict[str, dict[str, Any]] = {
    "epochs": {"max_steps": None, "minutes": None, "budget": None, "min_steps": 0},
    "budget": {"max_steps": None, "minutes": None},
    "minutes": {"max_steps": None},
    "batch_size": {"fit_batch": False},
    "scales": {"fit_sides": False},
    "tau": {"decays": None},
    "tau_spread": {"decays": None},
    "branches": {"decays": None},
    "method": {"decays": None},
    "first_blocks": {"last_blocks": None},
    "last_blocks": {"first_blocks": None},
}
BYOL_OPTIONS = {"branches", "decays", "pairing", "tau", "tau_spread", "loss", "mix", "fold_targets", "fp8_targets"}
ADAPTATION_OPTIONS = {*OptimizerConfig.model_fields, "blend"}  # with --init, their values are meant for `adapt`
ALWAYS_SUPERSEDING = ("epochs", "batch_size", "scales")
# A resumed run repeats its first command, in which these flags must not clear the values that the run derived.
ALWAYS_SUPERSEDING_IN_NEW_RUN = (*ALWAYS_SUPERSEDING, "budget", "minutes", "tau", "tau_spread")


def _register_table_urls(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _register_table_urls(value) if isinstance(value, dict) else register_urls(value)
        for key, value in table.items()
    }


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return _register_table_urls(tomllib.loads(path.read_text("utf-8-sig")))
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None


class Recipe(NamedTuple):
    name: str
    table: dict[str, Any]
    """The contents of its file, without the key `base`."""


def _read_with_bases(recipe: str | Path) -> list[Recipe]:
    """Return the chain of bases of `recipe`, lowest first, followed by `recipe` itself."""
    name, choices = str(recipe), ", ".join(RECIPE_NAMES)
    path = RECIPE_DIRECTORY / f"{name}.toml" if name in RECIPE_NAMES else Path(name).expanduser()
    if not path.exists():
        raise UsageError(f"there is no recipe {name!r}: pass a TOML file or one of {choices}")
    if not (table := read_toml(path)):
        raise UsageError(f"{path} sets no option: add some, or remove --recipe")
    base = table.pop("base", None)
    if base is not None and base not in RECIPE_NAMES:
        raise UsageError(f"the base of recipe {name} cannot be {base!r}: choose one of {choices}")
    return [*(_read_with_bases(base) if base else ()), Recipe(name, table)]


def _split_into_layers(recipe: Recipe, method: str, data: str) -> list[dict[str, Any]]:
    top_level = dict(recipe.table)
    sections = {
        key: top_level.pop(key) for key in (*BUILTIN_METHODS, *DATASET_NAMES) if isinstance(top_level.get(key), dict)
    }
    for key in itertools.chain(top_level, *sections.values()):
        if key.replace("-", "_") not in OPTION_FIELDS:
            raise UsageError(format_unknown_option(f"{key} in recipe {recipe.name}", key, OPTION_FIELDS))
    layers = top_level, *(sections[key] for key in (method, data) if key in sections)
    return [{key.replace("-", "_"): value for key, value in layer.items()} for layer in layers]


def read_layers(recipe: str | Path, method: str, data: str) -> list[dict[str, Any]]:
    """Return the top-level keys of `recipe`, then its sections for `method` and `data`. Its base is not included."""
    return _split_into_layers(_read_with_bases(recipe)[-1], method, data)


def _select_method(user_options: Mapping[str, Any], recipe_method: str) -> Any:
    """A teacher, or any option that only BYOL has, overrides the method of a built-in recipe."""
    if "method" in user_options:
        return user_options["method"]
    if user_options.get("teacher") and not user_options.keys() & {"branches", "decays"}:
        return DISTILLATION_ONLY
    return "byol" if user_options.keys() & BYOL_OPTIONS else recipe_method


def _is_same_value(name: str, first: Any, second: Any) -> bool:
    """Compare two values of the option `name`. The command line passes numbers as strings."""
    if isinstance(first, str) != isinstance(second, str):
        with suppress(ValidationError):  # `TrainConfig` reports it
            first, second = map(TypeAdapter(OPTION_FIELDS[name].annotation).validate_python, (first, second))
    return first == second


def _merge_layers(
    stored: dict[str, Any], recipes: list[Recipe], overrides: Sequence[dict[str, Any]], flags: dict[str, Any]
) -> dict[str, Any]:
    """Each argument overrides those before it. `stored` holds the options of a resumed run."""
    flags = {key: format_source(value) if isinstance(value, Path) else value for key, value in flags.items()}
    user_files = [table for name, table in reversed(recipes) if name not in RECIPE_NAMES]
    built_in = ChainMap(*(table for name, table in reversed(recipes) if name in RECIPE_NAMES))
    user_options = ChainMap(flags, *reversed(overrides), *user_files, stored)
    method = _select_method(user_options, built_in.get("method", DEFAULT_METHOD))
    if method != built_in.get("method", user_options.get("method", DEFAULT_METHOD)):
        flags["method"] = method  # overrides the recipe's method; otherwise the layers already yield `method`
    data = " ".join(map(str, list_sources(user_options.get("data", OPTION_FIELDS["data"].default))))
    options = dict(stored)
    layers = [layer for recipe in recipes for layer in _split_into_layers(recipe, str(method), data)]
    layers += [*overrides, flags]
    domain = ChainMap(*reversed(layers)).get("domain")
    for layer in layers:
        if layer.get("domain") == domain != options.get("domain"):
            options |= DOMAINS.get(str(domain), {})
        always_superseding = ALWAYS_SUPERSEDING_IN_NEW_RUN if layer is flags and not stored else ALWAYS_SUPERSEDING
        for key in layer:
            if key in SUPERSEDES and (
                key in always_superseding or not _is_same_value(key, layer[key], options.get(key))
            ):
                options |= SUPERSEDES[key]
        if isinstance(layer.get("decays"), list | tuple) and layer["decays"]:
            options["branches"] = len(layer["decays"])
        options |= layer
    return options


def _validate_options(options: dict[str, Any], recipe: str | Path | None, flags: dict[str, Any]) -> TrainConfig:
    try:
        return TrainConfig.from_options(options)
    except ValidationError as error:
        origin = f"recipe {recipe}" if recipe else ""
        raise UsageError(format_validation_error(error, OPTION_FIELDS, origin, flags)) from None


def _is_cpu_recipe_run(model: object) -> bool:
    """Whether `model` is a run of the `cpu` recipe without a teacher. `adapt` barely changes such weights."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # the model loader reports an invalid run
        fields = json.loads((get_local_path(str(model)) / RUN_FILE).read_bytes())
        # A run that continued from a config.toml records no recipe.
        has_same_backbone = fields["backbone"]["name"] in CPU_RECIPE_BACKBONES
        is_cpu_recipe = fields["recipe"] == CPU_RECIPE if fields["recipe"] else has_same_backbone
        return is_cpu_recipe and not fields["teachers"]
    return False


def get_default_recipe(flags: Mapping[str, Any]) -> str:
    """Return the recipe of a run on a GPU that names none."""
    if flags.get("teacher"):
        return "distil-pretrained" if flags.get("init") else "distil"
    if flags.get("init"):
        if ADAPTATION_OPTIONS.isdisjoint(flags) and _is_cpu_recipe_run(flags["init"]):
            return CPU_RECIPE
        return "adapt-vit" if is_vit_name(str(flags.get("backbone"))) else "adapt"
    return DEFAULT_RECIPE


def merge_options(recipe: str | Path | None, *overrides: dict[str, Any], **flags: Any) -> dict[str, Any]:
    """Return the flat, unvalidated options that `recipe`, then `overrides`, then `flags` set."""
    recipes = _read_with_bases(BASE_RECIPE) + _read_with_bases(recipe or get_default_recipe(flags))
    return _merge_layers({}, recipes, overrides, flags)


def load_recipe(recipe: str | Path | None = None, *overrides: dict[str, Any], **flags: Any) -> TrainConfig:
    """Validate the result of `merge_options`. A flag whose value is None counts as omitted."""
    flags = {name: value for name, value in flags.items() if value is not None}
    return _validate_options(merge_options(recipe, *overrides, **flags), recipe or get_default_recipe(flags), flags)


def override_config(config: TrainConfig, recipe: str | Path | None, flags: dict[str, Any]) -> TrainConfig:
    """Like `load_recipe`, but starting from a run's stored `config` instead of the defaults."""
    options = _merge_layers(config.to_options(), _read_with_bases(recipe) if recipe else [], (), flags)
    return _validate_options(options, recipe, flags)
