"""A table's row matches an image only if nothing in it contradicts that image."""

from pathlib import Path

import pytest

from fastssl import UsageError
from fastssl_pipelines.sources.source import Source
from support.images import encode_zip, make_file_names, make_noise_files, read_layout, write_files

SOURCE = Path("photos")


def write_source(names, tables):
    return write_files(SOURCE, make_noise_files(names) | {name: text.encode() for name, text in tables.items()})


def format_table(cells, header="file,label"):
    return "".join(f"{line}\n" for line in [header, *(f"{cell},{'xy'[row % 2]}" for row, cell in enumerate(cells))])


def read_labels(source=SOURCE, **options):
    return {name: label for name, (_, label) in read_layout(source, **options).items() if label in ("x", "y")}


def read_notes():
    return "\n".join(Source(SOURCE).get_notes())


@pytest.mark.parametrize("pattern", ["cam1/{}.png", "./cam1/{}.jpg", r"C:\shots\CAM1\{}.png", "/mnt/old/cam1/{}.png"])
def test_a_directory_in_a_row_matches_no_other_directory(pattern):
    write_source(make_file_names("cam1", "cam2"), {"labels.csv": format_table(map(pattern.format, range(3)))})
    assert read_labels() == {"cam1/0.png": "x", "cam1/1.png": "y", "cam1/2.png": "x"}
    assert read_labels(exclude=("cam1",)) == read_labels(include=("cam2",)) == {}
    for path in (SOURCE / "cam1").iterdir():
        path.unlink()
    assert read_labels() == {}
    assert "3 row(s) of labels.csv match no image" in read_notes()


@pytest.mark.parametrize(
    ("row_directory", "directory"),
    [("cam1/day1", "cam2/day1"), ("cam1/old", "cam1"), ("raw", "images"), ("/old/batch1", "batch2")],
)
def test_any_directory_of_a_row_may_contradict(row_directory, directory):
    write_source(make_file_names(directory), {"labels.csv": format_table(make_file_names(row_directory))})
    assert read_labels() == {}


def test_a_row_matches_no_member_of_another_archive():
    archives = {f"cam{index}.zip": encode_zip(make_noise_files(make_file_names(""), index)) for index in (1, 2)}
    write_files(SOURCE, archives | {"labels.csv": format_table(make_file_names("cam1")).encode()})
    assert read_labels().keys() == {f"{index}.png@cam1.zip" for index in range(3)}
    assert read_labels(exclude=("cam1.zip",)) == {}


def test_rows_of_a_sibling_directory_do_not_match_the_source():
    write_source(make_file_names("cam1", "cam2"), {"labels.csv": format_table(make_file_names("cam1"))})
    with pytest.raises(UsageError, match=r"no row of labels\.csv"):
        read_labels(SOURCE / "cam2", labels=str(SOURCE / "labels.csv"))
    Path("both.csv").write_text(format_table(["/old/cam1/0.png", "/old/cam1/1.png", "/old/cam2/1.png"]))
    assert read_labels(SOURCE / "cam2", labels="both.csv") == {"1.png": "x"}


@pytest.mark.parametrize(
    ("row_directory", "directory"), [("/old/renamed", ""), ("D:/x/a", "a"), ("/old/raw", "images")]
)
def test_another_root_directory_is_no_contradiction(row_directory, directory):
    names = make_file_names(directory)
    write_source(names, {"labels.csv": format_table(f"{row_directory}/{index}.png" for index in range(3))})
    assert read_labels() == dict(zip(names, "xyx", strict=True))


@pytest.mark.parametrize(
    ("deleted", "other"),
    [("0.png", "more/0.png"), ("0.png", "0.jpg"), ("0.png", "000.png"), ("a/0.png", "A/0.png"), ("a/0.png", "0.png")],
)
def test_the_row_of_a_deleted_file_is_unmatched(deleted, other):
    remaining = [deleted.replace("0", "1"), deleted.replace("0", "2")]
    write_source([*remaining, other], {"labels.csv": format_table([deleted, *remaining])})
    assert read_labels() == dict(zip(remaining, "yx", strict=True))
    assert f"1 row(s) of labels.csv match no image, such as {deleted!r}" in read_notes()


@pytest.mark.parametrize("pattern", ["/data/upload/1/0a1b2c3d-{}.png", "/data/local-files/?d=photos%5C{}.png"])
def test_a_path_of_label_studio_overrides_its_task_id(pattern):
    rows = [f"{task},{pattern.format(index)}" for task, index in enumerate([2, 0, 1])]
    write_source(make_file_names(""), {"labels.csv": format_table(rows, "id,image,choice")})
    assert read_labels(labels="labels.csv:choice") == {"2.png": "x", "0.png": "y", "1.png": "x"}


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("id,image,label", ["0,gone/a.png", "1,gone/b.png"], "no row of"),
        (
            "image,file,label",
            ["0.png,1.png", "1.png,0.png"],
            "names two images, '0.png' in the column image and '1.png'",
        ),
    ],
)
def test_columns_that_disagree_are_rejected(header, rows, message):
    write_source(make_file_names(""), {"export.csv": format_table(rows, header)})
    with pytest.raises(UsageError, match=message):
        read_labels(labels="export.csv")


