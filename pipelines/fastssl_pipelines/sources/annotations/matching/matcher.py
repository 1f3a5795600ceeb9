"""Finds the image files that a table's cell names, by path, file name or stem."""

import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import chain
from urllib.parse import unquote

from fastssl_pipelines.sources import name_parsing
from fastssl_pipelines.sources.annotations.discovery import TableSpec, get_stem
from fastssl_pipelines.sources.annotations.matching import consistency, paths
from fastssl_pipelines.sources.annotations.matching.paths import Match, Parts, RowPath, derive_stem_key, split_directory
from fastssl_pipelines.sources.file_types import IMAGES
from fastssl_pipelines.sources.listing import EXCLUDED, NOT_INCLUDED, Listing
from fastssl_pipelines.sources.name_parsing import is_archive, is_generic, parse_split, strip_archive_suffix
from fastssl_pipelines.utils.spreadsheets import format_cell

LABEL_STUDIO_UPLOAD = re.compile(r"(?:.*/)?upload/[0-9]+/([0-9a-f]{8}-(.+))")
LABEL_STUDIO_LOCAL_FILE = re.compile(r".*/data/local-files/\?d=")


def normalize_tokens(name: str) -> str:
    """Delimit each word and number with spaces, so that a substring test matches only whole tokens."""
    return f" {' '.join(re.findall(r'[^0-9_ .-]+|[0-9]+', name.casefold()))} "


def _is_wrapper(name: str, row_directory: str, row_name: str) -> bool:
    """Whether the directory or archive `name` identifies no image, so that a row may have `row_name` instead."""
    if is_archive(name):  # a shard
        stem = strip_archive_suffix(name)
        words = name_parsing.split_words(stem)
        return (is_generic(stem) or not words) and words != name_parsing.split_words(row_name)
    return paths.is_absolute(row_directory) and is_generic(name) and not re.search(r"\d", name)


def _is_in_split(directory: str, split: str | None) -> bool:
    return split is not None and split in map(parse_split, directory.split("/"))


def _filter_by_split(matches: list[Match], split: str | None) -> list[Match]:
    if len(matches) < 2:
        return matches
    return [match for match in matches if _is_in_split(match.directory, split)] or matches


def _build_scope_tests(table_path: str) -> list[Callable[[str], bool]]:
    """Return tests of whether a directory is below the table's, is named in its stem, and belongs to its split."""
    base, stem = posixpath.dirname(table_path), get_stem(table_path)
    tokens = normalize_tokens(stem)
    return [
        lambda path: not base or f"{path}/".startswith(f"{base}/"),
        lambda path: any(normalize_tokens(strip_archive_suffix(part)) in tokens for part in path.split("/")),
        lambda path: _is_in_split(path, parse_split(stem)),
    ]


