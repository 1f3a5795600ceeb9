"""lightly's BYOL and SimCLR examples, extended to K target networks and the geometry head."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightly.loss import NegativeCosineSimilarity, NTXentLoss
from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead, SimCLRProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from lightly.transforms import BYOLView1Transform, BYOLView2Transform
from lightly.transforms.simclr_transform import SimCLRViewTransform
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import v2

from baselines.augmentations import find_fastest_kornia, warp_with_torchvision
from fastssl.augment import IMAGENET_MEAN, IMAGENET_STD
from fastssl.config.train_config import MAX_SMALL_IMAGE_SIZE, ResolvedConfig
from fastssl.models import backbones
from fastssl.models.convnets import get_training_trunk
from fastssl.models.heads import build_mlp
from fastssl.objectives import warp_regression
from fastssl.runtime import hardware, torch_internals
from fastssl.training.backbone_setup import build_initial_backbone
from fastssl_pipelines.utils.threads import get_core_count

Inputs = tuple[list[Tensor], Tensor | None]  # the views with any warp last, and its parameters
# From lightly's examples/pytorch/byol.py and simclr.py.
LR = 0.06
HEADS = {"byol": (1024, 256), "simclr": (512, 128)}
WORKER_COUNT = min(8, get_core_count())


class _InMemoryDataset(Dataset):
    """Returns augmented PIL images from an in-memory array, like torchvision's CIFAR10."""

    def __init__(self, images: np.ndarray, config: ResolvedConfig) -> None:
        self.images = images
        self.has_warp = config.geometry.geo != "none"
        image_size = config.views.get_view_sizes()[0]
        options: dict[str, Any] = {"input_size": image_size, "normalize": None}
        if image_size <= MAX_SMALL_IMAGE_SIZE:
            options["gaussian_blur"] = 0.0  # as the examples do for CIFAR-10
        classes = (
            (BYOLView1Transform, BYOLView2Transform) if config.objective.method == "byol" else (SimCLRViewTransform,)
        )
        self.transforms = [classes[view % len(classes)](**options) for view in range(config.objective.view_count)]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[list[Tensor], Tensor]:
        image = Image.fromarray(self.images[index])
        params = torch.empty(0)
        views = [transform(image) for transform in self.transforms]
        if self.has_warp:
            warped, params = warp_with_torchvision(views[0])
            views.append(warped)
        return [v2.functional.normalize(view, IMAGENET_MEAN, IMAGENET_STD) for view in views], params


def iter_documented_inputs(images: np.ndarray, config: ResolvedConfig, device: torch.device) -> Iterator[Inputs]:
    dataset = _InMemoryDataset(images, config)
    sampler = RandomSampler(dataset, num_samples=10**9)  # no pause between epochs
    for views, params in DataLoader(dataset, config.schedule.batch_size, sampler=sampler, num_workers=WORKER_COUNT):
        yield [view.to(device) for view in views], params.to(device)


def iter_tuned_inputs(images: np.ndarray, config: ResolvedConfig, device: torch.device) -> Iterator[Inputs]:
    resident = torch.from_numpy(images).to(device)
    augment = find_fastest_kornia(config, (config.schedule.batch_size, *images.shape[1:]), device)
    while True:
        views, params = augment(resident[torch.randint(len(images), (config.schedule.batch_size,), device=device)])
        yield [view.contiguous(memory_format=torch.channels_last) for view in views], params


def _encode_images(backbone: nn.Module, heads: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    features = backbone(images)
    return features, heads(features)


class LightlyTrainStep:
    """Each call is one training step, with the heads, views, loader and optimiser of lightly's example.

    If `tuned` is set, it uses fastssl's head sizes, kornia's views, bf16, channels-last and fused SGD.
    """

    def __init__(
        self,
        images: np.ndarray,
        config: ResolvedConfig,
        device: torch.device,
        tuned: bool,
        compile_mode: str | None = None,
    ) -> None:
        self.config = config
        self.device = device
        self.decays = config.objective.target_decays
        self.inputs = (iter_tuned_inputs if tuned else iter_documented_inputs)(images, config, device)
        self.use_bf16 = tuned and hardware.has_native_bf16(device)
        self.backbone = get_training_trunk(build_initial_backbone(config)[0])
        feature_dim = backbones.infer_feature_dim(self.backbone, config.views.get_view_sizes()[0])
        is_byol = config.objective.method == "byol"
        sizes = (config.objective.hidden, config.objective.projection) if tuned else HEADS[config.objective.method]
        projector = (BYOLProjectionHead if is_byol else SimCLRProjectionHead)(feature_dim, *sizes)
        self.heads = nn.Sequential(projector, BYOLPredictionHead(sizes[1], *sizes) if is_byol else nn.Identity())
        self.geo_head = build_mlp(feature_dim, warp_regression.HIDDEN_DIM, 6)
        self.encoder = nn.ModuleList([self.backbone, projector])
        online = nn.ModuleList([self.backbone, self.heads, self.geo_head])
        online.to(device, memory_format=torch.channels_last if tuned else torch.contiguous_format)  # type: ignore[call-overload]
        self.targets = [copy.deepcopy(self.encoder) for _ in range(config.objective.branches * is_byol)]
        for target in self.targets:
            deactivate_requires_grad(target)
        self.criterion = NegativeCosineSimilarity() if is_byol else NTXentLoss(config.objective.temperature)
        self.optimizer: torch.optim.Optimizer = torch.optim.SGD(online.parameters(), LR, fused=tuned or None)
        self.encode: Callable[..., tuple[Tensor, Tensor]] = _encode_images
        if compile_mode:
            torch_internals.raise_recompile_limit()
            self.encode = torch.compile(_encode_images, mode=compile_mode, dynamic=False)

    def __call__(self) -> Tensor:
        images, params = next(self.inputs)
        views = images[: self.config.objective.view_count]
        torch.compiler.cudagraph_mark_step_begin()
        self.optimizer.zero_grad()
        for target, decay in zip(self.targets, self.decays, strict=False):
            update_momentum(self.encoder, target, decay)
        with torch.autocast(self.device.type, torch.bfloat16, self.use_bf16):
            with torch.no_grad():
                projections = [[self.encode(*target, view)[1] for target in self.targets] for view in views]
            features, outputs = zip(*(self.encode(self.backbone, self.heads, view) for view in views), strict=True)
            pairs = [(p, z) for i, p in enumerate(outputs) for j, zs in enumerate(projections) if i != j for z in zs]
            if pairs:  # one batched loss call
                loss = self.criterion(*map(torch.cat, zip(*pairs, strict=True)))
            else:
                loss = torch.stack([self.criterion(*pair) for pair in itertools.combinations(outputs, 2)]).mean()
            if self.config.geometry.geo != "none":
                warped = self.encode(self.backbone, nn.Identity(), images[-1])[0]
                loss = loss + nn.functional.mse_loss(self.geo_head(features[0] - warped).float(), params)  # type: ignore[arg-type]
        loss.backward()
        self.optimizer.step()
        return loss.detach()
