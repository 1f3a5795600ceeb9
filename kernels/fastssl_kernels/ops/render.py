import torch
from torch import Tensor

from . import dispatch


def allocate_unnormalized(pixels: Tensor, count: int, channels: int, size: int) -> Tensor:
    """Allocate the `unnormalized` argument of `render_views`, in the memory format of the backend for `pixels`."""
    memory_format = dispatch.get_backend(pixels).render.UNNORMALIZED_MEMORY_FORMAT
    shape = count, channels, size, size
    return torch.empty(shape, dtype=torch.float32, device=pixels.device, memory_format=memory_format)


def render_views_eagerly(
    pixels: Tensor,
    descriptors: Tensor,
    params: Tensor,
    blur_radius: int,
    normalization: Tensor,
    out: Tensor,
    unnormalized: Tensor,
    is_upright: bool = False,
    is_rgb: bool = True,
) -> None:
    """Crop, flip, rotate, jitter, convert to greyscale, blur, solarise and normalise every view of a batch.

    `render_views` is this function as an operator, whose first call imports torch's compiler, which takes seconds.

    Args:
        pixels: Flat uint8 buffer of images [H, W, C].
        descriptors: int64 [N, 3], each image's offset in `pixels`, height and width.
        params: float32 [V, N, COLUMN_COUNT], as described in `parameter_layout`.
        blur_radius: Maximum radius of the Gaussian blur, in pixels.
        normalization: float32 [2, C]. The output is `view * normalization[0] + normalization[1]`.
        out: Contiguous [V, N, S, S, C].
        unnormalized: [M, C, S, S] from `allocate_unnormalized`. Receives the first M views before normalisation.
        is_upright: Whether no orientation has a bit other than FLIP_X, which selects a faster GPU kernel.
        is_rgb: Whether the channels are RGB. Otherwise each channel is augmented as a greyscale image.
    """
    tensors = pixels, descriptors, params, normalization, out, unnormalized
    dispatch.get_backend(pixels).render.render_views(tensors, blur_radius, is_upright, is_rgb)


render_views = torch.library.custom_op(
    "fastssl::render_views", render_views_eagerly, mutates_args=("out", "unnormalized")
)


def limit_brightness_eagerly(pixels: Tensor, descriptors: Tensor, channels: int, is_rgb: bool, params: Tensor) -> None:
    """Reduce each brightness factor that would raise its crop's mean above MAX_MEAN_BRIGHTNESS, but not below 1.

    With `is_rgb`, only greyscale images are affected. The tensors are those of `render_views`.
    """
    dispatch.get_backend(pixels).render.limit_brightness(pixels, descriptors, channels, is_rgb, params)


limit_brightness = torch.library.custom_op(
    "fastssl::limit_brightness", limit_brightness_eagerly, mutates_args=("params",)
)
