"""The files of a source, stored in columns at about 100 bytes per file. Archives are listed like directories."""

import hashlib
import heapq
import os
import posixpath
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fastssl_pipelines.sources import file_types
from fastssl_pipelines.sources.archives import Archive
from fastssl_pipelines.sources.containers.arrays import is_one_image_per_file
from fastssl_pipelines.sources.containers.parquet import read_image_paths
from fastssl_pipelines.sources.file_types import (
    ARCHIVES,
    ARRAYS,
    CLASS_FILES,
    HDF5,
    IMAGES,
    SECONDARY_KINDS,
    TABLES,
    VIDEOS,
    VOLUMES,
    get_suffix,
)
from fastssl_pipelines.sources.files import HIDDEN, FileEntry, FileRecord, stat_file, walk_directory
from fastssl_pipelines.sources.name_parsing import MASK_WORDS, is_archive, split_words
from fastssl_pipelines.sources.read_options import ReadOptions, compile_globs
from fastssl_pipelines.sources.registry import is_excluded_file
from fastssl_pipelines.sources.remote_files import RemoteFile, RemoteSource
from fastssl_pipelines.sources.samples import MAX_TEXT_LENGTH, check_text_length, compute_sample_key
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.outputs import has_tag, make_provenance_tag
from fastssl_pipelines.utils.remote import is_url

EXCLUDED = "matched by --exclude"
NOT_INCLUDED = "not matched by --include"
MASK = "masks"
JOINED = "band files, which are read as part of a joined image"
OUTSIDE_SPLITS = "outside the splits"
OUTLIER = "a few images apart from the labelled ones"
UNASSIGNED_REASONS = (OUTSIDE_SPLITS, OUTLIER)  # `prepare` skips these only because they have no split or label
MAX_CLASS_FILE_BYTES = 256  # a longer .cls file is something else, such as a LaTeX class
MAX_COCO_FILES = 64  # per directory; more JSON files than this describe one image each
COCO_HEADER_BYTES = 2**16
COCO_KEY = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
NON_SEMANTIC_COCO_NAME = re.compile("captions|keypoints|panoptic")
CLASS_NAME_FILE = re.compile(r"_?(class(es|_?names|_?dict)|label_?(map|colou?rs|names))\d*\.(txt|csv)", re.IGNORECASE)
OUTPUT_CHECK_COUNT = 16  # opening every PNG would slow the listing, and decoding detects the older previews


class ListedDirectory(NamedTuple):
    path: str  # relative to the source, through any archives
    inner_path: str  # relative to the enclosing archive, or else to the source
    archive: Archive | None
    prefix: str  # a sample's name is `prefix`, its file name and `suffix`
    suffix: str  # names the archive if there are several, since shards reuse member names

    def make_subdirectory(self, inner_path: str) -> "ListedDirectory":
        path = posixpath.join(self.path, inner_path.lstrip("/")).rstrip("/")
        return self._replace(path=path, inner_path=inner_path, prefix=posixpath.join(self.prefix, inner_path, ""))


