"""Downloads, against a local server that mocks Hugging Face and the official sites."""

import hashlib
import json
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import fastssl
from fastssl import UsageError
from fastssl_pipelines.sources import downloads
from fastssl_pipelines.sources.registry import KNOWN_DATASETS
from support.cifar_files import assert_matches_cifar_sample, write_batches, write_parquet
from support.native_files import (
    WRITERS,
    build_hub_files,
    read_prepared_splits,
    read_with_torchvision,
    write_official_files,
)

API, REVISION, OFFICIAL = "/api/datasets/uoft-cs/cifar10", "a" * 40, "/cifar-10-python.tar.gz"
TRAIN = f"/datasets/uoft-cs/cifar10/resolve/{REVISION}/plain_text/train-00000-of-00001.parquet"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        self.server.requested_paths.append(path)
        if self.server.status and self.headers["Authorization"] != "Bearer hf_made_up":
            return self.send_error(self.server.status)
        if path not in self.server.files:
            return self.send_error(404)
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        self.server.range_starts.append(start)
        data = self.server.files[path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", hashlib.md5(self.server.files[path]).hexdigest())
        self.send_header("X-Repo-Commit", REVISION)
        self.end_headers()
        content = path not in self.server.truncated_paths or (start and self.server.resumes)
        return data if content else data[: len(data) // 2]

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def isolated_hub_settings(tmp_path, monkeypatch):
    """Ignore the user's token, cache and timeout, and disable the delay between retries."""
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def patch_endpoints(port, monkeypatch, name="cifar10", served=None):
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    paths = [f"/{url.rpartition('/')[2]}" for url in KNOWN_DATASETS[name].md5_by_url]
    files = {address + path: hashlib.md5(served[path] if served else b"").hexdigest() for path in paths}
    monkeypatch.setitem(KNOWN_DATASETS, name, KNOWN_DATASETS[name]._replace(md5_by_url=files))


def publish_dataset(server, monkeypatch, name, tables, official):
    """Serve the files. Return the URL paths of the Hub's metadata and of its training file."""
    server.files |= {f"/{path.name}": path.read_bytes() for path in official}
    patch_endpoints(server.server_port, monkeypatch, name, server.files)
    if not tables:
        return None, None
    repository = KNOWN_DATASETS[name].hub_path.rpartition("/")[0]
    siblings = [
        {"rfilename": file, "lfs": {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}}
        for file, data in tables.items()
    ]
    server.files |= {f"/datasets/{repository}/resolve/{REVISION}/{file}": data for file, data in tables.items()}
    listing = f"/api/datasets/{repository}"
    server.files[listing] = json.dumps({"id": repository, "sha": REVISION, "siblings": siblings}).encode()
    tree = [{"type": "file", "path": file, "size": len(data), "oid": REVISION} for file, data in tables.items()]
    server.files[f"{listing}/tree/{REVISION}"] = json.dumps(tree).encode()
    return listing, next(path for path in server.files if f"/{repository}/" in path and "/train-" in path)


@pytest.fixture
def server(tmp_path, monkeypatch):
    tables = {f"plain_text/{path.name}": path.read_bytes() for path in write_parquet(tmp_path / "parquet").iterdir()}
    archive = Path(shutil.make_archive("cifar-10-python", "gztar", write_batches(tmp_path / "batches")))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            requested_paths=[], range_starts=[], truncated_paths=set(), files={}, status=None, resumes=False
        )
        publish_dataset(server, monkeypatch, "cifar10", tables, [archive])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=WRITERS)
def published(request, server, tmp_path, monkeypatch):
    name, root = request.param, tmp_path / "native"
    WRITERS[name](root)
    expected = read_with_torchvision(name, root)
    tables = build_hub_files(name, expected) if KNOWN_DATASETS[name].hub_path else {}
    return name, expected, *publish_dataset(server, monkeypatch, name, tables, write_official_files(name, root))


def inject_fault(server, path, fault):
    if fault == "down":
        del server.files[path]
    elif fault == "corrupt":
        server.files[path] = server.files[path][::-1]
    else:
        server.truncated_paths.add(path)


