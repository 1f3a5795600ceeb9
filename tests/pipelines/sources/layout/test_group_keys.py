"""Group keys from directories, file names, DICOM headers and parquet columns."""

import io
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
import pytest

from fastssl import UsageError
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.sources.source import Source
from support.images import encode_zip, make_file_names, make_mask_files, make_noise_files, write_files

SOURCE = Path("in")


def read_source_items(path=SOURCE, **options):
    return list(Source(path, read_options=ReadOptions(**options)).iter_dataset_samples())


def collect_groups(items, get_member=lambda item: item.name):
    members = defaultdict(set)
    for item in items:
        for key in item.groups:
            members[key].add(get_member(item))
    return sorted(map(sorted, members.values()))


def collect_directory_groups(items):
    return [" ".join(group) for group in collect_groups(items, lambda item: item.name.rpartition("/")[0])]


def collect_classes(items):
    return " ".join(sorted({item.label.name for item in items if item.label}))


@pytest.mark.parametrize(
    ("expected_groups", "expected_classes", "options"),
    [
        (["patient_017", "patient_018"], "", {}),
        (["ill/patient_1 well/Patient01", "ill/patient_2", "well/patient_3"], "ill well", {}),
        (["test/patient_1 train/patient_1", "test/patient_3", "train/patient_2"], "", {}),
        (["patient1/study1 patient1/study2", "patient2/study1"], "", {}),
        (["ill/P001", "ill/P002", "well/P003", "well/P004"], "ill well", {}),
        (["cat/video_1", "cat/video_2", "dog/video_1", "dog/video_2"], "cat dog", {}),
        (["2024-03-01", "2024-03-02"], "", {}),
        (["20240301_harbor", "20240302_field"], "", {}),
        (["2023", "2024"], "", {}),
        (["240301", "240302"], "", {}),
        (["2024/03/01", "2024/03/02", "2024/04/01"], "", {}),
        (["bad/2024-03-01 good/2024-03-01", "bad/2024-03-02 good/2024-03-02"], "bad good", {}),
        (["ill/anna well/anna", "ill/bob", "well/carl"], "ill well", {"groups": "folders"}),
        (["ill/0", "ill/1", "well/0", "well/1"], "ill well", {"groups": "2"}),
        (["anna/images", "bob/images"], "", {"groups": "folders"}),
        (["anna/left anna/right", "bob/left"], "", {"groups": "1"}),
        (["test/anna train/anna", "train/bob"], "", {"groups": "2"}),
        (["test/a/kim", "test/b/lee", "train/a/ann", "train/b/bob"], "a b", {"labels": "folders"}),
    ],
)
def test_directories_give_groups(expected_groups, expected_classes, options):
    write_files(SOURCE, make_noise_files(make_file_names(*" ".join(expected_groups).split())))
    items = read_source_items(**options)
    assert (collect_directory_groups(items), collect_classes(items)) == (expected_groups, expected_classes)
    assert any(" groups are from " in note for note in Source(SOURCE, read_options=ReadOptions(**options)).get_notes())


@pytest.mark.parametrize(
    ("directories", "expected_classes", "options"),
    [
        ("A B", "A B", {}),
        ("train/cat/images train/dog/images test/cat/images test/dog/images", "cat dog", {}),
        ("phone_case video_game", "phone_case video_game", {}),
        ("subject01 subject02", "subject01 subject02", {"labels": "folders"}),
        ("2023 2024", "2023 2024", {"labels": "folders"}),
        ("ill/patient_1 ill/patient_2 well/patient_3", "ill well", {"groups": "none"}),
    ],
)
def test_class_directories_give_no_groups(directories, expected_classes, options):
    write_files(SOURCE, make_noise_files(make_file_names(*directories.split())))
    items = read_source_items(**options)
    assert (collect_groups(items), collect_classes(items)) == ([], expected_classes)


@pytest.mark.parametrize(
    ("first", "second", "mask"), [("A", "B", "label"), ("A", "B", "OUT"), ("2018", "2020", "mask"), ("t1", "t2", None)]
)
def test_change_detection_pairs_are_groups(first, second, mask):
    pairs = [
        [f"{split}/{name}/{index}.png" for name in (first, second)] for split in ("test", "train") for index in range(4)
    ]
    masks = make_mask_files(make_file_names(f"train/{mask}", count=4)) if mask else {}
    write_files(SOURCE, make_noise_files([name for pair in pairs for name in pair]) | masks)
    items = read_source_items()
    assert (collect_groups(items), collect_classes(items), len(items)) == (pairs, "", 16)


