"""The arguments of `fastssl.train` that are classes or modules: replaces them by options that a run can store."""

from itertools import zip_longest
from typing import Any

from torch import nn

from fastssl.config.custom_losses import format_loss_arguments
from fastssl.config.methods import CUSTOM_METHOD
from fastssl.config.model_names import format_model_name
from fastssl.engine.trainer import CustomObjects
from fastssl.inference.teacher_modules import reload_teacher
from fastssl.objectives.custom import describe_term
from fastssl.runs.arguments import TrainArguments, make_mismatch_error
from fastssl.runs.datasets import open_run_dataset
from fastssl_pipelines.storage.dataset import PreparedDataset


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def extract_custom_objects(options: dict[str, Any]) -> tuple[dict[str, Any], CustomObjects]:
    """Return `options` with a description in place of each loss class and teacher module, and those objects."""
    options = dict(options)
    terms = [(term, "losses") for term in _to_list(options.get("losses"))]
    if not isinstance(options.get("method"), str | None):
        terms.insert(0, (options["method"], "method"))
        options["method"] = CUSTOM_METHOD
    if terms:
        options["losses"] = tuple(describe_term(term, argument) for term, argument in terms)
    teachers, modules = _to_list(options.get("teacher")), dict[str, nn.Module]()
    for index, teacher in enumerate(teachers):
        if isinstance(teacher, nn.Module):
            name = format_model_name(teacher)
            teachers[index] = f"{name}-{index + 1}" if name in modules else name
            modules[teachers[index]], options["teacher"] = teacher, teachers
    return options, CustomObjects(tuple(term for term, _ in terms), modules)


def check_resumed_teacher_names(arguments: TrainArguments, custom: CustomObjects) -> None:
    """Raise if a teacher module is of another class, or has another index, than in the run that `arguments` resumes."""
    if not arguments.saved_spec or not custom.teacher_modules:
        return
    stored_names, names = arguments.saved_spec.config.distillation.teacher, arguments.options["teacher"]
    if any(
        name in custom.teacher_modules and name != stored for stored, name in zip_longest(stored_names, map(str, names))
    ):
        difference = f"teacher was {' '.join(stored_names) or 'not set'}, is {' '.join(map(str, names))}"
        raise make_mismatch_error(str(arguments.out), [difference])


def check_resumed_teacher_hashes(
    arguments: TrainArguments, custom: CustomObjects, dataset: PreparedDataset | None
) -> None:
    """Raise if a teacher module computes other features than in the resumed run. A complete run has no `dataset`."""
    if not (spec := arguments.saved_spec):
        return
    for teacher in spec.teachers:
        if (module := custom.teacher_modules.get(teacher.name)) is not None:
            manifest = (dataset or open_run_dataset(spec)).manifest
            if reload_teacher(teacher, module, manifest).compute_hash() != teacher.model_hash:
                difference = f"the teacher {teacher.name} has other weights or code"
                raise make_mismatch_error(str(arguments.out), [difference])


def check_resumed_losses(arguments: TrainArguments) -> None:
    """Raise if `arguments` has other custom losses than the run that it resumes."""
    if not arguments.saved_spec or not (losses := arguments.options.get("losses")):
        return
    stored = arguments.saved_spec.config.objective
    expected = format_loss_arguments(stored.method, stored.losses) or "no custom loss"
    received = format_loss_arguments(arguments.options.get("method", ""), losses)
    if expected != received:
        raise make_mismatch_error(str(arguments.out), [f"it has {expected}, and the call has {received}"])
    differences = []
    for stored_loss, loss in zip(stored.losses, losses, strict=True):
        old, new = (spec["attributes"] | {"view_groups": repr(spec["view_groups"])} for spec in (stored_loss, loss))
        differences += [
            f"{loss['name']}.{name} was {old.get(name, 'not set')}, is {new.get(name, 'not set')}"
            for name in sorted(old.keys() | new.keys())
            if old.get(name) != new.get(name)
        ]
    if differences:
        raise make_mismatch_error(str(arguments.out), differences)
