"""Graph rewrites that merge the layers around a BatchNorm into it. Each returns its number of matches."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx, nn

from fastssl.models.dense_features import DenseBackbone, MultiStagePooling
from fastssl.models.split_batch_norm import SplitBatchNorm, has_standard_forward
from fastssl.runtime.torch_internals import BatchNorm, has_hooks

# Tracing freezes Python-level decisions, such as a random branch. These libraries are written to be traced.
TRACEABLE_LIBRARIES = ("torch", "torchvision", "timm")
STEM_POOL = repr(nn.MaxPool2d(3, 2, 1))


def is_frozen_cpu_norm(module: nn.Module) -> bool:
    """Whether `module` is a standard BatchNorm on the CPU that applies its running statistics."""
    if not isinstance(module, BatchNorm) or not has_standard_forward(type(module)):
        return False
    return not (module.training or has_hooks(module)) and module.running_var is not None and module.running_var.is_cpu


class BatchNormTracer(fx.Tracer):
    """Traces into only the modules that contain a BatchNorm that can be fused."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        while isinstance(module, DenseBackbone | MultiStagePooling):
            module = module.backbone
        is_traceable = type(module).__module__.partition(".")[0] in TRACEABLE_LIBRARIES and not has_hooks(module)
        has_norm = any(isinstance(child, SplitBatchNorm) or is_frozen_cpu_norm(child) for child in module.modules())
        return isinstance(module, BatchNorm) or not (is_traceable and has_norm)


def find_module_calls(root: nn.Module, graph: fx.Graph, module_class: Any) -> dict[Any, Any]:
    """Map each node that calls an instance of `module_class` to that module, in execution order."""
    modules = {node: root.get_submodule(node.target) for node in graph.find_nodes(op="call_module")}
    return {node: module for node, module in modules.items() if isinstance(module, module_class)}


def _get_only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _absorb_user(node: fx.Node, user: fx.Node, keyword: str, value: Any) -> None:
    """Replace `user` by `node`, which does its work when called with `keyword=value`."""
    user.prepend(node)
    user.replace_all_uses_with(node)
    user.graph.erase_node(user)
    node.update_kwarg(keyword, value)


def absorb_add_relu(root: nn.Module, graph: fx.Graph, nodes: Iterable[fx.Node]) -> None:
    """Pass a following addition and ReLU to each of `nodes`, as the keywords `residual` and `relu`."""
    for node in find_module_calls(root, graph, nn.Identity):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    relus = find_module_calls(root, graph, nn.ReLU)
    for node in nodes:
        if (user := _get_only_user(node)) and user.target is operator.add and len(user.all_input_nodes) == 2:
            (residual,) = set(user.all_input_nodes) - {node}
            _absorb_user(node, user, "residual", residual)
        if (user := _get_only_user(node)) in relus:
            _absorb_user(node, user, "relu", True)


def fuse_norm_add_relu(root: nn.Module, graph: fx.Graph) -> int:
    norms = [node for node, norm in find_module_calls(root, graph, SplitBatchNorm).items() if not norm.has_activation]
    absorb_add_relu(root, graph, norms)
    return sum(bool(node.kwargs) for node in norms)


def fuse_stem_pool(root: nn.Module, graph: fx.Graph) -> int:
    pools = [node for node, pool in find_module_calls(root, graph, nn.MaxPool2d).items() if repr(pool) == STEM_POOL]
    norms = find_module_calls(root, graph, SplitBatchNorm)
    matches = [node for node in norms if node.kwargs == {"relu": True} and _get_only_user(node) in pools]
    for node in matches:
        _absorb_user(node, _get_only_user(node), "pool", True)
    return len(matches)


def iter_conv_norm_pairs(
    root: nn.Module, graph: fx.Graph, norm_class: type = SplitBatchNorm, conv_classes: tuple[type, ...] = (nn.Conv2d,)
) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Yield (node, module) of each plain convolution, and of the BatchNorm that is its only user."""
    norms = find_module_calls(root, graph, norm_class)
    for node, conv in find_module_calls(root, graph, nn.Conv2d).items():
        is_plain = type(conv) in conv_classes and conv.bias is None and conv.padding_mode == "zeros"
        if is_plain and not has_hooks(conv) and (user := _get_only_user(node)) in norms and user.args[0] is node:
            yield node, conv, user, norms[user]


def fuse_pointwise_conv(root: nn.Module, graph: fx.Graph) -> int:
    match_count = 0
    for conv_node, conv, norm_node, _ in iter_conv_norm_pairs(root, graph):
        if conv.kernel_size == conv.stride == (1, 1) and conv.padding == (0, 0) and conv.groups == 1:
            with graph.inserting_before(norm_node):
                norm_node.update_kwarg("conv_weight", graph.get_attr(f"{conv_node.target}.weight"))
            norm_node.update_arg(0, conv_node.args[0])
            graph.erase_node(conv_node)
            match_count += 1
    return match_count
