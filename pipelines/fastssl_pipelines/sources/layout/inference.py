"""Combines directory names, file names and annotation files into each file's split, label and groups."""

from array import array
from collections import Counter
from collections.abc import Collection
from functools import cache
from itertools import chain

from fastssl_pipelines.sources.annotations.discovery import find_unsupported_split_file
from fastssl_pipelines.sources.annotations.reader import read_tables
from fastssl_pipelines.sources.annotations.result import TableAnnotations
from fastssl_pipelines.sources.annotations.split_merging import get_split_priority
from fastssl_pipelines.sources.file_types import (
    ARCHIVES,
    CLASS_FILES,
    IMAGES,
    MAX_ILLUSTRATION_COUNT,
    TABLES,
    summarize_file_types,
)
from fastssl_pipelines.sources.layout import classes
from fastssl_pipelines.sources.layout.band_files import join_band_files
from fastssl_pipelines.sources.layout.classes import ClassPath
from fastssl_pipelines.sources.layout.group_directories import mark_default_groups, mark_requested_groups
from fastssl_pipelines.sources.layout.group_keys import GroupFinder
from fastssl_pipelines.sources.layout.masks import find_masks
from fastssl_pipelines.sources.layout.pairs import find_parallel_directories
from fastssl_pipelines.sources.layout.splits import mark_splits, parse_file_name_splits
from fastssl_pipelines.sources.layout.tree import Node, build_tree, is_negligible
from fastssl_pipelines.sources.listing import JOINED, MASK, OUTLIER, OUTSIDE_SPLITS, Listing
from fastssl_pipelines.sources.name_parsing import is_unlabeled, parse_split
from fastssl_pipelines.sources.read_options import FROM_DIRECTORIES, NONE, ReadOptions
from fastssl_pipelines.sources.samples import Label, describe_groups, parse_label
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list

NON_CONTAINER_KINDS = (None, IMAGES, ARCHIVES, TABLES, CLASS_FILES)
DirectoryPaths = dict[str, ClassPath]


def _is_one_to_one(pairs: Collection[tuple[Label | None, Label]]) -> bool:
    """Whether the distinct (directory label, table label) `pairs` describe one partition under different names."""
    directory_labels = {label for label, _ in pairs}
    return None not in directory_labels and len(directory_labels) == len(pairs) == len({label for _, label in pairs})


