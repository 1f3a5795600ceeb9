"""`embed`, `select`, `predict` and `similar` read a source as `prepare` does."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

import fastssl
from fastssl.inference.image_source import ImageSource
from support.helpers import read_csv_rows
from support.images import encode_image, make_file_names, make_mask_files, make_noise_files, read_samples, write_files

SOURCE = Path("in")


def read_embeddings(model, source=SOURCE):
    with np.load(fastssl.embed(model, source, out="embeddings.npz")) as arrays:
        return dict(arrays)


def test_commands_exclude_masks_and_stack_bands(model, capsys):
    names = [f"images/{index}.png" for index in range(6)]
    planes = np.random.default_rng(0).integers(0, 256, (6, 2, 16, 16), np.uint8)
    files = {
        f"images/{index}_{band}.png": encode_image(Image.fromarray(plane))
        for index in range(6)
        for band, plane in zip(("red", "nir"), planes[index], strict=True)
    }
    write_files(SOURCE, files | make_mask_files([f"masks/{index}.png" for index in range(6)]))
    Path("table.csv").write_text("image,label\n0,cat\n1,dog\n2,cat\n3,dog\n")
    assert sorted(read_samples(fastssl.prepare(SOURCE))) == names
    capsys.readouterr()
    assert read_embeddings(model)["names"].tolist() == names
    assert "Left out 6 (masks)" in capsys.readouterr().err
    fastssl.select(model, SOURCE, 6, out="selected.csv")
    fastssl.predict(model, SOURCE, labelled="table.csv", out="predicted.csv", page="page.html")
    fastssl.similar(model, SOURCE, out="similar.csv")
    for table in ("selected.csv", "predicted.csv", "similar.csv"):
        assert sorted({next(iter(row.values())) for row in read_csv_rows(Path(table))}) == names


def test_embed_inherits_the_options_of_prepare_and_keeps_images_outside_the_splits(model):
    names = [f"{split}/{index}.png" for split in ("train", "test") for index in range(4)]
    write_files(SOURCE, make_noise_files([*names, "train/blurred.png", "new/0.png"]))
    Path("table.csv").write_text(
        "image,label\n" + "".join(f"{name},{'ab'[index % 2]}\n" for index, name in enumerate(names))
    )
    prepared = read_samples(fastssl.prepare(SOURCE, labels="table.csv", exclude="blurred.*"))
    arrays = read_embeddings(model)
    expected = {name: label for name, (_, label, _) in prepared.items()} | {"new/0.png": ""}
    assert dict(zip(arrays["names"].tolist(), arrays["labels"].tolist(), strict=True)) == expected


def test_swapped_files_of_equal_size_and_mtime_get_their_own_embeddings(model):
    write_files(SOURCE, make_noise_files(["a.bmp", "b.bmp"]))
    for path in SOURCE.iterdir():
        os.utime(path, ns=(0, 0))
    before = read_embeddings(model)["embeddings"]
    for old_name, new_name in (("a", "c"), ("b", "a"), ("c", "b")):
        (SOURCE / f"{old_name}.bmp").rename(SOURCE / f"{new_name}.bmp")
    assert not np.array_equal(before[0], before[1])
    np.testing.assert_array_equal(read_embeddings(model)["embeddings"], before[::-1])


def test_embed_spells_test_classes_as_training_does(model):
    write_files(SOURCE, make_noise_files(make_file_names("train/Cat", "train/Dog", "test/cat", "test/dog", count=2)))
    assert (
        set(read_embeddings(model)["labels"].tolist())
        == set(fastssl.prepare(SOURCE).manifest.classes)
        == {"Cat", "Dog"}
    )


def test_prepared_data_has_the_groups_of_its_source(model):
    directories = [f"{label}/patient_{label}{index}" for label in "ab" for index in range(3)]
    prepared = fastssl.prepare(write_files(SOURCE, make_noise_files(make_file_names(*directories))), out="prepared")
    for source in (SOURCE, prepared.directory):
        pairs = {
            (sample.name.rpartition("/")[0], sample.groups) for sample, _ in ImageSource(model, source).decode_images()
        }
        assert sorted(directory for directory, _ in pairs) == directories
        assert len({groups for _, groups in pairs}) == len(directories)
