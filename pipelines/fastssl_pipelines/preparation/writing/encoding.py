"""Encodes a decoded image as it is stored, and computes the metadata that split assignment needs."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from fastssl_pipelines.decoding.conversion import DecodedImage
from fastssl_pipelines.grouping.signatures import SIGNATURE_SIZE, compute_signature
from fastssl_pipelines.storage.dataset import Encoding
from fastssl_pipelines.storage.split_reader import encode_jpeg
from fastssl_pipelines.utils.errors import UsageError

MAX_RAW_PIXELS = 128 * 128
MAX_BATCHED_BYTES = 3 * 64 * 64  # the signatures of raw images up to this size are computed in batches
MOMENT_BYTES = 16  # per channel
ARRAY_HEADER = struct.Struct("<3sB3I")  # the dtype, the dimension count and the shape


class ImageMetadata(NamedTuple):
    height: int
    width: int
    channels: int
    color: bool
    shorter_edge: int
    jpeg: bool = False
    hash: int = 0
    sample_size: int = 0  # nonzero if the image is unscaled: the length of the prefix that holds its pixel sample
    high_bit_depth: bool = False
    scaled_individually: bool = False


class EncodedImage(NamedTuple):
    data: bytes
    metadata: ImageMetadata
    moments: bytes  # float64 [2, C]: the mean and the standard deviation
    selected_bands: tuple[int, ...] | None
    signature: bytes | None  # for the near-duplicate search. If it is None, it is computed later from the raw `data`


def _compute_moments(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] <= 4:
        return np.divide(cv2.meanStdDev(pixels), 255)
    planes = cv2.transpose(pixels.reshape(-1, pixels.shape[2]))
    return np.divide([cv2.meanStdDev(plane[None]) for plane in planes], 255).swapaxes(0, 1)


def _serialize_array(array: np.ndarray) -> bytes:
    """NumPy's own format is not used, since parsing its header takes longer than scaling a small image."""
    shape = (*array.shape, 0)[:3]
    return ARRAY_HEADER.pack(array.dtype.str.encode(), array.ndim, *shape) + array.tobytes()


def iter_arrays(data: bytes) -> Iterator[np.ndarray]:
    """Yield the pixel sample, the pixels and any opacity of an unscaled image, or those in a prefix of its data."""
    offset = 0
    while offset < len(data):
        dtype, dimension_count, *shape = ARRAY_HEADER.unpack_from(data, offset)
        array = np.ndarray(shape[:dimension_count], dtype.decode(), data, offset + ARRAY_HEADER.size)
        offset += ARRAY_HEADER.size + array.nbytes
        yield array


def decode_unscaled_image(data: bytes, shorter_edge: int, is_color: bool) -> DecodedImage:
    """Invert `encode_image` for a high-bit-depth image."""
    sample, pixels, *opacity = iter_arrays(data)
    return DecodedImage(pixels, shorter_edge, None, is_color, opacity[0] if opacity else None, sample)


def encode_image(image: DecodedImage, encoding: Encoding, with_signature: bool) -> EncodedImage:
    """A high-bit-depth image stays unscaled, since the dataset's intensity range is not known yet."""
    pixels, bands = image.pixels, image.selected_bands
    height, width, channel_count = pixels.shape
    fields = height, width, image.channel_count, image.is_color, image.shorter_edge
    if image.sample is not None:
        parts = [_serialize_array(array) for array in (image.sample, pixels, image.opacity) if array is not None]
        metadata = ImageMetadata(*fields, sample_size=len(parts[0]), high_bit_depth=True)
        moments, placeholder = bytes(MOMENT_BYTES * image.channel_count), bytes(SIGNATURE_SIZE * with_signature)
        return EncodedImage(b"".join(parts), metadata, moments, bands, placeholder)
    if encoding == "jpeg" and channel_count != 3:
        raise UsageError(f"--encoding jpeg requires 3 channels, but an image has {channel_count}: pass --encoding auto")
    is_jpeg = encoding == "jpeg" or (encoding == "auto" and image.is_color and height * width > MAX_RAW_PIXELS)
    data = (image.jpeg or encode_jpeg(pixels)) if is_jpeg else pixels.tobytes()
    moments = _compute_moments(pixels).tobytes()
    # Hashing pixels finds duplicates across file formats. A cryptographic hash would be too slow for small images.
    content_hash = zlib.crc32(np.ascontiguousarray(pixels).data) << 32 | zlib.crc32(moments, width)
    signature: bytes | None = b""
    if with_signature:  # for small raw images, one call each would dominate the cost
        signature = compute_signature(pixels).tobytes() if is_jpeg or pixels.size > MAX_BATCHED_BYTES else None
    return EncodedImage(data, ImageMetadata(*fields, is_jpeg, content_hash), moments, bands, signature)
