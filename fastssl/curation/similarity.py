"""`fastssl similar`: find each image's nearest neighbours, and rank its near-duplicates first."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fastssl.config.schema import Device, InferencePrecision
from fastssl.curation.outputs import MAX_THUMBNAILS, CsvWriter, Gallery, Section
from fastssl.inference.embedding import Embedder
from fastssl.inference.embedding_set import EmbeddedSample, Embeddings
from fastssl.inference.encoders import Model
from fastssl.inference.neighbors import find_neighbors, normalize_rows_
from fastssl.runtime.cpu_scheduler import enable_cpu_time_slicing
from fastssl_pipelines.grouping.near_duplicates import find_near_duplicates
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.spreadsheets import escape_name
from fastssl_pipelines.utils.url_arguments import accept_urls

DISTANCE_DIVISOR = 100  # applied to the cosine distance between near-duplicates
MIN_BACKGROUND_SIZE = 8
PAIR_CHUNK_SIZE = 1 << 14
MAX_SHOWN_NEIGHBORS = 5


class _NeighborTable:
    """The `similarities` and bank `indices` [N, k] of each query. Both sets of vectors are normalised."""

    def __init__(self, queries: Embeddings, bank: Embeddings, count: int) -> None:
        self.queries, self.bank, self.is_self_search = queries, bank, bank is queries
        query_vectors = normalize_rows_(torch.from_numpy(queries.vectors))
        bank_vectors = None if self.is_self_search else normalize_rows_(torch.from_numpy(bank.vectors))
        self.similarities, self.indices = (part.numpy() for part in find_neighbors(query_vectors, count, bank_vectors))
        if queries.signatures is not None and bank.signatures is not None:
            signatures = bank.signatures if self.is_self_search else np.vstack([queries.signatures, bank.signatures])
            self._promote_near_duplicates(find_near_duplicates(signatures))

    def _promote_near_duplicates(self, group_ids: np.ndarray) -> None:
        """Add each query's near-duplicates to its neighbours, and divide their distances by `DISTANCE_DIVISOR`."""
        # If most images match, as under a fixed camera, only the embeddings can rank them.
        sizes = np.bincount(group_ids)[group_ids]
        is_background = (sizes >= MIN_BACKGROUND_SIZE) & (2 * sizes > len(group_ids))
        group_ids = np.where(is_background, np.arange(len(group_ids)), group_ids)
        queries, bank = torch.from_numpy(self.queries.vectors), torch.from_numpy(self.bank.vectors)
        query_ids, bank_ids, count = group_ids[: len(queries)], group_ids[-len(bank) :], self.indices.shape[1]
        query_rows = np.flatnonzero(np.bincount(bank_ids, minlength=len(group_ids))[query_ids] > self.is_self_search)
        bank_order = bank_ids.argsort(kind="stable")
        starts, ends = (np.searchsorted(bank_ids[bank_order], query_ids, side)[:, None] for side in ("left", "right"))
        chunk_size = max(1, PAIR_CHUNK_SIZE // count)
        for start in range(0, len(query_rows), chunk_size):
            rows = query_rows[start : start + chunk_size]
            positions = starts[rows] + np.arange(count + 1)  # of each query's group members in `bank_order`
            members = bank_order.take(positions, mode="clip")
            is_new = (positions < ends[rows]) & (members[:, :, None] != self.indices[rows, None]).all(2)
            if self.is_self_search:
                is_new &= members != rows[:, None]
            cosines = torch.einsum("nd,nkd->nk", queries[rows], bank[members]).clamp_max(1).numpy()
            indices = np.hstack([self.indices[rows], members])
            similarities = np.hstack([self.similarities[rows], np.where(is_new, cosines, -np.inf)])
            is_duplicate = bank_ids[indices] == query_ids[rows, None]
            similarities[is_duplicate] = 1 - (1 - similarities[is_duplicate]) / DISTANCE_DIVISOR
            order = np.argsort(-similarities, kind="stable")[:, :count]
            self.indices[rows] = np.take_along_axis(indices, order, 1)
            self.similarities[rows] = np.take_along_axis(similarities, order, 1)

    def format_rows(self, min_similarity: float) -> Iterator[tuple[str, str, str]]:
        query_cells, bank_cells = (list(map(escape_name, images.names)) for images in (self.queries, self.bank))
        similarities = self.similarities.ravel()
        order = np.argsort(-similarities, kind="stable")[: np.count_nonzero(similarities >= min_similarity)]
        for start in range(0, len(order), PAIR_CHUNK_SIZE):
            pairs = order[start : start + PAIR_CHUNK_SIZE]
            columns = pairs // self.indices.shape[1], self.indices.ravel()[pairs], similarities[pairs]
            for row, index, similarity in zip(*(column.tolist() for column in columns), strict=True):
                yield query_cells[row], bank_cells[index], f"{similarity:.6f}"

    def build_thumbnails(self, min_similarity: float) -> list[list[EmbeddedSample]]:
        """Return a row for each of the queries with the closest neighbours. In a self-search, a pair is shown once."""
        rows: list[list[EmbeddedSample]] = []
        shown_pairs = set()
        for row in np.argsort(-self.similarities[:, 0], kind="stable").tolist():
            if self.similarities[row, 0] < min_similarity or len(rows) == MAX_THUMBNAILS // (1 + MAX_SHOWN_NEIGHBORS):
                break
            if self.is_self_search and (int(self.indices[row, 0]), row) in shown_pairs:
                continue
            indices = self.indices[row, self.similarities[row] >= min_similarity][:MAX_SHOWN_NEIGHBORS].tolist()
            pairs = zip(indices, self.similarities[row], strict=False)
            neighbors = [EmbeddedSample(self.bank, index, f"{similarity:.3f}") for index, similarity in pairs]
            shown_pairs |= {(row, neighbor.row) for neighbor in neighbors}
            rows.append([EmbeddedSample(self.queries, row, "Image"), *neighbors])
        return rows


@accept_urls()
def similar(
    run: Model,
    source: Any,
    out: str | Path,
    to: Any = None,
    count: int = 5,
    above: float = -1.0,
    page: str | Path | None = None,
    device: Device = "auto",
    precision: InferencePrecision = "int8",
    overwrite: bool = False,
    size: int | None = None,
    backbone: nn.Module | str | None = None,
    **read_options: Any,
) -> Path:
    """Write each image's nearest neighbours, by descending similarity, and return the path of the CSV file.

    The columns are `name`, `other` and `similarity`, which is the cosine, raised for a resized or recompressed copy.

    Args:
        run, source, device, precision, overwrite, size, backbone, **read_options: As for `embed`.
        out, page: As for `predict`.
        to: The images to search. The default is the other images of `source`.
        count: The number of neighbours of each image.
        above: The minimum similarity of a pair.
    """
    if count < 1:
        raise UsageError(f"--count is {count}, expected at least 1")
    if not -1 <= above <= 1:
        raise UsageError(f"--above is {above}, expected a cosine from -1 to 1, such as 0.95")
    options = ReadOptions.from_arguments(**read_options)
    writer = CsvWriter(out, "similar", overwrite)
    gallery = Gallery(page, "similar", overwrite, source, to) if page else None
    embedder = Embedder(run, backbone, size, device, precision)
    embedder.match_preprocessing(source, to)
    bank = None if to is None else embedder.load_or_embed(to, options._replace(labels=None, include=None, exclude=None))
    queries = embedder.load_or_embed(source, options)
    if bank is None and len(queries.names) < 2:
        raise UsageError("a single image has no neighbours: pass more images, or other images to search with --to")
    with enable_cpu_time_slicing(torch.device("cpu")):
        table = _NeighborTable(queries, bank or queries, count)
    writer.write(("name", "other", "similarity"), table.format_rows(above), queries.names + table.bank.names)
    if gallery:
        scope = f"{len(queries.names):,} images among " + (f"{len(bank.names):,} others" if bank else "each other")
        summary = f"The neighbours of {scope}. {writer.path.name} has {(table.similarities >= above).sum():,} rows."
        text = "Each row shows an image, then its neighbours with their similarities. The closest come first."
        gallery.write(summary, [Section("The closest matches", text, table.build_thumbnails(above))])
    return writer.path
