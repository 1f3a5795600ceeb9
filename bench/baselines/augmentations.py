"""fastssl's augmentations in torchvision and in kornia, each in its fastest form."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import kornia.augmentation as K
import torch
from torch import Tensor, nn
from torchvision.transforms import v2

from fastssl.augment import IMAGENET_MEAN, IMAGENET_STD
from fastssl.config.train_config import ResolvedConfig
from fastssl.engine.multi_view import JITTER_PROBABILITY
from fastssl.runtime import torch_internals
from fastssl_pipelines.views.geometry import MAX_ANGLE, MAX_SCALE_CHANGE, MAX_SHEAR, MAX_TRANSLATION
from fastssl_pipelines.views.parameters import SIGMA_RANGE
from timing import Benchmark

KORNIA_WARMUP_CALLS = 6  # different random parameters may trigger recompilation
AFFINE_RANGES: tuple[Any, Any, Any, Any] = (
    MAX_ANGLE,
    (MAX_TRANSLATION, MAX_TRANSLATION),
    (1 - MAX_SCALE_CHANGE, 1 + MAX_SCALE_CHANGE),
    (-MAX_SHEAR, MAX_SHEAR) * 2,
)


def warp_with_torchvision(image: Tensor) -> tuple[Tensor, Tensor]:
    height, width = image.shape[-2:]
    angle, shift, scale, shear = v2.RandomAffine.get_params(
        [-MAX_ANGLE, MAX_ANGLE], *AFFINE_RANGES[1:], [width, height]
    )
    warped = v2.functional.affine(image, angle, shift, scale, shear, v2.InterpolationMode.BILINEAR)
    phi = angle / 360, shift[1] / height, shift[0] / width, scale, shear[1] / MAX_SHEAR, shear[0] / MAX_SHEAR
    return warped, torch.tensor(phi)


class TorchvisionViews:
    """Augments one uint8 image [3, H, W], since torchvision would use the same parameters for a whole batch."""

    def __init__(self, config: ResolvedConfig) -> None:
        assert config.views.blur_radius
        self.config = config
        self.view = v2.Compose(
            [
                v2.RandomResizedCrop(config.views.get_view_sizes()[0], (config.views.min_area, 1)),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(*config.views.jitter)], JITTER_PROBABILITY),
                v2.RandomGrayscale(config.views.grey),
                v2.RandomApply([v2.GaussianBlur(2 * config.views.blur_radius + 1, SIGMA_RANGE)], config.views.blur),
            ]
        )
        self.solarize = v2.RandomSolarize(128, config.views.solarise)
        self.normalize = v2.Compose(
            [v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD, True)]
        )

    def __call__(self, image: Tensor) -> Tensor:
        views = [
            self.solarize(self.view(image)) if view % 2 else self.view(image)
            for view in range(self.config.objective.view_count)
        ]
        if self.config.geometry.geo != "none":
            views.append(warp_with_torchvision(views[0])[0])
        return self.normalize(torch.stack(views))


def get_mean_and_std(channel_count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return (IMAGENET_MEAN, IMAGENET_STD) if channel_count == 3 else ((0.5,) * channel_count, (0.25,) * channel_count)


def _make_kornia_jitter(config: ResolvedConfig, channel_count: int) -> list[Any]:
    """kornia's ColorJitter is RGB only, so other channel counts get brightness and contrast alone."""
    if channel_count == 3:
        return [K.ColorJitter(*config.views.jitter, p=JITTER_PROBABILITY), K.RandomGrayscale(p=config.views.grey)]
    brightness, contrast = ((1 - strength, 1 + strength) for strength in config.views.jitter[:2])
    return [K.RandomBrightness(brightness, p=JITTER_PROBABILITY), K.RandomContrast(contrast, p=JITTER_PROBABILITY)]


class KorniaViews(nn.Module):
    """Augments a uint8 batch [N, H, W, C]. All views form one batch, which amortises kornia's overhead."""

    def __init__(
        self, config: ResolvedConfig, device: torch.device, rng_on_device: bool = False, channel_count: int = 3
    ) -> None:
        super().__init__()
        assert config.views.blur_radius
        self.config = config
        image_size = config.views.get_view_sizes()[0]
        self.view = nn.Sequential(
            # The default mode crops each image separately, which is faster only for large images on a CPU.
            K.RandomResizedCrop(
                (image_size, image_size),
                (config.views.min_area, 1),
                cropping_mode="slice" if image_size > 64 and device.type == "cpu" else "resample",
            ),
            K.RandomHorizontalFlip(),
            *_make_kornia_jitter(config, channel_count),
            *(
                [K.RandomGaussianBlur(2 * config.views.blur_radius + 1, SIGMA_RANGE, p=config.views.blur)]
                if config.views.blur
                else []
            ),
        )
        self.solarize = K.RandomSolarize((0.5, 0.5), 0, p=config.views.solarise)
        self.warp = K.RandomAffine(*AFFINE_RANGES, p=1)
        self.mean, self.std = (
            torch.tensor(values, device=device).view(channel_count, 1, 1) for values in get_mean_and_std(channel_count)
        )
        for module in (*self.view, self.solarize, self.warp) if rng_on_device else ():
            module.set_rng_device_and_dtype(device, torch.float32)

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the views [V, N, C, S, S], with any warped view last, and the warp parameters."""
        count = len(batch)
        params = None
        images = (batch.permute(0, 3, 1, 2) / 255).repeat(self.config.objective.view_count, 1, 1, 1)
        views = self.view(images).unflatten(0, (-1, count))
        if self.config.views.solarise:
            views[1::2] = self.solarize(views[1::2].flatten(0, 1)).unflatten(0, (-1, count))
        if self.config.geometry.geo != "none":
            views = torch.cat([views, self.warp(views[0])[None]])
            sampled = self.warp._params
            columns = (
                sampled["angle"] / 360,
                *(sampled["translations"].flip(1) / views.shape[-1]).T,
                sampled["scale"][:, 0],
            )
            params = torch.stack([*columns, sampled["shear_y"] / MAX_SHEAR, sampled["shear_x"] / MAX_SHEAR], 1)
            params = params.to(batch.device, non_blocking=True)
        return views.sub_(self.mean).div_(self.std), params


def build_kornia_variants(config: ResolvedConfig, batch: Tensor) -> dict[str, Callable[[Tensor], Any]]:
    """Return each way to run kornia on batches like `batch`. The compiled variants allow graph breaks."""
    build_views = partial(KorniaViews, config, batch.device, channel_count=batch.shape[3])
    variants = {"kornia": build_views()} | (
        {"kornia, drawing on the GPU": build_views(rng_on_device=True)} if batch.is_cuda else {}
    )
    torch_internals.raise_recompile_limit()
    return {**variants, **{f"{name}, compiled": torch.compile(variant) for name, variant in variants.items()}}


@cache
def find_fastest_kornia(
    config: ResolvedConfig, shape: tuple[int, ...], device: torch.device
) -> Callable[[Tensor], Any]:
    batch = torch.randint(256, shape, dtype=torch.uint8, device=device)
    bench = Benchmark(device, rounds=1, seconds=0, drain=False)
    seconds = {}
    for name, variant in build_kornia_variants(config, batch).items():
        try:
            bench.time_calls(partial(variant, batch), KORNIA_WARMUP_CALLS)
            seconds[variant] = bench.time_calls(partial(variant, batch), 3)
        except Exception as error:  # the other variants are still timed
            print(f"{name} does not run: {error!r:.200}", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)
