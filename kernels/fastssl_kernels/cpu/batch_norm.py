"""Several rows are folded into one, so that the inner loops are long enough to vectorise.

Per-channel terms are repeated to match. Chunks have a fixed size, so sums do not depend on the thread count.
"""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .jit import ZERO, as_array, compile_parallel, f32, load_float, store_float

MIN_FOLDED_WIDTH = 512
CHUNK_SIZE = 64  # folded rows
Affine = tuple[Tensor, Tensor, Tensor]  # stats, weight and bias


@compile_parallel
def _stats_partials_kernel(x: np.ndarray, pivots: np.ndarray, partials: np.ndarray) -> None:
    views, chunks = partials.shape[:2]
    for task in prange(views * chunks):
        view, chunk = np.int64(task) // chunks, np.int64(task) % chunks
        total, squares, pivot = partials[view, chunk, 0], partials[view, chunk, 1], pivots[view, 0]
        for row in range(chunk * CHUNK_SIZE, min((chunk + 1) * CHUNK_SIZE, x.shape[1])):
            x_row = x[view, row]
            for i in range(len(x_row)):
                value = load_float(x_row, i) - pivot[i]
                total[i] += value
                squares[i] += value * value


@compile_parallel
def _forward_kernel(x: np.ndarray, residual: np.ndarray, terms: np.ndarray, relu: bool, y: np.ndarray) -> None:
    views, rows, width = x.shape
    minimum = ZERO if relu else f32(-np.inf)
    for task in prange(views * rows):
        view, row = np.int64(task) // rows, np.int64(task) % rows
        mean, scale, shift = terms[view, 0], terms[view, 1], terms[view, 2]
        x_row, y_row = x[view, row], y[view, row]
        if residual.size:
            residual_row = residual[view, row]
            for i in range(width):
                value = (load_float(x_row, i) - mean[i]) * scale[i] + shift[i] + load_float(residual_row, i)
                store_float(y_row, i, minimum if value < minimum else value)
        else:
            for i in range(width):
                value = (load_float(x_row, i) - mean[i]) * scale[i] + shift[i]
                store_float(y_row, i, minimum if value < minimum else value)


@compile_parallel
def _grad_partials_kernel(
    grad: np.ndarray, x: np.ndarray, y: np.ndarray, terms: np.ndarray, relu: bool, masked: np.ndarray, out: np.ndarray
) -> None:
    views, chunks = out.shape[:2]
    minimum = ZERO if relu else f32(-np.inf)
    for task in prange(views * chunks):
        view, chunk = np.int64(task) // chunks, np.int64(task) % chunks
        mean, scale, shift = terms[view, 0], terms[view, 1], terms[view, 2]
        total, products = out[view, chunk, 0], out[view, chunk, 1]
        for row in range(chunk * CHUNK_SIZE, min((chunk + 1) * CHUNK_SIZE, x.shape[1])):
            grad_row, x_row = grad[view, row], x[view, row]
            if y.size:
                y_row, masked_row = y[view, row], masked[view, row]
                for i in range(len(x_row)):
                    masked_row[i] = grad_row[i] * (load_float(y_row, i) > ZERO)
                grad_row = masked_row
            for i in range(len(x_row)):
                centered, gradient = load_float(x_row, i) - mean[i], load_float(grad_row, i)
                gradient = gradient if centered * scale[i] + shift[i] > minimum else ZERO
                total[i] += gradient
                products[i] += gradient * centered