class SourceLayout:
    """The inferred structure of a source. Construction also completes `listing.skip_reasons`.

    Attributes:
        splits, origins, labels: For each file of the listing, its split, what determined that, and its label.
        groups: The group keys of each file that has any.
        image_files, container_files: The indices of the files that hold one image and many images.
        ambiguities: A message for each decision with two likely outcomes, which names the flag for each.
        notes: Messages about the other decisions.
    """

    def __init__(self, listing: Listing, options: ReadOptions) -> None:
        listing.open_archives()
        self.listing = listing
        self.ambiguities: list[str] = []
        self.notes: list[str] = []
        masks = listing.select_requested_masks()
        masks += self._skip_masks()
        if bands := join_band_files(listing):
            masks += self._skip_masks()  # those that are named after a joined image
            count = sum(not listing.skip_reasons[file] for file in listing.band_files)
            self.notes.append(f"{count:,} images are joined from a file for each band, in the order {' '.join(bands)}")
        self.splits: list[str | None] = [None] * len(listing.names)
        self.origins = [""] * len(listing.names)
        self.labels: list[Label | None] = [None] * len(listing.names)
        self.image_files = listing.select_files(IMAGES)
        containers = (file for file, kind in enumerate(listing.kinds) if kind not in NON_CONTAINER_KINDS)
        self.container_files = [file for file in containers if not listing.skip_reasons[file]]
        self._files = self.image_files + array("i", self.container_files)
        self._directories = [listing.directories[index].path for index in listing.directory_indices]  # by file

        annotations = self._read_annotations(options)
        # A --labels table that provides only splits does not determine where the labels come from.
        label_source = options.labels if annotations.is_explicit or options.labels in (FROM_DIRECTORIES, NONE) else None
        if label_source is None:
            self._read_class_files(annotations)
        table_classes = {label.name.casefold() for label in set(annotations.labels.values())}
        is_label_source_known = bool(label_source or table_classes or self.container_files)
        force_classes = label_source == FROM_DIRECTORIES

        counts = self._count_images_by_directory()
        root = build_tree(counts)
        # Ambiguous directories are splits if the labels come from elsewhere.
        mark_splits(root, not force_classes if is_label_source_known else None, table_classes, self.ambiguities)
        mark_default_groups(root, find_parallel_directories(listing, counts, masks))
        level = options.group_level
        group_directories = mark_requested_groups(root, counts, level, listing.archive_name) if level else {}
        class_paths, directory_labels = self._infer_classes(root, force_classes, log_failure=not is_label_source_known)

        self._assign_splits(class_paths, annotations)
        self._assign_labels(directory_labels if label_source in (None, FROM_DIRECTORIES) else {}, annotations)
        self._skip_outliers(class_paths)
        class_names = table_classes or {label.name.casefold() for label in directory_labels.values()}
        self.groups = dict(annotations.groups)
        finder = GroupFinder(listing, self._files, root, self.labels, class_names)
        if level:
            self._add_groups(f"--groups {level}", finder.derive_requested_groups(group_directories, level))
        elif options.groups is None and not listing.dataset_name:
            self._add_default_groups(finder, has_table_labels=bool(annotations.labels))
        has_only_train_images = self.image_files and {"val", "test"}.isdisjoint(self.splits)
        if has_only_train_images and (path := find_unsupported_split_file(listing)):
            self.ambiguities.append(
                f"{path} appears to list test images, in an unsupported format: "
                f"pass --labels a CSV file with a split column, or --exclude '{path}' to train on all images"
            )

    def _skip_masks(self) -> list[int]:
        masks = find_masks(self.listing, self.listing.select_files(IMAGES))
        for file in masks:
            self.listing.skip_reasons[file] = MASK
        return masks

    def _read_annotations(self, options: ReadOptions) -> TableAnnotations:
        if not self.image_files:
            if self.container_files and options.label_tables:
                flag = ReadOptions(options.labels)
                raise UsageError(f"{flag} requires image files, and the source has none: remove it")
            return TableAnnotations()
        annotations = read_tables(self.listing, options.labels, options.group_column)
        self.ambiguities += annotations.ambiguities
        self.notes += annotations.notes
        return annotations

    def _read_class_files(self, annotations: TableAnnotations) -> None:
        """Add the labels of WebDataset's .cls files, whose key ends at the last or the first dot of an image's name."""
        listing = self.listing
        parse_text = cache(parse_label)
        labels = {}
        for file in listing.select_files(CLASS_FILES):
            key = listing.directory_indices[file], listing.names[file].removesuffix(".cls")
            labels[key] = parse_text(listing.read_class_file(file))
        if not labels:
            return
        for file in self.image_files:
            index, name = listing.directory_indices[file], listing.names[file]
            if label := labels.get((index, name.rpartition(".")[0])) or labels.get((index, name.partition(".")[0])):
                annotations.labels[file] = label
        annotations.label_tables.append(".cls files")

    def _count_images_by_directory(self) -> Counter[str]:
        counts = Counter(map(self._directories.__getitem__, self.image_files))
        videos = filter(self.listing.is_video, self.image_files)
        for file in chain(self.container_files, videos):  # the actual count is unknown, but never negligible
            counts[self._directories[file]] += MAX_ILLUSTRATION_COUNT + 1
        return counts

    def _infer_classes(self, root: Node, force: bool, log_failure: bool) -> tuple[DirectoryPaths, dict[str, Label]]:
        """Return the class paths and the labels by directory path. `force` is set by `--labels folders`."""
        paths = dict(classes.iterate_class_paths(root))
        names = classes.infer_directory_classes(paths, force)
        has_group_directories = any(node.group_kind for node in root.walk() if node is not root)
        if force and len(set(names.values())) < 2:
            if has_group_directories:  # then the user declares them to be classes
                for node in root.walk():
                    node.group_kind = None
                return self._infer_classes(root, force, log_failure)
            paths = dict.fromkeys(paths, ClassPath())  # every directory is a class, even one named like a split
            names = {node: node.name for node in paths if node is not root}
            if (count := len(set(names.values()))) < 2:
                raise UsageError(f"--labels folders found {count} class directories: expected at least 2")
        elif not force and classes.has_shard_directories(self.listing, self.image_files, {node.path for node in names}):
            names = {}
        has_candidates = has_group_directories or len({path.names for path in paths.values()} - {()}) > 1
        if log_failure and has_candidates and not names:
            self.notes.append("The directories do not look like classes: if they are, pass --labels folders")
        labels = {name: Label(0, name) for name in names.values()}
        return {node.path: paths[node] for node in paths}, {node.path: labels[names[node]] for node in names}

    def _assign_splits(self, class_paths: DirectoryPaths, annotations: TableAnnotations) -> None:
        listing = self.listing
        nodes = {directory: path.split_node for directory, path in class_paths.items() if path.split_node}
        directory_splits = {directory: (node.split, f"{node.path}/") for directory, node in nodes.items()}
        for file in self._files if nodes else ():
            self.splits[file], self.origins[file] = directory_splits.get(self._directories[file], (None, ""))
        for file, (split, table) in annotations.splits.items():
            if get_split_priority(split) > get_split_priority(self.splits[file]):
                self.splits[file], self.origins[file] = split, table
        for file in self.container_files:
            self.splits[file] = max(parse_split(listing.names[file]), self.splits[file], key=get_split_priority)
            self.origins[file] = listing.get_path(file)
        if not nodes and not annotations.splits:
            files = [file for file in self.image_files if not class_paths[self._directories[file]].is_unlabeled]
            name_splits = parse_file_name_splits([listing.names[file] for file in files])
            for file, name_split in zip(files, name_splits or (), strict=False):
                self.splits[file], self.origins[file] = name_split, "the file names"

    def _assign_labels(self, directory_labels: dict[str, Label], annotations: TableAnnotations) -> None:
        """Tables take precedence. Directories label the other images, unless they contradict a table."""
        table_labels, tables = annotations.labels, annotations.label_tables
        (self.notes if directory_labels or table_labels else self.ambiguities).extend(annotations.label_ambiguities)
        pairs = {(directory_labels.get(self._directories[file]), label) for file, label in table_labels.items()}
        conflicts = [(old, new) for old, new in pairs if old and old.name.casefold() != new.name.casefold()]
        if annotations.is_fallback and _is_one_to_one(pairs):
            table_labels, tables = {}, []
        elif conflicts:
            names = {label.name.casefold() for label in directory_labels.values()}
            has_same_classes = names.issuperset(label.name.casefold() for _, label in conflicts)
            if has_same_classes or (annotations.is_column_inferred and not _is_one_to_one(conflicts)):
                directory_label, table_label = min(conflicts)
                self.ambiguities.append(
                    f"{tables[0]} has the label {table_label.name!r} for an image in the directory "
                    f"{directory_label.name!r}: pass --labels '{tables[0]}' or --labels folders"
                )
            directory_labels = {}
        spellings = {new: new for _, new in pairs} | {new: old for old, new in pairs if old and directory_labels}
        for file in self._files:
            label = table_labels.get(file)
            self.labels[file] = spellings[label] if label else directory_labels.get(self._directories[file])
        if origins := (["the directory names"] if directory_labels and not self.container_files else []) + tables:
            self.notes.insert(0, f"Labels are from {format_truncated_list(origins)}")

    def _skip_outliers(self, class_paths: DirectoryPaths) -> None:
        """Skip the images outside the split directories, or a few images outside the labelled directories."""
        listing = self.listing
        splits = {path.split for path in class_paths.values()} - {None}
        # A directory named `unlabelled` holds training images.
        outside = {directory for directory, path in class_paths.items() if not (path.split or is_unlabeled(directory))}
        files = [file for file in self.image_files if not self.splits[file] and self._directories[file] in outside]
        reason = None
        if "train" in splits and len(splits) > 1:
            reason = OUTSIDE_SPLITS if 2 * len(files) < len(self.image_files) else None
        elif labeled := {listing.directory_indices[file] for file in self.image_files if self.labels[file]}:
            files = [file for file in files if listing.directory_indices[file] not in labeled]
            reason = OUTLIER if is_negligible(len(files), len(self.image_files)) else None
        for file in files if reason else ():
            listing.skip_reasons[file] = reason

    def _add_groups(self, origin: str, keys: dict[int, str]) -> None:
        self.notes.append(describe_groups(origin, keys.values()))
        for file, key in keys.items():
            self.groups[file] = (*self.groups.get(file, ()), key)

    def _add_default_groups(self, finder: GroupFinder, has_table_labels: bool) -> None:
        table_keys = {file: keys[0] for file, keys in self.groups.items() if len(keys) == 1}
        if not has_table_labels and len(table_keys) == len(self.groups) and finder.is_equivalent_to_classes(table_keys):
            self.groups = {}
            self.notes.append("The table's groups are ignored, because they repeat the class directories")
        for origin, keys in finder.find_default_groups(has_groups=bool(self.groups)):
            self._add_groups(origin, keys)

    def describe_skipped_files(self, ignored_reasons: Collection[str | None] = ()) -> list[str]:
        """Return a line with the file count and an example for each skip reason, except `ignored_reasons`."""
        listing = self.listing
        lines = []
        for reason, count in Counter(filter(None, listing.skip_reasons)).most_common():
            if reason != JOINED and reason not in ignored_reasons:
                example = listing.get_path(listing.skip_reasons.index(reason))
                lines.append(f"Left out {count:,} ({reason}){': ' if count == 1 else ', such as '}{example}")
        unread_kinds = (None,) if self.image_files else (None, TABLES, CLASS_FILES)
        files = zip(listing.names, listing.kinds, listing.skip_reasons, strict=True)
        if unread := [name for name, kind, reason in files if kind in unread_kinds and not reason]:
            lines.append(f"Left out {len(unread):,} (not images that fastssl reads): {summarize_file_types(unread)}")
        return lines
