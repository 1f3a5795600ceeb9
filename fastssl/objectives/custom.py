"""Loss terms that the user passes as classes: validates them, and describes them as data for the config."""

import ast
import inspect
import re
from numbers import Real
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fastssl.config.custom_losses import CustomLossSpec
from fastssl.config.schema import GeometryConfig, MethodConfig
from fastssl.objectives.base import GLOBAL, MIXED, ROTATED, WARPED, LossContext, LossTerm, ViewGroup
from fastssl_pipelines.utils.errors import UsageError

RESERVED_GROUPS = {GLOBAL: "set view_count", WARPED: 'set warp = "affine"', MIXED: "rename it", ROTATED: "rename it"}


def is_literal(value: Any) -> bool:
    """Whether `repr(value)` is a Python literal, such as a number, a string or a tuple of these."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True


def _check_class(term: Any, argument: str) -> None:
    if isinstance(term, LossTerm):
        name = type(term).__name__
        raise UsageError(f"{argument} takes a class, not an instance: pass {name}, or {name}.configure(NAME=VALUE)")
    if not (isinstance(term, type) and issubclass(term, LossTerm)):
        received = getattr(term, "__name__", None) or f"an object of type {type(term).__name__}"
        raise UsageError(f"{argument} takes a subclass of fastssl.LossTerm (received {received})")
    if term.forward is LossTerm.forward:
        raise UsageError(f"{term.__name__} has no loss: define forward(self, outputs)")
    parameters = list(inspect.signature(term).parameters.values())
    required = [item for item in parameters if item.default is item.empty and item.kind != item.VAR_KEYWORD]
    if not parameters or required != parameters[:1]:
        raise UsageError(
            f"{term.__name__} must define __init__(self, context), with hyperparameters as class attributes"
        )
    if not isinstance(term.weight, Real):
        raise UsageError(f"{term.__name__}.weight must be a number (received {term.weight!r})")
    for attribute in ("view_groups", "required_inputs"):
        if isinstance(value := getattr(term, attribute), str | ViewGroup):
            raise UsageError(f"{term.__name__}.{attribute} must be a list: write [{value!r}]")


def _describe_group(term: type[LossTerm], group: ViewGroup) -> dict[str, Any]:
    if not isinstance(group, ViewGroup):
        raise UsageError(f"{term.__name__}.view_groups holds {group!r}, expected a fastssl.ViewGroup")
    if group.name in RESERVED_GROUPS:
        raise UsageError(
            f"{term.__name__} requests the reserved view group {group.name!r}: {RESERVED_GROUPS[group.name]}"
        )
    fields = {name: getattr(group, name) for name in ("name", "view_count", "scale", "area", "is_projected")}
    if ViewGroup(**fields) != group:
        raise UsageError(
            f"the view group {group.name!r} of {term.__name__} may set only {', '.join(fields)}: "
            'for a warp, set warp = "affine" in the class'
        )
    return fields | {"area": group.area or ()}


def _collect_attributes(term: type[LossTerm]) -> dict[str, str]:
    """Return the public class attributes with literal values that `term` adds to `LossTerm` or changes."""
    attributes = {}
    for name in dir(term):
        value = getattr(term, name, None)
        if isinstance(value, np.generic):
            value = value.item()
        elif isinstance(value, set | frozenset):  # its order differs between processes
            value = sorted(value, key=repr)
        is_recorded = not name.startswith("_") and (isinstance(value, float) or is_literal(value))
        if is_recorded and value != getattr(LossTerm, name, ...):
            attributes[name] = repr(value)
    return attributes


def describe_term(term: Any, argument: str) -> CustomLossSpec:
    """Validate the class `term`, which the user passed as `argument`, and return what a run stores about it."""
    _check_class(term, argument)
    # A custom term has no method-specific options, so its view groups cannot depend on the run's config.
    groups = [_describe_group(term, group) for group in term.get_view_groups(MethodConfig())]
    fields = {name: getattr(term, name) for name in ("view_count", "warp", "requires_ema_targets")}
    fields |= {
        "name": re.sub(r"\W", "_", term.__name__),
        "attributes": _collect_attributes(term),
        "view_groups": groups,
    }
    try:
        return TypeAdapter(CustomLossSpec).validate_python(fields)
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, (term.__name__, *details["loc"])))
        raise UsageError(f"{location} cannot be {details['input']!r}: {details['msg'].lower()}") from None


def read_view_groups(loss: CustomLossSpec, geometry: GeometryConfig) -> list[ViewGroup]:
    """Return the view groups that `loss` requests. If its warp is of the type of --geo, it is that warp."""
    groups = [ViewGroup(**{**group, "area": group["area"] or None}) for group in loss["view_groups"]]  # type: ignore[arg-type]
    if warp := (geometry if geometry.geo == loss["warp"] else GeometryConfig(geo=loss["warp"])).warp_config:
        groups.append(ViewGroup(WARPED, warp.view_count, warp=warp))
    return groups


def get_default_loss_name(term: type[LossTerm]) -> str:
    """Return the name of a loss that `term` returns as a bare tensor: `BarlowTwinsLoss` gives `barlow_twins`."""
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", term.__name__).lower().removesuffix("_loss")


def instantiate_term(term: type[LossTerm], context: LossContext) -> LossTerm:
    instance = term(context)
    if "distributed" not in vars(instance):
        raise UsageError(f"{term.__name__}.__init__ must call super().__init__(context)")
    return instance
