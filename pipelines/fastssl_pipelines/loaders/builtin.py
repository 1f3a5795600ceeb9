"""The loader protocol and the built-in loaders. For the same sample indices, all loaders return the same batches."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Protocol

import numpy as np
import torch

from fastssl_pipelines.storage.split_reader import SplitReader
from fastssl_pipelines.utils.threads import map_in_threads
from fastssl_pipelines.views.renderer import Batch

PREFETCH_BATCH_COUNT = 2
DECODE_CHUNK_BYTES = 2**28


class Loader(Protocol):
    def iter_batches(self, epochs: Iterable[np.ndarray]) -> Iterator[Batch]:
        """Yield a batch for each row of each array of sample indices. A yielded batch is never overwritten."""


def allocate_batch(reader: SplitReader, indices: np.ndarray, device: torch.device) -> Batch:
    """Allocate a host batch for these samples, which can be copied to `device` asynchronously."""
    descriptors, byte_count = reader.compute_packed_layout(indices)
    return Batch(torch.empty(byte_count, dtype=torch.uint8, pin_memory=device.type == "cuda"), descriptors)


class MmapLoader:
    """Decodes each batch from the stored files on background threads, with prefetching."""

    def __init__(self, reader: SplitReader, device: torch.device) -> None:
        self.reader = reader
        self.device = device
        self._free_buffers: list[np.ndarray] = []

    def _allocate_batch(self, indices: np.ndarray) -> Batch:
        """Reuse the memory of a batch that is no longer referenced, which avoids page faults."""
        if self.device.type == "cuda":  # torch reuses pinned memory itself
            return allocate_batch(self.reader, indices, self.device)
        descriptors, byte_count = self.reader.compute_packed_layout(indices)
        buffer = np.empty(0, np.uint8)
        with suppress(IndexError):
            buffer = self._free_buffers.pop()
        if len(buffer) < byte_count:
            buffer = np.empty(byte_count, np.uint8)
        weakref.finalize(pixels := buffer[:byte_count], self._free_buffers.append, buffer)
        return Batch(torch.from_numpy(pixels), descriptors)

    def load_batch(self, indices: np.ndarray) -> Batch:
        batch = self._allocate_batch(indices)
        self.reader.decode_into(indices, batch.pixels.numpy())
        return batch

    def iter_batches(self, epochs: Iterable[np.ndarray]) -> Iterator[Batch]:
        batches = self.reader.prefetch_batches(chain.from_iterable(epochs))
        return map_in_threads(self.load_batch, batches, PREFETCH_BATCH_COUNT, PREFETCH_BATCH_COUNT)


class InMemoryLoader:
    """Decodes the whole split into device memory once. Batches share that buffer and differ only in descriptors."""

    def __init__(self, reader: SplitReader, device: torch.device) -> None:
        indices, host_loader = np.arange(len(reader)), MmapLoader(reader, torch.device("cpu"))
        self.descriptors, byte_count = reader.compute_packed_layout(indices)
        self.pixels = torch.empty(byte_count, dtype=torch.uint8, device=device)
        chunks = np.array_split(indices, min(len(indices), 1 + byte_count // DECODE_CHUNK_BYTES))
        for chunk in reader.prefetch_batches(chunks):
            pixels = host_loader.load_batch(chunk).pixels
            self.pixels[self.descriptors[chunk[0], 0] :][: len(pixels)] = pixels
            del pixels  # so that only one chunk is in host memory at a time

    def iter_batches(self, epochs: Iterable[np.ndarray]) -> Iterator[Batch]:
        return (Batch(self.pixels, self.descriptors[indices]) for indices in chain.from_iterable(epochs))
