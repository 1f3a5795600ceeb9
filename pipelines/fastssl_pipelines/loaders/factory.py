"""Selects and creates a run's loader."""

import importlib.util
import os

import torch

from fastssl_pipelines.loaders.builtin import InMemoryLoader, Loader, MmapLoader
from fastssl_pipelines.storage.split_reader import SplitReader
from fastssl_pipelines.utils.errors import UsageError

MAX_RESIDENT_MEMORY_FRACTION = 0.25  # of the device's memory, for --loader auto
INSTALL_COMMANDS = {
    "ffcv": "apt-get install libopencv-dev libturbojpeg0-dev pkg-config && pip install ffcv",
    "dali": f"pip install nvidia-dali-cuda{(torch.version.cuda or '13').split('.')[0]}0",
}


def is_installed(name: str) -> bool:
    module = {"ffcv": "ffcv", "dali": "nvidia.dali"}[name]
    return bool(importlib.util.find_spec(module.split(".")[0]) and importlib.util.find_spec(module))


def _get_memory_size(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def resolve_loader_name(name: str, reader: SplitReader, device: torch.device) -> str:
    """Replace "auto" by a built-in loader's name, and reject a loader that cannot be used."""
    if name == "auto":
        byte_count = reader.channel_count * reader.count_pixels()
        return "resident" if byte_count <= MAX_RESIDENT_MEMORY_FRACTION * _get_memory_size(device) else "stream"
    if name in INSTALL_COMMANDS and not is_installed(name):
        raise UsageError(f"--loader {name} is not installed: run `{INSTALL_COMMANDS[name]}`")
    if name == "ffcv" and (suffix := reader.paths[0].suffix) != ".beton":
        raise UsageError(f"--loader ffcv reads .beton, not {suffix}: prepare --format beton, or pass --loader stream")
    return name


def create_loader(name: str, reader: SplitReader, device: torch.device, batch_size: int) -> Loader:
    if name == "ffcv":
        from fastssl_pipelines.loaders.ffcv_loader import FfcvLoader

        return FfcvLoader(reader, device, batch_size)
    if name == "dali":
        from fastssl_pipelines.loaders.dali_loader import DaliLoader

        return DaliLoader(reader, device, batch_size)
    return InMemoryLoader(reader, device) if name == "resident" else MmapLoader(reader, device)
