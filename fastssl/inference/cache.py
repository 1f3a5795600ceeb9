"""The on-disk cache of features, for both teacher targets and embeddings.

An entry is a .npy file followed by its CRC-32. Entries are written atomically, so processes can share a cache.
"""

import hashlib
import io
import json
import re
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from fastssl_pipelines.utils import cache_paths
from fastssl_pipelines.utils.atomic import atomic_write, is_disk_full

CHECKSUM_BYTES = 4
FORMAT_VERSION = 4  # increment it when the layout changes, or the same pixels give another vector or signature
PART_IMAGE_COUNT = 4096
PART_SECONDS = 60  # bounds the work that a killed process loses
FIELDS = ("vectors", "signatures", "hashes")  # in write order: only a part with hashes is listed

Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]


def get_cache_directory(kind: str, model_name: str, key: str) -> Path:
    """Return FASTSSL_HOME/KIND/MODEL-HASH. `key` must cover everything that the features depend on."""
    prefix = re.sub(r"[^\w.]+", "-", Path(model_name).name)[:40].lstrip(".")
    return cache_paths.get_cache_root() / kind / f"{prefix}-{cache_paths.compute_short_hash(key)}"


def _load_verified(path: Path) -> np.ndarray | None:
    with suppress(FileNotFoundError, ValueError, TypeError, SyntaxError, TokenError):
        array, content = np.lib.format.open_memmap(path, "r"), np.memmap(path, np.uint8, "r")
        data_end = array.offset + array.nbytes
        if len(content) == data_end and array.dtype == np.float16:  # format 2 wrote teacher features without a CRC
            return array
        if content[data_end:].tobytes() == zlib.crc32(content[:data_end].data).to_bytes(CHECKSUM_BYTES):
            return array
    return None


class FeatureCache:
    """A directory of named arrays. If it is read-only, new entries go to a temporary directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._new_paths: list[Path] = []

    @cached_property
    def output_directory(self) -> Path:
        return cache_paths.get_writable_directory(self.directory)

    def get_output_path(self, name: str) -> Path:
        return self.output_directory / f"{name}.npy"

    def load(self, name: str) -> np.ndarray | None:
        """Return the memory-mapped entry, or None if it is missing or corrupt."""
        array = _load_verified(self.directory / f"{name}.npy")
        if array is None and self.output_directory != self.directory:
            return _load_verified(self.get_output_path(name))
        return array

    def _write_chunks(self, name: str, chunks: Iterable[bytes]) -> None:
        # On a full disk a memory map raises SIGBUS and NumPy's writer sets no errno, so this writes plain bytes.
        checksum, path = 0, self.get_output_path(name)
        self._new_paths.append(path)
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            for chunk in chunks:
                file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
            file.write(checksum.to_bytes(CHECKSUM_BYTES))

    def save(self, name: str, array: np.ndarray) -> None:
        buffer = io.BytesIO()
        np.save(buffer, array)
        self._write_chunks(name, [buffer.getvalue()])

    def merge_parts(self, name: str, part_names: Sequence[str], row_count: int) -> None:
        """Save the concatenation of the entries `part_names`, holding one of them in memory at a time."""
        paths = [self.get_output_path(part_name) for part_name in part_names]
        header, first_part = io.BytesIO(), np.load(paths[0], mmap_mode="r")
        fields = {"descr": first_part.dtype.str, "fortran_order": False, "shape": (row_count, *first_part.shape[1:])}
        np.lib.format.write_array_header_1_0(header, fields)
        self._write_chunks(name, chain([header.getvalue()], (np.load(path).tobytes() for path in paths)))

    @contextmanager
    def roll_back_if_disk_full(self, target_directory: Path | None = None) -> Iterator[None]:
        """If the disk fills up, delete this object's new entries, unless `target_directory` is on another disk."""
        try:
            yield
        except OSError as error:
            for path in self._new_paths if is_disk_full(error) else ():
                with suppress(OSError):  # `rmdir` fails while other entries remain
                    if path.parent.stat().st_dev == (target_directory or path.parent).stat().st_dev:
                        path.unlink(missing_ok=True)
                        path.parent.rmdir()
                        self.output_directory.rmdir()
            raise


def hash_pixels(pixels: np.ndarray) -> str:
    hasher = hashlib.sha256(f"{pixels.shape}{pixels.dtype.char}".encode())
    hasher.update(np.ascontiguousarray(pixels).data)
    return hasher.hexdigest()[:24]


