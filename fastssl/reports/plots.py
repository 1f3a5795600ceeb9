"""Matplotlib figures for reports and reproduced tables."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fastssl_pipelines.utils.terminal import escape_unprintable

STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
CURVE_TITLES = {
    "loss": "loss",
    "geo_loss": "geometry loss",
    "knn": "kNN accuracy (%)",
    "linear": "linear accuracy (%)",
    "sample_rank": "effective rank",
    "images_per_s": "images/s",
}
MAX_CLASSES = 20
MAX_MARKED_POINTS = 29  # longer curves have no markers
MOSAIC_SIZE = 22  # thumbnails along each edge


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Figures must be both created and saved in this context."""
    with rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # class names can use scripts that the font lacks
        yield


def compute_normalized_mse(targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return the mean squared error of each column of [N, P], divided by the variance of its targets."""
    return np.mean((predictions - targets) ** 2, 0) / targets.var(0)


def plot_training_curves(
    metrics: Mapping[str, list[dict[str, Any]]], titles: Mapping[str, str] = CURVE_TITLES
) -> Figure:
    """Plot one panel for each metric and one colour for each run. `sample_knn` is dashed in the panel of `knn`."""
    present_keys = {key for rows in metrics.values() for row in rows for key in row}
    line_styles = {key: {key: "-"} for key in titles} | {"knn": {"knn": "-", "sample_knn": "--"}}
    panel_keys = [key for key in titles if present_keys & line_styles[key].keys()] or ["loss"]
    figure = Figure((min(11, 3.5 * len(panel_keys)), 2.7), layout="constrained")
    for axis, panel_key in zip(figure.subplots(1, len(panel_keys), squeeze=False)[0], panel_keys, strict=True):
        for run_index, rows in enumerate(metrics.values()):
            for key, style in line_styles[panel_key].items():
                if points := [(row["epoch"], row[key]) for row in rows if key in row]:
                    marker = "." if len(points) <= MAX_MARKED_POINTS else ""
                    axis.plot(*np.transpose(points), linestyle=style, marker=marker, color=f"C{run_index}", label=key)
        is_sample_only = panel_key == "knn" and "knn" not in present_keys
        axis.set(xlabel="epoch", title="sample " * is_sample_only + titles[panel_key])
    legend = {name: Line2D([], [], color=f"C{index}") for index, name in enumerate(metrics) if len(metrics) > 1}
    if {"knn", "sample_knn"} <= present_keys:
        legend["sample kNN"] = Line2D([], [], color="grey", linestyle="--")
    if legend:
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot_accuracy_by_epoch(panels: Mapping[str, Mapping[str, tuple[np.ndarray, np.ndarray]]]) -> Figure:
    """Plot the mean ± one standard deviation. `panels[title][line]` is (epochs [E], accuracies [seeds, E])."""
    grid_shape = math.ceil(len(panels) / 3), min(3, len(panels))
    figure = Figure((1.5 + 4 * grid_shape[1], 3.6 * grid_shape[0]), layout="constrained")
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    handles = {}
    for index, (title, lines) in enumerate(panels.items(), 1):
        axis = figure.add_subplot(*grid_shape, index, title=title, xlabel="epoch", ylabel=CURVE_TITLES["linear"])
        for name, (epochs, accuracies) in lines.items():
            mean, std = accuracies.mean(0), accuracies.std(0, ddof=min(1, len(accuracies) - 1))
            style_index, color_index = divmod(names.index(name), 10)
            style, marker = ("-", "--", ":")[style_index % 3], "." if len(epochs) <= MAX_MARKED_POINTS else ""
            (handles[name],) = axis.plot(epochs, mean, color=f"C{color_index}", linestyle=style, marker=marker)
            axis.fill_between(epochs, mean - std, mean + std, color=f"C{color_index}", alpha=0.2, linewidth=0)
    figure.legend(handles.values(), handles.keys(), loc="outside right center", frameon=False)
    return figure


def plot_tsne(points: np.ndarray, images: np.ndarray, labels: np.ndarray, classes: Collection[str]) -> Figure:
    """Plot `images` [N, S, S, 3] at `points` [N, 2], beside a scatter plot by class if there are few classes."""
    has_scatter = 0 < len(classes) <= MAX_CLASSES
    figure = Figure((11, 5.2) if has_scatter else (7, 7), layout="constrained")
    axes = figure.subplots(1, 1 + has_scatter, squeeze=False)[0]
    size = images.shape[1]
    unit_points = (points - points.min(0)) / (np.ptp(points, axis=0) + 1e-9)
    columns, rows = (unit_points * MOSAIC_SIZE).astype(int).clip(max=MOSAIC_SIZE - 1).T
    mosaic = np.full((MOSAIC_SIZE, size, MOSAIC_SIZE, size, 3), 255, np.uint8)
    mosaic[rows, :, columns] = images
    axes[0].imshow(mosaic.reshape(MOSAIC_SIZE * size, MOSAIC_SIZE * size, 3))
    if has_scatter:
        palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
        handles = [axes[1].scatter(*points[labels == i].T, s=10, color=palette(i)) for i in range(len(classes))]
        axes[1].invert_yaxis()
        names = list(map(escape_unprintable, classes))
        axes[1].legend(handles, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    for axis in axes:
        axis.set_axis_off()
    return figure


def plot_confusion_matrix(targets: np.ndarray, predictions: np.ndarray, classes: Sequence[str] | np.ndarray) -> Figure:
    """Plot row-normalised percentages for the `MAX_CLASSES` most frequent classes."""
    labels, counts = np.unique(targets, return_counts=True)
    labels = np.sort(labels[np.argsort(-counts, kind="stable")[:MAX_CLASSES]])
    matrix = np.array([[100 * np.mean(predictions[targets == row] == column) for column in labels] for row in labels])
    figure = Figure((6, 5.4), layout="constrained")
    axis = figure.subplots()
    axis.imshow(matrix, cmap="Blues", vmin=0, vmax=100)
    for (row, column), value in np.ndenumerate(matrix):
        if value > 0.5:
            axis.text(column, row, f"{value:.0f}", ha="center", va="center", color="white" if value > 55 else "black")
    names = [escape_unprintable(classes[label])[:24] for label in labels]
    axis.set_xticks(range(len(labels)), names, rotation=45, ha="right")
    axis.set_yticks(range(len(labels)), names)
    axis.set(xlabel="predicted class", ylabel="true class")
    return figure


def plot_warp_predictions(targets: np.ndarray, predictions: np.ndarray, names: Sequence[str]) -> Figure:
    """Plot `predictions` against `targets`, both [N, P], with one panel for each of the P parameters."""
    figure = Figure((min(11, 2.6 * len(names)), 2.4), layout="constrained")
    axes = figure.subplots(1, len(names), squeeze=False)[0]
    errors = compute_normalized_mse(targets, predictions)
    for axis, name, x, y, error in zip(axes, names, targets.T, predictions.T, errors, strict=True):
        axis.scatter(x, y, s=3, alpha=0.5)
        axis.axline((x.mean(), x.mean()), slope=1, color="grey", linewidth=0.8)
        axis.set(xlabel="true", title=f"{name}\nNMSE {error:.2f}")
    axes[0].set_ylabel("predicted")
    return figure


def plot_stage_times(names: Sequence[str], seconds: np.ndarray) -> Figure:
    figure = Figure((7, 2.2), layout="constrained")
    axis = figure.subplots()
    axis.bar_label(axis.barh(names[::-1], 1000 * seconds[::-1]), fmt="{:.2f} ms", padding=3)
    axis.set(xticks=[], xmargin=0.15)
    axis.spines.bottom.set_visible(False)
    return figure
