"""Detects a file's format from its content, and dispatches to that format's decoder."""

import io
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from fastssl_pipelines.decoding.band_stacks import BandFiles, stack_band_images
from fastssl_pipelines.decoding.bands import BandSelection
from fastssl_pipelines.decoding.conversion import DecodedImage, RawImage, convert_image
from fastssl_pipelines.decoding.decoder_warnings import suppress_warnings
from fastssl_pipelines.decoding.formats import jpeg2000, nifti, npy, pillow
from fastssl_pipelines.decoding.tiling import WindowedImage

SUPPORTED_FORMATS = "JPEG, PNG, WebP, HEIC, TIFF, DICOM, BMP, GIF, PPM, AVIF, JPEG 2000, NIfTI or NumPy"
HEADER_BYTES = 132  # includes DICOM's signature
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
NUMPY_SIGNATURE = b"\x93NUMPY"
# Old DICOM files have no preamble, and start with one of the first elements of group 2 or 8.
HEADERLESS_DICOM_SIGNATURES = (
    *(b"\2\0\0\0UL", b"\2\0\1\0OB", b"\2\0\2\0UI", b"\2\0\x10\0UI"),
    *(b"\x08\0\0\0UL", b"\x08\0\0\0\4\0", b"\0\x08\0\0UL"),
    *(b"\x08\0\5\0", b"\x08\0\x08\0", b"\x08\0\x16\0", b"\0\x08\0\5CS", b"\0\x08\0\x08CS"),
)
MAX_FILE_BYTES = 2**30  # for files that are read into memory, which excludes TIFFs and arrays on disk
FILE_TOO_LARGE_MESSAGE = "it is larger than 1 GiB, which is supported only for a TIFF or an array outside an archive"


class VideoFile(NamedTuple):
    source: str | bytes  # a path, or the file's content
    temporary_file: IO[bytes] | None = None  # the file at `source`, which is deleted with this object


# A path, the content of a file, one file for each band, or pixels [H, W] or [H, W, C].
Payload = str | Path | bytes | BandFiles | VideoFile | np.ndarray | RawImage


def _is_dicom(header: bytes) -> bool:
    return header[128:HEADER_BYTES] == b"DICM" or header.startswith(HEADERLESS_DICOM_SIGNATURES)


def _has_image_decoder(header: bytes) -> bool:
    """Whether a decoder other than Pillow's and NIfTI's applies."""
    return header.startswith((*TIFF_SIGNATURES, NUMPY_SIGNATURE, *jpeg2000.SIGNATURES)) or _is_dicom(header)


def is_pillow_format(header: bytes) -> bool:
    return not _has_image_decoder(header) and not header.startswith(nifti.SIGNATURES)


def is_image_file(file: IO[bytes]) -> bool:
    header = file.read(HEADER_BYTES)
    if _has_image_decoder(header):
        return True
    with suppress(Exception):  # Pillow's parsers raise many exception types
        Image.open(file, formats=pillow.get_candidate_formats(header))
        return True
    return False


def read_patient_id(file: IO[bytes]) -> str:
    """Return a DICOM file's PatientID, or an empty string for any other file."""
    with suppress(Exception):  # a corrupt file is reported when it is decoded
        if _is_dicom(file.read(HEADER_BYTES)):
            from fastssl_pipelines.decoding.formats import dicom

            file.seek(0)
            with suppress_warnings():
                return dicom.read_patient_id(file)
    return ""


def _decode_raw_image(data: bytes) -> RawImage:
    if data.startswith(jpeg2000.SIGNATURES) and (raw := jpeg2000.try_decode_raw(data)):
        return raw
    try:
        return pillow.to_raw_image(pillow.open_image(data), data)
    except UnidentifiedImageError:
        if data.startswith((pillow.JPEG_SIGNATURE, pillow.PNG_SIGNATURE)):
            return pillow.decode_with_imagecodecs(data)
        raise ValueError(f"its format is not {SUPPORTED_FORMATS}") from None


