"""Selects the files to read as tables: those that --labels names, and the relevant ones in the source."""

import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastssl_pipelines.sources import name_parsing
from fastssl_pipelines.sources.annotations.columns import LABEL_WORDS
from fastssl_pipelines.sources.annotations.group_columns import is_group_candidate
from fastssl_pipelines.sources.annotations.parsing import make_entry, read_head_cells
from fastssl_pipelines.sources.file_types import IMAGE_INDEX_FILE, IMAGES, TABLES, TEXT_TABLE_PATTERN, get_suffix
from fastssl_pipelines.sources.files import FileEntry
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.name_parsing import PARTITION_WORDS, is_plain_split, make_word_set, split_words
from fastssl_pipelines.sources.read_options import FROM_DIRECTORIES, NONE
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.mirrors import get_local_path
from fastssl_pipelines.utils.remote import is_url

STANDARD_NAME_WORDS = make_word_set("label labels metadata annotations groundtruth truth gt split splits partition")
PREDICTION_WORDS = make_word_set("submission pred preds predicted predictions results")
ANNOTATION_WORDS = LABEL_WORDS | PARTITION_WORDS | set(name_parsing.SPLIT_WORDS)
UNSUPPORTED_SUFFIXES = (".json", ".mat", ".xlsx", ".xls", ".pkl")


class TableSpec(NamedTuple):
    """A table file, with the options of `--labels FILE[:COLUMN|:multi=COLUMN|:train=N]` if it is explicit."""

    entry: FileEntry
    path: str  # relative to the source, or only the file name if the table is outside it
    is_explicit: bool = False
    column: str | None = None
    train_value: str | None = None  # the number that denotes the training split
    is_multi_label: bool = False  # whether each cell of `column` is a list of labels

    @property
    def requires_labels(self) -> bool:
        return self.is_explicit and self.train_value is None

    @property
    def disk_directory(self) -> Path | None:
        """None for an archive member."""
        return Path(self.entry.location).parent if isinstance(self.entry.location, str) else None


def get_stem(path: str) -> str:
    return posixpath.basename(path).rpartition(".")[0]


def parse_table_split(path: str) -> str | None:
    return name_parsing.parse_split(get_stem(path))


def has_standard_name(path: str) -> bool:
    stem = get_stem(path)
    words = set(split_words(stem))
    is_standard = bool(words & STANDARD_NAME_WORDS) or is_plain_split(stem) or stem == "_classes"  # Roboflow's name
    return is_standard and words.isdisjoint(PREDICTION_WORDS)


def is_standard_table(path: str) -> bool:
    """Whether the file name alone identifies an annotation file. Any parquet file of image paths is one."""
    name = posixpath.basename(path)
    if get_suffix(name) == "txt":
        return bool(TEXT_TABLE_PATTERN.fullmatch(name.lower()))
    return has_standard_name(name) or name.endswith(".parquet")


def parse_table_argument(argument: str) -> list[tuple[Path, str | None]]:
    """Return the interpretations of FILE or FILE:OPTION, since a file name may contain a colon."""
    file, colon, option = argument.rpartition(":")
    candidates = [(argument, None), *([(file, option)] if colon and not option.startswith("//") else [])]
    return [(get_local_path(name) if is_url(name) else Path(name), option) for name, option in candidates]


def _resolve_table_url(argument: str, listing: Listing) -> str:
    """Return a URL inside a remote source as a path under `listing.root`, so that it matches a listed file."""
    if listing.remote and argument.startswith(f"{listing.remote.root_url}/"):
        return f"{listing.root}{argument.removeprefix(listing.remote.root_url)}"
    return argument


