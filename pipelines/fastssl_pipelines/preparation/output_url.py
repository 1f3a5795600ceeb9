"""Writes a dataset to an --out URL. No object that a reader uses is replaced, except the manifest, which is last."""

import re
from collections.abc import Callable

from fastssl_pipelines.preparation.output_directory import DATA_FILE, check_replaceable
from fastssl_pipelines.preparation.versions import get_cache_prefix
from fastssl_pipelines.preparation.writing.workspace import REMOTE_SPOOL_DIRECTORY, Workspace, open_workspace
from fastssl_pipelines.storage.dataset import (
    MANIFEST_FILE,
    Manifest,
    PreparedDataset,
    is_prepared_dataset,
    try_open_dataset,
)
from fastssl_pipelines.utils import remote
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.remote import join_url
from fastssl_pipelines.utils.terminal import logger

VERSIONS_DIRECTORY = "versions"  # has the manifest of every replaced version, for the runs that use it
OWN_KEY = re.compile(
    rf"{re.escape(REMOTE_SPOOL_DIRECTORY)}/.*|{VERSIONS_DIRECTORY}/\w{{64}}\.json|[0-9a-f]{{12}}/({DATA_FILE.pattern})"
    r"|(.*/)?\.partial-\w+"
)


def check_url_outside_source(url: str, source_name: str) -> None:
    if f"{url}/".startswith(f"{source_name}/"):
        raise UsageError(f"--out {url} is inside the source, where its shards would be listed: pass another URL")


def _check_output_url(url: str, source_name: str, overwrite: bool) -> None:
    if remote.stat_object(url):
        raise UsageError(f"--out {url} is an object, which fastssl did not write: expected a prefix")
    if not overwrite:
        keys = [key for key in remote.list_objects(url) if not OWN_KEY.fullmatch(key)]
        if is_prepared_dataset(url):
            keys = [key for key in keys if key != MANIFEST_FILE and not DATA_FILE.fullmatch(key)]
        check_replaceable(url, keys, source_name)


def write_output_url(
    url: str, source_name: str, overwrite: bool, write: Callable[[Workspace], None]
) -> PreparedDataset:
    """Call `write` with a workspace, which uploads the shards, then upload the files that it leaves on disk."""
    _check_output_url(url, source_name, overwrite)
    manifest_url = join_url(url, MANIFEST_FILE)
    with open_workspace(get_cache_prefix(url), url) as workspace:
        write(workspace)
        directory = workspace.dataset_directory
        manifest = Manifest.model_validate_json(content := (directory / MANIFEST_FILE).read_bytes())
        for path in (path for path in directory.iterdir() if path.name != MANIFEST_FILE):
            remote.upload_file(path, join_url(url, manifest.objects[path.name]))
        if missing_keys := set(manifest.objects.values()) - remote.list_objects(url).keys():
            raise UsageError(
                f"{join_url(url, min(missing_keys))} was deleted, so the new version is not published: "
                "run one `prepare` per URL at a time, and repeat the command or pass another --out"
            )
        if previous := try_open_dataset(url):
            archive_url = join_url(url, VERSIONS_DIRECTORY, f"{previous.manifest.identity}.json")
            remote.upload_file(previous.directory / MANIFEST_FILE, archive_url)
        elif remote.stat_object(manifest_url):
            remote.write_object(f"{manifest_url}.old", remote.read_object(manifest_url))
            logger.info(f"Copied {manifest_url} to {MANIFEST_FILE}.old")
        remote.write_object(manifest_url, content)
    return PreparedDataset(url)
