"""A DALI pipeline that decodes on the training device.

It takes its indices from fastssl's sampler. DALI's own reader shuffles only within a small buffer, and its batches
would depend on the world size.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, tee
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn

from fastssl_pipelines.loaders.builtin import PREFETCH_BATCH_COUNT
from fastssl_pipelines.storage.split_reader import SplitReader, make_ppm_header
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.threads import get_core_count
from fastssl_pipelines.views.renderer import Batch


class DaliLoader:
    def __init__(self, reader: SplitReader, device: torch.device, batch_size: int) -> None:
        self.reader = reader
        self.device = device
        self.batch_size = batch_size

    def _read_encoded_image(self, index: int) -> np.ndarray:
        height, width, is_jpeg = self.reader.get_record(index)[3:6]
        needs_header = not is_jpeg and self.reader.channel_count == 3  # DALI decodes raw RGB as PPM
        header = make_ppm_header(height, width) if needs_header else b""
        return np.concatenate([np.frombuffer(header, np.uint8), self.reader.read_bytes(index)])

    def iter_batches(self, epochs: Iterable[np.ndarray]) -> Iterator[Batch]:
        input_batches, output_batches = tee(self.reader.prefetch_batches(chain.from_iterable(epochs)))
        on_gpu = self.device.type == "cuda"
        device_id = (self.device.index or 0) if on_gpu else None
        pipeline = Pipeline(self.batch_size, get_core_count(), device_id, prefetch_queue_depth=PREFETCH_BATCH_COUNT)
        with pipeline:
            files = fn.external_source(list(map(self._read_encoded_image, indices)) for indices in input_batches)
            if self.reader.channel_count == 3:
                images = fn.decoders.image(
                    files,
                    device="mixed" if on_gpu else "cpu",
                    adjust_orientation=False,
                    jpeg_fancy_upsampling=True,  # interpolate chroma on the GPU as libjpeg does in the other loaders
                )
            else:  # other channel counts are stored raw
                images = files.gpu() if on_gpu else files
            pipeline.set_outputs(images)
        for indices in output_batches:
            try:
                decoded: Any = pipeline.run()[0]
            except RuntimeError as error:
                raise UsageError("DALI's pipeline failed: prepare the data again, or pass --loader stream") from error
            pixels = torch.cat([torch.from_dlpack(image).flatten() for image in decoded])
            yield Batch(pixels, self.reader.compute_packed_layout(indices)[0])
