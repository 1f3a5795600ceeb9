"""Muon (Jordan et al., 2024), with learning rates that are device tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastssl.runtime import torch_internals
from fastssl_kernels import ops

MOMENTUM = 0.9  # as in BYOL and SimCLR
NEWTON_SCHULZ_STEPS = 5
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315  # the coefficients that raise small singular values fastest
MIN_NORM = 1e-20  # avoids division by zero
MAX_PADDING_FACTOR = 2  # FusedMuon pads a matrix to at most this multiple of its width


def as_matrix(tensor: Tensor) -> Tensor:
    """Return a 2-D view with no more rows than columns. Convolution weights must be channels-last."""
    matrix = tensor.movedim(1, -1).view(len(tensor), -1)
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T


def _get_grad_matrix(parameter: Tensor) -> Tensor:
    return as_matrix(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)


def orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of `matrices` [B, rows, columns] towards 1."""
    return run_newton_schulz(nn.functional.normalize(matrices, dim=(1, 2), eps=MIN_NORM).to(dtype))  # type: ignore[arg-type]


def run_newton_schulz(x: Tensor) -> Tensor:
    """Orthogonalise matrices whose Frobenius norm is 1."""
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return x


class Muon:
    """Rotates each matrix by the angle `lr` along its orthogonalised momentum, which preserves its norm.

    `torch.optim.Muon` supports neither convolutions nor a learning rate on the device.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        lrs = {matrix: group["lr"] for group in groups for matrix in group["params"]}
        self.update_tasks: list[Callable[[], None]] = []  # one for each batch of matrices; a step runs them all
        for matrices in self._group_matrices(lrs):
            momenta = matrices[0].new_zeros(len(matrices), *as_matrix(matrices[0]).shape)
            for matrix, momentum in zip(matrices, momenta, strict=True):
                self.state[matrix] = {"momentum": momentum[:, : as_matrix(matrix).shape[1]]}
            self.update_tasks.append(self._make_update_task(matrices, momenta, [lrs[matrix] for matrix in matrices]))

    def _group_matrices(self, parameters: Iterable[Tensor]) -> Iterable[list[Tensor]]:
        """Return the batches that are orthogonalised together, each with its widest matrix first."""
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[as_matrix(parameter).shape].append(parameter)
        return by_shape.values()

    def _make_update_task(self, parameters: list[Tensor], momenta: Tensor, lrs: list[Tensor]) -> Callable[[], None]:
        return partial(self._apply_update, parameters, momenta, lrs)

    @staticmethod
    def supports_parameter(parameter: Tensor) -> bool:
        """Exclude tokens, position embeddings and gains, which are not linear maps, and matrices of norm zero."""
        is_linear_map = parameter.ndim in (2, 4) and min(len(parameter), parameter[0].numel()) > 1
        return is_linear_map and bool(parameter.any())

    @torch.no_grad()
    def _apply_update(self, parameters: list[Tensor], momenta: Tensor, lrs: list[Tensor]) -> None:
        grads = torch.stack([_get_grad_matrix(parameter) for parameter in parameters])
        nesterov = grads.lerp_(momenta.lerp_(grads, 1 - MOMENTUM), MOMENTUM)
        directions = orthogonalize_matrices(nesterov, self.dtype)
        matrices = [as_matrix(parameter) for parameter in parameters]
        weights = torch.stack(matrices)
        norm = partial(torch.linalg.vector_norm, dim=(1, 2), keepdim=True, dtype=torch.float32)
        radii = norm(weights)
        angles = torch.stack(lrs).view_as(radii)
        weights.addcmul_(directions, angles * radii / norm(directions).clamp_min(MIN_NORM), value=-1)
        torch_internals.copy_tensors(matrices, weights.mul_(radii / norm(weights).clamp_min(MIN_NORM)).unbind())


class FusedMuon(Muon):
    """Muon with two Triton kernels for the elementwise work. Matrices of equal height are zero-padded into a batch."""

    def _group_matrices(self, parameters: Iterable[Tensor]) -> Iterable[list[Tensor]]:
        batches: list[list[Tensor]] = []
        batch_height = batch_width = 0
        for parameter in sorted(parameters, key=lambda parameter: as_matrix(parameter).shape, reverse=True):
            height, width = as_matrix(parameter).shape
            if height != batch_height or MAX_PADDING_FACTOR * width < batch_width:
                batches.append([])
                batch_height, batch_width = height, width
            batches[-1].append(parameter)
        return batches

    def _make_update_task(self, parameters: list[Tensor], momenta: Tensor, lrs: list[Tensor]) -> Callable[[], None]:
        return partial(self._apply_fused_update, parameters, torch.zeros_like(momenta, dtype=self.dtype), lrs)

    @torch.no_grad()
    def _apply_fused_update(self, parameters: list[Tensor], updates: Tensor, lrs: list[Tensor]) -> None:
        for parameter, update in zip(parameters, updates, strict=True):
            grad = _get_grad_matrix(parameter)
            ops.compute_nesterov_update(grad, MOMENTUM, self.state[parameter]["momentum"], update[:, : grad.shape[1]])
        for matrix, direction, lr in zip(map(as_matrix, parameters), run_newton_schulz(updates), lrs, strict=True):
            ops.apply_muon_update(direction[:, : matrix.shape[1]], lr, matrix)
