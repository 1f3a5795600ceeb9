"""The registry of loss terms, each with the condition that activates it."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import NamedTuple

from fastssl.config.custom_losses import format_loss_arguments
from fastssl.config.methods import BUILTIN_METHODS, CUSTOM_METHOD
from fastssl.config.train_config import TrainConfig
from fastssl.objectives.base import LossTerm
from fastssl.objectives.correspondence import CorrespondenceLoss
from fastssl.objectives.dense_distillation import DenseDistillationLoss
from fastssl.objectives.distillation import DistillationLoss
from fastssl.objectives.rotation_prediction import RotationPredictionLoss
from fastssl.objectives.warp_regression import WarpRegressionLoss
from fastssl_pipelines.utils.errors import UsageError


class LossSpec(NamedTuple):
    term_class: type[LossTerm]
    is_active: Callable[[TrainConfig], object]


AUXILIARY_LOSSES = {
    "distillation": LossSpec(DistillationLoss, lambda config: config.has_distillation_loss),
    "geo": LossSpec(WarpRegressionLoss, lambda config: config.geometry.warp_config),  # set by --geo
    "turns": LossSpec(RotationPredictionLoss, lambda config: config.geometry.turn_weight and config.views.is_upright),
    "dense_distillation": LossSpec(
        DenseDistillationLoss, lambda config: config.has_distillation_loss and config.has_dense_loss
    ),
    "correspondence": LossSpec(
        CorrespondenceLoss, lambda config: config.geometry.warp_config and config.has_dense_loss
    ),
}


def select_builtin_terms(config: TrainConfig) -> dict[str, type[LossTerm]]:
    """Return the classes of the active built-in terms by checkpoint key, the method's first."""
    name = config.objective.method
    method = {name: resolve_name(BUILTIN_METHODS[name].term)} if name in BUILTIN_METHODS else {}
    return method | {name: spec.term_class for name, spec in AUXILIARY_LOSSES.items() if spec.is_active(config)}


def select_loss_terms(config: TrainConfig, custom_classes: Sequence[type[LossTerm]] = ()) -> dict[str, type[LossTerm]]:
    """Return the classes of all active terms by checkpoint key, the method's first.

    Args:
        custom_classes: The classes that `config.objective.losses` describes. They are never imported by name.
    """
    if config.objective.losses and not custom_classes:
        arguments = format_loss_arguments(config.objective.method, config.objective.losses)
        raise UsageError(
            f"this run has a custom loss, and does not store its code: call fastssl.train with {arguments}"
        )
    custom = {f"{CUSTOM_METHOD}{index}": term for index, term in enumerate(custom_classes, 1)}
    builtin = select_builtin_terms(config)
    return custom | builtin if config.objective.method == CUSTOM_METHOD else builtin | custom
