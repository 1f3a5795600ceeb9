"""DICOM decoding. The expected values follow the formulas of the standard."""

import io

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from support.images import prepare_files, read_stored_pixels, scale_intensities

STORED = np.linspace(0, 4095, 16 * 12).astype(np.uint16).reshape(16, 12)
CT = {"RescaleSlope": 0.5, "RescaleIntercept": -1024}
WINDOW = {"WindowCenter": [40, 500], "WindowWidth": [400, 2000]}
WINDOWED = 255 * ((STORED * 0.5 - 1024 - 39.5) / 399 + 0.5).clip(0, 1)


def make_dataset(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def encode_dicom(pixels, photometric="MONOCHROME2", bits=12, codec=None, headerless=False, **elements):
    dataset = make_dataset(SOPClassUID=uid.CTImageStorage, SOPInstanceUID="1.2.3", **elements)
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(pixels, photometric, bits)
    if codec:
        dataset.file_meta.TransferSyntaxUID, encode = codec
        dataset.PixelData = encapsulate([bytes(encode(pixels))])
    if headerless:
        del dataset.file_meta
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=not headerless, implicit_vr=headerless)
    return buffer.getvalue()


def test_rescale_window_and_polarity_apply_with_any_file_name():
    lut = make_dataset(LUTDescriptor=[4096, 0, 12])
    lut.add_new("LUTData", "US", (np.arange(4096) // 2).tolist())
    cases = {
        "a.dcm": (encode_dicom(STORED, **CT, **WINDOW), WINDOWED),
        "IM0001": (encode_dicom(STORED, "MONOCHROME1", **CT, **WINDOW), 255 - WINDOWED),
        "1.2.840.77": (encode_dicom(STORED, headerless=True, **CT, **WINDOW), WINDOWED),
        "signed": (
            encode_dicom(STORED.astype(np.int16) - 2048, RescaleSlope=0.5, RescaleIntercept=0, **WINDOW),
            WINDOWED,
        ),
        "table": (encode_dicom(STORED, VOILUTSequence=[lut]), STORED // 2 / 4095 * 255),
        "no window": (encode_dicom(STORED, "MONOCHROME1"), 255 - STORED / 4095 * 255),
    }
    decoded = read_stored_pixels(prepare_files({name: data for name, (data, _) in cases.items()}))
    for name, (_, expected) in cases.items():
        np.testing.assert_allclose(decoded[name][..., 1], expected, atol=0.51, err_msg=name)


def test_files_without_a_window_share_an_intensity_range_that_ignores_padding():
    padded = np.where(STORED < 400, 4000, STORED // 4).astype(np.uint16)
    shifted = encode_dicom(STORED // 4 + 1000, RescaleSlope=1, RescaleIntercept=-1000)
    dataset = prepare_files({"a": encode_dicom(padded, PixelPaddingValue=4000), "b": shifted})
    decoded = read_stored_pixels(dataset)
    assert dataset.manifest.levels == (0, 1023) and decoded["a"][0].max() == 0
    np.testing.assert_allclose(decoded["b"][..., :1], scale_intensities(STORED // 4, dataset), atol=0.51)


def test_each_frame_uses_its_own_window():
    shared = make_dataset(PixelValueTransformationSequence=[make_dataset(**CT)])
    windows = [make_dataset(WindowCenter=center, WindowWidth=400) for center in (40, 9000)]
    groups = {
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": [make_dataset(FrameVOILUTSequence=[window]) for window in windows],
    }
    decoded = read_stored_pixels(prepare_files({"a.dcm": encode_dicom(np.stack([STORED, STORED]), **groups)}))
    np.testing.assert_allclose(decoded["a.dcm#0"][..., 0], WINDOWED, atol=0.51)
    assert decoded["a.dcm#1"].max() == 0


@pytest.mark.parametrize(
    "codec",
    [
        (uid.JPEGLosslessSV1, lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=12)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", bitspersample=12)),
    ],
)
def test_compressed_transfer_syntaxes(codec):
    decoded = read_stored_pixels(prepare_files({"a.dcm": encode_dicom(STORED, codec=codec, **CT, **WINDOW)}))
    np.testing.assert_allclose(decoded["a.dcm"][..., 0], WINDOWED, atol=0.51)


def test_rgb_is_decoded_and_files_without_pixel_data_are_skipped():
    rgb = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    data = encode_dicom(rgb, "RGB", 8)
    report = data[: data.index(b"\xe0\x7f\x10\x00")]
    dataset = prepare_files({"a.dcm": data, "report.dcm": report, "DICOMDIR": report})
    np.testing.assert_array_equal(read_stored_pixels(dataset)["a.dcm"], rgb)
    assert dataset.manifest.skipped == {"report.dcm": "it is a DICOM file without an image"}
