"""Tables that assign splits, and tables with nonstandard names."""

from pathlib import Path

import pytest

import fastssl
from fastssl import UsageError
from fastssl_pipelines.sources.source import Source
from support.images import encode_zip, make_noise_files, read_layout, write_files

SOURCE = Path("in")
SPLITS = ["train"] * 4 + ["val", "test"]
FLAT = [f"img/00000{index}.jpg" for index in range(1, 7)]
SORTED = [f"images/{label}/{label}_{index}.jpg" for index in range(3) for label in ("gull", "wren")]
BIRDS = ["gull", "wren"] * 3


def format_rows(row, values=" " * 6, names=FLAT, indices=range(6)):
    """`row` may use an image's path below its top directory, its stem, its 1-based index, and its value."""
    return "".join(
        row.format(path=names[n].partition("/")[2], stem=Path(names[n]).stem, n=n + 1, value=values[n]) + "\n"
        for n in indices
    )


def write_source(tables, names=FLAT):
    return write_files(SOURCE, make_noise_files(names) | {name: text.encode() for name, text in tables.items()})


def read_annotations(names=FLAT, source=SOURCE, **options):
    """Return the splits and the labels, in the order of `names`."""
    actual = read_layout(source, **options)
    return [actual[name][0] for name in names], [actual[name][1] for name in names]


def make_split_lists(table, row, names=FLAT, splits=SPLITS, values=" " * 6):
    members = {split: [n for n in range(6) if splits[n] == split] for split in splits}
    return {table.format(split): format_rows(row, values, names, indices) for split, indices in members.items()}


@pytest.mark.parametrize(
    "tables",
    [
        {"list_eval_partition.csv": "image_id,partition\n" + format_rows("{path},{value}", "000012")},
        {"Eval/list_eval_partition.txt": format_rows("{path} {value}", "000012")},
        {"list_eval_partition.txt": "6\nimage_name  evaluation_status\n" + format_rows("{path}  {value}", SPLITS)},
        {"birds.csv": "file,set\n" + format_rows("{path},{value}", SPLITS)},
        {"splits.csv": format_rows("{path},{value}", SPLITS)},
        {"train_val_split.txt": format_rows("{path} {value}", "000012")},
        make_split_lists("meta/{}1.txt", "{path}"),
        make_split_lists("images_variant_{}.txt", "{stem} 707"),
        make_split_lists("ImageSets/Main/{}.txt", "{stem}")
        | make_split_lists("ImageSets/Main/train_{}.txt", "{stem} {value}", values=["-1", " 1"] * 3)
        | {"ImageSets/Main/trainval.txt": format_rows("{stem}", indices=range(5))},
        make_split_lists("ImageSets/Main/cat_{}.txt", "{stem} -1"),
    ],
    ids=lambda tables: next(iter(tables)),
)
@pytest.mark.parametrize("labels", [None, "none"])
def test_a_table_of_splits_alone_is_used(tables, labels):
    write_source(tables)
    assert read_annotations(labels=labels) == (SPLITS, [None] * 6)


def test_splits_stay_when_another_table_provides_the_labels():
    partition = {"list_eval_partition.txt": format_rows("{path} {value}", "000012")}
    write_source(partition | {"attributes.csv": "image_id,Bald,Young\n" + format_rows("{path},1,{value}", "010101")})
    assert read_annotations(labels="attributes.csv:Young") == (SPLITS, list("010101"))


def test_splits_of_the_explicit_table_take_precedence():
    explicit_table = {"mine.csv": "file,label,split\n" + format_rows("{path},a,{value}", SPLITS[::-1])}
    write_source(explicit_table | {"splits.csv": format_rows("{path},{value}", SPLITS)})
    assert read_annotations(labels="mine.csv")[0] == SPLITS[::-1]


@pytest.mark.parametrize("is_archived", [False, True])
def test_two_split_codes_raise_and_each_flag_resolves_them(is_archived):
    tables = {
        "images.txt": format_rows("{n} {path}", names=SORTED),
        "train_test_split.txt": format_rows("{n} {value}", "111100"),
    }
    source = write_source(tables, SORTED)
    if is_archived:
        files = {name: (source / name).read_bytes() for name in [*tables, *SORTED]}
        (source := Path("all.zip")).write_bytes(encode_zip(files))
    with pytest.raises(UsageError, match=r"--labels '.*train_test_split.txt:train=0' or --labels '.*:train=1'"):
        fastssl.prepare(source)
    assert read_annotations(SORTED, source, labels="train_test_split.txt:train=1") == (
        ["train"] * 4 + ["test"] * 2,
        BIRDS,
    )
    assert read_annotations(SORTED, source, labels="train_test_split.txt:train=0") == (
        ["test"] * 4 + ["train"] * 2,
        BIRDS,
    )
    assert fastssl.prepare(source, labels="train_test_split.txt:train=1").read_names("test")[0] in SORTED[4:]


def test_numbered_splits_beside_labels():
    write_source({"metadata.csv": "file,split,label\n" + format_rows("{path},{value},a", "111123")})
    with pytest.raises(UsageError, match="train=1"):
        read_annotations()
    assert read_annotations(labels="metadata.csv:train=1") == (SPLITS, ["a"] * 6)


def test_column_name_identifies_the_training_code():
    write_source({"birds.csv": "file,is_training_image\n" + format_rows("{path},{value}", "110000")})
    assert read_annotations()[0] == ["train"] * 2 + ["test"] * 4


