"""A model receives new images with the channels and the intensity range that it trained on."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest

import fastssl
from fastssl import UsageError, cli
from fastssl.inference.image_source import ImageSource
from fastssl.runs.datasets import open_evaluation_splits
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS
from support.helpers import make_flags
from support.images import encode_npy, encode_tiff, read_stored_pixels, write_files

IMAGES = np.random.default_rng(0).uniform(0, 1, (4, 32, 32, 6)).astype("f4") * np.arange(1, 7, dtype="f4") / 10


def decode_source(model, source):
    return {sample.name: pixels for sample, pixels in ImageSource(model, source).decode_images()}


def write_source(name, files):
    return write_files(Path(name), files)


@pytest.fixture(scope="module")
def run_and_dataset(tiny, tmp_path_factory):
    """A run on tiles of three of the bands, and its data."""
    directory = tmp_path_factory.mktemp("multispectral")
    write_files(directory / "in", {f"{index}.tif": encode_tiff(image) for index, image in enumerate(IMAGES)})
    options = tiny | {"data": directory / "in", "max_steps": 1, "tile": 16, "out": directory / "run"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTSSL_HOME", str(directory / "home"))
        cli.main(["train", *make_flags(**options), "--bands", "6", "1-2"])
    return directory / "run", open_dataset(RunDirectory(directory / "run").load_spec().data_directory)


def test_a_file_an_array_and_prepared_data_give_the_training_pixels(run_and_dataset):
    run, dataset = run_and_dataset
    stored = read_stored_pixels(dataset)
    alone = decode_source(run, write_source("alone", {"2.tif": encode_tiff(IMAGES[2])}))
    assert len(alone) == 4
    np.testing.assert_equal(alone, {name: stored[name] for name in alone})
    np.testing.assert_equal(decode_source(run, dataset.directory), stored)
    np.testing.assert_array_equal(decode_source(run, IMAGES[2:3])["0#x16,y0"], stored["2.tif#x16,y0"])
    single_array = write_source("array", {"a.npy": encode_npy(np.moveaxis(IMAGES[2], 2, 0))})
    np.testing.assert_array_equal(decode_source(run, single_array)["a.npy#x16,y0"], stored["2.tif#x16,y0"])


def test_other_data_uses_the_intensity_range_of_the_run(run_and_dataset):
    run, dataset = run_and_dataset
    dim = write_source("dim", {"0.tif": encode_tiff(IMAGES[0] / 2)})
    expected = read_stored_pixels(dataset)["0.tif#x0,y0"] / 2
    rescaled = fastssl.prepare(dim, out="own", bands=[6, 1, 2], tile=16)
    evaluated = open_evaluation_splits([run], dim, DEFAULT_READ_OPTIONS, None).dataset
    for decoded in (decode_source(run, dim), decode_source(run, rescaled.directory), read_stored_pixels(evaluated)):
        np.testing.assert_allclose(decoded["0.tif#x0,y0"], expected, atol=1.5)
    assert read_stored_pixels(rescaled)["0.tif#x0,y0"].max() > 250


def test_images_far_outside_the_intensity_range_are_rescaled(run_and_dataset, capsys):
    counts = (IMAGES * 100_000).astype("u2")
    counts[:, :, 4:16] = 0  # most of the tile
    decoded = decode_source(run_and_dataset[0], write_source("counts", {"0.tif": encode_tiff(counts[0])}))
    assert len(np.unique(decoded["0.tif#x0,y0"])) > 100 and "scaled individually" in capsys.readouterr().err


def test_mismatched_channels_are_rejected(run_and_dataset, finished_run):
    six = write_source("six", {"0.tif": encode_tiff(IMAGES[0])})
    with pytest.raises(UsageError, match=r"has 6 channel.*expects 3: pass --bands"):
        fastssl.embed(finished_run, six, "a.npz")
    with pytest.raises(UsageError, match="the run requires --bands 6 1 2"):
        fastssl.embed(run_and_dataset[0], fastssl.prepare(six, bands=[1, 2, 3]).directory, "a.npz")


@pytest.mark.parametrize("pretrained", [False, True])
def test_an_embedding_never_depends_on_the_other_files(pretrained, finished_run, local_models):
    model = local_models["test_resnet"] if pretrained else finished_run
    pixels = (IMAGES[0, ..., 3:] * 255).astype("u1")
    files = {"a.png": imagecodecs.png_encode(pixels.astype("u2") * 257), "b.png": imagecodecs.png_encode(pixels)}
    other_files = {
        "c.png": imagecodecs.png_encode(pixels.astype("u2")),
        "d.tif": encode_tiff(pixels[..., 0] * np.float32(1e6)),
    }
    alone, among = (
        np.load(fastssl.embed(model, write_source(name, source_files), f"{name}.npz"))["embeddings"]
        for name, source_files in {"alone": files, "among": files | other_files}.items()
    )
    np.testing.assert_allclose(among[:2], alone, atol=1e-5)
    np.testing.assert_allclose(alone[0], alone[1], atol=1e-5)


def test_a_pretrained_model_sees_the_first_three_bands(local_models):
    cube = (IMAGES[0] * 255).astype("u1")
    decoded = decode_source(local_models["test_resnet"], write_source("six", {"0.npy": encode_npy(cube)}))
    np.testing.assert_array_equal(decoded["0.npy"], cube[..., :3])
