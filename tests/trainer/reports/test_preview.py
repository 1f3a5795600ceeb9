import numpy as np
from PIL import Image

import fastssl
from fastssl_pipelines.preparation.prepare import prepare_sample
from fastssl_pipelines.preparation.spec import NO_INPUT_SPEC
from fastssl_pipelines.preparation.versions import DatasetCache
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS
from support.images import encode_image, make_smooth_image, read_samples, write_files

COLUMN_WIDTH = 130


def test_the_preview_has_a_column_for_each_view(tiny_data):
    plain, warped = (
        Image.open(fastssl.preview(f"{geo}.png", "byol", images=2, data=tiny_data, branches=2, geo=geo))
        for geo in ("none", "affine")
    )
    assert (plain.width, warped.width) == (COLUMN_WIDTH * 4, COLUMN_WIDTH * 6) and np.asarray(warped).std() > 30
    column_counts = {"source": 1, "global": 4, "mixed": 2, "rotated": 2}
    default = Image.open(fastssl.preview("default.png", "default", images=2, data=tiny_data))
    assert default.width == COLUMN_WIDTH * sum(column_counts.values())


def test_the_preview_inherits_the_size_that_init_records(finished_run):
    np.savez("large.npz", x_train=np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8))
    inherited, same_size, other_size = (
        fastssl.preview("views.png", images=1, data="large.npz", init=finished_run, size=size).read_bytes()
        for size in (None, 16, 32)
    )
    assert inherited == same_size != other_size


def write_colored_images(directory, count):
    """Write red images for training, and blue ones for testing."""
    noise = np.random.default_rng(0).integers(0, 40, (2, count, 12, 12, 3), dtype=np.uint8)
    colors = {"train": np.uint8([200, 0, 0]), "test": np.uint8([0, 0, 200])}
    files = {
        f"{split}/{index % 2}/{index}.png": encode_image(Image.fromarray(image + color))
        for (split, color), images in zip(colors.items(), noise, strict=True)
        for index, image in enumerate(images)
    }
    return write_files(directory, files)


def test_the_preview_of_a_large_source_prepares_a_sample_of_training_images_and_caches_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSSL_HOME", str(tmp_path / "home"))
    source = write_colored_images(tmp_path / "photos", 210)
    sample = prepare_sample(source, None, DEFAULT_READ_OPTIONS, NO_INPUT_SPEC, tmp_path / "sample")
    assert {name.split("/")[0] for name in read_samples(sample)} == {"train"} and len(read_samples(sample)) == 105
    source_column = np.asarray(Image.open(fastssl.preview("views.png", images=2, data=source)))[:, :COLUMN_WIDTH]
    assert (source_column[..., 0] > source_column[..., 2]).mean() > 0.5 and not DatasetCache(str(source)).records
    assert len(read_samples(fastssl.prepare(source))) == 420
    assert prepare_sample(source, None, DEFAULT_READ_OPTIONS, NO_INPUT_SPEC, tmp_path / "other") is None


def test_a_source_with_masks_is_not_sampled(tmp_path):
    files = {f"images/{index}.png": encode_image(make_smooth_image(index, (12, 10))) for index in range(210)}
    source = write_files(
        tmp_path / "photos", files | {"masks/1.png": encode_image(Image.fromarray(np.eye(12, 10, dtype=np.uint8)))}
    )
    assert prepare_sample(source, None, DEFAULT_READ_OPTIONS, NO_INPUT_SPEC, tmp_path / "sample") is None
