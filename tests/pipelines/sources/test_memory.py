"""In-memory datasets and arrays."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

import fastssl
from fastssl import UsageError
from fastssl_pipelines.preparation.prepare import open_dataset
from support.images import make_image_files, read_samples, write_files

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 10, 12, 3), dtype=np.uint8)
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
LABELS = np.arange(20) % 2


class BufferReusingDataset(data.IterableDataset):
    classes = ("zebra", "ant")

    def __iter__(self):
        buffer = np.empty_like(IMAGES[0])
        for image, label in zip(IMAGES, LABELS, strict=True):
            buffer[:] = image
            yield {"image": buffer, "label": label}


@pytest.mark.parametrize(
    ("source", "classes"),
    [
        (IMAGES, None),
        (IMAGES.transpose(0, 3, 1, 2) / 255, None),
        (TENSORS, None),
        ([Image.fromarray(image) for image in IMAGES], None),
        (data.TensorDataset(TENSORS / 255), None),
        (data.TensorDataset(TENSORS, torch.from_numpy(LABELS)), ["0", "1"]),
        (data.TensorDataset(TENSORS, TENSORS[:, 0]), None),
        (BufferReusingDataset(), ["zebra", "ant"]),
    ],
)
def test_each_input_type_yields_its_pixels_and_labels(source, classes):
    samples = read_samples(open_dataset(source))
    np.testing.assert_array_equal([samples[str(index)][2] for index in range(20)], IMAGES)
    assert [samples[str(index)][1] for index in range(20)] == [classes and classes[label] for label in LABELS]


def test_a_subset_of_an_image_folder_keeps_the_class_names(tmp_path):
    dataset = datasets.ImageFolder(write_files(tmp_path / "in", make_image_files("cat", "dog")), transforms.ToTensor())
    samples = read_samples(open_dataset(data.Subset(dataset, [9, 0, 1])))
    assert [samples[name][1] for name in "012"] == ["dog", "cat", "cat"]


@pytest.mark.parametrize("wrap", [np.array, list])
def test_cache_is_keyed_by_content(wrap):
    first = open_dataset(wrap(IMAGES))
    assert open_dataset(wrap(IMAGES.copy())).directory == first.directory and len(fastssl.cache()) == 1
    assert open_dataset(wrap(255 - IMAGES)).directory != first.directory


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (7, "has type int"),
        (IMAGES[0], "has shape"),
        ([{"photo": IMAGES[0]}], "under 'image'"),
        (data.DataLoader(data.TensorDataset(TENSORS), 5), r"shape \[5, 3, 10, 12\]"),
        ([], "no images"),
    ],
)
def test_invalid_data_is_rejected(source, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(source)
