import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = tl.constexpr(256)


@triton.jit
def _warp_kernel(
    images_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    normalization_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    strides: tl.tuple,
    out_strides: tl.tuple,
    CHANNELS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(height * width, BLOCK_SIZE)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    row, column = pixel // width, pixel % width
    center_x, center_y = (width - 1) * 0.5, (height - 1) * 0.5
    x, y = column - center_x, row - center_y

    m_ptr = inverse_ptr + image * 9
    w = tl.load(m_ptr + 6) * x + tl.load(m_ptr + 7) * y + tl.load(m_ptr + 8)
    is_visible = (w > 0) & (row < height)
    w = tl.where(is_visible, w, 1.0)
    u = tl.div_rn(tl.load(m_ptr) * x + tl.load(m_ptr + 1) * y + tl.load(m_ptr + 2), w) + center_x
    v = tl.div_rn(tl.load(m_ptr + 3) * x + tl.load(m_ptr + 4) * y + tl.load(m_ptr + 5), w) + center_y
    is_visible &= (u > -1) & (u < width) & (v > -1) & (v < height)
    u, v = tl.where(is_visible, u, 0.0), tl.where(is_visible, v, 0.0)
    left, top = tl.floor(u).to(tl.int32), tl.floor(v).to(tl.int32)
    fraction_x, fraction_y = u - left, v - top

    source_ptr = images_ptr + image * strides[0] + top.to(tl.int64) * strides[2] + left.to(tl.int64) * strides[3]
    target_ptr = out_ptr + image * out_strides[0] + row.to(tl.int64) * out_strides[2]
    target_ptr += column.to(tl.int64) * out_strides[3]
    for channel in range(CHANNELS):
        value = tl.zeros([BLOCK_SIZE], tl.float32)
        for dy in tl.static_range(2):
            for dx in tl.static_range(2):
                mask = is_visible & (top + dy >= 0) & (top + dy < height) & (left + dx >= 0) & (left + dx < width)
                weight = (fraction_y if dy else 1 - fraction_y) * (fraction_x if dx else 1 - fraction_x)
                value += weight * tl.load(source_ptr + dy * strides[2] + dx * strides[3], mask, 0.0).to(tl.float32)
        value = value * tl.load(normalization_ptr + channel) + tl.load(normalization_ptr + CHANNELS + channel)
        tl.store(target_ptr, value, row < height)
        source_ptr += strides[1]
        target_ptr += out_strides[1]


def warp_images(images: Tensor, inverse: Tensor, normalization: Tensor, out: Tensor) -> None:
    image_count, channels, height, width = images.shape
    grid = (image_count * triton.cdiv(height * width, BLOCK_SIZE.value),)
    _warp_kernel[grid](images, inverse, normalization, out, height, width, images.stride(), out.stride(), channels)
