"""Identifies a checkpoint file's format from its header, and deserialises it."""

import warnings
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch

from fastssl.models.checkpoints import unpickling
from fastssl_pipelines.utils.errors import UsageError, get_first_line

FileFormat = Literal["safetensors", "zip", "legacy"]
HEADER_SIZE = 512
EXPECTED_FORMATS = "expected a safetensors or PyTorch checkpoint"
FOREIGN_SIGNATURES = {
    b"\xff\xd8\xff": "a JPEG image",
    b"\x89PNG": "a PNG image",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "a gzip archive",
    b"GGUF": "a GGUF file",
    b"<": "an HTML or XML document",
}
# The legacy format starts with this number, pickled. Its offset depends on the pickle protocol.
LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


def detect_format(path: Path) -> FileFormat:
    if not path.is_file():
        raise UsageError(f"{path} {'is not a file' if path.exists() else 'does not exist'}: {EXPECTED_FORMATS}")
    with path.open("rb") as file:
        header = file.read(HEADER_SIZE)
    if not header:
        raise UsageError(f"{path} is empty: download or copy it again")
    if header.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` in its repository")
    if header.startswith(b"PK\x03\x04"):
        return "zip"
    if header[4:9] == b"\0\0\0\0{":  # a 64-bit length, then JSON
        return "safetensors"
    if LEGACY_MAGIC_NUMBER in header[:32] or header[257:262] == b"ustar":
        return "legacy"
    description = next((text for start, text in FOREIGN_SIGNATURES.items() if header.startswith(start)), None)
    description = description or ("a text file" if header.isascii() and b"\0" not in header else "in another format")
    raise UsageError(f"{path} is {description}: {EXPECTED_FORMATS}")


def _check_zip_records(path: Path) -> None:
    # This is the reader of `torch.load`, whose older versions pass TorchScript to `torch.jit.load`, which runs code.
    records = torch.PyTorchFileReader(str(path)).get_all_records()  # type: ignore[attr-defined]
    if "constants.pkl" in records:
        raise UsageError(f"{path} is a TorchScript program, which is never run: save its state_dict() with torch.save")


def load_file(path: Path) -> Any:
    """Return the file's content. Tensors are memory-mapped, except in the legacy formats."""
    file_format = detect_format(path)
    try:
        if file_format == "safetensors":
            return safetensors.torch.load_file(path)
        if file_format == "zip":
            _check_zip_records(path)
        with warnings.catch_warnings(action="ignore"):  # about typed storages
            return torch.load(path, "cpu", pickle_module=unpickling, weights_only=False, mmap=file_format == "zip")
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # zip, tar, pickle and safetensors errors
        reason = get_first_line(error).partition(". ")[0][:120] or type(error).__name__
        raise UsageError(
            f"{path} is truncated, corrupt or not a checkpoint ({reason}): download or copy it again"
        ) from error
