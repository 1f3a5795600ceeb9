"""Saving, loading and hashing state dicts."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import UsageError

StateDict = dict[str, Tensor]


def save_weights(path: Path, network: nn.Module, metadata: dict[str, str] | None = None) -> None:
    weights = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in network.state_dict().items()
    }
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(weights, metadata))


def load_weights(path: Path) -> StateDict:
    """Load a file that `save_weights` wrote."""
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is corrupt: delete it and repeat the training command to write it again") from error


def hash_weights(weights: StateDict) -> str:
    """Return the SHA-256 of the names and values, which is independent of the file format."""
    digest = hashlib.sha256()
    for name in sorted(name for name in weights if not name.endswith("num_batches_tracked")):
        digest.update(name.encode() + weights[name].float().contiguous().numpy().tobytes())
    return digest.hexdigest()
