"""Measures the quality of `select`, `predict` and `similar` on directories of labelled images.

Each dataset is halved by a hash of the image names. The constants of `select` and `predict` were tuned on one half of
NEU and TrashNet, and this script scores the other half. Images whose labels the classifier received are not scored.
"""

import argparse
import csv
import shutil
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastssl
from fastssl.config.schema import Precision
from fastssl.curation.selection import select_representatives
from fastssl.evaluation.probes import find_label_issues, fit_classifier
from fastssl.runtime import hardware
from timing import Row, format_record

LABEL_COUNT = 30
TRIAL_COUNT = 20
POOL_FRACTION = 0.8  # `select` has no seed, so each trial passes it a different subset
LARGE_LABEL_COUNT = 400
FLIPPED_FRACTION = 0.05
DUPLICATE_COUNT = 300
CALIBRATION_BINS = 10


def score_fastssl(vectors: np.ndarray, labels: np.ndarray, train_indices: np.ndarray) -> dict[str, float]:
    """Fit on `train_indices`, and score on the other images. Accuracies are in percent."""
    classes, class_ids = np.unique(labels[train_indices], return_inverse=True)
    classifier, out_of_fold_probabilities = fit_classifier(
        torch.from_numpy(vectors[train_indices]), torch.from_numpy(class_ids), len(classes)
    )
    confidences, predictions = classifier(torch.from_numpy(np.delete(vectors, train_indices, 0))).softmax(1).max(1)
    is_correct = classes[predictions] == np.delete(labels, train_indices)
    bins = (confidences.numpy() * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    return {
        "accuracy": 100 * is_correct.mean(),
        "calibration_error": np.abs(np.bincount(bins, confidences.numpy() - is_correct)).sum() / len(is_correct),
        "cross_validated": 100 * np.mean(out_of_fold_probabilities.argmax(1).numpy() == class_ids),
    }


def score_sklearn(vectors: np.ndarray, labels: np.ndarray, train_indices: np.ndarray) -> dict[str, float]:
    """Score with and without standardisation. Folds are stratified only if every class has five samples."""
    folds = 5 if np.unique(labels[train_indices], return_counts=True)[1].min() >= 5 else KFold(5)
    scores = {}
    for name, scalers in {"sklearn": [], "sklearn_standardised": [StandardScaler()]}.items():
        with warnings.catch_warnings(action="ignore"):
            model = make_pipeline(*scalers, LogisticRegressionCV(cv=folds)).fit(
                vectors[train_indices], labels[train_indices]
            )
        scores[name] = 100 * model.score(np.delete(vectors, train_indices, 0), np.delete(labels, train_indices))
    return scores


def average_trials(trials: list[dict[str, float]]) -> Row:
    standard_error = np.std([trial["accuracy"] for trial in trials], ddof=1) / len(trials) ** 0.5
    averaged = {key: round(float(np.mean([trial[key] for trial in trials])), 3) for key in trials[0]}
    return averaged | {"standard_error": round(float(standard_error), 2)}


def evaluate_label_issues(vectors: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Row:
    classes, class_ids = np.unique(labels, return_inverse=True)
    flipped = rng.choice(len(labels), round(FLIPPED_FRACTION * len(labels)), replace=False)
    class_ids[flipped] = (class_ids[flipped] + rng.integers(1, len(classes), len(flipped))) % len(classes)
    _, out_of_fold_probabilities = fit_classifier(torch.from_numpy(vectors), torch.from_numpy(class_ids), len(classes))
    issues = find_label_issues(torch.from_numpy(class_ids), out_of_fold_probabilities)
    return {"flipped": len(flipped), "listed": len(issues), "found": len(np.intersect1d(issues, flipped))}


def evaluate_labeling(vectors: np.ndarray, labels: np.ndarray) -> dict[str, Row]:
    rng = np.random.default_rng(0)
    pools = [rng.permutation(len(labels))[: round(POOL_FRACTION * len(labels))] for _ in range(TRIAL_COUNT)]
    strategies = {
        f"{LABEL_COUNT} selected": [
            np.array(select_representatives(vectors, pool, vectors[:0], LABEL_COUNT)) for pool in pools
        ],
        f"{LABEL_COUNT} random": [pool[:LABEL_COUNT] for pool in pools],
        f"{2 * LABEL_COUNT} random": [pool[: 2 * LABEL_COUNT] for pool in pools],
        f"{LARGE_LABEL_COUNT} random": [pool[:LARGE_LABEL_COUNT] for pool in pools[: TRIAL_COUNT // 4]],
    }
    rows = {
        strategy: average_trials(
            [
                score_fastssl(vectors, labels, train_indices) | score_sklearn(vectors, labels, train_indices)
                for train_indices in trials
            ]
        )
        for strategy, trials in strategies.items()
    }
    return rows | {"wrong labels": evaluate_label_issues(vectors, labels, rng)}


def evaluate_duplicate_search(model: str, source: Path, names: np.ndarray, precision: Precision) -> Row:
    """Add JPEG copies at 30% to 80% scale and quality 30 to 80, and search for them in the whole dataset."""
    rng = np.random.default_rng(0)
    originals = rng.choice(names, DUPLICATE_COUNT, replace=False)
    pairs = [(name, f"planted/{index}.jpg") for index, name in enumerate(originals)]
    row = {"copies": DUPLICATE_COUNT}
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = shutil.copytree(source, Path(temp_directory, "set"))
        (directory / "planted").mkdir()
        for original, copy in pairs:
            image = Image.open(directory / original)
            width, height = (np.array(image.size) * rng.uniform(0.3, 0.8)).round().astype(int)
            image.resize((width, height)).save(directory / copy, quality=int(rng.integers(30, 81)))
        embeddings = fastssl.embed(model, directory, f"{temp_directory}/set.npz", precision=precision)
        for suffix, query_source in {"": directory, "_by_embeddings_alone": embeddings}.items():
            with fastssl.similar(
                model, query_source, f"{temp_directory}/pairs.csv", count=1, precision=precision
            ).open() as file:
                nearest = {line["name"]: line["other"] for line in csv.DictReader(file)}
            row[f"first_for_the_original{suffix}"] = sum(nearest[original] == copy for original, copy in pairs)
            row[f"first_for_the_copy{suffix}"] = sum(nearest[copy] == original for original, copy in pairs)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+", help="directories with a subdirectory for each class")
    parser.add_argument("--models", nargs="+", default=["dinov2", "resnet18.a1_in1k"])
    parser.add_argument("--copies-in", type=Path, nargs="*", default=[], help="the sources to add near-duplicates to")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--json", type=Path, default=Path("answers.json"))
    args = parser.parse_args()
    rows: list[Row] = []
    for model in args.models:
        for source in args.sources:
            with tempfile.TemporaryDirectory() as temp_directory:
                arrays = dict(
                    np.load(fastssl.embed(model, source, f"{temp_directory}/all.npz", precision=args.precision))
                )
            is_scored = np.array([zlib.crc32(name.encode()) % 2 == 1 for name in arrays["names"]])
            results = evaluate_labeling(arrays["embeddings"][is_scored], arrays["labels"][is_scored])
            if source in args.copies_in:
                results["planted copies"] = evaluate_duplicate_search(model, source, arrays["names"], args.precision)
            for case, result in results.items():
                rows.append({"model": model, "data": source.name, "case": case} | result)
                print(rows[-1], flush=True)
    environment = hardware.describe_environment(hardware.resolve_device("auto"))
    args.json.write_text(format_record({"environment": environment, "precision": args.precision, "rows": rows}))


if __name__ == "__main__":
    main()
