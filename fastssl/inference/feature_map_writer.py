"""Streams the `feature_maps` of `fastssl embed --dense` into a .npz file."""

import io
import math
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastssl.inference.extractor import FeatureExtractor
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.views.renderer import Batch

READ_CHUNK_BYTES = 1 << 22


class DenseExtractor(FeatureExtractor):
    """Also passes each batch's feature maps to `write_maps`, as [N, H, W, D]."""

    write_maps: Callable[[Tensor], None]

    def extract_batch(self, batch: Batch) -> Tensor:
        features, maps = self.extract_dense_batch(batch)
        # The map of an elongated image is a row of square windows, whose cells are averaged down to one window's.
        size = min(maps[0].shape[1:])
        self.write_maps(torch.stack([F.adaptive_avg_pool2d(values, size).movedim(0, -1) for values in maps]))
        resizing, (_, heights, widths) = self.transform.preprocessing.resizing, batch.descriptors.T
        is_cropped = (heights == widths).any() or (resizing and resizing.crop_mode == "border")
        return super().extract_batch(batch) if self.transform.is_cropping and is_cropped else features


class FeatureMapWriter:
    """Writes a float16 .npy array whose length is known only at the end to `member`, a file of a zip archive."""

    def __init__(self, member: io.BufferedIOBase, directory: Path) -> None:
        self.member = member
        self.directory = directory
        self.shape: tuple[int, ...] = (0,)

    def encode_header(self) -> bytes:
        """NumPy pads the header, so that its size does not depend on the array's length."""
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": "<f2", "fortran_order": False, "shape": self.shape})
        return header.getvalue()

    def write_maps(self, maps: Tensor, expected_count: int | None) -> None:
        """Append `maps` [N, H, W, D]. The first call checks that the disk has space for `expected_count` maps."""
        values = maps.half()
        if not values.isfinite().all():
            problem = f"the feature maps reach {maps.abs().max():.3g}, and --dense stores float16 values up to 65,504"
            raise UsageError(f"{problem}: use another model or --precision, or remove --dense")
        is_first_batch, self.shape = not self.shape[0], (self.shape[0] + len(values), *values.shape[1:])
        if is_first_batch:
            required_bytes, free_bytes = (
                (expected_count or 0) * values[0].nbytes,
                shutil.disk_usage(self.directory).free,
            )
            if required_bytes > free_bytes:
                raise UsageError(
                    f"--dense needs {required_bytes / 1e6:,.1f} MB for {expected_count:,} feature maps of shape "
                    f"{list(self.shape[1:])}, and {self.directory} has {free_bytes / 1e6:,.1f} MB free: "
                    "choose another --out, or fewer images"
                )
            self.member.write(self.encode_header())
        self.member.write(values.cpu().numpy().tobytes())

    def iter_maps(self) -> Iterator[Tensor]:
        """Read the written maps back in chunks, if `member` is a seekable file of its own."""
        self.member.seek(len(self.encode_header()))
        map_bytes = 2 * math.prod(self.shape[1:])
        while chunk := self.member.read(map_bytes * max(1, READ_CHUNK_BYTES // map_bytes)):
            yield torch.frombuffer(bytearray(chunk), dtype=torch.float16).view(-1, *self.shape[1:])


@contextmanager
def create_feature_map_file(path: Path) -> Iterator[FeatureMapWriter]:
    """Create a .npz file whose array `feature_maps` holds all that the yielded writer receives."""
    with path.open("w+b") as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("feature_maps.npy", "w", force_zip64=True) as member:
            yield (writer := FeatureMapWriter(member, path.parent))  # type: ignore[arg-type]
        # Rewriting the header and the checksum in place avoids a temporary copy, which would double the disk space.
        (info,), data_end = archive.infolist(), file.tell()
        file.seek(data_end - info.file_size)
        file.write(header := writer.encode_header())
        info.CRC = zlib.crc32(header)
        while chunk := file.read(READ_CHUNK_BYTES):
            info.CRC = zlib.crc32(chunk, info.CRC)
        file.seek(info.header_offset)
        file.write(info.FileHeader(zip64=True))
        file.seek(data_end)