class EmbeddingCache(FeatureCache):
    """Stores embeddings by the hash of each image's pixels, so that none can become stale.

    A part is one entry for each of `FIELDS`. An index lists a source's images, to avoid decoding them again.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._corrupt_part_ids: set[str] = set()
        self._pending_batches: list[tuple[np.ndarray, ...]] = []
        self._flush_time = time.monotonic()

    @cached_property
    def known_hashes(self) -> set[str]:
        """The hashes of the cached images. The caller also adds those that it is about to embed."""
        return self._list_hashes()  # lazily, since listing creates the directory

    def refresh_hashes(self) -> None:
        self.known_hashes = self._list_hashes()

    def _load_field(self, field: str, part_id: str) -> np.ndarray | None:
        """Return one array of a part. If it is missing or corrupt, the whole part is discarded."""
        with suppress(PermissionError):  # another user's part is skipped, and not deleted
            if (array := self.load(f"{field}-{part_id}")) is not None:
                return array
            for path in self.output_directory.glob(f"*-{part_id}.npy"):
                path.unlink(missing_ok=True)
        self._corrupt_part_ids.add(part_id)
        return None

    def _iter_parts(self) -> Iterator[tuple[str, list[str]]]:
        paths = chain(self.directory.glob("hashes-*.npy"), self.output_directory.glob("hashes-*.npy"))
        for part_id in sorted({path.stem.removeprefix("hashes-") for path in paths} - self._corrupt_part_ids):
            if (hashes := self._load_field("hashes", part_id)) is not None:
                yield part_id, hashes.astype(str).tolist()

    def _list_hashes(self) -> set[str]:
        return {image_hash for _, hashes in self._iter_parts() for image_hash in hashes}

    def load_index(self, source_key: str, state_key: str) -> Any:
        """Return the value that `save_index` last received for `source_key`, or None if its `state_key` differed."""
        with suppress(PermissionError):
            if (content := self.load(f"index-{cache_paths.compute_short_hash(source_key)}")) is not None:
                return json.loads(content.tobytes()).get(state_key)
        return None

    def save_index(self, source_key: str, state_key: str, index: Any) -> None:
        content = np.frombuffer(json.dumps({state_key: index}).encode(), np.uint8)
        with cache_paths.lock_directory(self.output_directory):
            self.save(f"index-{cache_paths.compute_short_hash(source_key)}", content)

    def add_batch(self, vectors: np.ndarray, signatures: Sequence[np.ndarray], hashes: Sequence[str]) -> None:
        self._pending_batches.append((vectors, np.stack(signatures), np.array(hashes, bytes)))
        image_count = sum(len(batch[0]) for batch in self._pending_batches)
        if image_count >= PART_IMAGE_COUNT or time.monotonic() - self._flush_time > PART_SECONDS:
            self.flush()

    def flush(self) -> None:
        batches, self._pending_batches, self._flush_time = self._pending_batches, [], time.monotonic()
        part_id = uuid.uuid4().hex
        for field, arrays in zip(FIELDS, zip(*batches, strict=True), strict=bool(batches)):
            self.save(f"{field}-{part_id}", np.concatenate(arrays))

    def gather(self, hashes: list[str], allocate: Allocator) -> tuple[np.ndarray, np.ndarray] | None:
        """Copy the vectors and signatures of `hashes`, one part at a time, into arrays from `allocate`.

        Return None if a part is corrupt or was deleted. `known_hashes` then omits its images.
        """
        positions = defaultdict(list)
        for position, image_hash in enumerate(hashes):
            positions[image_hash].append(position)
        outputs: dict[str, np.ndarray] = {}
        for part_id, part_hashes in self._iter_parts():
            if positions.keys().isdisjoint(part_hashes):
                continue
            vectors, signatures = (self._load_field(field, part_id) for field in FIELDS[:2])
            if vectors is None or signatures is None:
                continue
            pairs = [(row, position) for row, key in enumerate(part_hashes) for position in positions.pop(key, ())]
            part_rows, output_rows = np.transpose(pairs)
            for field, array in (("vectors", vectors), ("signatures", signatures)):
                if field not in outputs:
                    outputs[field] = allocate((len(hashes), *array.shape[1:]), array.dtype)
                outputs[field][output_rows] = array[part_rows]
        if positions:
            self.refresh_hashes()
            return None
        return outputs["vectors"], outputs["signatures"]
