"""Captures a training step as one CUDA graph, and checks whether a network can be captured."""

import copy
import gc
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastssl.runtime import torch_internals
from fastssl.runtime.streams import get_stream
from fastssl_pipelines.utils.errors import get_first_line
from fastssl_pipelines.utils.terminal import logger

COPY_OPERATORS = (torch.ops.aten.copy_, torch_internals.TO_COPY)
TENSOR_CONSTRUCTORS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
# These read a status or a norm on the host, which their meta kernels do not show.
SYNCHRONIZING_OPERATORS = {
    f"linalg_{name}" for name in ("check_errors", "eig", "eigh", "eigvals", "lstsq", "matrix_exp", "pinv", "svd")
}
HOST_COPY_MESSAGE = "it copies from the host in its forward pass"
WARMUP_CALLS = 2  # compilation, autotuning and the optimiser's state allocation cannot be captured
_live_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


class _HostTensorCheckMode(TorchFunctionMode):
    """Rejects device tensors built from Python numbers: a host copy that the dispatcher does not show."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in TENSOR_CONSTRUCTORS and not result.is_cpu and not (args and isinstance(args[-1], Tensor)):
            raise RuntimeError(HOST_COPY_MESSAGE)
        return result


def find_call_blocker(function: Callable[[], object]) -> str | None:
    """Call `function`, which computes on the meta device, and return why it cannot be captured, or None."""

    def check_operator(operator: Any, tensors: list[Tensor]) -> None:
        if operator.overloadpacket.__name__.lstrip("_") in SYNCHRONIZING_OPERATORS:
            raise RuntimeError("it calls a function of torch.linalg that synchronises with the host")
        host_tensors = [tensor for tensor in tensors if tensor.is_cpu]
        if host_tensors and torch.Tag.nondeterministic_seeded in operator.tags:
            raise RuntimeError("it draws random numbers on the host")
        # A CPU scalar is passed as a kernel argument, so it needs no copy.
        is_copy = operator.overloadpacket in COPY_OPERATORS or any(tensor.ndim for tensor in host_tensors)
        if host_tensors and is_copy and len(host_tensors) < len(tensors):
            raise RuntimeError(HOST_COPY_MESSAGE)

    try:
        trace_mode = torch_internals.OperatorTraceMode(check_operator)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), trace_mode, _HostTensorCheckMode():
            function()
    except Exception as error:  # torch also raises on reading a value, and on data-dependent shapes
        return get_first_line(error)
    return None


def find_capture_blocker(network: nn.Module, image_sizes: Iterable[int], in_channels: int = 3) -> str | None:
    """Return why `network` cannot be captured, or None. It runs on the meta device, once for each image size."""
    try:
        meta_network = copy.deepcopy(network).to("meta")
    except Exception as error:
        return get_first_line(error)
    batches = [torch.empty(2, in_channels, size, size, device="meta") for size in image_sizes]
    return find_call_blocker(lambda: [meta_network(images) for images in batches])


def release_graphs() -> None:
    """Destroy every captured graph. NCCL cannot close a communicator while a graph holds one of its collectives."""
    for graph in _live_graphs:
        graph.reset()


class CudaGraphRunner[Result]:
    """Calls `function` eagerly `WARMUP_CALLS` times, then captures it as a CUDA graph and replays that.

    Each call does the work exactly once. `function` must read its inputs from static tensors. If the capture fails,
    all later calls are eager.
    """

    def __init__(self, function: Callable[[], Result]) -> None:
        self.function = function
        self.call_count = 0
        self.stream = get_stream(torch.cuda.current_device(), 0)
        self.graph = torch.cuda.CUDAGraph()
        self.is_captured = False
        _live_graphs.add(self.graph)

    def _capture_graph(self) -> None:
        """A capture launches no kernel, so a failed one leaves the values of all tensors unchanged."""
        gc.collect()  # collecting a previous run's graph during the capture would invalidate it
        # Other code may free cuBLAS's workspaces at any time. Clearing them moves them to the graph's pool.
        torch_internals.clear_cublas_workspaces()
        # Thread-local, because a loader's threads keep pinning memory during the capture.
        capture = torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local")
        try:
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                capture,
            ):  # a failed capture does not restore the stream
                self.result = self.function()
            self.is_captured = True
        except Exception as error:
            reason = get_first_line(error.__context__ or error)  # ending an invalidated capture raises a second error
            logger.warning(f"Capturing a CUDA graph failed, so training runs without one: {reason}")
            torch_internals.clear_cublas_workspaces()
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            generator.graphsafe_set_state(generator.clone_state())  # the previous state remains in capture mode

    def __call__(self) -> Result:
        self.call_count += 1
        if self.call_count <= WARMUP_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.result = self.function()
            torch.cuda.current_stream().wait_stream(self.stream)
            return self.result
        if self.call_count == WARMUP_CALLS + 1:
            self._capture_graph()
        if not self.is_captured:
            return self.function()
        self.graph.replay()
        return self.result