@compile_parallel
def _backward_kernel(grad: np.ndarray, x: np.ndarray, terms: np.ndarray, relu: bool, x_grad: np.ndarray) -> None:
    views, rows, width = x.shape
    minimum = ZERO if relu else f32(-np.inf)
    for task in prange(views * rows):
        view, row = np.int64(task) // rows, np.int64(task) % rows
        mean, scale, shift = terms[view, 0], terms[view, 1], terms[view, 2]
        grad_mean, grad_slope = terms[view, 3], terms[view, 4]
        grad_row, x_row, out = grad[view, row], x[view, row], x_grad[view, row]
        for i in range(width):
            centered, gradient = load_float(x_row, i) - mean[i], load_float(grad_row, i)
            gradient = gradient if centered * scale[i] + shift[i] > minimum else ZERO
            store_float(out, i, scale[i] * (gradient - grad_mean[i] - centered * grad_slope[i]))


class _RowFolding:
    """Converts tensors with the shape of `x`, and per-channel terms, to and from the folded layout."""

    def __init__(self, x: Tensor) -> None:
        self.views, rows, self.channels = x.shape
        self.factor = math.gcd(rows, 1 << (MIN_FOLDED_WIDTH // self.channels).bit_length())
        self.rows, self.width, self.dtype = rows // self.factor, self.channels * self.factor, x.dtype

    def __call__(self, tensor: Tensor | None) -> np.ndarray:
        tensor = torch.empty(0, dtype=self.dtype) if tensor is None else tensor
        return as_array(tensor).reshape(self.views, -1, self.width)

    def stack_terms(self, *terms: Tensor) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*terms), 1).repeat(1, 1, self.factor)

    def stack_affine(self, affine: Affine, *other_terms: Tensor) -> Tensor:
        """Stack mean, scale and shift, such that the output is `(x - mean) * scale + shift`."""
        stats, weight, bias = affine
        return self.stack_terms(stats[:, 0], stats[:, 2] * weight, bias, *other_terms)

    def allocate_partials(self) -> np.ndarray:
        return np.zeros((self.views, -(-self.rows // CHUNK_SIZE), 2, self.width), np.float32)

    def reduce_partials(self, partials: np.ndarray) -> tuple[Tensor, ...]:
        return torch.from_numpy(partials).sum(1).view(self.views, 2, -1, self.channels).sum(2).unbind(1)


def compute_stats(x: Tensor, eps: float) -> Tensor:
    rows, fold = x.shape[1], _RowFolding(x)
    # The view's first row is subtracted as a pivot, to avoid catastrophic cancellation when the mean is large.
    pivot, partials = x[:, 0].float(), fold.allocate_partials()
    _stats_partials_kernel(fold(x), fold.stack_terms(pivot), partials)
    offset, mean_square = (total / rows for total in fold.reduce_partials(partials))
    variance = (mean_square - offset * offset).clamp_min(0)
    return torch.stack([pivot + offset, variance * rows / (rows - 1), (variance + eps).rsqrt()], 1)


def forward(x: Tensor, residual: Tensor | None, affine: Affine, relu: bool) -> Tensor:
    y, fold = torch.empty_like(x), _RowFolding(x)
    _forward_kernel(fold(x), fold(residual), fold.stack_affine(affine), relu, fold(y))
    return y


def compute_grad_sums(grad: Tensor, x: Tensor, y: Tensor | None, affine: Affine, masked: Tensor, relu: bool) -> Tensor:
    fold, inverse_std = _RowFolding(x), affine[0][:, 2]
    terms, partials = fold.stack_affine(affine), fold.allocate_partials()
    _grad_partials_kernel(fold(grad), fold(x), fold(y), terms, relu and y is None, fold(masked), partials)
    bias_grad, products = fold.reduce_partials(partials)
    return torch.stack([bias_grad, products * inverse_std], 1)


def backward(grad: Tensor, x: Tensor, affine: Affine, sums: Tensor, relu: bool) -> Tensor:
    x_grad, fold = torch.empty_like(x), _RowFolding(x)
    means, inverse_std = sums / x.shape[1], affine[0][:, 2]
    terms = fold.stack_affine(affine, means[:, 0], means[:, 1] * inverse_std)
    _backward_kernel(fold(grad), fold(x), terms, relu, fold(x_grad))
    return x_grad
