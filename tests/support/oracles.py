"""Reference implementations of the augmentation kernels, with torchvision in float64."""

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from fastssl_kernels import parameter_layout as layout

JITTER_FUNCTIONS = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
ORIENTATIONS = {layout.FLIP_X: TF.horizontal_flip, layout.FLIP_Y: TF.vertical_flip, layout.TRANSPOSE: lambda x: x.mT}


def apply_orientation(x, bits):
    for bit, transform in ORIENTATIONS.items():
        x = transform(x) if bits & bit else x
    return x


def render_reference_view(image, row, size, blur_radius):
    """Render a uint8 `image` [H, W, C] with one `row` of augmentation parameters."""
    row = row.tolist()
    x = torch.as_tensor(image).permute(2, 0, 1).double() / 255
    x = TF.resized_crop(x, *(int(row[c]) for c in (layout.TOP, layout.LEFT, layout.HEIGHT, layout.WIDTH)), [size, size])
    x = apply_orientation(x, int(row[layout.ORIENTATION]))
    for operation in map(int, row[layout.ORDER : layout.ORDER + 4]):
        if operation != layout.NO_JITTER:
            x = JITTER_FUNCTIONS[operation](x, row[layout.FACTOR + operation])
    if row[layout.GRAYSCALE]:
        x = TF.rgb_to_grayscale(x, 3)
    if row[layout.SIGMA]:
        x = TF.gaussian_blur(x, [2 * blur_radius + 1] * 2, [row[layout.SIGMA]] * 2)
    return TF.solarize(x, 0.5) if row[layout.SOLARIZE] else x


def render_reference_channels(image, row, size, blur_radius):
    """Render each channel as a greyscale image, on which torchvision's saturation and hue have no effect."""
    row = row.copy()
    row[layout.GRAYSCALE] = 0
    return torch.cat(
        [render_reference_view(channel, row, size, blur_radius) for channel in np.dsplit(image, image.shape[2])]
    )


def warp_reference_affine(image, params, interpolation=InterpolationMode.BILINEAR):
    angle, shift_y, shift_x, scale, shear_y, shear_x = params.tolist()
    height, width = image.shape[-2:]
    return TF.affine(
        image.double(),
        angle * 360,
        [shift_x * width, shift_y * height],
        scale,
        [shear_x * 25, shear_y * 25],
        interpolation,
    )


def warp_reference_perspective(image, matrix, interpolation=InterpolationMode.BILINEAR):
    """`matrix` is in normalised coordinates. torchvision expects pixels from the top-left corner."""
    height, width = image.shape[-2:]
    to_pixels = np.array([[width / 2, 0, width / 2], [0, height / 2, height / 2], [0, 0, 1]])
    inverse = to_pixels @ np.linalg.inv(np.asarray(matrix, np.float64)) @ np.linalg.inv(to_pixels)
    coefficients = (inverse / inverse[2, 2]).ravel()[:8].tolist()
    warped = TF.perspective(image.double(), None, None, interpolation, coefficients=coefficients)
    y, x = np.mgrid[:height, :width] + 0.5
    return warped * torch.from_numpy(inverse[2, 0] * x + inverse[2, 1] * y + inverse[2, 2] > 0)
