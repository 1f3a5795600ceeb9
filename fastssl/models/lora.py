"""Low-rank adaptation (LoRA; Hu et al., 2022) of linear layers."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.runtime.torch_internals import clone_module_tree
from fastssl_pipelines.utils.errors import UsageError


class LoraLinear(nn.Linear):
    """A linear layer whose weight is the frozen `base_weight` plus `lora_scale * lora_up @ lora_down`."""

    base_weight: nn.Parameter  # [out_features, in_features]
    lora_down: nn.Parameter  # [rank, in_features]
    lora_up: nn.Parameter  # [out_features, rank]
    lora_scale: float

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The merged weight. Some parents, such as BEiT's attention, read it instead of calling the layer."""
        return self.base_weight + self.lora_scale * (self.lora_up @ self.lora_down)

    def forward(self, x: Tensor) -> Tensor:
        # A pass through the merged weight would compute its full gradient, which costs as much as a forward pass.
        update = F.linear(self.lora_scale * F.linear(x, self.lora_down), self.lora_up)
        return F.linear(x, self.base_weight, self.bias) + update


def add_adapters(backbone: nn.Module, rank: int) -> None:
    """Add an adapter to each trainable `nn.Linear`, in place, and freeze all else. The outputs do not change."""
    owner_counts = Counter(parameter for layer in backbone.modules() for parameter in layer.parameters(recurse=False))
    linear_layers: list[Any] = [layer for layer in backbone.modules() if type(layer) is nn.Linear]
    # A tied weight cannot hold the merged updates of several layers.
    layers = [layer for layer in linear_layers if layer.weight.requires_grad and owner_counts[layer.weight] == 1]
    if not layers:
        raise UsageError(f"--lora-rank {rank} finds no trainable nn.Linear layer in the backbone: pass --lora-rank 0")
    backbone.requires_grad_(False)
    for layer in layers:
        layer.base_weight = layer.weight
        del layer.weight
        layer.lora_down = nn.Parameter(torch.randn(rank, layer.in_features) * layer.in_features**-0.5)
        layer.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank))
        # With this scale, an Adam step changes the merged weight by about the learning rate, as without LoRA.
        layer.lora_scale = (layer.in_features / rank) ** 0.5
        layer.__class__ = LoraLinear


def merge_adapters(backbone: nn.Module) -> nn.Module:
    """Return `backbone` with plain linear layers and its original keys. `backbone` itself is not modified."""
    if not any(isinstance(layer, LoraLinear) for layer in backbone.modules()):
        return backbone
    merged = clone_module_tree(backbone)
    for layer in merged.modules():
        if isinstance(layer, LoraLinear):
            weight = nn.Parameter(layer.weight.detach())
            del layer.base_weight, layer.lora_down, layer.lora_up, layer.lora_scale
            layer.__class__ = nn.Linear  # type: ignore[assignment]
            layer.register_parameter("weight", weight)
    return merged
