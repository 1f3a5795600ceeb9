"""From the arguments of `train` to a `TrainConfig`. This module imports no torch, so invalid options fail quickly."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from fastssl.config import recipes
from fastssl.config.model_names import PRETRAINED, is_model_location, is_model_path
from fastssl.config.resolution import resolve_new_run
from fastssl.config.train_config import TrainConfig
from fastssl.config.user_options import check_flags
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.sources.registry import format_source, list_sources
from fastssl_pipelines.utils.errors import UsageError


def make_mismatch_error(run_path: str | Path, differences: list[str], hint: str = "") -> UsageError:
    problem = f"{run_path} is a different run ({'; '.join(differences)})"
    return UsageError(f"{problem}: revert that to resume, or choose another --out" + f". {hint}" * bool(hint))


def _resolve_data_source(options: dict[str, Any], saved_spec: RunSpec | None) -> str | list[str]:
    """Images in memory are prepared, together with any other sources, and then named by their directory."""
    sources = list_sources(options["data"])
    if all(isinstance(source, str | Path) for source in sources):
        return list(map(format_source, sources)) if len(sources) > 1 else format_source(sources[0])
    from fastssl.runs.datasets import adapt_input_spec  # imports torch
    from fastssl.runs.model_loader import read_model_input
    from fastssl_pipelines.preparation.prepare import open_dataset

    names = ReadOptions._fields if len(sources) > 1 else ("bands", "axes", "tile", "groups", "masks", "mask_ignore")
    read_options = ReadOptions.from_arguments(**{name: options.get(name) for name in names})
    input_spec = saved_spec.input_spec if saved_spec else read_model_input(options.get("init"))[0]
    input_spec = adapt_input_spec(input_spec, read_options)
    return str(open_dataset(options["data"], options.get("size"), read_options, input_spec).directory)


def _move_backbone_to_init(
    recipe: str | Path | None, options: dict[str, Any], saved_spec: RunSpec | None = None
) -> dict[str, Any]:
    """Return `{"init": MODEL}` if --backbone MODEL locates weights and --init names no others, and else `{}`."""
    merged = recipes.merge_options(recipe, **options)
    if not isinstance(backbone := merged.get("backbone"), str) or merged.get("init") not in (None, PRETRAINED):
        return {}
    if saved_spec and backbone in (saved_spec.config.model.backbone, saved_spec.config.model.init):
        return {} if backbone == saved_spec.config.model.backbone else {"init": backbone}  # it may have been deleted
    return {"init": backbone} if is_model_location(backbone) else {}


def get_init_defaults(recipe: str | Path | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that --init implies: its size and architecture, unless a flag or the recipe sets them."""
    defaults = _move_backbone_to_init(recipe, options)
    merged = recipes.merge_options(recipe, **options | defaults)
    if not isinstance(init := merged.get("init"), str) or init in ("", PRETRAINED):
        return {}
    from fastssl.runs.model_loader import open_model  # imports torch

    source = open_model(init)
    if defaults or "backbone" not in (merged if recipe else options):
        defaults["backbone"] = source.get_architecture().name
    size = source.metadata.size if source.metadata and (source.path or is_model_location(source.name)) else None
    if size and not merged.get("size") and not options.keys() & {"max_size", "pretrained_size"}:
        defaults["size"] = size
    return defaults


class TrainArguments(NamedTuple):
    recipe: str | Path | None
    out: str | Path | None
    options: dict[str, Any]
    """The flat options that the user set, and for a new run the defaults that its --init records."""
    saved_spec: RunSpec | None = None
    """The run that `out` already contains."""

    @classmethod
    def parse(cls, recipe: str | Path | None, out: str | Path | None, options: dict[str, Any]) -> Self:
        """Normalise the arguments of `fastssl.train`. An option whose value is None counts as omitted."""
        options = {name: value for name, value in options.items() if value is not None}
        spec = RunDirectory(out).load_spec() if out and RunDirectory(out).spec_path.exists() else None
        if "data" in options:
            options["data"] = _resolve_data_source(options, spec)
        for name in ("backbone", "init", "teacher"):
            if isinstance(path := options.get(name), Path) and path.exists() and not is_model_path(str(path)):
                options[name] = f"./{path}"  # as a string, it would be the name of an architecture
        if spec:
            if init_option := _move_backbone_to_init(recipe, options, spec):
                options |= init_option | {"backbone": spec.config.model.backbone}
            return cls(recipe, out, options, spec)
        return cls(recipe, out, options | get_init_defaults(recipe, options))


def resolve_config(arguments: TrainArguments, device_type: str | None = None) -> TrainConfig:
    """Merge and validate the defaults, the recipe and the flags.

    When a run resumes, its stored options replace the defaults, and `init` is None unless the user set it.

    Args:
        arguments: The result of `TrainArguments.parse`.
        device_type: "cpu" or "cuda", whichever --device auto selects. See `resolve_new_run` for None.
    """
    recipe, out, options, saved_spec = arguments
    if saved_spec is None:
        return resolve_new_run(recipe, options, device_type)
    if str(recipe) in recipes.RECIPE_NAMES and saved_spec.recipe:
        if str(recipe) != saved_spec.recipe:
            raise make_mismatch_error(str(out), [f"--recipe was {saved_spec.recipe}, is {recipe}"])
        recipe = None  # the stored options hold the version of the recipe that the run started with
    try:
        config = recipes.override_config(saved_spec.config.replace(init=None), recipe, options)
        if (blend := config.model.blend) != saved_spec.config.model.blend:  # unlike other options, it may change
            check_flags(saved_spec.config.replace(blend=blend), {"blend": blend})
    except UsageError as error:
        raise UsageError(f"cannot resume {out} with these options: {error}") from None
    return config
