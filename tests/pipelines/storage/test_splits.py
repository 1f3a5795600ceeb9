"""Sample fields of subsets, and the migration of manifests."""

import numpy as np
import pytest

from fastssl_pipelines.storage.migrations import migrate_manifest
from fastssl_pipelines.storage.splits import load_split
from support.images import encode_tiff, make_file_names, make_noise_files, prepare_files


def test_fields_are_aligned_with_indices():
    dataset = prepare_files(make_noise_files(make_file_names("train/a", "train/b", "test/a", "test/b")))
    subset = load_split(dataset, "train", ["b"])
    subset.reader.fields["weight"] = 10 * np.arange(len(subset.reader))
    assert subset.fields.keys() == {"label", "weight"} and subset.group_ids is None
    assert subset.fields["label"].tolist() == subset.labels.tolist() == [1, 1, 1]
    np.testing.assert_array_equal(subset.select_first(2).fields["weight"], 10 * subset.indices[:2])


def test_pages_of_one_file_share_a_group():
    stacks = np.random.default_rng(0).integers(0, 256, (2, 5, 24, 20), np.uint8)
    dataset = prepare_files({f"{index}.tif": encode_tiff(stack) for index, stack in enumerate(stacks)})
    subset = load_split(dataset, "train", None)
    file_names = [name.partition("#")[0] for name in dataset.read_names("train")]
    assert len(set(subset.fields["group"])) == len(set(zip(file_names, subset.group_ids, strict=True))) == 2


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "unrecorded"),
        ({"summary": ["train: 5 images"]}, "test"),
        ({"summary": ["The val split evaluates"]}, "val"),
        ({"summary": ["There is no labelled test split"]}, "holdout"),
        ({"summary": ["train: 5 images"], "test_origin": "val"}, "val"),
    ],
)
def test_a_missing_test_origin_is_inferred_from_the_summary(fields, expected):
    assert migrate_manifest(fields)["test_origin"] == expected
