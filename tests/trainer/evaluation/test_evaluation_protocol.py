import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score

import fastssl
from fastssl.evaluation import few_shot, protocol
from fastssl.evaluation.confidence_intervals import compute_wilson_interval
from fastssl.evaluation.probes import predict_calibrated, predict_knn, predict_lbfgs
from support.helpers import read_csv_rows
from support.images import encode_image, make_image_files, make_smooth_image, write_files


@pytest.mark.parametrize(("correct_count", "image_count"), [(3, 3), (0, 7), (170, 200)])
def test_the_interval_matches_scipy(correct_count, image_count):
    expected = binomtest(correct_count, image_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count / image_count, image_count) == pytest.approx(
        [100 * expected.low, 100 * expected.high], abs=0.01
    )


def test_imbalanced_classes_also_get_a_balanced_accuracy():
    targets, predictions = np.repeat([0, 1], [90, 10]), np.repeat([0, 1], [98, 2])
    scores = protocol.Predictions(targets, {"knn": predictions}).scores
    assert scores["knn"] == 92 and scores["balanced_knn"] == 100 * balanced_accuracy_score(targets, predictions)
    assert np.ptp(scores["balanced_knn_interval"]) > 2 * np.ptp(scores["knn_interval"])
    assert "balanced_knn" not in protocol.Predictions(np.arange(100) % 2, {"knn": predictions}).scores


@pytest.mark.parametrize("image_count", [12, 60])
def test_ridge_regression_matches_scikit_learn(image_count):
    support, queries, labels = torch.randn(image_count, 20), torch.randn(300, 20), torch.arange(image_count) % 3
    expected = Ridge(few_shot.RIDGE_PENALTY, fit_intercept=False).fit(support, np.eye(3)[labels]).predict(queries)
    assert few_shot.predict_ridge(support, labels, queries, 3).tolist() == expected.argmax(1).tolist()


def test_no_image_is_scored_by_a_probe_that_was_fitted_on_it():
    """Any probe can memorise these features, and none can generalise from them."""
    features, labels = torch.randn(120, 500), np.arange(120) % 4
    for probe in (predict_knn, predict_lbfgs, predict_calibrated):
        assert np.mean(protocol.LabeledFeatures(features, labels).cross_validate(probe).numpy() == labels) < 0.4
    result = few_shot.evaluate_few_shot(features, labels, 20)
    assert result.accuracies.mean() < 0.35 and result.effective_size == pytest.approx(4 * 10)


def test_more_shots_raise_the_accuracy_and_lower_its_variance():
    labels = np.arange(600) % 3
    features = 0.4 * torch.randn(3, 30)[labels] + torch.randn(600, 30)
    one, many = (
        few_shot.evaluate_few_shot(features[:300], labels[:300], k, (features[300:], labels[300:])) for k in (1, 30)
    )
    assert 0.36 < one.accuracies.mean() < many.accuracies.mean() - 0.15 and one.accuracies.std() > many.accuracies.std()


def test_five_images_per_class_are_all_scored_by_cross_validation(finished_run, tmp_path):
    scores = fastssl.eval(finished_run, write_files(tmp_path / "few", make_image_files(*"abcdef")), shots=2)
    assert (scores["images"], scores["cross_validated"]) == (30, True)
    assert scores["linear"] < 50 and np.ptp(scores["linear_interval"]) > 20 and scores["few_shot"] < 35
    explicit_split = write_files(tmp_path / "split", make_image_files("train/a", "train/b", "test/a", "test/b"))
    scores = fastssl.eval(finished_run, explicit_split)
    assert (scores["images"], scores["cross_validated"]) == (10, False)


def test_the_calibrated_probe_scores_the_classifier_of_predict(local_models, tmp_path):
    """The labels are random, so two different classifiers would disagree on many images."""
    files = {
        f"{'train' if seed < 30 else 'test'}/{'abc'[seed % 3]}/{seed}.png": encode_image(make_smooth_image(seed))
        for seed in range(130)
    }
    model, source = local_models["test_resnet"], write_files(tmp_path / "images", files)
    dataset = fastssl.prepare(source, out="prepared")
    with np.load(fastssl.embed(model, dataset.directory, "all.npz")) as arrays:
        is_train = np.char.startswith(arrays["names"], "train/")
        np.savez("train.npz", **{key: array[is_train] for key, array in arrays.items()})
    rows = read_csv_rows(fastssl.predict(model, "all.npz", "train.npz", out="predictions.csv").path)
    correct_count = sum(row["name"].startswith(f"test/{row['label']}/") for row in rows)
    scores = fastssl.eval(model, dataset.directory, probe="calibrated", precision="fp32")
    assert (scores["images"], scores["linear"]) == (100, correct_count)
