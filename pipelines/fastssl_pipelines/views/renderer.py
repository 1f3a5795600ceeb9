"""Converts pixels to network input in two steps: sample the parameters on the host, then render on the device."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastssl_kernels import ops
from fastssl_kernels import parameter_layout as layout
from fastssl_pipelines.decoding.bands import get_display_channels
from fastssl_pipelines.storage.dataset import Manifest
from fastssl_pipelines.views import parameters
from fastssl_pipelines.views.geometry import sample_rotations, sample_warps
from fastssl_pipelines.views.warp_config import COMPONENTS, RotationConfig, WarpConfig

NO_WARP: np.ndarray = np.empty(0, np.float32)
MAX_GRAY_CHANNEL_SPREAD = 0.01  # between the channel means, on a scale of 0 to 1
ColorMode = Literal["colour", "colour or grey", "bands"]  # the first two are stored as RGB


class Batch(NamedTuple):
    pixels: Tensor
    """A flat uint8 buffer of images [H, W, C]. It may also contain images that are not in the batch."""
    descriptors: np.ndarray
    """int64 [N, 3]: each image's offset in `pixels`, height and width."""
    indices: np.ndarray = np.empty(0, np.int64)
    """Each image's index in its split. Only the trainer sets this."""

    def select_rgb_channels(self, channel_count: int) -> "Batch":
        """Reduce images of `channel_count` channels to the three that are displayed as red, green and blue."""
        if channel_count == 3:
            return self
        descriptors = self.descriptors.copy()
        descriptors[:, 0] = descriptors[:, 0] // channel_count * 3
        pixels = self.pixels.view(-1, channel_count)[:, get_display_channels(channel_count)].flatten()
        return self._replace(pixels=pixels, descriptors=descriptors)


class AugmentationParams(NamedTuple):
    """The device tensors that rendering reads, besides the pixels. Without warps, the last two are empty."""

    packed: Tensor  # the storage of the other four, so that one copy transfers them all
    view_params: Tensor  # [views, N, COLUMN_COUNT]
    descriptors: Tensor  # [N, 3]
    inverse_warps: Tensor  # [warped views, N, 3, 3]
    warp_targets: Tensor  # [warped views, N, parameters], or [warped views, N] for rotations


def get_color_mode(manifest: Manifest) -> ColorMode:
    """RGB data whose channel means differ is known to be in colour. Other RGB data may be greyscale."""
    if not manifest.colour:
        return "bands"
    return "colour" if np.ptp(manifest.mean) > MAX_GRAY_CHANNEL_SPREAD else "colour or grey"


