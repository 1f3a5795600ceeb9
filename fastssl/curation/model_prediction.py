"""`fastssl predict` without labelled images: runs a fine-tuned run, or a saved classifier or segmenter."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fastssl.config.schema import Device, InferencePrecision
from fastssl.curation.mask_directory import MaskDirectory
from fastssl.curation.mask_prediction import write_masks
from fastssl.curation.outputs import CsvWriter, Gallery, build_class_sections, describe_outliers, write_predictions
from fastssl.inference.embedding_set import Embeddings, is_embedding_file
from fastssl.inference.image_source import ImageSource
from fastssl.inference.predictors.loading import is_onnx_file, load_predictor
from fastssl.inference.predictors.predictor import ImageOutput, Predictor
from fastssl.runtime import hardware
from fastssl.runtime.cpu_scheduler import enable_cpu_time_slicing
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.utils.errors import UsageError

LABEL_SEPARATOR = "|"
NO_DETECTOR_MESSAGE = "is_outlier is empty, since the model had too few held-out images to calibrate it."


class ModelOutput(NamedTuple):
    path: Path
    counts: dict[str, int]  # of the images with each label, or the pixels of each class
    description: str
    outlier_count: int | None = None
    false_alarm_rate: float | None = None


def _classify_images(
    predictor: Predictor, image_source: ImageSource, writer: CsvWriter, gallery: Gallery | None
) -> ModelOutput:
    names: list[str] = []

    def iter_images() -> Iterator[np.ndarray]:
        for sample, pixels in image_source.decode_images():
            names.append(sample.name)
            yield pixels

    classes, counts = np.array(predictor.task.class_names, object), np.zeros(len(predictor.task.class_names), int)
    labels, confidences, top_class_ids, outlier_scores = [], [], [], []
    for probabilities, outlier_score in predictor.iter_outputs(iter_images()):
        outlier_scores.append(outlier_score)
        if predictor.task.kind == "multi_label":
            class_ids = np.flatnonzero(probabilities > 0.5)
            confidences.append(np.maximum(probabilities, 1 - probabilities).min())  # of the least certain class
        else:
            class_ids = probabilities.argmax(keepdims=True)
            confidences.append(probabilities.max())
        counts[class_ids] += 1
        labels.append(LABEL_SEPARATOR.join(classes[class_ids]))
        top_class_ids.append(probabilities.argmax() if len(class_ids) else -1)
    is_outlier, rate = np.array(outlier_scores) > 1, predictor.false_alarm_rate
    write_predictions(writer, names, labels, np.array(confidences), is_outlier if rate else None)
    outlier_count = int(is_outlier.sum())
    outliers = describe_outliers(outlier_count, rate) if rate else NO_DETECTOR_MESSAGE
    description = f"Classified {len(names):,} images. {outliers}"
    if gallery:
        images = Embeddings(names, labels, [], [], [], np.empty(0), image_source=image_source)
        gallery.write(
            description, build_class_sections(images, list(classes), np.array(top_class_ids), np.array(confidences))
        )
    class_counts = dict(zip(classes, counts.tolist(), strict=True))
    return ModelOutput(writer.path, class_counts, description, outlier_count if rate else None, rate)


def _segment_images(predictor: Predictor, image_source: ImageSource, directory: MaskDirectory) -> ModelOutput:
    image_count, pixel_counts = write_masks(predictor, image_source, directory)
    counts = dict(zip(predictor.task.class_names, pixel_counts.tolist(), strict=True))
    return ModelOutput(
        directory.path, counts, f"Segmented {image_count:,} images into masks/ and overlays/. The counts are of pixels."
    )


def _check_finite(predictor: Predictor, model: str | Path) -> Predictor:
    """Return a predictor that raises UsageError instead of yielding NaN, whose argmax would be the first class."""

    def iter_outputs(images: Iterable[np.ndarray]) -> Iterator[ImageOutput]:
        for output in predictor.iter_outputs(images):
            if not np.isfinite(output.probabilities).all():
                raise UsageError(f"{model} returns values that are not finite: pass --precision fp32")
            yield output

    return predictor._replace(iter_outputs=iter_outputs)


def run_task_model(
    model: str | Path,
    source: Any,
    options: ReadOptions,
    out: str | Path,
    page: str | Path | None,
    overwrite: bool,
    module: nn.Module | None,
    device: Device,
    precision: InferencePrecision,
) -> ModelOutput:
    """Write the CSV file of a classifier, or the mask directory of a segmenter. Labels in `source` are ignored."""
    if is_embedding_file(source):
        raise UsageError(f"{source} holds embeddings, and {model} takes images: pass those, or pass --labelled")
    predictor = _check_finite(load_predictor(model, module, device, precision), model)
    with enable_cpu_time_slicing(hardware.resolve_device(device)):
        if not predictor.task.is_segmentation:
            writer = CsvWriter(out, "predict", overwrite)
            gallery = Gallery(page, "predict", overwrite) if page else None
            return _classify_images(predictor, ImageSource(predictor.metadata, source, options), writer, gallery)
        if page:
            raise UsageError(f"--page applies to classifiers, and {model} writes overlays instead: remove it")
        tile_size = predictor.metadata.input_spec.read_options.tile
        if is_onnx_file(model) and tile_size and options.tile not in (None, tile_size):
            raise UsageError(f"{model} has windows of {tile_size} px built in: remove --tile, or pass its run")
        directory = MaskDirectory(out, predictor.task, overwrite)
        return _segment_images(predictor, ImageSource(predictor.metadata, source, options), directory)