class Matcher:
    """Matches cells to a listing's images. In its methods, `base` is the table's directory within the source."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._align = lru_cache(maxsize=65536)(self._align_directories)

    @cached_property
    def files(self) -> Sequence[int]:
        """The images, including those that globs exclude, whose rows could otherwise match equally named files."""
        return self.listing.select_files(IMAGES, (EXCLUDED, NOT_INCLUDED))

    @cached_property
    def _index(self) -> dict[str, int | dict[str, list[int]]]:
        """The files by stem key and directory. A band file is an alias of its joined image.

        A unique stem maps directly to its file, which saves a dict and a list for most files of a large source.
        """
        listing = self.listing
        index: dict[str, int | dict[str, list[int]]] = {}
        for file in dict.fromkeys([*self.files, *listing.joined_files]):
            key = derive_stem_key(listing.names[file])
            if (entry := index.setdefault(key, file)) != file:
                index[key] = files_by_directory = self._expand_entry(entry)
                files_by_directory.setdefault(listing.get_directory(file).path, []).append(file)
        return index

    def _expand_entry(self, entry: int | dict[str, list[int]]) -> dict[str, list[int]]:
        return {self.listing.get_directory(entry).path: [entry]} if isinstance(entry, int) else entry

    @cached_property
    def _directories_by_suffix(self) -> dict[Parts, set[str]]:
        """The directories by each suffix of their parts. An archive that is not opened counts as a directory."""
        listing = self.listing
        unopened = (file for file, name in enumerate(listing.names) if name.endswith("/") or is_archive(name))
        directories = defaultdict(set)
        for path in chain((directory.path for directory in listing.directories), map(listing.get_path, unopened)):
            parts = split_directory(path)
            for start in range(len(parts)):
                directories[parts[start:]].add(path)
        return directories

    @cached_property
    def _directory_names(self) -> set[str]:
        return {part for directory in self.listing.directories for part in split_directory(directory.path, fold=False)}

    @cached_property
    def _root_depth(self) -> int:
        """The number of leading parts that are the source itself: an archive, and a directory that holds all of it."""
        if not self.listing.archive_name:
            return 0
        top_names = {split_directory(self.listing.get_directory(file).path)[1:2] for file in self.files}
        return 2 if len(top_names) == 1 and any(top_names) else 1

    @cached_property
    def _names_by_upload_name(self) -> dict[str, str]:
        """Label Studio replaces the spaces in an uploaded file's name, and removes its punctuation."""
        names = (self.listing.names[file] for file in self.files)
        return {re.sub(r"[^-\w.]", "", name.replace(" ", "_")): name for name in names}

    @cached_property
    def _paths_by_sample_name(self) -> dict[str, str]:
        """The paths that output tables spell differently: those in archives, and those that a cell must escape."""
        listing = self.listing
        pairs = ((format_cell(listing.get_sample_name(file)), listing.get_path(file)) for file in self.files)
        return {cell: path for cell, path in pairs if not f"/{path}".endswith(f"/{cell}") or "\\" in cell}

    def _parse_path(self, cell: str) -> RowPath:
        """Parse a path, a URL, or a Label Studio reference."""
        if cell in self._paths_by_sample_name:
            return posixpath.split(self._paths_by_sample_name[cell])
        if local_file := LABEL_STUDIO_LOCAL_FILE.match(cell):
            cell = unquote(cell[local_file.end() :])
        elif cell.startswith(("http://", "https://", "file://")):
            cell = unquote(cell.partition("?")[0])
        path = cell.replace("\\", "/")
        if "upload/" in path and (upload := LABEL_STUDIO_UPLOAD.fullmatch(unquote(path))):
            names = (name for name in upload.groups() if derive_stem_key(name) in self._index)
            return "", next(names, None) or self._names_by_upload_name.get(upload[2], upload[2])
        directory, _, name = path.rpartition("/")
        return sys.intern(directory), name

    def _align_directories(self, row_directory: str, directory: str, base: str) -> tuple[Parts, Parts] | None:
        """Return the row's and the file's prefix before their common suffix, or None if they contradict."""
        row_parts, file_parts = split_directory(row_directory), split_directory(directory)
        common = paths.count_common_suffix(row_parts, file_parts)
        row_prefix, file_prefix = row_parts[: len(row_parts) - common], file_parts[: len(file_parts) - common]
        row_names = split_directory(row_directory, fold=False)[len(row_prefix) :]
        file_names = split_directory(directory, fold=False)[len(file_prefix) :]
        for row_name, file_name in zip(row_names, file_names, strict=True):
            if row_name != file_name and row_name in self._directory_names:  # two directories differ only in case
                return None
        if not row_prefix:
            return row_prefix, file_prefix
        # The row's root may have another name than the source, or than the table's directory or one above that.
        table_depth = paths.count_common_suffix(split_directory(base)[::-1], file_prefix[::-1])
        root_depth = max(table_depth, self._root_depth if common else min(self._root_depth, 1))
        names = [part for part in directory.split("/") if part not in ("", ".", "..")]
        for depth in range(root_depth, len(file_prefix)):
            is_repeated = file_parts[depth : depth + 1] == file_parts[depth + 1 : depth + 2]
            if not (is_repeated or _is_wrapper(names[depth], row_directory, row_prefix[-1])):
                return None
        is_other_directory = row_parts[len(row_prefix) - 1 :] in self._directories_by_suffix
        is_root_name = row_prefix[-1] in (*file_prefix[:root_depth], paths.fold_text(self.listing.root.name))
        return None if is_other_directory and not is_root_name else (row_prefix, file_prefix)

    def _list_directory_tiers(self, row_directory: str, base: str) -> Iterator[Collection[str]]:
        """Yield the directories that a row may name: the one relative to `base`, then by longest common suffix."""
        if base:
            relative = split_directory(posixpath.normpath(f"{base}/{row_directory}"))
            yield {path for path in self._directories_by_suffix.get(relative, ()) if split_directory(path) == relative}
        parts = split_directory(row_directory)
        for start in range(len(parts)):
            if directories := self._directories_by_suffix.get(parts[start:]):
                yield directories

    def _find_matches(self, row_directory: str, name: str, base: str) -> list[Match]:
        """Return the files that agree with the row in the most directories."""
        if not name or (entry := self._index.get(derive_stem_key(name))) is None:
            return []
        by_directory = self._expand_entry(entry)
        tiers = self._list_directory_tiers(row_directory, base) if len(by_directory) > 1 else ()
        for directories in chain((sorted(by_directory.keys() & tier) for tier in tiers), [list(by_directory)]):
            if matches := [
                Match(file, directory, *prefixes)
                for directory in directories
                if (prefixes := self._align(row_directory, directory, base))
                for file in by_directory[directory]
            ]:
                return matches
        return []

    def _match_paths(self, row_paths: list[RowPath], spec: TableSpec | None) -> list[list[Match]]:
        base = posixpath.dirname(spec.path) if spec else ""
        rows = [self._find_matches(*path, base) for path in row_paths]
        consistency.filter_row_prefixes(self.listing, row_paths, rows, spec.disk_directory if spec else None)
        consistency.filter_spellings(self.listing, row_paths, rows)
        return rows

    def _resolve_files(self, row: list[Match]) -> list[int]:
        files, joined = [match.file for match in row], self.listing.joined_files
        return list(dict.fromkeys(joined.get(file, file) for file in files)) if joined else files

    def _select_closest(self, path: RowPath, row: list[Match], base: str, split: str | None) -> list[Match]:
        directory, name = path
        listing = self.listing
        tests: list[Callable[[int], bool]] = [
            lambda file: bool(directory) and listing.get_path(file) == posixpath.join(base, directory, name),
            lambda file: _is_in_split(listing.get_directory(file).path, split),
            lambda file: name in (listing.names[file], paths.split_extension(listing.names[file])[0]),
            lambda file: listing.get_directory(file).path == base,
        ]
        for test in tests:
            row = [match for match in row if test(match.file)] or row
        return row

    def has_image_stem(self, cell: str) -> bool:
        """Whether any image has the stem of `cell`, in any directory."""
        return bool(cell) and derive_stem_key(self._parse_path(cell)[1]) in self._index

    def find_candidates(self, cells: Sequence[str], spec: TableSpec | None = None) -> list[list[int]]:
        """Return the files that each cell may name."""
        return list(map(self._resolve_files, self._match_paths(list(map(self._parse_path, cells)), spec)))

    def match_cells(self, cells: Sequence[str], spec: TableSpec, splits: Sequence[str | None]) -> list[list[int]]:
        """Return each cell's candidates, narrowed by the table's path, the other rows and each row's split."""
        base = posixpath.dirname(spec.path)
        row_paths = list(map(self._parse_path, cells))
        rows = self._match_paths(row_paths, spec)
        for is_in_scope in map(cache, _build_scope_tests(spec.path)):
            if 2 * sum(any(is_in_scope(match.directory) for match in row) for row in rows) > sum(map(bool, rows)):
                for row in rows:
                    row[:] = [match for match in row if is_in_scope(match.directory)]
        if len(distinct_splits := set(splits)) > 1:
            rows = list(map(_filter_by_split, rows, splits))
        for split in distinct_splits:  # the rows of each split may be relative to that split's directory
            split_rows = [row for row, row_split in zip(rows, splits, strict=True) if row_split == split]
            consistency.filter_file_prefixes(self.listing, split_rows, base)
        for path, row, split in zip(row_paths, rows, splits, strict=True):
            if len(row) > 1:
                row[:] = self._select_closest(path, row, base, split)
        del row_paths  # lowers the peak memory
        return list(map(self._resolve_files, rows))
