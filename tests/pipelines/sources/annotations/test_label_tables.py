"""Labels and splits from tables."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastssl
from fastssl import UsageError
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.sources.read_options import ReadOptions
from support.images import encode_zip, make_file_names, make_mask_files, make_noise_files, read_layout, write_files
from support.native_files import WRITERS, read_prepared_splits, read_with_torchvision

SOURCE = Path("in")
LABELS = ["café", "NA", "007", "café"]
NAMES = [f"img/00{index}.png" for index in range(5)]  # no table covers the last
EXPECTED = {name: ("train", label) for name, label in zip(NAMES, [*LABELS, None], strict=True)}


def format_lines(header, row, end="\n"):
    return header + "".join(row.format(n=index, label=label) + end for index, label in enumerate(LABELS))


def encode_parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def write_source(tables, names=NAMES):
    tables = {name: text.encode() if isinstance(text, str) else text for name, text in tables.items()}
    return write_files(SOURCE, make_noise_files(names) | tables)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", format_lines("file_name,label\n", "img/00{n}.png,{label}")),
        ("img/metadata.jsonl", format_lines("", '{{"file_name": "00{n}.png", "text": "a", "label": "{label}"}}')),
        ("metadata.parquet", encode_parquet(file_name=NAMES[:4], label=LABELS)),
        ("labels.tsv", format_lines("Class\tImage\r\n", "{label}\t00{n}", "\r\n").encode("utf-16")),
        ("Labels.CSV", format_lines("My labels;\n;\nid;breed\n", "{n};{label}").encode("cp1252")),
        ("labels.csv", format_lines(",path,label\n", r"9{n},C:\Users\me\img\00{n}.PNG,{label}").encode("utf-8-sig")),
        ("labels.csv", format_lines("", '"./img/00{n}.png", {label} ')),
        ("trainLabels.csv", format_lines("id,filename,width,class\n", "1{n},00{n}.jpg,8,{label}")),
        ("labels.csv", format_lines(",0,1\n", "{n},00{n}.png,{label}")),
        ("labels.txt", format_lines("", "img/00{n}.png {label}")),
        ("train.csv", "image,café,NA,007\n000,1,0,0\n001,0,1,0\n002,0,0,1\n003,1,0,0\n"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_table_is_found_and_read_however_it_is_saved(name, text):
    assert read_layout(write_source({name: text})) == EXPECTED


def test_a_table_beside_an_archive_or_inside_one():
    table = {"labels.csv": format_lines("file,label\n", "00{n}.png,{label}").encode()}
    write_files(SOURCE, {"images.zip": encode_zip(make_noise_files(NAMES))} | table)
    Path("all.zip").write_bytes(encode_zip(make_noise_files(NAMES) | table))
    assert read_layout(SOURCE) == read_layout("all.zip") == read_layout("all.zip", labels="labels.csv") == EXPECTED


def test_numbers_are_one_class_however_they_are_written():
    source = write_source({"labels.csv": "id,label\n0,1\n1,1.0\n2,+1\n3,1.000e+00\n4,01\n"})
    assert [label for _, label in read_layout(source).values()] == ["1", "1", "1", "1", "01"]


@pytest.mark.parametrize(("labels", "split"), [(("cat", "dog", "cat"), "test"), (("exam", "quiz", "test"), "train")])
def test_table_determines_whether_a_directory_is_a_class(labels, split):
    names = make_file_names("exam", "quiz", "test", count=1)
    table = "".join(f"{name},{label}\n" for name, label in zip(names, labels, strict=True))
    assert read_layout(write_source({"labels.csv": table}, names))["test/0.png"] == (split, labels[2])


def test_a_split_column_and_rows_that_match_nothing(capsys):
    rows = "a/0.png,1.0,Training\na/1.png,2.0,train\nb/0.png,2.0,TEST\nb/1.png,1,\nc/1.png,,val\nb/2.png,1,test\n"
    source = write_source({"labels.csv": f"path,label,split\n{rows}"}, [*make_file_names("a", "b", count=2), "a/2.png"])
    assert read_layout(source) == {
        "a/0.png": ("train", "1"),
        "a/1.png": ("train", "2"),
        "a/2.png": ("train", None),
        "b/0.png": ("test", "2"),
        "b/1.png": ("train", "1"),
    }
    assert read_layout(source, labels="none")["b/0.png"] == ("test", None)
    fastssl.prepare(source)
    assert "2 row(s) of labels.csv match no image, such as 'c/1.png'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "tables",
    [
        {"labels.csv": "file,label,is_valid\nmy a/0.png,a,False\nmy b/0.png,b,True\n"},
        {"labels.csv": "file,label,fold\nmy a/0.png,a,train\nmy b/0.png,b,val\n"},
        {"TrainImages.txt": "my a/0.png\n", "val_list.txt": "my b/0.png\n"},
        {"lists/trainval.txt": "my a/0.png\nmy b/0.png\n", "lists/val.txt": "my b/0.png\n"},
    ],
)
def test_other_ways_to_write_splits(tables):
    actual = read_layout(write_source(tables, make_file_names("my a", "my b", count=1)))
    assert [split for split, _ in actual.values()] == ["train", "val"]


def test_tables_named_after_splits_or_directories_find_their_own_images():
    tables = {"train.csv": "id,label\n0,a\n1,b\n", "test.csv": "id,label\n0,b\n1,a\n2,a\n"}
    assert read_layout(
        write_source(tables, [*make_file_names("train", count=3), *make_file_names("test", count=2)])
    ) == {
        "train/0.png": ("train", "a"),
        "train/1.png": ("train", "b"),
        "train/2.png": ("train", None),
        "test/0.png": ("test", "b"),
        "test/1.png": ("test", "a"),
    }


def test_two_sets_with_masks_and_a_table_each():
    stems = [f"Set {part}/00{index}" for part in (1, 2) for index in (1, 2, 3)]
    tables = {f"Class Labels of Set {part}.csv": f"image ID,class\n1,{part}\n2,5\n3,5\n" for part in (1, 2)}
    write_source(tables | make_mask_files([f"{stem}.png" for stem in stems]), [f"{stem}.bmp" for stem in stems])
    expected = {f"{stem}.bmp": ("train", label) for stem, label in zip(stems, "155255", strict=True)}
    assert read_layout(SOURCE) == expected
    assert read_layout(SOURCE, include=("Set 2",)) == dict(list(expected.items())[3:])


def test_tiny_imagenet_as_a_plain_directory(tmp_path):
    WRITERS["tiny-imagenet"](root := tmp_path / "data")
    assert read_prepared_splits(fastssl.prepare(root)) == read_with_torchvision("tiny-imagenet", root)


@pytest.mark.parametrize(
    ("tables", "message", "labels_option"),
    [
        ({"labels.csv": "file,label\na/0.png,b\n"}, "--labels 'labels.csv' or --labels folders", "labels.csv"),
        ({"labels.csv": "file,fine class,coarse class\na/0.png,b,x\na/1.png,c,x\n"}, "column", "labels.csv:fine class"),
        (
            {"labels.csv": "file,label\na/0.png,b\n", "old_labels.csv": "file,label\na/0.png,c\n"},
            "disagree",
            "labels.csv",
        ),
        ({"labels.csv": "file,label\n0.png,c\n"}, "may be a/0.png or b/0.png", None),
        ({"labels.csv": "file,label,split\na/0.png,a,2\n"}, "'2' in its column split.*--exclude", None),
        ({"metadata.jsonl": "{"}, "does not parse", None),
    ],
)
def test_ambiguous_table_raises_and_suggests_a_flag(tables, message, labels_option):
    source = write_source(tables, make_file_names("a", "b"))
    with pytest.raises(UsageError, match=message):
        fastssl.prepare(source)
    if labels_option:
        assert read_layout(source, labels=labels_option)["a/0.png"] == ("train", "b")
    assert read_layout(source, exclude=tuple(tables))["a/0.png"] == ("train", "a")


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": "file_name,text\n0.png,a cat\n1.png,a cat\n"},
        {"metadata.jsonl": json.dumps({"file_name": "0.png", "labels": [1, 2]})},
        {"labels.csv": "id,name\n0,cat\n1,dog\n"},
        {"labels.csv": "file,label\n0.png,0.25\n1.png,0.5\n"},
        {"labels.csv": "file,label\n0.png,cat\n0.png,dog\n"},
        {"train.csv": "id,EncodedPixels\n0.png,1 3 9 2\n1.png,4 1\n"},
        {"train.txt": "0 1\n1 1\n1 2\n2 1\n3 2\n"},
        {"metadata.csv": "file_name,feature\n0.png,one\n1.png,two\n"},
        {"00000.parquet": encode_parquet(key=["0", "1"], status=["success"] * 2, caption=["a", "b"])},
        {"predictions.csv": "name,label\n0.png,cat\n1.png,dog\n"},
    ],
)
def test_unrelated_table_provides_no_labels_and_is_logged(tables, capsys):
    assert fastssl.prepare(write_source(tables, make_file_names("", count=8))).manifest.classes == []
    assert next(iter(tables)) in capsys.readouterr().err


def test_explicit_table_is_part_of_the_source(capsys):
    source = str(write_source({}))
    table = Path("mine.txt")
    table.write_text("000.png a\n001.png b\n")
    assert open_dataset(source, read_options=ReadOptions("mine.txt")).manifest.classes == ["a", "b"]
    assert open_dataset(source).manifest.classes == []
    table.write_text("000.png ant\n001.png bee\n")
    prepared = fastssl.prepare(source, labels=table)
    assert prepared.manifest.classes == ["ant", "bee"]
    assert open_dataset(source).directory == prepared.directory and "as it was last prepared" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"nowhere\.csv does not exist"):
        fastssl.prepare(source, labels="nowhere.csv")
    with pytest.raises(UsageError, match="prepared already"):
        open_dataset(str(prepared.directory), read_options=ReadOptions("none"))


def test_ambiguous_table_is_logged_even_if_directories_provide_labels(capsys):
    source = write_source({"metadata.csv": "file,dx\na/0.png,x\na/1.png,x\n"}, make_file_names("a", "b"))
    assert fastssl.prepare(source).manifest.classes == ["a", "b"]
    assert "--labels 'metadata.csv:dx'" in capsys.readouterr().err


def test_choosing_a_column_keeps_the_other_splits_table():
    tables = {"lists/trainval.txt": "a_0 1 1\na_1 1 1\nb_0 2 1\nb_1 2 1\n", "lists/test.txt": "a_2 1 1\nb_2 2 1\n"}
    source = write_source(tables, [f"{name}_{index}.png" for name in "ab" for index in range(3)])
    with pytest.raises(UsageError, match=r"--labels 'lists/\w+\.txt:2'"):
        fastssl.prepare(source)
    expected = [(split, label) for label in "12" for split in ("train", "train", "test")]
    for table in tables:
        assert list(read_layout(source, labels=f"{table}:2").values()) == expected
    before = fastssl.prepare(source, labels="lists/trainval.txt:2")
    (source / "lists/test.txt").write_text("a_2 1 1\n")
    assert fastssl.prepare(source, labels="lists/trainval.txt:2").directory != before.directory


def test_label_disambiguates_equally_named_images():
    source = write_source(
        {"labels.csv": "file,label,split\n0.png,a,train\n0.png,b,test\n"}, make_file_names("a", "b", count=1)
    )
    assert read_layout(source) == {"a/0.png": ("train", "a"), "b/0.png": ("test", "b")}


@pytest.mark.parametrize("column", ["target", "diagnosis"])
def test_column_rejected_for_training_is_rejected_in_the_test_table(column):
    tables = {"train.csv": f"id,male,{column}\n0,0,1\n1,1,1\n2,0,0\n3,1,0\n", "test.csv": "id,male\n4,0\n5,0\n"}
    source = write_source(tables, make_file_names("", count=6))
    if column == "diagnosis":
        with pytest.raises(UsageError, match=r"train\.csv:diagnosis"):
            read_layout(source)
    actual = read_layout(source, labels="train.csv:diagnosis" if column == "diagnosis" else None)
    assert list(actual.values()) == [("train", label) for label in "1100"] + [("test", None)] * 2


def test_explicit_table_overrides_the_labels_of_split_tables():
    tables = {"corrected.csv": "id,label\n0,b\n", "train.csv": "id,label\n0,a\n", "test.csv": "id,label\n1,a\n"}
    actual = read_layout(write_source(tables, make_file_names("", count=2)), labels="corrected.csv")
    assert actual == {"0.png": ("train", "b"), "1.png": ("test", None)}
