"""A metric name refers to the same measurement in the report and on the terminal."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

import fastssl
from fastssl.evaluation.online import OnlineEvaluator
from fastssl.reports import feature_analysis, plots, report
from fastssl.runs.datasets import open_run_splits
from fastssl.runs.run_directory import RunDirectory
from fastssl.training.summary import log_run_summary
from support.browser import HtmlPage
from support.figures import capture_figures

pytestmark = pytest.mark.figures


@pytest.fixture(autouse=True)
def unrendered_images(monkeypatch):
    """Rasterising the figures takes most of a report's time, and test_report.py covers it."""
    monkeypatch.setattr(report, "_encode_data_url", lambda image: "")


@pytest.fixture
def run(finished_run):
    """A run whose sample scores differ from those of its full evaluation."""
    run = RunDirectory(shutil.copytree(finished_run, "run"))
    update_report_data(run, knn=31.0, start_knn=11.0, linear=41.0, start_linear=12.0)
    update_scores(run, knn=61.0, start_knn=21.0, linear=81.0, start_linear=22.0)
    return run


def update_report_data(run, **arrays):
    np.savez(run.report_data_path, **run.load_report_data() | arrays)


def update_scores(run, **scores):
    run.scores_path.write_text(json.dumps(json.loads(run.scores_path.read_text()) | scores))


def render_report(run, monkeypatch, *other_models):
    """Return the first table row by column title, and the axes of the curves."""
    figures = capture_figures(monkeypatch, "plot_training_curves")
    header, first_row = re.findall(r"<tr.*?(?=<tr)", fastssl.report(run.path, *other_models).read_text(), re.DOTALL)[:2]
    titles, cells = (
        [HtmlPage(cell).text.strip() for cell in re.split("<t[hd].*?>", row)[1:]] for row in (header, first_row)
    )
    return dict(zip(titles, cells, strict=True)), figures[0].axes


def get_curves(axes):
    return {line.get_label(): line.get_ydata().tolist() for axis in axes for line in axis.lines}


def test_curves_end_at_the_full_evaluation_scores_of_the_table(run, monkeypatch):
    row, axes = render_report(run, monkeypatch)
    curves = get_curves(axes)
    assert row["kNN"].startswith("61.0%") and row["Linear"].startswith("81.0%") and "Sample kNN" not in row
    assert (curves["knn"], curves["linear"]) == ([21, 61], [22, 81]) and "sample_knn" not in curves
    assert len({axis.get_title() for axis in axes}) == len(axes) and axes[0].get_gridspec().nrows == 1


def test_a_sample_curve_ends_at_the_sample_score_of_the_table(run, monkeypatch):
    metrics = run.read_metrics()
    metrics[5]["sample_knn"] = 25.0
    run.metrics_path.write_text("".join(f"{json.dumps(row)}\n" for row in metrics))
    row, axes = render_report(run, monkeypatch)
    assert row["kNN"].startswith("61.0%") and row["Sample kNN"].startswith("31.0%")
    assert (get_curves(axes)["knn"], get_curves(axes)["sample_knn"]) == ([21, 61], [11, 25, 31])


def test_a_comparison_with_an_unevaluated_run_has_columns_in_common(run, monkeypatch):
    other_run = shutil.copytree(run.path, "other", ignore=shutil.ignore_patterns("eval.json"))
    row, _ = render_report(run, monkeypatch, other_run)
    assert [row[title][:5] for title in ("kNN", "Sample kNN", "Sample linear")] == ["61.0%", "31.0%", "41.0%"]


def test_the_confusion_matrix_uses_the_full_evaluation(run, monkeypatch):
    update_report_data(run, predicted=(run.load_report_data()["true"] + 1) % 3)
    accuracies, plot_confusion = [], plots.plot_confusion_matrix

    def record_accuracy(targets, predictions, classes):
        accuracies.append(100 * np.mean(targets == predictions))
        return plot_confusion(targets, predictions, classes)

    monkeypatch.setattr(plots, "plot_confusion_matrix", record_accuracy)
    expected = fastssl.eval(run.path)["knn"]
    fastssl.report(run.path)
    assert accuracies == [pytest.approx(expected, abs=0.01)] and expected > 0


@pytest.mark.parametrize(
    ("knn", "linear", "expected"),
    [
        (75.0, 70.0, "linear accuracy (70.0%, from 80.0%)"),
        (70.0, 99.0, "kNN accuracy (70.0%, from 75.0%)"),
        (70.0, 70.0, "kNN accuracy (70.0%, from 75.0%) and linear accuracy (70.0%, from 80.0%)"),
        (74.98, 80.0, None),
    ],
)
def test_the_final_log_shows_both_scores_and_names_regressions(run, capsys, knn, linear, expected):
    update_scores(run, knn=knn, start_knn=75.0, linear=linear, start_linear=80.0)
    log_run_summary(run)
    output = capsys.readouterr().err
    assert re.search(rf"kNN {knn:.1f}% .* from 75.0% at the start\n  linear {linear:.1f}% .* from 80.0% at", output)
    assert f"below its initial weights in {expected}." in output if expected else "below" not in output


def test_the_report_names_regressions(run):
    update_scores(run, start_linear=90.0)
    assert "initial weights in linear accuracy (81.0%, from 90.0%)." in fastssl.report(run.path).read_text()


def test_without_a_full_evaluation_the_final_log_names_the_sample(run, capsys):
    run.scores_path.unlink()
    log_run_summary(run)
    output = capsys.readouterr().err
    assert "a sample: 24 held-out images (the given test split)" in output and "sample linear 41.0%" in output


def test_neighbor_precision_matches_scikit_learn(run):
    sample = OnlineEvaluator.from_dataset(*open_run_splits(run.load_spec()))
    labels = sample.train.labels
    features = torch.randn(len(labels), 3) + torch.eye(3)[labels]
    reference = NearestNeighbors(n_neighbors=feature_analysis.NEIGHBOR_COUNT, metric="cosine")
    _, indices = reference.fit(features).kneighbors()
    expected = pytest.approx(100 * np.mean(labels[indices] == labels[:, None]), abs=0.01)
    assert feature_analysis.compute_neighbor_precision(sample, features) == {"neighbor_precision": expected}
