"""Process-group setup under torchrun, and the collectives that training and inference use."""

import math
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
from torch import Tensor, distributed

from fastssl.runtime import torch_internals
from fastssl.runtime.cuda_graph import release_graphs
from fastssl_pipelines.utils.cache_paths import compute_short_hash
from fastssl_pipelines.utils.errors import StorageError, UsageError
from fastssl_pipelines.utils.rank_pool import open_rank_pool, serve_rank_pool
from fastssl_pipelines.utils.terminal import console

PROCESS_GROUP_TIMEOUT = timedelta(hours=24)  # rank 0 may be preparing data; a dead rank is detected at once


@torch.library.custom_op("fastssl::gather", mutates_args=())
def _all_gather(local: Tensor, world_size: int) -> Tensor:
    gathered = local.new_empty(world_size, *local.shape)
    distributed.all_gather_into_tensor(gathered.flatten(0, 1), local.contiguous())  # gloo only concatenates
    return gathered.transpose(0, 1).contiguous().flatten(1, 2)


@torch.library.custom_op("fastssl::gather_backward", mutates_args=())
def _all_gather_backward(grad: Tensor, world_size: int) -> Tensor:
    grad = grad.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(grad)
    return grad.chunk(world_size, 1)[distributed.get_rank()].clone(memory_format=torch.contiguous_format)


