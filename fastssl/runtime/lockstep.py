"""Runs several forward passes layer by layer, so that one collective carries the BatchNorm statistics of all.

NCCL starts collectives in the order in which the host issued them. If whole passes are issued one after another, the
first layer of each therefore waits for the last layer of the previous one, whatever their streams. A communicator for
each stream does not avoid that: it is free of deadlocks only with NCCL_LAUNCH_ORDER_IMPLICIT, which imposes the same
order. So each pass is a coroutine instead, which is suspended whenever it needs the other ranks' statistics.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from fastssl.runtime.streams import fork_streams
from fastssl_kernels.ops.batch_norm import gather_rank_stats, stats_gatherer


@cache
def _get_executor(index: int) -> ThreadPoolExecutor:
    """A pass keeps its thread, since cuDNN's handles and benchmark results are thread-local."""
    return ThreadPoolExecutor(1, f"forward-pass-{index}")


class _ForwardPass:
    """A coroutine in its own thread, which has its own autocast state. It runs only during `resume_task`."""

    def __init__(self, index: int, task: Callable[[], Any], stream: torch.cuda.Stream | None) -> None:
        self.stream = stream
        self.stats: Tensor | None = None  # the statistics that it is suspended on
        self.is_finished = False
        self._responses = SimpleQueue[Tensor | CancelledError | None]()
        self._requests = SimpleQueue[Tensor | None]()
        self.future = _get_executor(index).submit(self._run_task, task)

    def _wait_for_response(self) -> Any:
        if isinstance(response := self._responses.get(), CancelledError):
            raise response
        return response

    def _request_gather(self, stats: Tensor) -> Tensor:
        self._requests.put(stats)
        return self._wait_for_response()

    def _run_task(self, task: Callable[[], Any]) -> Any:
        token = stats_gatherer.set(self._request_gather)
        try:
            self._wait_for_response()
            if self.stream:
                torch.cuda.set_device(self.stream.device)
                torch.cuda.set_stream(self.stream)
            return task()
        finally:
            stats_gatherer.reset(token)
            self._requests.put(None)

    def resume_task(self, gathered_stats: Tensor | None) -> None:
        """Run until the next request for statistics or the end. An exception of the task is raised here."""
        self._responses.put(gathered_stats)
        self.stats = self._requests.get()
        if self.stats is None:
            self.is_finished = True
            self.future.result()

    def cancel_task(self) -> None:
        self._responses.put(CancelledError())


def run_in_lockstep(device: torch.device, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Like `run_on_streams`, for forward passes with synchronised BatchNorm. The first runs in the calling thread."""
    gathered_tensors: list[Tensor] = []  # other streams read these, so they must live until the streams are joined

    def gather_round(first_stats: Tensor | None) -> Tensor | None:
        """Gather `first_stats` and the statistics of each suspended pass on the main stream, and resume the passes."""
        suspended = [forward_pass for forward_pass in passes if not forward_pass.is_finished]
        requests = [*(forward_pass.stats for forward_pass in suspended), first_stats]
        tensors = [tensor for tensor in requests if tensor is not None]
        streams = [forward_pass.stream for forward_pass in suspended if forward_pass.stream]
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        gathered_tensors.append(gathered := gather_rank_stats(torch.cat([tensor.flatten() for tensor in tensors])))
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        parts = gathered.split([tensor.numel() for tensor in tensors], 1)
        results = [part.unflatten(1, tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
        for forward_pass, result in zip(suspended, results, strict=False):
            forward_pass.resume_task(result)
        return None if first_stats is None else results[-1]

    with fork_streams(device, len(tasks) - 1) as side_streams:
        passes = [_ForwardPass(index, *pair) for index, pair in enumerate(zip(tasks[1:], side_streams, strict=True))]
        token = stats_gatherer.set(gather_round)  # type: ignore[arg-type]
        try:
            for forward_pass in passes:
                forward_pass.resume_task(None)
            first_result = tasks[0]()
            while not all(forward_pass.is_finished for forward_pass in passes):
                gather_round(None)
        finally:
            stats_gatherer.reset(token)
            for forward_pass in passes:
                forward_pass.cancel_task()
    return [first_result, *(forward_pass.future.result() for forward_pass in passes)]
