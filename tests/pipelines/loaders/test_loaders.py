import os
import time
from unittest.mock import Mock

import numba
import numpy as np
import pytest
import torch
from PIL import Image

import fastssl
from fastssl_kernels.cpu.resample import resample_crop
from fastssl_pipelines.loaders import factory
from fastssl_pipelines.loaders.sampler import DistributedBatchSampler
from fastssl_pipelines.storage.dataset import PreparedDataset

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=["beton", "wds"])
def reader(request, tmp_path_factory):
    """23 smooth images of mixed sizes, of which some are stored raw and some as JPEG."""
    directory, rng = tmp_path_factory.mktemp("mixed"), np.random.default_rng(0)
    (directory / "photos").mkdir()
    for index in range(23):
        coarse = Image.fromarray(rng.integers(0, 256, (3, 3, 3), dtype=np.uint8))
        coarse.resize(tuple(rng.integers(60, 220, 2)), Image.BICUBIC).save(directory / "photos" / f"{index}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTSSL_HOME", str(directory))
        reader = fastssl.prepare(directory / "photos", format=request.param).open_split("train")
    assert 0 < reader.records["jpeg"].sum() < 23
    return reader


@pytest.fixture(params=["resident", "stream", "ffcv", "dali"])
def loader_name(request, reader, needs):
    needs(request.param)
    if request.param == "ffcv" and reader.paths[0].suffix != ".beton":
        with pytest.raises(fastssl.UsageError, match="--format beton"):
            factory.resolve_loader_name("ffcv", reader, CPU)
        return "stream"
    return request.param


def unpack_images(batch, channel_count=3):
    pixels = batch.pixels.cpu().numpy()
    return [
        pixels[start : start + channel_count * h * w].reshape(h, w, channel_count) for start, h, w in batch.descriptors
    ]


def test_retained_batches_contain_the_requested_images(loader_name, reader, device):
    """From mid-epoch, on the second of two ranks, with a slow consumer that keeps every batch."""
    sampler, batches = DistributedBatchSampler(23, 6, seed=1, rank=1, world_size=2), []
    for batch in factory.create_loader(loader_name, reader, device, 3).iter_batches(sampler.iter_epochs(2, 11)):
        batches.append(batch)
        time.sleep(0.01)
    for indices, batch in zip(np.concatenate(list(sampler.iter_epochs(2, 11))), batches, strict=True):
        for index, image in zip(indices, unpack_images(batch), strict=True):
            # JPEG decoders may round and upsample colour differently.
            assert np.abs(image.astype(int) - reader.read_image(index)).mean() <= 1.5 * reader.records["jpeg"][index]


@pytest.mark.parametrize(("format", "channel_count"), [("beton", 1), ("beton", 16), ("wds", 13)])
@pytest.mark.parametrize("loader", ["resident", "stream", "ffcv", "dali"])
def test_any_channel_count_is_loaded_losslessly(loader, format, channel_count, needs, device):
    needs(loader)
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (130 + index, 140, 16), dtype=np.uint8) for index in range(4)]
    for index, image in enumerate(images):
        np.save(f"{index}.npy", image)
    dataset = fastssl.prepare(".", format=format, bands=f"1-{channel_count}")
    assert (dataset.manifest.channel_count, dataset.manifest.colour) == (channel_count, False)
    np.testing.assert_allclose(dataset.manifest.std, [12**-0.5] * channel_count, atol=0.01)
    name = "stream" if (loader, format) == ("ffcv", "wds") else loader
    epoch = np.array([[3, 0], [1, 2]])
    batches = list(factory.create_loader(name, dataset.open_split("train"), device, 2).iter_batches([epoch]))
    loaded_images = [image for batch in batches for image in unpack_images(batch, channel_count)]
    for index, image in zip(epoch.ravel(), loaded_images, strict=True):
        np.testing.assert_array_equal(image, images[int(dataset.read_names("train")[index][0])][..., :channel_count])


def test_each_epoch_samples_each_image_at_most_once_across_ranks():
    ranks = [list(DistributedBatchSampler(23, 6, 0, rank, 2).iter_epochs(0, 9)) for rank in range(2)]
    epochs = [np.concatenate(parts, 1) for parts in zip(*ranks, strict=True)]
    assert [len(set(epoch.ravel())) for epoch in epochs] == [18] * 3
    assert len({epoch.tobytes() for epoch in epochs}) == 3
    np.testing.assert_array_equal(epochs, list(DistributedBatchSampler(23, 6, 0).iter_epochs(0, 9)))


def test_sampler_resumes_mid_epoch():
    full_run, resumed_run = (
        np.concatenate(list(DistributedBatchSampler(23, 4, 5).iter_epochs(start, 13))) for start in (0, 7)
    )
    np.testing.assert_array_equal(full_run[7:], resumed_run)


def test_auto_streams_what_does_not_fit(reader, monkeypatch):
    assert factory.resolve_loader_name("auto", reader, CPU) == "resident"
    monkeypatch.setattr(os, "sysconf", lambda name: 1000)
    assert factory.resolve_loader_name("auto", reader, CPU) == "stream"


def test_a_missing_extra_names_its_install_command(reader, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(fastssl.UsageError, match=r"pip install nvidia-dali-cuda1\d0"):
        factory.resolve_loader_name("dali", reader, CPU)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_dead_ffcv_worker_raises_instead_of_hanging(tiny_data, needs, monkeypatch):
    needs("ffcv")
    monkeypatch.setattr("ffcv.loader.epoch_iterator.EpochIterator.run_pipeline", lambda *_: 1 / 0)
    loader = factory.create_loader("ffcv", PreparedDataset(tiny_data).open_split("train"), CPU, 4)
    with pytest.raises(fastssl.UsageError, match="died"):
        next(loader.iter_batches([np.arange(8).reshape(2, 4)]))


@pytest.mark.slow
def test_the_render_kernel_compiles_after_ffcv_has_run(tiny_data, needs):
    """FFCV marks Numba's shared type of 1-D uint8 arrays as read-only."""
    needs("ffcv")
    floats, pixels = np.zeros(8, np.float32), np.zeros(8, np.uint8)
    view, storage = floats.reshape(1, 1, 8), (np.zeros((3, 1), np.uint32), np.zeros((3, 1), np.float32))
    signature = tuple(map(numba.typeof, (pixels, np.zeros(3, np.int64), floats, view, (floats, floats), storage)))
    numba.njit(resample_crop.py_func).compile(signature)
    factory.create_loader("ffcv", PreparedDataset(tiny_data).open_split("train"), CPU, 4)
    kernel = numba.njit(resample_crop.py_func)
    kernel.compile(signature)
    assert len(kernel.signatures) == 1


def test_dali_upsamples_chroma_as_libjpeg_does(reader, needs, monkeypatch):
    """The option changes only the GPU decoder, so this checks that DALI accepts it."""
    needs("dali")
    from fastssl_pipelines.loaders import dali_loader

    decoder = Mock(wraps=dali_loader.fn.decoders.image)
    monkeypatch.setattr(dali_loader.fn.decoders, "image", decoder)
    batch = next(dali_loader.DaliLoader(reader, CPU, 1).iter_batches([np.array([[0]])]))
    assert decoder.call_args.kwargs["jpeg_fancy_upsampling"] is True
    assert unpack_images(batch)[0].shape == reader.read_image(0).shape
