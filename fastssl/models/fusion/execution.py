"""The execution settings that a run's networks share."""

from collections.abc import Collection
from typing import NamedTuple, Self, get_args

import torch

from fastssl.config.schema import Fusion, MethodConfig


class ExecutionConfig(NamedTuple):
    """How networks run. No field changes the names or shapes of their weights."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    sync_batch_norm: bool = False  # whether BatchNorm statistics span all ranks
    fusions: Collection[str] = get_args(Fusion)  # keys of `registry.FUSIONS`
    grad_checkpointing: bool = False  # applies to the student's backbone

    @property
    def updates_stats_in_kernel(self) -> bool:
        return "statistics" in self.fusions

    @property
    def uses_fused_muon(self) -> bool:
        return "muon" in self.fusions

    @property
    def uses_weight_cache(self) -> bool:
        return "copies" in self.fusions

    @property
    def overlaps_all_reduce(self) -> bool:
        return "overlap" in self.fusions

    def with_teacher_fusions(self, config: MethodConfig) -> Self:
        """Add the inference-only fusions that `config` requests for the EMA teachers' backbone."""
        return self._replace(fusions=[*self.fusions, *["folding"] * config.fold_targets, *["fp8"] * config.fp8_targets])
