import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchmetrics.classification import MulticlassJaccardIndex

import fastssl
from fastssl import UsageError, cli
from fastssl.evaluation.segmentation_protocol import SegmentationTask, fit_subset_probe
from fastssl.evaluation.shared_pass import SharedPassExtractor
from fastssl.inference.encoders import load_encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl.training import finalization, weight_interpolation
from fastssl_pipelines.storage.splits import Splits
from support.helpers import load_run_weights
from support.images import encode_image, write_files


def make_files(directory, image_count, mask_count=None, seed=0):
    """Return noisy images with a red (class 1) or green (class 2) square, and masks whose first row is ignored."""
    rng, files = np.random.default_rng(seed), {}
    for index in range(image_count):
        mask, (top, left) = np.zeros((16, 16), np.uint8), rng.integers(0, 8, 2)
        mask[top : top + 8, left : left + 8] = 1 + index % 2
        pixels = rng.integers(0, 100, (16, 16, 3), np.uint8) + np.uint8([[0, 0, 0], [150, 0, 0], [0, 150, 0]])[mask]
        mask[0] = 255
        name = f"{directory.format(label='ab'[index % 2])}/{seed}{index:03}"
        files[f"{name}.png"] = encode_image(Image.fromarray(pixels))
        if mask_count is None or index < mask_count:
            files[f"{name}_mask.png"] = encode_image(Image.fromarray(mask))
    return files


def prepare_files(files, directory=Path()):
    return fastssl.prepare(write_files(directory / "source", files), out=directory / "prepared")


