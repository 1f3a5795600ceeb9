from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.images import encode_image, write_files

COLORS = ("red", "green", "blue")


def encode_tinted_image(color, seed):
    pixels = np.random.default_rng(seed).integers(0, 128, (16, 16, 3), dtype=np.uint8)
    pixels[..., COLORS.index(color)] += 120
    return encode_image(Image.fromarray(pixels))


@pytest.fixture
def write_photos():
    """A function that writes a tinted image for each file name and colour in `colors`, and returns `colors`."""

    def write_images(directory, colors, seed=0):
        files = {name: encode_tinted_image(color, (seed, index)) for index, (name, color) in enumerate(colors.items())}
        write_files(Path(directory), files)
        return colors

    return write_images


@pytest.fixture
def photo_labels(write_photos):
    """Writes 30 images to photos/, and maps each file name to its colour."""
    return write_photos("photos", {f"{index}.png": COLORS[index % 3] for index in range(30)})


@pytest.fixture
def model(local_models):
    return local_models["test_resnet"]


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that a frozen backbone has processed."""
    from fastssl.inference.extractor import FeatureExtractor

    sizes, extract_batch = [], FeatureExtractor.extract_batch

    def record_batch(self, batch):
        sizes.append(len(batch.descriptors))
        return extract_batch(self, batch)

    monkeypatch.setattr(FeatureExtractor, "extract_batch", record_batch)
    return sizes
