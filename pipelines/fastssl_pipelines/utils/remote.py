"""Object storage through fsspec, with retries and one-line errors.

A URL is a string without credentials, so it is safe to log and to store. `register_url` removes the credentials from
a user's URL, and keeps them in memory for the requests under that URL.
"""

import errno
import hashlib
import io
import json
import os
import random
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeGuard
from urllib.parse import unquote

from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import StorageError, UsageError, get_first_line
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.threads import map_in_threads

URL_PATTERN = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
# A secret key may contain slashes, and in S3, which has no ports, it may start with digits and a slash.
# A user name without a password is not a credential, except in HTTP.
USERINFO_PATTERN = re.compile(
    r"(?<=://)(?:[^/:\s]*:[^/\s]*|[^/:@\s]+:(?!\d+/|:)[^@\s]*)@|(?:(?<=http://)|(?<=https://))[^/\s]*@"
    r"|(?:(?<=s3://)|(?<=s3a://))[^/:@\s]+:\d+/[^@\s]*@"
)
QUERY_PATTERN = re.compile(r"(?:^|(?<=::))(https?://[^?]*)\?.*|\?[^/=]*=.*")
S3_PROTOCOLS, GCS_PROTOCOLS, HTTP_PROTOCOLS = ("s3", "s3a"), ("gs", "gcs"), ("http", "https")
ATOMIC_UPLOAD_PROTOCOLS = (*S3_PROTOCOLS, *GCS_PROTOCOLS, *HTTP_PROTOCOLS, "az", "abfs", "abfss", "hf")
VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "mtime", "modify", "Last-Modified", "created")
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
TRANSIENT_ERROR_NAME = re.compile("Connect|Disconnected|Timeout|Payload|Incomplete|HTTPClientError|ResponseParser|EOF")
URLS_VARIABLE = "_FASTSSL_URLS"
TIMEOUT_VARIABLE = "FASTSSL_STORAGE_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 300
MAX_BACKOFF_SECONDS = 10
RETRY_WARNING_SECONDS = 10
GCS_REQUEST_TIMEOUT_SECONDS = 300  # gcsfs has none by default
CHUNK_BYTES = 1 << 23
MIN_READ_BYTES = 1 << 16
DOWNLOAD_THREAD_COUNT = 4
RangeReader = Callable[[str, int, int], bytes]

_original_urls: dict[str, str] = json.loads(os.environ.get(URLS_VARIABLE, "{}"))


class ObjectInfo(NamedTuple):
    size: int
    version: int  # a 63-bit hash of the ETag or the modification time, which changes when the object is rewritten


