"""Arguments and output shared by several subcommands. Training options are generated from `config.schema`."""

import argparse
import os
from argparse import ArgumentParser
from collections.abc import Container
from functools import cache
from typing import Any, Literal, get_args, get_origin

from fastssl.config import recipes
from fastssl.config.errors import format_flag
from fastssl.config.schema import PYTHON_ONLY_OPTIONS, SECTIONS, Device, InferencePrecision
from fastssl.config.train_config import OPTION_FIELDS, TrainConfig
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.sources.registry import DATASET_NAMES
from fastssl_pipelines.utils.terminal import escape_unprintable

MODEL_HELP = "A run, a checkpoint file, a timm model such as `dinov2`, hf-hub:OWNER/NAME or local-dir:DIRECTORY."
DEFAULT_RECIPE_HELP = (
    "distil with --teacher, adapt with --init, distil-pretrained with both, "
    "otherwise default (on a CPU, a short run of cpu)"
)
LAYOUT_OPTIONS = ("labels", "include", "exclude", "groups")
LIST_OPTIONS = ("data", "labels")  # each takes one value or several
MASK_OPTIONS = ("masks", "mask_ignore")
DECODING_OPTIONS = ("bands", "axes", "tile", "frame_interval")
US_SPELLINGS = {"optimiser": ["--optimizer"], "grey": ["--gray"], "solarise": ["--solarize"]}
# The training options that `--help` lists. The others appear only in `--help-all`.
BASIC_OPTIONS = {
    *("data", "labels", "validation", "backbone", "init", "method", "branches", "teacher", "geo", "domain", "size"),
    *("epochs", "max_steps", "minutes", "budget", "batch_size", "seed", "optimiser", "lr"),
    *("device", "devices", "precision", "grad_checkpointing", "eval_every", "tensorboard", "wandb"),
}


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="model", help=MODEL_HELP)
    add_size(parser)
    add_backbone(parser)


def add_backbone(parser: ArgumentParser) -> None:
    parser.add_argument("--backbone", metavar="NAME", help="Architecture of a checkpoint file. Default: inferred.")


def add_size(parser: ArgumentParser) -> None:
    parser.add_argument("--size", type=int, metavar="N", help="Input size of a pretrained model. Default: its own.")


def add_data(parser: ArgumentParser, help_text: str, required: bool = False) -> None:
    parser.add_argument("--data", nargs="+", action="extend", required=required, metavar="DATA", help=help_text)


def add_source(parser: ArgumentParser, nargs: str | None = None) -> None:
    help_text = f"A directory, archive, file or URL, a Hugging Face data set id, or one of {', '.join(DATASET_NAMES)}."
    parser.add_argument("source", nargs=nargs, help=help_text + " Several are merged." * bool(nargs))


def add_overwrite(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="Replace a file that this command did not write.")


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=get_args(Device), help="Device type. Default: auto.")


def add_precision(parser: ArgumentParser, default: str) -> None:
    help_text = f"Compute precision. int8 is fp32, except in wide linear layers on an x86 CPU. Default: {default}."
    parser.add_argument("--precision", choices=get_args(InferencePrecision), help=help_text)


def add_labeled(parser: ArgumentParser, purpose: str) -> None:
    help_text = f"{purpose}: class directories or annotation files. Default: the source's own labels."
    parser.add_argument("--labelled", "--labeled", nargs="+", action="extend", metavar="DATA", help=help_text)


def add_embedding_options(parser: ArgumentParser, default_precision: str = "int8") -> None:
    add_config_options(parser, *LAYOUT_OPTIONS, *DECODING_OPTIONS)
    add_overwrite(parser)
    add_device(parser)
    add_precision(parser, default_precision)


def add_curation_arguments(parser: ArgumentParser, contents: str, page: str = "a gallery of thumbnails") -> None:
    """Add the leading arguments of `predict`, `similar` and `select`. `contents` and `page` describe the outputs."""
    add_model(parser)
    parser.add_argument("source", help="Images in any form that `embed` reads, or a file that `embed` wrote.")
    parser.add_argument("--out", metavar="FILE.csv", required=True, help=f"Output file, with {contents}.")
    parser.add_argument("--page", metavar="FILE.html", help=f"Also write {page}.")


@cache
def _load_default_config() -> TrainConfig:
    return recipes.load_recipe()


def add_config_options(group: argparse._ActionsContainer, *names: str, listed: Container[str] = OPTION_FIELDS) -> None:
    """Add a flag for each training option in `names`. Values stay strings, which `TrainConfig` validates."""
    for name in names:
        field, value = OPTION_FIELDS[name], _load_default_config().get_option(name)
        default = " ".join(map(str, value)) if isinstance(value, tuple) else value
        help_text = field.description if default in (None, "") else f"{field.description} Default: {default}."
        kwargs: dict[str, Any] = {"help": str(help_text).replace("%", "%%") if name in listed else argparse.SUPPRESS}
        types = (field.annotation, *get_args(field.annotation))
        if name in LIST_OPTIONS:
            kwargs |= {"nargs": "+", "action": "extend", "metavar": "|".join(field.examples or [name.upper()])}
        elif field.annotation is bool:
            kwargs["action"] = argparse.BooleanOptionalAction
        elif field.examples or get_origin(field.annotation) is Literal:
            kwargs["metavar"] = "|".join(field.examples or get_args(field.annotation))
        elif any(get_origin(option_type) is tuple for option_type in types):
            kwargs |= {"nargs": "+", "metavar": "X", "action": "extend" if name in ReadOptions._fields else "store"}
        else:
            kwargs["metavar"] = "NAME" if str in types else "N"
        group.add_argument(format_flag(name), *US_SPELLINGS.get(name, []), **kwargs)


def add_training_options(
    parser: ArgumentParser, listed: Container[str] = OPTION_FIELDS, default_recipe: str = DEFAULT_RECIPE_HELP
) -> None:
    """Add --recipe and every training option. Those not in `listed` are accepted, but never appear in the help."""
    parser.usage = "%(prog)s [options]"
    parser.epilog = "Flags override the recipe. The defaults shown are those of the `default` recipe on a GPU."
    recipe_help = f"A TOML file, or one of {', '.join(recipes.RECIPE_NAMES)}. Default: {default_recipe}."
    parser.add_argument("--recipe", metavar="NAME", help=recipe_help)
    for section in SECTIONS:
        names = [name for name in section.model_fields if name not in PYTHON_ONLY_OPTIONS]
        add_config_options(parser.add_argument_group(section.__doc__), *names, listed=listed)


def add_help_all(parser: ArgumentParser) -> None:
    parser.add_argument("--help-all", action="help", help="Also show the advanced options, and exit.")


def hide_advanced_options(parser: ArgumentParser) -> None:
    """Remove the advanced training options from the help of `parser`, if it offers --help-all."""
    if "--help-all" in parser._option_string_actions:
        for action in parser._actions:
            if action.dest in OPTION_FIELDS and action.dest not in BASIC_OPTIONS:
                action.help = argparse.SUPPRESS


def is_torchrun_worker() -> bool:
    """Whether torchrun started several ranks. A batch script may export WORLD_SIZE, and still run a command once."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def is_main_process() -> bool:
    return not is_torchrun_worker() or os.environ["RANK"] == "0"


def print_lines(*lines: str) -> None:
    """Print `lines` with control characters escaped, since they may contain file names."""
    print("\n".join(map(escape_unprintable, lines)))


def print_output_paths(options: dict[str, Any]) -> None:
    print_lines(
        "Wrote " + " and ".join(options[name] for name in ("out", "page", "save", "heatmaps") if name in options)
    )
