"""`Predictor`, which maps uint8 images to class probabilities, and its implementation for torch networks."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastssl.config.task_spec import TaskSpec
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.predictors.outlier_detector import OutlierDetector
from fastssl.inference.preprocessing import Preprocessing, Resizing
from fastssl.models.dense_features import add_stage_pooling, resize_feature_map
from fastssl.models.task_heads import ClassificationHead, StageNormalization
from fastssl.runs.model_metadata import ModelMetadata
from fastssl.runtime.cpu_scheduler import wait_for_time_slice
from fastssl_pipelines.views.renderer import Batch


class ImageOutput(NamedTuple):
    probabilities: np.ndarray  # float32 [K], or for segmentation [K, H, W]
    outlier_score: float = 0  # over 1 for an image that is unlike all the labelled ones


class Predictor(NamedTuple):
    task: TaskSpec
    metadata: ModelMetadata
    iter_outputs: Callable[[Iterable[np.ndarray]], Iterator[ImageOutput]]
    """Takes images [H, W, C], as `ImageSource` decodes them."""
    false_alarm_rate: float | None = None
    """That of the outlier scores. None if the model has no outlier detector, so that all of them are 0."""


class ClassifierNetwork(nn.Module):
    """Maps normalised images [N, C, S, S] to logits [N, K] and the features [N, D] for an outlier detector."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        stage_dims = head.stage_dims if isinstance(head, ClassificationHead) else None
        self.backbone, self.head = add_stage_pooling(backbone) if stage_dims else backbone, head
        self.normalization = StageNormalization(stage_dims) if stage_dims else nn.Identity()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(images).flatten(1)
        return self.head(features), self.normalization(features)


class _ConcatenatedOutputs(nn.Module):
    """Joins the outputs of `network`, so that `FeatureExtractor` averages all of them over an image's windows."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self.network(images), 1)


class _SegmentationExtractor(FeatureExtractor):
    """Its `backbone` returns mask logits, and `extract_images` yields the probabilities of each batch."""

    def extract_batch(self, batch: Batch) -> Iterator[Tensor]:  # type: ignore[override]
        wait_for_time_slice()
        window_counts, chunks = self.transform(batch, self.batch_size)
        with self._use_inference_mode():
            logits = torch.cat([self.backbone(windows).float() for windows in chunks])
        images = zip(logits.split(window_counts.tolist()), batch.descriptors.tolist(), strict=True)
        for windows, (_, height, width) in images:
            image_logits = torch.cat(list(windows), 1 if height > width else 2)
            yield resize_feature_map(image_logits[None], (height, width))[0].softmax(0)


def create_torch_predictor(
    task: TaskSpec,
    metadata: ModelMetadata,
    network: nn.Module,
    detector: OutlierDetector | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Predictor:
    """`network` has the outputs of a `ClassifierNetwork`, or returns mask logits. It is copied to `device`."""
    assert metadata.size
    resizing = metadata.resizing and Resizing(*metadata.resizing)
    preprocessing = Preprocessing(metadata.size, metadata.mean, metadata.std, resizing)
    extractor: FeatureExtractor
    if task.is_segmentation:
        extractor = _SegmentationExtractor(network, preprocessing, device, dtype)
    else:
        extractor = FeatureExtractor(_ConcatenatedOutputs(network), preprocessing, device, dtype)

    def iter_outputs(images: Iterable[np.ndarray]) -> Iterator[ImageOutput]:
        for outputs in extractor.extract_images(images):
            if task.is_segmentation:
                yield from (ImageOutput(probabilities.cpu().numpy()) for probabilities in outputs)
                continue
            logits, features = outputs.cpu().tensor_split([len(task.class_names)], 1)
            probabilities = logits.sigmoid() if task.kind == "multi_label" else logits.softmax(1)
            scores = detector.compute_scores(features) if detector else np.zeros(len(logits))
            yield from map(ImageOutput, probabilities.numpy(), scores.tolist())

    return Predictor(task, metadata, iter_outputs, detector.false_alarm_rate if detector else None)
