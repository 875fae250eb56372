"""A real S3 server, MinIO, and a proxy in front of it that counts requests and breaks the network."""

import os
import re
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

KEY, SECRET = "tester", "a-secret-of-the-tests"
SETTINGS = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "STAGEWISE_LEASE_SECONDS": "6",
    "STAGEWISE_REMOTE_WAIT_SECONDS": "300",
}
VARIABLES = [*SETTINGS, "AWS_ENDPOINT_URL"]
INSTALLED = Path(__file__).parents[1] / ".venv/s3/bin"  # by `make install-s3`


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def client(port):
    import boto3

    credentials = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", **credentials)


@contextmanager
def server(folder):
    """Yield the port. With S3_TEST_PORT, that of a server on this machine which knows KEY and SECRET."""
    if "S3_TEST_PORT" in os.environ:
        yield int(os.environ["S3_TEST_PORT"])
        return
    program = shutil.which("minio", path=f"{INSTALLED}{os.pathsep}{os.environ['PATH']}")
    assert program, "MinIO is not installed. Run: make install-s3"
    port = free_port()
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program, "server", folder / "data", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs"]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, env={**settings, "HOME": str(folder)}, stdout=log, stderr=log) as process,
    ):
        try:
            while b"API:" not in (folder / "log").read_bytes():
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.05)
            yield port
        finally:
            process.kill()


class Proxy:
    def __init__(self, target):
        self.target = target
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.requests = []
        self.is_down = False
        self.budget = {"up": float("inf"), "down": float("inf")}  # the bytes after which a direction stalls
        self.has_stalled = threading.Event()
        self.sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self.listener.accept()[0]:
                if self.is_down:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self.target))
                self.sockets += [near, far]
                for one in (near, far):
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for arguments in ((near, far, "up"), (far, near, "down")):
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, direction):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if direction == "up" and (line := re.match(rb"[A-Z]+ /\S* HTTP", data)):
                    self.requests.append(line[0].decode())
                self.budget[direction] -= len(data)
                if self.budget[direction] < 0:
                    self.has_stalled.set()
                    return
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.is_down = True
        for one in self.sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.cut()
        self.budget = dict.fromkeys(self.budget, float("inf"))
        self.has_stalled.clear()
        self.is_down = False


class Bucket:
    def __init__(self, port):
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.address = f"s3://{self.name}/project"
        self.client = client(port)
        self.client.create_bucket(Bucket=self.name)
        self.proxy = Proxy(port)
        self.environment = {**SETTINGS, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.proxy.port}"}

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=f"project/{prefix}")
        return [one["Key"] for page in pages for one in page.get("Contents", [])]

    def read(self, key):
        with suppress(self.client.exceptions.NoSuchKey):
            return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()


@contextmanager
def new_bucket(port):
    made = Bucket(port)
    try:
        yield made
    finally:
        made.proxy.cut()
        made.proxy.listener.close()