@pytest.mark.parametrize("table", ["labels/{}#.txt", "fold#/{}.csv"])
def test_of_several_folds_the_first_or_the_explicit_one_is_used(table):
    second = table.replace("#", "2")
    write_source(
        make_split_lists(second, "{path}", SORTED)
        | make_split_lists(table.replace("#", "10"), "{path}", SORTED, SPLITS[::-1]),
        SORTED,
    )
    assert read_annotations(SORTED) == (SPLITS, BIRDS)
    assert any(second.format("train") in note for note in Source(SOURCE).get_notes())
    assert read_annotations(SORTED, labels=table.replace("#", "10").format("train")) == (SPLITS[::-1], BIRDS)


def test_numbered_parts_of_one_partition_are_all_used():
    parts = {"train_1.txt": [0], "train_2.txt": [1], "test_1.txt": [4], "test_2.txt": [5]}
    write_source({table: format_rows("{path}", indices=indices) for table, indices in parts.items()})
    assert read_annotations()[0] == ["train"] * 4 + ["test"] * 2


@pytest.mark.parametrize("name", ["lists/test_list.mat", "split.json"])
def test_split_file_in_an_unsupported_format_is_rejected(name):
    write_source({name: "{}"})
    with pytest.raises(UsageError, match=f"--labels a CSV file .* --exclude '{name}'"):
        read_annotations()
    assert read_annotations(exclude=(name,))[0] == ["train"] * 6
    write_source({"mine.csv": "file,split\n" + format_rows("{path},{value}", SPLITS)})
    assert read_annotations(labels="mine.csv")[0] == SPLITS


@pytest.mark.parametrize(
    "tables",
    [
        {"val_loss.txt": "1 0.9\n2 0.7\n3 0.6\n"},
        {"test_log.csv": "epoch,class\n2,a\n4,a\n"},
        {"test_predictions.csv": "file,label\n" + format_rows("{path},a")},
        {"few.csv": "file,label\n" + format_rows("{path},a", indices=range(3))},
        {"data.csv": "file,camera\n" + format_rows("{path},{value}", "ababab")},
        {"broken.jsonl": '{"label"'},
    ],
    ids=lambda tables: next(iter(tables)),
)
def test_unrelated_table_is_skipped_and_counted(tables):
    write_source(tables)
    assert read_annotations() == (["train"] * 6, [None] * 6)
    assert any(note.startswith("Left out 1 ") for note in Source(SOURCE).get_notes())


def test_a_file_named_after_an_image_or_a_class_lists_no_split():
    names = ["flask/1.jpg", "flask/test_2.jpg", "test_tube/3.jpg", "test_tube/4.jpg"]
    write_source({"test_2.txt": "1.jpg\n", "test_2.json": "{}", "test_tube.txt": "3.jpg\n4.jpg\n"}, names)
    assert read_annotations(names)[0] == ["train"] * 4


def test_single_nonstandard_table_provides_labels_and_changes_the_fingerprint():
    write_source({"data.csv": "image,label\n" + format_rows("{path},{value}", "ababab", indices=range(4))})
    assert read_annotations()[1] == [*"abab", None, None]
    before = Source(SOURCE).fingerprint
    (SOURCE / "log.csv").write_text("step,loss\n1,0.5\n")
    assert Source(SOURCE).fingerprint == before
    (SOURCE / "data.csv").write_text("image,label\n" + format_rows("{path},{value}", "ababab"))
    assert Source(SOURCE).fingerprint != before
    write_source({"labels.csv": "image,label\n" + format_rows("{path},{value}", "cdcdcd")})
    assert read_annotations()[1] == list("cdcdcd")


def test_nonstandard_tables_of_different_splits_are_combined():
    write_source({name: "image,class\n" + text for name, text in make_split_lists("pets_{}.csv", "{path},a").items()})
    assert read_annotations() == (SPLITS, ["a"] * 6)


def test_two_nonstandard_label_tables_are_ambiguous():
    write_source({f"{name}.csv": "image,label\n" + format_rows("{path}," + name) for name in ("data", "clean")})
    with pytest.raises(UsageError, match=r"--labels 'clean.csv' or --labels 'data.csv'"):
        read_annotations()
    assert read_annotations(labels="data.csv")[1] == ["data"] * 6


def test_directories_name_the_classes_unless_a_nonstandard_table_contradicts_them():
    write_source({"data.csv": "image,label\n" + format_rows("{path},{value}", "010101", SORTED)}, SORTED)
    assert read_annotations(SORTED)[1] == BIRDS
    write_source({"data.csv": "image,label\n" + format_rows("{path},{value}", "000111", SORTED)}, SORTED)
    with pytest.raises(UsageError, match=r"--labels 'data.csv' or --labels folders"):
        read_annotations(SORTED)


def test_the_test_list_of_a_class_called_train_is_not_a_table_of_all_splits():
    splits = ["train"] * 3 + ["test"] * 3
    class_lists = make_split_lists("Main/train_{}.txt", "{stem} {value}", splits=splits, values=["-1", " 0", " 1"] * 2)
    write_source(make_split_lists("Main/{}.txt", "{stem}", splits=splits) | class_lists)
    assert read_annotations() == (splits, [None] * 6)


def test_single_evaluation_list_of_most_images_is_rejected():
    write_source({"valid_ids.txt": format_rows("{path}", indices=range(5))})
    with pytest.raises(UsageError, match=r"--labels 'valid_ids.txt'.*--exclude"):
        read_annotations()
    assert read_annotations(labels="valid_ids.txt")[0] == ["val"] * 5 + ["train"]


def test_train_value_requires_a_split_column():
    write_source({"data.csv": "file,label\n" + format_rows("{path},{value}", "010101")})
    with pytest.raises(UsageError, match="no column of numbered splits"):
        read_annotations(labels="data.csv:train=1")
