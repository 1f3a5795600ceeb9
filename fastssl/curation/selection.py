"""`fastssl select`: choose the images that are most useful to label, by greedy facility location."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastssl.config.schema import Device, InferencePrecision
from fastssl.curation.labeled_samples import as_source_list, embed_with_labels
from fastssl.curation.labeling_page import write_labeling_page
from fastssl.curation.outputs import CsvWriter, Gallery
from fastssl.curation.selected_images import write_selection
from fastssl.inference.embedding import Embedder
from fastssl.inference.encoders import Model
from fastssl.inference.neighbors import find_neighbors, matmul_transposed, normalize_rows_
from fastssl.runtime.cpu_scheduler import enable_cpu_time_slicing, wait_for_time_slice
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger, track_progress
from fastssl_pipelines.utils.url_arguments import accept_urls

KERNEL_SHARPNESS = 3.3  # the kernel is 0.04 at cosine 0, which is about the mean between centred unit vectors
# The cost is quadratic in the number of candidates, and a random sample preserves the clusters.
MIN_CANDIDATE_COUNT = 10_000
CANDIDATES_PER_SELECTION = 4
GAIN_CHUNK_SIZE = 32


def _apply_kernel(cosines: Tensor) -> Tensor:
    """Overwrite the cosines of unit vectors with their Gaussian kernel values."""
    return cosines.sub_(1).mul_(KERNEL_SHARPNESS).exp_()


def select_representatives(vectors: np.ndarray, rows: np.ndarray, labeled_vectors: np.ndarray, count: int) -> list[int]:
    """Return up to `count` of the `rows` of `vectors`, by descending gain. `labeled_vectors` count as selected."""
    if len(rows) > (max_count := max(MIN_CANDIDATE_COUNT, CANDIDATES_PER_SELECTION * count)):
        rows = np.random.default_rng(0).choice(rows, max_count, replace=False)
    candidates, labeled = torch.from_numpy(vectors[rows]), torch.from_numpy(labeled_vectors).float()
    center = (candidates.sum(0) + labeled.sum(0)) / (len(candidates) + len(labeled))
    normalize_rows_(candidates.sub_(center))
    coverage = torch.zeros(len(candidates))
    if len(labeled):
        coverage = _apply_kernel(find_neighbors(candidates, 1, normalize_rows_(labeled - center)).similarities[:, 0])
    # Lazy evaluation: gains only decrease, so a stale gain is an upper bound, and only the largest are recomputed.
    gains = torch.full((len(candidates),), torch.inf)
    selected_rows = []
    count = min(count, len(candidates))
    for _ in track_progress(range(count), "Selecting", count):
        is_stale = gains >= 0
        while is_stale[best_index := int(gains.argmax())]:
            wait_for_time_slice()
            indices = gains.where(is_stale, -1).topk(min(GAIN_CHUNK_SIZE, int(is_stale.sum()))).indices
            kernel = _apply_kernel(matmul_transposed(candidates, candidates[indices]))
            gains[indices] = kernel.sub_(coverage[:, None]).clamp_min_(0).sum(0)
            is_stale[indices] = False
        coverage = coverage.maximum(_apply_kernel(candidates @ candidates[best_index]))
        gains[best_index] = -1
        selected_rows.append(int(rows[best_index]))
    return selected_rows


@accept_urls()
def select(
    run: Model,
    source: Any,
    count: int,
    out: str | Path,
    labelled: Any = None,
    page: str | Path | None = None,
    device: Device = "auto",
    precision: InferencePrecision = "int8",
    overwrite: bool = False,
    size: int | None = None,
    backbone: nn.Module | str | None = None,
    **read_options: Any,
) -> Path:
    """Write the names of representative images, the most useful first, and return the path of the CSV file.

    Args:
        run, source, device, precision, overwrite, size, backbone, **read_options: As for `embed`.
        count: The number of images. None is a duplicate of another, or of a labelled image.
        out, labelled: As for `predict`.
        page: The path of an HTML file in which to label the images, and from which to save the filled-in CSV file.
    """
    if count < 1:
        raise UsageError(f"--count is {count}, expected at least 1")
    options, labeled_sources = ReadOptions.from_arguments(**read_options), as_source_list(labelled)
    writer = CsvWriter(out, "select", overwrite)
    gallery = Gallery(page, "select", overwrite, source) if page else None
    embedder = Embedder(run, backbone, size, device, precision)
    embeddings, samples = embed_with_labels(embedder, source, labeled_sources, options)
    classes = {sample.label for sample in samples}
    if not labeled_sources and len(samples) == len(embeddings.names):
        logger.info("Ignoring the source's labels, since every image has one")
        samples = []
    elif samples:
        hint = "" if labeled_sources else ": pass --labels none to include them"
        logger.info(f"Skipping {len(samples):,} images that are already labelled{hint}")
    first_rows = {image_hash: row for row, image_hash in reversed(list(enumerate(embeddings.hashes)))}
    candidate_rows = np.sort([first_rows[key] for key in first_rows.keys() - {sample.hash for sample in samples}])
    if not len(candidate_rows):
        raise UsageError("every image is labelled already: add images, or remove --labelled")
    if len(candidate_rows) < count:
        logger.warning(f"Only {len(candidate_rows):,} distinct images are left to label")
    labeled_vectors = np.array([sample.embeddings.vectors[sample.row] for sample in samples])
    with enable_cpu_time_slicing(torch.device("cpu")):
        rows = select_representatives(embeddings.vectors, candidate_rows, labeled_vectors, count)
    names = [embeddings.names[row] for row in rows]
    write_selection(writer, source, embeddings, names)
    if gallery and embeddings.image_source:
        write_labeling_page(gallery, writer.path, embeddings.image_source, names, classes)
    return writer.path
