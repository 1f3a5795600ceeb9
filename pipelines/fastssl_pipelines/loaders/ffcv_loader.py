"""FFCV's loader, with indices from fastssl's sampler and images of variable size."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import ffcv
import numpy as np
import torch
from ffcv.fields.decoders import BytesDecoder, SimpleRGBImageDecoder
from ffcv.pipeline.allocation_query import AllocationQuery

from fastssl_pipelines.loaders.builtin import PREFETCH_BATCH_COUNT, allocate_batch
from fastssl_pipelines.storage.split_reader import SplitReader
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.threads import get_core_count
from fastssl_pipelines.views.renderer import Batch


class _VariableSizeDecoder(SimpleRGBImageDecoder):
    """FFCV's decoder writes each image unpadded, so a slot of the largest image's size fits every image."""

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, Any]:
        max_pixel_count = int((self.metadata["height"].astype(np.int64) * self.metadata["width"]).max())
        shape, dtype = (max_pixel_count, 1, 3), np.dtype(np.uint8)
        return replace(previous_state, jit_mode=True, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)


def _wait_for_batch(worker: Any) -> None:
    """Wait until `worker` has a batch. FFCV itself would block indefinitely if the worker thread has died."""
    queue = worker.output_queue
    with queue.not_empty:
        while not queue.queue:
            if not worker.is_alive():
                raise UsageError("FFCV's worker thread died: prepare the data again, or pass --loader stream")
            queue.not_empty.wait(0.5)


class FfcvLoader:
    def __init__(self, reader: SplitReader, device: torch.device, batch_size: int) -> None:
        self.reader = reader
        self.device = device
        thread_count = torch.get_num_threads()
        pipelines: dict[str, Any] = {"image": [_VariableSizeDecoder()], "label": None}
        if reader.channel_count != 3:
            pipelines |= {"image": [BytesDecoder()], "height": None, "width": None, "bands": None}
        self.loader = ffcv.Loader(
            str(reader.paths[0]), batch_size, get_core_count(), pipelines=pipelines, batches_ahead=PREFETCH_BATCH_COUNT
        )
        torch.set_num_threads(thread_count)  # FFCV changes it

    def iter_batches(self, epochs: Iterable[np.ndarray]) -> Iterator[Batch]:
        for epoch in epochs:
            self.loader.traversal_order.indices = epoch.ravel()
            worker = iter(self.loader)
            try:
                for indices in epoch:
                    _wait_for_batch(worker)
                    (slots,) = next(worker)
                    # FFCV reuses its buffers, so the pixels are copied out.
                    batch = allocate_batch(self.reader, indices, self.device)
                    byte_counts = self.reader.channel_count * self.reader.pixel_counts[indices]
                    images = zip(np.asarray(slots), byte_counts, strict=True)
                    np.concatenate([slot.ravel()[:size] for slot, size in images], out=batch.pixels.numpy())
                    yield batch
            finally:
                worker.close()
