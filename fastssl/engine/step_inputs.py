"""Inputs of a step that loss terms request in `required_inputs`, and read from `ForwardOutputs.inputs`.

| Request | Keys | Tensor |
|---|---|---|
| a sample field, such as `label` or `group` | its name | [N, ...]; a missing label is -1 |
| `sample_index` | `sample_index` | int64 [N], the index in the prepared split |
| `view_matrix` | `GROUP_view_matrix` for each view group | float32 [views, N, 3, 3], from the view to its image |
| `mask` | `GROUP_mask` for each view group | int64 [views, N, S, S], each pixel's class or `IGNORE_INDEX` |
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from fastssl.engine.multi_view import MultiViewTransform
from fastssl_pipelines.storage.split_reader import SplitReader
from fastssl_pipelines.storage.splits import Subset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.views.renderer import pin_if_cuda

VIEW_MATRIX = "view_matrix"
MASK = "mask"


def read_packed_masks(reader: SplitReader, indices: np.ndarray) -> Tensor:
    """Return the masks of the samples `indices` as one flat uint8 buffer, as `render_masks` expects."""
    return torch.from_numpy(np.concatenate([reader.read_mask(index).ravel() for index in indices]))


class StepInputs:
    """Keeps each requested field in a static device tensor, so that a CUDA graph replay reads the current batch."""

    def __init__(self, names: Collection[str], subset: Subset, batch_size: int, device: torch.device) -> None:
        self.subset = subset
        self.needs_view_matrices = VIEW_MATRIX in names
        fields = self._read_fields(subset.indices[:batch_size])
        available = [*fields, MASK] if subset.reader.masks else [*fields]
        if missing := sorted(set(names) - {VIEW_MATRIX, *available}):
            raise UsageError(f"a loss term requires {', '.join(missing)}, and the data has {', '.join(available)}")
        max_mask_bytes = subset.reader.compute_max_batch_pixels(batch_size, subset.indices) if MASK in names else 0
        self.mask_buffer = torch.empty(max_mask_bytes, dtype=torch.uint8, device=device)
        self.buffers = {name: torch.tensor(fields[name], device=device) for name in names if name in fields}

    def _read_fields(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {"sample_index": indices, **self.subset._replace(indices=indices).fields}

    def copy_batch(self, indices: np.ndarray) -> None:
        """Copy the fields of the samples `indices` [N] to the device, without synchronizing."""
        fields = self._read_fields(indices) if self.buffers else {}
        for name, buffer in self.buffers.items():
            buffer.copy_(pin_if_cuda(torch.tensor(fields[name]), buffer.device), non_blocking=True)
        if len(self.mask_buffer):
            masks = pin_if_cuda(read_packed_masks(self.subset.reader, indices), self.mask_buffer.device)
            self.mask_buffer[: len(masks)].copy_(masks, non_blocking=True)

    def collect_tensors(self, transform: MultiViewTransform) -> dict[str, Tensor]:
        matrices = transform.compute_view_matrices() if self.needs_view_matrices else {}
        masks = transform.render_masks(self.mask_buffer) if len(self.mask_buffer) else {}
        tensors = self.buffers | {f"{group}_{VIEW_MATRIX}": matrix for group, matrix in matrices.items()}
        return tensors | {f"{group}_{MASK}": mask.long() for group, mask in masks.items()}
