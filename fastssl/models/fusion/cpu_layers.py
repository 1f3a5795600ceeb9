"""Faster replacements of convolution and pooling layers for channels-last inputs."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fastssl.models.fusion.graph_passes import find_module_calls
from fastssl.runtime import torch_internals
from fastssl_kernels.ops.max_pool import max_pool2x2
from fastssl_kernels.ops.winograd_conv import CHANNEL_MULTIPLE, STRIDES, winograd_conv3x3

MIN_PIXELS = {1: 512, 2: 8192}  # in a batch, by stride. With fewer, transforming the filters costs more than it saves.
MIN_SIZES = {1: 2, 2: 8}  # of an image: one tile


class WinogradConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return run_conv(self, x, self.weight, None)


def supports_winograd_conv(weight: Tensor, geometry: tuple) -> bool:
    """`geometry` is the stride, the padding, the dilation and the groups. With AMX, a direct convolution is faster."""
    is_3x3 = weight.shape[2:] == (3, 3) and geometry in [((stride, stride), (1, 1), (1, 1), 1) for stride in STRIDES]
    is_aligned = not any(channel_count % CHANNEL_MULTIPLE for channel_count in weight.shape[:2])
    return is_3x3 and is_aligned and weight.is_cpu and not torch_internals.has_cpu_amx()


def is_winograd_faster(x: Tensor, stride: int) -> bool:
    """At stride 2 it saves less than a direct convolution gains from bf16."""
    batch_size, _, height, width = x.shape
    is_large = min(height, width) >= MIN_SIZES[stride] and batch_size * height * width >= MIN_PIXELS[stride]
    return is_large and (stride == 1 or not torch.is_autocast_enabled("cpu"))


def run_winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    images = x.bfloat16() if torch.is_autocast_enabled("cpu") else x
    y = winograd_conv3x3(images.movedim(1, -1), weight.movedim(1, -1), stride)
    return (y if bias is None else y.add_(bias)).movedim(-1, 1)


def _get_geometry(conv: nn.Conv2d) -> tuple:
    return conv.stride, conv.padding, conv.dilation, conv.groups


def run_conv(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run `conv` with `weight` and `bias` instead of its parameters."""
    if isinstance(conv, WinogradConv2d) and is_winograd_faster(x, conv.stride[0]):
        return run_winograd_conv(x, weight, bias, conv.stride[0])
    return torch.conv2d(x, weight, bias, *_get_geometry(conv))


class ChannelsLastMaxPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return max_pool2x2(x.movedim(1, -1))[0].movedim(-1, 1)


class ChannelsLastGlobalAvgPool(nn.Module):
    """Avoids the channels-first gradient of `nn.AdaptiveAvgPool2d`, which is copied twice."""

    def forward(self, x: Tensor) -> Tensor:
        return (x.movedim(1, -1).sum((1, 2)) / (x.shape[2] * x.shape[3]))[:, :, None, None]


def _can_replace_conv(conv: nn.Conv2d) -> bool:
    is_plain = type(conv) is nn.Conv2d and conv.bias is None and conv.padding_mode == "zeros"
    return is_plain and supports_winograd_conv(conv.weight, _get_geometry(conv))


def replace_convolutions(root: nn.Module, graph: fx.Graph) -> int:
    convs = list(filter(_can_replace_conv, find_module_calls(root, graph, nn.Conv2d).values()))
    for conv in convs:
        conv.__class__ = WinogradConv2d
    return len(convs)


def replace_pooling(root: nn.Module, graph: fx.Graph) -> int:
    for layer in find_module_calls(root, graph, nn.MaxPool2d | nn.AdaptiveAvgPool2d).values():
        if type(layer) is nn.MaxPool2d and repr(layer) == repr(nn.MaxPool2d(2)):
            layer.__class__ = ChannelsLastMaxPool  # type: ignore[assignment]
        elif type(layer) is nn.AdaptiveAvgPool2d and layer.output_size == 1:
            layer.__class__ = ChannelsLastGlobalAvgPool  # type: ignore[assignment]
    return len(find_module_calls(root, graph, ChannelsLastMaxPool | ChannelsLastGlobalAvgPool))


def can_run_strided_conv(module: nn.Module) -> bool:
    """Return whether `module` may need `Fp32ConvFallback`. Any class outside `torch.nn` may."""
    if isinstance(module, nn.Conv2d):
        return max(module.stride) > 1
    return not type(module).__module__.startswith("torch.nn.")


def _run_conv2d(input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *args: Any, **kwargs: Any) -> Tensor:
    if min(input.shape[-2:]) >= (stride if isinstance(stride, int) else max(stride)):
        return torch.conv2d(input, weight, bias, stride, *args, **kwargs)
    with torch.autocast("cpu", enabled=False):
        return torch.conv2d(input.float(), weight.float(), bias, stride, *args, **kwargs).bfloat16()


class Fp32ConvFallback(TorchFunctionMode):
    """Runs a convolution in fp32 if its input is smaller than its stride.

    In bf16 on a CPU, torch 2.14 leaves part of that weight gradient uninitialised.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_run_conv2d if function is torch.conv2d else function)(*args, **(kwargs or {}))
