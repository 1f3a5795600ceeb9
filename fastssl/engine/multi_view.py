"""Samples and renders the view groups that the objective requests."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastssl.config.schema import ResolvedViewConfig, round_view_size
from fastssl.objectives.base import GLOBAL, MIXED, AugmentationTargets, ViewGroup
from fastssl_pipelines.views.masks import mix_masks, render_masks
from fastssl_pipelines.views.mixing import ViewMixer
from fastssl_pipelines.views.parameters import AugmentationConfig
from fastssl_pipelines.views.renderer import AugmentationParams, ColorMode, Renderer
from fastssl_pipelines.views.warp_config import RotationConfig, WarpConfig

JITTER_PROBABILITY = 0.8  # from SimCLR, and unchanged in BYOL, DINO and VICReg


class InputSpec(NamedTuple):
    """The network's input format, and the properties of the data that affect augmentation."""

    mean: Sequence[float]
    std: Sequence[float]
    device: torch.device
    dtype: torch.dtype = torch.float32
    color_mode: ColorMode = "colour or grey"
    center_crop: bool = False  # as in `RunSpec`


def build_group_renderer(
    config: ResolvedViewConfig,
    group: ViewGroup,
    input_spec: InputSpec,
    warp: WarpConfig | RotationConfig | None = None,
    view_offset: int = 0,
) -> Renderer:
    min_area, max_area = group.area or (config.min_area, 1.0)
    augmentation = AugmentationConfig(
        min_area,
        config.flip,
        JITTER_PROBABILITY,
        *config.jitter,
        config.grey,
        config.blur,
        max_area=max_area,
        vertical_flip=config.vertical_flip,
        rot90=config.quarter_turns,
        random_fallback=not input_spec.center_crop,
    )
    # As in BYOL and DINO, only every second global view can be solarised.
    solarize = config.solarise if group.name == GLOBAL else 0
    augmentations = [augmentation._replace(solarize=solarize * (view % 2)) for view in range(group.view_count)]
    blur_radius = max(1, int(config.blur_radius * group.scale))
    mean, std, device, dtype, color_mode, _ = input_spec
    options = augmentations, blur_radius, warp, view_offset, color_mode, config.keep_highlights
    return Renderer(config.size, mean, std, device, dtype, *options)


def get_group_size(global_size: int, full_size: int, group: ViewGroup, patch_size: int) -> int:
    """Return the image size of `group`, when progressive resizing has reached `global_size` of `full_size`."""
    return round_view_size((full_size if group.is_rotated else global_size) * group.scale, patch_size)


class MultiViewTransform:
    """Holds a renderer for each view group. The global group's renderer also renders the warped group."""

    def __init__(
        self, config: ResolvedViewConfig, groups: Sequence[ViewGroup], input_spec: InputSpec, patch_size: int = 1
    ) -> None:
        self.size = config.size
        self.groups = [group for group in groups if not group.warp]
        self.warp_group = next((group for group in groups if group.warp), None)
        self.patch_size = patch_size
        self.renderers: dict[str, Renderer] = {}
        self.params: dict[str, AugmentationParams] = {}
        view_offset = 0
        for group in self.groups:
            warp = self.warp_group.warp if self.warp_group and group.name == GLOBAL else None
            transform = RotationConfig(group.view_count) if group.is_rotated else warp
            self.renderers[group.name] = build_group_renderer(config, group, input_spec, transform, view_offset)
            view_offset += group.view_count
        mixed_view_count = groups[0].mixed_view_count
        self.mixer = ViewMixer(groups[0].mix, mixed_view_count, input_spec.device) if mixed_view_count else None

    def sample_params(self, seed: int, step: int, descriptors: np.ndarray, size: int, sample_offset: int = 0) -> None:
        """Sample a step's parameters on the host. They overwrite the same device tensors unless N changes.

        Args:
            seed: The run's seed.
            step: The step index.
            descriptors: int64 [N, 3], from the `Batch`.
            size: The image size of the global views at this step.
            sample_offset: The index of this rank's first image in the global batch.
        """
        for group in self.groups:
            renderer, previous = self.renderers[group.name], self.params.get(group.name)
            renderer.size = get_group_size(size, self.size, group, self.patch_size)
            out = previous if previous and len(previous.descriptors) == len(descriptors) else None
            self.params[group.name] = renderer.sample_params(seed, step, descriptors, sample_offset, out)
        if self.mixer:
            self.mixer.sample_params(seed, step, len(descriptors), self.renderers[GLOBAL].size, sample_offset)

    def _split_by_group(self, compute_outputs: Callable[[Renderer, AugmentationParams], Tensor]) -> dict[str, Tensor]:
        """Assign each renderer's outputs, its views followed by their warps or rotations, to the view groups."""
        outputs = {}
        for group in self.groups:
            output = compute_outputs(self.renderers[group.name], self.params[group.name])
            unwarped, warped = output[: group.view_count], output[group.view_count :]
            outputs[group.name] = warped if group.is_rotated else unwarped
            if self.warp_group and group.name == GLOBAL:
                outputs[self.warp_group.name] = warped
        return outputs

    def render(self, pixels: Tensor) -> tuple[dict[str, Tensor], AugmentationTargets]:
        """Return each group's images [views, N, C, S, S], and the targets that describe their transforms."""
        images = self._split_by_group(lambda renderer, params: renderer.render(pixels, params))
        rotations = next((self.params[g.name].warp_targets.long() for g in self.groups if g.is_rotated), None)
        mixing = None
        if self.mixer:
            images[MIXED], mixing = self.mixer(images[GLOBAL])
        return images, AugmentationTargets(self.params[GLOBAL].warp_targets, rotations, mixing)

    def render_masks(self, masks: Tensor) -> dict[str, Tensor]:
        """Return the masks [views, N, S, S] of each group of `render`, from the flat buffer of the batch's masks."""
        outputs = self._split_by_group(lambda renderer, params: render_masks(renderer, params, masks))
        if self.mixer:
            outputs[MIXED] = mix_masks(self.mixer, outputs[GLOBAL])
        return outputs

    def compute_view_matrices(self) -> dict[str, Tensor]:
        """Return float32 [views, N, 3, 3] for each group of `render`: the map from each view to its source image.

        A matrix maps homogeneous (x, y, 1), normalised as in `grid_sample` with `align_corners=False`, through the
        warp or rotation, the flips and the crop. Divide the result by its third coordinate. A warped view is black
        where that coordinate is not positive, or the point lies outside the crop. A mixed view has the matrix of its
        own image. Only the static device tensors are read, without synchronisation, so a CUDA graph can capture this.
        """
        matrices = self._split_by_group(Renderer.compute_view_matrices)
        if self.mixer:
            matrices[MIXED] = matrices[GLOBAL][-len(self.mixer.boxes) :]
        return matrices
