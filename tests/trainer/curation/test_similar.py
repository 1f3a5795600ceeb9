import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastssl
from fastssl import cli
from support.helpers import read_csv_rows
from support.images import encode_image, make_smooth_image, write_files


def test_the_file_holds_the_cosines_of_the_embeddings_in_descending_order(finished_run, photo_labels):
    cli.main(["similar", str(finished_run), "photos", "--count", "3", "--out", "pairs.csv"])
    rows = read_csv_rows("pairs.csv")
    with np.load(fastssl.embed(finished_run, "photos", "e.npz")) as arrays:
        unit = {
            name: row / np.linalg.norm(row) for name, row in zip(arrays["names"], arrays["embeddings"], strict=True)
        }
    values = [float(row["similarity"]) for row in rows]
    assert list(rows[0]) == ["name", "other", "similarity"] and len(rows) == 90 and values == sorted(values)[::-1]
    assert values == pytest.approx([unit[row["name"]] @ unit[row["other"]] for row in rows], abs=2e-6)
    assert all(row["name"] != row["other"] and photo_labels[row["name"]] == photo_labels[row["other"]] for row in rows)
    assert read_csv_rows(fastssl.similar(finished_run, "e.npz", "again.csv", count=3)) == rows


def test_a_degraded_duplicate_is_the_nearest_neighbor_for_any_model(model):
    rng = np.random.default_rng(0)
    files = {}
    for index in range(20):
        image = Image.fromarray(
            np.uint8(np.asarray(make_smooth_image(index, (128, 96))) * 0.6 + rng.integers(100, size=(96, 128, 1)))
        )
        files[f"originals/{index}.png"] = encode_image(image)
        files[f"copies/{index}.jpg"] = encode_image(image.convert("L").resize((64, 48)), "JPEG", quality=60)
    write_files(Path("all"), files)

    def count_matches(source, **options):
        rows = read_csv_rows(fastssl.similar(model, source, "pairs.csv", count=3, **options))
        assert len({(row["name"], row["other"]) for row in rows}) == len(rows)
        nearest = {row["name"]: row["other"] for row in reversed(rows)}
        return sum(Path(name).stem == Path(other).stem for name, other in nearest.items())

    assert count_matches("all") == 40 and count_matches("all/copies", to="all/originals") == 20
    assert count_matches(fastssl.embed(model, "all", "e.npz")) < 30


def test_frames_of_a_fixed_camera_keep_their_cosines(model):
    frames = np.asarray(make_smooth_image(0, (64, 64))) // 2 + np.random.default_rng(0).integers(
        9, size=(12, 64, 64, 3), dtype=np.uint8
    )
    sources = (frames, fastssl.embed(model, frames, "e.npz"))
    by_pixels, by_embeddings = (read_csv_rows(fastssl.similar(model, source, "pairs.csv")) for source in sources)
    assert by_pixels == by_embeddings


def test_a_leak_between_two_splits_is_found(model, photo_labels, write_photos):
    write_photos("test", {"0.png": "red", "1.png": "blue"}, seed=1)
    shutil.copy("photos/7.png", "test/leak.png")
    rows = read_csv_rows(fastssl.similar(model, "test", "leaks.csv", to="photos", above=0.999999))
    assert rows == [{"name": "leak.png", "other": "7.png", "similarity": "1.000000"}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "at least 1"),
        ({"above": 95}, "cosine"),
        ({"source": "photos/0.png"}, "no neighbours"),
        ({"out": "pairs.txt"}, "ends in .csv"),
        ({"page": "pairs.png"}, "ends in .html"),
    ],
)
def test_invalid_arguments_are_rejected(model, photo_labels, options, message):
    with pytest.raises(fastssl.UsageError, match=message):
        fastssl.similar(model, **{"source": "photos", "out": "pairs.csv"} | options)
    assert not Path("pairs.csv").exists()
