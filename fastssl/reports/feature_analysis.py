"""Compute the report's data from a backbone's features of a sample: scores, nearest neighbours and t-SNE."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastssl.config.model_names import is_run_path
from fastssl.evaluation.confidence_intervals import to_percent
from fastssl.evaluation.online import MAX_IMAGE_COUNT, OnlineEvaluator
from fastssl.inference.encoders import load_encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.neighbors import find_neighbors
from fastssl.reports.dense_analysis import analyze_feature_maps
from fastssl.runs.datasets import open_evaluation_splits
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.scores import get_protocol
from fastssl.runtime import hardware
from fastssl_pipelines.loaders.builtin import MmapLoader
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.splits import Subset
from fastssl_pipelines.views.renderer import Renderer

TSNE_MAX_IMAGES = 600
TSNE_PERPLEXITY = 20
TSNE_ITERATIONS = 400
TSNE_THUMBNAIL_SIZE = 32
QUERY_COUNT = 8
NEIGHBOR_COUNT = 7
NEIGHBOR_THUMBNAIL_SIZE = 64
MAX_PRECISION_QUERIES = 1000


def _compute_tsne(features: Tensor) -> np.ndarray:
    from sklearn.manifold import TSNE

    points = F.normalize(features - features.mean(0)).nan_to_num().numpy()
    if len(points) < 3:
        return np.eye(len(points), 2)
    perplexity = min(TSNE_PERPLEXITY, (len(points) - 1) / 3)
    init = "pca" if points.any() and points.shape[1] > 1 else "random"  # PCA is undefined for collapsed features
    return TSNE(perplexity=perplexity, max_iter=TSNE_ITERATIONS, init=init, random_state=0).fit_transform(points)


def _render_thumbnails(subset: Subset, rows: np.ndarray, size: int) -> np.ndarray:
    """Return the centre crops of `rows` of `subset`, as uint8 [*rows.shape, size, size, 3]."""
    cpu = torch.device("cpu")
    batch = MmapLoader(subset.reader, cpu).load_batch(subset.indices[rows.ravel()])
    renderer = Renderer(size, [0] * 3, [1 / 255] * 3, cpu)
    crops = renderer.render_center_crops(batch.select_rgb_channels(subset.reader.channel_count))
    return crops.round().to(torch.uint8).movedim(1, -1).unflatten(0, rows.shape).numpy()


def _find_neighbor_rows(features: Tensor, query_count: int) -> np.ndarray:
    """Return the index of each of the first `query_count` rows, followed by those of its neighbours: [Q, 1 + k]."""
    indices = find_neighbors(F.normalize(features.cpu()), NEIGHBOR_COUNT, query_count=query_count).indices.numpy()
    return np.column_stack([np.arange(len(indices)), indices])


def compute_neighbor_precision(evaluator: OnlineEvaluator, features: Tensor) -> dict[str, float]:
    """Return the percentage of nearest neighbours that have their query's class, or nothing without labels."""
    if evaluator.split is None:
        return {}
    labels = evaluator.train.labels[_find_neighbor_rows(features, MAX_PRECISION_QUERIES)]
    return {"neighbor_precision": to_percent(np.mean(labels[:, 1:] == labels[:, :1]))}


def analyze_features(dataset: PreparedDataset, sample: OnlineEvaluator, extractor: FeatureExtractor) -> dict[str, Any]:
    """Return the arrays of findings.npz that describe one backbone on `sample`."""
    features, predictions, metrics = sample.evaluate(extractor, "lbfgs")
    subset, names = sample.train, dataset.read_sample_names(sample.train.split, sample.train.indices)
    neighbor_rows, tsne_rows = _find_neighbor_rows(features, QUERY_COUNT), np.arange(len(features))[:TSNE_MAX_IMAGES]
    thumbnail_size = min(NEIGHBOR_THUMBNAIL_SIZE, dataset.manifest.stored_shorter_edge)
    arrays: dict[str, Any] = {
        "sample": len(features),
        "classes": dataset.manifest.classes,
        "neighbours": _render_thumbnails(subset, neighbor_rows, thumbnail_size),
        "neighbour_names": [[names[index] for index in row] for row in neighbor_rows],
        "map": _compute_tsne(features[tsne_rows].cpu()),
        "map_images": _render_thumbnails(subset, tsne_rows, TSNE_THUMBNAIL_SIZE),
        "map_labels": subset.labels[tsne_rows],
    }
    if predictions and (split := sample.split):
        protocol = get_protocol(dataset.manifest, split.test.split, split.is_cross_validated)
        arrays |= {"true": predictions.targets, "predicted": predictions.by_probe["knn"], "protocol": protocol}
    return arrays | metrics | compute_neighbor_precision(sample, features)


def analyze_pretrained_model(
    model: str, compared_models: Sequence[str | Path], data: Any, read_options: ReadOptions, size: int | None
) -> dict[str, Any]:
    """Analyse `model` on `data`, or by default on the sample of the first run among `compared_models`."""
    dataset, splits = open_evaluation_splits(compared_models, data, read_options, size)
    runs = [RunDirectory(name) for name in compared_models if is_run_path(name) and data is None]
    train_count = int(runs[0].load_report_data().get("sample", 0)) if runs else 0
    image_count = math.ceil(train_count * 5 / 4) or MAX_IMAGE_COUNT  # the training images are 80% of a sample
    evaluator = OnlineEvaluator.from_dataset(dataset, splits, image_count, not (runs and runs[0].load_spec().task))
    device = hardware.resolve_device("auto")
    hardware.configure_device(device)
    extractor = FeatureExtractor.from_encoder(load_encoder(model, size=size), device)
    dense_arrays = analyze_feature_maps(dataset.manifest, splits, {"": extractor})
    return analyze_features(dataset, evaluator, extractor) | dense_arrays
