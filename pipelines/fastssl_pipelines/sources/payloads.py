"""Reads the payloads of image files in listing order, as compressed archives require."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fastssl_pipelines.decoding.band_stacks import BandFiles
from fastssl_pipelines.decoding.images import FILE_TOO_LARGE_MESSAGE, MAX_FILE_BYTES, Payload, VideoFile
from fastssl_pipelines.sources.files import FileEntry
from fastssl_pipelines.sources.listing import Listing
from fastssl_pipelines.sources.remote_files import RemoteFile, choose_request_count
from fastssl_pipelines.utils.atomic import is_disk_full
from fastssl_pipelines.utils.errors import StorageError, format_truncated_list
from fastssl_pipelines.utils.threads import map_in_threads

MAX_BUFFER_BYTES = 2**28  # an archive with one directory per band needs more, which spills to a temporary file
MAX_BUFFERED_VIDEO_BYTES = 2**25


def _read_payload(entry: FileEntry) -> str | bytes | Exception:
    if not entry.size:
        return ValueError("it is missing or empty")
    if isinstance(entry.location, str):
        return entry.location
    try:
        if isinstance(entry.location, RemoteFile):
            return entry.location.read_payload()
        return entry.read() if entry.size <= MAX_FILE_BYTES else ValueError(FILE_TOO_LARGE_MESSAGE)
    except Exception as error:  # each decompressor has its own error type, and the other members may be valid
        if isinstance(error, StorageError) or is_disk_full(error):
            raise
        return error


def _read_video(entry: FileEntry) -> VideoFile | Exception:
    """A large archive member is copied to a temporary file, since its decoder seeks, and runs in another thread."""
    if isinstance(entry.location, str | RemoteFile) or entry.size <= MAX_BUFFERED_VIDEO_BYTES:
        payload = _read_payload(entry)
        return payload if isinstance(payload, Exception) else VideoFile(payload)
    temporary_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    with entry.open() as stream:
        shutil.copyfileobj(stream, temporary_file)
    temporary_file.flush()
    return VideoFile(temporary_file.name, temporary_file)


def _read_files(listing: Listing, files: Sequence[int]) -> Iterator[tuple[int, Payload | Exception]]:
    """Yield the payloads of the `files` that are not joined images. Objects are requested concurrently."""

    def read_file(file: int) -> tuple[int, Payload | Exception]:
        return file, (_read_video if listing.is_video(file) else _read_payload)(listing.get_entry(file))

    single_files = (file for file in files if file not in listing.band_files)
    if not listing.remote or any(directory.archive for directory in listing.directories):
        return map(read_file, single_files)
    request_count = choose_request_count(max(map(listing.sizes.__getitem__, files), default=0))
    return map_in_threads(read_file, single_files, request_count, request_count)


def sort_by_read_order(listing: Listing, files: Sequence[int]) -> Sequence[int]:
    """Return the ascending `files` in the order in which `read_payloads` yields them, or any subset of them."""

    def get_position(file: int) -> int:
        members = listing.band_files.get(file, {"": -2}).values()
        return -1 if None in members else max(member or 0 for member in members)

    return sorted(files, key=get_position) if listing.band_files else files


def read_payloads(listing: Listing, files: Sequence[int]) -> Iterator[tuple[int, Payload | Exception]]:
    """Yield each file with its payload or skip reason. A joined image is yielded once its last band is read."""
    yield from _read_files(listing, files)
    members: list[tuple[int, int, str]] = []
    for image in filter(listing.band_files.__contains__, files):
        band_files = listing.band_files[image].items()
        if missing_bands := [band for band, file in band_files if file is None]:
            yield image, ValueError(f"it lacks the band(s) {format_truncated_list(missing_bands, 6)}")
        else:
            members += [(file, image, band) for band, file in band_files if file is not None]

    pending: dict[int, dict[str, str | slice | Exception]] = defaultdict(dict)  # a slice is a range of `buffer`
    with tempfile.SpooledTemporaryFile(MAX_BUFFER_BYTES) as buffer:

        def build_payload(image: int) -> BandFiles | Exception:
            parts = pending.pop(image)
            payloads: dict[str, str | bytes] = {}
            for band in listing.band_files[image]:
                if isinstance(part := parts[band], Exception):
                    return ValueError(f"its band {band} is unreadable: {part}")
                if isinstance(part, slice):
                    buffer.seek(part.start)
                payloads[band] = part if isinstance(part, str) else buffer.read(part.stop - part.start)
            return BandFiles(payloads)

        end = 0
        for file, image, band in sorted(members):
            payload = _read_payload(listing.get_entry(file))
            if isinstance(payload, bytes):
                start = buffer.seek(end if pending else 0)
                end = start + buffer.write(payload)
            pending[image][band] = slice(start, end) if isinstance(payload, bytes) else payload
            if len(pending[image]) == len(listing.band_files[image]):
                yield image, build_payload(image)
