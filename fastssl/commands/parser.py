"""The argument parser of the `fastssl` command."""

import argparse
import re
from importlib import import_module, metadata
from typing import Any, NoReturn

from fastssl.commands.common import LIST_OPTIONS, hide_advanced_options
from fastssl.config.errors import format_unknown_option
from fastssl.config.model_names import REPOSITORY_CONFIG_FILE, is_model_path
from fastssl_pipelines.sources.registry import DATASET_NAMES
from fastssl_pipelines.utils.errors import UsageError, format_suggestion
from fastssl_pipelines.utils.mirrors import get_local_path
from fastssl_pipelines.utils.outputs import RUN_FILE
from fastssl_pipelines.utils.remote import is_url

COMMAND_MODULES = (
    "prepare",
    "train",
    "finetune",
    "eval",
    "embed",
    "predict",
    "curation.similar",
    "curation.select",
    "curation.anomalies",
    "export",
    "report",
    "reproduce",
    "preview",
    "cache",
    "doctor",
)
COMMANDS = {name.rpartition(".")[2]: import_module(f"fastssl.commands.{name}") for name in COMMAND_MODULES}
TABLE_PATTERN = re.compile(r"\.(csv|tsv|txt|jsonl|ndjson)(:|$)", re.IGNORECASE)
DATA_FILE_PATTERN = re.compile(r"(?<!\.pth)\.(zip|tar(\.\w+)?|tgz|parquet|np[yz]|beton|tiff?)$", re.IGNORECASE)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}: see `{self.prog} --help`")


def build_parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """Return the root parser, and each subcommand's parser by name."""
    root_parser = _Parser(prog="fastssl", description="Train a vision backbone on unlabelled images.")
    version = next((package.version for package in metadata.distributions(name="fastssl-trainer")), "(not installed)")
    root_parser.add_argument("--version", action="version", version=f"fastssl {version}")
    subparsers = root_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    return root_parser, subparsers.choices


def _is_option_value(flag: str, argument: str) -> bool:
    """Whether `argument` is a further value of --data or --labels, and not a model, a source or an experiment."""
    if flag == "--labels":
        return bool(TABLE_PATTERN.search(argument))
    from fastssl_pipelines.sources import file_types  # imports the image decoders

    is_media = file_types.KIND_BY_SUFFIX.get(file_types.get_suffix(argument)) in file_types.SECONDARY_KINDS
    is_media |= file_types.is_volume_name(argument)
    if is_media or argument in DATASET_NAMES or DATA_FILE_PATTERN.search(argument):
        return True
    path = get_local_path(argument)
    is_model = any((path / name).exists() for name in (RUN_FILE, REPOSITORY_CONFIG_FILE)) or not is_model_path(argument)
    return not is_model and (not path.is_file() if is_url(argument) else path.is_dir())


def _delimit_list_options(argv: list[str]) -> list[str]:
    """Write each value of --data and --labels as FLAG=VALUE, so that positional arguments may follow them."""
    delimited: list[str] = []
    for argument in argv:
        flag, has_value, _ = (delimited[-1] if delimited else "").partition("=")
        if flag not in (f"--{name}" for name in LIST_OPTIONS) or argument.startswith("-"):
            delimited.append(argument)
        elif not has_value:
            delimited[-1] = f"{flag}={argument}"
        else:
            delimited.append(f"{flag}={argument}" if _is_option_value(flag, argument) else argument)
    return delimited


def parse_arguments(argv: list[str]) -> dict[str, Any]:
    """Return `command` and the options present in `argv`. Omitted options get no default value."""
    root_parser, command_parsers = build_parsers()
    if argv and not argv[0].startswith("-"):
        if argv[0] not in COMMANDS:
            suggestion = format_suggestion(argv[0], COMMANDS) or ": see `fastssl --help`"
            raise UsageError(f"{argv[0]} is not a command{suggestion}")
        if "--help-all" not in argv:
            hide_advanced_options(command_parsers[argv[0]])
    try:
        options, unknown_arguments = root_parser.parse_known_args(argv or ["--help"])
    except UsageError:  # in `eval --data D MODEL`, --data has taken the model too
        options, unknown_arguments = root_parser.parse_known_args(_delimit_list_options(argv))
    if unknown_arguments:
        flag = unknown_arguments[0].partition("=")[0]
        raise UsageError(format_unknown_option(flag, flag, command_parsers[options.command]._option_string_actions))
    values = vars(options)
    return values | {name: values[name][0] for name in LIST_OPTIONS if len(values.get(name, ())) == 1}
