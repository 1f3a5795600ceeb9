"""Writer for WebDataset shards, with index files for DALI.

A sample is KEY.cls and one of KEY.jpg, KEY.ppm (raw RGB) or KEY.npy (any other channel count).
SPLIT.table.npy stores the records, since DALI's index has no image sizes.
"""

import io
import tarfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fastssl_pipelines.storage.split_reader import make_ppm_header

MAX_SHARD_BYTES = 1 << 26
MAX_SHARD_SAMPLES = 10_000


def _add_member(archive: tarfile.TarFile, index: int, suffix: str, data: bytes) -> tuple[int, str]:
    """Append a member, and return the byte offset of its data and its entry in DALI's index."""
    member = tarfile.TarInfo(f"{index:09}.{suffix}")
    offset = archive.offset + tarfile.BLOCKSIZE
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))
    return offset, f"{suffix} {offset} {len(data)} {member.name}"


def _make_raw_header(shape: tuple[int, int, int]) -> tuple[str, bytes]:
    """Return the file suffix and the header for raw pixels of `shape` [H, W, C]."""
    if shape[2] == 3:
        return "ppm", make_ppm_header(*shape[:2])
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return "npy", header.getvalue()


def find_shard_bounds(sizes: np.ndarray) -> np.ndarray:
    """Return the index at which each shard starts among images of `sizes` [N] bytes, followed by N."""
    # A minimum size for each sample enforces both limits with one cumulative sum.
    sizes = np.maximum(sizes, -(-MAX_SHARD_BYTES // MAX_SHARD_SAMPLES)).clip(max=MAX_SHARD_BYTES)
    shards = (sizes.cumsum() - sizes) // MAX_SHARD_BYTES
    return np.append(np.unique(shards, return_index=True)[1], len(sizes))


def write_shard(
    path: Path, index_path: Path, first_key: int, records: np.ndarray, images: Iterable[bytes], channel_count: int = 3
) -> np.ndarray:
    """Write the `images` that `records` [N] describes, and DALI's index. Return the offset [N] of each in the tar."""
    offsets, lines = [], []
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for key, (record, data) in enumerate(zip(records.tolist(), images, strict=True), first_key):
            *_, height, width, is_jpeg, label = record
            suffix, header = ("jpg", b"") if is_jpeg else _make_raw_header((height, width, channel_count))
            offset, image_entry = _add_member(archive, key, suffix, header + data)
            _, label_entry = _add_member(archive, key, "cls", str(label).encode())
            offsets.append(offset + len(header))
            lines.append(f"{image_entry} {label_entry}\n")
    index_path.write_text(f"v1.2 {len(lines)}\n" + "".join(lines))
    return np.array(offsets)
