"""GELU as ReLU minus a polynomial of the magnitude, with an absolute error below 2e-4."""

import math

import numpy as np
from numba import prange

from fastssl_kernels.cpu.jit import ZERO, compile_parallel, compile_serial, f32
from fastssl_kernels.cpu.task_queue import create_task_queue, iter_tasks

CHUNK_SIZE = 1 << 14
MAX_MAGNITUDE = f32(4.25)  # beyond it, GELU is ReLU within the error
_compute_difference = np.vectorize(lambda magnitude: magnitude * math.erfc(magnitude / math.sqrt(2)) / 2)
_POLYNOMIAL = np.polynomial.Chebyshev.interpolate(_compute_difference, 9, [0, float(MAX_MAGNITUDE)])
COEFFICIENTS = tuple(map(f32, _POLYNOMIAL.convert(kind=np.polynomial.Polynomial).coef[::-1]))


@compile_serial
def evaluate_polynomial(coefficients: tuple, x: f32) -> f32:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@compile_serial
def evaluate_gelu(x: f32) -> f32:
    difference = evaluate_polynomial(COEFFICIENTS, abs(x) if abs(x) < MAX_MAGNITUDE else MAX_MAGNITUDE)
    return (ZERO if x < ZERO else x) - difference


@compile_parallel
def compute_gelu(x: np.ndarray, y: np.ndarray, thread_count: int) -> None:
    """The arrays are flat."""
    queue = create_task_queue(-(-len(x) // CHUNK_SIZE), thread_count)
    for thread in prange(thread_count):
        for chunk in iter_tasks(queue, thread):
            start = chunk * CHUNK_SIZE
            inputs, outputs = x[start : start + CHUNK_SIZE], y[start : start + CHUNK_SIZE]
            for i in range(len(inputs)):
                outputs[i] = evaluate_gelu(inputs[i])
