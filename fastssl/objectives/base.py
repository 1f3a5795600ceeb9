"""The interface of loss terms: the views that they request and the outputs that they read."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fastssl.config.schema import BaseConfig, Geo, MethodConfig
from fastssl.config.train_config import TrainConfig
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.heads import build_mlp
from fastssl.models.multi_view import MultiViewWrapper
from fastssl.runtime import torch_internals
from fastssl.runtime.distributed import DistributedContext
from fastssl_pipelines.utils.errors import UsageError, format_suggestion
from fastssl_pipelines.views.correspondence import compute_relative_matrices, map_cell_centers
from fastssl_pipelines.views.mixing import MixTargets
from fastssl_pipelines.views.warp_config import WarpConfig

GLOBAL = "global"  # every method's view group; only it reaches the EMA teachers and updates running statistics
MIXED = "mixed"  # the last global views after MixUp or CutMix; teachers receive the unmixed views
WARPED = "warped"  # warped copies of the first global views
ROTATED = "rotated"  # the views of rotation prediction
EMA_TEACHERS = "moving"  # the key of their checkpoint state and their `TeacherOutput`


class ViewGroup(NamedTuple):
    """`view_count` views of each image, with one size and one augmentation config.

    Attributes:
        name: The key of their outputs in `ForwardOutputs.student`.
        scale: Their size relative to the global views.
        area: The range of crop areas, as fractions of the image. The default is from `min_area` to 1.
        is_projected: Whether the projector runs on them.
    """

    name: str
    view_count: int
    scale: float = 1.0
    area: tuple[float, float] | None = None
    warp: WarpConfig | None = None  # if set, the views are warped copies of the first global views
    is_projected: bool = True
    is_rotated: bool = False  # random 90° rotations; `scale` is then relative to the full size, whatever the schedule
    mix: str = "none"
    mixed_view_count: int = 0  # `mix` applies to the last views


class EncoderOutput(NamedTuple):
    """The student's output for one view group."""

    features: Tensor  # [views, N, feature_dim]
    projections: Tensor  # [views, N, projection_dim]; zero views unless the group `is_projected`
    feature_map: Tensor | None = None  # [views, N, C, H, W]; set if any term `requires_feature_map`
    pyramid: list[Tensor] | None = None  # for a segmenter: the images, the early stages and the feature map


class TeacherOutput(NamedTuple):
    """The targets of the EMA teachers, or of one frozen teacher."""

    features: Tensor  # float32; EMA: projections [teachers, views, N, D]. Frozen: centred unit vectors [N, D]
    feature_map: Tensor | None = None  # EMA: their mean [views, N, C, H, W]. Frozen: each image's grid [N, C, H, W]


class AugmentationTargets(NamedTuple):
    """The parameters of the augmentations that terms predict or correct for."""

    warp_params: Tensor  # [warped views, N, parameters]
    rotations: Tensor | None = None  # int64 [rotated views, N], in multiples of 90°
    mixing: MixTargets | None = None