def _iter_file_images(file: IO[bytes], axes: str | None, default_affine: np.ndarray | None) -> Iterator[WindowedImage]:
    header = file.read(HEADER_BYTES)
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if header.startswith(NUMPY_SIGNATURE):
        return npy.iter_images(file, size, axes)
    if header.startswith(nifti.SIGNATURES) and not _is_dicom(header):
        return nifti.iter_images(file, axes, default_affine)
    # tifffile and pydicom are slow to import.
    if header.startswith(TIFF_SIGNATURES) and (not _is_dicom(header) or size > MAX_FILE_BYTES):
        from fastssl_pipelines.decoding.formats import tiff

        return tiff.iter_images(file, axes)
    if size > MAX_FILE_BYTES:
        raise ValueError(FILE_TOO_LARGE_MESSAGE)
    if _is_dicom(header):
        from fastssl_pipelines.decoding.formats import dicom

        return dicom.iter_images(file)
    return iter([WindowedImage.from_raw(_decode_raw_image(file.read()))])


@contextmanager
def open_images(
    payload: Payload, axes: str | None = None, default_affine: np.ndarray | None = None
) -> Iterator[tuple[Iterator[WindowedImage], bool]]:
    """Yield the images in `payload`, which are readable until the context exits, and whether there are several.

    `default_affine` orients a NIfTI volume that has no orientation. A `VideoFile` is read by `formats.video` instead.
    """
    assert not isinstance(payload, VideoFile)
    with ExitStack() as stack:
        if isinstance(payload, np.ndarray | RawImage):
            yield iter([WindowedImage.from_raw(_to_raw_image(payload))]), False
        elif isinstance(payload, BandFiles):
            bands = {}
            for band, member in payload.payloads.items():
                images, has_multiple_images = stack.enter_context(open_images(member, axes))
                if has_multiple_images:
                    raise ValueError(f"its band {band} contains several images, expected 1")
                bands[band] = next(images)
            yield iter([stack_band_images(bands)]), False
        else:
            file = io.BytesIO(payload) if isinstance(payload, bytes) else stack.enter_context(Path(payload).open("rb"))
            images = _iter_file_images(file, axes, default_affine)
            if not (first_images := list(itertools.islice(images, 2))):
                raise ValueError("it contains no image")
            yield itertools.chain(first_images, images), len(first_images) > 1


def _to_raw_image(payload: np.ndarray | RawImage) -> RawImage:
    return payload if isinstance(payload, RawImage) else RawImage.from_array(payload)


def _try_decode_fast(payload: str | Path | bytes, max_size: int, min_size: int) -> DecodedImage | None:
    """Decode a file that Pillow opens, without a full-resolution copy. Return None for any other file."""
    if isinstance(payload, bytes):
        data = payload
    else:
        with io.FileIO(payload) as file:  # for small files, a Path and a buffer cost more than the read
            data = file.read(2**16)
            if len(data) == 2**16:
                if not is_pillow_format(data) or file.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
                    return None
                file.seek(0)
                data = b""
            data += file.read()
    try:
        return pillow.decode_resized(data, max_size, min_size) if is_pillow_format(data) else None
    except UnidentifiedImageError:
        return None


def decode_image(
    payload: Payload, max_size: int, bands: BandSelection | None = None, axes: str | None = None, min_size: int = 0
) -> DecodedImage | None:
    """Decode and downscale one image. Return None if `payload` contains several, which `open_images` reads.

    Args:
        payload: The file or pixels to decode.
        max_size: The maximum length of the result's shorter edge.
        bands: The bands to keep. The default is all except alpha.
        axes: The axis order of an array file. The default is to infer it.
        min_size: If set, a JPEG over `max_size` may be decoded at a lower scale, down to this shorter edge.
    """
    if isinstance(payload, np.ndarray | RawImage):
        return convert_image(_to_raw_image(payload), max_size, bands)
    if (
        isinstance(payload, str | Path | bytes)
        and not bands
        and (image := _try_decode_fast(payload, max_size, min_size))
    ):
        return image
    with open_images(payload, axes) as (images, has_multiple_images):
        return None if has_multiple_images else convert_image(next(images).read_all(), max_size, bands)
