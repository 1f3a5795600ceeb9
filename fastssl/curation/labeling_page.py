"""The page of `select`, on which the user labels the selected images and saves their table."""

import copy
import csv
import math
from collections.abc import Iterable
from pathlib import Path

from fastssl.curation.outputs import THUMBNAIL_SIZE, Gallery, encode_data_url
from fastssl.inference.image_source import MAX_DECODED_SIZE, ImageSource
from fastssl_pipelines.sources.annotations.output_tables import LABEL
from fastssl_pipelines.utils import spreadsheets
from fastssl_pipelines.utils.cache_paths import compute_short_hash
from fastssl_pipelines.utils.list_cells import LIST_LITERAL
from fastssl_pipelines.utils.terminal import logger

MAX_PIXEL_COUNT = 1000 * 384**2  # of all images together, which limits the page to tens of megabytes
MAX_IMAGE_COUNT = MAX_PIXEL_COUNT // THUMBNAIL_SIZE**2
# The script escapes and validates class names with these, so their syntax must also be valid in JavaScript.
PATTERNS = {
    "formula": spreadsheets.FORMULA.pattern,
    "numberOrDate": spreadsheets.NUMBER_OR_DATE.pattern,
    "plainNumber": spreadsheets.PLAIN_NUMBER.pattern,
    "listLiteral": LIST_LITERAL.pattern,
}


def write_labeling_page(
    gallery: Gallery, table_path: Path, source: ImageSource, names: list[str], classes: Iterable[str]
) -> None:
    """Write the page for the table at `table_path`, whose rows are the images `names`. It offers `classes`."""
    if len(names) > MAX_IMAGE_COUNT:
        logger.warning(f"{gallery.path.name} shows only the first {MAX_IMAGE_COUNT:,} of {len(names):,} images")
        names = names[:MAX_IMAGE_COUNT]
    source = copy.copy(source)
    source.draft_size = image_size = min(MAX_DECODED_SIZE, math.isqrt(MAX_PIXEL_COUNT // len(names)))
    urls = {sample.name: encode_data_url(pixels, image_size) for sample, pixels in source.decode_images(set(names))}
    with table_path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    selection = {
        "fileName": spreadsheets.format_cell(table_path.name),
        "header": header,
        "rows": rows,
        "labelColumn": header.index(LABEL),
        "classes": sorted(set(map(spreadsheets.format_cell, classes))),
        "storageKey": f"fastssl-select-{compute_short_hash(repr(rows))}",
        "patterns": PATTERNS,
    }
    gallery.write_template("labeling_page.html", names=names, urls=urls, selection=selection)