def test_each_dataset_downloads_from_its_first_source(server, published):
    name, expected, listing, _ = published
    assert read_prepared_splits(fastssl.prepare(name)) == expected
    official = {"/" + url.rpartition("/")[2] for url in KNOWN_DATASETS[name].md5_by_url}
    assert official & set(server.requested_paths) == (set() if listing else official)
    assert not any("extra" in path for path in server.requested_paths)


@pytest.mark.parametrize("fault", ["down", "corrupt", "interrupted"])
def test_each_dataset_recovers_from_a_failed_download(server, published, fault):
    name, expected, listing, train = published
    if listing:
        inject_fault(server, listing if fault == "down" else train, fault)
    last = "/" + list(KNOWN_DATASETS[name].md5_by_url)[-1].rpartition("/")[2]
    content = server.files[last]
    inject_fault(server, last, fault)
    with pytest.raises(UsageError, match=f"{last} elsewhere, then run `fastssl prepare {name} --from"):
        fastssl.prepare(name)
    server.files[last] = content
    server.truncated_paths.discard(last)
    assert read_prepared_splits(fastssl.prepare(name)) == expected


def test_hugging_face_comes_first_and_only_once(server):
    assert_matches_cifar_sample(fastssl.prepare("cifar10"))
    assert TRAIN in server.requested_paths and OFFICIAL not in server.requested_paths
    server.requested_paths.clear()
    assert_matches_cifar_sample(fastssl.prepare("cifar10", format="wds"))
    assert server.requested_paths == []


def test_any_hugging_face_id_is_a_source(server):
    assert fastssl.prepare("uoft-cs/cifar10").manifest.splits["train"].images == 20
    with pytest.raises(UsageError, match="not a local path"):
        fastssl.prepare("nobody/nothing")


@pytest.mark.parametrize(("status", "hint"), [(401, "log in"), (403, "accept"), (429, "wait"), (503, "later")])
def test_each_hub_status_has_its_own_hint(server, status, hint):
    server.status = status
    with pytest.raises(UsageError, match=hint) as error:
        fastssl.prepare("uoft-cs/cifar10")
    assert "check the name" not in str(error.value)


def test_a_login_is_used_and_a_broken_download_resumes(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    server.status = 401
    server.resumes = True
    server.truncated_paths.add(TRAIN)
    assert fastssl.prepare("uoft-cs/cifar10").manifest.splits["train"].images == 20
    assert max(server.range_starts) > 0


def test_hub_split_directories_may_be_above_others(server, tmp_path, monkeypatch):
    files = {path.name.split("-")[0]: path.read_bytes() for path in (tmp_path / "parquet").iterdir()}
    tables = {"train/data/0.parquet": files["train"], "eval/data/0.parquet": files["test"]}
    publish_dataset(server, monkeypatch, "cifar10", tables, [])
    splits = fastssl.prepare("uoft-cs/cifar10").manifest.splits
    assert (splits["train"].images, splits["test"].images) == (20, 10)


@pytest.mark.parametrize("fault", ["down", "corrupt", "interrupted"])
def test_official_archive_is_the_fallback(server, fault):
    inject_fault(server, API if fault == "down" else TRAIN, fault)
    assert_matches_cifar_sample(fastssl.prepare("cifar10"))
    assert OFFICIAL in server.requested_paths


def test_a_wrong_checksum_is_never_kept(server, tmp_path):
    del server.files[API]
    server.files[OFFICIAL] += b"!"
    with pytest.raises(UsageError, match=r"wrong checksum.*--from"):
        fastssl.prepare("cifar10")
    assert [path for path in (tmp_path / "home" / "downloads").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("listening", [False, True])
def test_with_no_network_the_error_says_how_to_use_from(monkeypatch, listening):
    monkeypatch.setattr(downloads, "CONNECT_TIMEOUT", 0.2)
    monkeypatch.setattr(downloads, "READ_TIMEOUT", 0.2)
    with socket.socket() as unresponsive:
        unresponsive.bind(("127.0.0.1", 0))
        if listening:
            unresponsive.listen()
        patch_endpoints(unresponsive.getsockname()[1], monkeypatch)
        with pytest.raises(UsageError, match="fastssl prepare cifar10 --from"):
            fastssl.prepare("cifar10")
