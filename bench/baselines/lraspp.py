"""Trains torchvision's LR-ASPP on a dilated MobileNetV3-Large within a CPU time budget, and returns its mIoU.

The backbone has timm's ImageNet weights. The augmentations follow torchvision's segmentation reference: a random scale,
a crop and a horizontal flip. AdamW replaces its SGD, which converges more slowly in runs this short.
"""

import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.models.segmentation import LRASPP
from torchvision.transforms import v2

BACKBONE = "mobilenetv3_large_100.ra_in1k"
BATCH_SIZE = 4
IGNORE_INDEX = 255
WARMUP_FRACTION = 0.05
NORMALIZE = v2.Compose(
    [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


class DilatedBackbone(nn.Module):
    """Returns the two feature maps that `lraspp_mobilenet_v3_large` uses: 40 channels and 960."""

    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model(BACKBONE, pretrained=True, features_only=True, output_stride=16)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages = self.network(images)
        return {"low": stages[2], "high": stages[4]}


def read_pairs(directory: Path) -> list[tuple[Tensor, Tensor]]:
    return [
        (
            tv_tensors.Image(Image.open(directory / "images" / path.name)),
            tv_tensors.Mask(torch.from_numpy(np.array(Image.open(path)))),
        )
        for path in sorted((directory / "masks").iterdir())
    ]


def train_and_score(
    source: Path, class_count: int, size: int, seconds: float, lr: float, weight_exponent: float, seed: int
) -> float:
    """Train on `source`/train for `seconds` of CPU time. A class is weighted by its area to the `-weight_exponent`."""
    start_time = time.process_time()
    torch.manual_seed(seed)
    pairs = read_pairs(source / "train")
    areas = sum(torch.bincount(mask.flatten(), minlength=256)[:class_count] for _, mask in pairs)
    weights = torch.as_tensor(areas).clamp_min(1).float() ** -weight_exponent
    model = LRASPP(DilatedBackbone(), 40, 960, class_count).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    augment = v2.Compose([v2.RandomResizedCrop(size, (0.4, 1)), v2.RandomHorizontalFlip(), NORMALIZE])
    while (progress := (time.process_time() - start_time) / seconds) < 1:
        samples = [augment(*pairs[index]) for index in torch.randperm(len(pairs))[:BATCH_SIZE]]
        images, masks = map(torch.stack, zip(*samples, strict=True))
        optimizer.param_groups[0]["lr"] = lr * min(progress / WARMUP_FRACTION, (1 - progress) ** 0.9)
        logits = model(images.contiguous(memory_format=torch.channels_last))["out"]
        optimizer.zero_grad()
        F.cross_entropy(logits, masks.long(), weights, ignore_index=IGNORE_INDEX).backward()
        optimizer.step()
    matrix = np.zeros((class_count, class_count), int)
    with torch.no_grad():
        for image, mask in read_pairs(source / "test"):
            logits = model.eval()(NORMALIZE(v2.functional.resize(image, [size, size]))[None])["out"]
            predicted = F.interpolate(logits, mask.shape, mode="bilinear")[0].max(0).indices
            matrix += confusion_matrix(mask.flatten(), predicted.flatten(), labels=np.arange(class_count))
    unions = matrix.sum(0) + matrix.sum(1) - matrix.diagonal()
    return round(100 * float(np.mean(matrix.diagonal()[unions > 0] / unions[unions > 0])), 2)