def make_color_module():
    """Return a backbone whose feature map is the image."""
    return nn.Sequential(nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class ModuleWithoutFeatureMap(nn.Module):
    def forward(self, images):
        return images.mean((2, 3))


@pytest.fixture(scope="module")
def unlabeled_dataset(tmp_path_factory):
    return prepare_files(make_files("train", 24) | make_files("test", 8, seed=1), tmp_path_factory.mktemp("masks"))


@pytest.fixture(scope="module")
def labeled_dataset(tmp_path_factory):
    files = make_files("train/{label}", 60, 30) | make_files("test/{label}", 12, 7, seed=1)
    return prepare_files(files, tmp_path_factory.mktemp("labels"))


def test_eval_without_labels_matches_torchmetrics(unlabeled_dataset, local_models):
    model, (train, test) = local_models["test_resnet"], Splits.from_dataset(unlabeled_dataset, 0)
    extract = FeatureExtractor.from_encoder(load_encoder(model, size=96), torch.device("cpu"), "fp32").iter_feature_maps
    probe, oracle = fit_subset_probe(extract, train, 3), MulticlassJaccardIndex(3, "none", ignore_index=255)
    for index, feature_map in zip(test.indices, extract(test), strict=True):
        masks = probe.predict_mask(feature_map, (16, 16)), test.reader.read_mask(index)
        oracle.update(*(torch.tensor(mask[None]).long() for mask in masks))
    scores = fastssl.eval(model, unlabeled_dataset.directory, "cpu", "fp32", size=96)
    assert list(scores["class_iou"].values()) == pytest.approx((100 * oracle.compute()).tolist(), abs=0.006)
    assert scores["miou"] == pytest.approx(100 * oracle.compute().mean().item(), abs=0.006)
    assert scores["miou_interval"][0] < scores["miou"] < scores["miou_interval"][1] and "knn" not in scores
    assert [scores[f"miou_{key}"] for key in ("masks", "draws", "images", "protocol")] == [24, 1, 8, "test"]


def test_shots_count_masks_and_labels(labeled_dataset):
    scores = fastssl.eval(make_color_module(), labeled_dataset.directory, shots=2)
    assert scores["miou"] > 99 and scores["few_shot"] == scores["linear"] == 100
    assert [scores[key] for key in ("images", "miou_images", "miou_masks", "miou_draws")] == [12, 7, 2, 5]


def test_more_shots_than_masks_are_rejected(unlabeled_dataset):
    with pytest.raises(UsageError, match=r"--shots is 25, .* for the masks, at most 24"):
        fastssl.eval(make_color_module(), unlabeled_dataset.directory, shots=25)


def test_a_model_without_a_feature_map_has_only_accuracies(labeled_dataset, unlabeled_dataset, capsys):
    scores = fastssl.eval(ModuleWithoutFeatureMap(), labeled_dataset.directory)
    assert scores["linear"] == 100 and not any("miou" in key for key in scores)
    assert capsys.readouterr().err.count("has no feature map") == 1
    with pytest.raises(UsageError, match=r"has no feature map.*has no labels"):
        fastssl.eval(ModuleWithoutFeatureMap(), unlabeled_dataset.directory)


@pytest.mark.parametrize(("train_count", "test_count"), [(6, 0), (0, 6)])
def test_masks_of_one_split_are_cross_validated(train_count, test_count, capsys):
    files = make_files("train", 8, train_count) | make_files("test", 8, test_count, seed=1)
    scores = fastssl.eval(make_color_module(), write_files(Path("source"), files), masks="*_mask.png")
    assert scores["miou"] > 99 and (scores["miou_images"], scores["miou_protocol"]) == (6, "cross-validation")
    assert "mIoU is cross-validated on 6 masks" in capsys.readouterr().err


def test_one_mask_is_rejected():
    with pytest.raises(UsageError, match="masks in fewer than 2 groups"):
        fastssl.eval(make_color_module(), write_files(Path("source"), make_files("train", 4, 1)), masks="*_mask.png")


@pytest.mark.parametrize("shots", [None, 3, 24])
def test_no_probe_is_scored_on_a_group_that_it_was_fitted_to(unlabeled_dataset, shots):
    train, test = splits = Splits.from_dataset(unlabeled_dataset, 0)
    train.reader.fields["group"], test.reader.fields["group"] = np.arange(24) // 3, np.arange(8) + 6
    tasks = [
        SegmentationTask.from_splits(unlabeled_dataset.manifest, splits, shots),
        SegmentationTask.from_subset(unlabeled_dataset.manifest, train, shots),
    ]
    assert [task.get_metadata()["miou_leaked_images"] for task in tasks] == [2, 0]
    for task in tasks:
        for draw, is_scored in zip(task.draws, task.is_scored, strict=True):
            assert is_scored.any() and not np.isin(task.test.group_ids[is_scored], draw // 3).any()


@pytest.mark.parametrize("model_name", ["test_resnet", "test_vit"])  # the former crops its input
def test_shared_passes_give_the_same_features(labeled_dataset, local_models, model_name):
    extractor = FeatureExtractor.from_encoder(load_encoder(local_models[model_name]), torch.device("cpu"), "fp32")
    shared, splits = SharedPassExtractor(extractor), Splits.from_dataset(labeled_dataset, 0)
    list(shared.iter_feature_maps(splits.evaluation.select_masked()))
    for subset in (splits.evaluation, splits.evaluation.select_masked(), splits.train.select_first(12)):
        torch.testing.assert_close(shared.extract_features(subset), extractor(subset), atol=1e-4, rtol=1e-4)


def test_a_run_ends_with_the_miou_that_eval_gives(tiny_without_rotation, unlabeled_dataset, capsys):
    options = {"data": unlabeled_dataset.directory, "max_steps": 2, "validation": 5}
    run = fastssl.train(**tiny_without_rotation | options)
    scores, log = json.loads((run / "eval.json").read_text()), capsys.readouterr().err
    assert f"mIoU {scores['miou']:.1f}%" in log and f"from {scores['start_miou']:.1f}% at the start" in log
    assert scores == fastssl.eval(run, precision="fp32", device="cpu")
    cli.main(["eval", str(run), "--shots", "3"])
    output = capsys.readouterr().out
    assert "5 held-out images (the --validation holdout), with 5 probes, each fitted to 3 masks" in output
    assert output.count("initial weights  ") == 1 and "IoU by class" in output


@pytest.mark.slow
def test_a_short_run_prints_the_miou_of_a_sample(tiny_without_rotation, unlabeled_dataset, monkeypatch, capsys):
    monkeypatch.setitem(finalization.MAX_EVALUATION_FLOPS, "cpu", 1)
    fastssl.train(**tiny_without_rotation | {"data": unlabeled_dataset.directory, "max_steps": 1})
    log = capsys.readouterr().err
    assert "sample mIoU" in log and "Next: fastssl eval" in log


@pytest.mark.slow
def test_blend_discards_training_that_lowers_miou(tiny, finished_run, unlabeled_dataset, capsys):
    options = {"optimiser": "sgd", "lr": 1, "weight_decay": 1, "backbone_rate": 1, "layer_decay": 1, "size": 32}
    run = fastssl.train(**tiny | {"data": unlabeled_dataset.directory}, init=finished_run, blend=[0, 1], **options)
    log = capsys.readouterr().err
    assert "10-mask mIoU among 24 training images" in log and "nearest neighbours" not in log
    assert torch.equal(load_run_weights(run)["0.0.weight"], load_run_weights(finished_run)["0.0.weight"])


@pytest.mark.parametrize(
    ("mious", "accuracies", "expected"),
    [
        ([60, 59.8, 57], [0.7, 0.75, 0.9], 0.5),  # accuracy does not compensate for an mIoU below the initial one
        ([60, 62, 63], [0.7, 0.8, 0.75], 0.5),
        ([60, 62, 66], [0.7, 0.8, 0.79], 1),
        ([60, 58, 57], [0.7, 0.8, 0.9], 0),
    ],
)
def test_blend_combines_miou_and_accuracy(make_trainer, labeled_dataset, monkeypatch, mious, accuracies, expected):
    trainer = make_trainer(data=str(labeled_dataset.directory))
    interpolator = weight_interpolation.WeightInterpolator(trainer, trainer.backbone.state_dict())
    miou_iterator, accuracy_iterator = iter(mious), iter(accuracies)
    evaluate_few_shot = weight_interpolation.evaluate_few_shot

    def get_miou(task, extract):
        assert task.train.split == task.test.split == "train"
        return {"miou": next(miou_iterator)}

    def get_accuracy(*args, **kwargs):
        return evaluate_few_shot(*args, **kwargs)._replace(accuracies=np.array([next(accuracy_iterator)]))

    monkeypatch.setattr(SegmentationTask, "compute_scores", get_miou)
    monkeypatch.setattr(weight_interpolation, "evaluate_few_shot", get_accuracy)
    assert weight_interpolation._filter_by_scores(interpolator, [0, 0.5, 1]) == [expected]


@pytest.mark.parametrize("freeze_norms", [False, True])
def test_blend_recalibrates_only_unfrozen_norms(make_trainer, finished_run, freeze_norms):
    trainer = make_trainer(init=str(finished_run), freeze_norms=freeze_norms)
    initial_weights = load_run_weights(finished_run)
    initial_weights["0.0.weight"] = 2 * initial_weights["0.0.weight"]
    blended = weight_interpolation.WeightInterpolator(trainer, initial_weights).load_fraction(0.5).backbone.state_dict()
    name = min(name for name in blended if name.endswith("running_var"))
    assert torch.equal(blended[name], initial_weights[name]) == freeze_norms
