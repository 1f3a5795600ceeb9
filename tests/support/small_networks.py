"""Tiny backbones registered with timm, so that stored runs of them fit in the repository."""

from timm.models import register_model
from torch import nn


class Untraceable(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.shape[1] == 3 else -x)


def _make_layers():
    blocks = [nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 1, bias=False)]
    return [*blocks, nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]


@register_model
def small_traceable(**_):
    return nn.Sequential(*_make_layers())


@register_model
def small_untraceable(**_):
    return Untraceable(*_make_layers())
