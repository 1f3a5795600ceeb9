"""Migrates the run.json and the checkpoints of earlier format versions. A run's other files need no migration."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # reading run.json must not import torch
    from torch import Tensor, nn

# The key prefix of each network in format 1, and in later formats.
PREFIXES = {
    "encoder.backbone.": "student.backbone.network.",
    "encoder.projector.": "student.projector.network.",
    "predictor.": "terms.byol.predictor.network.",
    "geo_head.": "terms.geo.heads.0.network.",
    "second_geo_head.": "terms.geo.heads.1.network.",
}
BACKBONE_PREFIX = PREFIXES["encoder.backbone."]


def _rename_keys(weights: dict[str, Tensor], backbone: dict[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 wrapped a backbone that it could not trace, and omitted the unused layers of one that it could."""
    backbone_keys = (name for name in weights if name.startswith("encoder.backbone."))
    is_wrapped = not any(name.removeprefix("encoder.backbone.") in backbone for name in backbone_keys)
    prefixes = ({"encoder.backbone.network.": BACKBONE_PREFIX} if is_wrapped else {}) | PREFIXES
    renamed = {}
    for name, tensor in weights.items():
        old_prefix = next(prefix for prefix in prefixes if name.startswith(prefix))
        renamed[prefixes[old_prefix] + name.removeprefix(old_prefix)] = tensor
    return renamed


def _key_optimizer_state_by_name(state: dict[Any, Any], parameters: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Format 1 indexed the parameters. Its Muon stacked the matrices of each shape, and indexed the others."""
    state = dict(state)
    stacks = state.pop("momenta", None)
    by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
    indexed_names = []
    for name, tensor in parameters.items():
        if stacks is not None and tensor.ndim in (2, 4) and len(tensor) > 1:
            by_shape[tuple(sorted((len(tensor), tensor[0].numel())))].append(name)
        else:
            indexed_names.append(name)
    state_by_name = {indexed_names[index]: values for index, values in state.items()}
    for names, stack in zip(by_shape.values(), stacks or (), strict=True):
        state_by_name |= {name: {"momentum": momentum} for name, momentum in zip(names, stack, strict=True)}
    return state_by_name


def _migrate_format_1(state: dict[str, Any], objective: nn.Module) -> dict[str, Any]:
    backbone = state["backbone"]
    backbone_state = {BACKBONE_PREFIX + name: tensor for name, tensor in backbone.items()}
    online = _rename_keys(state["online"], backbone)
    parameters_by_name = dict(objective.named_parameters())
    targets = [{f"encoder.{name}": tensor for name, tensor in row.items()} for row in state["targets"]]
    rows = [backbone_state | _rename_keys(row, backbone) for row in targets]
    ema_states = [{name.removeprefix("student."): tensor for name, tensor in row.items()} for row in rows]
    expected_keys = objective.state_dict().keys()
    return state | {
        "objective": {name: tensor for name, tensor in (backbone_state | online).items() if name in expected_keys},
        "teachers": {"moving": ema_states} if rows else {},
        "optimiser": _key_optimizer_state_by_name(
            state["optimiser"], {name: parameters_by_name[name] for name in online if name in parameters_by_name}
        ),
        "random": {"cpu": state["random"]},
    }


def migrate_checkpoint(state: dict[str, Any], objective: nn.Module) -> dict[str, Any]:
    """Return the checkpoint `state` in the current format. `objective` is the run's, and supplies parameter names."""
    return _migrate_format_1(state, objective) if state["format_version"] == 1 else state


def migrate_spec(fields: dict[str, Any]) -> dict[str, Any]:
    """Fill in how a run trained whose run.json lacks a field, where that is not the field's default."""
    options = {"keep_highlights": False, "dense_weight": 0} | fields["settings"]
    return {"center_crop": True} | fields | {"settings": options}
