"""Overlaps the all-reduce of gradients with the backward pass."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from fastssl.runtime.distributed import DistributedContext, unpack_tensors

BUCKET_BYTES = 25 * 2**20  # as in torch's DistributedDataParallel


def _split_into_buckets(parameters: list[Tensor], dtype: torch.dtype) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    for parameter in parameters:
        bucket.append(parameter)
        if sum(map(torch.numel, bucket)) * dtype.itemsize >= BUCKET_BYTES:
            yield bucket
            bucket = []
    if bucket:
        yield bucket


class BucketedAllReduce:
    """Starts each bucket's all-reduce once its gradients are ready, in the same order on all ranks.

    Args:
        dtype: The network's compute dtype. Matrix gradients computed in bf16 are sent in bf16, and all others in fp32.
    """

    def __init__(self, parameters: Iterable[Tensor], context: DistributedContext, dtype: torch.dtype) -> None:
        self.distributed = context
        backward_order = [parameter for parameter in parameters if parameter.requires_grad][::-1]
        matrix_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        matrices = [parameter for parameter in backward_order if parameter.ndim in (2, 4)]
        others = [parameter for parameter in backward_order if parameter.ndim not in (2, 4)]
        self.buckets = [(bucket, matrix_dtype) for bucket in _split_into_buckets(matrices, matrix_dtype)]
        self.buckets += [(bucket, torch.float32) for bucket in _split_into_buckets(others, torch.float32)]
        for bucket_index, (bucket, _) in enumerate(self.buckets):
            for parameter in bucket:
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient_ready, bucket_index))
        self._reset_buckets()

    def _reset_buckets(self) -> None:
        self.pending_counts = [len(bucket) for bucket, _ in self.buckets]
        self.reductions: list[tuple[list[Tensor], Tensor, Any]] = []

    def _on_gradient_ready(self, bucket_index: int, _: Tensor) -> None:
        self.pending_counts[bucket_index] -= 1
        while len(self.reductions) < len(self.buckets) and not self.pending_counts[len(self.reductions)]:
            self._reduce_next_bucket()

    def _reduce_next_bucket(self) -> None:
        bucket, dtype = self.buckets[len(self.reductions)]
        grads = [parameter.grad for parameter in bucket if parameter.grad is not None]
        flat = self.distributed.pack_for_mean(grads or [bucket[0].new_zeros(1)]).to(dtype)
        self.reductions.append((grads, flat, distributed.all_reduce(flat, async_op=True)))

    def finish_reduction(self) -> None:
        """Call after the backward pass. Starts the buckets that unused parameters have blocked, and waits for all."""
        while len(self.reductions) < len(self.buckets):
            self._reduce_next_bucket()
        for grads, flat, work in self.reductions:
            work.wait()
            if grads:
                unpack_tensors(flat, grads)
        self._reset_buckets()
