"""Group keys from table columns."""

from pathlib import Path

import pytest

from fastssl_pipelines.sources.annotations.reader import read_tables
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.sources.source import Source
from support.images import make_noise_files, write_files

NAMES = [f"{'ab'[index // 4]}/img{index}.png" for index in range(8)]
LABELS = ["cat", "dog"] * 4
IDS = [f"X{index // 2}" for index in range(8)]


def read_columns(columns, table_name="labels.csv", labels=None, group_column=None):
    """Return the table's annotations, and the group keys in the order of NAMES."""
    rows = [["file", *columns], *zip(NAMES, *columns.values(), strict=True)]
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    source = write_files(Path("in"), make_noise_files(NAMES) | {table_name: text.encode()})
    listing = Listing(source.resolve(), None, ReadOptions())
    annotations = read_tables(listing, labels, group_column)
    keys = {listing.get_path(file): file_keys for file, file_keys in annotations.groups.items()}
    return annotations, [keys.get(name, ()) for name in NAMES]


@pytest.mark.parametrize("name", ["lesion_id", "Patient ID", "StudyInstanceUID", "video", "scene", "slide", "caseid"])
def test_a_standard_group_column_gives_keys_and_is_not_the_label(name):
    annotations, keys = read_columns({name: IDS, "dx": LABELS})
    assert keys == [(f"{name}={value}",) for value in IDS]
    assert [label.name for label in annotations.labels.values()] == LABELS
    assert f"Groups are from the column {name} of labels.csv (4 values)" in annotations.notes


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("patient_age", [30, 30, 40, 40, 50, 50, 60, 60]),
        ("scene", ["beach", "beach", "forest", "forest"] * 2),
        ("lesion", [0, 0, 1, 1] * 2),
        ("study_id", ["S1"] * 8),
        ("person_id", ["P1", "P2"] * 4),
    ],
)
def test_attributes_constants_and_restated_labels_are_not_groups(name, cells):
    assert read_columns({name: cells, "label": LABELS})[1] == [()] * 8


def test_missing_values_and_numbers_that_restart_for_each_patient_give_no_key():
    patients = ["1", "1.0", "2", "2", "3", "", "NA", "nan"]
    _, keys = read_columns({"patient_id": patients, "series_number": [1, 2] * 4}, "clinic.csv")
    assert keys == [("patient_id=1",)] * 2 + [("patient_id=2",)] * 2 + [("patient_id=3",)] + [()] * 3


@pytest.mark.parametrize("labels", [None, "folders"])
def test_group_column_selects_a_column_of_any_table_and_none_disables(labels):
    columns = {"farm": IDS, "patient_id": IDS}
    assert read_columns(columns, "sites.csv", labels, "farm")[1] == [(f"farm={value}",) for value in IDS]
    assert read_columns(columns, "sites.csv", labels, "none")[1] == [()] * 8


@pytest.mark.parametrize(("ids", "expected_count"), [(["P1"] * 4 + ["P2"] * 4, 0), (IDS, 4)])
def test_a_column_that_repeats_the_class_directories_gives_no_groups(ids, expected_count):
    read_columns({"person_id": ids}, "people.csv")
    items = list(Source(Path("in")).iter_dataset_samples())
    assert [item.label.name for item in items] == ["a"] * 4 + ["b"] * 4
    assert len({key for item in items for key in item.groups}) == expected_count