def pin_if_cuda(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a host tensor that can be copied to `device` asynchronously."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Renderer:
    """Renders a normalised, channels-last view of `size` pixels for each of `configs`.

    `view_offset` is the number of views that other renderers sample of the same images, so that none is repeated.
    """

    def __init__(
        self,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        configs: Sequence[parameters.AugmentationConfig] = (),
        blur_radius: int = 0,
        warp: WarpConfig | RotationConfig | None = None,
        view_offset: int = 0,
        color_mode: ColorMode = "colour or grey",
        keep_highlights: bool = False,
    ) -> None:
        self.size = size
        self.dtype = dtype
        self.configs = configs
        self.blur_radius = blur_radius
        self.warp = warp
        self.view_offset = view_offset
        self.channel_count = len(mean)
        self.is_rgb = self.channel_count == 3 and color_mode != "bands"
        self.keep_highlights = keep_highlights and color_mode != "colour"
        self.is_upright = not any(config.vertical_flip or config.rot90 for config in configs)
        normalization = [[1 / s for s in std], [-m / s for m, s in zip(mean, std, strict=True)]]
        self.normalization = torch.tensor(normalization, dtype=torch.float32, device=device)

    def _copy_to_device(self, *arrays: np.ndarray, out: AugmentationParams | None = None) -> AugmentationParams:
        words = [array.ravel().view(np.float32) for array in arrays]
        packed = torch.empty(sum(map(len, words)), dtype=torch.float32, pin_memory=self.normalization.is_cuda)
        np.concatenate(words, out=packed.numpy())
        if out:
            out.packed.copy_(packed, non_blocking=True)
            return out
        packed = packed.to(self.normalization.device, non_blocking=True)
        view_params, descriptors, inverse_warps, targets = packed.split_with_sizes(list(map(len, words)))
        parts = view_params, descriptors.view(torch.int64), inverse_warps, targets
        return AugmentationParams(packed, *(part.view(array.shape) for part, array in zip(parts, arrays, strict=True)))

    def sample_params(
        self, seed: int, step: int, descriptors: np.ndarray, offset: int = 0, out: AugmentationParams | None = None
    ) -> AugmentationParams:
        """Sample on the host and copy to the device: into new tensors, or into `out` from a previous call.

        `offset` is the first image's index in the global batch.
        """
        inverse = targets = NO_WARP
        count, warp = len(descriptors), self.warp
        if isinstance(warp, RotationConfig):
            targets, inverse = sample_rotations(seed, step, warp.view_count, count, offset, self.view_offset)
        elif warp:
            arguments = count, self.size, self.size, warp.kind, warp.distortion, offset, warp.component
            warps = [sample_warps(seed, step, *arguments, view) for view in range(warp.view_count)]
            targets, matrix, inverse = map(np.array, zip(*warps, strict=True))
            if warp.as_matrix:
                targets = matrix.reshape(warp.view_count, count, 9)[..., : len(warp.parameter_names)]
            else:
                targets = targets[..., COMPONENTS[warp.component]]
        view_params = parameters.sample_view_params(seed, step, descriptors, self.configs, offset, self.view_offset)
        return self._copy_to_device(view_params, descriptors, inverse, targets, out=out)

    def render(self, pixels: Tensor, params: AugmentationParams, is_eager: bool = False) -> Tensor:
        """Return [views + warped views, N, C, S, S]: all views, then the warps of the first ones.

        `is_eager` bypasses torch's dispatcher, which is faster but cannot be traced.
        """
        view_count, image_count, _ = params.view_params.shape
        warp_count, size, channel_count = len(params.inverse_warps), self.size, self.channel_count
        out = pixels.new_empty((view_count + warp_count, image_count, size, size, channel_count), dtype=self.dtype)
        unnormalized = ops.allocate_unnormalized(pixels, warp_count * image_count, channel_count, size)
        if self.keep_highlights:
            limit_brightness = ops.limit_brightness_eagerly if is_eager else ops.limit_brightness
            limit_brightness(pixels, params.descriptors, channel_count, self.is_rgb, params.view_params)
        blur_radius = min(self.blur_radius, size - 1)  # the kernels reflect only once at an edge
        inputs = pixels, params.descriptors, params.view_params, blur_radius, self.normalization
        render_views = ops.render_views_eagerly if is_eager else ops.render_views
        render_views(*inputs, out[:view_count], unnormalized, self.is_upright, self.is_rgb)
        images = out.permute(0, 1, 4, 2, 3)
        if warp_count:
            inverse = params.inverse_warps.flatten(0, 1)
            warp_images = ops.warp_images_eagerly if is_eager else ops.warp_images
            warp_images(unnormalized, inverse, self.normalization, images[view_count:].flatten(0, 1))
        return images

    def compute_view_matrices(self, params: AugmentationParams) -> Tensor:
        """Return float32 [views + warped views, N, 3, 3], from each image of `render` to its source image."""
        top, left, height, width, orientation = params.view_params[..., : layout.ORIENTATION + 1].unbind(-1)
        _, source_height, source_width = params.descriptors.unbind(-1)
        bits = orientation.long()
        scale_x = torch.where(bits & layout.FLIP_X > 0, -width, width) / source_width
        scale_y = torch.where(bits & layout.FLIP_Y > 0, -height, height) / source_height
        center_x, center_y = (2 * left + width) / source_width - 1, (2 * top + height) / source_height - 1
        is_transposed, zero = bits & layout.TRANSPOSE > 0, torch.zeros_like(top)
        row_x = scale_x * ~is_transposed, scale_x * is_transposed, center_x
        row_y = scale_y * is_transposed, scale_y * ~is_transposed, center_y
        matrices = torch.stack([*row_x, *row_y, zero, zero, zero + 1], -1).unflatten(-1, (3, 3))
        if not len(params.inverse_warps):
            return matrices
        warps = params.inverse_warps.clone()  # converted from pixels to normalised coordinates
        warps[..., :2, 2] /= self.size / 2
        warps[..., 2, :2] *= self.size / 2
        # Autocast and TF32 would reduce the precision of a matmul.
        return torch.cat([matrices, (matrices[: len(warps), ..., None] * warps[..., None, :, :]).sum(-2)])

    def render_crops(self, batch: Batch, boxes: np.ndarray) -> Tensor:
        """Return [N, C, S, S]: one box (top, left, height, width) of each image, resized and not augmented."""
        params = self._copy_to_device(parameters.make_crop_params(boxes), batch.descriptors, NO_WARP, NO_WARP)
        return self.render(batch.pixels.to(self.normalization.device, non_blocking=True), params, is_eager=True)[0]

    def render_center_crops(self, batch: Batch) -> Tensor:
        """Return [N, C, S, S]: each image's central square."""
        return self.render_crops(batch, parameters.compute_center_boxes(batch.descriptors))
