"""Formats the command that continues a run's weights in a new run, when the run itself cannot resume."""

import itertools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastssl.config.backbone_spec import CUSTOM_MODULE_PREFIX
from fastssl.config.errors import format_flag
from fastssl.config.recipes import SUPERSEDES
from fastssl.config.schema import DataConfig
from fastssl.config.train_config import TrainConfig
from fastssl.runs.arguments import TrainArguments
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec

LENGTH_OPTIONS = {"epochs", *SUPERSEDES["epochs"]}
INHERITED_OPTIONS = ("init", "backbone", "stem")


def _iter_words(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, bool):
            yield format_flag(name if value else f"no_{name}")
        else:
            yield from (format_flag(name), *map(str, value if isinstance(value, tuple) else [value]))


def _find_unused_location(run: RunDirectory) -> str:
    parent, separator, name = run.location.rpartition("/")
    stem = re.sub(r"-\d+$", "", "run" if name == "." else name)
    start = int(name.removeprefix(stem)[1:] or 1) + 1
    locations = (f"{parent}{separator}{stem}-{index}" for index in itertools.count(start))
    return next(location for location in locations if run.url or not Path(location).exists())


def _requires_python_objects(spec: RunSpec) -> bool:
    has_teacher_module = any(teacher.name.startswith(CUSTOM_MODULE_PREFIX) for teacher in spec.teachers)
    return bool(spec.config.objective.losses) or has_teacher_module or spec.backbone.is_custom_module


def format_continuation_hint(run: RunDirectory, spec: RunSpec, arguments: TrainArguments, config: TrainConfig) -> str:
    """The command takes the run's options from its config.toml, and adds the requested data, length and flags."""
    prefix = "To continue from its weights, " + "finish it with its own options, and then " * (not run.is_finished)
    paths = {"init": run.location, "recipe": run.path / "config.toml", "out": _find_unused_location(run)}
    if _requires_python_objects(spec):
        keywords = ", ".join(f"{name}={str(path)!r}" for name, path in paths.items())
        return f"{prefix}repeat the call of fastssl.train with {keywords}"
    candidates = (*DataConfig.model_fields, *sorted(LENGTH_OPTIONS))  # an edited recipe file may change these
    changed_names = [name for name in candidates if config.get_option(name) != spec.config.get_option(name)]
    names = [name for name in ("data", *changed_names, *arguments.options) if name not in INHERITED_OPTIONS]
    options = {name: value for name in names if (value := config.get_option(name)) not in (None, ())}
    return f"{prefix}run: fastssl train {shlex.join(_iter_words(paths | options))}"
