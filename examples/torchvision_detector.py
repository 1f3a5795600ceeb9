"""Fine-tunes torchvision's Faster R-CNN on an exported convolutional backbone.

fastssl export runs/mine --out backbone/
python examples/torchvision_detector.py backbone/
"""

import argparse

import timm
import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

IMAGE_SIZE = 96


class PyramidBackbone(nn.Module):
    """The backbone's last four stages under a feature pyramid, named as Faster R-CNN expects."""

    out_channels = 64

    def __init__(self, directory: str) -> None:
        super().__init__()
        self.body = timm.create_model(
            f"local-dir:{directory}", pretrained=True, features_only=True, out_indices=(-4, -3, -2, -1)
        )
        self.fpn = FeaturePyramidNetwork(self.body.feature_info.channels(), self.out_channels, LastLevelMaxPool())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn({str(level): maps for level, maps in enumerate(self.body(images))})


def build_detector(directory: str, class_count: int) -> FasterRCNN:
    backbone = PyramidBackbone(directory)
    config = backbone.body.pretrained_cfg
    # The detector normalises its input, so it needs the backbone's mean and std.
    normalization = {"image_mean": config["mean"], "image_std": config["std"]}
    return FasterRCNN(backbone, class_count + 1, min_size=IMAGE_SIZE, box_batch_size_per_image=32, **normalization)


def make_sample() -> tuple[Tensor, dict[str, Tensor]]:
    """Return an image in [0, 1] with a bright square, and its box. Replace this with your own dataset."""
    left, top = torch.randint(IMAGE_SIZE - 32, (2,)).tolist()
    image = torch.rand(3, IMAGE_SIZE, IMAGE_SIZE) / 2
    image[:, top : top + 32, left : left + 32] += 0.5
    return image, {"boxes": torch.tensor([[left, top, left + 32.0, top + 32.0]]), "labels": torch.tensor([1])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    model = build_detector(arguments.directory, class_count=1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    for step in range(arguments.steps):
        images, targets = zip(*(make_sample() for _ in range(2)), strict=True)
        loss = sum(model(list(images), list(targets)).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step + 1}: loss {loss.item():.3f}")
    image, target = make_sample()
    with torch.no_grad():
        print("target:", target["boxes"].tolist(), "predicted:", model.eval()([image])[0]["boxes"][:1].round().tolist())
