"""Each file format is decoded as an image viewer displays it."""

import io
import sys
from functools import partial

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image

import fastssl
from fastssl_pipelines.decoding.formats import pillow
from fastssl_pipelines.decoding.images import decode_image
from support.images import (
    encode_image,
    encode_tiff,
    make_mixed_files,
    make_smooth_image,
    read_samples,
    read_stored_pixels,
    write_files,
)

UINT12_PIXELS = np.random.default_rng(0).integers(0, 4096, (16, 16, 3)).astype(np.uint16)


def prepare_pixels(tmp_path, files, **options):
    return read_stored_pixels(fastssl.prepare(write_files(tmp_path / "in", files), **options))


def compute_mean_error(pixels, expected):
    assert pixels.shape == np.shape(expected)
    return np.abs(pixels.astype(int) - np.asarray(expected)).mean()


def test_formats_and_color_modes(tmp_path):
    image, gray = make_smooth_image(), make_smooth_image().convert("L")
    cases = {
        "a.png": (encode_image(image), image, 0),
        "a.BMP": (encode_image(image, "BMP"), image, 0),
        "a.tiff": (encode_image(image, "TIFF", compression="tiff_lzw"), image, 0),
        "a.webp": (encode_image(image, "WEBP", lossless=True), image, 0),
        "png.jpg": (encode_image(image), image, 0),
        "grey.png": (encode_image(gray), gray.convert("RGB"), 0),
        "a.gif": (encode_image(image.quantize(), "GIF"), image.quantize().convert("RGB"), 0),
        "cmyk.jpg": (encode_image(image.convert("CMYK"), "JPEG", quality=95), image, 2),
    }
    decoded = prepare_pixels(tmp_path, {name: case[0] for name, case in cases.items()})
    assert [
        name
        for name, (_, expected, tolerance) in cases.items()
        if compute_mean_error(decoded[name], expected) > tolerance
    ] == []


