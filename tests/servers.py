"""Real servers on the loopback address: HTTP with latency and faults to order, and moto's S3."""

import html
import logging
import os
import re
import sys
import threading
import time
import uuid
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import fsspec.config
import pytest

from dali_mix.data import retries


class Request(NamedTuple):
    path: str
    query: str
    headers: dict


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        path = unquote(path).lstrip("/")
        with server.counting(Request(path, query, dict(self.headers))):
            time.sleep(server.latency)
            fault = server.next_fault(path)
        if fault == "stall":
            server.closing.wait()
        if fault in ("stall", "drop"):
            self.close_connection = True
        elif isinstance(fault, int):
            self.answer(fault, b"", server.fault_headers)
        elif server.token is not None and server.token not in query + str(self.headers):
            self.answer(403, f"bad signature in {self.path}".encode())
        else:
            self.serve(server.root / path, fault)

    do_HEAD = do_GET

    def serve(self, file, fault):
        if ".." in file.parts or not file.exists():
            return self.answer(404, b"")
        if file.is_dir():
            names = [each.name + "/" * each.is_dir() for each in file.iterdir()]
            links = [f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in ["../", *names]]
            return self.answer(200, "\n".join(links).encode(), {"Content-Type": "text/html"})
        content = file.read_bytes()  # a time would miss two writes in one tick of the clock
        headers = {"ETag": f'"{zlib.crc32(content):x}"'} if self.server.etags else {}
        status, start, end = 200, 0, len(content)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and self.server.ranges:
            status, start, end = 206, int(asked[1]), min(int(asked[2] or end) + 1, end)
            if start >= len(content):
                return self.answer(416, b"", {"Content-Range": f"bytes */{len(content)}"})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        return self.answer(status, content[start:end], headers, cut=fault == "cut")

    def answer(self, status, body, headers=(), cut=False):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        if self.server.lengths:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.close_connection = cut or not self.server.lengths
        if self.command != "HEAD":
            body = body[: len(body) // 2] if cut else body
            with self.server.lock:
                self.server.bytes_sent += len(body)
            self.wfile.write(body)


class HttpServer(ThreadingHTTPServer):
    """Serves the files and index pages below `root`. Set its attributes at any time."""

    request_queue_size = 1024
    latency = 0.0
    ranges = etags = lengths = True
    """Whether it honours Range, and sends ETag and Content-Length."""
    token = None
    """If set, a request without it in its query or headers gets 403."""

    def __init__(self, root, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.root, self.url = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.requests, self.bytes_sent, self.most_in_flight = [], 0, 0
        self.fault_headers = {}
        self.lock, self.closing = threading.Lock(), threading.Event()
        self._faults, self._in_flight = [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def fail(self, fault, times=sys.maxsize, path=""):
        """Answer the next requests whose path contains `path` with a fault.

        That is a status, "cut" (half of the body), "drop" (no answer) or "stall" (silence).
        """
        self._faults.append([fault, times, path])

    def recover(self):
        self._faults = []

    def next_fault(self, path):
        with self.lock:
            for entry in self._faults:
                if entry[1] and entry[2] in path:
                    entry[1] -= 1
                    return entry[0]
        return None

    @contextmanager
    def counting(self, request):
        with self.lock:
            self.requests.append(request)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
        yield
        with self.lock:
            self._in_flight -= 1

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
            super().handle_error(request, address)

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "ATTEMPTS", 4)
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.002)


@pytest.fixture
def http_server(tmp_path_factory, quick_retries, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HttpServer(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The `storage_options` of moto's S3. No real credential or metadata service is looked up."""
    moto = pytest.importorskip("moto.server")
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    with pytest.MonkeyPatch.context() as patch:
        # The machine's own settings could name another endpoint, a role or a proxy.
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setitem(fsspec.config.conf, "s3", {})
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", nowhere)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", nowhere)
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)  # even for a client that is given no options
        yield {"endpoint_url": endpoint, "key": "dummy-key", "secret": "dummy-secret"}
        server.stop()


@dataclass
class Bucket:
    name: str
    options: dict
    client: object
    """boto3's, which shares no code with ours."""

    @property
    def url(self):
        return f"s3://{self.name}"

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)
        return f"{self.url}/{key}"

    def signed(self, key):
        return self.client.generate_presigned_url("get_object", {"Bucket": self.name, "Key": key})


@pytest.fixture
def s3_bucket(s3_server, quick_retries):
    import boto3

    client = boto3.client("s3", endpoint_url=s3_server["endpoint_url"])
    name = f"bucket-{uuid.uuid4().hex}"
    client.create_bucket(Bucket=name)
    return Bucket(name, dict(s3_server), client)
