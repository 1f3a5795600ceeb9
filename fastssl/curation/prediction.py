"""`fastssl predict`: classify every image of a source from a few labelled ones, or run a trained model."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fastssl.config.schema import Device, InferencePrecision
from fastssl.curation.labeled_samples import as_source_list, embed_with_labels, get_known_labels, get_label_ambiguity
from fastssl.curation.model_prediction import run_task_model
from fastssl.curation.outputs import (
    CsvWriter,
    Gallery,
    Section,
    build_class_sections,
    describe_outliers,
    write_predictions,
)
from fastssl.evaluation.confidence_intervals import compute_effective_size, compute_wilson_interval, to_percent
from fastssl.evaluation.outliers import MIN_GROUP_COUNT, fit_outlier_detector
from fastssl.evaluation.probes import find_label_issues, fit_classifier
from fastssl.exporting.export import check_classifier_path, save_classifier
from fastssl.inference.embedding import Embedder
from fastssl.inference.embedding_set import find_groups
from fastssl.inference.encoders import Model
from fastssl.inference.predictors.loading import has_task_head, is_onnx_file
from fastssl.runs.model_loader import read_model_input
from fastssl.runtime.cpu_scheduler import enable_cpu_time_slicing
from fastssl_pipelines.grouping.partition import compute_scorable_mask
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.url_arguments import accept_urls

ROW_CHUNK_SIZE = 1 << 13
MAX_SHOWN_ISSUES = 60


class LabelIssue(NamedTuple):
    name: str
    label: str
    likelier: str  # the label that the classifier predicts without this image
    confidence: float  # in `likelier`


class Prediction(NamedTuple):
    path: Path
    counts: dict[str, int]  # the number of rows with each label, or for masks of the pixels of each class
    examples: int  # the number of distinct labelled images
    accuracy: float | None  # cross-validated, in percent; None if no class has two unrelated images
    interval: list[float] | None
    suspects: list[LabelIssue]  # by descending confidence
    usage: str | None  # Python source that loads the saved classifier
    outlier_count: int | None  # the images that are unlike all labelled ones; None if too few are labelled
    false_alarm_rate: float | None  # the fraction of ordinary images that are expected among them
    description: str = ""  # the summary of a model that ran without labelled images

    @property
    def summary(self) -> str:
        if self.description:
            return self.description
        counts = f"{self.examples:,} labelled images of {len(self.counts):,} classes"
        outliers = f"is_outlier is empty, since it needs {MIN_GROUP_COUNT} unrelated labelled images."
        if self.outlier_count is not None and self.false_alarm_rate:
            outliers = describe_outliers(self.outlier_count, self.false_alarm_rate)
        if self.interval is None:
            return f"Fitted to {counts}, with too few unrelated images to cross-validate. {outliers}"
        low, high = self.interval
        return f"Cross-validated accuracy on {counts}: {self.accuracy:.1f}% ({low:.0f} to {high:.0f}). {outliers}"


def _warn_about_unscorable_classes(classes: np.ndarray, labels: np.ndarray, is_scorable: np.ndarray) -> None:
    has_multiple_samples = compute_scorable_mask(labels)
    if names := classes[np.unique(labels[~has_multiple_samples])].tolist():
        logger.warning(f"Only one image is labelled {format_truncated_list(names)}: cross-validation counts an error")
    if names := classes[np.unique(labels[has_multiple_samples & ~is_scorable])].tolist():
        effect = "cross-validation counts them as errors" if is_scorable.any() else "confidences hold only within them"
        logger.warning(f"The labelled images of {format_truncated_list(names)} are one group each, so {effect}")


@accept_urls()
def predict(
    run: Model,
    source: Any,
    labelled: Any = None,
    *,
    out: str | Path,
    page: str | Path | None = None,
    save: str | Path | None = None,
    device: Device = "auto",
    precision: InferencePrecision | None = None,
    overwrite: bool = False,
    size: int | None = None,
    backbone: nn.Module | None = None,
    **read_options: Any,
) -> Prediction:
    """Write each image's name, label and confidence. A labelled image keeps its label, with confidence 1.

    The last column, `is_outlier`, is 1 for an image that is unlike all the labelled ones, whatever its confidence.

    Without `labelled`, a fine-tuned run, its .onnx file or a file of `save` predicts with its own head.

    Args:
        run, source, device, overwrite, size, backbone, **read_options: As for `embed`.
        precision: As for `embed`, except that a model with its own head runs in "fp32" by default.
        labelled: Class directories, a table, any other source with labels, or a list of paths to these.
            The default is the labels of `source`.
        out: The path of the CSV file, or for a segmenter the directory for masks and overlays.
        page: The path of an HTML file with thumbnails.
        save: The path of a .safetensors, .pt or .onnx file for the backbone, the classifier and its outlier detector.
    """
    options, labeled_sources = ReadOptions.from_arguments(**read_options), as_source_list(labelled)
    if not labeled_sources and has_task_head(run):
        if save:
            raise UsageError(f"--save needs --labelled, since {run} has its own head: `export` writes a fine-tuned run")
        if size or options.label_tables or isinstance(backbone, str):
            raise UsageError(f"{run} has its own input size and classes: remove --size, --backbone and --labels")
        path, counts, description, outlier_count, false_alarm_rate = run_task_model(
            run, source, options, out, page, overwrite, backbone, device, precision or "fp32"
        )
        return Prediction(path, counts, 0, None, None, [], None, outlier_count, false_alarm_rate, description)
    if is_onnx_file(run):
        raise UsageError(f"{run} has its own classes: remove --labelled, or pass the run instead")
    writer = CsvWriter(out, "predict", overwrite)
    gallery = Gallery(page, "predict", overwrite, source, *labeled_sources) if page else None
    classifier_path = check_classifier_path(save, overwrite) if save else None
    embedder = Embedder(run, backbone, size, device, precision or "int8")
    embeddings, samples = embed_with_labels(embedder, source, labeled_sources, options)
    if not samples:
        raise UsageError(get_label_ambiguity(embeddings) or "no image has a label: pass labelled images as --labelled")
    known_labels = get_known_labels(embeddings, samples)
    # Exact duplicates add no information, and would be weighted several times.
    distinct = list({(sample.hash, sample.label): index for index, sample in enumerate(samples)}.values())
    samples, group_ids = [samples[index] for index in distinct], find_groups(samples)[distinct]
    class_array, labels = np.unique(np.array([sample.label for sample in samples], object), return_inverse=True)
    classes: list[str] = class_array.tolist()
    if len(classes) < 2:
        raise UsageError(f"every label is {classes[0]!r}, expected at least two classes: label more images")
    is_scorable = compute_scorable_mask(labels, group_ids)
    _warn_about_unscorable_classes(class_array, labels, is_scorable)

    vectors = torch.from_numpy(np.stack([sample.embeddings.vectors[sample.row] for sample in samples]))
    with enable_cpu_time_slicing(vectors.device):
        layer, probabilities = fit_classifier(vectors, torch.from_numpy(labels), len(classes), group_ids)
        chunks = torch.from_numpy(embeddings.vectors).split(ROW_CHUNK_SIZE)
        maxima = [layer(chunk).softmax(1).max(1) for chunk in chunks]
        is_outlier = np.zeros(len(embeddings.names), bool)
        if detector := fit_outlier_detector(vectors, labels, group_ids):
            is_outlier = np.concatenate([detector.compute_scores(chunk) > 1 for chunk in chunks])
    confidences, class_ids = (torch.cat(parts).numpy() for parts in zip(*maxima, strict=True))
    class_ids[list(known_labels)] = np.searchsorted(class_array, np.array(list(known_labels.values()), object))
    confidences[list(known_labels)] = 1
    is_outlier[list(known_labels)] = False
    predicted_labels = class_array[class_ids].tolist()
    write_predictions(writer, embeddings.names, predicted_labels, confidences, is_outlier if detector else None)

    fold_confidences, fold_class_ids = (tensor.numpy() for tensor in probabilities.max(1))
    issue_indices = find_label_issues(torch.from_numpy(labels), probabilities, group_ids)
    issues = [(samples[i], classes[fold_class_ids[i]], float(fold_confidences[i])) for i in issue_indices]
    accuracy = float(np.mean((fold_class_ids == labels) & is_scorable))
    usage = None
    if classifier_path:  # the file records the options with which these images were read
        source_options = embeddings.image_source.read_options if embeddings.image_source else options
        input_options = options.with_defaults(source_options).with_defaults(read_model_input(run)[0].read_options)
        input_options = input_options.remove_resets()
        usage = save_classifier(embedder.encoder, layer, detector, classes, classifier_path, input_options)
    result = Prediction(
        writer.path,
        dict(zip(classes, np.bincount(class_ids, minlength=len(classes)).tolist(), strict=True)),
        len(samples),
        to_percent(accuracy) if is_scorable.any() else None,
        compute_wilson_interval(accuracy, compute_effective_size(labels, group_ids)) if is_scorable.any() else None,
        [LabelIssue(sample.name, sample.label, label, confidence) for sample, label, confidence in issues],
        usage,
        int(is_outlier.sum()) if detector else None,
        detector.false_alarm_rate if detector else None,
    )
    if gallery:
        thumbnails = [sample._replace(label=f"{sample.label}, or {label}?") for sample, label, _ in issues]
        text = f"{len(issues):,} in total, by descending confidence. Each shows its label, then the predicted one."
        issue_section = Section("Labels that look wrong", text, [thumbnails[:MAX_SHOWN_ISSUES]])
        class_ids[list(known_labels)] = -1
        class_sections = build_class_sections(embeddings, classes, class_ids, confidences)
        gallery.write(result.summary, [issue_section, *class_sections])
    return result
