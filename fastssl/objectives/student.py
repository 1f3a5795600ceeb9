"""The encoder that is trained: a backbone and a projector."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import PatchDropout
from timm.models import VisionTransformer
from torch import Tensor, nn

from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.multi_view import MultiViewWrapper
from fastssl.objectives.base import GLOBAL, MIXED, EncoderOutput, ViewGroup
from fastssl_pipelines.utils.errors import UsageError


class Student(nn.Module):
    """The backbone and projector, which are the modules that EMA teachers average.

    Args:
        teacher_execution: If set, this is the teachers' copy: its backbone runs with these settings, it has no
            dropout or drop path, and it does not update running statistics.
        is_dense: Whether the outputs include the backbone's feature map.
        has_pyramid: Whether dense outputs also include the input of a segmentation head.
    """

    def __init__(
        self,
        backbone: nn.Module,
        projector: nn.Module,
        view_groups: Sequence[ViewGroup],
        execution: ExecutionConfig,
        teacher_execution: ExecutionConfig | None = None,
        is_dense: bool = False,
        has_pyramid: bool = False,
    ) -> None:
        super().__init__()
        self.is_student = teacher_execution is None
        self.backbone = MultiViewWrapper(
            backbone, teacher_execution or execution, self.is_student, is_dense, has_pyramid
        )
        if self.is_student and execution.grad_checkpointing:
            self.backbone.enable_grad_checkpointing()
        # The projector is never folded, because its batch statistics prevent collapse.
        self.projector = MultiViewWrapper(projector, execution, self.is_student)
        self.projected_groups = [group.name for group in view_groups if group.is_projected] + [MIXED]

    def drop_patches(self, fraction: float) -> None:
        """Drop this `fraction` of a ViT's patch tokens. The original backbone, which shares the weights, keeps all."""
        network = self.backbone.network
        if not isinstance(network, VisionTransformer):
            raise UsageError(f"--patch-drop is for timm's plain ViTs, not {type(network).__name__}: remove it")
        if self.backbone.is_dense:
            raise UsageError(f"--patch-drop {fraction} leaves no complete feature map for a dense loss: remove it")
        network.patch_drop = PatchDropout(fraction, network.num_prefix_tokens)

    def forward(self, images: dict[str, Tensor]) -> dict[str, EncoderOutput]:
        """Encode each view group's images [views, N, C, S, S]. The global group must come first."""
        if MIXED in images:  # they replace the last global views, which only the teachers receive
            images = images | {GLOBAL: images[GLOBAL][: -len(images[MIXED])]}
        features: dict[str, Tensor] = {}
        levels: dict[str, list[Tensor]] = {name: [] for name in images}  # the last one is the feature map
        for size in dict.fromkeys(views.shape[-1] for views in images.values()):
            groups = {name: views for name, views in images.items() if views.shape[-1] == size}
            output = self._run_batched(self.backbone, groups)
            pooled, *feature_maps = output if self.backbone.is_dense else [output]
            features |= _split_groups(pooled, groups)
            for feature_map in feature_maps:
                for name, level in _split_groups(feature_map, groups).items():
                    levels[name].append(level)
        groups = {name: features[name] for name in images if name in self.projected_groups}
        projections = _split_groups(self._run_batched(self.projector, groups), groups)
        return {
            name: EncoderOutput(
                features[name],
                projections.get(name, features[name][:0]),
                pyramid[-1] if pyramid else None,
                pyramid if len(pyramid) > 1 else None,
            )
            for name, pyramid in levels.items()
        }

    def _run_batched(self, network: MultiViewWrapper, groups: dict[str, Tensor]) -> Any:
        """Run all `groups` in one pass, which is faster than one pass for each."""
        tracked_view_count = len(groups[GLOBAL]) if self.is_student and GLOBAL in groups else 0
        inputs = [views.movedim(2, -1) for views in groups.values()]  # so that `cat` preserves channels-last
        return network((torch.cat(inputs) if len(inputs) > 1 else inputs[0]).movedim(-1, 2), tracked_view_count)


def _split_groups(outputs: Tensor, groups: dict[str, Tensor]) -> dict[str, Tensor]:
    return dict(zip(groups, outputs.split([len(views) for views in groups.values()]), strict=True))