@pytest.mark.parametrize("pattern", ["harbor{}_frame_{:04}.png", "patient{}_slice{}.png", "video_{}-{}_x.png"])
def test_file_names_give_groups(pattern):
    expected = [[pattern.format(group, index) for index in range(3)] for group in range(3)]
    write_files(SOURCE, make_noise_files([name for group in expected for name in group]))
    assert collect_groups(read_source_items()) == expected


def test_pair_directories_above_the_splits_are_groups():
    paths = make_file_names("test", "train")
    pairs = [[f"A/{path}", f"B/{path}"] for path in paths]
    write_files(
        SOURCE,
        make_noise_files([name for pair in pairs for name in pair])
        | make_mask_files([f"label/{path}" for path in paths]),
    )
    items = read_source_items()
    assert (collect_groups(items), collect_classes(items)) == (pairs, "")


def test_coded_directories_beside_a_label_table_are_groups():
    directories = [f"P{index:03}" for index in range(4)]
    names = make_file_names(*directories)
    table = "file,label\n" + "".join(f"{name},{'ab'[int(name[3]) % 2]}\n" for name in names)
    write_files(SOURCE, make_noise_files(names) | {"labels.csv": table.encode()})
    assert collect_directory_groups(read_source_items()) == directories


def test_file_counters_that_restart_in_each_split_give_no_groups():
    write_files(
        SOURCE, make_noise_files([f"{split}/lesion_{index}.png" for split in ("train", "test") for index in range(3)])
    )
    assert collect_groups(read_source_items()) == []


def test_frames_of_one_video_in_two_splits_are_one_group():
    expected = [[f"test/{video}_frame1.png", f"train/{video}_frame0.png"] for video in ("field", "harbor")]
    write_files(SOURCE, make_noise_files([name for group in expected for name in group]))
    assert collect_groups(read_source_items()) == expected


@pytest.mark.parametrize(
    ("patient_ids", "expected"), [("xxyy", [["0.dcm", "1.dcm"], ["2.dcm", "3.dcm"]]), ("xxxx", [])]
)
def test_dicom_patient_ids_give_groups(patient_ids, expected):
    for index, patient_id in enumerate(patient_ids):
        dataset = pydicom.Dataset()
        dataset.PatientID, dataset.SOPClassUID = patient_id, pydicom.uid.SecondaryCaptureImageStorage
        dataset.set_pixel_data(np.zeros((8, 8), np.uint8), "MONOCHROME2", 8)
        dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
        write_files(SOURCE, {f"{index}.dcm": buffer.getvalue()})
    assert collect_groups(read_source_items()) == expected


def test_parquet_columns_give_groups():
    images = list(make_noise_files("abcd").values())
    pq.write_table(pa.table({"image": images, "patient_id": [7, 7, 8, None], "farm": list("xyxy")}), "a.parquet")
    path = Path("a.parquet")
    assert [item.groups for item in read_source_items(path)] == [
        ("patient_id=7",),
        ("patient_id=7",),
        ("patient_id=8",),
        (),
    ]
    assert [item.groups for item in read_source_items(path, groups="farm")] == [("farm=x",), ("farm=y",)] * 2
    assert collect_groups(read_source_items(path, groups="none")) == []
    with pytest.raises(UsageError, match=r"--groups field matches no column of a\.parquet: expected patient_id, farm"):
        read_source_items(path, groups="field")


def test_depth_counts_from_inside_an_archive():
    Path("a.zip").write_bytes(encode_zip(make_noise_files(make_file_names("anna/left", "anna/right", "bob/left"))))
    assert collect_directory_groups(read_source_items(Path("a.zip"), groups="1")) == [
        "anna/left anna/right",
        "bob/left",
    ]


@pytest.mark.parametrize(
    "options", [{"groups": "3"}, {"groups": "0"}, {"groups": "patient_id"}, {"groups": "1", "labels": "folders"}]
)
def test_inapplicable_groups_option_is_rejected(options):
    write_files(SOURCE, make_noise_files(make_file_names("cat", "dog")))
    with pytest.raises(UsageError, match=f"--groups.*{options['groups']}"):
        read_source_items(**options)