_all_gather.register_fake(lambda x, size: x.new_empty(x.shape[0], x.shape[1] * size, x.shape[2]))
_all_gather_backward.register_fake(lambda x, size: x.new_empty(x.shape[0], x.shape[1] // size, x.shape[2]))
_all_gather.register_autograd(
    lambda ctx, grad: (_all_gather_backward(grad, ctx.world_size), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "world_size", inputs[1]),
)


def unpack_tensors(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    torch_internals.copy_tensors(tensors, [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)])


def _call_task[Result](task: Callable[[], Result]) -> Result | Exception:
    """Return an expected error instead of raising it, so that all ranks can raise it."""
    try:
        return task()
    except (UsageError, StorageError, OSError) as error:
        return error


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_partition(self, count: int, rank: int | None = None) -> range:
        """Return the part of `range(count)` that belongs to `rank`, by default this one. Rank 0's is never empty."""
        rank = self.rank if rank is None else rank
        return range(-(-count * rank // self.world_size), -(-count * (rank + 1) // self.world_size))

    def all_gather_lists(self, tensors: list[Tensor], device: torch.device) -> list[list[Tensor]]:
        """Return the float32 `tensors` of each rank. Their number and shapes may differ between the ranks."""
        if self.world_size == 1:
            return [tensors]
        shape_lists = self.run_on_all_ranks(lambda: [tensor.shape for tensor in tensors])
        size_lists = [list(map(math.prod, shapes)) for shapes in shape_lists]
        length = max(map(sum, size_lists))
        padding = torch.zeros(length - sum(size_lists[self.rank]), device=device)
        gathered = _all_gather(torch.cat([*map(torch.flatten, tensors), padding])[None, None], self.world_size)[0]
        return [
            [part.view(shape) for part, shape in zip(row[: sum(sizes)].split(sizes), shapes, strict=True)]
            for row, sizes, shapes in zip(gathered, size_lists, shape_lists, strict=True)
        ]

    def all_gather(self, local: Tensor) -> Tensor:
        """Concatenate all ranks' `local` [views, N, D] along N. Each rank receives the sum of its part's gradients."""
        return _all_gather(local, self.world_size) if self.world_size > 1 else local

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one all-reduce."""
        if self.world_size > 1:
            flat = self.pack_for_mean(tensors)
            distributed.all_reduce(flat)
            unpack_tensors(flat, tensors)

    def pack_for_mean(self, tensors: Sequence[Tensor]) -> Tensor:
        """Flatten `tensors` into one vector, divided by the world size so that the sum over ranks is the mean."""
        return torch.cat([tensor.flatten() for tensor in tensors]).div_(self.world_size)

    def all_reduce_max(self, *values: int) -> Sequence[int]:
        """Return each value's maximum over the ranks, through the CPU backend to avoid a device synchronisation."""
        if self.world_size == 1:
            return values
        tensor = torch.tensor(values)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()

    def run_on_main_process[Result](self, task: Callable[[], Result]) -> Result:
        """Run `task` on rank 0 only, and broadcast its result, or its UsageError, StorageError or OSError."""
        return self.run_on_rank(0, task)

    def run_with_rank_pool[Result](self, task: Callable[[], Result]) -> Result:
        """As `run_on_main_process`, but the other ranks take their parts of any data that `task` prepares."""
        if self.world_size == 1:
            return task()
        result: Any = None
        if self.is_main_process:
            with open_rank_pool(self.world_size):
                result = _call_task(task)
        else:
            serve_rank_pool()
        return self.run_on_main_process(lambda: result)  # which raises a result that is an exception

    def run_on_rank[Result](self, rank: int, task: Callable[[], Result]) -> Result:
        if self.world_size == 1:
            return task()
        payload: list[Any] = [_call_task(task) if self.rank == rank else None]
        distributed.broadcast_object_list(payload, rank, device=torch.device("cpu"))
        if isinstance(payload[0], Exception):
            raise payload[0]
        return payload[0]

    def run_on_all_ranks[Result](self, task: Callable[[], Result]) -> list[Result]:
        """Return the result of each rank, or raise the first rank's error of those that `run_on_rank` broadcasts."""
        if self.world_size == 1:
            return [task()]
        results: list[Any] = [None] * self.world_size
        distributed.all_gather_object(results, _call_task(task))
        if error := next((result for result in results if isinstance(result, Exception)), None):
            raise error
        return results

    def send_to_main_process[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """On rank 0, yield the `items` of the other ranks in rank order, one at a time. All must exhaust the result."""
        if not self.is_main_process:
            for item in chain(items, [None]):
                distributed.send_object_list([item], 0, device=torch.device("cpu"))
            return
        for rank in range(1, self.world_size):
            while True:
                payload: list[Any] = [None]
                distributed.recv_object_list(payload, rank, device=torch.device("cpu"))
                if payload[0] is None:
                    break
                yield payload[0]


SINGLE_PROCESS = DistributedContext()


def is_distributed_launch() -> bool:
    return "MASTER_ADDR" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _get_attempt_id(store: distributed.Store, rank: int, world_size: int) -> str:
    """Return an ID that all live ranks agree on and that no previous attempt used.

    torchrun's store keeps dead ranks' addresses across restarts, and its restart count differs between nodes.
    Each rank therefore requests the ID under a fresh token, which no stale response matches.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"fastssl/request/{rank}", token)
        attempt_id = store.get(f"fastssl/response/{token}").decode()
        store.set(f"fastssl/{attempt_id}/ack/{rank}", "")
        return attempt_id
    pending = set(range(1, world_size))
    while pending := {peer for peer in pending if not store.check([f"fastssl/{token}/ack/{peer}"])}:
        for peer in pending:
            store.set(f"fastssl/response/{store.get(f'fastssl/request/{peer}').decode()}", token)
        time.sleep(0.02)
    return token


def _deduplicate_error(store: distributed.Store, error: UsageError) -> None:
    """Of the ranks on this node that raise the same error, let only the first print it."""
    with suppress(distributed.DistError):  # the store's host may have exited
        error.should_print = store.add(f"error/{socket.gethostname()}/{compute_short_hash(str(error))}", 1) == 1


def close_process_group(device: torch.device, has_failed: bool) -> None:
    """Destroying an NCCL group waits for the other ranks, which may be waiting for this one. Aborting does not."""
    release_graphs()
    if has_failed and device.type == "cuda":
        torch_internals.abort_process_group()
    else:
        distributed.destroy_process_group()


@contextmanager
def init_distributed(device: torch.device, is_enabled: bool = True) -> Iterator[DistributedContext]:
    """Join the process group if a launcher started this process, and mute the console on all ranks but 0."""
    if not (is_enabled and is_distributed_launch()):
        yield SINGLE_PROCESS
        return
    if distributed.is_initialized():
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size())
        return
    store, rank, world_size = next(distributed.rendezvous("env://", timeout=PROCESS_GROUP_TIMEOUT))
    store = distributed.PrefixStore(_get_attempt_id(store, rank, world_size), store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=PROCESS_GROUP_TIMEOUT
    )
    console.quiet = rank > 0
    has_failed = True
    try:
        yield DistributedContext(rank, world_size)
        has_failed = False
    except UsageError as error:
        _deduplicate_error(store, error)
        raise
    finally:
        close_process_group(device, has_failed)
