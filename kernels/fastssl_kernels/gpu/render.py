"""One launch renders every view. Each program processes one view, block by block.

Contrast needs the view's mean and blur needs neighbouring pixels, so the passes communicate through two scratch
images that are private to the program, with a barrier between writing and reading them.
Non-RGB channels are independent, so a program then processes three channels of a view.
Loops with run-time bounds use `while`, because Triton 3.6's interpreter cannot `range` over a tensor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastssl_kernels import parameter_layout as layout

from .options import get_register_limit_option

TOP, LEFT, HEIGHT, WIDTH = map(tl.constexpr, (layout.TOP, layout.LEFT, layout.HEIGHT, layout.WIDTH))
ORIENTATION, ORDER, FACTOR = map(tl.constexpr, (layout.ORIENTATION, layout.ORDER, layout.FACTOR))
GRAYSCALE, SIGMA, SOLARIZE = map(tl.constexpr, (layout.GRAYSCALE, layout.SIGMA, layout.SOLARIZE))
CONTRAST, SATURATION, HUE = map(tl.constexpr, (layout.CONTRAST, layout.SATURATION, layout.HUE))
FLIP_X, FLIP_Y, TRANSPOSE = map(tl.constexpr, (layout.FLIP_X, layout.FLIP_Y, layout.TRANSPOSE))
NO_JITTER, COLUMN_COUNT = map(tl.constexpr, (layout.NO_JITTER, layout.COLUMN_COUNT))
GRID_SIZE, MAX_MEAN_BRIGHTNESS = map(tl.constexpr, (layout.SAMPLE_GRID_SIZE, layout.MAX_MEAN_BRIGHTNESS))
BRIGHTNESS_FACTOR = tl.constexpr(layout.FACTOR + layout.BRIGHTNESS)
UNNORMALIZED_MEMORY_FORMAT = torch.contiguous_format


@triton.jit
def _invert_orientation(row_ptr: tl.tensor, pixel: tl.tensor, SIZE: tl.constexpr, IS_UPRIGHT: tl.constexpr) -> tl.tuple:
    """Return the y and x of each view pixel in the resized crop."""
    if IS_UPRIGHT:
        x = tl.where(tl.load(row_ptr + ORIENTATION) > 0, SIZE - 1 - pixel % SIZE, pixel % SIZE)
        y = pixel // SIZE
    else:
        bits = tl.load(row_ptr + ORIENTATION).to(tl.int32)
        x = tl.where(bits & TRANSPOSE > 0, pixel // SIZE, pixel % SIZE)
        y = tl.where(bits & TRANSPOSE > 0, pixel % SIZE, pixel // SIZE)
        x = tl.where(bits & FLIP_X > 0, SIZE - 1 - x, x)
        y = tl.where(bits & FLIP_Y > 0, SIZE - 1 - y, y)
    return y, x


@triton.jit
def _resample_crop(
    crop: tl.tuple, pixel: tl.tensor, SIZE: tl.constexpr, CHANNELS: tl.constexpr, IS_UPRIGHT: tl.constexpr
) -> tl.tuple:
    """Apply a triangle filter that widens when downsampling, as torch's antialiased bilinear resize does."""
    crop_ptr, pitch, row_ptr = crop
    height, width = tl.load(row_ptr + HEIGHT), tl.load(row_ptr + WIDTH)
    y, x = _invert_orientation(row_ptr, pixel, SIZE, IS_UPRIGHT)
    # In units of 1 / UNIT source pixels, every position and weight is an integer, and therefore exact.
    UNIT: tl.constexpr = 2 * SIZE
    center_y, center_x = (y * 2 + 1) * height - SIZE, (x * 2 + 1) * width - SIZE
    support_y, support_x = 2 * tl.maximum(height, SIZE), 2 * tl.maximum(width, SIZE)
    first_y = tl.floor((center_y - support_y + 0.5) / UNIT) + 1
    first_x = tl.floor((center_x - support_x + 0.5) / UNIT) + 1

    red = tl.zeros(pixel.shape, tl.float32)
    green, blue, total_weight = red, red, red
    dy = tl.zeros([], tl.float32)
    while dy * SIZE < support_y:
        tap_y = first_y + dy
        weight_y = tl.maximum(support_y - tl.abs(tap_y * UNIT - center_y), 0.0)
        dx = tl.zeros([], tl.float32)
        while dx * SIZE < support_x:
            tap_x = first_x + dx
            mask = (tap_y >= 0) & (tap_y < height) & (tap_x >= 0) & (tap_x < width)
            weight = tl.where(mask, weight_y * tl.maximum(support_x - tl.abs(tap_x * UNIT - center_x), 0.0), 0.0)
            tap_ptr = crop_ptr + (tap_y.to(tl.int32) * pitch + tap_x.to(tl.int32) * CHANNELS)
            red += weight * tl.load(tap_ptr, mask, 0).to(tl.float32)
            if CHANNELS > 1:
                green += weight * tl.load(tap_ptr + 1, mask, 0).to(tl.float32)
            if CHANNELS > 2:
                blue += weight * tl.load(tap_ptr + 2, mask, 0).to(tl.float32)
            total_weight += weight
            dx += 1
        dy += 1
    scale = 1 / (255 * tl.maximum(total_weight, 1e-6))
    return red * scale, green * scale, blue * scale


