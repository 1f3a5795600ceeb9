import torch
from torch import Tensor

from . import dispatch


def warp_images_eagerly(images: Tensor, inverse: Tensor, normalization: Tensor, out: Tensor) -> None:
    """Resample `images` [N, C, H, W] bilinearly into `out`, with zero padding, and normalise as `render_views` does.

    `inverse` is float32 [N, 3, 3] and maps output to source, in pixels from the centre. Any strides are supported.
    """
    dispatch.get_backend(images).warp.warp_images(images, inverse, normalization, out)


warp_images = torch.library.custom_op("fastssl::warp_images", warp_images_eagerly, mutates_args=("out",))
