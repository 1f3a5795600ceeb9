"""Scaling of high-bit-depth images to uint8."""

import numpy as np
import pytest

from fastssl_pipelines.decoding import intensity
from support.images import encode_npy, encode_tiff, prepare_files, read_stored_pixels, scale_intensities


def make_tiles(low, high, dtype, *shape):
    return np.random.default_rng(0).uniform(low, high, (6, *(shape or (16, 16)))).astype(dtype)


def prepare_tiffs(images, options=None, **tags):
    files = {f"{index}.tif": encode_tiff(image, **tags) for index, image in enumerate(images)}
    dataset = prepare_files(files, **options or {})
    decoded = read_stored_pixels(dataset)
    return dataset, np.array([decoded[name] for name in files]).astype(int)


@pytest.mark.parametrize("outlier", [-9999, np.nan, np.inf, -3.4e38, 1e6])
@pytest.mark.parametrize("region", [np.s_[0, 3, 3], np.s_[0, :2, :4]])
@pytest.mark.parametrize("high", [1, 0.3])
def test_an_outlier_does_not_change_other_pixels(outlier, region, high):
    clean = make_tiles(0, high, "f4")
    corrupted = clean.copy()
    corrupted[region] = outlier
    difference = prepare_tiffs(corrupted)[1] - prepare_tiffs(clean)[1]
    assert np.abs(difference[corrupted == clean]).max() <= 1


@pytest.mark.parametrize(("fill", "declared"), [(-9999, False), (0, False), (32767, False), (5500, True)])
def test_wide_no_data_borders_do_not_affect_the_range(fill, declared):
    images = make_tiles(5000, 5400, "i2")
    images[:4, :10] = fill
    dataset, decoded = prepare_tiffs(images, extratags=[(42113, "s", 0, str(fill))] * declared)
    np.testing.assert_allclose(dataset.manifest.levels, (5000, 5400), atol=4)
    np.testing.assert_allclose(decoded[0, 10:, :, :1], scale_intensities(images[0, 10:], dataset), atol=0.51)
    assert decoded[0, :10].max() == (255 if fill == 32767 else 0)


def test_a_hot_pixel_does_not_reduce_contrast_and_the_range_is_logged(capsys):
    images = make_tiles(100, 611, "u2")
    images[0, 0, 0] = 65535
    dataset, decoded = prepare_tiffs(images)
    assert len(np.unique(decoded)) > 240
    assert "from {:g} to {:g}".format(*dataset.manifest.levels) in capsys.readouterr().err


def test_bright_objects_on_a_dark_background_are_not_outliers():
    images = make_tiles(100, 130, "u2")
    images[:3, :4], images[3:, :4] = 500, 3000
    assert prepare_tiffs(images)[1][:, 0, 0, 0].tolist() == [35] * 3 + [255] * 3


def test_percentiles_are_per_band_except_for_rgb():
    images = make_tiles(0.2, 0.9, "f4", 40, 40, 3) * np.array([1000, 30, 1], "f4")
    per_band = prepare_tiffs(images, photometric="minisblack", planarconfig="contig")[0].manifest.levels
    np.testing.assert_allclose(per_band, np.percentile(images, [0.1, 99.9], (0, 1, 2)), rtol=2e-3)
    images[..., 0] /= 2
    shared = prepare_tiffs(images, photometric="rgb")[0].manifest.levels
    np.testing.assert_allclose(shared, np.percentile(images, [0.1, 99.9]), rtol=2e-3)


def test_downscaling_does_not_spread_nan():
    images = np.full((2, 64, 64), 0.5, "f4")
    images[0, ::2, ::2], images[1, :32] = np.nan, np.nan
    decoded = prepare_tiffs(images, {"size": 16})[1]
    assert decoded[0].min() == decoded[1, 8:].min() == decoded.max() == 128 and decoded[1, :8].max() == 0


def test_a_normalized_image_among_integer_images_is_scaled_individually():
    fractions = make_tiles(0, 1, "f4")
    dataset, decoded = prepare_tiffs([*(fractions * 65535).astype("u2"), fractions[0]])
    assert np.abs(decoded[-1] - decoded[0]).max() <= 1
    assert "1 high-bit-depth image(s) were scaled individually" in str(dataset.manifest.summary)


def test_one_file_in_other_units_does_not_affect_the_range():
    images = [*make_tiles(100, 400, "u2"), *make_tiles(300, 611, "u2"), make_tiles(0, 65536, "u2")[0]]
    dataset, decoded = prepare_tiffs(images)
    np.testing.assert_allclose(dataset.manifest.levels, (100, 610), atol=3)
    assert len(np.unique(decoded[-1])) > 100


def test_constant_and_empty_bands_are_stored():
    cube = np.dstack([np.full((8, 8), value, "f4") for value in (10, 20, np.nan, 250, 0)])
    assert read_stored_pixels(prepare_files({"a.npy": encode_npy(cube)}))["a.npy"][0, 0].tolist() == [10, 20, 0, 250, 0]


def test_the_reservoir_is_bounded_and_uniform(monkeypatch):
    monkeypatch.setattr(intensity, "RESERVOIR_CAPACITY", 2000)
    reservoir = intensity.PixelReservoir()
    for index in range(1000):
        reservoir.add_sample(np.full((37, 2), index))
    assert 800 < reservoir.get_sample().size <= 2000
    np.testing.assert_allclose(np.percentile(reservoir.get_sample(), [10, 50, 90]), [100, 500, 900], atol=60)
