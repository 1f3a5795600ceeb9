"""Teachers: sources of targets that receive no gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from fastssl.config.schema import MethodConfig
from fastssl.models.ema import FlatEMA, LowPrecisionWeightCache
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.fusion.fp8 import check_fp8_support
from fastssl.models.split_batch_norm import find_batch_norms
from fastssl.objectives.base import GLOBAL, EncoderOutput, TeacherOutput, ViewGroup
from fastssl.objectives.student import Student


class Teacher:
    """A source of targets. The defaults are those of a teacher with no network and no state."""

    uses_lockstep = False  # whether its forward tasks may be interleaved by `run_in_lockstep`

    def prepare_step(self, step: int, cosine_factor: float, sample_indices: np.ndarray) -> None:
        """Copy the step's inputs to the device. `cosine_factor` decays from 1 to 0 over the run."""

    def get_forward_tasks(self, images: dict[str, Tensor]) -> list[Callable[[], EncoderOutput]]:
        """Return independent forward passes, which may run on separate streams."""
        return []

    def compute_targets(self, results: list[EncoderOutput]) -> TeacherOutput:
        """Combine the `results` of the forward tasks into the targets that terms read."""
        raise NotImplementedError

    def update(self) -> None:
        """Update the weights after the optimiser's step."""

    def compile(self, **options: Any) -> None:
        """Compile the network, with the `options` of `torch.compile`."""

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:
        """Restore the result of `state_dict`."""


def count_teacher_passes(config: MethodConfig) -> int:
    """Return the number of EMA teachers that run on each global view."""
    distinct_count = len(set(config.target_decays))
    return min(distinct_count, 1) if config.pairing == "rotate" else distinct_count


def _list_running_stats(student: Student) -> list[str]:
    names = (name for name, _ in student.backbone.named_buffers("backbone"))
    return [name for name in names if name.endswith((".running_mean", ".running_var"))]


def _select_row(rows: Tensor, index: int | Tensor) -> Tensor:
    # Reading a CPU index needs no synchronisation, and avoids copying the row.
    return rows[int(index)] if isinstance(index, int) or index.is_cpu else rows.index_select(0, index)[0]


class EMATeachers(Teacher):
    """K moving averages of `student`, stored as rows of one buffer. One network runs with the weights of any row."""

    def __init__(
        self,
        config: MethodConfig,
        student: Student,
        backbone: nn.Module,
        projector: nn.Module,
        execution: ExecutionConfig,
        is_dense: bool = False,
    ) -> None:
        if config.fp8_targets:
            check_fp8_support(execution.device, execution.dtype)
        view_groups = [ViewGroup(GLOBAL, config.view_count)]
        teacher_execution = execution.with_teacher_fusions(config)
        create_network = partial(Student, backbone, projector, view_groups, execution, teacher_execution, is_dense)
        self.network = create_network()
        self.uses_lockstep = execution.sync_batch_norm and bool(find_batch_norms(backbone)) and not config.fold_targets
        # `functional_call` swaps a network's weights in place, so interleaved tasks cannot share one.
        self._task_networks = [create_network() for _ in config.target_decays] if self.uses_lockstep else []
        # Checked once, because `functional_call` is slow to search for tied weights on every pass.
        names = [name for name, _ in self.network.named_parameters(remove_duplicate=False)]
        self.has_tied_weights = len(names) > len(list(self.network.parameters()))
        self.decays = list(dict.fromkeys(config.target_decays))  # teachers with equal decays share a row
        self.row_indices = [self.decays.index(decay) for decay in config.target_decays]
        self.is_round_robin = count_teacher_passes(config) < len(self.decays)
        self.ema = FlatEMA(student, self.decays, _list_running_stats(student) if config.fold_targets else ())
        self.weight_cache = None
        if execution.uses_weight_cache:
            self.weight_cache = LowPrecisionWeightCache(student, self.ema, execution.dtype)
        self.device_row_indices = torch.tensor(self.row_indices, device=execution.device)
        self.step = self.device_row_indices.new_zeros(())

    def prepare_step(self, step: int, cosine_factor: float, sample_indices: np.ndarray) -> None:
        self.step.fill_(step)
        self.ema.set_decays([1 - (1 - decay) * cosine_factor for decay in self.decays])

    def _encode_views(self, network: Student, row: Tensor, cached_row: Tensor | None, images: Tensor) -> EncoderOutput:
        weights = self.ema.unflatten_row(row)
        if self.weight_cache and cached_row is not None:
            weights |= self.weight_cache.unflatten_row(cached_row)
        with torch.no_grad():
            outputs = functional_call(network, weights, ({GLOBAL: images},), tie_weights=self.has_tied_weights)
        return outputs[GLOBAL]._replace(projections=outputs[GLOBAL].projections.float())

    def _run_teacher(self, task_index: int, row_index: int | Tensor, images: Tensor) -> EncoderOutput:
        network = self._task_networks[task_index] if self.uses_lockstep else self.network
        cached_row = _select_row(self.weight_cache.rows[1:], row_index) if self.weight_cache else None
        return self._encode_views(network, _select_row(self.ema.averages, row_index), cached_row, images)

    def _run_round_robin(self, images: Tensor, view: int) -> EncoderOutput:
        """Run teacher (view + step) mod K on the views `view`, `view + K`, and so on."""
        row_index = self.device_row_indices.index_select(0, (self.step + view).view(1) % len(self.row_indices))
        return self._run_teacher(view, row_index, images[view :: len(self.row_indices)])

    def get_forward_tasks(self, images: dict[str, Tensor]) -> list[Callable[[], EncoderOutput]]:
        if self.is_round_robin:
            return [partial(self._run_round_robin, images[GLOBAL], view) for view in range(len(self.row_indices))]
        return [partial(self._run_teacher, index, index, images[GLOBAL]) for index in range(len(self.decays))]

    def _stack_teachers(self, results: list[Tensor]) -> Tensor:
        """Arrange one output of each forward task as [teachers, views, N, ...]. Round-robin teachers count as one."""
        if not self.is_round_robin:
            return torch.stack([results[index] for index in self.row_indices])
        views = range(sum(map(len, results)))
        return torch.stack([results[view % len(results)][view // len(results)] for view in views])[None]

    def compute_targets(self, results: list[EncoderOutput]) -> TeacherOutput:
        projections = self._stack_teachers([result.projections for result in results])
        maps = [result.feature_map.movedim(2, -1) for result in results if result.feature_map is not None]
        if not maps:
            return TeacherOutput(projections)
        mean_map = maps[0] if len(maps) == 1 else self._stack_teachers(maps).mean(0)  # channels last
        return TeacherOutput(projections, mean_map.movedim(-1, 2))

    def update(self) -> None:
        self.ema.update()

    def compile(self, **options: Any) -> None:
        self.uses_lockstep = False  # each task's network would be compiled separately
        self._encode_views = torch.compile(self._encode_views, **options)  # type: ignore[method-assign]

    def state_dict(self) -> list[dict[str, Tensor]]:
        return [self.ema.unflatten_row(row) for row in self.ema.averages]

    def load_state_dict(self, state: list[dict[str, Tensor]]) -> None:
        for current, saved in zip(self.state_dict(), state, strict=True):
            for name, weights in current.items():
                weights.copy_(saved[name])
