"""Checksums of undecoded images, which depend on no model, decoder or image size."""

import hashlib
import re
from pathlib import Path

import numpy as np

from fastssl_pipelines.decoding.band_stacks import BandFiles
from fastssl_pipelines.decoding.conversion import RawImage
from fastssl_pipelines.decoding.images import Payload, VideoFile

CHECKSUM = re.compile(r"sha256:[0-9a-f]{16}:([0-9]{1,18})")


def _flatten_payload(payload: Payload) -> list[str | Path | bytes | np.ndarray]:
    if isinstance(payload, BandFiles):
        return list(payload.payloads.values())
    if isinstance(payload, VideoFile):
        return [payload.source]
    return [payload.pixels if isinstance(payload, RawImage) else payload]


def compute_checksum(payload: Payload) -> str:
    """Return `sha256:DIGEST:BYTE_COUNT`, which a spreadsheet leaves as text. The digest is truncated to 64 bits."""
    digest = hashlib.sha256()
    for part in _flatten_payload(payload):
        if isinstance(part, np.ndarray):
            for row in np.atleast_2d(part):  # avoids a full copy of a memory-mapped array
                digest.update(row.tobytes())
        elif isinstance(part, bytes):
            digest.update(part)
        else:
            with Path(part).open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    return f"sha256:{digest.hexdigest()[:16]}:{count_bytes(payload)}"


def parse_byte_count(checksum: str) -> int | None:
    """Return None if `checksum` is not a result of `compute_checksum`."""
    match = CHECKSUM.fullmatch(checksum)
    return int(match[1]) if match else None


def count_bytes(payload: Payload) -> int:
    """Return the byte count of the payload's checksum, without reading a file."""
    byte_count = 0
    for part in _flatten_payload(payload):
        if isinstance(part, str | Path):
            byte_count += Path(part).stat().st_size
        else:
            byte_count += len(part) if isinstance(part, bytes) else part.nbytes
    return byte_count
