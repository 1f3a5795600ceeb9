"""JPEG, PNG, HEIC and the other formats that Pillow opens, decoded as an image viewer displays them."""

import io
from functools import cache
from importlib.util import find_spec

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, PngImagePlugin

from fastssl_pipelines.decoding import conversion, icc
from fastssl_pipelines.decoding.conversion import MAX_PIXELS, DecodedImage, RawImage, check_pixel_count
from fastssl_pipelines.decoding.decoder_warnings import capture_warning
from fastssl_pipelines.decoding.orientation import apply_orientation
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.outputs import make_provenance_tag

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
JPEG_SIGNATURE = b"\xff\xd8\xff"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_BIT_DEPTH_OFFSET = 24
PNG_EXIF_KEYS = {"Raw profile type exif", "xmp"}  # the text chunks that can hold an orientation
PREVIEW_TAG = make_provenance_tag("preview")
GRAY_MODES = ("1", "L", "LA")
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(
    PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
)  # limits ICC profiles


@cache
def _register_heif() -> tuple[str, ...]:
    if not find_spec("pillow_heif"):  # an extra, because its wheels are licensed under the GPL
        raise UsageError("HEIC files need the `heic` extra: run `pip install pillow-heif`, or --exclude them")
    import pillow_heif

    pillow_heif.register_heif_opener()
    return *FORMATS, "HEIF"


def get_candidate_formats(header: bytes) -> tuple[str, ...]:
    is_heif = header[4:8] == b"ftyp" and header[8:12] in HEIF_BRANDS
    # AVIF may share a major brand with HEIC. It is then among the compatible brands, and Pillow decodes it.
    return _register_heif() if is_heif and b"avif" not in header[16:64] else FORMATS


def open_image(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=get_candidate_formats(data))
    except Image.DecompressionBombError:
        raise ValueError(conversion.TOO_MANY_PIXELS_MESSAGE) from None
    if image.format == "PNG" and any(PREVIEW_TAG in text for text in image.info.values() if isinstance(text, str)):
        raise ValueError("it is an output of `fastssl preview`")
    check_pixel_count(*image.size)
    return image


def read_orientation(image: Image.Image) -> object:
    if image.format == "PNG":
        image.load()  # getexif() would load the pixels, and corrupt pixels must not be reported as corrupt EXIF
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception as error:  # the parser raises many exception types
        capture_warning(f"its EXIF is ignored ({error})")
        return 1


def _get_high_bit_depth_max(image: Image.Image, data: bytes) -> float | None:
    """Return the maximum value if the file has over 8 bits, since Pillow would truncate colour to 8 bits."""
    if image.format == "PNG":
        return 65535 if data[PNG_BIT_DEPTH_OFFSET] == 16 else None
    if image.format != "PPM":
        return None
    arguments = image.tile[0].args  # type: ignore[attr-defined]
    if image.mode != "F" and isinstance(arguments, tuple):
        return arguments[-1] if arguments[-1] > 255 else None
    return {"F": 1, "I": 65535}.get(image.mode)


