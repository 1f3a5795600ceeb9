"""Names several sources, and derives the read options of each from those that the user passed for all."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from fastssl_pipelines.sources.annotations.table_assignment import assign_tables
from fastssl_pipelines.sources.file_types import IMAGES
from fastssl_pipelines.sources.read_options import NONE, ReadOptions
from fastssl_pipelines.sources.source import Source
from fastssl_pipelines.storage.dataset import PreparedDataset, is_prepared_dataset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.remote import is_absolute_location
from fastssl_pipelines.utils.terminal import logger


def _is_file_source(name: str) -> bool:
    return is_absolute_location(name) and not is_prepared_dataset(name)


def _skips_subdirectory(source_path: str, relative_path: str) -> bool:
    """Whether the source reads no file below `relative_path`, as for a directory beside train/ and test/."""
    with suppress(UsageError):  # preparing the source reports it
        layout = Source(source_path).layout
        files = chain(layout.listing.select_files(IMAGES), layout.container_files)
        return not any(layout.listing.get_path(file).startswith(f"{relative_path}/") for file in files)
    return False


def is_nested_source(name: str, names: Sequence[str]) -> bool:
    """Whether the directory `name` is read as part of another of `names`. Files are compared by content instead."""
    for parent in (parent for parent in names if name.startswith(f"{parent}/") and not Path(name).is_file()):
        if (
            _is_file_source(name)
            and _is_file_source(parent)
            and not _skips_subdirectory(parent, name[len(parent) + 1 :])
        ):
            logger.info(f"{name} is inside {parent}, so it is read once, as part of that")
            return True
    return False


def make_short_names(names: Sequence[str]) -> list[str]:
    """Return the shortest path suffixes that tell `names` apart. They prefix the names of each source's images."""
    paths = [Path(name.lstrip("/")).parts for name in names]
    for length in range(1, max(map(len, paths)) + 1):
        if len(set(short_names := ["/".join(parts[-length:]) for parts in paths])) == len(names):
            return short_names
    return [f"{name}-{index + 1}" for index, name in enumerate(short_names)]  # in-memory sources of one type


def _read_image_stems(dataset: PreparedDataset) -> set[str]:
    return {Path(name).stem for split in dataset.manifest.splits for name in dataset.read_names(split)}


def derive_source_options(names: Sequence[str], options: ReadOptions) -> list[ReadOptions]:
    """Options for files skip prepared, built-in and in-memory sources. A table applies to the sources it describes."""
    decoding_options = ReadOptions(bands=options.bands, axes=options.axes, tile=options.tile)
    paths = dict(zip(make_short_names(names), names, strict=True))
    # A Hugging Face id is the only relative name with a slash.
    has_files = [_is_file_source(name) or ("/" in name and not is_absolute_location(name)) for name in names]
    if not any(has_files) and options not in (decoding_options, decoding_options._replace(labels=NONE)):
        raise UsageError(f"{options} cannot apply, since every source is prepared, built in or in memory: remove it")
    results = [options if is_file_source else decoding_options for is_file_source in has_files]
    if not options.label_tables:
        return results
    unlabeled_options = options.remove_resets()._replace(labels=NONE, groups=NONE)
    layouts = {
        short_name: Source(name, read_options=unlabeled_options).layout
        for short_name, name in paths.items()
        if _is_file_source(name)
    }
    listings = {short_name: layout.listing for short_name, layout in layouts.items() if layout.image_files}
    prepared_stems = {
        short_name: _read_image_stems(PreparedDataset(name))
        for short_name, name in paths.items()
        if is_absolute_location(name) and not _is_file_source(name)
    }
    tables = assign_tables(listings, prepared_stems, options.label_tables)
    return [result.replace_labels(tables.get(short_name)) for short_name, result in zip(paths, results, strict=True)]
