"""Projection and prediction heads."""

from torch import nn


def build_mlp(
    input_dim: int, hidden_dim: int, output_dim: int, layer_count: int = 2, last_bias: bool = True
) -> nn.Sequential:
    """Return `layer_count` linear layers with BatchNorm and ReLU between them. BatchNorm replaces their biases."""
    modules: list[nn.Module] = []
    for in_features in [input_dim, *[hidden_dim] * (layer_count - 2)]:
        modules += [nn.Linear(in_features, hidden_dim, bias=False), nn.BatchNorm1d(hidden_dim), nn.ReLU()]
    return nn.Sequential(*modules, nn.Linear(hidden_dim, output_dim, last_bias))
