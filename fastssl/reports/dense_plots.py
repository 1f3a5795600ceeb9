"""Matplotlib figures of masks and feature maps. Arguments with one entry for each model are keyed by its title."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import hsv_to_rgb, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fastssl.reports.plots import MAX_CLASSES
from fastssl_pipelines.storage.masks import IGNORE_INDEX
from fastssl_pipelines.utils.terminal import escape_unprintable

CELL_INCHES = 1.95
MAX_NAME_LENGTH = 24
MASK_OPACITY = 0.75
MAX_MARKED_CELLS = 7  # along each edge of a feature map
_CLASS_COLORS = [*colormaps["tab20"](range(0, 20, 2)), *colormaps["tab20"](range(1, 20, 2))]
MASK_PALETTE = to_rgba_array([*np.resize(_CLASS_COLORS, (IGNORE_INDEX, 4)), "black"])[:, :3]  # RGB by mask value


def _format_class_name(name: str) -> str:
    return escape_unprintable(str(name))[:MAX_NAME_LENGTH]


def add_mask_legend(figure: Figure, masks: Sequence[np.ndarray], classes: Sequence[str]) -> None:
    """Name the `MAX_CLASSES` most frequent values of `masks` below `figure`, which grows to fit the legend."""
    counts = np.sum([np.bincount(mask.ravel(), minlength=IGNORE_INDEX + 1) for mask in masks], 0)
    values = np.sort(np.argsort(-counts, kind="stable")[: min(MAX_CLASSES, np.count_nonzero(counts))])
    names = ["ignored" if value == IGNORE_INDEX else _format_class_name(classes[value]) for value in values]
    column_count = max(1, int(figure.get_figwidth() / (0.6 + 0.08 * max(map(len, names)))))
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.2 * np.ceil(len(names) / column_count))
    handles = [Patch(color=MASK_PALETTE[value]) for value in values]
    figure.legend(handles, names, loc="outside lower center", ncols=column_count, frameon=False)


def _plot_image_rows(rows: Mapping[str, np.ndarray]) -> Figure:
    """Plot a titled row for each array of RGB images [N, H, W, 3]. Each image spans -1 to 1 on both axes."""
    column_count, height, width, _ = next(iter(rows.values())).shape
    cell_width, cell_height = CELL_INCHES * np.array([width, height]) / max(width, height)
    figure = Figure((0.3 + cell_width * column_count, cell_height * len(rows)))
    figure.set_layout_engine("constrained", w_pad=0.02, h_pad=0.02, wspace=0, hspace=0)
    for axes, (title, images) in zip(
        figure.subplots(len(rows), column_count, squeeze=False), rows.items(), strict=True
    ):
        axes[0].set_ylabel(title)
        for axis, image in zip(axes, images, strict=True):
            axis.imshow(image, extent=(-1, 1, 1, -1), aspect=height / width)
            axis.set(xticks=[], yticks=[], frame_on=False, autoscale_on=False)
    return figure


def plot_predicted_masks(
    images: np.ndarray, masks: np.ndarray, predictions: Mapping[str, np.ndarray], classes: Sequence[str]
) -> Figure:
    """Plot `images` [N, H, W, 3] above their true `masks` [N, H, W] and each model's `predictions`."""
    rows = {"true mask": masks, **predictions}
    background = (1 - MASK_OPACITY) * images.mean(-1, keepdims=True) / 255
    overlays = {title: background + MASK_OPACITY * MASK_PALETTE[values] for title, values in rows.items()}
    figure = _plot_image_rows({"image": images} | overlays)
    add_mask_legend(figure, list(rows.values()), classes)
    return figure


def plot_class_iou(class_iou: Mapping[str, Mapping[str, float]]) -> Figure:
    """Plot each model's IoU in percent by class name, for the first `MAX_CLASSES` classes. The last model is blue."""
    names = list(dict.fromkeys(name for by_class in class_iou.values() for name in by_class))[:MAX_CLASSES]
    figure = Figure((min(10, 3 + 0.65 * len(names)), 2.6), layout="constrained")
    axis, bar_width = figure.subplots(), 0.8 / len(class_iou)
    for index, (title, by_class) in enumerate(class_iou.items()):
        positions, heights = np.arange(len(names)) + index * bar_width, [by_class.get(name, np.nan) for name in names]
        color = "C0" if index == len(class_iou) - 1 else "silver"
        bars = axis.bar(positions - 0.4, heights, bar_width, align="edge", color=color, label=title)
        axis.bar_label(bars, fmt="{:.0f}", padding=1, fontsize=8)
    labels = list(map(_format_class_name, names))
    rotation = {"rotation": 30, "ha": "right"} if max(map(len, labels)) > 8 else {}
    axis.set_xticks(range(len(names)), labels, **rotation)  # type: ignore[arg-type]
    axis.set(ylabel="IoU (%)", ylim=(0, 108))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def plot_pca_images(images: np.ndarray, pca_images: Mapping[str, np.ndarray]) -> Figure:
    return _plot_image_rows({"image": images, **pca_images})


def plot_matches(
    image_pairs: np.ndarray,
    is_visible: np.ndarray,
    points: Mapping[str, np.ndarray],
    is_correct: Mapping[str, np.ndarray],
) -> Figure:
    """Mark a grid of cells in each image, and their matches in its warp with the same colours.

    Args:
        image_pairs: The images and their warps, [2, N, S, S, 3].
        is_visible: [N, H, W], whether each cell is inside the warped image.
        points: Each cell's match in the warped image, as normalised (x, y) [N, H, W, 2].
        is_correct: [N, H, W]. A correct match is a dot, and an incorrect one a cross.
    """
    figure = _plot_image_rows({"image": image_pairs[0]} | dict.fromkeys(points, image_pairs[1]))
    (rows, columns), (height, width) = np.indices(is_visible.shape[1:]), is_visible.shape[1:]
    stride = -(-max(height, width) // MAX_MARKED_CELLS)
    is_marked = is_visible & (rows % stride == stride // 2) & (columns % stride == stride // 2)
    x, y = (2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1
    colors = hsv_to_rgb(np.dstack([np.arctan2(y, x) / (2 * np.pi) % 1, (1.2 * np.hypot(x, y)).clip(max=1), x * 0 + 1]))
    all_points = np.stack([np.broadcast_to(np.dstack([x, y]), (*is_visible.shape, 2)), *points.values()])
    all_correct = np.stack([is_visible, *is_correct.values()])
    for axis, (row, index) in zip(figure.axes, np.ndindex(all_correct.shape[:2]), strict=True):
        for marker, is_selected in (("o", all_correct[row, index]), ("X", ~all_correct[row, index])):
            cells = is_selected & is_marked[index]
            marker_x, marker_y = all_points[row, index, cells].T
            axis.scatter(marker_x, marker_y, 34, colors[cells], marker=marker, edgecolors="black", linewidths=0.5)
    return figure
