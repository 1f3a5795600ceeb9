"""Conversion to sRGB from embedded ICC colour profiles."""

import io
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageCms

from fastssl_pipelines.decoding.conversion import RawImage, scale_to_uint8
from fastssl_pipelines.decoding.decoder_warnings import capture_warning

MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_PROBE_VALUES = np.arange(0, 256, 15, dtype=np.uint8)
_PROBE_COLORS = np.stack(np.meshgrid(_PROBE_VALUES, _PROBE_VALUES, _PROBE_VALUES), 3).reshape(1, -1, 3)

# HEIC may specify a colour space by its ITU-T H.273 code: 9 is BT.2020 and 12 is Display P3.
PRIMARIES = {9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046), 12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)}
D65 = (0.3127, 0.3290)


@cache
def _create_profile(primaries: int) -> bytes:
    import imagecodecs

    values = np.linspace(0, 1, 1024)
    curve = np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)  # the sRGB transfer function
    table = (65535 * curve).round().astype(np.uint16)
    return imagecodecs.cms_profile("rgb", whitepoint=D65, primaries=PRIMARIES[primaries], transferfunction=table)


def get_profile(image: Image.Image) -> object:
    primaries = image.info.get("nclx_profile", {}).get("color_primaries")
    return image.info.get("icc_profile") or (_create_profile(primaries) if primaries in PRIMARIES else None)


@lru_cache(maxsize=32)
def _build_transform(profile: bytes) -> ImageCms.ImageCmsTransform | str | None:
    """Return the transform to sRGB, None if `profile` is equivalent to sRGB, or a warning if it is unusable."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = MODES[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ImageCms.PyCMSError) as error:
        return f"its colour profile is ignored ({error})"
    if transform.input_mode == "CMYK":
        return transform
    probe = Image.fromarray(_PROBE_COLORS).convert(transform.input_mode)
    difference = np.asarray(transform.apply(probe)).astype(int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None


def get_srgb_transform(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform for pixels of the Pillow mode `mode`, if any. A profile for another mode is ignored."""
    transform = _build_transform(profile) if profile and isinstance(profile, bytes) else None
    if isinstance(transform, str):
        capture_warning(transform)
        return None
    return transform if transform and transform.input_mode == mode else None


def apply_transform(pixels: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    """Convert uint8 `pixels` [H, W, C] to sRGB [H, W, 3]."""
    data = pixels[..., : len(transform.input_mode)].tobytes()
    return np.asarray(transform.apply(Image.frombytes(transform.input_mode, pixels.shape[1::-1], data)))


def convert_to_srgb(raw: RawImage, profile: object, white: float) -> RawImage:
    """Apply `profile`. It defines the value `white`, so a high-bit-depth image that needs converting becomes uint8."""
    pixels, is_color, alpha, _ = raw
    transform = get_srgb_transform(profile, "RGB" if is_color else "L")
    is_supported = pixels.shape[2] == (3 if is_color else 1) + bool(alpha) and pixels.dtype.kind == "u"
    # Scanners and microscopes attach greyscale profiles to sensor counts, which must keep their bit depth.
    if not transform or not is_supported or (not is_color and pixels.dtype != np.uint8):
        return raw
    if pixels.dtype != np.uint8:
        pixels = scale_to_uint8(pixels, white)
    rgb = apply_transform(pixels, transform)
    if not alpha:
        return RawImage(rgb, True)
    return RawImage(np.dstack([rgb, pixels[..., -1]]), True, alpha._replace(channel=3, opaque_value=255))