def test_transparency_is_white(tmp_path):
    translucent = Image.new("RGBA", (4, 4), (0, 0, 255, 128))
    uint16_png = cv2.imencode(".png", np.array([[[0, 0, 4095, 65535], [0, 0, 0, 0]]], np.uint16))[1].tobytes()
    files = {
        "half.png": encode_image(translucent),
        "palette.png": encode_image(Image.new("P", (4, 4)), transparency=0),
        "deep.png": uint16_png,
    }
    decoded = prepare_pixels(tmp_path, files | {"grey.png": encode_image(Image.new("LA", (4, 4)))})
    assert decoded["half.png"][0, 0].tolist() == [127, 127, 255]
    assert decoded["palette.png"].min() == decoded["grey.png"].min() == 255
    assert decoded["deep.png"].tolist() == [[[255, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("size", [(48, 32), (600, 400), (400, 400)])
def test_exif_rotation(tmp_path, format, size):
    exif, upright = Image.Exif(), make_smooth_image(size=size)
    exif[0x0112] = 6
    decoded = prepare_pixels(
        tmp_path, {"a.jpg": encode_image(upright.transpose(Image.ROTATE_90), format, exif=exif)}, size=100
    )
    assert (
        compute_mean_error(
            decoded["a.jpg"], upright.resize((min(size[0], size[0] * 100 // size[1]), min(size[1], 100)))
        )
        < 4
    )


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("channels", [1, 3])
def test_high_bit_depth_images_share_one_intensity_range(tmp_path, suffix, bits, channels):
    ramp = np.linspace(0, 1, 256).reshape(16, 16, 1) * [1, 0.5, 0.25][:channels]
    ramps = {"bright": ramp, "dim": ramp / 4}
    files = {
        name + suffix: cv2.imencode(suffix, (x[..., ::-1] * (2**bits - 1)).astype(np.uint16))[1].tobytes()
        for name, x in ramps.items()
    }
    decoded = prepare_pixels(tmp_path, files)
    for name, expected in ramps.items():
        assert compute_mean_error(decoded[name + suffix], np.broadcast_to(255 * expected, (16, 16, 3))) < 0.5


def test_only_large_images_are_downscaled_and_none_is_cropped(tmp_path):
    board = Image.fromarray((np.indices((900, 600)).sum(0) % 2 * 255).astype(np.uint8))
    files = {
        "wide.jpg": encode_image(make_smooth_image(size=(1500, 500)), "JPEG"),
        "small.png": encode_image(make_smooth_image()),
        "board.png": encode_image(board),
    }
    dataset = fastssl.prepare(write_files(tmp_path / "in", files))
    decoded = read_samples(dataset)
    assert compute_mean_error(decoded["wide.jpg"][2], make_smooth_image(size=(768, 256))) < 2
    assert compute_mean_error(decoded["board.png"][2], np.full((384, 256, 3), 127.5)) < 2
    assert dict(zip(dataset.read_names("train"), dataset.open_split("train").records["jpeg"], strict=True)) == {
        name: name != "small.png" for name in files
    }


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("size", [(50, 41), (33, 500), (67, 66), (131, 203), (301, 263), (1030, 517)])
def test_downscaling_matches_pillow(format, size):
    noise = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
    data = encode_image(Image.fromarray(noise), format, subsampling=0)
    pixels, reference = decode_image(data, 32).pixels, Image.open(io.BytesIO(data))
    draft = reference.draft(None, pixels.shape[1::-1])
    reference = reference.resize(pixels.shape[1::-1], Image.BILINEAR, draft and draft[1])
    assert min(pixels.shape[:2]) == 32 and np.abs(pixels.astype(int) - np.asarray(reference)).max() <= 1


def test_corrupt_images_are_skipped_by_name_and_other_files_are_ignored(tmp_path, capsys):
    dataset = fastssl.prepare(write_files(tmp_path / "in", make_mixed_files()))
    assert set(read_samples(dataset)) == set(list(make_mixed_files())[:12])
    assert set(dataset.manifest.skipped) == {"cut short.jpg", "empty.png"} and not dataset.manifest.classes
    stderr = capsys.readouterr().err
    assert "Skipped cut short.jpg" in stderr and "Skipped 2 of 14" in stderr


def test_an_oversized_image_is_rejected_from_its_header():
    with pytest.warns(Image.DecompressionBombWarning), pytest.raises(ValueError, match="pixels"):
        decode_image(b"P6\n20000 20000\n255\n", 256)


def test_all_high_bit_depth_formats_share_one_intensity_range(tmp_path):
    files = {
        "a.png": imagecodecs.png_encode(UINT12_PIXELS),
        "a.ppm": b"P6 16 16 65535\n" + UINT12_PIXELS.astype(">u2").tobytes(),
        "b.ppm": b"P6 16 16 4095\n" + UINT12_PIXELS.astype(">u2").tobytes(),
        "a.jp2": imagecodecs.jpeg2k_encode(UINT12_PIXELS),
        "a.j2k": imagecodecs.jpeg2k_encode(UINT12_PIXELS, codecformat="j2k", bitspersample=12),
        "a.jpg": imagecodecs.jpeg8_encode(UINT12_PIXELS, lossless=True, bitspersample=12),
        "grey.pgm": b"P5 16 16 4095\n" + UINT12_PIXELS[..., 0].astype(">u2").tobytes(),
    }
    decoded = prepare_pixels(tmp_path, files)
    for name in files:
        expected = UINT12_PIXELS[..., [0, 0, 0]] if name == "grey.pgm" else UINT12_PIXELS
        np.testing.assert_allclose(decoded[name], expected / 4095 * 255, atol=0.51, err_msg=name)


@pytest.mark.parametrize(
    "encode", [imagecodecs.png_encode, partial(encode_tiff, photometric="rgb", extrasamples=["unassalpha"])]
)
def test_high_bit_depth_alpha_is_blended(tmp_path, encode):
    opacity = np.linspace(0, 1, 256).reshape(16, 16, 1)
    decoded = prepare_pixels(tmp_path, {"a": encode(np.dstack([UINT12_PIXELS, (opacity * 65535).astype(np.uint16)]))})
    np.testing.assert_allclose(decoded["a"], 255 * (UINT12_PIXELS / 4095 * opacity + 1 - opacity), atol=0.52)


def test_a_fourth_jpeg2000_channel_is_alpha_only_if_declared():
    pixels = np.full((8, 8, 4), (10, 20, 30, 51), np.uint8)
    declared = encode_image(Image.fromarray(pixels), "JPEG2000")
    assert decode_image(declared, 8).pixels[0, 0].tolist() == [206, 208, 210]
    codestream = declared[declared.index(b"\xff\x4f\xff\x51") :]
    assert decode_image(codestream, 8).pixels[0, 0].tolist() == [10, 20, 30, 51]


def from_adobe_rgb(pixels):
    """Convert to sRGB by the formulas of the two standards."""
    matrix = [[1.39835, -0.39835, 0], [0, 1, 0], [0, -0.04293, 1.04293]]
    linear = ((np.asarray(pixels) / 255) ** (563 / 256) @ np.transpose(matrix)).clip(0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def test_icc_profiles_are_applied(tmp_path):
    image, profile = make_smooth_image(size=(200, 150)), imagecodecs.cms_profile("adobergb")
    options = {"JPEG": {"quality": 98}, "PNG": {}, "TIFF": {}, "WEBP": {"lossless": True}}
    files = {format: encode_image(image, format, icc_profile=profile, **options[format]) for format in options}
    files["deep"] = encode_tiff(np.asarray(image).astype(np.uint16) * 257, iccprofile=profile)
    files["large profile"] = encode_image(image, icc_profile=profile + bytes(1_500_000))
    pillow_heif.from_pillow(image).save(heic := io.BytesIO(), quality=95, icc_profile=profile)
    decoded = prepare_pixels(tmp_path, files | {"a.heic": heic.getvalue()})
    assert len(decoded) == 7 and compute_mean_error(np.asarray(image), from_adobe_rgb(image)) > 6
    assert [name for name, pixels in decoded.items() if compute_mean_error(pixels, from_adobe_rgb(image)) > 2.5] == []


def test_heic_display_p3_code_is_applied_without_an_icc_profile():
    flat = pillow_heif.from_pillow(Image.new("RGB", (32, 32), (200, 100, 50)))
    flat.save(file := io.BytesIO(), quality=95, color_primaries=12, transfer_characteristics=13)
    np.testing.assert_allclose(decode_image(file.getvalue(), 32).pixels[9, 9], (215, 93, 31), atol=4)


def test_without_the_extra_a_heic_file_stops_prepare_and_avif_is_read(tmp_path, monkeypatch):
    pillow_heif.from_pillow(make_smooth_image()).save(heic := io.BytesIO())
    avif = encode_image(make_smooth_image(), "AVIF")
    files = {
        "a.png": encode_image(make_smooth_image()),
        "b.avif": avif[:8] + b"mif1" + avif[12:],
        "heic.jpg": heic.getvalue(),
    }
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    pillow._register_heif.cache_clear()
    with pytest.raises(fastssl.UsageError, match=r"heic\.jpg: .*pip install pillow-heif"):
        prepare_pixels(tmp_path, files)
    assert prepare_pixels(tmp_path, files, exclude="heic.jpg").keys() == {"a.png", "b.avif"}


def test_an_srgb_profile_changes_nothing():
    data = encode_image(make_smooth_image(), "JPEG", icc_profile=imagecodecs.cms_profile("srgb"))
    assert decode_image(data, 256).jpeg == data


def test_corrupt_metadata_warns_once_and_keeps_the_image(tmp_path, capfd):
    image = make_smooth_image(size=(200, 150))
    jpeg, png = encode_image(image, "JPEG"), encode_image(image, dpi=(72, 72))
    files = {
        "exif.jpg": encode_image(image, "JPEG", exif=b"Exif\0\0XX*\0\x08\0\0\0"),
        "short exif.jpg": encode_image(image, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0\x12\x01"),
        "exif.webp": encode_image(image, "WEBP", exif=b"Exif\0\0XX*\0\x08\0\0\0"),
        "profile.jpg": encode_image(image, "JPEG", icc_profile=b"not a profile"),
        "padded.jpg": jpeg.replace(b"\xff\xdb", b"abc\xff\xdb", 1),
        "checksum.png": png.replace(b"pHYs\0", b"pHYs\1"),
    }
    decoded = prepare_pixels(tmp_path, files)
    assert [name for name in files if compute_mean_error(decoded[name], image) > 3] == []
    summary = ("Preparing", "train", "No labels", f"{len(files)} related images")  # all files show one image
    warnings = [line for line in capfd.readouterr().err.splitlines() if not line.startswith(summary)]
    assert all(line.startswith("Warning for ") for line in warnings)
    assert [
        name for name in ("short exif.jpg", "profile.jpg", "padded.jpg") if "".join(warnings).count(name) != 1
    ] == []


def test_min_size_applies_only_to_jpegs_over_max_size():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode_image(image := make_smooth_image(0, (800, 600)), "JPEG", exif=exif)
    assert decode_image(data, 600, min_size=70).pixels.shape == (800, 600, 3)
    assert decode_image(data, 500, min_size=100).pixels.shape == (200, 150, 3)
    expected = np.rot90(np.asarray(image.reduce(8)), -1).astype(int)
    assert np.abs(decode_image(data, 500, min_size=70).pixels - expected).mean() < 1.5
