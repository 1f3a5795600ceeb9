"""The steps of Muon before and after orthogonalisation, for matrices of one shape with any strides. Triton only."""

import torch
from torch import Tensor

from . import dispatch


@torch.library.custom_op("fastssl::compute_nesterov_update", mutates_args=("momentum", "out"))
def compute_nesterov_update(grad: Tensor, decay: float, momentum: Tensor, out: Tensor) -> None:
    """Average `grad` into `momentum`, and write the unit-norm Nesterov update to `out`, which may be 16-bit."""
    dispatch.get_backend(grad).muon.compute_nesterov_update(grad, decay, momentum, out)


@torch.library.custom_op("fastssl::apply_muon_update", mutates_args=("weight",))
def apply_muon_update(update: Tensor, lr: Tensor, weight: Tensor) -> None:
    """Subtract `update`, scaled to `lr` times the norm of `weight`, then rescale `weight` to its previous norm."""
    dispatch.get_backend(weight).muon.apply_muon_update(update, lr, weight)
