"""Handles prepared datasets that earlier releases wrote. `Manifest.rules` holds their reader version."""

import re

from fastssl_pipelines.sources.source import Source
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.utils.terminal import logger

MULTIBAND_READER_VERSION = 3
MULTIBAND_FILE_PATTERN = re.compile(r"\.(tiff?|np[yz])\b", re.IGNORECASE)


def warn_if_misread(dataset: PreparedDataset) -> None:
    if dataset.manifest.rules >= MULTIBAND_READER_VERSION:
        return
    if dataset.manifest.levels or any(map(MULTIBAND_FILE_PATTERN.search, dataset.read_names("train"))):
        logger.warning(
            f"{dataset.directory} was prepared by an earlier fastssl, which misread some TIFFs, arrays and "
            "high-bit-depth images: prepare it again"
        )


def matches_stored_fingerprint(source: Source, fingerprint: str, reader_version: int) -> bool:
    """Whether `source` is unchanged, as far as a `fingerprint` of any release can tell."""
    # Reader version 0 hashed label files differently, so a mismatch does not indicate a change.
    if reader_version == 0 and (source.has_label_files or source.dataset_name == "tiny-imagenet"):
        return True
    current, stored = (value.partition("+")[0] for value in (source.fingerprint, fingerprint))  # without annotations
    return stored in (current, current.partition("-")[0])  # older ones omit the ctime hash
