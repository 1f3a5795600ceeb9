"""Reads the checkpoint files of other projects, loads their backbones, and writes trained weights in their layouts."""

from fastssl.models.checkpoints.architectures import UnknownArchitectureError, fit_architecture, infer_backbone_spec
from fastssl.models.checkpoints.checkpoint import Checkpoint, make_checkpoint, read_checkpoint
from fastssl.models.checkpoints.loading import convert_checkpoint, load_checkpoint_weights
from fastssl.models.checkpoints.writing import write_checkpoint_like

__all__ = [
    "Checkpoint",
    "UnknownArchitectureError",
    "convert_checkpoint",
    "fit_architecture",
    "infer_backbone_spec",
    "load_checkpoint_weights",
    "make_checkpoint",
    "read_checkpoint",
    "write_checkpoint_like",
]
