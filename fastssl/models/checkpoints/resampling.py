"""Resamples position tables. Each function is linear in the table, so it also applies to a difference of tables."""

import re
from math import isqrt

import torch
from torch import Tensor

from fastssl.runtime.lazy_imports import timm

TABLE_PATTERN = re.compile(r"\b(pos_embed|pos_embedding|position_embeddings|relative_position_bias_table)$")


def count_prefix_tokens(row_count: int) -> int:
    """Return the number of rows beyond the largest square grid: those of class, distillation and register tokens."""
    return row_count - isqrt(row_count) ** 2


def can_resample(name: str, shape: torch.Size, new_shape: torch.Size) -> bool:
    """Whether the two shapes are those of one position table for two square grids."""
    if not TABLE_PATTERN.search(name) or len(shape) != len(new_shape) or len(shape) not in (2, 3):
        return False
    have_equal_widths = (shape[:-2], shape[-1]) == (new_shape[:-2], new_shape[-1])
    is_supported = len(shape) == (2 if name.endswith("bias_table") else 3)
    return is_supported and have_equal_widths and count_prefix_tokens(shape[-2]) == count_prefix_tokens(new_shape[-2])


def resample_table(table: Tensor, new_shape: torch.Size) -> Tensor:
    """Resample an absolute table [1, tokens, D] or a relative table [offsets, heads]."""
    row_count = new_shape[-2]
    grid_size = isqrt(row_count)
    if table.ndim == 3:
        return timm.layers.resample_abs_pos_embed(
            table, [grid_size] * 2, num_prefix_tokens=count_prefix_tokens(row_count)
        )
    window_size = (grid_size + 1) // 2
    return timm.layers.resize_rel_pos_bias_table(table, (window_size, window_size), tuple(new_shape))
