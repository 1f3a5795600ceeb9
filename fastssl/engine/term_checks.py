"""Runs custom loss terms once before training, to report their mistakes and whether a CUDA graph can capture them."""

from typing import Any

import torch
from torch import Tensor

from fastssl.config.schema import Switch
from fastssl.engine.execution import check_capture_blocker
from fastssl.engine.step import TrainStep
from fastssl.objectives.base import ForwardOutputs, LossTerm
from fastssl.runtime import cuda_graph
from fastssl_pipelines.utils.errors import UsageError, get_first_line
from fastssl_pipelines.views.renderer import Batch

META = torch.device("meta")


def _check_losses(term: LossTerm, losses: dict[str, Any]) -> None:
    class_name = type(term).__name__
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.ndim:
            received = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UsageError(f"the loss {name!r} of {class_name} must be a scalar tensor (received {received})")
        if not loss.requires_grad and term.loss_weights.get(name, 1):
            raise UsageError(
                f"the loss {name!r} of {class_name} has no gradient: compute it from outputs.student without "
                f"detaching, or only log it with loss_weights = {{{name!r}: 0}}"
            )
    if not any(loss.requires_grad for loss in losses.values()):
        raise UsageError(f"{class_name}.forward returns no loss that has a gradient")
    for name in term.loss_weights.keys() - losses.keys():
        raise UsageError(f"{class_name}.loss_weights has {name!r}, and its losses are {', '.join(map(repr, losses))}")


def _collect_state(term: LossTerm) -> dict[str, Any]:
    """Return the attributes and the buffers of `term` and of its submodules, by name."""
    attributes = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in term.named_modules()
        for name, value in vars(module).items()
        if not name.startswith("_") or isinstance(value, Tensor | float)
    }
    return attributes | dict(term.named_buffers())


def _find_term_blocker(step: TrainStep, key: str, outputs: ForwardOutputs) -> str | None:
    """Return why a CUDA graph cannot capture the term `key`, or None."""
    objective = step.objective
    term = objective.build_term(key, step.device)
    initial_state = _collect_state(term)
    step_count = step.schedule.step_count
    objective.prepare_terms({key: term}, step.seed, step_count - 1, step_count)  # where a schedule differs most
    objective.run_term(key, term, outputs)
    for name, value in _collect_state(term).items():
        if name not in initial_state or value is not initial_state[name]:  # a replay would repeat the captured value
            return f"it assigns self.{name} in a step, instead of updating a buffer in place"
    try:
        meta_term = objective.build_term(key, META)
    except Exception as error:
        return get_first_line(error)
    meta_outputs = outputs.map_tensors(lambda tensor: tensor.to(META))
    return cuda_graph.find_call_blocker(lambda: objective.run_term(key, meta_term, meta_outputs))


def check_custom_terms(step: TrainStep, batch: Batch, graph_mode: Switch) -> None:
    """Raise for invalid losses, and disable the CUDA graph of `step` if a term cannot be captured.

    The terms that run are new instances, so the state of `step` does not change.
    """
    objective, owners = step.objective, dict[str, str]()
    with step.preserve_state():
        outputs = step.compute_trial_outputs(batch)
        for key, term_class in objective.term_classes.items():
            term, class_name = objective.build_term(key, step.device), term_class.__name__
            objective.prepare_terms({key: term}, step.seed, 0, step.schedule.step_count)
            losses = objective.run_term(key, term, outputs)
            for name in losses.keys() & owners.keys():
                raise UsageError(f"{owners[name]} and {class_name} both have a loss named {name!r}: rename one")
            owners |= dict.fromkeys(losses, class_name)
            if key in objective.custom_names:
                _check_losses(term, losses)
                if step.uses_cuda_graph:
                    reason = _find_term_blocker(step, key, outputs)
                    step.uses_cuda_graph = check_capture_blocker(graph_mode, class_name, reason)