def _make_relative(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _find_table_on_disk(argument: str, root: Path) -> tuple[Path, str | None] | None:
    """Search the working directory, and then the source's `root`."""
    for path, option in parse_table_argument(argument):
        for candidate in (path, root / _make_relative(path)):
            if candidate.is_file():
                return candidate.resolve(), option
    return None


def locate_explicit_table(listing: Listing, argument: str) -> TableSpec:
    """Return the table that the --labels `argument` names, on disk or in an archive of the source."""

    def make_spec(entry: FileEntry, path: str, option: str | None) -> TableSpec:
        if option and option.startswith("train="):
            return TableSpec(entry, path, is_explicit=True, train_value=option.removeprefix("train="))
        if option and option.startswith("multi="):
            return TableSpec(entry, path, is_explicit=True, column=option.removeprefix("multi="), is_multi_label=True)
        return TableSpec(entry, path, is_explicit=True, column=option)

    argument = _resolve_table_url(argument, listing)
    if on_disk := _find_table_on_disk(argument, listing.root):
        path, option = on_disk
        name = path.relative_to(listing.root).as_posix() if path.is_relative_to(listing.root) else path.name
        return make_spec(make_entry(path)._replace(name=name), name, option)
    for path, option in parse_table_argument(argument):
        relative_path = str(_make_relative(path)).removeprefix(f"{listing.root}/")
        for file, name in enumerate(listing.names):
            if name == path.name and relative_path in (listing.get_path(file), listing.get_entry(file).name):
                return make_spec(listing.get_entry(file), listing.get_path(file), option)
    raise UsageError(f"{argument} does not exist: expected a table, {FROM_DIRECTORIES} or {NONE} for --labels")


def _remove_sidecar_files(listing: Listing, files: list[int]) -> list[int]:
    """Remove the files that describe a single image, such as YOLO's train_1.txt for train_1.jpg."""
    stems = {get_stem(listing.names[file]) for file in files}
    image_names = (name for name, kind in zip(listing.names, listing.kinds, strict=True) if kind == IMAGES)
    image_stems = stems.intersection(map(get_stem, image_names)) if stems else set()
    return [file for file in files if get_stem(listing.names[file]) not in image_stems]


def _has_annotation_words(listing: Listing, file: int, group_column: str | None) -> bool:
    """Read only the head of the file, since an unrelated table may be very large."""
    name = listing.names[file]
    if PREDICTION_WORDS.intersection(split_words(name)):
        return False
    if name.lower() == IMAGE_INDEX_FILE or name_parsing.has_split_word(name):
        return True
    cells = read_head_cells(listing.get_entry(file))
    return any(ANNOTATION_WORDS & set(split_words(cell)) or is_group_candidate(cell, group_column) for cell in cells)


def discover_tables(listing: Listing, group_column: str | None) -> list[int]:
    """Return the tables with a standard name, and those whose name or first lines mention labels, splits or groups."""
    tables = listing.select_files(TABLES)
    nonstandard = [file for file in tables if not is_standard_table(listing.names[file])]
    candidates = [] if listing.dataset_name else _remove_sidecar_files(listing, nonstandard)
    relevant = {file for file in candidates if _has_annotation_words(listing, file, group_column)}
    return sorted(set(tables) - set(nonstandard) | relevant)


def list_table_paths(listing: Listing, arguments: Sequence[str], group_column: str | None = None) -> list[Path]:
    """Return the paths of the tables that `read_tables` reads, except archive members."""
    paths = [listing.root / listing.get_path(file) for file in discover_tables(listing, group_column)]
    explicit_paths = []
    for argument in (_resolve_table_url(argument, listing) for argument in arguments):
        if table := _find_table_on_disk(argument, listing.root):
            explicit_paths.append(table[0])
        elif listing.remote:
            explicit_paths += [listing.root / _make_relative(path) for path, _ in parse_table_argument(argument)]
    return explicit_paths + paths


def find_unsupported_split_file(listing: Listing) -> str | None:
    """Return the path of a file that is named like a list of evaluation images, in a format without a fixed schema."""

    def is_evaluation_list(name: str) -> bool:
        is_evaluation_split = is_plain_split(get_stem(name)) and parse_table_split(name) != "train"
        return is_evaluation_split or not PARTITION_WORDS.isdisjoint(split_words(get_stem(name)))

    unsupported = (file for file, name in enumerate(listing.names) if name.endswith(UNSUPPORTED_SUFFIXES))
    files = [file for file in unsupported if not listing.skip_reasons[file] and is_evaluation_list(listing.names[file])]
    return next(map(listing.get_path, _remove_sidecar_files(listing, files)), None)
