"""Splits, classes and masks, from the names of directories, archives and files."""

from pathlib import Path

import pytest

import fastssl
from fastssl import UsageError
from fastssl_pipelines.sources.source import Source
from support.images import (
    encode_tar,
    encode_zip,
    make_file_names,
    make_mask_files,
    make_noise_files,
    read_layout,
    read_samples,
    write_files,
)

SKIPPED = "left out"
SOURCE = Path("in")


def make_pet_layout(**directories):
    """Return the split and label by directory, for split directories that each hold the same two classes."""
    return {
        f"{directory}/{label}": (split, label) for split, directory in directories.items() for label in ("cat", "dog")
    }


def make_unlabeled_layout(**directories):
    return {directory: (split, None) for split, directory in directories.items()}


def make_class_layout(*names):
    return {name: ("train", name) for name in names}


def expand_to_files(layout, count=3):
    return {
        name: annotation for directory, annotation in layout.items() for name in make_file_names(directory, count=count)
    }


def write_source(names, masks=()):
    return write_files(SOURCE, make_noise_files(list(names)) | make_mask_files(masks))


@pytest.mark.parametrize(
    "layout",
    [
        make_pet_layout(train="training_set", test="test_set"),
        make_pet_layout(train="train", val="dev", test="eval"),
        make_unlabeled_layout(train="train", val="dev", test="eval"),
        make_unlabeled_layout(train="train2017", val="val2017", test="test2017"),
        make_unlabeled_layout(train="TrainImages", test="testset"),
        make_unlabeled_layout(train="imagesTr", test="imagesTs"),
        {f"skin_part_{index}": ("train", None) for index in (1, 2)},
        {f"fold{index}/{name}": ("train", name) for index in (1, 2) for name in ("cat", "dog")},
        make_pet_layout(train="seg_train/seg_train", test="seg_test/seg_test") | {"seg_pred/seg_pred": SKIPPED},
        make_pet_layout(train="a/b/Train", test="c/TEST"),
        make_pet_layout(train="train") | make_unlabeled_layout(test="test1"),
        make_pet_layout(train="train") | make_unlabeled_layout(test="test/unknown"),
        make_pet_layout(train="photos", test="test"),
        make_unlabeled_layout(train="pets", test="pets_test"),
        make_class_layout("cat", "dog") | make_pet_layout(test="test"),
        make_class_layout("cat", "dog") | make_unlabeled_layout(train="unlabeled"),
        make_class_layout("cat", "dog") | make_unlabeled_layout(test="test_images"),
        make_class_layout("quiz_photos", "test_photos"),
        make_class_layout("bus", "car", "train"),
        make_class_layout("valid", "invalid"),
        make_class_layout("bullet_train", "test_tube", "tench"),
        make_class_layout("blood_test", "eye_test"),
        make_class_layout("photo", "sketch"),
        make_class_layout("bolt", "gear part 1", "gear part 2"),
        make_class_layout("mask", "no_mask"),
        make_class_layout("glove", "helmet", "mask"),
        make_class_layout("cat", "docs", "dog"),
        {f"{split}/{name}": (split, name) for split in ("train", "test") for name in ("bus", "train")},
        {f"train/{name}": ("train", name) for name in ("bus", "train")} | {"test/train": ("test", "train")},
        {f"{name}/{split}": (split, name) for split in ("train", "test") for name in ("bus", "car", "train")},
        {f"{split}_{name}": (split, name) for split in ("train", "test") for name in ("cat", "dog")},
        {f"train/{name}/images": ("train", name) for name in ("n01", "n02")},
        {"train/good": ("train", "good"), "test/good": ("test", "good"), "test/bent": ("test", "bent")},
        {f"{name}/train/good": ("train", name) for name in ("nut", "pill")}
        | {f"{name}/test/{state}": ("test", name) for name in ("nut", "pill") for state in ("good", "bent")},
        make_pet_layout(train="north/train", test="north/test")
        | make_pet_layout(train="south/train", test="south/test"),
        make_pet_layout(train="train", val="val") | {f"test/{name}": ("test", name) for name in ("monday", "friday")},
        {f"part{index}": ("train", None) for index in range(3)},
        {f"{domain}/{name}": ("train", None) for domain in ("photo", "sketch") for name in ("cat", "dog")},
    ],
    ids=" ".join,
)
def test_layouts(layout):
    expected = expand_to_files(layout)
    assert read_layout(write_source(expected)) == {
        name: annotation for name, annotation in expected.items() if annotation != SKIPPED
    }


