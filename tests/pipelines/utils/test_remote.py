import itertools
import os
import random
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastssl_pipelines.utils import remote
from fastssl_pipelines.utils.errors import StorageError, UsageError
from support.object_storage import ACCESS_KEY, BUCKET, SECRET_KEY

CONTENT = random.Random(0).randbytes(300_000)


@pytest.fixture
def single_attempt(s3, monkeypatch):
    """Disable botocore's retries, so that every fault reaches fastssl."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 1)


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        ("s3://key:se/cr+et@bucket/data/", "s3://bucket/data"),
        ("s3://key:12/secret@bucket/data", "s3://bucket/data"),
        ("sftp://user:p@ss@host:22/data", "sftp://host:22/data"),
        ("https://token@host/a.zip?X-Amz-Signature=a/b", "https://host/a.zip"),
        ("https://host/a.zip?token", "https://host/a.zip"),
        ("az://container/data?sv=1&sig=secret", "az://container/data"),
        ("simplecache::https://user:secret@host/a.zip?sig=1", "simplecache::https://host/a.zip"),
        ("http://host:8080/image@2x.png", None),
        ("abfs://container@account.dfs.core.windows.net/data", None),
        ("s3://bucket/12:00/a@b/what?.png", None),
    ],
)
def test_registering_removes_credentials(original, expected):
    assert remote.register_url(original) == (expected or original)


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_objects_round_trip(protocol, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "CHUNK_BYTES", 70_000)
    root = f"{protocol}://{tmp_path}/root"
    assert remote.list_objects(root) == {} and remote.stat_object(f"{root}/a/b") is None
    remote.write_object(f"{root}/a/b", CONTENT)
    remote.download_file(f"{root}/a/b", tmp_path / "copy")
    remote.upload_file(tmp_path / "copy", f"{root}/c[1]")
    assert {name: info.size for name, info in remote.list_objects(root).items()} == {"a/b": 300_000, "c[1]": 300_000}
    with remote.open_object(f"{root}/c[1]", len(CONTENT)) as stream:
        assert stream.read(200_000) == CONTENT[:200_000]
        assert stream.seek(-5, os.SEEK_END) and stream.read(10) == CONTENT[-5:]
        assert stream.seek(7) and stream.read() == CONTENT[7:]
    with pytest.raises(StorageError, match="replaced or truncated"):
        remote.download_file(f"{root}/a/b", tmp_path / "long", 300_001)
    assert not (tmp_path / "long").exists()
    remote.remove_objects([f"{root}/a/b", f"{root}/missing"])
    with pytest.raises(FileNotFoundError):
        remote.read_object(f"{root}/a/b")


def test_unknown_protocol_is_named():
    with pytest.raises(UsageError, match="unknown protocol s4"):
        remote.stat_object("s4://bucket/data")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["throttle", "cut", "drop-response", "stall"])
def test_transient_faults_are_retried(s3, single_attempt, fault, tmp_path):
    def inject_fault():
        faults = iter([fault] * (1 if fault == "stall" else 2))
        s3.proxy.choose_fault = lambda method, path: next(faults, None)

    inject_fault()
    remote.write_object(f"{s3.url}/object", CONTENT)
    inject_fault()
    remote.download_file(f"{s3.url}/object", tmp_path / "copy", len(CONTENT))
    assert (tmp_path / "copy").read_bytes() == CONTENT
    inject_fault()
    assert remote.stat_object(f"{s3.url}/object").size == len(CONTENT)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("throttle", "throttling"), ("cut", "connection"), ("stall", "timeout")])
def test_persistent_faults_are_named(s3, single_attempt, monkeypatch, fault, cause):
    monkeypatch.setenv("FASTSSL_STORAGE_TIMEOUT", "0")
    s3.proxy.choose_fault = lambda method, path: fault
    for operation in (remote.list_objects, remote.stat_object):
        with pytest.raises(StorageError, match=f"{s3.url} after 0 s of retries .*{cause}"):
            operation(s3.url)


@pytest.mark.slow
def test_listing_spans_pages_despite_a_cut_connection(s3, single_attempt):
    client, prefix = s3.server.create_client(), s3.url.rpartition("/")[2]
    names = [f"{index % 3}/{index}" for index in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: client.put_object(Bucket=BUCKET, Key=f"{prefix}/{name}"), names))
    counter = itertools.count()
    s3.proxy.choose_fault = lambda method, path: "cut" if "continuation-token" in path and not next(counter) else None
    assert list(remote.list_objects(s3.url)) == sorted(names)
    assert next(counter) > 1


@pytest.mark.slow
def test_credentials_in_urls_are_used_and_never_shown(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match="access is denied"):
        remote.write_object(f"{s3.url}/object", CONTENT)
    assert remote.register_url(s3.url.replace("//", f"//{ACCESS_KEY}:{SECRET_KEY}@")) == s3.url
    remote.write_object(f"{s3.url}/object", CONTENT)
    parameters = {"Bucket": BUCKET, "Key": f"{s3.url.rpartition('/')[2]}/object"}
    signed_url = s3.server.create_client().generate_presigned_url("get_object", parameters)
    url = remote.register_url(signed_url)
    assert "?" not in url and remote.read_object(url, 5, remote.stat_object(url).size) == CONTENT[5:]
    with pytest.raises(StorageError, match="access is denied") as raised:
        remote.stat_object(remote.register_url(f"{signed_url}0"))
    assert ACCESS_KEY not in "".join(traceback.format_exception(raised.value))


@pytest.mark.slow
def test_missing_bucket_is_named(s3):
    with pytest.raises(StorageError, match="bucket does not exist"):
        remote.list_objects("s3://missing/data")
