"""The CSV file and the HTML page of a command. Both are validated on construction, before any work is done."""

import base64
import csv
import functools
import hashlib
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from fastssl.inference.embedding_set import EmbeddedSample, Embeddings, is_embedding_file
from fastssl.runs.run_directory import write_text_atomically
from fastssl_pipelines.decoding.bands import get_display_channels
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.cache_paths import compute_short_hash, get_cache_root, get_writable_directory
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.outputs import check_replaceable, make_provenance_tag, validate_output_path
from fastssl_pipelines.utils.spreadsheets import escape_label, escape_name
from fastssl_pipelines.utils.terminal import escape_unprintable

PREDICTION_HEADER = ("name", "label", "confidence", "is_outlier")
THUMBNAIL_SIZE = 160
JPEG_QUALITY = 80
MAX_THUMBNAILS = 600  # about 4 MB
THUMBNAILS_PER_ROW = 6


class CsvWriter:
    """Users enter labels in these files, so one is replaced only if it is unchanged since it was written."""

    def __init__(self, out: str | Path, command: str, overwrite: bool) -> None:
        self.path = validate_output_path(out, ".csv")
        self.overwrite = overwrite
        # CSV has no metadata, so the hash of the written content is stored separately.
        hash_name = compute_short_hash(f"{command} {self.path.resolve()}")
        self.hash_path = get_writable_directory(get_cache_root() / "tables") / hash_name
        self._check_replaceable()

    def _hash_content(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _check_replaceable(self) -> None:
        if self.overwrite or not self.path.exists():
            return
        if not self.hash_path.exists() or self.hash_path.read_text() != self._hash_content():
            reason = "has been edited" if self.hash_path.exists() else "exists, and this command did not write it"
            raise UsageError(f"{self.path} {reason}: choose another --out, or pass --overwrite to replace it")

    def write(self, header: Sequence[str], rows: Iterable[Sequence[str]], texts: Iterable[str]) -> None:
        """`texts` are the free-text values in `rows`. If any is not ASCII, Excel needs a byte-order mark."""
        encoding = "utf-8" if all(text.isascii() for text in texts) else "utf-8-sig"
        with atomic_write(self.path) as temporary_path:
            with temporary_path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(header)
                writer.writerows(rows)
            self._check_replaceable()  # it may have been edited while the command ran
        with atomic_write(self.hash_path) as temporary_path:
            temporary_path.write_text(self._hash_content())


def write_predictions(
    writer: CsvWriter, names: list[str], labels: list[str], confidences: np.ndarray, is_outlier: np.ndarray | None
) -> None:
    """Without `is_outlier`, that column is empty."""
    outlier_cells = [""] * len(names) if is_outlier is None else map("{:d}".format, is_outlier.tolist())
    label_cells, confidence_cells = map(functools.cache(escape_label), labels), map("{:.4f}".format, confidences)
    rows = zip(map(escape_name, names), label_cells, confidence_cells, outlier_cells, strict=True)
    writer.write(PREDICTION_HEADER, rows, [*names, *set(labels)])


def describe_outliers(outlier_count: int, false_alarm_rate: float) -> str:
    return (
        f"{outlier_count:,} image(s) are unlike all the labelled ones (is_outlier), "
        f"as up to {false_alarm_rate:.0%} of ordinary images are."
    )


class Section(NamedTuple):
    title: str
    text: str
    rows: list[list[EmbeddedSample]]  # each sample is a thumbnail, captioned with its `label`


def build_class_sections(
    embeddings: Embeddings, classes: list[str], class_ids: np.ndarray, confidences: np.ndarray
) -> list[Section]:
    """Show the most and the least confident images of each class. An image with class id -1 is not shown."""
    row_length = max(1, min(THUMBNAILS_PER_ROW, MAX_THUMBNAILS // (2 * len(classes))))
    sections = []
    for class_id, name in enumerate(classes[: MAX_THUMBNAILS // 2]):
        rows = np.flatnonzero(class_ids == class_id)
        rows = rows[np.argsort(-confidences[rows], kind="stable")].tolist()
        extremes = filter(None, (rows[:row_length], rows[row_length:][-row_length:]))
        thumbnails = [[EmbeddedSample(embeddings, row, f"{confidences[row]:.0%}") for row in part] for part in extremes]
        order = "The most confident, then the least confident." if len(thumbnails) > 1 else "By descending confidence."
        sections.append(Section(name, f"{len(rows):,} predicted. {order}", thumbnails))
    return sections


def encode_data_url(pixels: np.ndarray, max_size: int = THUMBNAIL_SIZE) -> str:
    image = Image.fromarray(pixels.take(get_display_channels(pixels.shape[2]), 2))
    scale = min(1, max_size / max(image.size))  # Pillow's `thumbnail` can round an edge down to 0
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), reducing_gap=2)
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


class Gallery:
    def __init__(self, out: str | Path, command: str, overwrite: bool, *sources: Any) -> None:
        self.path = Path(out).expanduser()
        self.command = command
        if self.path.suffix != ".html" or self.path.is_dir():
            raise UsageError(f"--page is {self.path}, expected a file name that ends in .html")
        check_replaceable(self.path, make_provenance_tag(command), overwrite)
        for source in filter(is_embedding_file, sources):
            raise UsageError(f"{source} has no pixels for --page: pass the images, whose embeddings are cached")

    def write(self, summary: str, sections: list[Section]) -> None:
        names_by_source = defaultdict(set)
        for thumbnail in (thumbnail for section in sections for row in section.rows for thumbnail in row):
            names_by_source[thumbnail.embeddings.image_source].add(thumbnail.name)
        urls = {
            source: {sample.name: encode_data_url(pixels) for sample, pixels in source.decode_images(names)}
            for source, names in names_by_source.items()
            if source
        }
        self.write_template("page.html", summary=summary, sections=sections, urls=urls)

    def write_template(self, template_name: str, **values: Any) -> None:
        loader = jinja2.ChoiceLoader([jinja2.PackageLoader(f"fastssl.{name}", "") for name in ("curation", "reports")])
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        environment.filters["printable"] = escape_unprintable
        template = environment.get_template(template_name)
        html = template.render(values, command=self.command, origin=make_provenance_tag(self.command))
        write_text_atomically(self.path, html)
