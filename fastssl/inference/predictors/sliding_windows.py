"""Segments a large image by overlapping windows, whose weights fall linearly towards their edges to avoid seams."""

from collections.abc import Callable, Iterator

import numpy as np

from fastssl.inference.predictors.predictor import Predictor

OVERLAP_DIVISOR = 4  # adjacent windows share at least a quarter of their size
STRIP_HEIGHT = 32  # bounds the copies that normalising and the caller make


def compute_max_stride(tile_size: int) -> int:
    return tile_size - tile_size // OVERLAP_DIVISOR


def compute_window_spans(length: int, tile_size: int) -> list[slice]:
    """Cover `length` with evenly spaced windows. `exporting.onnx_graph` computes the same ones."""
    size = min(length, tile_size)
    step_count = -(-(length - size) // compute_max_stride(tile_size))
    starts = ((length - size) * index // max(step_count, 1) for index in range(step_count + 1))
    return [slice(start, start + size) for start in starts]


def _compute_edge_distances(size: int) -> np.ndarray:
    return np.minimum(np.arange(1, size + 1), np.arange(size, 0, -1), dtype=np.float32)


def iter_blended_strips(
    predictor: Predictor, read_window: Callable[[slice, slice], np.ndarray], shape: tuple[int, int], tile_size: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield consecutive row ranges of an image of (height, width) `shape`, with their probabilities [K, rows, W].

    `read_window` returns the uint8 pixels of some rows and columns, and is called in row-major order. Only one row of
    windows is in memory.
    """
    row_spans, column_spans = (compute_window_spans(length, tile_size) for length in shape)
    weights = np.outer(*(_compute_edge_distances(min(length, tile_size)) for length in shape))
    totals = np.zeros((len(predictor.task.class_names), len(weights), shape[1]), np.float32)
    stops = [rows.start for rows in row_spans[1:]] + [shape[0]]
    for rows, stop in zip(row_spans, stops, strict=True):
        windows = (read_window(rows, columns) for columns in column_spans)
        for columns, output in zip(column_spans, predictor.iter_outputs(windows), strict=True):
            totals[..., columns] += weights * output.probabilities
        for start in range(rows.start, stop, STRIP_HEIGHT):
            strip = totals[:, start - rows.start : min(start + STRIP_HEIGHT, stop) - rows.start]
            yield slice(start, start + strip.shape[1]), strip / strip.sum(0)
            strip.fill(0)
        for plane in totals:
            plane[:] = np.roll(plane, rows.start - stop, 0)
