"""`fastssl preview`: plot the augmented views, rendered by the training kernels."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from fastssl.config.train_config import MAX_SMALL_IMAGE_SIZE, TrainConfig
from fastssl.engine.multi_view import InputSpec, MultiViewTransform
from fastssl.engine.step_inputs import read_packed_masks
from fastssl.models import backbones
from fastssl.objectives.objective import collect_view_groups
from fastssl.reports.dense_plots import MASK_PALETTE, add_mask_legend
from fastssl.reports.plots import use_plot_style
from fastssl.runs.arguments import TrainArguments, resolve_config
from fastssl.runs.datasets import open_config_sample
from fastssl.runs.initialization import apply_pretrained_size, resolve_architecture
from fastssl.runtime import hardware
from fastssl.runtime.kernel_checks import AUGMENTATION_KERNELS, verify_kernels
from fastssl_pipelines.decoding.bands import get_display_channels
from fastssl_pipelines.loaders.builtin import MmapLoader
from fastssl_pipelines.loaders.sampler import DistributedBatchSampler
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.splits import load_sample
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.outputs import check_replaceable, make_provenance_tag, validate_output_path
from fastssl_pipelines.utils.url_arguments import accept_urls
from fastssl_pipelines.views.geometry import MAX_SHEAR
from fastssl_pipelines.views.renderer import get_color_mode
from fastssl_pipelines.views.warp_config import COMPONENTS, WarpConfig

CELL_INCHES = 1.3


def _format_warp(params: list[float], warp: WarpConfig) -> str:
    if warp.as_matrix:
        return "\n".join("  ".join(map("{:+.2f}".format, params[i : i + 3])) for i in range(0, len(params), 3))
    affine = [0.0, 0.0, 0.0, 1.0, 0.0, 0.0]  # the identity
    affine[COMPONENTS[warp.component]] = params
    rotation, shift_y, shift_x, scale, shear_y, shear_x = affine
    shear = f"{MAX_SHEAR * shear_x:+.0f}°, {MAX_SHEAR * shear_y:+.0f}°"
    return f"angle {360 * rotation:+.0f}°\nshift {shift_x:+.0%}, {shift_y:+.0%}\nscale {scale:.2f}\nshear {shear}"


def _tile_channels(views: np.ndarray) -> np.ndarray:
    """Arrange the channels of each view [N, S, S, C] in a square grid, as one greyscale RGB image."""
    view_count, size, _, channel_count = views.shape
    grid_size = math.ceil(math.sqrt(channel_count))
    tiles = np.ones((view_count, grid_size**2, size + 1, size + 1), np.float32)
    tiles[:, :channel_count, :size, :size] = np.moveaxis(views, 3, 1)
    grid = tiles.reshape(view_count, grid_size, grid_size, size + 1, size + 1).swapaxes(2, 3)
    return grid.reshape(view_count, grid_size * (size + 1), -1, 1).repeat(3, 3)


def _split_views(groups: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return each view of `groups` by its column title."""
    return {f"{name} {index}": view for name, group in groups.items() for index, view in enumerate(group.cpu())}


def _insert_mask_rows(columns: dict[str, Any], masks: dict[str, Any]) -> dict[str, Any]:
    """Add a row below each image's, which is blank in the columns that `masks` lacks."""
    return {
        title: [
            cell
            for row, image in enumerate(cells)
            for cell in (image, MASK_PALETTE[masks[title][row]] if title in masks else "")
        ]
        for title, cells in columns.items()
    }


def _plot_columns(columns: dict[str, Any]) -> Figure:
    """Plot a grid. `columns` maps each title to one image or caption for each source image."""
    row_count = len(columns["source"])
    figure = Figure((CELL_INCHES * len(columns), CELL_INCHES * row_count + 0.2), layout="constrained")
    for row, axes in enumerate(figure.subplots(row_count, len(columns), squeeze=False)):
        for axis, (title, cells) in zip(axes, columns.items(), strict=True):
            if isinstance(cell := cells[row], str):
                axis.text(0.05, 0.5, cell, va="center", fontsize=9)
            else:
                axis.imshow(cell, interpolation="nearest" if len(cell) <= MAX_SMALL_IMAGE_SIZE else "auto")
            axis.set_axis_off()
            axis.set_title("" if row else title, fontsize=10)
    return figure


