"""DICOM decoding with pydicom, applying each frame's modality LUT, VOI window and polarity."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import imagecodecs
import numpy as np
import pydicom
from pydicom import pixels as processing
from pydicom import uid

from fastssl_pipelines.decoding.conversion import RawImage, scale_to_uint8
from fastssl_pipelines.decoding.icc import convert_to_srgb
from fastssl_pipelines.decoding.tiling import WindowedImage

PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# The transfer syntax of a file without file meta information, by (is_implicit_vr, is_little_endian).
HEADERLESS_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

# This module is also a pydicom decoder plugin, since the default one for lossless and 12-bit JPEG is GPL-licensed.
# pydicom requires the names `DECODER_DEPENDENCIES` and `is_available`.
JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
DECODER_DEPENDENCIES = dict.fromkeys((*JPEG, *JPEG_LS, *JPEG_2000), ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decompress_frame(data: bytes, runner: Any) -> bytearray:
    if runner.transfer_syntax in JPEG:
        # Disable colour conversion: pydicom applies the one in the DICOM header.
        color_space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg_decode(data, colorspace=color_space, outcolorspace=color_space)
    elif runner.transfer_syntax in JPEG_LS:
        pixels = imagecodecs.jpegls_decode(data)
    else:
        pixels = imagecodecs.jpeg2k_decode(data, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
    return bytearray(pixels.tobytes())


for _syntax in DECODER_DEPENDENCIES:
    processing.get_decoder(_syntax).add_plugin("fastssl", (__name__, "decompress_frame"))


def _get_frame_attributes(dataset: Any, frame: int, sequence: str) -> Any:
    """Return the item of `sequence` for `frame` in an enhanced multi-frame file, or else the top-level dataset."""
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for group in (*per_frame, *dataset.get("SharedFunctionalGroupsSequence", [])):
        if group.get(sequence):
            return group.get(sequence)[0]
    return dataset


def _get_first_number(value: Any) -> float | None:
    value = value[0] if isinstance(value, pydicom.multival.MultiValue) and value else value
    return float(value) if isinstance(value, int | float) else None


def _apply_modality_lut(stored: np.ndarray, dataset: Any, frame: int) -> np.ndarray:
    attributes = _get_frame_attributes(dataset, frame, "PixelValueTransformationSequence")
    if attributes.get("ModalityLUTSequence"):
        return processing.apply_modality_lut(stored, attributes)
    slope = _get_first_number(attributes.get("RescaleSlope")) or 1
    intercept = _get_first_number(attributes.get("RescaleIntercept")) or 0
    return stored if (slope, intercept) == (1, 0) else stored * float(slope) + intercept


def _apply_voi_lut(values: np.ndarray, dataset: Any, frame: int) -> np.ndarray | None:
    """Map `values` to [0, 255] by the first window, or else the VOI LUT. Return None if the file has neither."""
    attributes = _get_frame_attributes(dataset, frame, "FrameVOILUTSequence")
    center, width = (_get_first_number(attributes.get(name)) for name in ("WindowCenter", "WindowWidth"))
    if center is not None and width is not None and width > 0:
        window = pydicom.Dataset()  # pydicom derives its output range from these attributes
        window.PhotometricInterpretation = "MONOCHROME2"
        window.BitsStored = 8
        window.PixelRepresentation = 0
        window.WindowCenter, window.WindowWidth = center, width
        window.VOILUTFunction = attributes.get("VOILUTFunction") or ("LINEAR" if width >= 1 else "LINEAR_EXACT")
        with np.errstate(over="ignore"):
            return processing.apply_windowing(values, window)
    if tables := attributes.get("VOILUTSequence"):
        lut_max = 2 ** tables[0].LUTDescriptor[2] - 1
        return processing.apply_voi(np.rint(values).astype(np.int64), attributes) * (255 / lut_max)
    return None


def _convert_grayscale(stored: np.ndarray, dataset: Any, frame: int) -> RawImage:
    """Return uint8 if the frame has a window. Otherwise a high-bit-depth frame is later scaled with the dataset."""
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    values = _apply_modality_lut(stored, dataset, frame)
    if (windowed := _apply_voi_lut(values, dataset, frame)) is not None:
        return RawImage.from_array(np.rint(255 - windowed if is_inverted else windowed).clip(0, 255).astype(np.uint8))
    white = 2 ** dataset.get("BitsStored", 1) - 1
    if is_inverted:  # invert within the stored range, so that both polarities share one intensity range
        values = _apply_modality_lut(white - stored if stored.dtype.kind == "u" else -1 - stored, dataset, frame)
    if values.dtype == np.uint8:
        return RawImage.from_array(scale_to_uint8(values, white))
    if (padding := _get_first_number(dataset.get("PixelPaddingValue"))) is not None:
        values = np.where(stored == np.array(int(padding)).astype(stored.dtype), np.float32("nan"), values)
    return RawImage.from_array(values)


def _read_frame(dataset: Any, frame: int, rows: slice, columns: slice) -> RawImage:
    stored = processing.pixel_array(dataset, index=frame)[rows, columns]
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = processing.apply_color_lut(stored, dataset)
        return RawImage.with_last_alpha(scale_to_uint8(colors, 65535 if colors.max() > 255 else 255), 255)
    if stored.ndim == 2:
        return _convert_grayscale(stored, dataset, frame)
    return convert_to_srgb(RawImage.from_array(stored), dataset.get("ICCProfile"), 2**dataset.BitsStored - 1)


def read_patient_id(file: IO[bytes]) -> str:
    dataset = pydicom.dcmread(file, force=True, stop_before_pixels=True, specific_tags=["PatientID"])
    return str(dataset.get("PatientID") or "").strip()


def iter_images(file: IO[bytes]) -> Iterator[WindowedImage]:
    dataset = pydicom.dcmread(file, force=True)
    if not any(name in dataset for name in PIXEL_ELEMENTS):
        raise ValueError("it is a DICOM file without an image")
    if not dataset.file_meta.get("TransferSyntaxUID"):
        dataset.file_meta.TransferSyntaxUID = HEADERLESS_SYNTAXES[dataset.original_encoding]  # type: ignore[index]
    shape = dataset.Rows, dataset.Columns
    for frame in range(int(dataset.get("NumberOfFrames") or 1)):
        yield WindowedImage(*shape, 8, partial(_read_frame, dataset, frame), shape)
