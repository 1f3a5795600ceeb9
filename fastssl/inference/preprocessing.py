"""The evaluation transform: the unaugmented inputs of a frozen backbone.

An image is split along its longer edge into floor(aspect ratio) windows, which are resized to the square input, so
no pixel is cropped. A pretrained model uses timm's transform for square images, and for all in crop mode "border".
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastssl.runtime.lazy_imports import timm
from fastssl.runtime.lazy_imports import vision_transforms as TF
from fastssl_pipelines.decoding.intensity import IntensityBounds
from fastssl_pipelines.views.parameters import compute_center_boxes, compute_window_boxes
from fastssl_pipelines.views.renderer import Batch, Renderer


class Resizing(NamedTuple):
    """The evaluation transform of a pretrained model, as in timm's `pretrained_cfg`."""

    crop_pct: float
    crop_mode: str
    interpolation: str


class Preprocessing(NamedTuple):
    """Its `repr` is part of the model hash in runs and embeddings files, so no field may be added or renamed."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resizing: Resizing | None = None  # None for a run or a module
    levels: IntensityBounds | None = None  # the values of high-bit-depth images that map to 0 and 255

    def remove_crop(self) -> "Preprocessing":
        """Return the preprocessing that neither crops nor pads any image, which is `self` for most models."""
        resizing = self.resizing
        if resizing is None or (resizing.crop_pct == 1 and resizing.crop_mode != "border"):
            return self
        return self._replace(resizing=resizing._replace(crop_pct=1.0, crop_mode="squash"))


class EvalTransform:
    def __init__(
        self, preprocessing: Preprocessing, device: torch.device, dtype: torch.dtype, center_crop: bool = False
    ) -> None:
        """`center_crop` replaces the windows with one centre crop, to match features stored by format 2 or earlier."""
        self.preprocessing = preprocessing
        self.device = device
        self.center_crop = center_crop
        self.is_cropping = center_crop or preprocessing.remove_crop() != preprocessing
        self.renderer = Renderer(preprocessing.size, preprocessing.mean, preprocessing.std, device, dtype)

    def _compute_boxes(self, descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        resizing = self.preprocessing.resizing
        if not self.center_crop and not (resizing and resizing.crop_mode == "border"):
            return compute_window_boxes(descriptors)
        full_boxes = np.pad(descriptors[:, 1:], ((0, 0), (2, 0)))
        return np.ones(len(descriptors), np.int64), full_boxes if resizing else compute_center_boxes(descriptors)

    def _resize_windows(self, windows: Tensor, resizing: Resizing, is_square_image: bool) -> Tensor:
        size, mean, *_ = self.preprocessing
        scaled_size = int(size / resizing.crop_pct)
        interpolation = TF.InterpolationMode("bilinear" if resizing.interpolation == "bilinear" else "bicubic")
        if is_square_image or self.center_crop:
            shape = [scaled_size] * (2 if resizing.crop_mode == "squash" else 1)
            return TF.center_crop(TF.resize(windows, shape, interpolation), [size, size])
        if resizing.crop_mode != "border":
            return TF.resize(windows, [size, size], interpolation)
        ratio = max(windows.shape[2:]) / scaled_size
        resized = TF.resize(windows, [max(1, round(edge / ratio)) for edge in windows.shape[2:]], interpolation)
        channels = zip(resized.split(1, 1), mean, strict=True)
        return torch.cat(
            [timm.data.transforms.center_crop_or_pad(channel, size, round(255 * fill)) for channel, fill in channels], 1
        )

    def _render_windows(self, batch: Batch, boxes: np.ndarray) -> Tensor:
        _, mean, std, resizing, _ = self.preprocessing
        if resizing is None:
            return self.renderer.render_crops(batch, boxes)
        views = []
        # Consecutive rows of one shape and box are consecutive images, so they are resized in one call.
        for key, rows in groupby(np.hstack([batch.descriptors, boxes]).tolist(), lambda row: row[1:]):
            height, width, top, left, box_height, box_width = key
            offsets = [row[0] for row in rows]
            images = batch.pixels[offsets[0] : offsets[-1] + height * width * 3].view(-1, height, width, 3)
            windows = images[:, top : top + box_height, left : left + box_width].contiguous().movedim(3, 1)
            views.append(self._resize_windows(windows, resizing, height == width))
        normalized = TF.normalize(torch.cat(views) / 255, list(mean), list(std))
        return normalized.contiguous(memory_format=torch.channels_last)

    def __call__(self, batch: Batch, max_windows: int) -> tuple[np.ndarray, Iterator[Tensor]]:
        """Return each image's window count, and the normalised windows in chunks [at most `max_windows`, C, S, S].

        The images must be contiguous in the pixel buffer of `batch`.
        """
        window_counts, boxes = self._compute_boxes(batch.descriptors)
        pixels = batch.pixels.to(self.device, non_blocking=True)
        descriptors = np.repeat(batch.descriptors, window_counts, 0)
        chunks = np.array_split(np.arange(len(boxes)), -(-len(boxes) // max_windows))
        return window_counts, (
            self._render_windows(Batch(pixels, descriptors[chunk]), boxes[chunk]) for chunk in chunks
        )
