"""A few random images in CIFAR-10's layouts."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from support.images import encode_image, read_samples, write_files

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
IMAGES = {
    split: np.random.default_rng(n).integers(0, 256, (n, 32, 32, 3), dtype=np.uint8)
    for split, n in {"train": 20, "test": 10}.items()
}
LABELS = {split: np.arange(len(images))[::-1] % 10 for split, images in IMAGES.items()}


def write_batches(directory, protocol=2):
    def make_batch(split, part):
        return {
            "data": IMAGES[split][part].transpose(0, 3, 1, 2).reshape(-1, 3072),
            "labels": LABELS[split][part].tolist(),
        }

    batches = {f"data_batch_{i + 1}": make_batch("train", slice(4 * i, 4 * i + 4)) for i in range(5)}
    batches |= {"test_batch": make_batch("test", slice(None)), "batches.meta": {"label_names": CLASSES}}
    write_files(
        directory / "cifar-10-batches-py", {name: pickle.dumps(data, protocol) for name, data in batches.items()}
    )
    return directory


def write_parquet(directory):
    directory.mkdir(parents=True)
    for split, images in IMAGES.items():
        cells = [{"bytes": encode_image(Image.fromarray(image)), "path": None} for image in images]
        pq.write_table(pa.table({"img": cells, "label": LABELS[split]}), directory / f"{split}-00000-of-00001.parquet")
    return directory


def assert_matches_cifar_sample(dataset):
    expected = [
        (split, CLASSES[y], x.tobytes()) for split in IMAGES for x, y in zip(IMAGES[split], LABELS[split], strict=True)
    ]
    assert sorted(
        (split, label, pixels.tobytes()) for split, label, pixels in read_samples(dataset).values()
    ) == sorted(expected)
    assert dataset.manifest.classes == CLASSES
    np.testing.assert_allclose(dataset.manifest.mean, IMAGES["train"].mean((0, 1, 2)) / 255, atol=1e-4)
    np.testing.assert_allclose(dataset.manifest.std, IMAGES["train"].std((0, 1, 2)) / 255, atol=1e-4)
