"""The embeddings of a source, the groups of its related images, and the .npz format that `embed` writes."""

import re
import zipfile
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastssl.inference.cache import hash_pixels
from fastssl.inference.image_source import ImageSource
from fastssl_pipelines.grouping.components import has_groups, merge_shared_keys
from fastssl_pipelines.grouping.near_duplicates import merge_near_duplicates
from fastssl_pipelines.grouping.signatures import SIGNATURE_SIZE
from fastssl_pipelines.utils.errors import UsageError, get_first_line
from fastssl_pipelines.utils.outputs import make_provenance_tag

WHOLE_IMAGES_TAG = "Whole images."  # a file of `embed` whose zip comment lacks this holds features of centre crops


class Embeddings(NamedTuple):
    """One row for each image. An embeddings file has no `signatures` or `image_source`."""

    names: list[str]
    labels: list[str]  # empty for an unlabelled image
    hashes: list[str]  # shared by exact duplicates
    file_ids: list[int | None]  # shared by the tiles or pages of one file
    groups: list[Sequence[str]]  # as in `SourceSample.groups`
    vectors: np.ndarray
    signatures: np.ndarray | None = None
    image_source: ImageSource | None = None

    def list_labeled_samples(self) -> list["EmbeddedSample"]:
        return [EmbeddedSample(self, row, label) for row, label in enumerate(self.labels) if label]


class EmbeddedSample(NamedTuple):
    """One row of `embeddings`, with a label and group keys that may come from a --labelled table."""

    embeddings: Embeddings
    row: int
    label: str = ""
    table_groups: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.embeddings.names[self.row]

    @property
    def hash(self) -> str:
        return self.embeddings.hashes[self.row]

    @property
    def group_keys(self) -> list[Hashable]:
        file_id = self.embeddings.file_ids[self.row]
        file_keys = [] if file_id is None else [(id(self.embeddings), file_id)]
        return [("hash", self.hash), *file_keys, *self.embeddings.groups[self.row], *self.table_groups]


def find_groups(samples: Sequence[EmbeddedSample]) -> np.ndarray:
    """Return a group id for each sample, by the relations that `prepare` uses. The samples' sources may differ."""
    group_ids = merge_shared_keys(np.arange(len(samples)), (sample.group_keys for sample in samples))
    signatures = np.zeros((len(samples), SIGNATURE_SIZE), np.uint8)  # a zero signature matches nothing
    for index, sample in enumerate(samples):
        if sample.embeddings.signatures is not None:
            signatures[index] = sample.embeddings.signatures[sample.row]
    classes, labels = np.unique([sample.label for sample in samples], return_inverse=True)
    return merge_near_duplicates(group_ids, signatures, np.where(classes[labels] == "", -1, labels))


def write_embeddings(archive: zipfile.ZipFile, embeddings: Embeddings, model_hash: str) -> None:
    """Add the arrays and the provenance tag to an open .npz file."""
    arrays: dict[str, Any] = {"embeddings": embeddings.vectors, "names": embeddings.names}
    if any(embeddings.labels):
        arrays["labels"] = embeddings.labels
    group_ids = find_groups([EmbeddedSample(embeddings, row, label) for row, label in enumerate(embeddings.labels)])
    if has_groups(group_ids):
        arrays["groups"] = group_ids
    for name, values in arrays.items():
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            np.save(member, values)
    archive.comment = f"{make_provenance_tag('embed')} Model {model_hash}. {WHOLE_IMAGES_TAG}".encode()


def is_embedding_file(source: Any) -> bool:
    path = Path(source).expanduser() if isinstance(source, str | Path) else Path()
    if path.suffix != ".npz" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "embeddings.npy" in archive.namelist()


def uses_center_crop(path: str | Path) -> bool | None:
    """Return whether an embeddings file is of centre crops, or None if `embed` did not write it."""
    with zipfile.ZipFile(Path(path).expanduser()) as archive:
        comment = archive.comment.decode(errors="replace")
    return WHOLE_IMAGES_TAG not in comment if make_provenance_tag("embed") in comment else None


def read_embeddings(path: Path, model_hash: str) -> Embeddings:
    """Read and validate an embeddings file. If it records a model's hash, that must equal `model_hash`."""
    fix = "write it again with `fastssl embed`"
    try:
        with np.load(path) as arrays:
            hash_match = re.search(rb"Model (\w+)\.", arrays.zip.comment)
            vectors = np.ascontiguousarray(arrays["embeddings"], np.float32)
            names = arrays["names"].astype(str).tolist()
            labels = arrays["labels"].astype(str).tolist() if "labels" in arrays else [""] * len(names)
            group_ids = arrays["groups"].tolist() if "groups" in arrays else range(len(names))
    except (ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path} ({get_first_line(error)}): {fix}") from error
    if hash_match and hash_match[1].decode() != model_hash:
        raise UsageError(f"{path} is from another model, other weights or another --size: pass those, or the images")
    if vectors.ndim != 2 or not vectors.size or not len(vectors) == len(names) == len(labels) == len(group_ids):
        shapes = f"`embeddings` {list(vectors.shape)} and `names` [{len(names)}]"
        raise UsageError(f"{path} has {shapes}, expected [N, D] and N names, labels and groups: {fix}")
    if not np.isfinite(vectors.sum(dtype=np.float64)):
        raise UsageError(f"{path} has values that are not finite: {fix}")
    groups: list[Sequence[str]] = [(f"{path}#{group_id}",) for group_id in group_ids]
    return Embeddings(names, labels, list(map(hash_pixels, vectors)), [None] * len(names), groups, vectors)
