"""Bands in separate files are joined into one image."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import fastssl
from fastssl_pipelines.sources.parallel_decode import decode_samples
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.sources.source import Source
from support.images import (
    encode_image,
    encode_tar,
    encode_tiff,
    encode_zip,
    make_file_names,
    make_mask_files,
    make_noise_files,
    read_layout,
    write_files,
)

SOURCE = Path("in")
SENTINEL_BANDS = ["B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B11", "B12"]
SENTINEL_SIZES = dict(zip(SENTINEL_BANDS, [4, 24, 24, 24, 12, 12, 12, 24, 12, 4, 12, 12], strict=True))


def make_plane(scene, band_index, size=12, dtype=np.uint8):
    return np.random.default_rng([scene, band_index]).integers(0, np.iinfo(dtype).max, (size, size), dtype)


def make_band_files(pattern, bands, scene_count=3):
    encode = encode_tiff if pattern.lower().endswith(".tif") else lambda plane: encode_image(Image.fromarray(plane))
    return {
        pattern.format(scene=scene, band=band): encode(make_plane(scene, index))
        for scene in range(scene_count)
        for index, band in enumerate(bands)
    }


def make_sentinel_files(scene_count=3):
    return {
        f"S2A_{scene}/S2A_{scene}_{band}.tif": encode_tiff(make_plane(scene, index, size, np.uint16))
        for scene in range(scene_count)
        for index, (band, size) in enumerate(SENTINEL_SIZES.items())
    }


def decode_source(path=SOURCE, skipped=None, **options):
    read_options = ReadOptions.from_arguments(**options)
    items = Source(path, read_options=read_options).iter_dataset_samples()
    results = decode_samples(
        items, None, 256, lambda image: image.pixels, {} if skipped is None else skipped, read_options
    )
    return {item.name: pixels for item, pixels in results}


def test_sentinel_patches_have_twelve_bands_at_the_finest_resolution():
    write_files(SOURCE, make_sentinel_files())
    images = decode_source()
    assert list(images) == ["S2A_0", "S2A_1", "S2A_2"]
    planes = [make_plane(1, index, size, np.uint16) for index, size in enumerate(SENTINEL_SIZES.values())]
    expected = np.dstack([cv2.resize(plane.astype(np.float32), (24, 24)) for plane in planes])
    np.testing.assert_allclose(images["S2A_1"], expected, atol=1)
    np.testing.assert_array_equal(decode_source(tile=8)["S2A_1#x8,y16"], images["S2A_1"][16:, 8:16])
    np.testing.assert_array_equal(decode_source(bands="4 3 2")["S2A_1"], images["S2A_1"][..., [3, 2, 1]])
    manifest = fastssl.prepare(SOURCE).manifest
    assert (manifest.channel_count, manifest.classes, manifest.colour) == (12, [], False)
    assert any(" ".join(SENTINEL_BANDS) in line for line in manifest.summary)


@pytest.mark.parametrize("pack", [None, encode_zip, encode_tar])
@pytest.mark.parametrize(
    ("pattern", "bands", "expected_name"),
    [
        ("LC08_{scene}_T1_{band}.TIF", ["SR_B2", "SR_B4", "SR_B5", "ST_B10"], "LC08_{}_T1.TIF"),
        ("{scene}_{band}_crop.png", ["red", "nir", "ndvi"], "{}_crop.png"),
        ("{scene}_{band}.png", ["blue", "green", "yellow", "red"], "{}.png"),
        ("IMG_000{scene}_{band}.tif", [1, 2, 3, 4, 5], "IMG_000{}.tif"),
        ("{band}/{scene}.png", ["green", "red", "nir"], "{}.png"),
        ("train_{band}/{band}_patch_{scene}.TIF", ["blue", "red", "nir"], "train/patch_{}.TIF"),
        ("red_clover/{scene}_{band}.tif", ["sr_red", "sr_nir"], "red_clover/{}.tif"),
        ("{band}/{scene}.png", ["B04", "B08", "B8A"], "{}.png"),
        ("tile{scene}/{band}.tif", ["VV", "VH"], "tile{}"),
    ],
)
def test_layouts_are_joined_in_spectral_order(pattern, bands, expected_name, pack):
    files = dict(sorted(make_band_files(pattern, bands).items()))
    archive_name = "all.zip" if pack is encode_zip else "all.tar"
    write_files(SOURCE, {archive_name: pack(files)} if pack else files)
    expected = {
        expected_name.format(scene): np.dstack([make_plane(scene, index) for index in range(len(bands))])
        for scene in range(3)
    }
    np.testing.assert_equal(decode_source(SOURCE / archive_name if pack else SOURCE), expected)


def test_scene_with_a_missing_band_is_skipped_by_name():
    files = make_sentinel_files()
    del files["S2A_1/S2A_1_B8A.tif"]
    skipped = {}
    assert list(decode_source(write_files(SOURCE, files), skipped)) == ["S2A_0", "S2A_2"]
    assert skipped == {"S2A_1": "it lacks the band(s) B8A"}


def test_tables_splits_and_classes_apply_to_joined_images():
    files = make_sentinel_files(2)
    write_files(SOURCE, files | {"labels.csv": b"patch_id,label,split\nS2A_0,sea,train\nS2A_1,forest,test\n"})
    assert read_layout(SOURCE) == {"S2A_0": ("train", "sea"), "S2A_1": ("test", "forest")}
    directories = [f"{split}/{label}" for split in ("train", "test") for label in ("sea", "forest")]
    nested = write_files(
        Path("nested"), {f"{path}/{name}": data for path in directories for name, data in files.items()}
    )
    assert read_layout(nested) == {
        f"{path}/S2A_{scene}": tuple(path.split("/")) for path in directories for scene in (0, 1)
    }


def test_masks_and_quality_layers_are_not_bands():
    files = make_band_files("{scene}_{band}.tif", ["SR_B3", "SR_B4", "QA_PIXEL"])
    write_files(SOURCE, files | make_mask_files([f"{scene}_mask.png" for scene in range(3)]))
    assert {name: pixels.shape[2] for name, pixels in decode_source().items()} == {
        f"{scene}.tif": 2 for scene in range(3)
    }
    notes = " ".join(Source(SOURCE).get_notes())
    assert "Left out 3 (masks)" in notes and "Left out 3 (layers" in notes


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "1.png"}, {"1.png": 3}),
        ({"include": "1_*"}, {"1.png": 3}),
        ({"exclude": "1.png"}, {"0.png": 3, "2.png": 3}),
        ({"exclude": ["*_ndvi.png", "2_*"]}, {"0.png": 2, "1.png": 2}),
    ],
)
def test_globs_select_scenes_and_bands(options, expected):
    write_files(SOURCE, make_band_files("{scene}_{band}.png", ["red", "nir", "ndvi"]))
    assert {name: pixels.shape[2] for name, pixels in decode_source(**options).items()} == expected


@pytest.mark.parametrize(
    "files",
    [
        make_noise_files([f"{item}_{color}.png" for item in ("car", "bus") for color in ("red", "green", "blue")]),
        make_noise_files(make_file_names("nir", "thermal")),
        make_band_files("car{scene}_{band}.jpg", ["red", "blue"]),
        make_band_files("{band}/{scene}.png", ["red", "green", "blue"]),
        make_band_files("{band}/{scene}.png", ["B1", "B2", "B3"]),
        make_band_files("plate{scene}_{band}.tif", [f"{row}0{column}" for row in "ABC" for column in (1, 2, 3)]),
    ],
    ids=lambda files: next(iter(files)),
)
def test_ordinary_images_are_not_joined(files):
    assert read_layout(write_files(SOURCE, files)).keys() == files.keys()