@pytest.mark.parametrize("illustration", ["docs/0.png", "logo.png", "images/plot.png"])
@pytest.mark.parametrize(
    "layout", [make_pet_layout(train="data/train", test="data/test"), make_pet_layout(train="resized")]
)
def test_an_illustration_changes_nothing(layout, illustration):
    expected = expand_to_files(layout, count=10)
    assert read_layout(write_source([*expected, illustration])) == expected


def test_splits_in_the_image_file_names():
    expected = {f"{y}/{split}_{n}.png": (split, y) for y in "ab" for split in ("train", "test") for n in range(2)}
    assert read_layout(write_source(expected)) == expected
    vehicles = [f"{name}_{index}.png" for name in ("bus", "train", "test_tube") for index in range(3)]
    assert set(read_layout(write_files(Path("other"), make_noise_files(vehicles))).values()) == {("train", None)}


@pytest.mark.parametrize("name", ["pets.zip", "pets_train_test.zip", "pets_test.zip"])
def test_source_name_does_not_determine_splits(name):
    expected = expand_to_files(make_pet_layout(train="train", test="test"))
    Path(name).write_bytes(encode_zip(make_noise_files(list(expected))))
    assert read_layout(name) == expected


@pytest.mark.parametrize(
    ("names", "has_labels"),
    [(("cat", "dog"), True), (("n01440764", "n01443537"), True), (("shard-000", "shard-001"), False)],
)
def test_a_tar_of_tars_has_classes_unless_they_are_shards(names, has_labels):
    inner = {f"{name}.tar": encode_tar(make_noise_files(make_file_names(""), seed)) for seed, name in enumerate(names)}
    Path("all.tar").write_bytes(encode_tar(inner))
    expected = {
        f"{file}@{name}.tar": ("train", name if has_labels else None) for name in names for file in make_file_names("")
    }
    assert read_layout("all.tar") == expected


@pytest.mark.parametrize("names", [("bus", "car", "train", "test"), ("bullet_train", "test_tube")])
def test_ambiguous_directories_raise_and_each_flag_resolves_them(names):
    source = write_source(make_file_names(*names))
    with pytest.raises(UsageError, match=r"may be classes or splits: pass --labels folders .* --labels none"):
        fastssl.prepare(source)
    assert read_layout(source, labels="folders") == expand_to_files(make_class_layout(*names))
    assert set(read_layout(source, labels="none").values()) == {("train", None), ("test", None)}
    assert [item.label for item in Source(source).iter_all_samples()] == [None] * 3 * len(names)


@pytest.mark.parametrize(
    ("directories", "expected"), [(("train", "valid"), {"train", "valid"}), (("x/a", "x/b", "y/a", "y/b"), {"a", "b"})]
)
def test_labels_option_forces_directory_classes(directories, expected):
    assert {
        label for _, label in read_layout(write_source(make_file_names(*directories)), labels="folders").values()
    } == expected


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("images/{}.tif", "1st_manual/{}.gif"),
        ("img_dir/train/{}.jpg", "ann_dir/train/{}.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("{}.bmp", "{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}/scan.png", "{}/mask.png"),
        ("train/{}.jpg", "train_masks/{}_mask.gif"),
        ("leftImg8bit/train/bonn/{}_leftImg8bit.png", "gtFine/train/bonn/{}_gtFine_color.png"),
        ("ISIC_Training_Input/{}.jpg", "ISIC_Training_GroundTruth/{}_segmentation.png"),
    ],
)
def test_masks_are_not_read_as_images(image, mask, capsys):
    images, masks = ([pattern.format(index) for index in range(6)] for pattern in (image, mask))
    dataset = fastssl.prepare(write_source(images, masks))
    assert set(read_samples(dataset)) == set(images) and dataset.manifest.classes == []
    assert "Masks (binary): 6 of 6" in capsys.readouterr().err
    assert {item.name for item in Source(SOURCE).iter_all_samples()} == set(images)


def test_drawings_and_photos_with_equal_stems_are_not_masks():
    drawings = write_files(Path("drawings"), make_mask_files(make_file_names("face", "mask")))
    assert read_layout(drawings) == expand_to_files(make_class_layout("face", "mask"))
    assert len(read_layout(write_source(["1.png", "1.bmp", "2.png", "2.bmp"]))) == 4


def test_a_numbered_label_directory_of_flat_images_is_a_class():
    assert len(read_layout(write_source(make_file_names("label_8"), masks=make_file_names("label_1")))) == 6


