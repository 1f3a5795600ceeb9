"""The correspondence between a checkpoint's tensors and a backbone's, which converts values in both directions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Literal

import torch
from torch import Tensor, nn

from fastssl.models.checkpoints import resampling
from fastssl.models.checkpoints.checkpoint import Checkpoint
from fastssl.models.checkpoints.names import iter_name_maps
from fastssl.models.checkpoints.search import HEAD_PATTERN, select_prefix
from fastssl.models.weights import StateDict
from fastssl.runtime.lazy_imports import timm

Conversion = Literal["copy", "reshape", "resample", "adapt_channels"]
# Buffers that do not affect the features, or that a network computes itself. Either side may lack them.
OPTIONAL_PATTERN = re.compile(r"\b(num_batches_tracked|relative_position_index|relative_coords_table|attn_mask)$")


@dataclass(frozen=True, eq=False)
class TensorMapping:
    checkpoint: Checkpoint
    backbone: nn.Module
    expected: StateDict
    """The state dict of `backbone`."""
    prefix: str
    """The prefix under which `checkpoint` has the tensors."""
    sources: dict[str, str]
    """For each name in `expected` that has one, its key in `checkpoint.all_tensors`."""

    @cached_property
    def _folded_names(self) -> tuple[str, str] | None:
        """DINOv2 with registers has a position for the class token, which timm adds to the token itself."""
        for name in self.sources:
            token_name = name.removesuffix("pos_embed") + "cls_token"
            if name.endswith("pos_embed") and token_name in self.sources:
                tables = self.checkpoint.all_tensors[self.sources[name]], self.expected[name]
                if [resampling.count_prefix_tokens(table.shape[1]) for table in tables if table.ndim == 3] == [1, 0]:
                    return token_name, name
        return None

    def _get_source(self, name: str) -> Tensor:
        tensor = self.checkpoint.all_tensors[self.sources[name]]
        return tensor[:, 1:] if self._folded_names and name == self._folded_names[1] else tensor

    def _select_conversion(self, name: str) -> Conversion | None:
        shape, new_shape = self._get_source(name).shape, self.expected[name].shape
        if shape == new_shape:
            return "copy"
        if OPTIONAL_PATTERN.search(name):
            return None
        if len(shape) != len(new_shape) and shape[:1] == new_shape[:1] and shape.numel() == new_shape.numel():
            return "reshape"  # a linear layer as a convolution, or a broadcast scale
        if resampling.can_resample(name, shape, new_shape):
            return "resample"
        if len(shape) == 4 and shape == (*new_shape[:1], 3, *new_shape[2:]):
            return "adapt_channels"
        return None

    @cached_property
    def conversions(self) -> dict[str, Conversion]:
        return {name: conversion for name in self.sources if (conversion := self._select_conversion(name))}

    def list_converted(self, conversion: Conversion) -> list[str]:
        return [name for name, value in self.conversions.items() if value == conversion]

    @cached_property
    def mismatched_names(self) -> list[str]:
        """The backbone's tensors that the checkpoint lacks, or has in another shape."""
        return [name for name in self.expected if name not in self.conversions and not OPTIONAL_PATTERN.search(name)]

    @cached_property
    def unused_keys(self) -> list[str]:
        used_keys = {*self.sources.values(), *(self.prefix + name for name, _ in self.backbone.named_buffers())}
        return [key for key in self.checkpoint.all_tensors if key not in used_keys and not OPTIONAL_PATTERN.search(key)]

    @cached_property
    def unexpected_names(self) -> list[str]:
        """The tensors of the checkpoint's backbone that `backbone` lacks, other than those of heads."""
        classifier = getattr(self.backbone, "pretrained_cfg", {}).get("classifier") or ()
        classifiers = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
        prefix = self.checkpoint.prefix
        names = [key.removeprefix(prefix) for key in self.unused_keys if key.startswith(prefix)]
        return [name for name in names if not name.startswith(classifiers) and not HEAD_PATTERN.match(name)]

    @property
    def error_count(self) -> int:
        return len(self.mismatched_names) + len(self.unexpected_names)

    def convert(self) -> StateDict:
        """Return the checkpoint's values with the backbone's names, shapes and dtypes."""
        state = {}
        for name, conversion in self.conversions.items():
            expected = self.expected[name]
            tensor = self._get_source(name).to(expected.dtype)
            if conversion == "resample":
                tensor = resampling.resample_table(tensor, expected.shape)
            elif conversion == "adapt_channels":
                tensor = timm.models.adapt_input_conv(expected.shape[1], tensor)
            state[name] = tensor.reshape(expected.shape)
        if self._folded_names:
            token_name, table_name = self._folded_names
            state[token_name] = state[token_name] + self.checkpoint.all_tensors[self.sources[table_name]][:, :1]
        return state

    def invert(self) -> StateDict:
        """Return the backbone's values with the checkpoint's keys and shapes. It must have the checkpoint's channels.

        Where `convert` loses information, the result is the checkpoint's tensor plus the change since `convert`.
        """
        initial_state, state = self.convert(), {}
        for name, conversion in self.conversions.items():
            key, tensor = self.sources[name], self.expected[name].cpu()
            original = self.checkpoint.all_tensors[key]
            if conversion == "resample" or name in (self._folded_names or ()):
                change = tensor - initial_state[name]
                if conversion == "resample":
                    change = resampling.resample_table(change, self._get_source(name).shape)
                if change.shape != original.shape:  # the class token's position is unchanged
                    change = torch.cat([torch.zeros_like(change[:, :1]), change], 1)
                tensor = original + change
            state[key] = tensor.reshape(original.shape)
        return state


def list_ancestors(prefix: str) -> list[str]:
    """Return the module paths in `prefix`, longest first: `a.b.`, `a.` and the empty one for `a.b.c`."""
    return [prefix[: match.end()] for match in re.finditer(r"^|\.", prefix)][::-1]


def _iter_mappings(checkpoint: Checkpoint, backbone: nn.Module) -> Iterator[TensorMapping]:
    expected = backbone.state_dict()
    # A custom module may contain more than the checkpoint's backbone, or only wrap a network.
    for prefix in list_ancestors(checkpoint.prefix):
        state = select_prefix(checkpoint.all_tensors, prefix)
        for wrapper_prefix in list_ancestors(commonprefix(list(expected))):  # noqa: RUF071
            inner_state = select_prefix(expected, wrapper_prefix)
            for names in iter_name_maps(state, inner_state, backbone):
                sources = {wrapper_prefix + name: prefix + names[name] for name in inner_state if name in names}
                yield TensorMapping(checkpoint, backbone, expected, prefix, sources)


def find_mapping(checkpoint: Checkpoint, backbone: nn.Module) -> TensorMapping:
    """Return the first mapping without errors, or else the one that pairs the most tensors."""
    mappings = []
    for mapping in _iter_mappings(checkpoint, backbone):
        if not mapping.error_count:
            return mapping
        mappings.append(mapping)
    return max(mappings, key=lambda mapping: (len(mapping.conversions), len(mapping.sources)))
