"""GPU-capable augmentation for use in any training loop.

Each call runs torch operators that take their seed as a tensor, so it compiles without a graph break.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from fastssl.config.recipes import load_recipe
from fastssl.config.schema import AUGMENTATION_OPTIONS, Geo
from fastssl.config.train_config import ResolvedConfig
from fastssl.config.user_options import check_flags
from fastssl.engine.multi_view import InputSpec, build_group_renderer
from fastssl.objectives.base import GLOBAL, ViewGroup
from fastssl.runtime.kernel_checks import AUGMENTATION_KERNELS, verify_kernels
from fastssl_kernels import ops
from fastssl_pipelines.utils.errors import UsageError, format_suggestion
from fastssl_pipelines.views.geometry import sample_warps
from fastssl_pipelines.views.masks import render_masks
from fastssl_pipelines.views.renderer import ColorMode, Renderer, pin_if_cuda
from fastssl_pipelines.views.warp_config import PARAMETER_COUNTS

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MASK_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)


def _make_seed_tensor(seed: int | None) -> Tensor:
    return torch.randint(2**62, (), device="cpu") if seed is None else torch.tensor(seed, device="cpu")


def _to_supported_device_and_dtype(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, torch.dtype]:
    """Move `x` to a device that has kernels, and replace a `dtype` that they cannot write by float32."""
    half_dtypes = (torch.bfloat16, torch.float16) if x.is_cuda else (torch.bfloat16,)
    return x if x.is_cuda else x.cpu(), dtype if dtype in half_dtypes else torch.float32


@torch.library.custom_op("fastssl::random_warp", mutates_args=())
def _warp_randomly(x: Tensor, seed: Tensor, kind: str, distortion: float) -> tuple[Tensor, Tensor, Tensor]:
    image_count, channel_count, height, width = x.shape
    warps = sample_warps(int(seed), 0, image_count, height, width, kind, distortion)
    source, dtype = _to_supported_device_and_dtype(x, x.dtype)
    verify_kernels(source.device, dtype, ["warp_images"])
    params, matrix, inverse, identity_normalization = (
        pin_if_cuda(torch.from_numpy(array), source.device).to(source.device, non_blocking=True)
        for array in (*warps, np.repeat(np.array([[1], [0]], np.float32), channel_count, 1))
    )
    out = source.new_empty(x.shape, dtype=dtype)
    ops.warp_images_eagerly(source.to(dtype), inverse, identity_normalization, out)
    return out.to(x), params.to(x.device), matrix.to(x.device)


@_warp_randomly.register_fake
def _infer_warp_shapes(x: Tensor, seed: Tensor, kind: str, distortion: float) -> tuple[Tensor, Tensor, Tensor]:
    params = x.new_empty(x.shape[0], PARAMETER_COUNTS[kind], dtype=torch.float32)
    return x.new_empty(x.shape), params, params.new_empty(x.shape[0], 3, 3)


def warp(
    x: Tensor, kind: Literal["affine", "homography"] = "affine", seed: int | None = None, distortion: float = 0.5
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply an independent random warp to each image. No gradient flows back to `x`.

    Args:
        x: Floating-point images [N, C, H, W].
        kind: "affine", or "homography" for an affine warp followed by a perspective distortion.
        seed: Makes the call reproducible on any device. By default it is drawn from torch's generator.
        distortion: How far a homography can move each corner inwards, as a fraction of half the size, in [0, 1).

    Returns:
        The warped images, their parameters [N, 6 or 8], and the matrices [N, 3, 3] from source to output.
    """
    if x.ndim != 4 or not x.is_floating_point() or x.numel() == 0:
        raise UsageError(f"warp: x must be non-empty float images [N, C, H, W], got {x.dtype} {list(x.shape)}")
    if kind not in PARAMETER_COUNTS:
        raise UsageError(f"warp: kind must be 'affine' or 'homography', got {kind!r}")
    if not 0 <= distortion < 1:
        raise UsageError(f"warp: distortion must be in [0, 1), got {distortion}")
    return _warp_randomly(x.detach(), _make_seed_tensor(seed), kind, distortion)


