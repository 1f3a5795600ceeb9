"""Attention and GELU on a CPU at reduced precision, without gradients. Attention needs an x86 CPU with AVX2."""

import torch
from torch import Tensor

from fastssl_kernels.cpu.matmul import BLOCK_COLUMNS, CPU_FEATURES
from fastssl_kernels.cpu.quantized import attention, gelu


def supports_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_batched = query.ndim == 4 and key.shape == value.shape == (*query.shape[:2], key.shape[-2], query.shape[3])
    is_dense_float32 = all(
        tensor.is_cpu and tensor.dtype == torch.float32 and tensor.stride(-1) == 1 for tensor in (query, key, value)
    )
    return is_batched and is_dense_float32 and not query.shape[3] % BLOCK_COLUMNS and bool(CPU_FEATURES.get("avx2"))


def apply_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """Like `F.scaled_dot_product_attention` without a mask, for tensors [N, heads, tokens, D]."""
    if not supports_attention(query, key, value):
        raise ValueError(f"cannot attend from {query.dtype} {list(query.shape)} to {key.dtype} {list(key.shape)}")
    out = query.new_empty(query.transpose(1, 2).shape).transpose(1, 2)  # the caller concatenates the heads
    attention.compute_attention(query, key, value, query.shape[3] ** -0.5 if scale is None else float(scale), out)
    return out


def apply_gelu(x: Tensor) -> Tensor:
    """Like `F.gelu`, for a contiguous `x`."""
    y = torch.empty_like(x)
    gelu.compute_gelu(x.view(-1), y.view(-1))
    return y
