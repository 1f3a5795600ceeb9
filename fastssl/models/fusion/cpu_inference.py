"""Redirects the costly operations of any float32 network on a CPU to fastssl's kernels, for inference."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fastssl.models.fusion.cpu_layers import is_winograd_faster, run_winograd_conv, supports_winograd_conv
from fastssl.models.fusion.int8_vit import fuse_vit_blocks
from fastssl.runtime.torch_internals import get_version
from fastssl_kernels.ops import int8_linear, transformer

# Below these sizes, the kernels save less than the time to load them.
MIN_FEATURE_COUNT = 256
MIN_HIDDEN_FEATURE_COUNT = 4 * MIN_FEATURE_COUNT  # so that a narrower network is not approximated at all
MIN_IMAGE_COUNT = 8
MIN_PATCH_SIZE = 8  # for smaller ones, a convolution is faster than a matrix product


def _is_float32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and not tensor.is_nested


def _embed_patches(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run a convolution whose stride is its kernel size as a matrix product."""
    patches = images.unfold(2, weight.shape[2], weight.shape[2]).unfold(3, weight.shape[3], weight.shape[3])
    return F.linear(patches.movedim(1, -1).flatten(3), weight.movedim(1, -1).flatten(1), bias).movedim(-1, 1)


def _run_conv2d(input: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: Any, **_: Any) -> Tensor | None:
    """`geometry` is complete only if it is positional, as in `nn.Conv2d`."""
    if not (_is_float32(input) and input.ndim == 4):
        return None
    if geometry == (weight.shape[2:], (0, 0), (1, 1), 1) and min(weight.shape[2:]) >= MIN_PATCH_SIZE:
        return _embed_patches(input, weight, bias)
    if not supports_winograd_conv(weight, geometry):
        return None
    stride = geometry[0][0]
    is_large = len(input) >= MIN_IMAGE_COUNT and is_winograd_faster(input, stride)
    return run_winograd_conv(input, weight, bias, stride) if is_large else None


def _run_attention(
    query: Tensor, key: Tensor, value: Tensor, *options: Any, scale: float | None = None, **named_options: Any
) -> Tensor | None:
    is_plain = not any(isinstance(option, Tensor) or option for option in (*options, *named_options.values()))
    if not (is_plain and _is_float32(query) and transformer.supports_attention(query, key, value)):
        return None
    is_wide = query.shape[1] * query.shape[3] >= MIN_FEATURE_COUNT
    return transformer.apply_attention(query, key, value, scale) if is_wide else None


def _run_gelu(input: Tensor, approximate: str = "none") -> Tensor | None:
    is_wide = input.ndim > 2 and input.is_contiguous() and input.shape[-1] >= MIN_HIDDEN_FEATURE_COUNT
    return transformer.apply_gelu(input) if _is_float32(input) and is_wide and approximate == "none" else None


class CpuInferenceMode(TorchFunctionMode):
    """Use it under `torch.no_grad`. Each replacement returns None for arguments that it does not support."""

    def __init__(self, uses_int8: bool) -> None:
        super().__init__()
        self.uses_int8 = uses_int8
        self.replacements: dict[Any, Any] = {torch.conv2d: _run_conv2d}
        if uses_int8:
            self.replacements |= {F.linear: self._run_linear, F.gelu: _run_gelu}
            self.replacements[F.scaled_dot_product_attention] = _run_attention
        self.int8_layers: dict[Tensor, tuple[int, int8_linear.Int8Linear]] = {}  # each with its weight's version

    def _get_int8_layer(self, weight: Tensor) -> int8_linear.Int8Linear | None:
        is_constant = isinstance(weight, nn.Parameter)  # a computed weight would be quantised in each call
        if not (is_constant and min(weight.shape) >= MIN_FEATURE_COUNT and int8_linear.supports_weight(weight)):
            return None
        if weight not in self.int8_layers or self.int8_layers[weight][0] != get_version(weight):
            self.int8_layers[weight] = get_version(weight), int8_linear.Int8Linear(weight)
        return self.int8_layers[weight][1]

    def _run_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """A layer on pooled features [N, D] is too small a part of the time to give up precision for."""
        layer = self._get_int8_layer(weight) if input.ndim > 2 and input.numel() and _is_float32(input) else None
        return layer(input, bias) if layer else None

    @contextmanager
    def apply_to(self, network: nn.Module, is_pooled: bool = False) -> Iterator[None]:
        """Enter this mode, and with int8 also `fuse_vit_blocks`."""
        with fuse_vit_blocks(network, self._get_int8_layer, is_pooled) if self.uses_int8 else nullcontext(), self:
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacement, kwargs = self.replacements.get(function), kwargs or {}
        is_plain = set(types) <= {Tensor}  # a tensor subclass may have its own implementation
        result = replacement(*args, **kwargs) if replacement and is_plain else None
        return function(*args, **kwargs) if result is None else result
