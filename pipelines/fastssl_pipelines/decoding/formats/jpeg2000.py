"""JPEG 2000 with over 8 bits or with extra channels, both of which Pillow would discard."""

import re
import struct

from fastssl_pipelines.decoding.conversion import AlphaChannel, RawImage, check_pixel_count

CODESTREAM = b"\xff\x4f\xff\x51"
SIGNATURES = (b"\0\0\0\x0cjP  \r\n\x87\n", CODESTREAM)
SIZ_SEGMENT = struct.Struct(">8x4I16xHB")  # from the start of a codestream to the first channel's precision
CMYK = b"colr\x01\0\0\0\0\0\x0c"
OPACITY, PREMULTIPLIED_OPACITY = 1, 2


def _find_alpha_channel(boxes: bytes, opaque_value: int) -> AlphaChannel | None:
    """Find the alpha channel in the channel definition box. No channel is alpha without one."""
    if match := re.search(b"cdef(..)", boxes, re.DOTALL):
        definitions = boxes[match.end() :][: 6 * int.from_bytes(match[1])]
        for channel, channel_type, _ in struct.iter_unpack(">3H", definitions):
            if channel_type in (OPACITY, PREMULTIPLIED_OPACITY):
                return AlphaChannel(channel, opaque_value, channel_type == PREMULTIPLIED_OPACITY)
    return None


def try_decode_raw(data: bytes) -> RawImage | None:
    """Decode `data`, or return None if it is 8-bit greyscale, RGB or CMYK, which Pillow decodes."""
    start = data.find(CODESTREAM)
    if start < 0:
        raise ValueError("it is truncated")
    right, bottom, left, top, channel_count, precision = SIZ_SEGMENT.unpack_from(data, start)
    bits = (precision & 0x7F) + 1
    alpha = _find_alpha_channel(data[:start], 2**bits - 1)
    if precision < 8 and (channel_count - bool(alpha) in (1, 3) or CMYK in data[:start]):
        return None
    import imagecodecs

    check_pixel_count(right - left, bottom - top)
    pixels = RawImage.from_array(imagecodecs.jpeg2k_decode(data, planar=False)).pixels
    return RawImage(pixels, channel_count - bool(alpha) == 3, alpha)
