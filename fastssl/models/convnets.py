"""Small backbones for CPUs. `export` prints their source code, so they may use only `torch` and `nn`."""

import inspect
from collections.abc import Callable

import torch
from torch import nn


def make_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, pool: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.MaxPool2d(2) if pool else nn.Identity(), nn.BatchNorm2d(out_channels), nn.ReLU())


def build_convnet(in_channels: int = 3) -> nn.Sequential:
    blocks = [make_conv_block(in_channels, 32, pool=True), make_conv_block(32, 96, pool=True)]
    blocks += [make_conv_block(96, 192), make_conv_block(192, 512, kernel_size=1)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class MultiLayerPooling(nn.Module):
    """Concatenates the mean and the root mean square of each channel of every block but the first."""

    def __init__(self, *blocks: nn.Module) -> None:
        super().__init__()
        self.trunk = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def pool_feature_map(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x.mean((2, 3)), (x.square().mean((2, 3)) + 1e-12).sqrt()], 1)

    def extract_features(self, x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the pooled features, and the feature maps that they pool."""
        stem, *blocks, _, _ = self.trunk
        x = stem(x)
        feature_maps = [x := block(x) for block in blocks]
        return torch.cat([self.pool_feature_map(feature_map.float()) for feature_map in feature_maps], 1), feature_maps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.extract_features(x)[0]


class RegionPooling(MultiLayerPooling):
    """Takes each channel's root mean square under three Gaussian windows: on the top, the bottom and the centre."""

    regions: torch.Tensor

    def __init__(self, *blocks: nn.Module) -> None:
        super().__init__(*blocks)
        # Each row is a window's centre along y, and its sharpness along y and x. The image spans -1 to 1.
        self.register_buffer("regions", torch.tensor([[-0.7, 2.5, 0.5], [0.7, 2.5, 0.5], [0.0, 2.0, 2.0]]))

    def pool_feature_map(self, x: torch.Tensor) -> torch.Tensor:
        rows, columns = ((2 * torch.arange(length, device=x.device) + 1) / length - 1 for length in x.shape[2:])
        center, sharpness_y, sharpness_x = self.regions.T[:, :, None, None]
        weights = (-sharpness_y * (rows[:, None] - center) ** 2 - sharpness_x * columns**2).flatten(1).softmax(1)
        return (weights @ x.square().flatten(2).mT + 1e-12).float().sqrt().flatten(1)


def build_convnet6(in_channels: int = 3, pooling: type[MultiLayerPooling] = MultiLayerPooling) -> MultiLayerPooling:
    blocks = [make_conv_block(in_channels, 32, pool=True), make_conv_block(32, 128, pool=True)]
    blocks += [make_conv_block(128, 128), make_conv_block(128, 128), make_conv_block(128, 256)]
    return pooling(*blocks, make_conv_block(256, 256, kernel_size=1))


def build_convnet6r(in_channels: int = 3) -> MultiLayerPooling:
    return build_convnet6(in_channels, RegionPooling)


# Each backbone's builder, preceded by the definitions that it needs.
DEFINITIONS: dict[str, list[Callable[..., nn.Module]]] = {
    "convnet": [make_conv_block, build_convnet],
    "convnet6": [make_conv_block, MultiLayerPooling, build_convnet6],
    "convnet6r": [make_conv_block, MultiLayerPooling, RegionPooling, build_convnet6, build_convnet6r],
}
CONVNETS = {name: definitions[-1] for name, definitions in DEFINITIONS.items()}


def generate_convnet_code(name: str, in_channels: int) -> str:
    return "\n".join([*map(inspect.getsource, DEFINITIONS[name]), f"model = {CONVNETS[name].__name__}({in_channels})"])


def get_training_trunk(backbone: nn.Module) -> nn.Module:
    """Return the part that is trained. A loss on earlier blocks too would make them as invariant as the last one."""
    return backbone.trunk if isinstance(backbone, MultiLayerPooling) else backbone
