"""Several sources, and several --labels tables."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastssl
from fastssl.commands.parser import parse_arguments
from fastssl_pipelines.preparation.prepare import has_source_changed, open_dataset
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.utils.errors import UsageError
from support.images import (
    encode_image,
    encode_tiff,
    encode_zip,
    make_file_names,
    make_noise_files,
    make_smooth_image,
    read_samples,
    write_files,
)


def write_source(name, seed, *directories, count=10):
    files = make_noise_files(make_file_names(*directories or [""], count=count), seed)
    write_files(Path(name), files)
    return files


def write_table(path, rows, header="file,label"):
    Path(path).write_text("\n".join([header, *rows]) + "\n")


def read_column(dataset, index):
    return {name: sample[index] for name, sample in read_samples(dataset).items()}


def read_splits(dataset):
    return read_column(dataset, 0)


def read_labels(dataset):
    return read_column(dataset, 1)


def test_sources_of_any_kind_keep_their_pixels_labels_and_splits():
    write_source("week1", 1, "cat", "dog")
    Path("week2.zip").write_bytes(encode_zip(make_noise_files(make_file_names("bird", "Cat", count=10), 2)))
    write_source("week3", 3, "train/dog", "train/emu", "test/dog", "test/emu", count=3)
    write_source("unlabeled", 4)
    sources = ["week1", "week2.zip", fastssl.prepare("week3", out="prepared").directory, "unlabeled"]
    merged = fastssl.prepare(sources, format="wds")
    expected = {
        f"{Path(source).name}/{name}": (split, label and label.lower(), pixels)
        for source in sources
        for name, (split, label, pixels) in read_samples(open_dataset(source)).items()
    }
    np.testing.assert_equal(read_samples(merged), expected)
    assert merged.manifest.classes == ["cat", "dog", "bird", "emu"] and merged.manifest.test_origin == "mixed"
    assert open_dataset(sources).directory == merged.directory and not has_source_changed(merged)
    assert "sources" not in json.loads(Path("prepared/dataset.json").read_text())
    write_source("week1/cat/more", 5)
    assert has_source_changed(merged) and merged.directory in [entry.directory for entry in fastssl.cache("week1")]


def test_a_repeated_nested_or_copied_source_counts_once():
    write_source("photos", 1, "cat", "dog")
    alone = fastssl.prepare("photos")
    assert open_dataset(["photos/cat", "photos", Path("photos").absolute()]).directory == alone.directory
    assert read_splits(open_dataset(["photos", alone.directory])) == {
        f"photos/{name}": split for name, split in read_splits(alone).items()
    }


def test_a_labeled_subset_of_an_unlabeled_source_keeps_its_labels_and_holdout():
    files = write_source("subset", 1, "cat", "dog")
    write_files(Path("pool"), {name.replace("/", "-"): data for name, data in files.items()})
    write_source("pool", 2, count=5)
    merged = open_dataset(["pool", "subset"])
    assert [split.images for split in merged.manifest.splits.values()] == [23, 2]
    assert sum(map(bool, read_labels(merged).values())) == 20


def test_a_source_with_one_class_directory_is_labeled():
    write_source("week1", 1, "cat", "dog")
    write_source("week2", 2, "dog")
    assert read_labels(open_dataset(["week1", "week2"]))["week2/dog/0.png"] == "dog"
    assert open_dataset(["week1", "week2"], read_options=ReadOptions("none")).manifest.classes == []


def test_a_class_directory_matches_in_any_case_and_group_directories_give_no_labels():
    write_source("week1", 1, "0", "1", "dog")
    write_source("week2", 2, "Dog")
    write_source("patients", 3, "0", "1", "2")
    fastssl.prepare("patients", groups="folders")
    labels = read_labels(open_dataset(["week1", "week2", "patients"]))
    assert labels["week2/Dog/0.png"] == "dog"
    assert {label for name, label in labels.items() if name.startswith("patients/")} == {None}


@pytest.mark.parametrize("directory", ["new", ".new"])
def test_a_nested_source_is_read_if_its_parent_skips_it(directory):
    write_source("photos", 1, "train/cat", "train/dog", "test/cat", "test/dog")
    write_source(f"photos/{directory}", 2, count=3)
    splits = read_splits(open_dataset(["photos", f"photos/{directory}"]))
    assert len(splits) == 43 and splits[f"{directory}/0.png"] == "train"


def test_in_memory_sources_are_merged_and_a_list_of_images_is_one_source():
    images = np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), dtype=np.uint8)
    write_source("photos", 1)
    assert open_dataset([images[:4], "photos", images[4:]]).manifest.image_count == 20
    assert not open_dataset(list(images)).manifest.sources
    assert not open_dataset([Image.fromarray(image) for image in images]).manifest.sources


@pytest.mark.parametrize("relation", ["duplicate", "column", "directory"])
def test_related_images_join_the_split_of_the_first_source(relation):
    for week in (1, 2):
        rows = []
        for index in range(40):
            subject = index if week == 1 else 39 - index
            image = make_smooth_image(subject if relation == "duplicate" else 100 * week + index)
            name = f"{'ab'[subject % 2]}/{f'patient_{subject}_' * (relation == 'directory')}{index}.jpg"
            write_files(Path(f"week{week}"), {name: encode_image(image, "JPEG", quality=100 - 20 * week)})
            rows.append(f"{name},{'ab'[subject % 2]},{subject}")
        if relation == "column":
            write_table(f"week{week}/labels.csv", rows, "file,label,patient_id")
    splits = {}
    for name, split in read_splits(open_dataset(["week1", "week2"])).items():
        index = int(Path(name).stem.rpartition("_")[2])
        splits.setdefault(index if name.startswith("week1") else 39 - index, []).append(split)
    expected = {
        int(Path(name).stem.rpartition("_")[2]): [s, s] for name, s in read_splits(open_dataset("week1")).items()
    }
    assert splits == expected and ["test", "test"] in splits.values()


def test_a_copy_of_a_given_test_image_does_not_train():
    files = write_source("benchmark", 1, "train/cat", "train/dog", "test/cat", "test/dog")
    write_source("extra", 2)
    Path("extra/copy.png").write_bytes(files["test/cat/0.png"])
    splits = read_splits(open_dataset(["extra", "benchmark"]))
    assert splits["benchmark/test/cat/0.png"] == "test" and "extra/copy.png" not in splits and len(splits) == 50


@pytest.mark.parametrize(
    "first, second, expected_counts, expected_origin",
    [
        ("train", "test", [0, 20], "test"),
        ("seg_train", "seg_test", [0, 20], "test"),
        ("photos", "val", [2, 20], "mixed"),
        ("train", "blood_test", [2, 2], "holdout"),
        ("test1", "test2", [2, 2], "holdout"),
    ],
)
def test_sources_that_are_named_as_splits_are_those_splits(first, second, expected_counts, expected_origin):
    write_source(first, 1, "cat", "dog")
    write_source(second, 2, "cat", "dog")
    dataset = open_dataset([first, second])
    test_sources = [name.partition("/")[0] for name in dataset.read_names("test")]
    assert [test_sources.count(first), test_sources.count(second)] == expected_counts
    assert (dataset.manifest.image_count, dataset.manifest.test_origin) == (40, expected_origin)


def test_masks_and_their_classes_are_united():
    for week, color in ((1, (255, 0, 0)), (2, (0, 0, 255))):
        mask = np.zeros((8, 8, 3), np.uint8)
        mask[: 2 * week] = color
        names = write_source(f"week{week}", week, "images", count=4)
        masks = {name.replace("images", "masks"): encode_image(Image.fromarray(mask)) for name in names}
        write_files(Path(f"week{week}"), masks)
    write_source("week3", 3, count=2)
    merged = open_dataset(["week1", "week2", "week3"])
    assert merged.manifest.mask_classes == ["0,0,0", "255,0,0", "0,0,255"]
    reader = merged.open_split("train")
    for index, name in enumerate(merged.read_names("train")):
        expected = np.full((8, 8), 255 * ((week := int(name[4])) == 3))
        expected[: 2 * week * (week < 3)] = week
        np.testing.assert_array_equal(reader.read_mask(index), expected)


def test_high_bit_depth_sources_share_one_range_and_other_channels_are_rejected():
    rng = np.random.default_rng(0)
    for name, limit in {"dim": 1000, "bright": 3000}.items():
        stack = rng.integers(0, limit, (4, 16, 16, 5), dtype=np.uint16)
        stack[:, 0, 0] = 500
        options = {"photometric": "minisblack", "planarconfig": "contig"}
        write_files(Path(name), {f"{index}.tif": encode_tiff(image, **options) for index, image in enumerate(stack)})
    merged = open_dataset(["dim", "bright"])
    assert len({pixels[0, 0, 0] for pixels in read_column(merged, 2).values()}) == 1
    assert min(merged.manifest.levels.white) > 2900
    with pytest.raises(UsageError, match=r"dim-prepared .* different intensity ranges"):
        open_dataset([fastssl.prepare(name, out=f"{name}-prepared").directory for name in ("dim", "bright")])
    write_source("photos", 1)
    with pytest.raises(UsageError, match=r"dim has 5 band\(s\), and .*photos has RGB"):
        open_dataset(["dim", "photos"])


def test_several_tables_label_one_source_and_contradictions_give_no_label():
    write_source("photos", 1, count=6)
    write_table("a.csv", ["0.png,cat", "1.png,dog", "2.png,cat"])
    write_table("b.csv", ["2,dog", "3,cat", "1,dog"], "id,category")
    dataset = fastssl.prepare("photos", labels=["a.csv", "b.csv"])
    assert [label for _, label in sorted(read_labels(dataset).items())] == ["cat", "dog", None, "cat", None, None]
    assert "1 image(s) have no label, since b.csv and a.csv disagree" in dataset.manifest.summary
    assert open_dataset("photos").directory == dataset.directory
    write_table("b.csv", ["2.png,cat"])
    assert read_labels(open_dataset("photos"))["2.png"] == "cat"
    with pytest.raises(UsageError, match="--labels none cannot be combined"):
        fastssl.prepare("photos", labels=["a.csv", "none"])


@pytest.mark.parametrize(
    "source, table, prefix",
    [
        ("week{}", "week{}/answers.csv", ""),
        ("week{}", "week{}_answers.csv", ""),
        ("week{}", "answers.csv", "week{}/"),
        ("week{}/images", "week{}/answers.csv", ""),
        ("week{}/images", "answers.csv", "week{}/images/"),
    ],
)
def test_equal_file_names_in_two_sources_never_share_a_label(source, table, prefix):
    rows = {}
    for week in (1, 2):
        write_source(source.format(week), week, count=4)
        rows.setdefault(table.format(week), []).extend(f"{prefix.format(week)}{i}.png,{'xab'[week]}" for i in range(3))
    for path, table_rows in rows.items():
        write_table(path, table_rows)
    labels = read_labels(fastssl.prepare([source.format(1), source.format(2)], labels=list(rows)))
    assert [label for _, label in sorted(labels.items())] == [*"aaa", None, *"bbb", None]


def test_a_table_of_a_prepared_source_does_not_label_another_source():
    write_source("monday", 1)
    write_source("tuesday", 2)
    sources = [fastssl.prepare("monday", out="prepared").directory, "tuesday"]
    for path in ("monday.csv", "tuesday.csv"):
        write_table(path, ["0.png,cat", "1.png,dog"])
    with pytest.raises(UsageError, match=r"'0.png' in .*monday.csv may be in tuesday or prepared, which is prepared"):
        fastssl.prepare(sources, labels="monday.csv")
    assert read_labels(fastssl.prepare(sources, labels="tuesday.csv"))["tuesday/1.png"] == "dog"


def test_a_row_that_matches_in_two_sources_is_rejected():
    write_source("monday", 1)
    write_source("tuesday", 2)
    write_table("answers.csv", ["0.png,cat", "1.png,dog"])
    with pytest.raises(UsageError, match=r"'0.png' in .*answers.csv may be in monday or tuesday"):
        fastssl.prepare(["monday", "tuesday"], labels="answers.csv")
    shutil.move("answers.csv", "monday")
    Path("monday/0.png").unlink()
    labels = read_labels(fastssl.prepare(["monday", "tuesday"], labels="monday/answers.csv"))
    assert {name: label for name, label in labels.items() if label} == {"monday/1.png": "dog"}


@pytest.mark.parametrize(
    "command, expected",
    [
        ("train --data a b --data c --labels t.csv", {"data": ["a", "b", "c"], "labels": "t.csv"}),
        ("eval --data a run dinov2", {"data": "a", "models": ["run", "dinov2"]}),
        ("train --data a b.MP4 c.h5 d.nii.gz", {"data": ["a", "b.MP4", "c.h5", "d.nii.gz"]}),
        ("eval --data a dinov2", {"data": "a", "models": ["dinov2"]}),
        ("eval --data a b c.zip run", {"data": ["a", "b", "c.zip"], "models": ["run"]}),
        ("report dinov2 --data a owner/name", {"data": ["a", "owner/name"], "models": ["dinov2"]}),
        ("prepare --labels t.csv u.csv:kind a b", {"labels": ["t.csv", "u.csv:kind"], "source": ["a", "b"]}),
        ("embed --labels none run a --out f.npz", {"labels": "none", "run": "run", "source": "a"}),
        ("reproduce --data a b mt-table1", {"data": ["a", "b"], "table": "mt-table1"}),
    ],
)
def test_positional_arguments_may_follow_data_and_labels(command, expected):
    write_files(Path(), {"b/0.png": b"", "run/run.json": b"", "dinov2/README.md": b""})
    assert expected.items() <= parse_arguments(command.split()).items()
