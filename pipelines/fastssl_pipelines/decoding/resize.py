"""Pillow's antialiased bilinear filter, about four times faster because both passes run along whole rows."""

import numba
import numpy as np

from fastssl_pipelines.decoding.orientation import transpose_image


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _resample_rows(rows: np.ndarray, extent: float, out: np.ndarray) -> None:
    step = extent / len(out)
    weighted_sum = np.empty(rows.shape[1], np.float32)
    radius = max(step, 1.0)
    for index in range(len(out)):
        center = (index + 0.5) * step
        weight_sum = np.float32(0)
        result = out[index]
        weighted_sum.fill(0)
        for source in range(max(0, int(center - radius + 0.5)), min(len(rows), int(center + radius + 0.5))):
            weight = np.float32(1 - abs(source + 0.5 - center) / radius)
            row = rows[source]
            weight_sum += weight
            for i in range(len(row)):
                weighted_sum[i] += weight * np.float32(row[i])
        for i in range(len(result)):
            result[i] = np.int32(weighted_sum[i] / weight_sum + np.float32(0.5))


def resize_bilinear(pixels: np.ndarray, size: tuple[int, int], extent: tuple[float, float]) -> np.ndarray:
    """Resample the top-left `extent` of uint8 `pixels` [H, W, C] to `size`. Both are (width, height)."""
    for length, source_length in zip(size[::-1], extent[::-1], strict=True):
        out = np.empty((length, *pixels.shape[1:]), np.uint8)
        _resample_rows(pixels.reshape(len(pixels), -1), float(source_length), out.reshape(length, -1))
        pixels = transpose_image(out)
    return pixels