@triton.jit
def _compute_luma(red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    return 0.2989 * red + 0.587 * green + 0.114 * blue


@triton.jit
def _clamp_unit(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def _compute_hue_ramp(sector: tl.tensor) -> tl.tensor:
    sector -= 6 * tl.floor(sector * (1 / 6))
    return _clamp_unit(tl.minimum(sector, 4 - sector))


@triton.jit
def _jitter_rgb(color: tl.tuple, row_ptr: tl.tensor, slot: tl.tensor, stop: tl.tensor, mean: tl.tensor) -> tl.tuple:
    """Apply the operations in slots [slot, stop) of the view's jitter order."""
    red, green, blue = color
    while slot < stop:
        operation = tl.load(row_ptr + ORDER + slot).to(tl.int32)
        factor = tl.load(row_ptr + FACTOR + operation)
        if operation == HUE:
            value = tl.maximum(tl.maximum(red, green), blue)
            chroma = value - tl.minimum(tl.minimum(red, green), blue)
            offset = tl.where(value == red, green - blue, tl.where(value == green, blue - red, red - green))
            sector = tl.where(value == red, 0.0, tl.where(value == green, 2.0, 4.0))
            sector += offset / tl.maximum(chroma, 1e-12) + 6 * factor
            red = value - chroma * _compute_hue_ramp(sector + 5)
            green = value - chroma * _compute_hue_ramp(sector + 3)
            blue = value - chroma * _compute_hue_ramp(sector + 1)
        else:
            # Brightness blends with zero, contrast with the view's mean, and saturation with the pixel's luma.
            constant = tl.where(operation == CONTRAST, mean, 0.0)
            base = (1 - factor) * tl.where(operation == SATURATION, _compute_luma(red, green, blue), constant)
            red = _clamp_unit(factor * red + base)
            green = _clamp_unit(factor * green + base)
            blue = _clamp_unit(factor * blue + base)
        slot += 1
    return red, green, blue


@triton.jit
def _jitter_gray(color: tl.tuple, row_ptr: tl.tensor, slot: tl.tensor, stop: tl.tensor, means: tl.tuple) -> tl.tuple:
    """`_jitter_rgb` for three independent greyscale channels, on which hue and saturation have no effect."""
    a, b, c = color
    while slot < stop:
        operation = tl.load(row_ptr + ORDER + slot).to(tl.int32)
        factor = tl.where((operation == HUE) | (operation == SATURATION), 1.0, tl.load(row_ptr + FACTOR + operation))
        mean_weight = tl.where(operation == CONTRAST, 1 - factor, 0.0)
        a = _clamp_unit(factor * a + mean_weight * means[0])
        b = _clamp_unit(factor * b + mean_weight * means[1])
        c = _clamp_unit(factor * c + mean_weight * means[2])
        slot += 1
    return a, b, c


@triton.jit
def _load_color(planes_ptr: tl.tensor, pixel: tl.tensor, mask: tl.tensor, AREA: tl.constexpr) -> tl.tuple:
    red_ptr = planes_ptr + pixel
    return tl.load(red_ptr, mask, 0.0), tl.load(red_ptr + AREA, mask, 0.0), tl.load(red_ptr + 2 * AREA, mask, 0.0)


@triton.jit
def _store_color(planes_ptr: tl.tensor, pixel: tl.tensor, color: tl.tuple, AREA: tl.constexpr) -> None:
    for channel in tl.static_range(3):
        tl.store(planes_ptr + channel * AREA + pixel, color[channel], pixel < AREA)


@triton.jit
def _blur_axis(
    planes_ptr: tl.tensor, pixel: tl.tensor, sigma: tl.tensor, radius: tl.tensor, STEP: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    """Apply a Gaussian with reflection padding along the axis whose stride is STEP."""
    position = pixel // STEP % SIZE
    red = tl.zeros(pixel.shape, tl.float32)
    green, blue = red, red
    total_weight = tl.zeros([], tl.float32)
    tap = -radius
    while tap <= radius:
        weight = tl.exp(-0.5 * tap * tap / (sigma * sigma))
        reflected = SIZE - 1 - tl.abs(SIZE - 1 - tl.abs(position + tap))
        r, g, b = _load_color(planes_ptr, pixel + (reflected - position) * STEP, pixel < SIZE * SIZE, SIZE * SIZE)
        red, green, blue = red + weight * r, green + weight * g, blue + weight * b
        total_weight += weight
        tap += 1
    return red / total_weight, green / total_weight, blue / total_weight


@triton.jit
def _store_view(color: tl.tuple, pixel: tl.tensor, output: tl.tuple, AREA: tl.constexpr, C: tl.constexpr) -> None:
    """Solarise, normalise and store a block of a view with C channels."""
    solarize, normalization_ptr, out_ptr, unnormalized_ptr, keep_unnormalized, overlap = output
    for channel in tl.static_range(3 if C > 3 else C):
        # Triton's interpreter cannot mask by a comparison of scalars, so the conditions set a pixel bound instead.
        end = tl.where(channel >= overlap, AREA, 0) if C > 3 else AREA
        value = tl.where(solarize, tl.minimum(color[channel], 1 - color[channel]), color[channel])
        tl.store(unnormalized_ptr + channel * AREA + pixel, value, pixel < tl.where(keep_unnormalized, end, 0))
        value = value * tl.load(normalization_ptr + channel) + tl.load(normalization_ptr + C + channel)
        tl.store(out_ptr + pixel * C + channel, value, pixel < end)


@triton.jit(do_not_specialize=["images", "unnormalized_views", "blur_radius"])
def _render_kernel(
    tensor_ptrs: tl.tuple,
    scratch_ptr: tl.tensor,
    images: tl.tensor,
    unnormalized_views: tl.tensor,
    blur_radius: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    IS_RGB: tl.constexpr,
    IS_UPRIGHT: tl.constexpr,
) -> None:
    pixels_ptr, descriptors_ptr, params_ptr, normalization_ptr, out_ptr, unnormalized_ptr = tensor_ptrs
    AREA: tl.constexpr = SIZE * SIZE
    GROUPS: tl.constexpr = (CHANNELS + 2) // 3
    program = tl.program_id(0).to(tl.int64)
    view = program // GROUPS
    # The last group of three channels may overlap the previous group. It does not store the overlap.
    channel = tl.minimum(program % GROUPS * 3, CHANNELS - 3) if CHANNELS > 3 else 0
    overlap = program % GROUPS * 3 - channel
    row_ptr = params_ptr + view * COLUMN_COUNT
    descriptor_ptr = descriptors_ptr + view % images * 3
    pitch = tl.load(descriptor_ptr + 2).to(tl.int32) * CHANNELS
    crop_ptr = pixels_ptr + tl.load(descriptor_ptr) + tl.load(row_ptr + TOP).to(tl.int64) * pitch
    crop_ptr += tl.load(row_ptr + LEFT).to(tl.int64) * CHANNELS + channel
    front_ptr = scratch_ptr + program * 6 * AREA
    back_ptr = front_ptr + 3 * AREA
    solarize = tl.load(row_ptr + SOLARIZE) > 0
    out_ptr += view * CHANNELS * AREA + channel
    unnormalized_ptr += view * CHANNELS * AREA + channel * AREA
    output = (solarize, normalization_ptr + channel, out_ptr, unnormalized_ptr, view < unnormalized_views, overlap)

    first_slot = tl.zeros([], tl.int32)
    contrast_slot = first_slot
    for slot in tl.static_range(4):
        contrast_slot = tl.where(tl.load(row_ptr + ORDER + slot) == CONTRAST, slot, contrast_slot)
    slot_count = tl.where(tl.load(row_ptr + ORDER) == NO_JITTER, 0, 4)

    # The first pass stops before contrast, which needs the mean of the luma or of each channel.
    sum_a = tl.zeros([BLOCK_SIZE], tl.float32)
    sum_b, sum_c = sum_a, sum_a
    for start in range(0, AREA, BLOCK_SIZE):
        pixel = start + tl.arange(0, BLOCK_SIZE)
        color = _resample_crop((crop_ptr, pitch, row_ptr), pixel, SIZE, CHANNELS, IS_UPRIGHT)
        if IS_RGB:
            red, green, blue = _jitter_rgb(color, row_ptr, first_slot, contrast_slot, 0.0)
            sum_a += tl.where(pixel < AREA, _compute_luma(red, green, blue), 0.0)
        else:
            red, green, blue = _jitter_gray(color, row_ptr, first_slot, contrast_slot, (0.0, 0.0, 0.0))
            sum_a += tl.where(pixel < AREA, red, 0.0)
            sum_b += tl.where(pixel < AREA, green, 0.0)
            sum_c += tl.where(pixel < AREA, blue, 0.0)
        _store_color(front_ptr, pixel, (red, green, blue), AREA)
    mean = tl.sum(sum_a) / AREA
    if not IS_RGB:
        means = (mean, tl.sum(sum_b) / AREA, tl.sum(sum_c) / AREA)
    tl.debug_barrier()

    sigma = tl.load(row_ptr + SIGMA)
    for start in range(0, AREA, BLOCK_SIZE):
        pixel = start + tl.arange(0, BLOCK_SIZE)
        color = _load_color(front_ptr, pixel, pixel < AREA, AREA)
        if IS_RGB:
            red, green, blue = _jitter_rgb(color, row_ptr, contrast_slot, slot_count, mean)
            if tl.load(row_ptr + GRAYSCALE) > 0:
                red = _compute_luma(red, green, blue)
                green, blue = red, red
        else:
            red, green, blue = _jitter_gray(color, row_ptr, contrast_slot, slot_count, means)
        if sigma > 0:
            _store_color(back_ptr, pixel, (red, green, blue), AREA)
        else:
            _store_view((red, green, blue), pixel, output, AREA, CHANNELS)

    if sigma > 0:
        radius = tl.minimum(blur_radius, (5 * sigma).to(tl.int32))  # beyond 5 sigma, weights are below 4e-6
        tl.debug_barrier()
        for start in range(0, AREA, BLOCK_SIZE):
            pixel = start + tl.arange(0, BLOCK_SIZE)
            _store_color(front_ptr, pixel, _blur_axis(back_ptr, pixel, sigma, radius, 1, SIZE), AREA)
        tl.debug_barrier()
        for start in range(0, AREA, BLOCK_SIZE):
            pixel = start + tl.arange(0, BLOCK_SIZE)
            _store_view(_blur_axis(front_ptr, pixel, sigma, radius, SIZE, SIZE), pixel, output, AREA, CHANNELS)


def render_views(tensors: tuple[Tensor, ...], blur_radius: int, is_upright: bool, is_rgb: bool) -> None:
    *_, out, unnormalized = tensors
    views, images, size, _, channels = out.shape
    program_count = views * images * triton.cdiv(channels, 3)
    scratch = out.new_empty(program_count, 6, size, size, dtype=torch.float32)
    warp_count = 4 if size <= 64 else 16
    constants = size, 64 * warp_count, channels, is_rgb, is_upright
    options = {"num_warps": warp_count, **get_register_limit_option(64)}  # by default, ptxas spills a few bytes
    _render_kernel[(program_count,)](tensors, scratch, images, len(unnormalized), blur_radius, *constants, **options)


@triton.jit
def _compute_grid_offsets(height: tl.tensor, width: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """Return the offsets of evenly spaced pixels of a rectangle, from its first pixel."""
    sample = tl.arange(0, GRID_SIZE * GRID_SIZE)
    y = (sample // GRID_SIZE * 2 + 1) * height.to(tl.int32) // (2 * GRID_SIZE)
    x = (sample % GRID_SIZE * 2 + 1) * width.to(tl.int32) // (2 * GRID_SIZE)
    return y * pitch + x


@triton.jit(do_not_specialize=["images"])
def _limit_brightness_kernel(ptrs: tl.tuple, images: tl.tensor, CHANNELS: tl.constexpr, IS_RGB: tl.constexpr) -> None:
    pixels_ptr, descriptors_ptr, params_ptr = ptrs
    view = tl.program_id(0).to(tl.int64)
    row_ptr = params_ptr + view * COLUMN_COUNT
    descriptor_ptr = descriptors_ptr + view % images * 3
    image_ptr = pixels_ptr + tl.load(descriptor_ptr)
    height, width = tl.load(descriptor_ptr + 1), tl.load(descriptor_ptr + 2)

    crop_offset = tl.load(row_ptr + TOP).to(tl.int64) * width + tl.load(row_ptr + LEFT).to(tl.int64)
    grid_offsets = _compute_grid_offsets(tl.load(row_ptr + HEIGHT), tl.load(row_ptr + WIDTH), width)
    samples_ptr = image_ptr + (crop_offset + grid_offsets) * CHANNELS
    total = tl.zeros([GRID_SIZE * GRID_SIZE], tl.float32)
    for channel in range(CHANNELS):
        total += tl.load(samples_ptr + channel).to(tl.float32)
    mean = tl.maximum(tl.sum(total), 1.0) / (255 * CHANNELS * GRID_SIZE * GRID_SIZE)
    sampled_factor = tl.load(row_ptr + BRIGHTNESS_FACTOR)
    factor = tl.minimum(sampled_factor, tl.maximum(1 / mean * MAX_MEAN_BRIGHTNESS, 1.0))

    if IS_RGB:
        red_ptr = image_ptr + _compute_grid_offsets(height, width, width) * 3
        red = tl.load(red_ptr)
        has_color = (red != tl.load(red_ptr + 1)) | (red != tl.load(red_ptr + 2))
        factor = tl.where(tl.sum(has_color.to(tl.int32)) > 0, sampled_factor, factor)
    tl.store(row_ptr + BRIGHTNESS_FACTOR, factor)


def limit_brightness(pixels: Tensor, descriptors: Tensor, channels: int, is_rgb: bool, params: Tensor) -> None:
    views, images, _ = params.shape
    _limit_brightness_kernel[(views * images,)]((pixels, descriptors, params), images, channels, is_rgb, num_warps=1)