def _plot_views(config: TrainConfig, dataset: PreparedDataset, image_count: int, device: torch.device) -> Figure:
    patch_size = backbones.get_patch_size(resolve_architecture(config.model))
    config = apply_pretrained_size(config).resolve_defaults(dataset.manifest.stored_shorter_edge, patch_size)
    subset = load_sample(dataset, "train", config.dataset.classes)
    has_masks = len(subset.select_masked().indices) > 0
    _, reader, indices = subset.select_masked() if has_masks else subset
    sampler = DistributedBatchSampler(len(indices), min(image_count, len(indices)), config.schedule.seed)
    indices = indices[next(sampler.iter_epochs(0, 1))[0]]
    batch = MmapLoader(reader, device).load_batch(indices)
    channel_count, color_mode = reader.channel_count, get_color_mode(dataset.manifest)
    input_spec = InputSpec([0] * channel_count, [1] * channel_count, device, color_mode=color_mode)
    transform = MultiViewTransform(config.views, collect_view_groups(config), input_spec, patch_size)
    transform.sample_params(config.schedule.seed, 0, batch.descriptors, config.views.get_view_sizes(patch_size)[-1])
    groups, targets = transform.render(batch.pixels.to(device))
    views = {title: view.clamp(0, 1).movedim(1, -1).numpy() for title, view in _split_views(groups).items()}
    channels = get_display_channels(channel_count)
    columns: dict[str, Any] = {"source": [reader.read_image(index)[..., channels] for index in indices]}
    columns |= {title: view[..., channels] for title, view in views.items()}
    if not dataset.manifest.colour:
        columns["global 0 channels"] = _tile_channels(views["global 0"])
    if warp := config.geometry.warp_config:
        for index, warp_params in enumerate(targets.warp_params.tolist()):
            columns[f"ground truth {index}"] = [_format_warp(params, warp) for params in warp_params]
    masks: dict[str, Any] = {}
    if has_masks:
        view_masks = _split_views(transform.render_masks(read_packed_masks(reader, indices).to(device)))
        masks = {title: values.numpy() for title, values in view_masks.items()}
        masks["source"] = [reader.read_mask(index) for index in indices]
        columns = _insert_mask_rows(columns, masks)
    figure = _plot_columns(columns)
    if has_masks:
        add_mask_legend(figure, [mask for cells in masks.values() for mask in cells], dataset.manifest.mask_classes)
    return figure


@accept_urls()
def preview(
    out: str | Path, recipe: str | Path | None = None, images: int = 6, overwrite: bool = False, **options: Any
) -> Path:
    """Plot training images with their augmented views, masks and warp parameters. Return the output path.

    If the data has masks, only images that have one are shown.

    Args:
        out: The .png file to write.
        recipe: A built-in recipe or a TOML file, as in `train`.
        images: The number of source images.
        overwrite: Replace an existing file that `preview` did not write.
        **options: Options of `train`.
    """
    path = validate_output_path(out, ".png")
    arguments = TrainArguments.parse(recipe, None, options)
    device = hardware.resolve_device(resolve_config(arguments).system.device)
    config = resolve_config(arguments, device.type)
    check_replaceable(path, make_provenance_tag("preview"), overwrite, *config.dataset.sources)
    hardware.configure_device(device)
    verify_kernels(device, torch.float32, AUGMENTATION_KERNELS)
    with TemporaryDirectory() as directory, use_plot_style():
        figure = _plot_views(config, open_config_sample(config, Path(directory, "sample"), images), images, device)
        with atomic_write(path) as temporary_path:
            figure.savefig(temporary_path, dpi=100, metadata={"Software": make_provenance_tag("preview")})
    return path
