"""The images that --labelled tables name, when names are reused and files move."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastssl
from fastssl import UsageError
from fastssl.curation.labeled_samples import embed_with_labels
from fastssl.inference.embedding import Embedder
from fastssl_pipelines.sources.read_options import ReadOptions
from support.helpers import read_csv_rows
from support.images import make_mask_files, read_layout, write_files

COLORS = ("red", "green", "blue")


def assign_colors(offset, directory=""):
    return {f"{directory}{index}.png": COLORS[(index + offset) % 3] for index in range(6)}


def fill_labels(table, get_label):
    """Save the table elsewhere as Excel does in a German locale, and return the new path."""
    rows = [row | {"label": get_label(row["name"])} for row in read_csv_rows(table)]
    Path("sheets").mkdir(exist_ok=True)
    with Path("sheets/filled.csv").open("w", newline="", encoding="cp1252") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    return "sheets/filled.csv"


@pytest.fixture
def load_samples(model):
    embedder = Embedder(model, None, None, "cpu", "fp32")
    return lambda source, table, **options: embed_with_labels(
        embedder, source, [table], ReadOptions.from_arguments(**options)
    )[1]


def summarize_samples(samples):
    return {(Path(sample.embeddings.image_source.name).name, sample.name, sample.label) for sample in samples}


def test_a_selection_names_the_selected_images_and_not_later_ones_of_the_same_names(model, write_photos, load_samples):
    monday = write_photos("monday", assign_colors(0))
    write_photos("tuesday", assign_colors(1), seed=1)
    selection = fastssl.select(model, "monday", 6, "first.csv")
    assert {row["label"] for row in read_csv_rows(selection)} == {""}
    with pytest.raises(UsageError, match="holds no labels"):
        load_samples("monday", selection)
    table = fill_labels(selection, monday.get)
    assert summarize_samples(load_samples("tuesday", table)) == {("monday", *pair) for pair in monday.items()}
    assert {name: label for name, (_, label) in read_layout("monday", labels=table).items()} == monday
    with pytest.raises(UsageError, match="has the checksum"):
        read_layout("tuesday", labels=table)

    shutil.move("monday", "archived")
    shutil.copytree("tuesday", "monday")
    assert summarize_samples(load_samples("monday", table)) == {("archived", *pair) for pair in monday.items()}

    shutil.move("archived/0.png", "monday/renamed.png")
    shutil.rmtree("archived")
    assert summarize_samples(load_samples("monday", table)) == {("monday", "renamed.png", "red")}
    assert {name for name, (_, label) in read_layout("monday", labels=table).items() if label} == {"renamed.png"}
    shutil.rmtree("monday")
    with pytest.raises(UsageError, match="no image has a checksum"):
        load_samples("tuesday", table)


def test_typed_labels_of_a_selection_are_one_class_in_prepare(model, write_photos):
    write_photos("monday", assign_colors(0))
    spellings = {"0.png": "Glass", "1.png": "glass."}
    table = fill_labels(fastssl.select(model, "monday", 6, "first.csv"), lambda name: spellings.get(name, "glass"))
    assert {label for _, label in read_layout("monday", labels=table).values()} == {"glass"}


@pytest.mark.parametrize("kind", ["tiles", "pages", "zip", "npy"])
def test_a_selection_identifies_images_inside_files(kind, model, write_photos, load_samples):
    for seed, day in enumerate(("monday", "tuesday")):
        images = [Image.open(f"raw{seed}/{name}") for name in write_photos(f"raw{seed}", assign_colors(seed), seed)]
        Path(day).mkdir()
        if kind == "tiles":
            Image.fromarray(np.hstack(images)).save(f"{day}/scene.png")
        elif kind == "pages":
            images[0].save(f"{day}/stack.tif", save_all=True, append_images=images[1:])
        elif kind == "zip":
            shutil.make_archive(f"{day}/images", "zip", f"raw{seed}")
        else:
            np.save(f"{day}/images.npy", np.stack(images))
    options = {"tile": 16} if kind == "tiles" else {}
    selection = fastssl.select(model, "monday", 4, "first.csv", **options)
    labels = {row["name"]: f"class{index}" for index, row in enumerate(read_csv_rows(selection))}
    table = fill_labels(selection, labels.get)
    for day in ("monday", "tuesday"):
        assert summarize_samples(load_samples(day, table, **options)) == {("monday", *pair) for pair in labels.items()}


def test_rows_of_an_excluded_directory_name_its_images(write_photos, load_samples):
    first = write_photos("photos", assign_colors(0, "cam1/"))
    write_photos("photos", assign_colors(1, "cam2/"), seed=1)
    Path("labels.csv").write_text("".join(f"{name},{label}\n" for name, label in first.items()))
    samples = load_samples("photos", "labels.csv", exclude="cam1")
    assert summarize_samples(samples) == {("photos", *pair) for pair in first.items()}


def test_a_table_of_stems_beside_masks_gives_labels_and_groups(write_photos, load_samples):
    colors = write_photos("photos", assign_colors(0, "images/"))
    write_files(Path("photos"), make_mask_files([f"masks/{index}.png" for index in range(6)]))
    rows = "".join(f"{index},{color},F{index // 2}\n" for index, color in enumerate(colors.values()))
    Path("labels.csv").write_text(f"id,label,farm\n{rows}")
    samples = load_samples("photos", "labels.csv", groups="farm")
    assert {sample.name: sample.label for sample in samples} == colors
    assert [sample.table_groups for sample in samples] == [(f"farm=F{index // 2}",) for index in range(6)]
