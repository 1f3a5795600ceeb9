"""Overwrite protection: a command replaces only files that the same command wrote."""

import os
import zipfile
from pathlib import Path

from fastssl_pipelines.utils.errors import UsageError

RUN_FILE = "run.json"
RUN_TAG = '"data_identity"'
RUN_LOCK_FILE = ".lock"  # locked while a process trains in the run directory
CHECKPOINT_FILE = "checkpoint.pt"
PREVIOUS_CHECKPOINT_FILE = "checkpoint.previous.pt"
WEIGHTS_FILE = "backbone.safetensors"
MASK_INDEX_FILE = "fastssl-masks.jsonl"  # lists the files of a directory that `predict` wrote
TAG_SEARCH_BYTES = 1 << 16  # every output format stores its tag within this distance of the start or the end


def make_provenance_tag(command: str) -> str:
    """Return the text that `command` writes into the metadata of its outputs, to recognise them later."""
    return f"Written by fastssl {command}."


def write_zip_comment(path: Path, text: str) -> None:
    """Tag a NumPy or torch file. Both are zip archives whose comment the libraries ignore."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = text.encode()


def has_tag(path: Path, tag: str) -> bool:
    with path.open("rb") as file:
        start = file.read(TAG_SEARCH_BYTES)
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAG_SEARCH_BYTES))
        return tag.encode() in start or tag.encode() in file.read()


def is_run_directory(directory: Path) -> bool:
    """Check the content of run.json, since other tools use the same file name."""
    return (directory / RUN_FILE).is_file() and has_tag(directory / RUN_FILE, RUN_TAG)


def is_mask_directory(directory: Path) -> bool:
    return (directory / MASK_INDEX_FILE).is_file()


def check_replaceable(path: Path, tag: str, overwrite: bool, *inputs: str | Path) -> None:
    """Raise UsageError if `path` is one of `inputs` or exists without `tag`, unless `overwrite` is set."""
    if overwrite or not path.exists():
        return
    sources = (Path(name).expanduser() for name in inputs)
    if any(source.exists() and source.samefile(path) for source in sources):
        reason = "is an input of this command"
    elif path.is_file() and has_tag(path, tag):
        return
    else:
        reason = "belongs to a run" if is_run_directory(path.parent) else "exists, and this command did not write it"
    raise UsageError(f"{path} {reason}: choose another --out, or pass --overwrite to replace it")


def validate_output_path(out: str | Path, *suffixes: str) -> Path:
    path = Path(out).expanduser()
    if path.suffix not in suffixes or path.is_dir():
        raise UsageError(f"--out cannot be {path}: expected a file name that ends in {' or '.join(suffixes)}")
    return path