def _decode_high_bit_depth(image: Image.Image, data: bytes, white: float) -> RawImage:
    if image.format == "PNG":
        import imagecodecs

        pixels = imagecodecs.png_decode(data)
    elif image.mode == "F":
        pixels = np.asarray(image)
    elif (bgr := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is not None:
        pixels = np.atleast_3d(bgr)[..., ::-1]
    else:
        raise ValueError("it is corrupt")
    return icc.convert_to_srgb(RawImage.with_last_alpha(pixels, white), icc.get_profile(image), white)


def _normalize_mode(image: Image.Image) -> Image.Image:
    """Convert `image` to the mode L, LA, RGB or RGBA."""
    if image.mode == "CMYK" and (transform := icc.get_srgb_transform(icc.get_profile(image), "CMYK")):
        return transform.apply(image)
    mode = ("L" if image.mode in GRAY_MODES else "RGB") + "A" * image.has_transparency_data
    return image if image.mode == mode else image.convert(mode)


def to_raw_image(image: Image.Image, data: bytes = b"") -> RawImage:
    """Decode `image` at full resolution. `data` is the content of its file, if it was opened from one."""
    if data and (white := _get_high_bit_depth_max(image, data)):
        raw = _decode_high_bit_depth(image, data, white)
    elif image.mode in ("I", "F") or image.mode.startswith("I;16"):
        raw = RawImage.from_array(np.array(image))
    else:
        raw = RawImage.with_last_alpha(np.asarray(_normalize_mode(image)), 255)
        raw = icc.convert_to_srgb(raw, icc.get_profile(image), 255)
    return raw._replace(pixels=apply_orientation(raw.pixels, read_orientation(image))) if data else raw


def _decode_jpeg(data: bytes, size: tuple[int, int]) -> np.ndarray | None:
    """Decode without holding the GIL, unlike Pillow. Return None for a malformed file, which Pillow may still read."""
    try:
        return simplejpeg.decode_jpeg(data, min_width=size[0], min_height=size[1], strict=True)
    except ValueError as error:
        capture_warning(error)
        return None


def _flatten_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "CMYK":
        image = _normalize_mode(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_resized(data: bytes, max_size: int, min_size: int = 0) -> DecodedImage:
    """A faster `convert_image(to_raw_image(...))` that resizes before it applies the orientation and the profile."""
    image = open_image(data)
    if _get_high_bit_depth_max(image, data):
        return conversion.convert_image(to_raw_image(image, data), max_size)
    orientation = read_orientation(image)
    transform = icc.get_srgb_transform(icc.get_profile(image), "L" if image.mode in GRAY_MODES else "RGB")
    source_size = image.size
    size = conversion.compute_target_size(*source_size, max_size)
    can_reduce = 0 < min_size < max_size and size != source_size
    draft_size = conversion.compute_target_size(*source_size, min_size) if can_reduce else size
    draft = image.draft(None, draft_size) if image.format in ("JPEG", "MPO") else None  # at 1/2, 1/4 or 1/8 scale
    size = min(size, image.size)
    pixels = _decode_jpeg(data, image.size) if draft and image.mode in ("RGB", "L") else None
    if pixels is not None and pixels.shape[1::-1] != image.size:  # the scale of a tiny image is ambiguous
        pixels = None
    is_plain = (image.format, image.mode, size, orientation, transform) == ("JPEG", "RGB", source_size, 1, None)
    is_reusable = is_plain and pixels is not None
    if pixels is None:
        pixels = np.asarray(_flatten_to_rgb(image))
    if image.size != size:
        from fastssl_pipelines.decoding.resize import resize_bilinear  # Numba is slow to import

        pixels = resize_bilinear(pixels, size, draft[1][2:] if draft else image.size)
    if transform:
        pixels = icc.apply_transform(pixels, transform)
    return DecodedImage(apply_orientation(pixels, orientation), min(source_size), data if is_reusable else None)


def decode_with_imagecodecs(data: bytes) -> RawImage:
    """Decode what Pillow cannot open: a JPEG with over 8 bits, or a JPEG or PNG with corrupt metadata."""
    import imagecodecs

    if data.startswith(PNG_SIGNATURE):
        check_pixel_count(int.from_bytes(data[16:20]), int.from_bytes(data[20:24]))
        pixels = imagecodecs.png_decode(data)
        return RawImage.with_last_alpha(pixels, np.iinfo(pixels.dtype).max)
    check_pixel_count(*_read_jpeg_size(data))
    if b"\xff\xd9" not in data[data.rfind(b"\xff\xda") :]:  # no end marker: the decoder would pad the image
        raise ValueError("it is truncated")
    return RawImage.from_array(imagecodecs.jpeg_decode(data))


def _read_jpeg_size(data: bytes) -> tuple[int, int]:
    offset = 2
    while data[offset : offset + 1] == b"\xff":
        if data[offset + 1] in (0xC0, 0xC1, 0xC2, 0xC3):  # start-of-frame markers
            return int.from_bytes(data[offset + 7 : offset + 9]), int.from_bytes(data[offset + 5 : offset + 7])
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    raise ValueError("its header is corrupt")
