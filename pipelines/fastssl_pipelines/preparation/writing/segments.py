"""A segment is a file of encoded images and an index file, which is written last.

An index is a sequence of blocks. A block has a header with a checksum and the byte counts of its five sections.
"""

import json
import struct
import time
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from fastssl_pipelines.grouping.signatures import compute_signatures
from fastssl_pipelines.preparation.writing.encoding import EncodedImage
from fastssl_pipelines.preparation.writing.workspace import SEGMENT_INDEX_SUFFIX, Location, Workspace, open_location
from fastssl_pipelines.sources.parallel_decode import DecodeLog
from fastssl_pipelines.sources.samples import SourceSample
from fastssl_pipelines.utils.errors import UsageError

SEGMENT_VERSION = 1  # seeds the checksum, so that an index of another version is rejected
MAX_SEGMENT_BYTES = 1 << 28
MAX_SEGMENT_IMAGES = 1 << 17  # bounds the index, which is in memory until the segment is finished
MAX_SEGMENT_SECONDS = 120  # bounds the work that a killed rank loses
SIGNATURE_BATCH_SIZE = 256
IMAGES_SUFFIX = ".images"
BLOCK_HEADER = struct.Struct("<6Q")
SEGMENT_RECORD = np.dtype(
    [
        *[("key", "<u8"), ("part", "<u4"), ("has_parent", "?"), ("has_file_key", "?")],  # its source sample
        *[("file", "<u4"), ("offset", "<i8"), ("size", "<i8"), ("name_size", "<u4"), ("base_name_checksum", "<u4")],
        *[("height", "<u2"), ("width", "<u2"), ("channels", "<u2"), ("color", "?"), ("shorter_edge", "<u4")],
        *[("jpeg", "?"), ("hash", "<u8"), ("sample_size", "<u4"), ("high_bit_depth", "?")],
        ("scaled_individually", "?"),  # the fields from `height` onwards are those of `ImageMetadata`
    ]
)
SelectedBands = dict[int, tuple[int, ...] | None]  # by channel count


class IndexBlock(NamedTuple):
    records: np.ndarray  # SEGMENT_RECORD [N]
    names: bytes  # JSON strings, concatenated
    moments: bytes  # each image's `EncodedImage.moments`
    logs: dict[int, DecodeLog]  # by sample key, for the samples that have something to report
    selected_bands: SelectedBands
    signatures: bytes  # uint8 [N, SIGNATURE_SIZE], or empty


def find_failed_keys(logs: dict[int, DecodeLog]) -> np.ndarray:
    """Return the keys of the samples that were skipped, entirely or in part."""
    return np.array([key for key, log in logs.items() if log.skipped], np.uint64)


def write_index_block(file: IO[bytes], block: IndexBlock) -> None:
    logs = [(key, vars(log)) for key, log in block.logs.items()]
    notes = json.dumps([logs, list(block.selected_bands.items())]).encode()
    sections = block.records.tobytes(), block.names, block.moments, notes
    checksum = zlib.crc32(b"".join(sections), SEGMENT_VERSION)
    file.write(BLOCK_HEADER.pack(checksum, *map(len, sections), len(block.signatures)))
    file.writelines([*sections, block.signatures])


def iter_index_blocks(location: Location, with_signatures: bool = False) -> Iterator[IndexBlock]:
    error = UsageError(f"{location} is corrupt: delete it, and repeat the command")
    with open_location(location) as file:
        while header := file.read(BLOCK_HEADER.size):
            checksum, *sizes, signature_size = BLOCK_HEADER.unpack(header.ljust(BLOCK_HEADER.size))
            start, file_size = file.tell(), file.seek(0, 2)
            if file.seek(start) + sum(sizes) + signature_size > file_size:
                raise error
            records, names, moments, notes = sections = list(map(file.read, sizes))
            if zlib.crc32(b"".join(sections), SEGMENT_VERSION) != checksum:
                raise error
            signatures = file.read(signature_size) if with_signatures else b""
            file.seek(start + sum(sizes) + signature_size)
            logs, bands = json.loads(notes)
            logs = {key: DecodeLog(**fields) for key, fields in logs}
            bands = {channel_count: numbers and tuple(numbers) for channel_count, numbers in bands}
            yield IndexBlock(np.frombuffer(records, SEGMENT_RECORD), names, moments, logs, bands, signatures)


