"""Finds the backbone among the tensors of a checkpoint."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fastssl.models.checkpoints.unpickling import Placeholder
from fastssl.models.weights import StateDict

# Classifier and pretraining heads, which have no effect on the features. `mask_token` belongs to a masked-image head.
HEAD_PATTERN = re.compile(
    r"(fc|(?!conv_|norm_)(\w+_)?(heads?|classifier|logits|projector|predictor)|head_dist|last_linear|AuxLogits|aux\d"
    r"|projection|prototypes|pooler|decoder(_\w+)?|mask_token)(\.|$)"
)
OPTIMIZER_PATTERN = re.compile(r"optimi[sz]er(s|_\w+)?|(lr_)?schedulers?")
# A weight average of the network beside it: DINO's teacher, or the EMA of timm and torchvision.
AVERAGE_PATTERN = re.compile(r"teacher(_backbone|_network|_model)?|(state_dict|model)_ema|ema(_model|_state_dict)?")
# The network that each project evaluates, by descending priority.
PREFERRED_PATTERNS = (
    AVERAGE_PATTERN,
    re.compile(r"backbone|state_dict|model_state(_dict)?"),
    re.compile(r"encoder_q|base_encoder|(online|query)_\w+"),
    re.compile(r"target_encoder"),  # I-JEPA
    re.compile(r"model|module|encoder|net|network"),
)
# Submodules that hold the input layer and most of the tensors, but are only a part of their network.
INNER_PATTERN = re.compile(r"features\.|patch_embed\.|stem\.|trunk\.\d")


def is_pickled_module(value: Any) -> bool:
    return isinstance(value, Placeholder) and isinstance(value.attributes.get("_modules"), dict)


def is_optimizer_state(name: str, value: Any) -> bool:
    return bool(OPTIMIZER_PATTERN.fullmatch(name)) or (isinstance(value, dict) and "param_groups" in value)


def iter_tensors(content: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested dicts and pickled modules, with their keys joined by dots."""
    if is_pickled_module(content):
        for attribute in ("_parameters", "_buffers", "_modules"):
            yield from iter_tensors(content.attributes.get(attribute), prefix)
    elif isinstance(content, dict):
        for key, value in content.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value
            elif not is_optimizer_state(f"{prefix}{key}", value):
                yield from iter_tensors(value, f"{prefix}{key}.")


def select_prefix(state: StateDict, prefix: str) -> StateDict:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def is_convolution(name: str, tensor: Tensor) -> bool:
    return tensor.ndim == 4 and name.endswith("weight")


def _remove_heads(state: StateDict) -> StateDict:
    return {name: tensor for name, tensor in state.items() if not HEAD_PATTERN.match(name)}


def _get_priority(name: str) -> int:
    matches = (index for index, pattern in enumerate(PREFERRED_PATTERNS) if pattern.fullmatch(name))
    return next(matches, len(PREFERRED_PATTERNS))


def _is_network(name: str, state: StateDict) -> bool:
    has_several_layers = sum(tensor.ndim > 1 for tensor in state.values()) > 1
    return has_several_layers and not any(INNER_PATTERN.match(f"{name}.{key}") for key in state)


def _have_equal_shapes(first: StateDict, second: StateDict) -> bool:
    return first.keys() == second.keys() and all(first[name].shape == second[name].shape for name in first)


def find_backbone_prefixes(state: StateDict) -> list[str]:
    """Return the prefix of the backbone's keys, or several prefixes if no rule selects one of their networks.

    The search descends into the submodule that holds the input layer, while that is a whole network.
    """
    state = _remove_heads(state)
    convolutions = [name for name, tensor in state.items() if is_convolution(name, tensor)]
    rgb_layers = [name for name in convolutions if state[name].shape[1] == 3]
    child_names = dict.fromkeys(name.partition(".")[0] for name in rgb_layers or convolutions or state)
    children = {name: select_prefix(state, f"{name}.") for name in sorted(child_names, key=_get_priority)}
    best_name = next(iter(children), "")
    is_preferred = _get_priority(best_name) < len(PREFERRED_PATTERNS)
    networks = {name: child for name, child in children.items() if _is_network(name, child)}
    has_majority = 2 * sum(map(len, networks.values())) > len(state)
    are_networks = len(networks) == len(children) and (len(networks) == 1 or rgb_layers)
    if best_name not in networks or not (is_preferred or (has_majority and are_networks)):
        return [""]

    prefixes = {name: [f"{name}.{inner}" for inner in find_backbone_prefixes(networks[name])] for name in networks}
    all_prefixes = [prefix for group in prefixes.values() for prefix in group]
    best, *others = (_remove_heads(select_prefix(state, prefix)) for prefix in all_prefixes)
    if AVERAGE_PATTERN.fullmatch(best_name):  # a teacher of another architecture is not an average
        is_selected = all(_have_equal_shapes(best, other) for other in others)
    else:
        is_selected = is_preferred and [*map(_get_priority, networks)].count(_get_priority(best_name)) == 1
    if is_selected:
        return prefixes[best_name]
    are_equal = all(
        _have_equal_shapes(best, other) and all(best[key].equal(other[key]) for key in best) for other in others
    )
    return all_prefixes[:1] if are_equal else all_prefixes
