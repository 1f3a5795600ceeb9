"""Assembles the student, its teachers and the active loss terms."""

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fastssl.config.methods import CUSTOM_METHOD, SEGMENTATION
from fastssl.config.train_config import TrainConfig
from fastssl.models.ema import FlatEMA, LowPrecisionWeightCache
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.objectives import custom
from fastssl.objectives.base import (
    EMA_TEACHERS,
    GLOBAL,
    EncoderOutput,
    ForwardOutputs,
    LossContext,
    LossTerm,
    ViewGroup,
)
from fastssl.objectives.distillation import FrozenTeacher
from fastssl.objectives.registry import select_builtin_terms, select_loss_terms
from fastssl.objectives.student import Student
from fastssl.objectives.teachers import EMATeachers, Teacher, count_teacher_passes
from fastssl.runtime import torch_internals
from fastssl.runtime.distributed import SINGLE_PROCESS, DistributedContext
from fastssl_pipelines.utils.errors import UsageError

TRAINING_PASS_COST = 3  # a forward pass, and a backward pass that costs twice as much


def collect_view_groups(config: TrainConfig) -> list[ViewGroup]:
    """Return the view groups of all active terms, the global one first. Terms share a group that they both request."""
    method = config.objective
    groups = {GLOBAL: ViewGroup(GLOBAL, method.view_count, mix=method.mix, mixed_view_count=method.mixed_view_count)}
    for term in select_builtin_terms(config).values():
        groups |= {group.name: group for group in term.get_view_groups(config.get_section(term.config_class))}
    for loss in method.losses:
        for group in custom.read_view_groups(loss, config.geometry):
            other = groups.setdefault(group.name, group)
            if other._replace(is_projected=group.is_projected) != group:
                fix = "use the same warp as --geo and the other terms" if group.warp else "rename the group"
                raise UsageError(f"{loss['name']} and another term request different views named {group.name!r}: {fix}")
            groups[group.name] = group._replace(is_projected=group.is_projected or other.is_projected)
    return list(groups.values())


def requires_feature_map(config: TrainConfig, custom_classes: Sequence[type[LossTerm]] = ()) -> bool:
    return any(term.requires_feature_map for term in select_loss_terms(config, custom_classes).values())


def estimate_forward_pass_cost(config: TrainConfig) -> float:
    """Return the mean cost of one image in a step, in forward passes of a full-size view."""
    mean_area = sum(scale**2 for scale in config.views.scales) / len(config.views.scales)
    groups = collect_view_groups(config)
    student_cost = sum(group.view_count * group.scale**2 * (1 if group.is_rotated else mean_area) for group in groups)
    teacher_cost = count_teacher_passes(config.objective) * config.objective.view_count * mean_area
    return TRAINING_PASS_COST * student_cost * (1 - config.model.patch_drop) + teacher_cost


