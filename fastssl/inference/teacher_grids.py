"""Compresses a teacher's feature maps to int8 grids of principal components, 16 KiB for each image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastssl.runtime import hardware

MAX_GRID_SIZE = 16
MAX_GRID_DIM = 64
INT8_MAX = 127


def get_grid_shape(feature_map_shape: Sequence[int]) -> tuple[int, int, int]:
    """Return the (height, width, channels) of the grid that stores a feature map [C, H, W]."""
    channel_count, height, width = feature_map_shape
    return min(height, MAX_GRID_SIZE), min(width, MAX_GRID_SIZE), min(channel_count, MAX_GRID_DIM)


def resize_to_grids(feature_maps: Sequence[Tensor], grid_shape: Sequence[int]) -> Tensor:
    """Resample feature maps [C, H, W] of any shapes to [N, grid height, grid width, C]."""
    grids = [F.interpolate(fmap[None], grid_shape[:2], mode="bilinear", antialias=True) for fmap in feature_maps]
    return torch.cat(grids).movedim(1, -1)


def fit_projection(grids: Tensor, component_count: int) -> np.ndarray:
    """Return float32 [1 + component_count, C]: the mean of `grids` [..., C], then their principal axes."""
    features = grids.flatten(0, -2)
    mean = features.mean(0)
    centered = features - mean
    with hardware.use_single_thread():
        axes = torch.linalg.eigh((centered.T @ centered).double().cpu())[1].T.flip(0)[:component_count]
    # An eigenvector's sign is arbitrary, and a run must get the same targets from a recomputed cache.
    signs = axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()
    return torch.cat([mean[None].cpu(), (axes * signs).float()]).numpy()


def compress_grids(grids: Tensor, projection: np.ndarray) -> np.ndarray:
    """Project `grids` [..., C] on the principal axes, and quantise each position as a unit vector."""
    mean, axes = torch.tensor(projection, device=grids.device).tensor_split([1])
    return (F.normalize((grids - mean) @ axes.T, dim=-1) * INT8_MAX).round().to(torch.int8).cpu().numpy()
