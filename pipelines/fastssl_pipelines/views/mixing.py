"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), both as blending a box of a partner's view into a view."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from fastssl_kernels.cpu.jit import compile_parallel
from fastssl_pipelines.views.renderer import pin_if_cuda
from fastssl_pipelines.views.rng import MIN_PARALLEL_IMAGE_COUNT, MIX_STREAM, derive_key, sample_uniform

BOX_COLUMN_COUNT = 5  # top, left, bottom, right, opacity


class MixTargets(NamedTuple):
    partner_weights: Tensor  # [views, N]: the partner's fraction of each view, 0 for an unmixed view
    partner_indices: Tensor  # [N]
    pixel_weights: Tensor  # [mixed views, N, S, S]: the partner's weight in each pixel

    def mix_targets(self, targets: Tensor) -> Tensor:
        """Mix `targets` [views or 1, N, D] with the same weights as the views."""
        return targets.lerp(targets[:, self.partner_indices], self.partner_weights[..., None])

    def mix_dense_targets(self, targets: Tensor) -> Tensor:
        """Mix the mixed views' `targets` [mixed views, N, H, W, D], each with the mean weight of its cell's pixels."""
        weights = torch.nn.functional.adaptive_avg_pool2d(self.pixel_weights, (targets.size(2), targets.size(3)))
        return targets.lerp(targets[:, self.partner_indices], weights[..., None])


@compile_parallel
def _sample_boxes_kernel(seed: int, step: int, sample_offset: int, size: int, is_cutmix: bool, out: np.ndarray) -> None:
    for index in prange(out.shape[1]):
        for view in range(len(out)):
            key = derive_key(seed, step, sample_offset + np.int64(index), MIX_STREAM + view)
            weight = sample_uniform(key, 0, 0.0, 1.0)
            box_size = round(size * math.sqrt(weight)) if is_cutmix else size
            top = int(sample_uniform(key, 1, 0.0, size - box_size + 1.0))
            left = int(sample_uniform(key, 2, 0.0, size - box_size + 1.0))
            box = out[view, index]
            box[0], box[1], box[2], box[3] = top, left, top + box_size, left + box_size
            box[4] = 1.0 if is_cutmix else weight


class ViewMixer:
    """Mixes the last `mixed_view_count` views of each image, by `kind` "mixup" or "cutmix".

    Images 2i and 2i + 1 are partners, so ranks with even batch sizes mix the same pairs as a single process.
    """

    def __init__(self, kind: str, mixed_view_count: int, device: torch.device) -> None:
        self.is_cutmix = kind == "cutmix"
        self.boxes = torch.empty(mixed_view_count, 0, BOX_COLUMN_COUNT, device=device)

    def sample_params(self, seed: int, step: int, image_count: int, size: int, sample_offset: int = 0) -> None:
        boxes = np.empty((len(self.boxes), image_count, BOX_COLUMN_COUNT), np.float32)
        single_thread = image_count < MIN_PARALLEL_IMAGE_COUNT
        _sample_boxes_kernel(seed, step, sample_offset, size, self.is_cutmix, boxes, single_thread=single_thread)
        if self.boxes.shape != boxes.shape:
            self.boxes = self.boxes.new_empty(boxes.shape)
        self.boxes.copy_(pin_if_cuda(torch.from_numpy(boxes), self.boxes.device), non_blocking=True)

    def __call__(self, views: Tensor) -> tuple[Tensor, MixTargets]:
        """Return the mixed views [mixed views, N, C, S, S] of the unmixed `views` [views, N, C, S, S]."""
        image_count, unmixed_count = views.shape[1], len(views) - len(self.boxes)
        # The last image of an odd batch is its own partner.
        partners = (torch.arange(image_count, device=views.device) ^ 1).clamp_max(image_count - 1)
        top, left, bottom, right, opacity = self.boxes[..., None].unbind(2)
        positions = torch.arange(views.shape[-1], device=views.device)
        rows, columns = (top <= positions) & (positions < bottom), (left <= positions) & (positions < right)
        weights = (opacity * rows)[..., :, None] * columns[..., None, :]
        pixels = views[unmixed_count:].movedim(2, -1)  # memory order
        mixed = pixels.lerp(pixels[:, partners], weights[..., None].to(pixels.dtype)).movedim(-1, 2)
        view_weights = torch.nn.functional.pad(weights.mean((2, 3)), (0, 0, unmixed_count, 0))
        return mixed, MixTargets(view_weights, partners, weights)
