"""Masks, feature maps and warp matches in the report and the preview."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.metrics import jaccard_score
from torch.nn import functional as F

import fastssl
from fastssl.objectives.methods.byol import ByolLoss
from fastssl.reports import dense_analysis, dense_plots
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.storage.masks import IGNORE_INDEX
from support.browser import HtmlPage
from support.helpers import run_steps
from support.images import encode_image, write_files

SIZE = 32
MASK_FIGURES = {"True and predicted masks", "Intersection over union of each class"}
PCA_FIGURE = "Principal components of the feature maps"
MATCH_FIGURE = "Matches between images and their warps"


@pytest.fixture(scope="module")
def masked_data(tmp_path_factory):
    """Each image has a band of each class, in the class's primary colour. One training image has no mask."""
    directory, rng, files = tmp_path_factory.mktemp("masked"), np.random.default_rng(0), {}
    for split, count in {"train": 16, "test": dense_analysis.EXAMPLE_COUNT}.items():
        for index in range(count):
            bands = rng.permutation(3).repeat(rng.multinomial(SIZE - 18, [1 / 3] * 3) + 6).astype(np.uint8)
            mask = np.rot90(np.tile(bands, (SIZE, 1)), index)
            pixels = 200 * np.eye(3, dtype=np.uint8)[mask] + rng.integers(0, 56, (SIZE, SIZE, 3), np.uint8)
            files[f"{split}/images/{index}.png"] = encode_image(Image.fromarray(pixels))
            files[f"{split}/masks/{index}.png"] = encode_image(Image.fromarray(mask))
    del files["train/masks/0.png"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTSSL_HOME", str(directory / "home"))
        return fastssl.prepare(write_files(directory / "source", files), out=directory / "prepared").directory


def list_figures(report_path):
    return {image["alt"] for image in HtmlPage(report_path.read_text()).images}


@pytest.mark.figures
def test_the_report_shows_predicted_masks_and_their_iou(tiny, masked_data):
    options = {"data": masked_data, "backbone": "convnet6", "recipe": "byol", "max_steps": 2}
    run = RunDirectory(fastssl.train(**tiny | options))
    arrays = run.load_report_data()
    assert np.array_equal(arrays["dense_images"].argmax(-1), arrays["true_masks"])
    for prefix in ("start_", ""):
        expected = jaccard_score(arrays["true_masks"].ravel(), arrays[f"{prefix}predicted_masks"].ravel(), average=None)
        assert arrays[f"{prefix}class_iou"] == pytest.approx(100 * expected) and expected.min() > 0.5
    assert list_figures(run.report_path) & {*MASK_FIGURES, PCA_FIGURE, MATCH_FIGURE} == {*MASK_FIGURES, PCA_FIGURE}


@pytest.mark.figures
def test_without_masks_the_report_shows_matches(tiny):
    run = RunDirectory(fastssl.train(**tiny | {"backbone": "convnet6", "recipe": "byol", "max_steps": 2}))
    arrays, text = run.load_report_data(), " ".join(HtmlPage(run.report_path.read_text()).text.split())
    assert list_figures(run.report_path) & {*MASK_FIGURES, PCA_FIGURE, MATCH_FIGURE} == {PCA_FIGURE, MATCH_FIGURE}
    assert f"{arrays['match_accuracy']:.1f}% of the 4 \N{MULTIPLICATION SIGN} 4 cells" in text
    assert f"({arrays['start_match_accuracy']:.1f}% with the initial weights). Below" in text


def test_report_data_without_feature_maps_still_gives_a_report(finished_run):
    run = RunDirectory(shutil.copytree(finished_run, "run"))
    arrays = run.load_report_data()
    assert PCA_FIGURE in list_figures(run.report_path)
    np.savez(run.report_data_path, **{k: v for k, v in arrays.items() if not any(w in k for w in ("pca_", "match"))})
    assert not list_figures(fastssl.report(run.path)) & {PCA_FIGURE, MATCH_FIGURE}


def test_equivariant_features_match_and_unwarped_ones_do_not():
    maps, quarter_turn = torch.randn(2, 64, 8, 8), torch.tensor([[[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]]] * 2)
    _, is_correct, is_visible = dense_analysis.match_cells(maps, maps.rot90(1, (2, 3)), quarter_turn)
    assert is_correct.all() and is_visible.all()
    _, is_correct, _ = dense_analysis.match_cells(maps, maps, quarter_turn)
    assert is_correct.sum() == 8 and is_correct[:, 3:5, 3:5].all()  # only the central cells move by one cell
    shift = torch.tensor([[[1.0, 0, 1], [0, 1, 0], [0, 0, 1]]] * 2)
    _, is_correct, is_visible = dense_analysis.match_cells(maps, maps.roll(4, 3), shift)
    assert is_correct[is_visible].all() and is_visible[..., :4].all() and not is_visible[..., 4:].any()


def test_pca_images_match_scikit_learn_and_share_colors_between_models():
    maps = torch.randn(3, 12, 6, 6) * 0.6 ** torch.arange(12)[:, None, None]
    images = dense_analysis.compute_pca_images({"start_": list(maps), "": list(-maps.flip(1))})
    expected = PCA(3).fit_transform(F.normalize(maps).movedim(1, -1).flatten(0, 2))
    assert (np.corrcoef(images["start_pca_images"].reshape(-1, 3).T, expected.T).diagonal(3) ** 2 > 0.97).all()
    np.testing.assert_allclose(images["pca_images"].astype(int), images["start_pca_images"], atol=1)
    assert dense_analysis.compute_pca_images({"": [torch.zeros(2, 1, 1)]})["pca_images"].shape == (1, 1, 1, 3)


def test_the_preview_shows_a_row_of_masks_below_each_image(masked_data):
    pixels = np.asarray(Image.open(fastssl.preview("views.png", "byol", images=1, data=masked_data, geo="affine")))
    for value in range(3):
        is_class = (np.abs(pixels[..., :3] - 255 * dense_plots.MASK_PALETTE[value]) < 1).all(-1)
        assert is_class.sum() > 1000 and not is_class[: len(pixels) // 3].any()


def test_a_loss_term_receives_the_masks_of_each_batch(make_trainer, masked_data, device, monkeypatch):
    monkeypatch.setattr(ByolLoss, "required_inputs", ("mask", "has_mask"))
    trainer = make_trainer(device, data=masked_data, jitter=[0, 0, 0, 0], grey=0, solarise=0, blur=0, cuda_graph="off")
    step, inputs, unmasked_count = trainer.step_runner, [], 0
    trainer.objective.terms["byol"].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].inputs))
    for step_index in range(2):
        run_steps(trainer, step_index, step_index + 1)
        masks, has_mask = inputs[-1]["global_mask"], inputs[-1]["has_mask"]
        dominant_channels = step.transform.render(step.pixels)[0]["global"].argmax(2)
        assert masks.dtype == torch.int64 and (masks == dominant_channels)[:, has_mask].float().mean() > 0.97
        assert (masks[:, ~has_mask] == IGNORE_INDEX).all()
        unmasked_count += int((~has_mask).sum())
    assert unmasked_count == 1
