"""Scores the head of a supervised run: by accuracy, by macro-averaged F1 for multi-label tasks, or by mIoU."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.config.task_spec import TaskSpec
from fastssl.evaluation import segmentation
from fastssl.evaluation.confidence_intervals import compute_effective_size, compute_wilson_interval, to_percent
from fastssl.evaluation.segmentation_protocol import MAX_SCORED_MASK_COUNT, summarize_overlaps
from fastssl.inference.encoders import load_initial_encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.task_model import load_head, load_task_model
from fastssl.models.dense_features import BackboneOutput, add_stage_pooling
from fastssl.models.task_heads import TaskNetwork
from fastssl.runs.datasets import DatasetSplits
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.scores import Scores, get_protocol
from fastssl.runs.task_data import encode_targets, select_annotated
from fastssl_pipelines.storage.dataset import Manifest
from fastssl_pipelines.storage.masks import IGNORE_INDEX
from fastssl_pipelines.storage.splits import Splits, Subset
from fastssl_pipelines.utils.list_cells import decode_label_sets

METRIC_NAMES = {"classification": "accuracy", "multi_label": "macro F1", "segmentation": "mIoU"}
MAX_SCORED_LABEL_COUNT = 10_000


class _LogitMapExtractor(FeatureExtractor):
    """Its backbone is a segmenter, whose logits [K, S, S] take the role of the feature map."""

    def _run_dense_backbone(self, images: Tensor) -> BackboneOutput:
        with self._use_inference_mode():
            logits = self.backbone(images).float()
        return BackboneOutput(logits[..., 0, 0], logits)


def extract_head_inputs(extractor: FeatureExtractor, images: Subset, description: str | None = None) -> Tensor:
    """Return the features [N, D] that a `ClassificationHead` on `extractor.backbone` reads."""
    network, preprocessing = add_stage_pooling(extractor.backbone), extractor.transform.preprocessing
    return FeatureExtractor(network, preprocessing, extractor.device, extractor.dtype)(images, description)


def iter_predicted_masks(extractor: FeatureExtractor, head: nn.Module, images: Subset) -> Iterator[np.ndarray]:
    """Yield the uint8 class indices [H, W] of each image, at its stored size."""
    network, preprocessing = TaskNetwork(extractor.backbone, head), extractor.transform.preprocessing
    logit_maps = _LogitMapExtractor(network, preprocessing, extractor.device, extractor.dtype).iter_feature_maps(images)
    for record, logits in zip(images.reader.get_records(images.indices), logit_maps, strict=True):
        logits = F.interpolate(logits[None], (int(record["height"]), int(record["width"])), mode="bilinear")[0]
        yield logits.max(0).indices.byte().cpu().numpy()


def _count_mask_overlaps(
    task: TaskSpec, manifest: Manifest, images: Subset, predictions: Iterator[np.ndarray]
) -> tuple[list[str], np.ndarray]:
    """Return the classes of `task` and then any others of `manifest`, and their overlaps [N, 2, classes]."""
    names = list(dict.fromkeys([*task.class_names, *manifest.mask_classes]))
    class_indices = np.full(256, IGNORE_INDEX, np.uint8)
    class_indices[: len(manifest.mask_classes)] = list(map(names.index, manifest.mask_classes))
    matrices = (
        segmentation.compute_confusion_matrix(class_indices[images.reader.read_mask(index)], predicted, len(names))
        for index, predicted in zip(images.indices, predictions, strict=True)
    )
    return names, np.array(list(map(segmentation.count_overlaps, matrices)))


def score_head(
    task: TaskSpec, extractor: FeatureExtractor, head: nn.Module, manifest: Manifest, images: Subset
) -> Scores:
    """Return the `score` and its `interval` in percent, and except for accuracy also the score `by_class`."""
    if task.is_segmentation:
        names, overlaps = _count_mask_overlaps(task, manifest, images, iter_predicted_masks(extractor, head, images))
    else:
        with torch.no_grad():
            logits = copy.deepcopy(head).to(extractor.device)(extract_head_inputs(extractor, images)).cpu().numpy()
        targets = encode_targets(task, manifest, images.labels)
        if task.kind == "classification":
            accuracy = np.mean(logits.argmax(1) == targets)
            interval = compute_wilson_interval(accuracy, compute_effective_size(images.labels, images.group_ids))
            return {"score": to_percent(accuracy), "interval": interval}
        # F1 is a ratio of sums over images, as IoU is.
        names, overlaps = list(task.class_names), np.stack([2 * targets * (logits > 0), targets + (logits > 0)], 1)
    if not overlaps.any():
        return {"score": 0.0, "interval": [0.0, 100.0], "by_class": {}}
    score, interval = summarize_overlaps(
        overlaps[None], images.indices if images.group_ids is None else images.group_ids
    )
    class_scores = zip(names, segmentation.compute_class_iou(overlaps.sum(0)).tolist(), strict=True)
    by_class = {name: to_percent(value) for name, value in class_scores if value is not None}
    return {"score": score, "interval": interval, "by_class": by_class}


def select_test_images(task: TaskSpec, splits: Splits) -> Subset:
    """Return the annotated evaluation images that are unrelated to every training image."""
    test = select_annotated(task, splits.evaluation)
    if test.group_ids is not None and splits.train.group_ids is not None:
        test = test.select_by_mask(~np.isin(test.group_ids, splits.train.group_ids))
    return test.select_first(MAX_SCORED_MASK_COUNT if task.is_segmentation else MAX_SCORED_LABEL_COUNT)


def _list_class_names(task: TaskSpec, manifest: Manifest) -> set[str]:
    if task.is_segmentation:
        return set(manifest.mask_classes)
    label_sets = decode_label_sets(manifest.classes) if task.kind == "multi_label" else None
    return set().union(*label_sets) if label_sets else set(manifest.classes)


def evaluate_task(
    run: RunDirectory, images: DatasetSplits, device: torch.device, dtype: torch.dtype, module: nn.Module | None = None
) -> Scores:
    """Score a finished run's head and its initial linear probe. Returns {} if no test image has their classes."""
    task, encoder, network = load_task_model(run.path, module)
    manifest, test = images.dataset.manifest, select_test_images(task, images.splits)
    if not len(test.indices) or _list_class_names(task, manifest).isdisjoint(task.class_names):
        return {}
    initial_encoder = load_initial_encoder(run, module)
    models = {
        "finetuned": (encoder.backbone, network.head),
        "frozen_probe": (initial_encoder.backbone, load_head(run, initial_encoder.backbone, run.probe_weights_path)),
    }
    scores = {
        name: score_head(task, FeatureExtractor(backbone, encoder.preprocessing, device, dtype), head, manifest, test)
        for name, (backbone, head) in models.items()
    }
    protocol = get_protocol(manifest, test.split, is_cross_validated=False)
    return {"metric": METRIC_NAMES[task.kind], "images": len(test.indices), "protocol": protocol, **scores}
