"""2 x 2 max pooling of images [N, H, W, C]."""

import numpy as np
from numba import prange

from .jit import compile_parallel, load_float, store_float, u64


@compile_parallel
def forward(x: np.ndarray, y: np.ndarray, argmax: np.ndarray) -> None:
    image_count, height, width, channels = y.shape
    pixel_pitch, row_pitch = u64(channels), u64(x.shape[2] * channels)
    for image in prange(image_count):
        inputs, outputs, indices = x[image].reshape(-1), y[image].reshape(-1), argmax[image].reshape(-1)
        for row in range(height):
            for column in range(width):
                source = u64(2 * row) * row_pitch + u64(2 * column) * pixel_pitch
                target = u64((row * width + column) * channels)
                for i in range(pixel_pitch):
                    a, b = load_float(inputs, source + i), load_float(inputs, source + pixel_pitch + i)
                    c = load_float(inputs, source + row_pitch + i)
                    d = load_float(inputs, source + row_pitch + pixel_pitch + i)
                    select_b, select_d = (b > a) | (b != b), (d > c) | (d != d)
                    upper, lower = b if select_b else a, d if select_d else c
                    select_lower = (lower > upper) | (lower != lower)
                    store_float(outputs, target + i, lower if select_lower else upper)
                    indices[target + i] = np.uint8(2 + select_d) if select_lower else np.uint8(select_b)


@compile_parallel
def backward(grad: np.ndarray, argmax: np.ndarray, x_grad: np.ndarray) -> None:
    image_count, height, width, channels = grad.shape
    pixel_pitch, row_pitch = u64(channels), u64(x_grad.shape[2] * channels)
    for image in prange(image_count):
        gradients, indices, outputs = grad[image].reshape(-1), argmax[image].reshape(-1), x_grad[image].reshape(-1)
        for row in range(2 * height):
            for column in range(2 * width):
                source = u64((row // 2 * width + column // 2) * channels)
                target = u64(row) * row_pitch + u64(column) * pixel_pitch
                index = np.uint8(row % 2 * 2 + column % 2)
                for i in range(pixel_pitch):
                    outputs[target + i] = gradients[source + i] * (indices[source + i] == index)
