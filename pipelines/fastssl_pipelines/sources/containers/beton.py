"""Reads FFCV's .beton files."""

import shutil
import tempfile
from pathlib import Path

from fastssl_pipelines.sources.files import FileEntry
from fastssl_pipelines.sources.samples import ContainerSamples, SourceSample, make_label
from fastssl_pipelines.storage import beton


def read_beton_samples(entries: list[FileEntry]) -> ContainerSamples:
    for entry in entries:
        with tempfile.NamedTemporaryFile() as copy:
            if not isinstance(entry.location, str):
                shutil.copyfileobj(entry.open(), copy)
                copy.flush()
            reader = beton.read_beton(Path(entry.location if isinstance(entry.location, str) else copy.name))
            for index, label in enumerate(reader.records["label"].tolist()):
                yield entry, SourceSample(f"{entry.name}#{index}", reader.read_payload(index), make_label(label))
