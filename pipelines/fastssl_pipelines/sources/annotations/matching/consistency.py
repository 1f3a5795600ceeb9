"""Removes the matches that other rows of a table contradict. `rows` holds each row's matches, and is modified."""

import filecmp
import os
from collections import Counter
from pathlib import Path

from fastssl_pipelines.sources.annotations.matching import paths
from fastssl_pipelines.sources.annotations.matching.paths import Match, Parts, RowPath, fold_text, split_directory
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.name_parsing import ARCHIVE_SUFFIXES, strip_archive_suffix

MAX_OUTLIER_MATCHES = 5  # rows that match in a subdirectory, when more rows match at their exact paths


def _is_other_file(listing: Listing, path: RowPath, match: Match, table_directory: Path | None) -> bool:
    """Whether the row's directory exists outside the source, and is not a copy of the matched directory."""
    actual = listing.root / listing.get_path(match.file)
    if match.row_prefix[-1] in (fold_text(listing.root.name), *split_directory(match.directory)):
        return False
    for base in filter(None, (table_directory, listing.root, listing.root.parent)):
        directory = base / path[0]
        # Unlike Path's methods, these accept any text.
        if os.path.isfile(directory / path[1]) and os.path.isfile(actual):  # noqa: PTH113
            return not filecmp.cmp(directory / path[1], actual, shallow=False)
        if os.path.isdir(directory):  # noqa: PTH112
            return directory.resolve() != actual.parent.resolve()
        if any(os.path.isfile(f"{directory}{suffix}") for suffix in ARCHIVE_SUFFIXES):  # noqa: PTH113
            return True
    return False


def filter_row_prefixes(
    listing: Listing, row_paths: list[RowPath], rows: list[list[Match]], table_directory: Path | None
) -> None:
    """Remove the matches of rows whose extra leading directories name something other than the source."""
    examples: dict[Parts, tuple[RowPath, Match]] = {}
    for path, row in zip(row_paths, rows, strict=True):
        if row:
            examples.setdefault(row[0].row_prefix, (path, row[0]))
    if not any(examples):
        return
    root_names = (fold_text(listing.root.name), fold_text(strip_archive_suffix(listing.archive_name)))
    source_prefixes = {prefix for prefix in examples if not prefix or prefix[-1] in root_names}
    source_parents = {prefix[:-1] for prefix in source_prefixes if prefix}
    counts = Counter(row[0].row_prefix for row in rows if row)
    is_root_known = bool(source_parents) or counts[()] == max(counts.values())
    # For the source week1/images, the rows of week2/images describe another directory.
    root_parts = split_directory(listing.root.as_posix())
    exact_prefixes = {prefix for prefix in source_prefixes if paths.count_common_suffix(prefix, root_parts) > 1}
    exact_parents = {prefix[:-2] for prefix in exact_prefixes}
    rejected = {prefix for prefix in source_prefixes - exact_prefixes if prefix[1:] and prefix[:-2] in exact_parents}
    for prefix in examples.keys() - source_prefixes:
        path, match = examples[prefix]
        # An absolute path from another machine is plausible if one of its directories agrees with the file's.
        is_plausible = paths.is_absolute(path[0]) and len(prefix) < len(split_directory(path[0]))
        is_plausible &= prefix[:-1] not in source_parents
        if (is_root_known and not is_plausible) or _is_other_file(listing, path, match, table_directory):
            rejected.add(prefix)
    # Rows of several directories that all match one file cannot be distinguished.
    colliding: set[Parts] = set()
    first_prefixes: dict[int, Parts] = {}
    for row in rows:
        if len(row) == 1 and (prefix := row[0].row_prefix) not in rejected:
            first_prefix = first_prefixes.setdefault(row[0].file, prefix)
            if first_prefix[-1:] != prefix[-1:]:
                colliding |= {first_prefix, prefix}
    rejected |= colliding - source_prefixes
    for row in rows:
        row[:] = [match for match in row if match.row_prefix not in rejected]


def filter_file_prefixes(listing: Listing, rows: list[list[Match]], base: str) -> None:
    """If rows are exact paths from one directory, a row whose file is missing does not match in a subdirectory."""
    counts = Counter(prefix for row in rows for prefix in {match.file_prefix for match in row})
    if len(counts) < 2:
        return
    common_prefix = tuple(os.path.commonprefix(list(counts)))  # noqa: RUF071
    roots = (split_directory(base), split_directory(listing.archive_name), (), common_prefix)
    if (root := next((root for root in roots if root in counts), None)) is None:
        return
    # A few images beside the class directories do not make the root the table's directory.
    if 4 * counts[root] < max(len(counts), *counts.values()):
        return
    shadowed = {match.file_prefix for row in rows if any(match.file_prefix == root for match in row) for match in row}
    rejected = (shadowed | {prefix for prefix, count in counts.items() if count <= MAX_OUTLIER_MATCHES}) - {root}
    for row in rows:
        row[:] = [match for match in row if match.file_prefix not in rejected]


def filter_spellings(listing: Listing, row_paths: list[RowPath], rows: list[list[Match]]) -> None:
    """Another extension or case matches only if the table does not use those to distinguish files."""
    file_names = listing.names

    def is_equivalent(name: str, match: Match) -> bool:
        return paths.derive_name_key(file_names[match.file]) == paths.derive_name_key(name)

    exact_files = set()
    exact_counts, inexact_counts = Counter[str](), Counter[str]()
    strict_extensions = set()
    for (_, name), row in zip(row_paths, rows, strict=True):
        if row and (extension := paths.split_extension(name)[1]):
            exact = [match.file for match in row if file_names[match.file] == name]
            exact_files.update(exact)
            is_exact = exact or any(is_equivalent(name, match) for match in row)
            (exact_counts if is_exact else inexact_counts)[extension] += 1
            if 0 < len(exact) < len(row):
                strict_extensions.add(extension)
    strict_extensions |= {extension for extension, count in exact_counts.items() if count >= inexact_counts[extension]}

    def is_compatible(name: str, match: Match) -> bool:
        if file_names[match.file] == name or not (extension := paths.split_extension(name)[1]):
            return True
        return match.file not in exact_files and (extension not in strict_extensions or is_equivalent(name, match))

    for (_, name), row in zip(row_paths, rows, strict=True):
        row[:] = [match for match in row if is_compatible(name, match)]
