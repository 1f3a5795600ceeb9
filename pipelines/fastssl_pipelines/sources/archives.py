"""Lists and reads the members of zip and tar archives, without extracting them to disk."""

import io
import posixpath
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import PurePosixPath
from typing import IO

from fastssl_pipelines.sources.files import HIDDEN, FileEntry, FileRecord, detect_encoding, is_hidden
from fastssl_pipelines.utils.errors import UsageError

MAX_EXPANSION_RATIO = 100
ALWAYS_ALLOWED_BYTES = 2**30
ZIP_FLAG_ENCRYPTED = 0x1
ZIP_FLAG_UTF8 = 0x800
# Used by macOS; by Japanese, Chinese, Korean and Russian Windows; and by the zip standard.
NAME_ENCODINGS = ("utf-8", "cp932", "gb18030", "cp949", "cp866", "cp437")


def check_expansion(name: str, size: int, unpacked_size: int) -> None:
    if unpacked_size > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION_RATIO * size):
        raise UsageError(f"{name} expands to over {MAX_EXPANSION_RATIO} times its size: if you trust it, unpack it")


@lru_cache(maxsize=4096)
def _normalize_directory(directory: str) -> tuple[str, bool]:
    """Return `directory` without `.` components or repeated slashes, and whether it is hidden."""
    path = PurePosixPath(directory)
    return str(path) if path.parts else "", any(map(is_hidden, path.parts))


def _make_record(path: str, size: int, key: int, skip_reason: str | None = None) -> FileRecord:
    directory, _, name = path.rpartition("/")
    directory, has_hidden_parent = _normalize_directory(directory)
    return FileRecord(directory, name, size, key, HIDDEN if has_hidden_parent or is_hidden(name) else skip_reason)


def _decode_zip_names(members: list[zipfile.ZipInfo]) -> list[str]:
    """A zip flags UTF-8 names but does not record the encoding of the others, which zipfile decodes as cp437."""
    names = [member.orig_filename for member in members]
    unflagged = (i for i, member in enumerate(members) if not member.flag_bits & ZIP_FLAG_UTF8)
    if raw_names := {i: names[i].encode("cp437") for i in unflagged if not names[i].isascii()}:
        # Only distinct non-ASCII components are analysed, since repetition and ASCII skew the statistics.
        parts = dict.fromkeys(part for name in raw_names.values() for part in name.split(b"/") if not part.isascii())
        content = b"\n".join(parts)
        candidates = [codec for codec in NAME_ENCODINGS if "\ufffd" not in content.decode(codec, "replace")]
        encoding = detect_encoding(content, candidates)
        for i, name in raw_names.items():
            names[i] = name.decode(encoding, "replace")
    # Only old Windows tools separate paths with backslashes. Elsewhere, one may be part of a multi-byte character.
    return names if any("/" in name for name in names) else [name.replace("\\", "/") for name in names]


def _read_next_header(reader: tarfile.TarFile) -> tarfile.TarInfo | None:
    try:
        return reader.next()
    except Exception as error:  # each decompressor has its own error type
        raise tarfile.ReadError(str(error)) from error


class Archive:
    """Opens its file on demand, so it can be closed between reads."""

    def __init__(self, entry: FileEntry, parent: "Archive | None") -> None:
        self.entry = entry
        self.parent = parent
        self._reader: zipfile.ZipFile | tarfile.TarFile | None = None
        self._exit_stack = ExitStack()

    def _get_reader(self) -> zipfile.ZipFile | tarfile.TarFile:
        if self._reader is None:
            file = self._exit_stack.enter_context(self.entry.open())
            is_zip = self.entry.name.lower().endswith(".zip")
            self._reader = zipfile.ZipFile(file) if is_zip else tarfile.open(fileobj=file)  # noqa: SIM115
            self._exit_stack.callback(self._reader.close)
        return self._reader

    def close(self) -> None:
        self._exit_stack.close()
        self._reader = None

    def open_member(self, key: int, size: int) -> IO[bytes]:
        reader = self._get_reader()
        if isinstance(reader, zipfile.ZipFile):
            return reader.open(reader.infolist()[key])
        member = tarfile.TarInfo()
        member.offset_data, member.size = key, size
        return reader.extractfile(member) or io.BytesIO()

    def iter_members(self) -> Iterator[FileRecord]:
        reader = self._get_reader()
        return self._iter_zip_members(reader) if isinstance(reader, zipfile.ZipFile) else self._iter_tar_members()

    def _check_compression(self, reader: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        try:
            with suppress(zipfile.BadZipFile):  # a corrupt member is skipped when it is read
                reader.open(member).close()
        except RuntimeError as error:  # includes NotImplementedError
            method = zipfile.compressor_names.get(member.compress_type, f"method {member.compress_type}")  # type: ignore[attr-defined]
            message = f"{self.entry.name} is compressed with {method}, which Python cannot read"
            raise UsageError(f"{message}: unpack it and pass the directory") from error

    def _iter_zip_members(self, reader: zipfile.ZipFile) -> Iterator[FileRecord]:
        members = reader.infolist()
        checked_methods = set()
        check_expansion(self.entry.name, self.entry.size, sum(member.file_size for member in members))
        for key, (member, name) in enumerate(zip(members, _decode_zip_names(members), strict=True)):
            if name.endswith(("/", "\\")):
                continue
            if member.flag_bits & ZIP_FLAG_ENCRYPTED:
                raise UsageError(f"{self.entry.name} is encrypted: unpack it and pass the directory")
            if member.compress_type not in checked_methods:
                self._check_compression(reader, member)
                checked_methods.add(member.compress_type)
            yield _make_record(name, member.file_size, key)

    def _iter_tar_headers(self) -> Iterator[tarfile.TarInfo]:
        self.close()  # rewind, since a tar can only be listed from its start
        reader = self._get_reader()
        assert isinstance(reader, tarfile.TarFile)
        unpacked_size = 0
        while member := _read_next_header(reader):
            reader.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header in memory
            unpacked_size += member.size + tarfile.BLOCKSIZE
            check_expansion(self.entry.name, self.entry.size, unpacked_size)
            yield member
        # tarfile treats a truncated or corrupt header as the end, which would silently drop the later members.
        reader.fileobj.seek(reader.offset)
        if reader.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is truncated")

    def _iter_tar_members(self) -> Iterator[FileRecord]:
        links: dict[str, list[str]] = {}
        for member in self._iter_tar_headers():
            if member.isfile():
                yield _make_record(member.name, member.size, member.offset_data)
            elif not member.isdir():
                base = posixpath.dirname(member.name) if member.issym() else ""
                links.setdefault(posixpath.normpath(posixpath.join(base, member.linkname)), []).append(member.name)
        # Links are rare, so a second pass resolves them, which avoids keeping an index of all members.
        for member in self._iter_tar_headers() if links else ():
            for name in links.pop(posixpath.normpath(member.name), ()) if member.isfile() else ():
                yield _make_record(name, member.size, member.offset_data)
        for names in links.values():
            yield from (_make_record(name, 0, 0, "a link whose target is not in its archive") for name in names)
