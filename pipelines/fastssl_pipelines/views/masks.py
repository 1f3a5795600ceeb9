"""Resamples segmentation masks with the parameters of rendered views, in tensor operations that never synchronise."""

import torch
from torch import Tensor

from fastssl_kernels import parameter_layout as layout
from fastssl_pipelines.storage.masks import IGNORE_INDEX
from fastssl_pipelines.views.correspondence import map_cell_centers
from fastssl_pipelines.views.mixing import ViewMixer
from fastssl_pipelines.views.renderer import AugmentationParams, Renderer

# In source pixels. It exceeds float32 rounding, so a point on the boundary of two pixels always selects the second.
TIE_BREAK_OFFSET = 2**-10


def render_masks(renderer: Renderer, params: AugmentationParams, masks: Tensor) -> Tensor:
    """Return [views + warped views, N, S, S]: the nearest mask value for each pixel of `renderer.render`.

    `masks` is a flat integer buffer that starts with the masks [H, W] of the N images, contiguous and in batch order.
    The result has its dtype, and is IGNORE_INDEX where a warped view lies outside its crop.
    """
    points, _ = map_cell_centers(renderer.compute_view_matrices(params), (renderer.size, renderer.size))
    view_params = torch.cat([params.view_params, params.view_params[: len(params.inverse_warps)]])
    top, left, crop_height, crop_width = view_params[..., None, None, layout.TOP : layout.WIDTH + 1].unbind(-1)
    _, height, width = params.descriptors[:, None, None].unbind(-1)
    x, y = (points[..., 0] + 1) * width / 2, (points[..., 1] + 1) * height / 2
    is_visible = (left <= x) & (x < left + crop_width) & (top <= y) & (y < top + crop_height)
    columns = (x + TIE_BREAK_OFFSET).clamp(left, left + crop_width - 1).long()
    rows = (y + TIE_BREAK_OFFSET).clamp(top, top + crop_height - 1).long()
    offsets = (height * width).cumsum(0) - height * width
    return masks[offsets + rows * width + columns].where(is_visible, IGNORE_INDEX)


def mix_masks(mixer: ViewMixer, masks: Tensor) -> Tensor:
    """Return the mixed views' masks [mixed views, N, S, S], given the unmixed `masks` [views, N, S, S].

    Each pixel has the class of the image with the larger weight there, which is exact for CutMix.
    """
    masks = masks[-len(mixer.boxes) :]
    _, targets = mixer(masks[:, :, None].float())
    return masks.where(targets.pixel_weights <= 0.5, masks[:, targets.partner_indices])
