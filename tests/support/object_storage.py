"""A real S3 server on loopback, for tests and benchmarks. It is SeaweedFS, whose `weed` must be on PATH."""

import json
import os
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

from support.fault_proxy import FaultProxy

BUCKET = "bucket"
ACCESS_KEY, SECRET_KEY = "TESTACCESSKEY", "test/secret+key"
STARTUP_TIMEOUT_SECONDS = 120
PORT_FLAGS = [f"{service}.port{suffix}" for service in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def make_client_environment(endpoint_url):
    """Return the environment with the server's credentials in place of the user's, and without metadata lookups."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))} | {
        "AWS_ENDPOINT_URL": endpoint_url,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


class S3Server:
    def __init__(self, directory):
        self.directory = directory
        self.ports = dict(zip(PORT_FLAGS, find_free_ports(len(PORT_FLAGS)), strict=True))
        self.port = self.ports["s3.port"]
        self.process = None

    def create_client(self):
        """Return a botocore client that bypasses both the proxy and fsspec."""
        from botocore.config import Config
        from botocore.session import Session

        with mock.patch.dict(os.environ, make_client_environment(f"http://127.0.0.1:{self.port}"), clear=True):
            config = Config(signature_version="s3v4", retries={"total_max_attempts": 1}, read_timeout=20)
            return Session().create_client("s3", config=config)

    def start(self):
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {"dir": self.directory, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.peers": "none"}
        options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 1024, "volume.max": 32}
        options |= {"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0, "volume.minFreeSpace": "100MiB"}
        options |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
        command = ["weed", "server", *(f"-{name}={value}" for name, value in (options | self.ports).items())]
        with (self.directory / "server.log").open("ab") as log:
            environment = {"PATH": os.environ["PATH"]}  # it would read AWS_ variables as further identities
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory, env=environment)
        self._wait_until_writable()

    def _wait_until_writable(self):
        from botocore.exceptions import BotoCoreError, ClientError

        client, deadline = self.create_client(), time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                for _ in range(2):  # a new server accepts one write, and blocks the next for about 15 s
                    client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(2**19))
                return
            except (BotoCoreError, ClientError) as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start: see {self.directory}/server.log") from error
                time.sleep(0.1)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        """Send the server SIGKILL, and start it again with the same data and ports."""
        self.kill()
        self.start()


class S3Storage(NamedTuple):
    url: str  # an empty prefix
    proxy: FaultProxy
    server: S3Server


@contextmanager
def run_s3_server(directory):
    server = S3Server(directory)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@contextmanager
def connect_s3(server):
    """Route the s3:// URLs of this process and its children to `server`, through a new proxy."""
    from s3fs import S3FileSystem

    proxy = FaultProxy(server.port)
    with proxy, mock.patch.dict(os.environ, make_client_environment(proxy.endpoint_url), clear=True):
        S3FileSystem.clear_instance_cache()
        yield S3Storage(f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}", proxy, server)


@contextmanager
def serve_s3(directory):
    with run_s3_server(directory) as server, connect_s3(server) as storage:
        yield storage
