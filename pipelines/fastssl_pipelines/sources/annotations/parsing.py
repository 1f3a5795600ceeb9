"""Reads CSV, TSV, plain text, JSON lines and parquet tables into rows of text."""

import csv
import io
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from fastssl_pipelines.sources.containers.parquet import read_class_names
from fastssl_pipelines.sources.file_types import IMAGES, KIND_BY_SUFFIX, get_suffix
from fastssl_pipelines.sources.files import FileEntry, detect_encoding
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.spreadsheets import unescape_cell

# Excel saves plain CSV in the code page of the Windows locale.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949"]
DELIMITERS = ",\t;|"
UNSUPPORTED_FORMATS = ("xlsx", "xls", "ods", "json")
NUMBER = re.compile(r"-?[\d.]+")
HEAD_BYTE_COUNT = 2048
NESTED_VALUE = "\0"  # placeholder for a cell that holds a list or a record


def make_entry(path: Path) -> FileEntry:
    return FileEntry(path.name, path.stat().st_size, str(path))


def read_head_cells(entry: FileEntry) -> list[str]:
    """Return the ASCII of the first cells, which without zero bytes is the same in every encoding of a table."""
    with entry.open() as file:
        return re.split(r'[,;|:"\t\r\n]+', file.read(HEAD_BYTE_COUNT).replace(b"\0", b"").decode("ascii", "ignore"))


def _read_text(entry: FileEntry) -> str:

    content = entry.read()
    # Use each non-ASCII cell once: file names dilute the statistics, and chardet rejects CJK for repeated words.
    cells = dict.fromkeys(re.split(rb"[,;\t\r\n]", content))
    text_cells = b",".join(cell for cell in cells if not cell.isascii() or b"\0" in cell)
    return content.decode(detect_encoding(text_cells, ENCODINGS))


def _format_value(value: Any, class_names: list[str] | None = None) -> str:
    if isinstance(value, dict) and "path" in value:
        value = value["path"]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int) and class_names:
        value = class_names[value] if value >= 0 else None
    if isinstance(value, list | dict | bytes):
        return NESTED_VALUE
    return "" if value is None or value != value else str(value).strip()  # only NaN differs from itself


def _parse_list_line(line: str) -> list[str]:
    """Parse a path, which may contain spaces, followed by an optional label or several numbers."""
    if KIND_BY_SUFFIX.get(get_suffix(line)) == IMAGES:
        # A second path, as in `images/a.png masks/a.png`, is the mask's.
        ends = (space.start() for space in re.finditer(r"\s", line))
        return [next((line[:end] for end in ends if KIND_BY_SUFFIX.get(get_suffix(line[:end])) == IMAGES), line)]
    cells = line.split()
    return cells if all(map(NUMBER.fullmatch, cells[1:])) else line.rsplit(maxsplit=1)


def _split_rows(text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [[unescape_cell(cell.strip()).strip() for cell in row] for row in reader]


def _parse_delimited_rows(text: str, is_plain_text: bool) -> list[list[str]]:
    def count_uniform_rows(delimiter: str) -> int:
        widths = Counter(len(row) for row in _split_rows(text[:65536], delimiter) if len(row) > 1)
        return max(widths.values(), default=0)

    delimiter = max(DELIMITERS, key=count_uniform_rows)
    if count_uniform_rows(delimiter) or not is_plain_text:
        return _split_rows(text, delimiter)
    return [_parse_list_line(line.strip()) for line in text.splitlines()]


def _parse_json_rows(text: str) -> list[list[str]]:
    records = [json.loads(line) for line in io.StringIO(text, newline=None) if line.strip()]
    header = list(dict.fromkeys(key for record in records for key in record))
    return [header, *([_format_value(record.get(key)) for key in header] for record in records)]


def _read_parquet_rows(entry: FileEntry) -> list[list[str]]:
    import pyarrow.parquet as pq

    with entry.open() as file:
        table = pq.read_table(file)
    columns = []
    for name in table.column_names:
        class_names = read_class_names(table.schema, name)
        columns.append([name, *(_format_value(value, class_names) for value in table[name].to_pylist())])
    return [list(row) for row in zip(*columns, strict=True)]


def read_index(entry: FileEntry) -> dict[str, str]:
    """Return the image paths by id, from lines such as `1 gulls/a.jpg`."""
    rows = (line.strip().split(maxsplit=1) for line in _read_text(entry).splitlines())
    return {row[0]: row[1] for row in rows if len(row) == 2 and row[0].isdecimal()}


def read_rows(entry: FileEntry) -> list[list[str]]:
    """Return the non-empty rows, including any title and header, padded to one length."""
    suffix = get_suffix(entry.name)
    suggestion = "save it as CSV, TSV, JSON lines or parquet"
    if suffix in UNSUPPORTED_FORMATS:
        raise UsageError(f"{entry.name} has the unsupported table format {suffix}: {suggestion}")
    try:
        if suffix == "parquet":
            rows = _read_parquet_rows(entry)
        elif suffix in ("jsonl", "ndjson"):
            rows = _parse_json_rows(_read_text(entry))
        else:
            rows = _parse_delimited_rows(_read_text(entry), is_plain_text=suffix not in ("csv", "tsv"))
    except (ValueError, csv.Error, AttributeError, TypeError) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"{entry.name} does not parse ({reason}): {suggestion}") from error
    width = max(map(len, rows), default=0)
    return [row if len(row) == width else row + [""] * (width - len(row)) for row in rows if any(row)]
