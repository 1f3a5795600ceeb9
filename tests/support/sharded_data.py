"""Small prepared datasets with many shards."""

import numpy as np
import pytest

import fastssl
from fastssl_pipelines.storage import shards


def prepare_shards(directory, image_count=400, shard_size=10):
    """Prepare 16 px images of three classes in `directory`/prepared, with `image_count` training images."""
    rng, arrays = np.random.default_rng(0), {}
    for split, count in {"train": image_count, "test": 24}.items():
        labels = arrays[f"y_{split}"] = np.arange(count) % 3
        tint = 120 * np.eye(3, dtype=np.uint8)[labels][:, None, None]
        arrays[f"x_{split}"] = rng.integers(0, 128, (count, 16, 16, 3), dtype=np.uint8) + tint
    arrays["x_train"][3] = arrays["x_train"][0] ^ (rng.random((16, 16, 3)) < 0.01)  # a near-duplicate, hence groups
    np.savez(directory / "images.npz", **arrays)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTSSL_HOME", str(directory / "home"))
        patch.setattr(shards, "MAX_SHARD_SAMPLES", shard_size)
        return fastssl.prepare(directory / "images.npz", out=directory / "prepared", format="wds")
