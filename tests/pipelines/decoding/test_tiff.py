"""TIFFs of every layout decode to the pixels that tifffile wrote."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from fastssl_pipelines.decoding.formats import tiff_windows
from fastssl_pipelines.decoding.images import open_images
from support.images import (
    encode_image,
    encode_tiff,
    make_smooth_image,
    prepare_files,
    read_stored_pixels,
    scale_intensities,
)

RNG = np.random.default_rng(0)


def make_noise(*shape, dtype="u1", high=255):
    return (RNG.random(shape) * high).astype(dtype)


def read_raw_images(data, axes=None):
    with open_images(data, axes) as (images, _):
        return [image.read_all() for image in images]


def prepare_tiff(data, **options):
    return read_stored_pixels(prepare_files({"a.tif": data}, **options))["a.tif"]


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", "i2", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize(("bands", "photometric"), [(3, "rgb"), (3, "minisblack"), (4, "rgb"), (13, "minisblack")])
def test_every_layout_and_sample_type(dtype, bands, photometric):
    pixels = make_noise(21, 35, bands, dtype=dtype, high=127)
    extra = ["unspecified"] * (bands - (3 if photometric == "rgb" else 1))
    layouts = [
        {},
        {"tile": (16, 16), "compression": "zstd"},
        {"rowsperstrip": 4, "compression": "lzw", "predictor": True},
    ]
    for layout in layouts:
        for planes, values in {"contig": pixels, "separate": np.moveaxis(pixels, 2, 0)}.items():
            options = {"photometric": photometric, "planarconfig": planes, "extrasamples": extra, "metadata": None}
            (raw,) = read_raw_images(encode_tiff(values, **options, **layout))
            np.testing.assert_array_equal(raw.pixels, pixels)
            assert (raw.is_color, raw.alpha) == (photometric == "rgb", None)


def test_planar_rgb_keeps_its_hue_and_missing_tiles_are_black():
    planes = np.full((3, 32, 32), np.array([60000, 1000, 30000], np.uint16)[:, None, None])
    assert prepare_tiff(encode_tiff(planes, photometric="rgb", planarconfig="separate"))[5, 5].tolist() == [233, 4, 117]
    tiles = iter([np.full((16, 16), 200, np.uint8), None, None, None])
    sparse = prepare_tiff(encode_tiff(tiles, shape=(32, 32), dtype="u1", tile=(16, 16), compression="zlib"))
    assert sparse[:16, :16].min() == 200 and sparse[16:].max() == 0


def test_12_bit_rgb():
    pixels = make_noise(16, 16, 3, dtype="u2", high=4096)
    bits = np.unpackbits(pixels.astype(">u2").view("u1").reshape(-1, 2), axis=1)[:, 4:]
    data = io.BytesIO(
        encode_tiff(iter([np.packbits(bits).tobytes()]), shape=(16, 24, 3), dtype="u1", photometric="rgb")
    )
    with tifffile.TiffFile(data) as file:
        for tag, value in {"ImageWidth": 16, "BitsPerSample": (12, 12, 12), "ImageDescription": ""}.items():
            file.pages[0].tags[tag].overwrite(value)
    np.testing.assert_allclose(prepare_tiff(data.getvalue()), pixels / 4095 * 255, atol=0.51)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (np.array([[0, 65535, 16384]], "u2"), {"photometric": "miniswhite"}, [255, 0, 191]),
        (np.array([[0, 255, 64]], "u1"), {"photometric": "miniswhite"}, [255, 0, 191]),
        (np.array([[0, 1, 0.25]], "f4"), {"photometric": "miniswhite"}, [255, 0, 191]),
        (np.array([[False, True, False]]), {"photometric": "miniswhite"}, [255, 0, 255]),
        (np.array([[False, True, False]]), {"photometric": "minisblack"}, [0, 255, 0]),
        (np.array([[-128, -1, 127]], "i1"), {}, [0, 127, 255]),
    ],
)
def test_grayscale_polarity_and_bit_depth(values, options, expected):
    assert prepare_tiff(encode_tiff(values, **options)).tolist() == [[[value] * 3 for value in expected]]


@pytest.mark.parametrize(
    ("mode", "compression", "tolerance"),
    [("P", "tiff_lzw", 0), ("CMYK", None, 0), ("YCbCr", None, 2), ("YCbCr", "jpeg", 3), ("1", "group4", 0)],
)
def test_palette_cmyk_ycbcr_and_bilevel_match_pillow(mode, compression, tolerance):
    image = make_smooth_image().convert(mode)
    decoded = prepare_tiff(encode_image(image, "TIFF", compression=compression))
    assert np.abs(decoded.astype(int) - np.asarray(image.convert("RGB"))).mean() <= tolerance


def test_a_channel_is_alpha_only_if_tagged():
    def prepare_pixel(values, kind, **options):
        pixels = np.full((4, 4, 4), values, np.uint8)
        return prepare_tiff(encode_tiff(pixels, photometric="rgb", extrasamples=[kind]), **options)[0, 0].tolist()

    assert prepare_pixel((10, 20, 30, 5), "unspecified") == [10, 20, 30, 5]
    assert (
        prepare_pixel((0, 0, 200, 51), "unassalpha") == prepare_pixel((0, 0, 40, 51), "assocalpha") == [204, 204, 244]
    )
    assert prepare_pixel((10, 20, 30, 5), "unassalpha", bands="1-4") == [10, 20, 30, 5]


def test_pages_are_images_and_channels_are_bands():
    pages, channels = make_noise(50, 12, 10), make_noise(2, 3, 12, 10)
    decoded = read_stored_pixels(prepare_files({"stack.tif": encode_tiff(pages)}))
    np.testing.assert_array_equal([decoded[f"stack.tif#{index}"][..., 0] for index in range(50)], pages)
    for kind in ("ome", "imagej"):
        slices = read_raw_images(
            encode_tiff(channels, **{kind: True}, photometric="minisblack", metadata={"axes": "ZCYX"})
        )
        np.testing.assert_array_equal([raw.pixels for raw in slices], np.moveaxis(channels, 1, 3))
    dataset = prepare_files(
        {"a.ome.tif": encode_tiff(channels[0], ome=True, photometric="minisblack", metadata={"axes": "CYX"})}
    )
    assert not dataset.manifest.colour
    np.testing.assert_array_equal(read_stored_pixels(dataset)["a.ome.tif"], np.moveaxis(channels[0], 0, 2))


def test_arrays_without_axis_metadata():
    cube = make_noise(32, 32, 13, dtype="u2", high=9000)
    dataset = prepare_files({"a.tif": encode_tiff(cube)})
    np.testing.assert_allclose(read_stored_pixels(dataset)["a.tif"], scale_intensities(cube, dataset), atol=0.51)
    pages = encode_tiff(np.moveaxis(cube, 2, 0))
    assert len(read_raw_images(pages)) == 13 and "--axes CHW" in "".join(
        prepare_files({"a.tif": pages}).manifest.summary
    )
    np.testing.assert_array_equal(read_raw_images(pages, "CHW")[0].pixels, cube)


def test_overviews_are_not_images_and_a_mask_is_transparency():
    pixels, mask = make_noise(32, 32, 3), np.arange(32 * 32).reshape(32, 32) >= 64
    with tifffile.TiffWriter(buffer := io.BytesIO()) as file:
        file.write(pixels, metadata=None)
        file.write(mask, photometric="mask", subfiletype=4, metadata=None)
        file.write(pixels[::2, ::2], subfiletype=1, metadata=None)
        file.write(pixels[:7, :5], subfiletype=1, metadata=None)
    np.testing.assert_array_equal(prepare_tiff(buffer.getvalue()), np.where(mask[..., None], pixels, 255))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation):
    data = encode_tiff(make_noise(6, 9, 3), extratags=[(274, "H", 1, orientation)], compression="lzw")
    np.testing.assert_array_equal(prepare_tiff(data), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("layout", [{}, {"tile": (16, 32)}, {"rowsperstrip": 7, "compression": "zlib"}])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((70, 90, 3), {}),
        ((5, 70, 90), {"planarconfig": "separate", "photometric": "minisblack"}),
        ((2, 5, 70, 90), {"ome": True, "metadata": {"axes": "ZCYX"}}),
        ((2, 70, 90), {"metadata": None, "contiguous": False}),
    ],
)
def test_windows_of_a_large_file_match_a_full_read(tmp_path, monkeypatch, layout, shape, options):
    tifffile.imwrite("a.tif", make_noise(*shape, dtype="u2", high=60000), byteorder=">", **options, **layout)
    full_images = read_raw_images("a.tif")
    monkeypatch.setattr(tiff_windows, "WINDOW_BYTES", 100)
    for payload in ("a.tif", (tmp_path / "a.tif").read_bytes()):
        with open_images(payload) as (images, _):
            for image, raw in zip(images, full_images, strict=True):
                for window in (np.s_[0:70, 0:90], np.s_[13:51, 31:65], np.s_[69:70, 64:90]):
                    np.testing.assert_array_equal(image.read_window(*window).pixels, raw.pixels[window])


def test_windows_of_a_slide_match_a_full_read(monkeypatch):
    data = encode_tiff(np.asarray(make_smooth_image(size=(90, 70))), tile=(32, 32), compression="jpeg")
    monkeypatch.setattr(tiff_windows, "WINDOW_BYTES", 100)
    np.testing.assert_array_equal(read_raw_images(data)[0].pixels, tifffile.imread(io.BytesIO(data)))


@pytest.mark.parametrize("compression", [None, "lzw", "packbits", "zlib", "zstd", "jpeg"])
@pytest.mark.parametrize("blocks", [{}, {"rowsperstrip": 16}, {"tile": (32, 32)}], ids=str)
@pytest.mark.parametrize("window_bytes", [100, 2**26])
def test_a_truncated_file_is_skipped(monkeypatch, compression, blocks, window_bytes):
    monkeypatch.setattr(tiff_windows, "WINDOW_BYTES", window_bytes)
    data = encode_tiff(make_noise(64, 64, 3), compression=compression, **blocks)
    assert list(prepare_files({"a.tif": data, "truncated.tif": data[:-300]}).manifest.skipped) == ["truncated.tif"]


@pytest.mark.parametrize("window_bytes", [100, 2**26])
def test_a_truncated_strip_is_not_padded(monkeypatch, window_bytes):
    monkeypatch.setattr(tiff_windows, "WINDOW_BYTES", window_bytes)
    data = encode_tiff(make_noise(64, 64, 3), compression="lzw", rowsperstrip=32)
    corrupt = io.BytesIO(data)
    with tifffile.TiffFile(corrupt) as tiff:
        first, second = tiff.pages.first.databytecounts
        tiff.pages.first.tags["StripByteCounts"].overwrite([first // 2, second])
    assert list(prepare_files({"a.tif": data, "truncated.tif": corrupt.getvalue()}).manifest.skipped) == [
        "truncated.tif"
    ]


def test_an_overstated_last_strip_is_read():
    pixels = make_noise(40, 64, 3)
    file = io.BytesIO(encode_tiff(pixels, rowsperstrip=16))
    with tifffile.TiffFile(file) as tiff:
        tiff.pages.first.tags["StripByteCounts"].overwrite([16 * 64 * 3] * 3)
    np.testing.assert_array_equal(read_raw_images(file.getvalue())[0].pixels, pixels)


def test_a_warning_is_logged_once_with_its_file_names(capfd):
    invalid = encode_tiff(make_noise(8, 8), extratags=[(42113, "s", 0, "none")])
    prepare_files(
        {
            "invalid.tif": invalid,
            "valid.tif": encode_tiff(make_noise(8, 8)),
            "stack.tif": encode_tiff(make_noise(2, 8, 8), extratags=[(42113, "s", 0, "none")]),
        }
    )
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "GDAL_NODATA" in line]
    assert line.startswith("Warning for invalid.tif, stack.tif: ")
