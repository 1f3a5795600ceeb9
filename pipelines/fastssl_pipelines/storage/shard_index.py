"""The manifest's summary of a split's shards, with which a reader finds and verifies one shard's part of the index."""

import hashlib
import mmap
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from pydantic import BaseModel

from fastssl_pipelines.storage.split_reader import compute_index_checksum

CHECKSUM_CHUNK_BYTES = 1 << 22
JSON_STRING = rb'"(?:[^"\\]++|\\.)*+"'


class ShardIndex(BaseModel):
    """All lists except the last have one item for each shard. The field names are part of the stored format."""

    images: list[int]
    labeled_images: list[int]
    checksums: list[int]  # the CRC-32 of the tar file
    index_checksums: list[int]  # the CRC-32 of its rows of SPLIT.table.npy
    name_stops: list[int]  # the offset in SPLIT.names.json of the comma or bracket after its last name
    names_hash: str  # the SHA-256 of that file
    pixel_count: int  # of all images
    largest_pixel_counts: list[int]  # item k is the pixel count of the 2**k largest images together


def get_shard_name(split: str, shard: int) -> str:
    return f"{split}-{shard:05}.tar"


def compute_file_checksum(file: IO[bytes]) -> int:
    checksum = 0
    for chunk in iter(partial(file.read, CHECKSUM_CHUNK_BYTES), b""):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _iter_name_stops(names: mmap.mmap, image_counts: Iterable[int]) -> Iterator[int]:
    stop = 0
    for image_count in image_counts:
        match = re.compile(rb"(?:[\[,]\s*%b){%d}+" % (JSON_STRING, image_count)).match(names, stop)
        assert match, "there are fewer names than images"
        yield (stop := match.end())


def describe_shards(directory: Path, split: str, records: np.ndarray, checksums: Sequence[int]) -> ShardIndex:
    """Return the manifest's summary of a sharded split.

    Args:
        directory: Contains the split's names.
        split: The name of the split.
        records: The split's table [N], in which `file` ascends.
        checksums: The CRC-32 of each shard.
    """
    image_counts = np.bincount(records["file"])
    tables = np.split(records, image_counts.cumsum()[:-1])
    pixel_totals = np.sort(records["height"].astype(np.int64) * records["width"])[::-1].cumsum()
    largest_counts = np.minimum(1 << np.arange(len(records).bit_length() + 1), len(records))
    names_path = directory / f"{split}.names.json"
    with names_path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as names:
        name_stops = list(_iter_name_stops(names, image_counts.tolist()))
        names_hash = hashlib.sha256(names).hexdigest()
    return ShardIndex(
        images=image_counts.tolist(),
        labeled_images=[int(np.count_nonzero(table["label"] >= 0)) for table in tables],
        checksums=list(checksums),
        index_checksums=[compute_index_checksum(table) for table in tables],
        name_stops=name_stops,
        names_hash=names_hash,
        pixel_count=int(pixel_totals[-1]),
        largest_pixel_counts=pixel_totals[largest_counts - 1].tolist(),
    )