class Listing:
    """Each `file` parameter is an index into the columns. The constructor's parameters are those of `Source`."""

    remote: RemoteSource | None = None  # if it is set, `root` does not exist, and only names the directories of the URL

    def __init__(
        self, path: Path | str, dataset_name: str | None, options: ReadOptions, expects_bands: bool = False
    ) -> None:
        self.remote = RemoteSource(path) if is_url(path) else None
        path = Path("/", path) if self.remote else Path(path)
        is_file = self.remote.is_file if self.remote else not path.is_dir()
        self.root = path.parent if is_file else path
        self.dataset_name = dataset_name
        self.archive_name = path.name if is_archive(path.name) and is_file else ""
        self.directories: list[ListedDirectory] = []
        self.directory_indices = array("i")
        self.names: list[str] = []
        self.sizes, self.keys, self._ctimes, self._inodes = (array("q") for _ in range(4))
        self.kinds: list[str | None] = []
        self.skip_reasons: list[str | None] = []
        self.band_files: dict[int, dict[str, int | None]] = {}  # joined image -> band name -> file, or None if missing
        self.joined_files: dict[int, int] = {}  # band file -> joined image
        self._joined_directories: dict[str, int] = {}
        self._archive_files: dict[Archive, int] = {}
        self._axes, self._expects_bands = options.axes, expects_bands
        self._reads_videos = bool(options.frame_interval)
        self._include, self._exclude = compile_globs(options.include), compile_globs(options.exclude)
        mask_glob = options.mask_glob and options.mask_glob.removeprefix(
            f"{self.remote.root_url if self.remote else self.root}/"
        )
        self._mask_glob = compile_globs((mask_glob,) if mask_glob else None)
        self._open_archive: Archive | None = None

        root = ListedDirectory("", "", None, "", "")
        if self.remote:
            self._add_records(root, self.remote.iter_records())
        else:
            self._add_records(root, [stat_file("", path.name, str(path))] if is_file else walk_directory(path))
        if set(self.kinds) <= {TABLES, None, *SECONDARY_KINDS}:
            self._add_records(root, self._iter_parquet_references())
        self._skip_own_outputs(IMAGES, ".png", "preview")
        if path.is_dir():
            self._skip_own_outputs(ARRAYS, ".npz", "embed")
        files = range(len(self.names))
        self.kind = self._select_secondary_kind(files) or self._select_kind(files)
        self._unlisted_archives: Sequence[int] = self.select_files(ARCHIVES)

    def select_files(self, kind: str, allowed_reasons: Collection[str] = ()) -> array:
        """Return the files of `kind` that are not skipped, or are skipped for one of `allowed_reasons`."""
        reasons, allowed = self.skip_reasons, {None, *allowed_reasons}
        kinds = self.kinds if kind in self.kinds else ()  # the membership test is much faster than the loop
        return array("i", (file for file, other in enumerate(kinds) if other == kind and reasons[file] in allowed))

    def get_directory(self, file: int) -> ListedDirectory:
        return self.directories[self.directory_indices[file]]

    def get_path(self, file: int) -> str:
        directory = self.get_directory(file).path
        return f"{directory}/{self.names[file]}" if directory else self.names[file]

    def get_sample_name(self, file: int) -> str:
        directory = self.get_directory(file)
        return directory.prefix + self.names[file] + directory.suffix

    def get_entry(self, file: int) -> FileEntry:
        directory = self.get_directory(file)
        name = f"{directory.inner_path}/{self.names[file]}" if directory.inner_path else self.names[file]
        if directory.archive:
            return FileEntry(name, self.sizes[file], partial(self._open_member, directory.archive, file))
        location = RemoteFile(self.remote, name, self.sizes[file]) if self.remote else f"{self.root}/{name}"
        return FileEntry(name, self.sizes[file], location)

    def is_video(self, file: int) -> bool:
        return get_suffix(self.names[file]) in file_types.VIDEO_SUFFIXES

    def read_payload(self, file: int) -> str | bytes:
        """Return a file's path, or an archive member's content."""
        entry = self.get_entry(file)
        return entry.location if isinstance(entry.location, str) else entry.read()

    def read_class_file(self, file: int) -> str:
        is_label = 0 < self.sizes[file] < MAX_CLASS_FILE_BYTES
        return self.get_entry(file).read().decode("utf-8-sig").strip() if is_label else ""

    def add_joined_image(self, directory: str, name: str) -> int:
        """Add an image that has no file of its own, and return its index. `directory` is relative to the source."""
        path = posixpath.join(self.archive_name, directory).rstrip("/")
        if path not in self._joined_directories:
            self._joined_directories[path] = len(self.directories)
            self.directories.append(ListedDirectory(path, directory, None, posixpath.join(directory, ""), ""))
        file = self._append_record(self._joined_directories[path], FileRecord(directory, name))
        is_excluded = self._exclude and self._matches_globs(self._exclude, file)
        is_included = not self._include or self._matches_globs(self._include, file)
        self.kinds.append(IMAGES)
        self.skip_reasons.append(EXCLUDED if is_excluded else None if is_included else NOT_INCLUDED)
        return file

    def _matches_mask_glob(self, file: int) -> bool:
        return bool(self._mask_glob and self._matches_globs(self._mask_glob, file))

    def select_requested_masks(self) -> list[int]:
        """Return the mask images and annotation files that --masks matches."""
        files = (file for file, reason in enumerate(self.skip_reasons) if reason == MASK)
        return list(filter(self._matches_mask_glob, files))

    def _select_metadata_files(self, suffixes: Collection[str]) -> list[int]:
        """Return the non-empty files with `suffixes`. They apply to whichever images --include selects."""
        files = (file for file, kind in enumerate(self.kinds) if kind != IMAGES and self.sizes[file])
        files = (file for file in files if self.skip_reasons[file] not in (EXCLUDED, HIDDEN))
        return [file for file in files if get_suffix(self.names[file]) in suffixes]

    def _has_coco_header(self, file: int) -> bool:
        with suppress(OSError), self.get_entry(file).open() as stream:
            return bool(COCO_KEY.search(stream.read(COCO_HEADER_BYTES)))
        return False

    def find_annotation_files(self) -> list[int]:
        """Return the files that may be COCO or VOC annotations."""
        files = self._select_metadata_files(["json"])
        counts = Counter(self.directory_indices[file] for file in files)
        files = [file for file in files if counts[self.directory_indices[file]] <= MAX_COCO_FILES]
        files = [file for file in files if not NON_SEMANTIC_COCO_NAME.search(self.names[file])]
        return list(filter(self._has_coco_header, files)) + self._select_metadata_files(["xml"])

    def find_mask_arrays(self) -> list[int]:
        """Return the .npy files that are named like masks, and are not read as images."""
        files = (file for file in self._select_metadata_files(["npy"]) if self.skip_reasons[file])
        return [file for file in files if MASK_WORDS.intersection(split_words(self.get_path(file)))]

    def find_class_name_files(self) -> list[int]:
        files = self._select_metadata_files(["txt", "csv"])
        return [file for file in files if CLASS_NAME_FILE.fullmatch(self.names[file])]

    def compute_mask_fingerprint(self) -> str:
        """Return a suffix for `compute_fingerprint`, for the files outside it that may affect masks, if any."""
        skipped = (file for file, reason in enumerate(self.skip_reasons) if reason == NOT_INCLUDED)
        files = [file for file in skipped if self.kinds[file] == IMAGES] + self.select_requested_masks()
        files += self.find_mask_arrays() + self.find_annotation_files() + self.find_class_name_files()
        states = [(self.get_path(file), self.sizes[file], self.keys[file], self._ctimes[file]) for file in files]
        return f"+{hashlib.sha256(ascii(states).encode()).hexdigest()[:16]}" if files else ""

    def _stat_table(self, path: Path) -> FileRecord:
        for file in (file for file, name in enumerate(self.names) if name == path.name) if self.remote else ():
            if self.root / self.get_path(file) == path:
                return FileRecord("", path.name, self.sizes[file], self.keys[file])
        return stat_file("", path.name, str(path))

    def _find_ctime_ties(self, files: np.ndarray) -> np.ndarray:
        """Return a mask of `files`. Inodes only break ties, as some network file systems renumber them."""
        states = np.asarray(self._ctimes)[files] ^ np.asarray(self.sizes)[files]
        _, inverse, counts = np.unique(states, return_inverse=True, return_counts=True)
        return counts[inverse] > 1

    def compute_file_keys(self) -> array:
        """Return a 64-bit hash for each file, which changes when the file or its archive is renamed or written."""
        inodes = array("q", (self._inodes * self._find_ctime_ties(np.arange(len(self.names)))).tobytes())
        keys = array("Q")
        for file, state in enumerate(zip(self.sizes, self.keys, self._ctimes, inodes, strict=True)):
            archive = self.get_directory(file).archive
            bands = [
                (band, None if part is None else keys[part]) for band, part in self.band_files.get(file, {}).items()
            ]
            keys.append(
                compute_sample_key(
                    self.get_sample_name(file), state, archive and keys[self._archive_files[archive]], bands
                )
            )
        return keys

    def compute_fingerprint(self, table_paths: Iterable[Path]) -> str:
        """Return a key that changes when a data file or one of `table_paths` is added, removed, renamed or written."""
        tables = list(map(self._stat_table, table_paths))
        data_files, class_files = self.select_files(self.kind), self.select_files(CLASS_FILES)
        digest = hashlib.sha256()
        for file in data_files:
            digest.update(ascii((self.get_path(file), self.sizes[file], self.keys[file])).encode())
        label_files = {self.get_path(file): (self.sizes[file], self.keys[file]) for file in class_files}
        label_files |= {table.name + str(i): (table.size, table.key) for i, table in enumerate(tables)}
        digest.update(ascii(label_files).encode())

        # A replacement can preserve size and mtime, but not ctime. Moving the whole source preserves all three.
        files = np.asarray(data_files + class_files)
        ctimes, inodes = np.asarray(self._ctimes)[files], np.asarray(self._inodes)[files[self._find_ctime_ties(files)]]
        status = np.concatenate([ctimes, inodes, np.array([table.ctime_ns for table in tables], np.int64)])
        return f"{digest.hexdigest()}-{hashlib.sha256(status.data).hexdigest()[:16]}"

    def open_archives(self) -> None:
        """List the members of the archives. This is deferred because it is slow for compressed ones."""
        start = len(self.names)
        self._list_archives(self._unlisted_archives)
        self._select_secondary_kind(range(start, len(self.names)), ignored_kinds=(ARCHIVES,))
        self._unlisted_archives = ()

    def close(self) -> None:
        """Raise the StorageError of an earlier read, which a format reader may have mistaken for a corrupt file."""
        self._activate_archive(None)
        if self.remote:
            self.remote.check_failure()

    def _filter_files(self, files: range, kind: str) -> list[int]:
        return [file for file in files if self.kinds[file] == kind and not self.skip_reasons[file]]

    def _list_archives(self, files: Sequence[int]) -> None:
        for file in files:
            parent, path = self.get_directory(file), self.get_path(file)
            if parent.archive and parent.archive.parent:
                raise UsageError(f"{path} is an archive nested three deep: unpack it and pass the directory")
            archive = Archive(self.get_entry(file), parent.archive)
            self._archive_files[archive] = file
            suffix = f"@{self.names[file]}" * (len(files) > 1) + parent.suffix
            start = len(self.names)
            self._activate_archive(archive)
            self._add_records(ListedDirectory(path, "", archive, parent.prefix, suffix), archive.iter_members())
            members = range(start, len(self.names))
            self._select_kind(members)
            self._list_archives(self._filter_files(members, ARCHIVES))

    def _activate_archive(self, archive: Archive | None) -> None:
        """Close every archive except `archive` and its parent, since a source may have thousands."""
        required = (archive, archive.parent) if archive else ()
        current = self._open_archive
        while current and current not in required:
            current.close()
            current = current.parent
        self._open_archive = archive

    def _open_member(self, archive: Archive, file: int) -> IO[bytes]:
        if not self._open_archive or archive not in (self._open_archive, self._open_archive.parent):
            self._activate_archive(archive)
        return archive.open_member(self.keys[file], self.sizes[file])

    def _append_record(self, directory_index: int, record: FileRecord) -> int:
        self.directory_indices.append(directory_index)
        self.names.append(record.name)
        self.sizes.append(record.size)
        self.keys.append(record.key)
        self._ctimes.append(record.ctime_ns)
        self._inodes.append(record.inode)
        return len(self.names) - 1

    def _add_records(self, root: ListedDirectory, records: Iterable[FileRecord]) -> None:
        directory_indices: dict[str, int] = {}
        for record in records:
            if record.directory not in directory_indices:
                directory_indices[record.directory] = len(self.directories)
                self.directories.append(root.make_subdirectory(record.directory))
            file = self._append_record(directory_indices[record.directory], record)
            kind, skip_reason = (None, record.skip_reason) if record.skip_reason else self._classify_file(file)
            if kind and not skip_reason and len(record.directory) + len(record.name) > MAX_TEXT_LENGTH:
                check_text_length("file name", self.get_path(file))
            self.kinds.append(kind)
            self.skip_reasons.append(skip_reason)

    def _matches_globs(self, globs: re.Pattern[str], file: int) -> bool:
        path = self.get_path(file).removeprefix(self.archive_name).lstrip("/")  # globs never match the source's name
        return bool(path and globs.match(path))

    def _classify_file(self, file: int) -> tuple[str | None, str | None]:
        """Return the file's kind and skip reason."""
        is_image = file_types.KIND_BY_SUFFIX.get(get_suffix(self.names[file])) == IMAGES
        if self._exclude and self._matches_globs(self._exclude, file):
            return IMAGES if is_image else VOLUMES if file_types.is_volume_name(self.names[file]) else None, EXCLUDED
        if self.dataset_name and is_excluded_file(self.dataset_name, self.get_path(file)):
            return None, "not used in published results"
        try:
            kind = IMAGES if is_image else file_types.detect_file_kind(self.get_entry(file), self.dataset_name)
        except PermissionError as error:
            return None, f"unreadable ({error.strerror})"
        kind = IMAGES if kind == VIDEOS and self._reads_videos else kind
        is_annotation = get_suffix(self.names[file]) in ("json", "xml")
        if (kind in (IMAGES, ARRAYS, VOLUMES) or is_annotation) and self._matches_mask_glob(file):
            return kind, MASK
        # An archive may contain matching files, and label files apply to whichever images are read.
        if not self._include or kind in (ARCHIVES, TABLES, CLASS_FILES) or self._matches_globs(self._include, file):
            return kind, None
        return kind, NOT_INCLUDED

    def _reclassify_arrays_as_images(self, files: range) -> bool:
        """Treat .npy files as image files if each contains one image, so that tables and masks apply to them."""
        arrays = self._filter_files(files, ARRAYS)
        npy_files = [file for file in arrays if get_suffix(self.names[file]) == "npy"]
        is_majority = 2 * sum(self.sizes[file] for file in npy_files) > sum(self.sizes[file] for file in arrays)
        if not is_majority or not is_one_image_per_file(npy_files, self.get_entry, self._axes, self._expects_bands):
            return False
        for file in (file for file in files if self.kinds[file] == ARRAYS):
            if get_suffix(self.names[file]) == "npy":
                self.kinds[file] = IMAGES
            else:
                self.skip_reasons[file] = self.skip_reasons[file] or ".npz files beside the .npy images that are read"
        return True

    def _have_mask_words(self, files: range, kind: str) -> bool:
        return all(
            MASK_WORDS.intersection(split_words(self.get_path(file))) for file in self._filter_files(files, kind)
        )

    def _count_kinds(self, files: range, ignored_kinds: Collection[str]) -> tuple[Counter[str], Counter[str]]:
        """Return the file count and the total size of each kind that may be the data."""
        counts, sizes, ignored = Counter[str](), Counter[str](), {TABLES, CLASS_FILES, *ignored_kinds}
        for file in files:
            kind = self.kinds[file]
            if kind and kind not in ignored and not self.skip_reasons[file]:
                counts[kind] += 1
                sizes[kind] += self.sizes[file]
        return counts, sizes

    def _skip_kinds(self, files: range, reasons: dict[str, str]) -> None:
        for file in files if reasons else ():
            self.skip_reasons[file] = self.skip_reasons[file] or reasons.get(self.kinds[file] or "")

    def _select_secondary_kind(self, files: range, ignored_kinds: Collection[str] = ()) -> str | None:
        """If one of SECONDARY_KINDS is the data, skip the other kinds and return it. Otherwise skip those kinds.

        Videos and volumes become IMAGES, so that tables and masks apply to them.
        """
        if set(self.kinds).isdisjoint(SECONDARY_KINDS):
            return None
        counts, sizes = self._count_kinds(files, ignored_kinds)
        if not (selected := file_types.select_secondary_kind(counts, sizes)):
            reasons = {kind: f"{kind} beside other data: {flag} reads them" for kind, flag in SECONDARY_KINDS.items()}
            self._skip_kinds(files, reasons)
            return None
        self._skip_kinds(
            files, {kind: f"{kind} beside the {selected} that are read" for kind in counts.keys() - {selected}}
        )
        if selected == HDF5:
            return HDF5
        for file in (file for file in files if self.kinds[file] == selected):
            self.kinds[file] = IMAGES
        return IMAGES

    def _select_kind(self, files: range) -> str:
        """Return the kind of `files` that is the data, and skip the other candidates, except SECONDARY_KINDS."""
        counts, sizes = self._count_kinds(files, SECONDARY_KINDS)
        selected = file_types.select_data_kind(counts, sizes, self.dataset_name)
        if selected == IMAGES and counts[ARRAYS] > file_types.MAX_ILLUSTRATION_COUNT:
            selected = ARRAYS if self._have_mask_words(files, IMAGES) else IMAGES
        elif selected == ARRAYS and counts[IMAGES] >= counts[ARRAYS] > 1 and not self._have_mask_words(files, IMAGES):
            selected = IMAGES if self._have_mask_words(files, ARRAYS) else ARRAYS
        self._skip_kinds(
            files, {kind: f"{kind} beside the {selected} that are read" for kind in counts.keys() - {selected}}
        )
        return IMAGES if selected == ARRAYS and self._reclassify_arrays_as_images(files) else selected

    def _skip_own_outputs(self, kind: str, suffix: str, command: str) -> None:
        """Skip those of the newest files with `kind` and `suffix` that `fastssl COMMAND` wrote."""
        files = (file for file in self.select_files(kind) if self.names[file].endswith(suffix) and self.sizes[file])
        for file in heapq.nlargest(OUTPUT_CHECK_COUNT, files, key=self.keys.__getitem__):
            path = self.root / self.get_entry(file).name
            if os.access(path, os.R_OK) and has_tag(path, make_provenance_tag(command)):
                self.skip_reasons[file] = f"written by `fastssl {command}`"

    def _iter_parquet_references(self) -> Iterator[FileRecord]:
        """Yield the images that parquet tables name by a path relative to their own directory or an ancestor."""
        seen = set()
        for entry in map(self.get_entry, self.select_files(TABLES)):
            parents = (self.root / entry.name).parents
            for name in read_image_paths(entry) if get_suffix(entry.name) == "parquet" else ():
                path = next((parent / name for parent in parents[:3] if (parent / name).is_file()), parents[0] / name)
                if (relative_path := os.path.relpath(path, self.root)) not in seen:
                    seen.add(relative_path)
                    yield stat_file(*posixpath.split(relative_path), str(path))
