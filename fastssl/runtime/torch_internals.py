"""All uses of torch's private API, so that a new torch release can break only this file."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

BatchNorm = _BatchNorm
disable_compile = torch._disable_dynamo  # unlike `torch.compiler.disable`, it imports the compiler on the first call
TO_COPY = torch.ops.aten._to_copy
# The globals by which `torch.save` has referred to tensors.
PICKLED_TENSOR_CONSTRUCTORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
PICKLED_PARAMETER_CONSTRUCTORS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",  # before torch 0.4.1
)
PICKLED_SUBCLASS_CONSTRUCTOR = "torch._tensor._rebuild_from_type_v2"  # also for a tensor with attributes


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def multiply_tensors(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def compute_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


def get_version(tensor: Tensor) -> int:
    """Return a counter of the in-place changes to `tensor`. torch keeps none for a tensor from inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def has_cpu_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_cpu_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def run_onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def run_scaled_matmul(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply two FP8 matrices, with a bf16 result."""
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=torch.bfloat16)


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def abort_process_group() -> None:
    torch.distributed.distributed_c10d._abort_process_group()


def block_gpu_stream(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def raise_recompile_limit() -> None:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit


def suppress_compile_errors(report_error: Callable[[BaseException], None]) -> None:
    """Run each function that fails to compile eagerly, and call `report_error` instead of logging a traceback."""
    import torch._functorch.config

    def filter_record(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info and record.levelno == logging.WARNING else None
        if error:
            report_error(getattr(error, "inner_exception", error))
        return not error

    torch._dynamo.config.suppress_errors = True
    torch._functorch.config.force_non_lazy_backward_lowering = True  # or its errors would be raised by `backward`
    logging.getLogger("torch._dynamo.convert_frame").filters = [filter_record]


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def clone_module_tree[Network: nn.Module](module: Network) -> Network:
    """Return new modules that share the parameters and buffers, so their classes and modes can change independently."""
    copy = object.__new__(type(module))
    copy.__dict__.update(module.__dict__)
    copy._parameters = dict(module._parameters)
    copy._modules = {key: None if child is None else clone_module_tree(child) for key, child in module._modules.items()}
    return copy


def map_tensors[Tree](function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Return a copy of the nested tuples, lists and dicts `tree`, with `function` applied to each tensor."""
    return tree_map_only(Tensor, function, tree)


class OperatorTraceMode(TorchDispatchMode):
    """Calls `callback` with each dispatched operator and all of its input and output tensors."""

    def __init__(self, callback: Callable[[Any, list[Tensor]], None]) -> None:
        super().__init__()
        self.callback = callback

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.callback(operator, [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)])
        return result


class OperatorRecorder(TorchDispatchMode):
    """Appends each dispatched operator to `calls`, with its flattened arguments and results."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, list[Any], list[Any]]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, tree_leaves((args, kwargs)), tree_leaves(result)))
        return result