class Segment(NamedTuple):
    """`files` contain the images, as the `file` field of the records in `index_file` selects."""

    index_file: Location
    files: tuple[Location, ...]
    name: str = ""  # in the spool. It is empty for a previous dataset, and for a segment that is not durable

    @classmethod
    def from_name(cls, workspace: Workspace, name: str) -> "Segment":
        index, images = (workspace.get_spool_location(name + end) for end in (SEGMENT_INDEX_SUFFIX, IMAGES_SUFFIX))
        return cls(index, (images,), name)


class SegmentWriter:
    """Writes one segment in the scratch directory. Add the results of a sample consecutively."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._path = workspace, workspace.make_scratch_path()
        self._file = self._path.open("wb", buffering=1 << 20)
        self._deadline = time.monotonic() + MAX_SEGMENT_SECONDS
        self._size = 0
        self._records: list[tuple[int, ...]] = []
        self._names, self._moments, self._signatures = bytearray(), bytearray(), bytearray()
        self._batch: list[EncodedImage] = []  # consecutive raw images of one shape, with pending signatures
        self._selected_bands: SelectedBands = {}
        self.logs: dict[int, DecodeLog] = {}

    @property
    def is_full(self) -> bool:
        is_large = self._size >= MAX_SEGMENT_BYTES or len(self._records) >= MAX_SEGMENT_IMAGES
        return is_large or time.monotonic() > self._deadline

    def add_record(self, origin: tuple[int, ...], name: bytes, base_name_checksum: int, image: EncodedImage) -> None:
        """`origin` has the first four fields of SEGMENT_RECORD, and `name` is a JSON string."""
        self._records.append((*origin, 0, self._size, len(image.data), len(name), base_name_checksum, *image.metadata))
        self._size += self._file.write(image.data)
        self._names += name
        self._moments += image.moments
        self._selected_bands.setdefault(image.metadata.channels, image.selected_bands)
        batch, is_pending = self._batch, image.signature is None
        is_other_shape = batch and image.metadata[:3] != batch[0].metadata[:3]
        if batch and (not is_pending or is_other_shape or len(batch) == SIGNATURE_BATCH_SIZE):
            self._compute_pending_signatures()
        if image.signature is None:
            batch.append(image)
        else:
            self._signatures += image.signature

    def add_image(self, sample: SourceSample, image: EncodedImage) -> None:
        has_parent, has_file_key = sample.parent_id is not None, bool(sample.groups)
        follows_part = (has_parent or has_file_key) and self._records and self._records[-1][0] == sample.key
        origin = sample.key, self._records[-1][1] + 1 if follows_part else 0, has_parent, has_file_key
        checksum = zlib.crc32(ascii(sample.name.rpartition("/")[2]).encode())
        self.add_record(origin, json.dumps(sample.name).encode(), checksum, image)

    def _compute_pending_signatures(self) -> None:
        pixels = np.frombuffer(b"".join(image.data for image in self._batch), np.uint8)
        self._signatures += compute_signatures(pixels.reshape(-1, *self._batch[0].metadata[:3])).tobytes()
        self._batch.clear()

    def close(self) -> None:
        self._file.close()

    def write_segment(self, name: str) -> Segment:
        """Move the segment into the spool. Without a `name`, it stays in the scratch directory and is not synced."""
        self.close()
        if self._batch:
            self._compute_pending_signatures()
        records = np.array(self._records, SEGMENT_RECORD)
        with (index_path := self._workspace.make_scratch_path()).open("wb") as file:
            sections = records, bytes(self._names), bytes(self._moments), self.logs, self._selected_bands
            write_index_block(file, IndexBlock(*sections, bytes(self._signatures)))
        if not name:
            return Segment(index_path, (self._path,))
        segment = Segment.from_name(self._workspace, name)
        self._workspace.move_file(self._path, segment.files[0])
        self._workspace.move_file(index_path, segment.index_file)
        return segment
