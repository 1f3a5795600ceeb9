"""`fastssl anomalies`: score each image of a source against normal images."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score
from torch import nn

from fastssl.config.schema import Device, InferencePrecision
from fastssl.curation.anomaly_detector import AnomalyDetector, compute_score, iter_patch_grids
from fastssl.curation.heatmaps import HeatmapWriter
from fastssl.curation.outputs import CsvWriter
from fastssl.inference.cache import hash_pixels
from fastssl.inference.embedding_set import is_embedding_file
from fastssl.inference.encoders import Model, load_single_encoder
from fastssl.inference.image_source import MAX_DECODED_SIZE, ImageSource
from fastssl.inference.patch_memory import PatchExtractor
from fastssl.runtime import hardware
from fastssl.runtime.cpu_scheduler import enable_cpu_time_slicing
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list
from fastssl_pipelines.utils.spreadsheets import escape_name
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.url_arguments import accept_urls

NORMAL_LABELS = ("good", "normal", "ok")


class Anomalies(NamedTuple):
    path: Path
    names: list[str]
    scores: np.ndarray  # an image is an anomaly if its score exceeds `threshold`
    maps: list[np.ndarray]  # float16 [H, W]: the distance of each patch, over the whole image
    threshold: float
    false_alarm_rate: float  # the requested one, or a higher one if there are too few groups
    auroc: float | None  # in percent, if the source has labels and one of them is good, normal or ok

    @property
    def summary(self) -> str:
        summary = (
            f"{np.count_nonzero(self.scores > self.threshold):,} of {len(self.names):,} images score over "
            f"{self.threshold:.4f}, the threshold for {100 * self.false_alarm_rate:.3g}% false alarms."
        )
        return summary if self.auroc is None else f"{summary} AUROC against the labels: {self.auroc:.1f}%."


def _compute_auroc(scores: list[float], labels: list[str]) -> float | None:
    is_defective = {row: label.casefold() not in NORMAL_LABELS for row, label in enumerate(labels) if label}
    if len(set(is_defective.values())) < 2:
        return None
    return 100 * float(roc_auc_score([*is_defective.values()], [scores[row] for row in is_defective]))


@accept_urls()
def anomalies(
    run: Model,
    source: Any,
    normal: Any,
    out: str | Path,
    heatmaps: str | Path | None = None,
    false_alarm_rate: float = 0.05,
    device: Device = "auto",
    precision: InferencePrecision = "fp32",
    overwrite: bool = False,
    size: int | None = None,
    backbone: nn.Module | str | None = None,
    **read_options: Any,
) -> Anomalies:
    """Write each image's `name`, `score` and `is_anomaly`, by the distances of its patches to normal patches.

    Args:
        run, source, device, precision, overwrite, size, backbone: As for `embed`.
        normal: Images without defects, in any form that `source` can have.
        out: The path of the CSV file.
        heatmaps: A directory for each image's heat map, as NAME.png.
        false_alarm_rate: The fraction of new normal images that may exceed the threshold.
        **read_options: As for `embed`. `labels`, `include` and `exclude` apply to `source`, and `groups` to `normal`.
    """
    if not 1e-6 <= false_alarm_rate <= 0.5:
        raise UsageError(f"--false-alarm-rate is {false_alarm_rate}, expected 1e-6 to 0.5, such as 0.05 for 5%")
    for path in filter(is_embedding_file, (source, normal)):
        raise UsageError(f"{path} has embeddings, and `anomalies` needs pixels: pass the images")
    options = ReadOptions.from_arguments(**read_options)
    writer = CsvWriter(out, "anomalies", overwrite)
    heatmap_writer = HeatmapWriter(heatmaps, overwrite, source, normal) if heatmaps else None
    torch_device = hardware.resolve_device(device)
    hardware.configure_device(torch_device)
    extractor = PatchExtractor.from_encoder(load_single_encoder(run, backbone, size), torch_device, precision)
    images = ImageSource(run, source, options._replace(groups=None), MAX_DECODED_SIZE)
    normal_images = ImageSource(
        run, normal, options._replace(labels=None, include=None, exclude=None), MAX_DECODED_SIZE
    )

    names, labels, scores, maps, shared_count = [], [], [], [], 0
    with enable_cpu_time_slicing(torch_device):
        detector = AnomalyDetector(extractor, normal_images, false_alarm_rate, options.groups is not None)
        if len(detector.labels) > 1:
            classes = format_truncated_list(sorted(detector.labels))
            logger.warning(f"--normal has the classes {classes}, and all of them count as normal")
        for sample, pixels, patch_grid in iter_patch_grids(extractor, images):
            normal_row = detector.rows_by_hash.get(hash_pixels(pixels))
            shared_count += normal_row is not None
            distances = detector.compute_distances(patch_grid, normal_row)
            names.append(sample.name)
            labels.append(sample.label.name if sample.label else "")
            scores.append(compute_score(distances))
            maps.append(distances.numpy().astype(np.float16))
            if heatmap_writer:
                heatmap_writer.write(sample.name, pixels, distances.numpy() / detector.threshold)
    if shared_count:
        logger.info(f"{shared_count:,} image(s) are also in --normal: each was compared only with unrelated ones")
    threshold = detector.threshold
    rows = zip(map(escape_name, names), scores, strict=True)
    cells = ((name, f"{score:.6f}", str(int(score > threshold))) for name, score in rows)
    writer.write(("name", "score", "is_anomaly"), cells, names)
    auroc = _compute_auroc(scores, labels)
    return Anomalies(writer.path, names, np.array(scores), maps, threshold, detector.false_alarm_rate, auroc)
