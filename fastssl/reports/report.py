"""`fastssl report`: a self-contained HTML page. For runs it reads only their directories, and does not import torch."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fastssl.config.model_names import is_run_path
from fastssl.reports import dense_plots, plots
from fastssl.reports.measurements import Measurements
from fastssl.runs.run_directory import RunDirectory, write_text_atomically
from fastssl.runs.scores import describe_task_scores
from fastssl.runs.spec import RunSpec
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS, LabelsArgument, ReadOptions
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.outputs import check_replaceable, make_provenance_tag, validate_output_path
from fastssl_pipelines.utils.terminal import escape_unprintable
from fastssl_pipelines.utils.url_arguments import accept_urls


@dataclass
class _Section:
    """The template variables of one model."""

    name: str
    arrays: dict[str, Any]  # with the keys of findings.npz; empty for an unfinished run
    measurements: Measurements
    spec: RunSpec | None = None  # None for a pretrained model
    metrics: list[dict[str, Any]] = field(default_factory=list)
    full_predictions: dict[str, np.ndarray] = field(default_factory=dict)  # kNN's, from the full evaluation
    task_scores: dict[str, Any] = field(default_factory=dict)  # of a fine-tuned run's head

    def plot_figures(self) -> dict[str, Figure]:
        arrays = self.arrays | self.full_predictions
        classes = arrays["classes"]
        figures = {"tsne": plots.plot_tsne(arrays["map"], arrays["map_images"], arrays["map_labels"], classes)}
        if "stages" in arrays:
            figures["stages"] = plots.plot_stage_times(list(arrays["stages"]), arrays["stage_seconds"])
        if "true" in arrays:
            figures["confusion"] = plots.plot_confusion_matrix(arrays["true"], arrays["predicted"], classes)
        if "warp_true" in arrays and self.spec and (warp := self.spec.config.geometry.warp_config):
            names = warp.parameter_names
            figures["warps"] = plots.plot_warp_predictions(arrays["warp_true"], arrays["warp_guess"], names)
        if self.spec and self.spec.config.objective.losses:
            titles = {key: key.removesuffix("_loss") for row in self.metrics for key in row if key.endswith("_loss")}
            figures |= {"terms": plots.plot_training_curves({self.name: self.metrics}, titles)} if titles else {}
        return figures | self._plot_dense_figures()

    def _get_by_weights(self, key: str) -> dict[str, Any]:
        """Return the arrays `start_KEY` and `KEY` that exist, by the titles of their weights."""
        titles = {"start_": "initial weights", "": "trained" if self.spec else "pretrained"}
        return {title: self.arrays[prefix + key] for prefix, title in titles.items() if prefix + key in self.arrays}

    @property
    def class_iou(self) -> dict[str, dict[str, float]]:
        """The IoU by weights and class name: of the full evaluation if there is one, otherwise of the sample."""
        full_scores = {"initial weights": self.measurements.initial, "trained": self.measurements.final}
        if "class_iou" in self.measurements.final:
            return {title: scores["class_iou"] for title, scores in full_scores.items() if "class_iou" in scores}
        return {
            title: {
                name: iou for name, iou in zip(self.arrays["mask_classes"], values, strict=True) if np.isfinite(iou)
            }
            for title, values in self._get_by_weights("class_iou").items()
        }

    def _plot_dense_figures(self) -> dict[str, Figure]:
        """Earlier versions, and backbones without a feature map, store none of these arrays."""
        arrays, figures = self.arrays, {}
        if predictions := self._get_by_weights("predicted_masks"):
            images, masks, classes = arrays["dense_images"], arrays["true_masks"], arrays["mask_classes"]
            figures["masks"] = dense_plots.plot_predicted_masks(images, masks, predictions, classes)
        if class_iou := self.class_iou:
            figures["class_iou"] = dense_plots.plot_class_iou(class_iou)
        if pca_images := self._get_by_weights("pca_images"):
            figures["pca"] = dense_plots.plot_pca_images(arrays["dense_images"], pca_images)
        if points := self._get_by_weights("match_points"):
            images, is_correct = arrays["match_images"], self._get_by_weights("match_is_correct")
            figures["matches"] = dense_plots.plot_matches(images, arrays["match_is_visible"], points, is_correct)
        return figures


def _load_run_section(run: RunDirectory, include_sample: bool) -> _Section:
    name, measurements = escape_unprintable(run.location), Measurements.from_run(run, include_sample)
    section = _Section(name, run.load_report_data(), measurements, run.load_spec(), run.read_metrics())
    section.task_scores = run.load_task_scores()
    if run.scores_path.exists() and run.predictions_path.exists():
        with np.load(run.predictions_path) as predictions:
            section.full_predictions = dict(predictions)
    return section


def _encode_data_url(image: Figure | np.ndarray) -> str:
    buffer = io.BytesIO()
    if isinstance(image, Figure):
        image.savefig(buffer, format="png", dpi=110)
    else:
        Image.fromarray(image).save(buffer, "png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _render_page(sections: list[_Section], provenance_tag: str) -> str:
    loader = jinja2.PackageLoader("fastssl.reports", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters |= {"data_url": _encode_data_url, "printable": escape_unprintable}
    environment.filters |= {"describe_task_scores": describe_task_scores}
    metrics = {run.name: run.measurements.build_curve_rows(run.metrics) for run in sections if run.spec}
    with plots.use_plot_style():
        curves = plots.plot_training_curves(metrics) if metrics else None
        return environment.get_template("report.html").render(models=sections, curves=curves, generator=provenance_tag)


@accept_urls()
def report(
    *runs: str | Path,
    out: str | Path | None = None,
    overwrite: bool = False,
    data: Any = None,
    size: int | None = None,
    labels: LabelsArgument = None,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    groups: str | int | None = None,
) -> Path:
    """Write an HTML report, and return its path.

    Args:
        *runs: Run directories or pretrained model names.
        out: The .html file. Default: report.html in the directory of a single run, otherwise comparison.html.
        overwrite: Replace an existing file that `report` did not write.
        data: The images for pretrained models, read with `labels`, `include`, `exclude` and `groups` as in
            `prepare`. Default: the runs' training data.
        size: The input size of pretrained models, in pixels.
    """
    if not runs:
        raise UsageError("report received no model: pass one or more runs or pretrained timm models")
    read_options = ReadOptions.from_arguments(labels, include, exclude, groups=groups)
    if all(map(is_run_path, runs)) and (data is not None or size or read_options != DEFAULT_READ_OPTIONS):
        raise UsageError("--data and --size apply only to pretrained models: remove them, or use `fastssl eval`")
    run_report_path = RunDirectory(runs[0]).report_path if len(runs) == 1 and is_run_path(runs[0]) else None
    path = validate_output_path(out or run_report_path or "comparison.html", ".html")
    # A run's report.html has no provenance tag, so that no other report can replace it.
    provenance_tag = ""
    if run_report_path is None or path.resolve() != run_report_path.resolve():
        provenance_tag = make_provenance_tag("report")
        check_replaceable(path, provenance_tag, overwrite)
    include_sample = not all(is_run_path(model) and RunDirectory(model).scores_path.exists() for model in runs)
    sections = []
    for model in runs:
        if is_run_path(model):
            sections.append(_load_run_section(RunDirectory(model), include_sample))
        else:
            from fastssl.reports.feature_analysis import analyze_pretrained_model  # imports torch

            arrays = analyze_pretrained_model(str(model), runs, data, read_options, size)
            sections.append(_Section(escape_unprintable(str(model)), arrays, Measurements.from_sample(arrays)))
    write_text_atomically(path, _render_page(sections, provenance_tag))
    return path
