"""Downloads datasets into the cache, and verifies their checksums."""

import errno
import glob
import hashlib
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
import pooch
from huggingface_hub.errors import GatedRepoError

from fastssl_pipelines.sources.name_parsing import is_plain_split, is_unlabeled
from fastssl_pipelines.sources.registry import KNOWN_DATASETS, is_excluded_file
from fastssl_pipelines.utils.cache_paths import lock_directory
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.hub_timeout import limit_hub_timeout
from fastssl_pipelines.utils.terminal import console, logger

CONNECT_TIMEOUT = 4  # seconds
READ_TIMEOUT = 60
LOCAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
LOGIN_HINT = "log in with `hf auth login`, or set HF_TOKEN"
MESSAGE_BY_STATUS = {
    401: f"it returned 401, as it does for a private or misspelt name: {LOGIN_HINT}",
    403: f"access is restricted: accept its terms on its page, and {LOGIN_HINT}",
    404: "it has no such dataset: check the name",
    429: f"it returned 429, too many requests: wait a few minutes, or {LOGIN_HINT}",
}


def _is_split_directory(name: str) -> bool:
    return is_plain_split(name) or is_unlabeled(name)


def _download_from_hub(name: str, hub_path: str, cache: Path) -> Path:
    """Download the parquet files under `hub_path`, which is OWNER/REPOSITORY[/DIRECTORY], into one flat directory."""
    owner, repository, *subdirectories = hub_path.split("/")
    limit_hub_timeout()
    info = hub.HfApi().dataset_info(f"{owner}/{repository}", files_metadata=True, timeout=CONNECT_TIMEOUT)
    files = {PurePosixPath(f.rfilename): f for f in info.siblings or () if not is_excluded_file(name, f.rfilename)}
    paths = [path for path in files if path.suffix == ".parquet" and path.is_relative_to("/".join(subdirectories))]
    # A split's directory can be at any depth, so the subset is not always a prefix of the path.
    subsets = {"/".join(part for part in path.parent.parts if not _is_split_directory(part)) for path in paths}
    if len(subsets) > 1:
        raise UsageError(f"it has the subsets {', '.join(sorted(subsets))}: append one to the name")
    if not subsets:
        raise UsageError("it has no parquet files: download it with `hf download`, and pass the directory")
    directory = cache / f"{hub_path.replace('/', '-')}-{str(info.sha)[:12]}"
    targets = {p: directory / "-".join([*filter(_is_split_directory, p.parent.parts), p.name]) for p in paths}
    with lock_directory(directory):
        staging = directory / ".unchecked"
        if missing := [path for path in paths if not targets[path].exists()]:
            logger.info(f"Downloading {len(missing):,} file(s) of {info.id}")
            globs = [glob.escape(str(path)) for path in missing]
            hub.snapshot_download(
                info.id, repo_type="dataset", revision=info.sha, local_dir=staging, allow_patterns=globs
            )
        for path in missing:
            with (staging / path).open("rb") as file:  # huggingface_hub verifies only the size
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
            if (lfs := files[path].lfs) and checksum != lfs.sha256:
                (staging / path).unlink()
                raise UsageError(f"{path} has a wrong checksum: retry the command")
            (staging / path).rename(targets[path])
    return directory


def _describe_hub_error(error: BaseException) -> str:
    """Return the cause and a suggested fix, separated by a colon."""
    if isinstance(error, UsageError):
        return str(error)
    status = 403 if isinstance(error, GatedRepoError) else getattr(getattr(error, "response", None), "status_code", 0)
    if status:
        return MESSAGE_BY_STATUS.get(status, f"it returned {status}: retry later")
    if error.__cause__:  # huggingface_hub wraps the error of its last retry
        return _describe_hub_error(error.__cause__)
    if hub.constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set: unset it"
    return f"the connection failed with {type(error).__name__}: check the network, and retry"


def download_dataset(name: str, cache: Path) -> Path:
    """Download a Hugging Face id or a known dataset, which falls back to its official site. Return the directory."""
    spec = KNOWN_DATASETS.get(name)
    hub_failure = ""
    try:
        if hub_path := spec.hub_path if spec else name:
            return _download_from_hub(name, hub_path, cache)
    except Exception as error:  # the HTTP client has many error types
        if isinstance(error, OSError) and error.errno in LOCAL_ERRNOS:
            raise
        if not spec:
            raise UsageError(f"{name} is not a local path, and on Hugging Face {_describe_hub_error(error)}") from error
        hub_failure = f"Hugging Face ({_describe_hub_error(error).partition(':')[0]}) or "
    md5_by_url = KNOWN_DATASETS[name].md5_by_url
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(console.is_terminal, 1 << 16, timeout=(CONNECT_TIMEOUT, READ_TIMEOUT))
    try:
        for url, md5 in md5_by_url.items():
            logger.info(f"Downloading {url}")
            pooch.retrieve(url, f"md5:{md5}", PurePosixPath(url).name, cache / name, downloader=downloader)
    except (OSError, ValueError) as error:
        reason = "wrong checksum" if "does not match" in str(error) else type(error).__name__
        raise UsageError(
            f"could not download {name} from {hub_failure}its official site ({reason}): "
            f"fetch {' and '.join(md5_by_url)} elsewhere, then run `fastssl prepare {name} --from PATH`"
        ) from error
    return cache / name