def is_url(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(URL_PATTERN.match(value))


def remove_credentials(text: str) -> str:
    """Return `text` without userinfo and query string if it is a URL, and otherwise unchanged."""
    return QUERY_PATTERN.sub(r"\1", USERINFO_PATTERN.sub("", text)) if is_url(text) else text


def register_url(original_url: str) -> str:
    """Return `original_url` without credentials, which this process keeps using for the URLs under the result."""
    url = re.sub(r"(?<=[^/:])/+$", "", remove_credentials(original_url))
    if url != original_url.rstrip("/") or url not in _original_urls:
        _original_urls[url] = original_url
    return url


def export_registered_urls() -> str:
    """Return the value of URLS_VARIABLE for a child process. Unlike its arguments, other users cannot read it."""
    return json.dumps(_original_urls)


def is_absolute_location(name: str) -> bool:
    """Whether `name` is a URL or an absolute path, as opposed to the name of a dataset."""
    return is_url(name) or Path(name).is_absolute()


def join_url(url: str, *names: str) -> str:
    return "/".join([url, *filter(None, names)])


def _get_protocol(url: str) -> str:
    return url.partition(":")[0]


def _open_filesystem(url: str) -> tuple[Any, str]:
    """Return the file system of `url`, which fsspec caches, and the path in it."""
    import fsspec

    root = max((root for root in list(_original_urls) if f"{url}/".startswith(f"{root}/")), key=len, default=url)
    original_url, protocol = _original_urls.get(root, root), _get_protocol(url)
    options: dict[str, Any] = {} if protocol in HTTP_PROTOCOLS else {"use_listings_cache": False}
    if protocol in S3_PROTOCOLS and (userinfo := USERINFO_PATTERN.search(original_url)):  # s3fs does not parse these
        key, _, secret = userinfo[0].removesuffix("@").partition(":")
        original_url, options = root, options | {"key": unquote(key), "secret": unquote(secret)}
    if protocol in GCS_PROTOCOLS and "requests_timeout" not in fsspec.config.conf.get(protocol, {}):
        options["requests_timeout"] = GCS_REQUEST_TIMEOUT_SECONDS
    if protocol in HTTP_PROTOCOLS:
        options["encoded"] = "?" in original_url  # requoting would invalidate a signature
    if protocol not in fsspec.available_protocols() and protocol not in fsspec.registry:
        raise UsageError(f"{url} has the unknown protocol {protocol}: expected an fsspec URL, such as s3:// or gs://")
    try:
        filesystem, path = fsspec.url_to_fs(original_url, **options)
    except ImportError as error:
        extra = "s3" if protocol in S3_PROTOCOLS else "gcs" if protocol in GCS_PROTOCOLS else None
        hint = f"run `pip install -e '.[{extra}]'` in fastssl's directory" if extra else get_first_line(error)
        raise UsageError(f"{url} needs a package that is not installed: {hint}") from None
    if protocol in S3_PROTOCOLS:
        filesystem.retries = 1  # botocore retries each request, and `_call_with_retries` each operation
    path, separator, query = path.partition("?") if protocol in HTTP_PROTOCOLS else (path, "", "")
    return filesystem, path.rstrip("/") + url.removeprefix(root) + separator + query


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _find_status(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status behind `error`, or 0, and the S3 error code, if any."""
    for cause in _iter_causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code", "")
        if isinstance(status := getattr(cause, "status", None) or getattr(cause, "code", None), int):  # aiohttp, gcsfs
            return status, ""
    return 0, ""


def _describe_transient_error(error: BaseException) -> str | None:
    """Return the cause of `error` if a retry may succeed, and otherwise None."""
    names = " ".join(kind.__name__ for cause in _iter_causes(error) for kind in type(cause).__mro__)
    if TRANSIENT_ERROR_NAME.search(names) and "Certificate" not in names:
        return "a timeout" if "Timeout" in names else "a failed connection"
    status, code = _find_status(error)
    kind = "throttling" if status in (429, 503) else "a server error"
    return f"{kind}, HTTP {status}" if status in TRANSIENT_STATUSES or code == "RequestTimeout" else None


def _convert_permanent_error(error: Exception, action: str, url: str) -> Exception:
    """The result omits the messages of HTTP errors, since they may quote a signature or a key id."""
    status, code = _find_status(error)
    if code == "NoSuchBucket":
        reason = "its bucket does not exist: create it, or check the URL"
    elif status in (401, 403) or isinstance(error, PermissionError):
        reason = f"access is denied ({code if code[:1].isalpha() else status or error}): check your credentials"
    elif isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    elif status:
        reason = f"the server returned HTTP {status} {code}".strip()
    else:
        message = re.sub(r"\?\S*=\S*", "", USERINFO_PATTERN.sub("", get_first_line(error)))
        reason = f"{type(error).__name__}: {message}"
    return StorageError(f"cannot {action} {url}: {reason}")


def _get_timeout() -> float:
    value = os.environ.get(TIMEOUT_VARIABLE) or str(DEFAULT_TIMEOUT_SECONDS)
    if not re.fullmatch(r"\d+(\.\d*)?", value):
        raise UsageError(f"{TIMEOUT_VARIABLE} cannot be {value!r}: expected a number of seconds")
    return float(value)


def _call_with_retries[Result](action: str, url: str, operation: Callable[[Any, str], Result]) -> Result:
    """Call the idempotent `operation` with a file system and a path. Transient errors are retried until the timeout."""
    timeout, backoff, first_failure_time, has_warned = _get_timeout(), 0.1, None, False
    while True:
        try:
            return operation(*_open_filesystem(url))
        except (UsageError, StorageError, MemoryError):
            raise
        except Exception as error:  # each file system has its own error types
            if not (cause := _describe_transient_error(error)):
                raise _convert_permanent_error(error, action, url) from None
        first_failure_time = first_failure_time or time.monotonic()
        elapsed = time.monotonic() - first_failure_time
        if elapsed >= timeout:
            hint = f"check the network and the server, or raise {TIMEOUT_VARIABLE}"
            raise StorageError(f"cannot {action} {url} after {timeout:g} s of retries ({cause}): {hint}")
        if elapsed >= RETRY_WARNING_SECONDS and not has_warned:
            logger.warning(f"Cannot {action} {url} ({cause}): retrying for up to {timeout:g} s")
            has_warned = True
        time.sleep(min(backoff * random.SystemRandom().uniform(0.5, 1), timeout - elapsed))
        backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)


def _parse_info(info: dict[str, Any], url: str) -> ObjectInfo:
    if info["size"] is None:
        raise StorageError(f"cannot read {url}: the server does not report its size, so download it first")
    version = next((str(info[field]) for field in VERSION_FIELDS if info.get(field)), "")
    return ObjectInfo(int(info["size"]), int.from_bytes(hashlib.sha256(version.encode()).digest()[:8]) >> 1)


def stat_object(url: str) -> ObjectInfo | None:
    """Return None if `url` does not exist or is a directory."""
    try:
        info = _call_with_retries("read", url, lambda filesystem, path: filesystem.info(path))
    except FileNotFoundError:
        return None
    return _parse_info(info, url) if info["type"] == "file" else None


def list_objects(url: str) -> dict[str, ObjectInfo]:
    """Return the objects at any depth under `url`, by their relative names in sorted order."""
    if _get_protocol(url) in HTTP_PROTOCOLS:
        raise UsageError(f"{url} cannot be listed over HTTP: expected the URL of a file or of prepared data")

    def find_objects(filesystem: Any, path: str) -> dict[str, ObjectInfo]:
        prefix = f"{path}/".lstrip("/")
        items = sorted((name.lstrip("/"), info) for name, info in filesystem.find(path, detail=True).items())
        files = ((name, info) for name, info in items if name.startswith(prefix) and not name.endswith("/"))
        return {name.removeprefix(prefix): _parse_info(info, url) for name, info in files}

    return _call_with_retries("list", url, find_objects)


def read_object(url: str, start: int = 0, stop: int | None = None) -> bytes:
    """Return the bytes from `start` to `stop`, exclusive, which must be within the object."""
    if start == stop:
        return b""
    data = _call_with_retries("read", url, lambda filesystem, path: filesystem.cat_file(path, start=start, end=stop))
    if stop is not None and len(data) != stop - start:
        reason = "it was replaced or truncated" if len(data) < stop - start else "the server ignores range requests"
        raise StorageError(f"cannot read {url}: expected {stop - start:,} bytes, and got {len(data):,}, so {reason}")
    return data


class _ObjectReader(io.RawIOBase):
    """Reads ahead by a window that doubles while access is sequential, and resets after a long seek."""

    def __init__(self, url: str, size: int, read_range: RangeReader) -> None:
        self.url, self.size, self._read_range = url, size, read_range
        self._position, self._buffer_start, self._buffer = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := (0, self._position, self.size)[whence] + offset) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readall(self) -> bytes:
        start, self._position = self._position, max(self._position, self.size)
        return self._read_range(self.url, start, self._position)

    def readinto(self, target: Any) -> int:
        if self._position >= self.size:
            return 0
        offset = self._position - self._buffer_start
        if not 0 <= offset < len(self._buffer):
            window = 2 * len(self._buffer) if 0 <= offset < 2 * len(self._buffer) else 0
            stop = min(self._position + min(max(window, len(target), MIN_READ_BYTES), CHUNK_BYTES), self.size)
            self._buffer, self._buffer_start, offset = (
                self._read_range(self.url, self._position, stop),
                self._position,
                0,
            )
        data = memoryview(self._buffer)[offset : offset + len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_object(url: str, size: int, read_range: RangeReader = read_object) -> IO[bytes]:
    """Return a seekable stream over the object of `size` bytes, which fetches only the ranges that are read."""
    return io.BufferedReader(_ObjectReader(url, size, read_range), MIN_READ_BYTES)


def download_file(url: str, path: Path, size: int | None = None) -> None:
    """Atomically write the object to `path`. Passing its `size` saves a request. A failure repeats only one chunk."""
    if size is None:
        size = _parse_info(_call_with_retries("read", url, lambda filesystem, path: filesystem.info(path)), url).size
    ranges = [(start, min(start + CHUNK_BYTES, size)) for start in range(0, size, CHUNK_BYTES)]
    thread_count = DOWNLOAD_THREAD_COUNT
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(map_in_threads(lambda bounds: read_object(url, *bounds), ranges, thread_count, thread_count))


def _write_atomically(url: str, write: Callable[[Any, str], object]) -> None:
    def write_and_rename(filesystem: Any, path: str) -> None:
        directory = path.rpartition("/")[0]
        filesystem.makedirs(directory, exist_ok=True)
        write(filesystem, temporary_path := f"{directory}/.partial-{uuid.uuid4().hex}")
        filesystem.mv(temporary_path, path)

    try:
        _call_with_retries("write", url, write if _get_protocol(url) in ATOMIC_UPLOAD_PROTOCOLS else write_and_rename)
    except FileNotFoundError:
        raise StorageError(f"cannot write {url}: its bucket does not exist: create it, or check the URL") from None


def upload_file(path: Path, url: str) -> None:
    """Readers of `url` get either its previous content or all of the file."""
    path.stat()  # a missing local file is not a storage error
    _write_atomically(url, lambda filesystem, target: filesystem.put_file(str(path), target))


def write_object(url: str, data: bytes) -> None:
    """Readers of `url` get either its previous content or all of `data`."""
    _write_atomically(url, lambda filesystem, target: filesystem.pipe_file(target, data))


def remove_objects(urls: Iterable[str]) -> None:
    """Missing objects are ignored."""
    for url in urls:
        with suppress(FileNotFoundError):
            _call_with_retries("remove", url, lambda filesystem, path: filesystem.rm_file(path))
