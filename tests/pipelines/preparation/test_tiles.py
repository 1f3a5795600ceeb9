"""Large images are cut into tiles, which stay in one split."""

import re
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fastssl
from fastssl import UsageError
from fastssl.evaluation.protocol import EvaluationSplit
from fastssl_pipelines.decoding import tiling
from fastssl_pipelines.decoding.formats import npy, tiff_windows
from fastssl_pipelines.grouping.partition import assign_folds
from fastssl_pipelines.storage.splits import Splits
from support.images import encode_image, encode_npy, encode_tiff, prepare_files, read_stored_pixels


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def index_tiles_by_corner(dataset):
    return {
        tuple(map(int, re.search(r"#x(\d+),y(\d+)$", name).groups())): tile
        for name, tile in read_stored_pixels(dataset).items()
    }


@pytest.mark.parametrize("save", [encode_tiff, encode_npy, lambda pixels: encode_image(Image.fromarray(pixels))])
def test_tiles_cover_the_image_at_full_resolution(save, monkeypatch):
    for module in (tiling, npy, tiff_windows):
        monkeypatch.setattr(module, "WINDOW_BYTES", 2 * 300 * 300 * 3)
    image = make_noise(600, 700, 3)
    tiles = index_tiles_by_corner(prepare_files({"scene": save(image)}, tile=300, encoding="raw"))
    assert set(tiles) == {(left, top) for left in (0, 300, 400) for top in (0, 300)}
    for (left, top), tile in tiles.items():
        np.testing.assert_array_equal(tile, image[top : top + 300, left : left + 300])


@pytest.mark.parametrize(
    ("dtype", "blank", "tags"),
    [
        ("u1", 0, {}),
        ("u1", np.where(make_noise(32, 64, 1), 236 + make_noise(32, 64, 3) % 8, 40), {}),
        ("f4", np.nan, {}),
        ("i2", -9999, {}),
        (
            "u2",
            np.pad(make_noise(1, 64, 3), [(0, 31), (0, 0), (0, 0)], constant_values=9),
            {"extratags": [(42113, "s", 0, "9")]},
        ),
    ],
)
def test_empty_tiles_are_skipped_and_counted(dtype, blank, tags):
    image = make_noise(64, 64, 3).astype(dtype)
    image[32:] = blank
    dataset = prepare_files({"a.tif": encode_tiff(image, photometric="rgb", **tags)}, tile=32)
    assert (
        set(index_tiles_by_corner(dataset)) == {(0, 0), (32, 0)}
        and "Left out 2 (empty tiles)" in dataset.manifest.summary
    )


def test_tiling_does_not_load_the_whole_image(monkeypatch):
    for module in (tiling, tiff_windows):
        monkeypatch.setattr(module, "WINDOW_BYTES", 2**20)
    monkeypatch.setattr("fastssl_pipelines.sources.parallel_decode.get_core_count", lambda: 2)
    blocks = (make_noise(256, 256, seed=index) if index % 300 == 0 else None for index in range(32 * 32))
    tifffile.imwrite("a.tif", blocks, shape=(8192, 8192), dtype="u1", tile=(256, 256), compression="zlib")
    tracemalloc.start()
    dataset = fastssl.prepare("a.tif", tile=256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.manifest.splits["train"].images == 4 and peak < 8192**2 / 4


def test_oversized_image_error_suggests_tile():
    blocks = iter([np.ones((1024, 1024), "u1"), *[None] * 399])
    tifffile.imwrite("a.tif", blocks, shape=(20480, 20480), dtype="u1", tile=(1024, 1024), compression="zlib")
    with pytest.raises(UsageError, match="pass --tile"):
        fastssl.prepare("a.tif")


def list_source_files(dataset, subset):
    names = dataset.read_names(subset.split)
    return [names[index].partition("#")[0] for index in subset.indices]


@pytest.mark.parametrize(("shape", "tile"), [((24, 32), 8), ((12, 8, 8), None)])
def test_no_file_spans_two_splits_or_folds(shape, tile):
    files = {f"{'abc'[index % 3]}/{index}.tif": encode_tiff(make_noise(*shape, seed=index)) for index in range(12)}
    dataset = prepare_files(files, tile=tile)
    for validation, test_file_count in ((0, 3), (13, 2)):
        train, test = (list_source_files(dataset, subset) for subset in Splits.from_dataset(dataset, validation))
        assert set(train).isdisjoint(test) and len(test) == 12 * test_file_count == 12 * len(set(test))
    evaluation = EvaluationSplit.from_dataset(dataset, Splits.from_dataset(dataset, 0))
    folds = assign_folds(
        np.concatenate([evaluation.train.labels, evaluation.test.labels]),
        np.append(evaluation.train.group_ids, evaluation.test.group_ids),
    )
    folds_by_file = defaultdict(set)
    for name, fold in zip(
        list_source_files(dataset, evaluation.train) + list_source_files(dataset, evaluation.test), folds, strict=True
    ):
        folds_by_file[name].add(fold)
    assert (
        evaluation.is_cross_validated
        and len(set(folds)) == 5
        and all(len(file_folds) == 1 for file_folds in folds_by_file.values())
    )


def test_features_that_only_identify_the_file_score_low():
    dataset = prepare_files(
        {f"{'ab'[n % 2]}/{n}.tif": encode_tiff(make_noise(24, 32, seed=n)) for n in range(20)}, tile=8
    )
    codes = torch.randn(20 * 12, 64)
    features = EvaluationSplit.from_dataset(dataset, Splits.from_dataset(dataset, 0)).extract_features(
        lambda subset: codes[subset.group_ids]
    )
    assert features.predict(None).accuracies["knn"] < 80 and features.score_few_shot(40)["few_shot"] < 100


def test_one_tiled_image_per_class_has_no_holdout_but_one_stack_does():
    tiled = prepare_files(
        {f"{name}/0.tif": encode_tiff(make_noise(32, 32, seed=ord(name))) for name in "ab"}, tile=8, labels="folders"
    )
    assert list(tiled.manifest.splits) == ["train"] and "Nothing is held out" in str(tiled.manifest.summary)
    stacks = prepare_files(
        {f"{name}/0.tif": encode_tiff(make_noise(20, 8, 8, seed=ord(name))) for name in "ab"}, labels="folders"
    )
    assert stacks.manifest.splits["test"].images == 4
