import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import pairwise_distances
from torch.nn import functional as F
from torchmetrics.functional.classification import binary_auroc

import fastssl
from fastssl import UsageError, cli
from fastssl.curation import anomaly_detector
from fastssl.curation.heatmaps import HeatmapWriter
from fastssl.evaluation.conformal import compute_threshold, select_calibration_rows
from fastssl.inference import patch_memory
from fastssl.models import pretrained
from support.helpers import read_csv_rows
from support.images import encode_image, write_files


def make_texture(seed, width=32, has_defect=False):
    """Grey noise. A defect is a red square at the right edge."""
    pixels = np.random.default_rng(seed).integers(80, 160, (32, width, 3), dtype=np.uint8)
    if has_defect:
        pixels[8:20, -12:] = 255, 0, 0
    return pixels


def write_textures(directory, seeds, **options):
    files = {f"{seed}.png": encode_image(Image.fromarray(make_texture(seed, **options))) for seed in seeds}
    write_files(Path(directory), files)


@pytest.fixture(autouse=True)
def small_model(monkeypatch):
    def create_model(*args):
        torch.manual_seed(0)
        return timm.create_model("test_resnet", num_classes=0, pretrained_cfg_overlay={"input_size": (3, 64, 64)})

    monkeypatch.setattr(pretrained, "create_pretrained_model", create_model)


@pytest.fixture
def parts():
    write_textures("good", range(24))
    write_textures("parts/good", range(100, 106))
    write_textures("parts/stain", range(200, 203), width=100, has_defect=True)


def find_anomalies(source="parts", normal="good", **options):
    return fastssl.anomalies("dinov2", source, normal, "out.csv", **options)


def test_documented_command_finds_and_locates_defects(parts, capsys):
    lines = (Path(__file__).parents[3] / "docs/anomalies.md").read_text().splitlines()
    (command,) = [line for line in lines if line.startswith("fastssl ")]
    cli.main(shlex.split(command)[1:])
    rows = read_csv_rows("scores.csv")
    assert list(rows[0]) == ["name", "score", "is_anomaly"] and len(rows) == 9
    is_defective = torch.tensor([row["name"].startswith("stain") for row in rows])
    assert [row["is_anomaly"] == "1" for row in rows] == is_defective.tolist()
    auroc = binary_auroc(torch.tensor([float(row["score"]) for row in rows]), is_defective.long())
    assert f"AUROC against the labels: {100 * auroc:.1f}%" in capsys.readouterr().out
    overlay = np.asarray(Image.open("heatmaps/stain/200.png.png"))
    is_changed = (overlay != make_texture(200, 100, True)).any(2)
    assert is_changed[8:20, -14:-12].all() and not (overlay[:, :60, 0] > 230).all()


def test_an_image_in_both_sets_is_scored_without_itself(parts, monkeypatch):
    write_textures("good", [50], has_defect=True)
    shutil.copy("good/50.png", "good/copy.png")
    result = find_anomalies("good", false_alarm_rate=0.1)
    assert result.scores.min() > 1e-5 and result.names[result.scores.argmax()] == "50.png"
    assert result.scores.max() > result.threshold
    monkeypatch.setattr(anomaly_detector, "MAX_RETAINED_BYTES", 50_000)
    assert find_anomalies("good", false_alarm_rate=0.1).threshold == pytest.approx(result.threshold, rel=0.01)


def test_undetected_photos_of_one_object_do_not_lower_the_threshold():
    """Shifted copies are not near-duplicates, but have the same patches."""
    textures = [make_texture(seed).repeat(2, 0).repeat(2, 1) for seed in range(8)]
    normal = np.stack([np.roll(texture, shift, 1) for texture in textures for shift in (0, 16, 32)])
    source = np.stack([make_texture(seed).repeat(2, 0).repeat(2, 1) for seed in range(100, 120)])
    default, ungrouped = find_anomalies(source, normal), find_anomalies(source, normal, groups="none")
    assert default.threshold > ungrouped.threshold and np.mean(default.scores > default.threshold) <= 0.2


def test_invalid_arguments_are_rejected(parts):
    write_textures("mine", [0])
    for options, message in [
        ({"false_alarm_rate": 0.01}, "24 distinct image.* at least 99"),
        ({"false_alarm_rate": 5}, "such as 0.05"),
        ({"heatmaps": "mine"}, "did not write it"),
        ({"heatmaps": "good/maps"}, "would be read as images"),
        ({"heatmaps": "mine/0.png"}, "is a file"),
    ]:
        with pytest.raises(UsageError, match=message):
            find_anomalies(**options)
    assert not Path("out.csv").exists()


def test_heatmaps_stay_in_their_directory_and_replace_only_themselves():
    for _ in range(2):
        writer = HeatmapWriter("out/maps", False)
        for name in ("../a.jpg", "/a.jpg", "a.jpg", "b" * 255):
            writer.write(name, make_texture(0), np.zeros((2, 2), np.float32))
    paths = list(Path().rglob("*.png"))
    assert len(paths) == 4 and all(path.is_relative_to("out/maps") for path in paths)
    assert np.array_equal(Image.open(paths[0]), make_texture(0))


def test_coreset_equals_greedy_k_center_and_distances_equal_scikit_learns():
    patches = F.normalize(torch.randn(1200, 8))
    distances, expected = pairwise_distances(patches, metric="cosine"), [0]
    for _ in range(149):
        expected.append(distances[expected].min(0).argmax())
    assert patch_memory.select_coreset(patches, 150) == expected
    memory = patch_memory.PatchMemory()
    memory.add_image(0, patches[None])
    assert memory.compute_distances(patches[None])[0].numpy() == pytest.approx(distances[expected].min(0), abs=1e-5)


def test_a_full_memory_keeps_rare_patches(monkeypatch):
    monkeypatch.setattr(patch_memory, "MAX_PATCH_COUNT", 256)
    memory, grids = patch_memory.PatchMemory(), F.normalize(torch.rand(30, 8, 8, 16), dim=3)
    grids[1, 3, 3] *= -1
    for index, grid in enumerate(grids):
        memory.add_image(index, grid)
    assert len(memory.patches) <= 256 and memory.compute_distances(grids[1])[3, 3] < 1e-5
    assert memory.compute_distances(grids[1], np.arange(30) == 1)[3, 3] > 1


@pytest.mark.parametrize(("group_count", "expected_rate"), [(9, 0.1), (19, 0.05), (59, 0.05)])
def test_threshold_has_the_stated_false_alarm_rate(group_count, expected_rate):
    rng, rates = np.random.default_rng(0), []
    for _ in range(1000):
        group_ids = np.arange(group_count).repeat(rng.integers(1, 9, group_count))
        threshold, rate = compute_threshold(rng.random(group_count)[group_ids], group_ids, 0.05)
        rates.append(1 - threshold)
    assert rate == expected_rate and np.mean(rates) == pytest.approx(rate, rel=0.1)


def test_calibration_rows_cover_the_groups():
    group_ids = np.array([0] * 50 + [1, 2, 3])
    assert group_ids[select_calibration_rows(group_ids, 5)].tolist() == [0, 0, 1, 2, 3]