@lru_cache(64)
def _get_renderer(config_json: str, device: torch.device, dtype: torch.dtype) -> Renderer:
    verify_kernels(device, dtype, AUGMENTATION_KERNELS)
    options, view_count, mean, std, color_mode = json.loads(config_json)
    config, input_spec = ResolvedConfig.from_options(options), InputSpec(mean, std, device, dtype, color_mode)
    return build_group_renderer(config.views, ViewGroup(GLOBAL, view_count), input_spec, config.geometry.warp_config)


@lru_cache(16)
def _describe_images(shape: torch.Size) -> np.ndarray:
    """Return the descriptors of a contiguous batch of `shape` [N, H, W, ...]."""
    descriptors = np.tile(np.array([0, *shape[1:3]], np.int64), (shape[0], 1))
    descriptors[:, 0] = np.arange(shape[0]) * shape[1:].numel()
    return descriptors


@torch.library.custom_op("fastssl::augment", mutates_args=())
def _augment_batch(batch: Tensor, seed: Tensor, config_json: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    pixels, kernel_dtype = _to_supported_device_and_dtype(batch, dtype)
    renderer = _get_renderer(config_json, pixels.device, kernel_dtype)
    params = renderer.sample_params(int(seed), 0, _describe_images(batch.shape))
    images = renderer.render(pixels.contiguous().view(-1), params, is_eager=True)
    # The targets are copied because an operator must not return a view into a larger tensor.
    return images.to(batch.device, dtype), params.warp_targets.to(batch.device, copy=True)


@_augment_batch.register_fake
def _infer_augment_shapes(batch: Tensor, seed: Tensor, config_json: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    options, view_count, *_ = json.loads(config_json)
    image_count, size, warp = batch.shape[0], options["size"], ResolvedConfig.from_options(options).geometry.warp_config
    images = batch.new_empty(view_count + bool(warp), image_count, size, size, batch.shape[3], dtype=dtype)
    targets = batch.new_empty((1, image_count, len(warp.parameter_names)) if warp else 0, dtype=torch.float32)
    return images.permute(0, 1, 4, 2, 3), targets


@torch.library.custom_op("fastssl::augment_masks", mutates_args=())
def _augment_masks(masks: Tensor, seed: Tensor, config_json: str) -> Tensor:
    source, dtype = _to_supported_device_and_dtype(masks, torch.float32)
    renderer = _get_renderer(config_json, source.device, dtype)
    params = renderer.sample_params(int(seed), 0, _describe_images(masks.shape))
    return render_masks(renderer, params, source.flatten()).to(masks.device)


@_augment_masks.register_fake
def _infer_mask_shape(masks: Tensor, seed: Tensor, config_json: str) -> Tensor:
    options, view_count, *_ = json.loads(config_json)
    return masks.new_empty(view_count + (options["geo"] != "none"), masks.shape[0], options["size"], options["size"])


class Augmented(NamedTuple):
    views: Tensor
    """[V, N, C, S, S], normalised and channels-last."""
    warped: Tensor | None
    """[N, C, S, S]: view 0, warped. None without `geo`."""
    params: Tensor | None
    """[N, 6 or 8]: the warp's parameters, or only those of `geo_component`. None without `geo`."""


class AugmentedWithMasks(NamedTuple):
    """The fields of `Augmented`, followed by the masks of its images."""

    views: Tensor
    warped: Tensor | None
    params: Tensor | None
    masks: Tensor
    """[V, N, S, S], in the dtype of the input masks."""
    warped_masks: Tensor | None
    """[N, S, S], with 255 where the warped view is black. None without `geo`."""


class Augment:
    """Renders all views of a uint8 batch [N, H, W, C], on the batch's device.

    Args:
        size: Height and width of each view, in pixels.
        views: Number of views of each image.
        geo: "affine" or "homography" also returns a warp of view 0, with its parameters.
        recipe: Name or path of the recipe that sets the augmentation.
        mean: Mean of each of the C channels, on a scale of 0 to 1.
        std: Standard deviation of each channel.
        dtype: The dtype of the views.
        colour: Whether three channels are RGB. Other channels are each augmented as a greyscale image.
        **options: Augmentation options of `fastssl train`, such as `min_area=0.2`, which override the recipe.
    """

    def __init__(
        self,
        size: int = 32,
        views: int = 2,
        geo: Geo = "none",
        recipe: str | Path = "byol",
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        dtype: torch.dtype = torch.float32,
        colour: bool = True,
        **options: Any,
    ) -> None:
        if views < 1:
            raise UsageError(f"Augment: views must be at least 1, got {views}")
        if not 0 < len(mean) == len(std) or min(std) <= 0:
            raise UsageError(f"Augment: expected a mean and a positive std for each channel, got {mean=} and {std=}")
        for name in options.keys() - set(AUGMENTATION_OPTIONS):
            hint = format_suggestion(name, AUGMENTATION_OPTIONS) or f": expected {', '.join(AUGMENTATION_OPTIONS)}"
            raise UsageError(f"Augment has no option {name}{hint}")
        config = load_recipe(recipe, size=size, geo=geo, **options).resolve_defaults(size)
        check_flags(config, options)
        if (warp_count := config.geometry.geo_modules) > 1:
            raise UsageError(f"Augment: geo_modules must be 1, got {warp_count}: pass other views to `fastssl.warp`")
        self.views = views
        self.geo = geo
        self.dtype = dtype
        self.channel_count = len(mean)
        color_mode: ColorMode = "colour or grey" if colour else "bands"
        self._config_json = json.dumps(
            [config.to_options(), views, [*map(float, mean)], [*map(float, std)], color_mode]
        )

    @overload
    def __call__(self, batch: Tensor, seed: int | None = None) -> Augmented: ...

    @overload
    def __call__(self, batch: Tensor, seed: int | None = None, *, masks: Tensor) -> AugmentedWithMasks: ...

    def __call__(
        self, batch: Tensor, seed: int | None = None, *, masks: Tensor | None = None
    ) -> Augmented | AugmentedWithMasks:
        """Augment uint8 `batch` [N, H, W, C]. By default, `seed` is drawn from torch's generator.

        Integer `masks` [N, H, W] are resampled with the geometry of each view, by nearest neighbour.
        """
        if batch.dtype != torch.uint8 or batch.ndim != 4 or batch.shape[3] != self.channel_count or batch.numel() == 0:
            raise UsageError(
                f"Augment: batch must be uint8 [N, H, W, {self.channel_count}], got {batch.dtype} {list(batch.shape)}: "
                "for NCHW, use permute(0, 2, 3, 1); for another channel count, pass a mean and a std for each channel"
            )
        if masks is not None and (masks.dtype not in MASK_DTYPES or masks.shape != batch.shape[:3]):
            expected, actual = f"uint8, int16, int32 or int64 {list(batch.shape[:3])}", list(masks.shape)
            raise UsageError(f"Augment: masks must be {expected}, got {masks.dtype} {actual}")
        seed_tensor, has_warp = _make_seed_tensor(seed), self.geo != "none"
        images, params = _augment_batch(batch, seed_tensor, self._config_json, self.dtype)
        augmented = Augmented(images[:-1], images[-1], params[0]) if has_warp else Augmented(images, None, None)
        if masks is None:
            return augmented
        masks = _augment_masks(masks, seed_tensor, self._config_json)
        return AugmentedWithMasks(*augmented, masks[: self.views], masks[-1] if has_warp else None)
