"""Assigns each image file its group keys, from directories, file names and DICOM headers."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from fastssl_pipelines.decoding.images import read_patient_id
from fastssl_pipelines.sources.annotations.group_columns import has_one_group_per_class
from fastssl_pipelines.sources.file_types import KIND_BY_SUFFIX, get_suffix
from fastssl_pipelines.sources.layout.group_directories import CODE, DATE, IDENTIFIER, PAIR, derive_directory_keys
from fastssl_pipelines.sources.layout.identifiers import Identifier, has_full_date, parse_identifier, parse_video_name
from fastssl_pipelines.sources.layout.tree import Node
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.name_parsing import MISSING_VALUES, is_generic
from fastssl_pipelines.sources.samples import Label
from fastssl_pipelines.utils.errors import UsageError

Keys = dict[int, str]  # a group key for each file index that has one
SAMPLED_NAME_COUNT = 200
MAX_PATIENT_FRACTION = 0.9  # of the DICOM files
MIN_UNNAMED_GROUP_COUNT = 10  # for top-level directories whose names do not identify them as groups


class GroupFinder:
    def __init__(
        self, listing: Listing, files: Sequence[int], root: Node, labels: Sequence[Label | None], class_names: set[str]
    ) -> None:
        """`labels` has an entry for every file of `listing`. `class_names` are casefolded."""
        self.listing = listing
        self.files = files
        self.root = root
        self.labels = labels
        self.class_names = class_names

    @cached_property
    def _ancestors(self) -> dict[str, tuple[Node, ...]]:
        """For each directory with images, the nodes from below the root down to itself."""
        ancestors: dict[Node, tuple[Node, ...]] = {self.root: ()}
        for node in self.root.walk():
            ancestors |= {child: (*ancestors[node], child) for child in node.children}
        return {node.path: nodes for node, nodes in ancestors.items() if node.direct_count}

    def _expand_to_files[Value](self, values: Mapping[str, Value]) -> dict[int, Value]:
        if not values:
            return {}
        return {file: values[path] for file in self.files if (path := self.listing.get_directory(file).path) in values}

    def is_equivalent_to_classes(self, keys: Keys) -> bool:
        return has_one_group_per_class((label, key) for file, key in keys.items() if (label := self.labels[file]))

    def _has_restarting_ids(self, identifiers: Mapping[int, tuple[Identifier, str]]) -> bool:
        """Whether most ids that occur in several directories have an equally named file in each."""
        first_parents: dict[str, str] = {}
        repeated = set()
        for file, (identifier, parent) in identifiers.items():
            if first_parents.setdefault(self.listing.get_path(file).removeprefix(parent), parent) != parent:
                repeated.add(identifier)
        parent_counts = Counter(identifier for identifier, _ in set(identifiers.values()))
        return 2 * len(repeated) > sum(count > 1 for count in parent_counts.values())

    def _format_identifiers(self, identifiers: Mapping[int, tuple[Identifier, str]], may_restart: bool) -> Keys:
        """Each value is an id and the directory in which it occurs. If numbering restarts, ids are local to that."""
        is_local = may_restart and self._has_restarting_ids(identifiers)
        keys = {
            (identifier, parent): f"{identifier.kind}={posixpath.join(parent * is_local, identifier.value)}"
            for identifier, parent in set(identifiers.values())
        }
        return {file: keys[value] for file, value in identifiers.items()}

    def _find_identifier_directories(self) -> Keys:
        """The outermost subject directory counts, since `study1` recurs for each patient."""
        identifiers = {}
        for path, nodes in self._ancestors.items():
            candidates = [
                (parse_identifier(node.name) or Identifier("id", node.name), posixpath.dirname(node.path))
                for node in nodes
                if node.group_kind == IDENTIFIER
            ]
            if candidates:
                identifiers[path] = max(candidates, key=lambda candidate: candidate[0].is_subject)
        may_restart = not any(identifier.is_subject for identifier, _ in identifiers.values())
        return self._format_identifiers(self._expand_to_files(identifiers), may_restart)

    def _find_pairs(self) -> Keys:
        """The key is the file's path without the pair directory and the suffix."""
        directories = {
            path: "".join(f"{node.name}/" for node in nodes if node.group_kind != PAIR)
            for path, nodes in self._ancestors.items()
            if any(node.group_kind == PAIR for node in nodes)
        }
        return {
            file: f"pair={directory}{posixpath.splitext(self.listing.names[file])[0]}"
            for file, directory in self._expand_to_files(directories).items()
        }

    def _parse_file_name(self, file: int) -> tuple[Identifier, str] | None:
        name, directory = self.listing.names[file], self.listing.get_directory(file).path
        identifier = parse_identifier(posixpath.splitext(name)[0])
        video_name = parse_video_name(name)
        if video_name is not None and not (identifier and identifier.is_subject):
            identifier = Identifier("video", video_name or directory)
        return identifier and (identifier, directory)

    def _find_file_name_identifiers(self) -> Keys:
        sample = self.files[:: 1 + len(self.files) // SAMPLED_NAME_COUNT]
        if not any(map(self._parse_file_name, sample)):
            return {}
        identifiers = {file: parsed for file in self.files if (parsed := self._parse_file_name(file))}
        return self._format_identifiers(identifiers, may_restart=True)

    def _find_dicom_patients(self) -> Keys:
        listing = self.listing
        keys = {}
        for file in self.files:
            if get_suffix(listing.names[file]) not in KIND_BY_SUFFIX and file not in listing.band_files:
                with listing.get_entry(file).open() as stream:
                    patient_id = read_patient_id(stream)
                if patient_id.casefold() not in MISSING_VALUES:
                    keys[file] = f"PatientID={patient_id}"
        # Anonymization writes one placeholder for all patients.
        counts = Counter(keys.values())
        return {file: key for file, key in keys.items() if counts[key] <= MAX_PATIENT_FRACTION * len(keys)}

    def _find_date_directories(self) -> Keys:
        """A day is one group in all splits and classes. A year or a month is too coarse to link directories."""
        keys = {}
        for path, nodes in self._ancestors.items():
            if dates := [node for node in nodes if node.group_kind == DATE]:
                is_day = len(dates) > 2 or has_full_date(dates[-1].name)
                keys[path] = f"date={'/'.join(node.name for node in dates) if is_day else dates[-1].path}"
        return self._expand_to_files(keys)

    def _find_unnamed_directories(self) -> Keys:
        """In a labelled source: subdirectories of class directories, or many numbered directories beside a table."""
        if not self.class_names:
            return {}
        groups: dict[str, Node] = {}
        for path, nodes in self._ancestors.items():
            named = [node for node in nodes if not node.split and not is_generic(node.name)]
            others = [node for node in named if node.name.casefold() not in self.class_names]
            if others and (len(others) < len(named) or re.search(r"\d", others[0].name)):
                groups[path] = others[0]
        distinct = set(groups.values())
        is_nested = any(node.name.casefold() in self.class_names for path in groups for node in self._ancestors[path])
        has_code_names = all(CODE.fullmatch(node.name) for node in distinct)
        if not is_nested and not has_code_names and len(distinct) < MIN_UNNAMED_GROUP_COUNT:
            return {}
        keys = derive_directory_keys({node.path for node in distinct}, self.root, self.class_names)
        # Names that recur in most splits or classes are categories, such as `day` and `night`.
        if 3 * len(set(keys.values())) <= 2 * len(keys):
            return {}
        return self._expand_to_files({path: f"directory={keys[node.path]}" for path, node in groups.items()})

    def _is_usable(self, keys: Keys) -> bool:
        return 1 < len(set(keys.values())) < len(keys) and not self.is_equivalent_to_classes(keys)

    def find_default_groups(self, has_groups: bool) -> Iterator[tuple[str, Keys]]:
        """Yield each origin of groups with its keys. Weak evidence counts only if no table or other origin has any."""
        if pairs := self._find_pairs():
            has_groups = True
            yield "equal file names in parallel directories", pairs
        directory_keys = self._find_identifier_directories()
        for origin, keys in (
            ("directory names", directory_keys),
            ("file names", {} if self._is_usable(directory_keys) else self._find_file_name_identifiers()),
            ("the DICOM PatientID", self._find_dicom_patients()),
        ):
            if self._is_usable(keys):
                has_groups = True
                yield origin, keys
        if not has_groups and self._is_usable(keys := self._find_date_directories()):
            yield "directories named by date", keys
        elif not has_groups and self._is_usable(keys := self._find_unnamed_directories()):
            yield "subdirectories", keys

    def derive_requested_groups(self, directories: Mapping[str, str], groups: str) -> Keys:
        """Return the keys for `--groups folders` or `--groups DEPTH`. See `mark_requested_groups` for `directories`."""
        names = derive_directory_keys(set(directories.values()), self.root, self.class_names)
        keys = self._expand_to_files({path: f"directory={names[group]}" for path, group in directories.items()})
        group_count = len(set(keys.values()))
        if group_count < 2 or 2 * len(keys) <= len(self.files):
            raise UsageError(
                f"--groups {groups} yields {group_count} group(s) for {len(keys):,} of {len(self.files):,} images: "
                "expected at least 2 directories that hold most images (depth 1 is the first level below the source)"
            )
        if self.is_equivalent_to_classes(keys):
            raise UsageError(f"--groups {groups} yields one group per class: expected several, so one can be held out")
        return keys