@pytest.mark.parametrize(
    "text",
    [
        "name,label,confidence\n0.png,x,1.0000\n1.png,y,0.8123\n2.png,x,0.5000\n",
        "name;label;confidence;checked\r\n0.png;x;1;\r\n1.png;y;0,8123;yes\r\n2.png;x;0,5;\r\n",
    ],
)
@pytest.mark.parametrize("name", ["output.csv", "labels.csv"])
def test_predictions_are_labels_only_if_they_are_passed(name, text):
    write_source(make_file_names(""), {name: text})
    assert read_labels() == {}
    assert f"Left out {name}, which has the columns that `fastssl predict` writes" in read_notes()
    assert read_labels(labels=name) == {"0.png": "x", "1.png": "y", "2.png": "x"}


def test_an_unquoted_list_is_not_cut_to_its_first_label():
    write_source(make_file_names(""), {"labels.csv": "file,label\n0.png,x\n1.png,y\n2.png,x,y\n"})
    assert read_labels() == {}
    assert "holds lists such as 'x|y'" in read_notes()


def test_a_confidence_column_alone_does_not_mark_predictions():
    write_source(make_file_names(""), {"labels.csv": "file,label,confidence\n0.png,x,0.9\n1.png,y,1\n"})
    assert read_labels() == {"0.png": "x", "1.png": "y"}


def write_label_cells(labels):
    rows = "".join(f'{index}.png,"{label}"\n' for index, label in enumerate(labels))
    return write_source(make_file_names("", count=len(labels)), {"labels.csv": f"file,label\n{rows}"})


@pytest.mark.parametrize("pattern", ["{}|{}", "{};{}", "{},{}", "{}, {}", "{} {}", "{}+{}", "['{}', '{}']"])
def test_cells_that_join_labels_are_lists(pattern):
    write_label_cells(["Fluid", "Mass", "Scar", pattern.format("Fluid", "Mass"), pattern.format("Mass", "Scar")])
    assert {label for _, label in read_layout(SOURCE).values()} == {None}
    assert "its column label holds lists" in read_notes()
    with pytest.raises(UsageError, match="holds lists"):
        read_layout(SOURCE, labels="labels.csv:label")


@pytest.mark.parametrize(
    "labels",
    [
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "stingray"],
        ["Tomato, healthy", "Tomato, blight", "Potato, healthy", "Potato, blight", "background"],
        ["orange", "juice", "orange juice", "hot dog", "dog", "T-shirt/top"],
    ],
)
def test_a_class_name_may_contain_a_separator(labels):
    assert [label for _, label in read_layout(write_label_cells(labels)).values()] == labels


def test_a_list_of_image_and_mask_paths_gives_splits():
    lines = [f"/old/images/{index}.png /old/masks/{index}.png\n" for index in range(3)]
    write_source(make_file_names("images"), {"train.txt": "".join(lines[:2]), "test.txt": lines[2]})
    assert list(read_layout(SOURCE).values()) == [("train", None), ("train", None), ("test", None)]


def test_rows_of_split_file_and_label_need_no_header():
    splits = ["TRAIN", "TRAIN", "VALIDATION", "TEST", "UNASSIGNED", "TRAIN"]
    rows = "".join(f"{split},{index}.png,{index % 2}\n" for index, split in enumerate(splits))
    annotations = read_layout(write_source(make_file_names("", count=6), {"tissue.csv": rows}))
    assert list(annotations.values()) == list(
        zip(["train", "train", "val", "test", "train", "train"], "010101", strict=True)
    )


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "стекло бумага металл"),
        ("cp1250", "szkło papier kůň"),
        ("cp932", "ガラス 紙 金属"),
        ("gbk", "玻璃 纸 金属"),
        ("cp949", "유리 종이 금속"),
        ("cp932", "良品 不良品"),
        ("gbk", "猫 狗"),
        ("cp949", "고양이 개"),
        ("cp1252", "niño Größe abîmé"),
        ("utf-16", "стекло 紙 glass"),
        ("utf-8", "猫 犬 glass"),
    ],
)
def test_a_table_is_decoded_in_each_encoding_of_excel(encoding, text):
    labels = (text.split() * 6)[:12]
    rows = "".join(f"{index}.png,{label}\r\n" for index, label in enumerate(labels))
    write_files(
        SOURCE,
        make_noise_files(make_file_names("", count=12)) | {"labels.csv": f"file,label\r\n{rows}".encode(encoding)},
    )
    assert read_layout(SOURCE) == {f"{index}.png": ("train", label) for index, label in enumerate(labels)}
