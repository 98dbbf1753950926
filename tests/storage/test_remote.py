"""Remote objects, against real servers on the loopback address."""

import logging
import multiprocessing
import os
import pickle
import socket
import threading
import traceback
from concurrent.futures import CancelledError
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pytest

import dali_mix as dm
from dali_mix.data import remote as remote_module
from dali_mix.data import retries, urls
from dali_mix.data.parallel import Reading
from dali_mix.data.remote import Remote
from dali_mix.errors import ObjectChangedError, RefusedError
from tests.data.shard_sets import cache, write_parquet, write_tars  # noqa: F401
from tests.servers import HttpServer
from tests.storage.cloud_servers import GcsHandler, HubHandler
from tests.support import assert_same_batches, small_loader

CONTENT = np.random.default_rng(0).bytes(300_000)
SECRET = "".join(["s3cr", "3t"])  # tracebacks quote source lines


class Store(NamedTuple):
    remote: Remote
    url: str
    put: object
    server: HttpServer | None = None
    options: dict | None = None


def put_on(server, name, content=CONTENT):
    file = server.root / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return f"{server.url}/{name}"


def streamed(remote, url, info):
    remote.stream(url, (parts := []).append, info)
    return b"".join(parts)


@pytest.fixture
def cloud(tmp_path_factory, quick_retries, monkeypatch):
    """Starts the server for a scheme. Neither client may ask any other address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")  # which would look for a metadata server

    def start(scheme):
        handler = GcsHandler if scheme == "gs" else HubHandler
        server = servers.enter_context(HttpServer(tmp_path_factory.mktemp(scheme), handler))
        if scheme == "gs":
            pytest.importorskip("gcsfs")
            url, options = "gs://bucket", {"endpoint_url": server.url, "token": "anon"}
        else:
            constants = pytest.importorskip("huggingface_hub.constants")
            monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
            for timeout in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
                monkeypatch.setattr(constants, timeout, 60)  # whatever the environment says
            url, options = "hf://datasets/owner/name", {"endpoint": server.url, "token": False}

        def put(name, content):
            put_on(server, name, content)
            return f"{url}/{name}"

        return Store(Remote(options), url, put, server, options)

    with ExitStack() as servers:
        yield start


@pytest.fixture(params=["http", "no ranges", "no lengths", "s3", "gs", "hf"])
def store(request):
    if request.param in ("gs", "hf"):
        return request.getfixturevalue("cloud")(request.param)
    if request.param == "s3":
        bucket = request.getfixturevalue("s3_bucket")
        return Store(Remote(bucket.options), bucket.url, bucket.put)
    server = request.getfixturevalue("http_server")
    server.ranges, server.lengths = request.param == "http", request.param != "no lengths"
    return Store(Remote(), server.url, lambda name, content: put_on(server, name, content))


def test_reads_and_streams_give_the_objects_bytes(store, rng):
    url = store.put("a b/ü 50%.bin", CONTENT)
    info = store.remote.info(url)
    assert info.size == len(CONTENT)
    assert store.remote.read(url) == CONTENT
    spans = [(0, 1), (5, 5), (7, None), (299_990, 400_000), (300_000, 300_001)]
    for start, end in spans + np.sort(rng.integers(0, 300_000, (4, 2))).tolist():
        assert store.remote.read(url, start, end, info) == CONTENT[start:end]
    assert streamed(store.remote, url, info) == CONTENT
    empty = store.put("empty", b"")
    assert (store.remote.info(empty).size, store.remote.read(empty)) == (0, b"")


def test_missing_and_changed_objects_are_named(store):
    for call in (store.remote.info, store.remote.read):
        with pytest.raises(FileNotFoundError, match="/nothing"):
            call(f"{store.url}/nothing")
    info = store.remote.info(url := store.put("a", CONTENT))
    store.put("a", CONTENT[::-1])
    with pytest.raises(ObjectChangedError, match="/a has changed"):
        store.remote.read(url, 10, 20, info)
    with pytest.raises(ObjectChangedError):
        streamed(store.remote, url, info)


def test_listings_and_globs(store):
    for name in ("d/t-1.tar", "d/t-0.tar", "d/v 0.tar", "d/e/t-2.tar", "d/e/f/t-3.tar"):
        store.put(name, name.encode())

    def contents(pattern):
        found = store.remote.glob(f"{store.url}/{pattern}")
        return [store.remote.read(entry.url).decode() for entry in found]

    listed = [(entry.name, entry.is_folder) for entry in store.remote.entries(f"{store.url}/d")]
    assert listed == [("e", True), ("t-0.tar", False), ("t-1.tar", False), ("v 0.tar", False)]
    assert contents("d/t-*.tar") == ["d/t-0.tar", "d/t-1.tar"]
    assert contents("d/v *") == ["d/v 0.tar"]
    assert contents("*/e/*.tar") == ["d/e/t-2.tar"]
    assert contents("d/**/t-[13].tar") == ["d/e/f/t-3.tar", "d/t-1.tar"]
    assert contents("none/*") == []
    store.put("d/t-4.tar", b"new")
    assert contents("d/t-[4]*") == ["new"]


@pytest.mark.parametrize("scheme", ["gs", "hf"])
@pytest.mark.parametrize("kind", [dm.TarShards, dm.ParquetShards])
def test_shards_in_a_cloud_give_the_local_files_batches(cloud, scheme, kind):
    store = cloud(scheme)
    (folder := store.server.root / "data").mkdir()
    if kind is dm.TarShards:
        write_tars(folder, 3)
    else:
        for n in range(3):
            write_parquet(folder / f"train-{n}.parquet", range(5 * n, 5 * n + 5))
    sets = kind(f"{store.url}/data/train-*", storage_options=store.options), kind(folder)
    assert_same_batches(*(small_loader(data, 15, train=False) for data in sets))


@pytest.mark.parametrize("scheme", ["gs", "hf"])
def test_a_cloud_sends_each_byte_once_and_a_refusal_is_not_repeated(cloud, scheme, monkeypatch):
    monkeypatch.setattr(remote_module, "_PART_BYTES", 110_000)
    store = cloud(scheme)
    for name in "abc":
        store.put(name, b"")
    for content in (CONTENT[:10], CONTENT):
        info = store.remote.info(url := store.put("a", content))
        store.server.bytes_sent = 0
        assert streamed(store.remote, url, info) == content == store.remote.read(url)
    assert store.server.bytes_sent < 2.05 * len(CONTENT)
    store.server.fail(403)
    with pytest.raises(RefusedError, match=r"HTTP 403.*credentials"):
        store.remote.read(url)


def test_a_version_from_the_hub_takes_no_listing_and_is_asked_for_again(cloud, monkeypatch):
    store = cloud("hf")
    assert store.remote.info(store.put("d/a", CONTENT)).version
    assert not any("/tree/" in request.path for request in store.server.requests)
    store.server.fail(503)
    with pytest.raises(dm.StorageError, match=r"503.*4 attempts"):
        store.remote.info(f"{store.url}/d/a")
    store.server.recover()
    store.server.fail("stall")
    monkeypatch.setattr(retries, "TIMEOUT_SECONDS", 0.02)
    with pytest.raises(dm.StorageError, match="did not answer in time"):
        store.remote.info(f"{store.url}/d/a")


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", [429, 500, 503, "cut", "drop"])
def test_passing_faults_are_retried(http_server, fault, ranges):
    url, http_server.ranges = put_on(http_server, "a"), ranges
    info = Remote().info(url)
    http_server.fail(fault, 3)
    assert Remote().read(url, 100, 250_000) == CONTENT[100:250_000]
    http_server.fail(fault, 3)
    assert streamed(Remote(), url, info) == CONTENT


@pytest.mark.parametrize(
    ("fault", "words"),
    [(503, "HTTP 503.*4 attempts"), (403, "403.*expired"), ("cut", "cut short"), ("stall", "time")],
)
def test_lasting_faults_are_named_without_secrets(http_server, monkeypatch, caplog, fault, words):
    caplog.set_level(logging.DEBUG)
    if fault == "stall":
        monkeypatch.setattr(retries, "TIMEOUT_SECONDS", 0.05)
    url = put_on(http_server, "a").replace("://", f"://me:{SECRET}@") + f"?sig={SECRET}"
    http_server.ranges = False
    http_server.fail(fault)
    with pytest.raises(dm.StorageError, match=f"{http_server.url}/a: .*{words}") as caught:
        Remote().read(url)
    assert caught.value.__context__ is None
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert not isinstance(caught.value, OSError | ValueError)


def test_an_outage_is_neither_a_missing_object_nor_an_empty_listing(http_server, s3_server):
    put_on(http_server, "d/e/a")
    http_server.fail(503, path="d/e")
    for call, path in ((Remote().info, "d/e/a"), (Remote().glob, "d/*/a")):
        with pytest.raises(dm.StorageError, match="503"):
            call(f"{http_server.url}/{path}")
    http_server.fail(503)
    failing = Remote(s3_server | {"endpoint_url": http_server.url})
    for call in (failing.info, failing.read, failing.glob):
        with pytest.raises(dm.StorageError, match=r"s3://bucket.*503.*4 attempts"):
            call("s3://bucket/a")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(dm.StorageError, match="refused"):
            Remote().read(f"http://127.0.0.1:{unheard.getsockname()[1]}/a")


def test_pauses_grow_and_follow_retry_after(http_server):
    class Recording(threading.Event):
        def wait(self, seconds):
            pauses.append(seconds)

    url, pauses = put_on(http_server, "a"), []
    with Reading(None, stop := Recording()):
        http_server.fail(503, 3)
        Remote().read(url)
        http_server.fault_headers = {"Retry-After": "7"}
        http_server.fail(429, 1)
        Remote().read(url)
        stop.set()
        with pytest.raises(CancelledError):
            Remote().read(url)
    assert pauses == sorted(pauses)
    assert pauses[2] >= 2 * retries.FIRST_PAUSE_SECONDS >= 2 * pauses[0]
    assert pauses[3] == 7


def test_signed_urls_and_headers_arrive_as_written(http_server, s3_bucket):
    url, http_server.token = put_on(http_server, "a"), "a%2Fb%3D~"
    assert Remote().read(f"{url}?sig=a%2Fb%3D~") == CONTENT
    assert Remote({"headers": {"Authorization": "a%2Fb%3D~"}}).read(url) == CONTENT
    Remote(s3_bucket.options).write(f"{s3_bucket.url}/a b", CONTENT)
    assert Remote().read(s3_bucket.signed("a b"), 3, 9) == CONTENT[3:9]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://me:pw@host:8/a@2x.png?X-Amz-Signature=1", "https://host:8/a@2x.png"),
        ("https://host:8/a@2x.png", "https://host:8/a@2x.png"),
        ("s3://KEY:se/cret@bucket/a?.tar", "s3://bucket/a?.tar"),
        ("hf://name@main/a", "hf://name@main/a"),
        ("/local/a?b@c", "/local/a?b@c"),
    ],
)
def test_public_names(url, name):
    assert urls.public_name(url) == name


def test_keys_outlast_signatures_and_tell_queries_apart():
    key = urls.stable_key("https://host/get?id=1&X-Amz-Signature=a&Expires=1")
    assert key == urls.stable_key("https://me:pw@host/get?id=1&X-Amz-Signature=b&Expires=2")
    assert key != urls.stable_key("https://host/get?id=2&X-Amz-Signature=a&Expires=1")
    assert urls.stable_key("https://host/get?token=1") != urls.stable_key(
        "https://host/get?token=2"
    )


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setattr(remote_module, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"gs:// URLs need gcsfs.*dali_mix\[gcs\]"):
        remote_module.check_client("gs://bucket/a")
    with pytest.raises(ValueError, match=r"got htps://host/a$"):
        remote_module.check_client("htps://me:pw@host/a")


@pytest.mark.parametrize("store", ["http", "s3"], indirect=True)
def test_forks_and_pickles_make_their_own_connections(store):
    url = store.put("a", CONTENT)
    assert store.remote.read(url) == CONTENT
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(store.remote.read(url) != CONTENT)
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert pickle.loads(pickle.dumps(store.remote)).read(url) == CONTENT


@pytest.mark.parametrize("other", [CONTENT[::-1], CONTENT[:10]], ids=["same size", "shorter"])
def test_a_change_in_the_middle_of_a_stream_is_noticed(s3_bucket, monkeypatch, other):
    monkeypatch.setattr(remote_module, "_PART_BYTES", 110_000)
    remote, parts = Remote(s3_bucket.options), []
    info = remote.info(url := s3_bucket.put("a", CONTENT))
    remote.stream(url, parts.append, info)
    assert (len(parts), b"".join(parts)) == (3, CONTENT)
    with pytest.raises(ObjectChangedError):
        remote.stream(url, lambda part: s3_bucket.put("a", other), info)