def test_shards_without_a_splits_name_train_beside_those_with_one():
    shards = {"web-000.tar": "train", "web-001.tar": "train", "test-000.tar": "test"}
    write_files(SOURCE, {name: encode_tar(make_noise_files(["0.png"], seed)) for seed, name in enumerate(shards)})
    assert read_layout(SOURCE) == {f"0.png@{name}": (split, None) for name, split in shards.items()}


def test_a_webdataset_key_ends_at_the_first_dot():
    files = make_noise_files([f"000{n}.left.jpg" for n in range(4)]) | make_mask_files(
        [f"000{n}.seg.png" for n in range(4)]
    )
    Path("a.tar").write_bytes(encode_tar(files | {f"000{n}.cls": b"%d" % (n % 2) for n in range(4)}))
    assert read_layout("a.tar") == {f"000{n}.left.jpg": ("train", str(n % 2)) for n in range(4)}


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ({"include": ("a/*",)}, "a/0.png a/1.png"),
        ({"include": ("**/0.png",), "exclude": ("b",)}, "a/0.png c/d/0.png"),
        ({"exclude": ("1.*", "./d", "/b/")}, "a/0.png c/d/0.png"),
    ],
)
@pytest.mark.parametrize("is_archived", [False, True])
def test_globs(options, expected_names, is_archived):
    files = make_noise_files(make_file_names("a", "b", "c/d", count=2))
    write_files(SOURCE, {"all.zip": encode_zip(files)} if is_archived else files)
    assert list(read_layout(SOURCE / "all.zip" if is_archived else SOURCE, **options)) == expected_names.split()


def test_error_names_a_glob_that_matches_no_image():
    with pytest.raises(UsageError, match=r"--include \*\.jpg leaves no images.* such as a/0\.png"):
        fastssl.prepare(write_source(make_file_names("a")), include="*.jpg")


def test_prepare_logs_its_summary_on_every_call(capsys):
    source = write_source(expand_to_files(make_pet_layout(train="train", val="dev", test="eval")))
    write_files(source, {f"scans/{index}.dcm": bytes(200) for index in range(50)} | {".DS_Store": b""})
    for _ in range(2):
        fastssl.prepare(source)
        log = capsys.readouterr().err
        lines = ["train: 6 images from train/", "val: 6 images from dev/", "test: 6 images from eval/"]
        assert all(line in log for line in [*lines, "2 classes: cat, dog", "50 .dcm", "Left out 6 (", ".DS_Store"])


def test_nested_directories_suggest_the_labels_option(capsys):
    layout = {
        f"{split}/{name}/{split[1]}{name}": (split, name) for split in ("train", "test") for name in ("ill", "well")
    }
    source = write_source(expand_to_files(layout))
    assert fastssl.prepare(source).manifest.classes == []
    assert "pass --labels folders" in capsys.readouterr().err
    assert read_layout(source, labels="folders") == expand_to_files(layout)


def test_directories_that_the_splits_do_not_share_are_groups():
    cities = {"train/ulm": "train", "train/jena": "train", "val/bonn": "val", "val/mainz": "val"}
    source = write_source(make_file_names(*cities))
    assert read_layout(source) == expand_to_files({directory: (split, None) for directory, split in cities.items()})
    assert any("--labels folders" in note for note in Source(source).get_notes())
    assert read_layout(source, labels="folders")["val/bonn/0.png"] == ("val", "bonn")


@pytest.mark.parametrize(
    ("image_pattern", "metadata_pattern", "are_classes"),
    [
        ("0000{0}/0000{0}000{1}.jpg", "0000{}.txt", False),
        ("0000{0}/{1}.jpg", "0000{}_stats.json", False),
        ("0000{0}/00000_0000{1}.ppm", "0000{}.txt", True),
        ("0000{0}/0000{0}_0000{1}.ppm", "0000{}.txt", True),
        ("{0}/{0}00{1}.jpg", "{}_stats.json", True),
    ],
)
def test_numbered_directories_are_classes_unless_they_are_shards(image_pattern, metadata_pattern, are_classes):
    names = [image_pattern.format(directory, index) for directory in range(2) for index in range(3)]
    source = write_files(write_source(names), {metadata_pattern.format(directory): b"{}" for directory in range(2)})
    by_directory = {name: ("train", name.split("/")[0]) for name in names}
    assert read_layout(source) == (by_directory if are_classes else dict.fromkeys(names, ("train", None)))
    assert read_layout(source, labels="folders") == by_directory
