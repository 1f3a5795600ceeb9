"""Graph rewrites that fold the running statistics of a BatchNorm into the convolution before it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastssl.models.fusion.cpu_layers import WinogradConv2d, run_conv
from fastssl.models.fusion.graph_passes import absorb_add_relu, is_frozen_cpu_norm, iter_conv_norm_pairs
from fastssl.runtime.torch_internals import BatchNorm

CUDNN_CHANNEL_MULTIPLE = 8  # cuDNN's fused convolutions run on tensor cores, which need this alignment


def apply_folded_conv(conv: Any, norm: Any, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """Run `conv` with the running statistics of `norm` folded into its weight and bias, so `x` is read once."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    x, weight = x.to(dtype), conv.weight * scale[:, None, None, None]
    bias = torch.addcmul(norm.bias, norm.running_mean, scale, value=-1).to(dtype)
    # The two cuDNN operators have no shape functions, which the compiler needs.
    if relu and x.is_cuda and not weight.shape[1] % CUDNN_CHANNEL_MULTIPLE and not torch.compiler.is_compiling():
        geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight.to(dtype), bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, weight.to(dtype), residual.to(dtype), 1, bias, *geometry)
    y = run_conv(conv, x, weight, bias)
    if residual is not None:
        y += residual
    if relu:
        y.relu_()
    return norm.act(norm.drop(y)) if hasattr(norm, "act") else y


def _fold_pairs(graph: fx.Graph, pairs: Iterable[tuple[Any, Any, Any, Any]]) -> dict[fx.Node, nn.Module]:
    """Replace each convolution and its norm by one call, and return the norm of each new node."""
    folded = {}
    for conv_node, conv, norm_node, norm in pairs:
        if norm.track_running_stats and norm.affine and not isinstance(conv.padding, str):
            with graph.inserting_before(norm_node):
                arguments = (graph.get_attr(conv_node.target), graph.get_attr(norm_node.target), *conv_node.args)
                node = graph.call_function(apply_folded_conv, arguments, norm_node.kwargs)
            norm_node.replace_all_uses_with(node)
            graph.erase_node(norm_node)
            graph.erase_node(conv_node)
            folded[node] = norm
    return folded


def fold_conv_norm(root: nn.Module, graph: fx.Graph) -> int:
    """Fold BatchNorm layers for inference. This changes the result: they use running statistics."""
    return len(_fold_pairs(graph, iter_conv_norm_pairs(root, graph)))


def fold_frozen_norms(root: nn.Module, graph: fx.Graph) -> int:
    """Fold the layers that already use running statistics. The convolutions remain trainable."""
    pairs = iter_conv_norm_pairs(root, graph, BatchNorm, (nn.Conv2d, WinogradConv2d))
    folded = _fold_pairs(graph, (pair for pair in pairs if is_frozen_cpu_norm(pair[3])))
    absorb_add_relu(root, graph, [node for node, norm in folded.items() if not hasattr(norm, "act")])
    return len(folded)
