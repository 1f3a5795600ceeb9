"""The labelled images that --labelled names: class directories, any other source with labels, or tables."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from fastssl.curation.selected_images import locate_selected_images
from fastssl.inference.embedding import Embedder
from fastssl.inference.embedding_set import EmbeddedSample, Embeddings
from fastssl_pipelines.sources.annotations import labeled_samples as tables
from fastssl_pipelines.sources.read_options import NONE, ReadOptions
from fastssl_pipelines.sources.source import Source
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.remote import is_url
from fastssl_pipelines.utils.spreadsheets import normalize_spellings
from fastssl_pipelines.utils.terminal import logger


def as_source_list(labelled: Any) -> list[Any]:
    """A list of paths is several sources. Any other list is one source, of images."""
    if isinstance(labelled, list | tuple) and all(isinstance(source, str | Path) for source in labelled):
        return list(labelled)
    return [] if labelled is None else [labelled]


def get_label_ambiguity(embeddings: Embeddings) -> str | None:
    """Return the reason why the source's labels were not read, if they are ambiguous."""
    source = embeddings.image_source.source if embeddings.image_source else None
    return next(iter(source.layout.ambiguities), None) if isinstance(source, Source) else None


def _load_table_samples(
    embedder: Embedder, spec: str, table: Path, embeddings: Embeddings, options: ReadOptions
) -> list[EmbeddedSample]:
    """Return the samples of `table`, which `spec` names as FILE or FILE:COLUMN. `options` has no globs or labels.

    Rows name images of `embeddings`, unless they hold the checksums or paths of other files with the same names.
    """
    if selection := tables.read_selection(table):
        by_row = tables.annotate_selection(selection, spec, options.group_column)
        locations = locate_selected_images(embedder, embeddings, options, table, selection, by_row)
        return [EmbeddedSample(images, index, *by_row[row]) for row, images, index in locations]
    # --labels none also overrides the globs that a directory was last prepared with.
    unfiltered = options._replace(labels=NONE, groups=None)
    root = Path(embeddings.image_source.name if embeddings.image_source else "")
    files = tables.list_referenced_files(table)
    if is_elsewhere := bool(embeddings.image_source) and not all(file.is_relative_to(root) for file in files):
        root = Path(os.path.commonpath([file.parent for file in files]))
        embeddings = embedder.load_or_embed(root, unfiltered, {file.relative_to(root).as_posix() for file in files})
    image_source = embeddings.image_source
    source, root = (image_source.source, Path(image_source.name)) if image_source else (None, root)
    listing = source.layout.listing if isinstance(source, Source) and source.layout.image_files else None
    annotations = tables.annotate_names(embeddings.names, root, listing, table, spec, options.group_column)
    embedding_sets = [embeddings]
    excluded = annotations.keys() - {*embeddings.names, *image_source.skipped} if image_source else None
    if image_source and excluded and not is_elsewhere:
        logger.info(f"{len(excluded):,} row(s) of {table.name} name images that --include or --exclude filters out")
        embedding_sets.append(embedder.load_or_embed(image_source.name, unfiltered._replace(tile=0), excluded))
    return [
        EmbeddedSample(images, row, *annotations[name])
        for images in embedding_sets
        for row, name in enumerate(images.names)
        if name in annotations
    ]


def embed_with_labels(
    embedder: Embedder, source: Any, labeled_sources: list[Any], options: ReadOptions
) -> tuple[Embeddings, list[EmbeddedSample]]:
    """Return the embeddings of `source`, and the labelled samples of `labeled_sources` or by default of `source`."""
    embedder.match_preprocessing(source, *labeled_sources)
    if not labeled_sources:
        embeddings = embedder.load_or_embed(source, options)
        return embeddings, embeddings.list_labeled_samples()
    # The globs apply to `source`, and --labels to `labeled_sources`, which are read first because they are small.
    unfiltered = options._replace(include=None, exclude=None)
    table_paths = [tables.resolve_label_table(labeled_source) for labeled_source in labeled_sources]
    if options.labels and all(table_paths):
        raise UsageError("--labels applies to a --labelled directory: for a table, pass --labelled FILE:COLUMN")
    samples = []
    for labeled_source in (item for item, table in zip(labeled_sources, table_paths, strict=True) if not table):
        embeddings = embedder.load_or_embed(labeled_source, unfiltered)
        if not any(embeddings.labels):
            name = embeddings.image_source.name if embeddings.image_source else labeled_source
            message = f"--labelled {name} has no labels: pass a directory for each class, or a table of labels"
            raise UsageError(get_label_ambiguity(embeddings) or message)
        samples += embeddings.list_labeled_samples()
    # The --groups column may exist only in a --labelled table.
    has_table_groups = any(table and tables.has_column(table, options.group_column) for table in table_paths)
    source_options = options._replace(labels=None, groups=None if has_table_groups else options.groups)
    embeddings = embedder.load_or_embed(source, source_options)
    for labeled_source, table in zip(labeled_sources, table_paths, strict=True):
        if table:
            spec = labeled_source if is_url(labeled_source) else str(Path(labeled_source).expanduser().absolute())
            samples += _load_table_samples(embedder, spec, table, embeddings, unfiltered._replace(labels=None))
    if any(table_paths):
        spellings = normalize_spellings((sample.label for sample in samples), logger.info)
        samples = [sample._replace(label=spellings[sample.label]) for sample in samples]
    # A later table overrides an earlier one.
    return embeddings, list({(sample.name, sample.hash): sample for sample in samples}.values())


def get_known_labels(embeddings: Embeddings, samples: list[EmbeddedSample]) -> dict[int, str]:
    """Return the label of each row of `embeddings` that is one of `samples`, or an unambiguous duplicate of one."""
    labels_by_hash = defaultdict(set)
    for sample in samples:
        labels_by_hash[sample.hash].add(sample.label)
    unique_labels = {image_hash: min(labels) for image_hash, labels in labels_by_hash.items() if len(labels) == 1}
    duplicates = {row: unique_labels[key] for row, key in enumerate(embeddings.hashes) if key in unique_labels}
    return duplicates | {sample.row: sample.label for sample in samples if sample.embeddings is embeddings}