class Objective(nn.Module):
    """The student, teachers and loss terms of a run.

    Args:
        backbone: Maps images to [N, feature_dim]. It is trained in place.
        frozen_teachers: One for each `--teacher`, in order.
        feature_map_dim: The channels of the backbone's feature map, if a term `requires_feature_map`.
        custom_classes: The classes of the terms that `config.objective.losses` describes.
        task_head: The classifier or segmenter of a supervised method.
    """

    def __init__(
        self,
        config: TrainConfig,
        backbone: nn.Module,
        feature_dim: int,
        execution: ExecutionConfig,
        distributed: DistributedContext = SINGLE_PROCESS,
        frozen_teachers: Sequence[FrozenTeacher] = (),
        feature_map_dim: int = 0,
        custom_classes: Sequence[type[LossTerm]] = (),
        task_head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.device, self.dtype, self.distributed = execution.device, execution.dtype, distributed
        self.term_classes = term_classes = select_loss_terms(config, custom_classes)
        self.view_groups = collect_view_groups(config)
        self.required_inputs = tuple(sorted({name for term in term_classes.values() for name in term.required_inputs}))

        projector = next(iter(term_classes.values())).build_projector(config.objective, feature_dim)
        projection_dim = copy.deepcopy(projector).eval()(torch.zeros(2, feature_dim)).shape[1]
        is_dense = requires_feature_map(config, custom_classes)
        has_pyramid = config.objective.method == SEGMENTATION
        self.student = Student(backbone, projector, self.view_groups, execution, None, is_dense, has_pyramid)
        if config.model.patch_drop:
            self.student.drop_patches(config.model.patch_drop)

        self.teachers: dict[str, Teacher] = {}
        self.weight_cache = None
        if config.objective.target_decays:  # one decay for each of --branches
            is_dense = any(term.requires_ema_feature_map for term in term_classes.values())
            ema_teachers = EMATeachers(config.objective, self.student, backbone, projector, execution, is_dense)
            self.teachers[EMA_TEACHERS], self.weight_cache = ema_teachers, ema_teachers.weight_cache
        elif execution.uses_weight_cache:
            self.weight_cache = LowPrecisionWeightCache(self.student, FlatEMA(self.student, ()), self.dtype)
        frozen = {f"teacher{index}": teacher for index, teacher in enumerate(frozen_teachers, 1)}
        self.teachers |= frozen

        teacher_dims = {name: teacher.feature_dim for name, teacher in frozen.items()}
        grid_dims = {name: teacher.grid_shape[2] for name, teacher in frozen.items() if teacher.grid_shape}
        self.context = LossContext(
            feature_dim,
            projection_dim,
            feature_map_dim,
            teacher_dims,
            grid_dims,
            config,
            execution,
            distributed,
            task_head,
        )
        self.terms = nn.ModuleDict({key: self.build_term(key, self.device) for key in term_classes})
        self.custom_names = {
            key: custom.get_default_loss_name(term)
            for key, term in term_classes.items()
            if key.startswith(CUSTOM_METHOD)
        }

    def build_term(self, key: str, device: torch.device) -> LossTerm:
        """Return a new instance of the term `key`. Its heads draw their weights from torch's global generator."""
        context = self.context._replace(execution=self.context.execution._replace(device=device))
        return custom.instantiate_term(self.term_classes[key], context).to(device)

    def prepare_terms(self, terms: Mapping[str, Any], seed: int, step: int, step_count: int) -> None:
        """Call `prepare_step` of those `terms` that define it, each with its own generator."""
        for key, term in terms.items():
            if type(term).prepare_step is not LossTerm.prepare_step:
                generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {step} {key}".encode()))
                term.prepare_step(step / step_count, generator)

    def run_term(self, key: str, term: nn.Module, outputs: ForwardOutputs) -> dict[str, Tensor]:
        """Return the named losses of `term`. A custom term receives float32, so that plain layers work as its heads."""
        if key not in self.custom_names:
            return term(outputs)
        losses = term(outputs.map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor))
        return losses if isinstance(losses, dict) else {self.custom_names[key]: losses}

    def check_custom_state(self, state: Mapping[str, Tensor]) -> None:
        """Raise if a custom term has other parameters or buffers than in the checkpoint's `state`."""
        for key in self.custom_names:
            prefix = f"terms.{key}."
            saved = {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
            current = self.terms[key].state_dict()
            for name in sorted(saved.keys() | current.keys()):
                old, new = (list(tensors[name].shape) if name in tensors else "absent" for tensors in (saved, current))
                if old != new:
                    raise UsageError(
                        f"{self.term_classes[key].__name__} has changed since this run began ({name} was {old}, "
                        f"is {new}): revert that to resume, or choose another --out"
                    )

    def encode_views(self, images: dict[str, Tensor]) -> dict[str, EncoderOutput]:
        """Run the student on each view group's images [views, N, C, S, S]."""
        if self.weight_cache:
            return functional_call(self.student, self.weight_cache.get_trainable_weights(), (images,))
        return self.student(images)

    def update_teachers(self) -> None:
        for teacher in self.teachers.values():
            teacher.update()
        if self.weight_cache and EMA_TEACHERS not in self.teachers:  # otherwise their update refreshed the cache
            self.weight_cache.ema.update()

    def forward(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        """Return the weighted sum as `loss` and, if it has several parts, each unweighted part as `NAME_loss`."""
        losses, weights = {}, {}
        for key, term in self.terms.items():
            for name, loss in self.run_term(key, term, outputs).items():
                losses[name], weights[name] = loss, term.weight * term.loss_weights.get(name, 1)  # type: ignore[operator, union-attr]
        total = sum(weights[name] * loss for name, loss in losses.items())
        assert isinstance(total, Tensor)
        return {"loss": total} | {f"{name}_loss": loss for name, loss in losses.items() if len(losses) > 1}

    def compile_modules(self, backend: str = "inductor", fullgraph: bool = False) -> None:
        """Compile the student, the teachers and the terms separately, so that they can run on separate streams."""
        torch_internals.raise_recompile_limit()  # each view size compiles a graph, and earlier runs count too
        modules: list[nn.Module | Teacher] = [self.student, *self.teachers.values(), self]
        for module in modules:
            module.compile(backend=backend, fullgraph=fullgraph, dynamic=False)