class ForwardOutputs(NamedTuple):
    """The argument of `LossTerm.forward`. N is this rank's batch size.

    Attributes:
        student: For each view group, `features` and `projections`, both [views, N, D].
        teachers: For each frozen teacher, its centred unit `features` [N, D] of the whole images.
        augmentation: Its `warp_params` [warped views, N, parameters] are the regression targets of `--geo`.
        inputs: The `required_inputs`, such as `label` [N]. Masks are `GROUP_mask` [views, N, S, S].
    """

    student: dict[str, EncoderOutput]
    teachers: dict[str, TeacherOutput]
    augmentation: AugmentationTargets
    inputs: dict[str, Tensor] = {}  # noqa: RUF012

    def concatenate_global_views(self) -> EncoderOutput:
        """Return the student's output for all global views: the unmixed ones, then the mixed."""
        if MIXED not in self.student:
            return self.student[GLOBAL]
        pairs = zip(self.student[GLOBAL], self.student[MIXED], strict=True)
        return EncoderOutput(*(torch.cat(pair) for pair in pairs if pair[0] is not None))  # type: ignore[arg-type]

    def get_feature_map(self, group: str) -> Tensor:
        """Return the student's [views, N, C, H, W], for a term that `requires_feature_map`."""
        if (feature_map := self.student[group].feature_map) is None:
            raise UsageError("a loss term reads a feature map: set requires_feature_map = True in its class")
        return feature_map

    def get_ema_targets(self) -> TeacherOutput:
        """Return the target networks' projections of the global views as `features` [targets, views, N, D]."""
        if EMA_TEACHERS not in self.teachers:
            raise UsageError("a loss term reads EMA targets: set requires_ema_targets = True in its class")
        return self.teachers[EMA_TEACHERS]

    def get_view_matrices(self, group: str) -> Tensor:
        """Return [views, N, 3, 3], from each view to its image, for a term that requires the input `view_matrix`.

        They map (x, y, 1), with the edges at -1 and 1, as in `grid_sample` with `align_corners=False`.
        """
        if f"{GLOBAL}_view_matrix" not in self.inputs:
            raise UsageError('a loss term reads view matrices: set required_inputs = ("view_matrix",) in its class')
        return self.inputs[f"{group}_view_matrix"]

    @staticmethod
    def map_positions(matrices: Tensor, reference_matrices: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Locate the cells of a feature map of `shape` (H, W) in a reference view, given both views' matrices.

        Returns:
            A grid [..., H, W, 2] for `grid_sample`, and whether each cell is inside the reference view, as [..., H, W].
        """
        return map_cell_centers(compute_relative_matrices(matrices, reference_matrices), shape)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "ForwardOutputs":
        return torch_internals.map_tensors(function, self)

    def mix_targets(self, targets: Tensor) -> Tensor:
        """Mix `targets` [views or 1, N, D] with the weights of the student's views."""
        return self.augmentation.mixing.mix_targets(targets) if self.augmentation.mixing else targets


class _Head(MultiViewWrapper):
    def forward(self, views: Tensor, tracked_view_count: int | None = None) -> Tensor:
        return super().forward(views, tracked_view_count).float()


class LossContext(NamedTuple):
    """The argument of `LossTerm.__init__`: what a term needs to build its heads.

    Attributes:
        feature_dim: The dimension of the backbone's pooled features.
        projection_dim: The dimension of the projector's output.
        feature_map_dim: The channels of the backbone's feature map, or 0 unless a term `requires_feature_map`.
        teacher_dims: The feature dimension of each frozen teacher, by name: `teacher1`, `teacher2` and so on.
        teacher_grid_dims: The channels of each frozen teacher's grid, for those that have one.
    """

    feature_dim: int
    projection_dim: int
    feature_map_dim: int
    teacher_dims: dict[str, int]
    teacher_grid_dims: dict[str, int]
    config: TrainConfig
    execution: ExecutionConfig
    distributed: DistributedContext
    task_head: nn.Module | None = None  # the classifier or segmenter of a supervised method

    def wrap_head(self, network: nn.Module) -> nn.Module:
        """Return a head that applies `network` to each view of [views, N, D], and returns float32.

        It runs in the run's precision, and its BatchNorm statistics are those of one view on all ranks.
        """
        return _Head(network, self.execution)


class LossTerm(nn.Module):
    """One part of the loss, with its heads. Pass a subclass to `train`, as `method=` or in `losses=`.

    A subclass defines `forward`. Its requirements and its hyperparameters are class attributes.

    Attributes:
        weight: The factor on all of its losses.
        loss_weights: A further factor on each loss that `forward` names. The default is 1.
        view_count: The minimum number of views in the group `global`.
        view_groups: Additional `ViewGroup`s, such as local crops.
        warp: `affine` or `homography` adds the group `warped`, a warped copy of the first global view.
        requires_ema_targets: Whether it calls `ForwardOutputs.get_ema_targets`.
        requires_feature_map: Whether it calls `ForwardOutputs.get_feature_map`.
        requires_ema_feature_map: Whether it reads the `feature_map` of the EMA targets, if there are any.
        required_inputs: Any of `view_matrix`, `mask`, `label`, `group` and `sample_index`.
    """

    weight: ClassVar[float] = 1
    loss_weights: Mapping[str, float] = {}
    view_count: ClassVar[int] = 2
    view_groups: ClassVar[Sequence[ViewGroup]] = ()
    warp: ClassVar[Geo] = "none"
    requires_ema_targets: ClassVar[bool] = False
    requires_feature_map: ClassVar[bool] = False
    requires_ema_feature_map: ClassVar[bool] = False
    required_inputs: ClassVar[Sequence[str]] = ()
    config_class: ClassVar[type[BaseConfig]] = MethodConfig  # the section of `TrainConfig` that is `self.config`

    def __init__(self, context: LossContext) -> None:
        super().__init__()
        self.config: Any = context.config.get_section(self.config_class)
        self.distributed = context.distributed

    @classmethod
    def configure(cls, **attributes: Any) -> type[Self]:
        """Return a subclass of the same name with other values of its class attributes, such as `weight=0.5`."""
        known_names = [name for name in dir(cls) if not name.startswith("_") and not hasattr(nn.Module, name)]
        known_names = [name for name in known_names if not inspect.isroutine(getattr(cls, name))]
        for name in attributes.keys() - known_names:
            suggestion = format_suggestion(name, known_names) or ": define it in the class body"
            raise UsageError(f"{cls.__name__} has no class attribute {name!r} to configure{suggestion}")
        return type(cls.__name__, (cls,), attributes | {"__module__": cls.__module__, "_configured": attributes})

    @classmethod
    def get_view_groups(cls, config: Any) -> list[ViewGroup]:
        """Return `view_groups`. Override it to compute them from hyperparameters."""
        return list(cls.view_groups)

    @classmethod
    def build_projector(cls, config: MethodConfig, feature_dim: int) -> nn.Module:
        """Return the projector, if this term is the method. The default is Linear, BatchNorm, ReLU and Linear."""
        return build_mlp(feature_dim, config.hidden, config.projection)

    def prepare_step(self, progress: float, generator: torch.Generator) -> None:
        """Write a step's schedules and random numbers to buffers, in place. It runs outside the CUDA graph.

        Args:
            progress: The fraction of the run's steps that are complete.
            generator: A CPU generator that depends only on the seed, the step and the term, so not on the rank.
        """

    def forward(self, outputs: ForwardOutputs) -> Tensor | dict[str, Tensor]:
        """Return a scalar loss, or several by name. Losses and gradients are then averaged over the ranks."""
        raise NotImplementedError

    def all_gather(self, tensor: Tensor, dim: int) -> Tensor:
        """Concatenate `tensor` of all ranks along `dim`, differentiably. This rank is `self.distributed.rank`."""
        if self.distributed.world_size == 1:
            return tensor
        rows = tensor.movedim(dim, 0)
        gathered = self.distributed.all_gather(rows.reshape(1, len(rows), -1))
        return gathered.view(-1, *rows.shape[1:]).movedim(0, dim)

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        """Return the mean of `tensor` over the ranks, differentiably."""
        return self.all_gather(tensor[None], 0).mean(0)

    def collect_report_data(self, outputs: ForwardOutputs) -> dict[str, Tensor]:
        # The tensors that the report stores for a batch of held-out images.
        return {}
