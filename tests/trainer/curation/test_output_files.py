"""The CSV files and HTML pages, and the escaping of users' file names in them."""

import codecs
import os
from pathlib import Path

import pytest

import fastssl
from fastssl_pipelines.utils.spreadsheets import escape_label, escape_name, unescape_cell
from support.browser import MARKUP_NAME, load_in_browser
from support.helpers import read_csv_rows
from support.images import read_layout

NAMES = ["=1+1.png", "-2.png", "@a.png", "+b.png", "'=c.png", " d.png", "007", "1e5", 'e,"f".png', "猫.png", "g\nh.png"]


@pytest.mark.parametrize(
    "name", ["=A1", "\t=A1", "-2+3", "007", "3/4", "1.10", "1e5", "12:30", "TRUE", "9" * 16, "'=A1"]
)
def test_names_that_a_spreadsheet_would_convert_are_escaped(name):
    assert escape_name(name) == f"'{name}" and unescape_cell(escape_name(name)) == name


@pytest.mark.parametrize("name", ["a.png", "12", "-1", "'tis.png", "2021/1.png", "a=b"])
def test_other_names_are_not_escaped(name):
    assert escape_name(name) == name == unescape_cell(name)


@pytest.mark.parametrize("label", ["=A1", "'=A1", "007", "'007", "''007", "'7", "'-1", "'tis"])
def test_unescaping_inverts_the_escaping_of_labels(label):
    assert unescape_cell(escape_label(label)) == label


def test_special_names_round_trip_through_select_and_predict(finished_run, write_photos):
    names = [*NAMES, os.fsdecode(b"caf\xe9.png")]
    write_photos("photos", dict.fromkeys(names, "red"))
    path = fastssl.select(finished_run, "photos", 99, "next.csv")
    cells = [row["name"] for row in read_csv_rows(path)]
    assert path.read_bytes().startswith(codecs.BOM_UTF8) and not any(cell[0] in "=+-@ " for cell in cells)
    entered = {cell: ("=SUM(A1)", "-1")[index % 2] for index, cell in enumerate(cells)}
    quoted = ('"{}",{}\r\n'.format(cell.replace('"', '""'), label) for cell, label in entered.items())
    path.write_text("name,label\r\n" + "".join(quoted), "utf-8-sig", newline="")
    result = fastssl.predict(finished_run, "photos", path, out="all.csv")
    written = {row["name"]: row["label"] for row in read_csv_rows("all.csv")}
    assert result.examples == len(names) and written == {
        cell: label.replace("=", "'=") for cell, label in entered.items()
    }
    assert read_layout("photos", labels="all.csv")["=1+1.png"] == ("train", entered["'=1+1.png"])


def test_an_edited_csv_file_is_not_overwritten(model, photo_labels):
    for _ in range(2):
        path = fastssl.select(model, "photos", 3, "next.csv")
    with pytest.raises(fastssl.UsageError, match="did not write it"):
        fastssl.similar(model, "photos", path)
    path.write_text(entered := path.read_text().replace(".png", ".png,red"))
    with pytest.raises(fastssl.UsageError, match="has been edited"):
        fastssl.select(model, "photos", 3, path)
    assert path.read_text() == entered
    assert len(read_csv_rows(fastssl.select(model, "photos", 5, path, overwrite=True))) == 5


@pytest.mark.slow
def test_in_a_browser_every_thumbnail_loads_and_names_are_escaped(finished_run, write_photos, needs):
    needs("chromium")
    colors = {MARKUP_NAME: "red", "猫": "blue"}
    write_photos("sorted", {f"{name}/{n}.png": colors[name] for name in colors for n in range(8)} | {"猫/x.png": "red"})
    write_photos("photos", {f"{MARKUP_NAME}{index}.png": ("red", "blue")[index % 2] for index in range(4)}, seed=1)
    fastssl.select(finished_run, "photos", 3, "a.csv", page="select.html")
    fastssl.similar(finished_run, "photos", "b.csv", to="sorted", count=2, page="similar.html")
    fastssl.predict(finished_run, "photos", "sorted", out="c.csv", page="predict.html")
    Path("all.html").write_text(
        "".join(Path(f"{command}.html").read_text() for command in ("select", "similar", "predict"))
    )
    page = load_in_browser(Path("all.html"))
    assert len(page.images) == 3 + 4 * 3 + 1 + 4 and page.text.count(f"{MARKUP_NAME}0.png") >= 2
    assert f"猫, or {MARKUP_NAME}?猫/x.png" in page.text
    assert len({image["src"] for image in page.images}) == len({image["alt"] for image in page.images})
