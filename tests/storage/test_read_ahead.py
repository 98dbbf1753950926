"""Slow storage: many reads go at once, and no batch changes."""

import errno
import gc
import multiprocessing
import os
import tarfile
import threading
import time
import urllib.error
import urllib.request
import weakref
from collections import Counter
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from torch.utils.data import ConcatDataset, DistributedSampler, Subset

import dali_mix as dm
from dali_mix.data import folder as folder_module
from dali_mix.data import parallel
from dali_mix.decode import fetching
from tests.engine.runs import labels_in
from tests.support import assert_same_batches, small_loader

LATENCY = 0.02


class Gauge:
    """Makes reads wait, and counts them."""

    def __init__(self, seconds=LATENCY):
        self.seconds, self.reads, self.now, self.most = seconds, [], 0, 0
        self.crowd = 0
        """Reader threads linger until so many have been seen at once, for a busy machine's sake."""
        self._lock = threading.Condition()

    def __call__(self, what):
        with self._lock:
            self.reads.append(what)
            self.now += 1
            self.most = max(self.most, self.now)
            if self.crowd and threading.current_thread().name == "dali_mix_read":
                self._lock.notify_all()
                self._lock.wait_for(lambda: self.most >= self.crowd, 0.3)
        if self.seconds:
            time.sleep(self.seconds)
        with self._lock:
            self.now -= 1


class Rows:
    def __init__(self, folder, count=96, seconds=LATENCY):
        self.files = [path.read_bytes() for path in sorted(folder.glob("*/*"))]
        self.classes, self.labels = [str(n) for n in range(count)], np.arange(count)
        self.gauge, self.faults = Gauge(seconds), {}

    def __len__(self):
        return len(self.labels)

    def row(self, index):
        if index in self.faults:
            raise self.faults[index]
        return self.files[index % len(self.files)], int(self.labels[index]), f"text {index}"

    def __getitem__(self, index):
        self.gauge(index)
        return self.row(index)


class Batched(Rows):
    def __getitems__(self, indices):
        self.gauge(tuple(indices))
        return list(map(self.row, indices))


def loader_of(rows, **options):
    data = dm.MapDataset(rows, image=0, label=1, fields={"text": 2})
    loader = small_loader(data, 8, num_threads=1, **options)
    rows.gauge.reads, rows.gauge.most = [], 0
    return loader


def settle(loader):
    with loader.paused():
        pass


def readers():
    return {thread for thread in threading.enumerate() if thread.name == "dali_mix_read"}


@pytest.mark.parametrize("kind", [Rows, Batched])
def test_a_slow_data_set_gives_the_same_batches_with_many_reads_in_flight(photo_folder, kind):
    slow, quick = kind(photo_folder), Rows(photo_folder, seconds=0)
    slow.faults = quick.faults = {7: OSError("damaged"), 50: OSError("damaged")}
    with loader_of(slow, on_error="skip") as loader:
        twin, slow.gauge.crowd = loader_of(quick, on_error="skip"), 5
        for epoch in (0, 1, 5):
            for each in (loader, twin):
                each.set_epoch(epoch)
            assert_same_batches(loader, twin)
        assert loader.skipped == twin.skipped
    assert slow.gauge.most > 4
    assert any(isinstance(read, tuple) for read in slow.gauge.reads) == (kind is Batched)


@pytest.fixture
def slow_drive(monkeypatch, tmp_path):
    """Opening a file below `tmp_path` waits."""
    gauge, plain_open = Gauge(), os.open

    def slow_open(path, *arguments, **options):
        if str(path).startswith(f"{tmp_path}/") and str(path).endswith((".jpg", ".tar")):
            gauge(path)
        return plain_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", slow_open)
    return gauge


def write_set(kind, root, photo_folder):
    files = sorted(photo_folder.glob("*/*")) * 4
    if kind == "folder":
        for number, file in enumerate(files):
            (root / f"{number:02}").mkdir()
            (root / f"{number:02}" / "a.jpg").symlink_to(file)
        return dm.ImageFolder(root)
    with tarfile.open(root / "a.tar", "w") as shard:
        for number, file in enumerate(files):
            shard.add(file, f"{number}.jpg")
    return dm.TarShards(root / "a.tar", labeled=False)


@pytest.mark.parametrize("kind", ["folder", "shards"])
def test_slow_files_are_read_side_by_side(tmp_path, photo_folder, slow_drive, kind):
    data, slow_drive.seconds = write_set(kind, tmp_path, photo_folder), 0
    with small_loader(data, 8) as twin:
        expected = list(twin) + list(twin)
    slow_drive.seconds, slow_drive.most, slow_drive.crowd = LATENCY, 0, 17
    with small_loader(data, 8, num_threads=1) as loader:
        assert_same_batches(list(loader) + list(loader), expected)
    assert slow_drive.most > 16


@pytest.fixture
def always_slow(monkeypatch):
    """Whatever the clock says."""
    monkeypatch.setattr(parallel.Readers, "slow", True)


@pytest.mark.usefixtures("always_slow")
@pytest.mark.parametrize("sampled", [False, True])
def test_reading_goes_on_into_the_next_epoch_and_nothing_is_read_twice(
    tmp_path, photo_folder, slow_drive, sampled
):
    data, slow_drive.seconds = write_set("folder", tmp_path, photo_folder), 0
    sampler = DistributedSampler(data, 1, 0) if sampled else None
    with small_loader(data, 4, sampler=sampler) as loader:
        assert loader.state_dict()  # whose fingerprint reads a few files
        slow_drive.reads = []
        list(loader)
        settle(loader)
        early = {path for path, count in Counter(slow_drive.reads).items() if count == 2}
        assert not sampled or sampler.epoch == 0
        second = labels_in(loader)
        settle(loader)
    assert early >= {data.paths[label] for label in second[:8]}
    assert sorted(second) == list(range(len(data)))
    assert set(Counter(slow_drive.reads).values()) <= {2, 3}


@pytest.mark.usefixtures("always_slow")
def test_a_file_that_changes_between_epochs_is_read_again(tmp_path, photo_folder):
    first, other = sorted(photo_folder.glob("*/*"))[:2]
    (path := tmp_path / "a.jpg").write_bytes(first.read_bytes())
    data = dm.ImageList([path] * 8)
    with small_loader(data, train=False) as loader:
        list(loader)
        settle(loader)
        path.write_bytes(other.read_bytes())
        (twin := small_loader(data, train=False)).set_epoch(1)
        assert_same_batches(loader, twin)


@pytest.mark.usefixtures("always_slow")
@pytest.mark.parametrize("kind", [Rows, Batched])
def test_a_users_data_set_is_not_called_before_its_epoch(photo_folder, kind):
    outside = {"label": 0}

    class Global(kind):
        def row(self, index):
            return self.files[0], outside["label"], ""

    with loader_of(Global(photo_folder, 32, 0)) as loader:
        for label in range(3):
            outside["label"] = label
            assert labels_in(loader) == [label] * 32
            settle(loader)


@pytest.mark.parametrize("cache", [None, "ram"])
def test_a_change_between_epochs_is_seen(photo_folder, cache):
    rows = Rows(photo_folder)
    with loader_of(rows, shuffle=False, cache=cache) as loader:
        list(loader)
        settle(loader)
        rows.labels[0] = 5
        assert labels_in(loader)[:2] == [5, 1]


@pytest.mark.parametrize("seconds", [0, LATENCY])
def test_a_cached_sample_is_not_fetched_again(photo_folder, seconds):
    rows = Rows(photo_folder, seconds=seconds)
    with loader_of(rows, cache="ram", fields=["text"]) as loader:
        list(loader)
        assert sorted(rows.gauge.reads) == list(range(96))
        rows.gauge.reads = []
        for _, labels, fields in loader:
            assert fields["text"] == [f"text {label}" for label in labels.tolist()]
        settle(loader)
    assert rows.gauge.reads == []


def test_reads_ahead_keep_to_the_bound_on_bytes(photo_folder, monkeypatch):
    rows = Rows(photo_folder, 400)
    rows.files = rows.files[:1]
    monkeypatch.setattr(fetching, "MAX_BYTES_AHEAD", 40 * len(rows.files[0]))
    with loader_of(rows, shuffle=False, decoder=dm.Decoder(prefetch=1)) as loader:
        leads = []
        for taken, _ in enumerate(loader, 1):
            settle(loader)
            leads.append(len(set(rows.gauge.reads)) - 8 * taken)
            if taken == 20:
                break
    assert max(leads[-10:]) > 8
    assert max(leads) <= 40 + 8


def test_reads_past_the_bound_are_dropped_and_done_in_their_turn(photo_folder, monkeypatch):
    rows = Rows(photo_folder, seconds=0.005)
    rows.files = rows.files[:1] * 48 + [rows.files[1] + bytes(1 << 20)] * 48
    monkeypatch.setattr(fetching, "MAX_BYTES_AHEAD", 4 << 20)
    with loader_of(rows, shuffle=False) as loader:
        labels = []
        for batch in loader:
            settle(loader)
            assert loader._workers._ahead.fetcher.bytes_ahead <= 4 << 20
            labels += labels_in([batch])
    assert labels == list(range(96))


def test_a_read_that_passes_the_bound_with_its_last_sample_keeps_nothing(photo_folder, monkeypatch):
    rows, first = Rows(photo_folder, seconds=0), np.arange(1)
    monkeypatch.setattr(fetching, "MAX_BYTES_AHEAD", 1)
    read = fetching.Read(fetching.Fetcher(dm.MapDataset(rows, image=0, label=1), None), first, [])
    read.run()
    assert read._samples is None
    assert list(read.take(first, [])[1].images) == rows.files[:1]


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (KeyError("bug"), KeyError),
        (TimeoutError("silence"), dm.StorageError),
        (OSError(errno.ENOTCONN, "Transport endpoint is not connected"), dm.StorageError),
    ],
)
def test_an_error_comes_at_its_own_batch_and_an_outage_is_not_skipped(photo_folder, fault, raised):
    rows, seen = Rows(photo_folder, seconds=0.005), []
    with loader_of(rows, shuffle=False, on_error="skip") as loader:
        rows.faults = {83: fault}
        with pytest.raises(raised):
            seen.extend(loader)
        assert labels_in(seen) == list(range(80))
        state, rows.faults = loader.state_dict(), {}
        loader.load_state_dict(state)
        assert labels_in(loader) == list(range(80, 96))
        assert not loader.skipped


def by_fsspec(url):
    with fsspec.open(url) as file:  # it takes every failure for a missing file
        return file.read()


def by_s3fs(url):
    """With the error that s3fs makes of the server's status."""
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    try:
        return by_urllib(url)
    except urllib.error.HTTPError as error:
        answer = {"ResponseMetadata": {"HTTPStatusCode": error.code}}
        answer["Error"] = {"Code": {503: "SlowDown", 404: "NoSuchKey"}[error.code]}
    raise translate_boto_error(ClientError(answer, "GetObject"))


def by_urllib(url):
    return urllib.request.urlopen(url).read()


@pytest.mark.parametrize("get", [by_urllib, by_fsspec, by_s3fs])
@pytest.mark.parametrize(("status", "raised"), [(503, dm.StorageError), (404, dm.BadImageError)])
def test_a_users_own_requests_are_told_apart(http_server, status, raised, get):
    class Fetched(list):
        classes = ("only",)

        def __getitem__(self, index):
            return get(f"{http_server.url}/a"), 0

    http_server.fail(status)
    with pytest.raises(raised):
        list(small_loader(Fetched(range(4))))


def test_paused_close_and_dropping_leave_no_read(photo_folder):
    rows, before = Rows(photo_folder, 2000), readers()
    loader = loader_of(rows)
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    with loader.paused():
        assert readers() - before
        assert rows.gauge.now == 0
    next(batches)
    loader.close()
    assert not readers() - before
    gc.disable()
    try:
        rows.faults = dict.fromkeys(range(0, 2000, 40), OSError)
        with pytest.raises(dm.BadImageError):
            list(loader)
        alive = weakref.ref(loader)
        del loader, batches
        assert alive() is None
    finally:
        gc.enable()
    for thread in readers() - before:
        thread.join()


def test_close_ends_a_stalled_request(http_server, photo_folder):
    (http_server.root / "a.jpg").symlink_to(next(photo_folder.glob("*/*")))
    data = dm.ImageList(["a.jpg"] * 4 + ["b.jpg"] * 40, root=http_server.url)
    http_server.fail("stall", path="b.jpg")
    before = readers()
    with small_loader(data, shuffle=False) as loader:
        next(batches := iter(loader))
    assert not readers() - before
    assert sum(request.path == "b.jpg" for request in http_server.requests) <= 40
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)


def test_a_forked_child_reads_by_itself(photo_folder):
    rows = Rows(photo_folder, seconds=0.005)
    with loader_of(rows, shuffle=False) as loader:
        list(loader)
        settle(loader)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(labels_in(loader) != list(range(96)))
        )
        child.start()
        child.join(60)
        assert child.exitcode == 0
        assert labels_in(loader) == list(range(96))


def test_getitems_is_not_used_where_it_would_give_other_rows(photo_folder):
    class Relabeled(Batched):
        def __getitem__(self, index):
            return self.files[0], 3, ""

    class Collating(Rows):
        def __getitems__(self, indices):
            return {"images": indices}

    assert set(labels_in(loader_of(Relabeled(photo_folder, 8, 0)))) == {3}
    assert sorted(labels_in(loader_of(Collating(photo_folder, 8, 0)))) == list(range(8))


def test_a_prefetcher_hears_of_each_step_before_it_is_read(numbered_folder):
    heard = []

    class Listening(dm.ImageFolder):
        samples_ahead = 12

        def prefetcher(self):
            return self

        def announce(self, indices):
            heard.extend(indices.tolist())

        def cancel(self):
            heard.append(None)

        close = cancel

    data = ConcatDataset([Subset(Listening(numbered_folder), range(1, 33))])
    loader, labels = small_loader(data), []
    for _ in range(2):
        for batch in loader:
            labels += labels_in([batch])
            assert len(heard) >= len(labels) + 12
    assert heard[:64] == labels
    next(iter(loader))
    assert heard[-1] is None


def test_scans_and_listings_run_side_by_side_and_keep_their_order(
    photo_folder, numbered_folder, monkeypatch
):
    rows = Rows(photo_folder, seconds=0.005)
    rows.classes, rows.gauge.crowd = [], 5
    assert dm.MapDataset(rows, image=0, label=1).labels.tolist() == list(range(96))
    assert rows.gauge.most > 4
    expected, plain = dm.ImageFolder(numbered_folder), folder_module.list_folder
    for labeled in (True, False):
        gauge = Gauge()
        gauge.crowd = 5
        monkeypatch.setattr(folder_module, "list_folder", lambda *a, g=gauge: g(a) or plain(*a))
        assert dm.ImageFolder(numbered_folder, labeled=labeled).paths.text == expected.paths.text
        assert gauge.most > 4


def test_quick_reads_stay_on_their_thread_and_slow_ones_come_back_to_it(monkeypatch):
    now = [0.0]
    clock = SimpleNamespace(perf_counter=lambda: now[0], thread_time=lambda: 0.0)
    monkeypatch.setattr(parallel, "time", clock)

    def threads_for(waits):
        def read(seconds):
            now[0] += seconds
            return threading.get_ident()

        with parallel.Reading(shared, threading.Event()):
            return set(parallel.read_each(read, waits, "kind")) - {threading.get_ident()}

    shared = parallel.Readers()
    assert not threads_for([1e-5] * 100 + [3.0] + [1e-5] * 100)
    assert not shared.slow
    assert threads_for([0.002] * 100)
    assert shared.slow
    now[0] += 10
    assert not threads_for([1e-5] * 100)
    assert not shared.slow
    shared.pool.close()


def test_an_epochs_first_batches_get_more_threads_within_the_limit(monkeypatch):
    monkeypatch.setattr(parallel, "max_in_flight", lambda: 200)
    shared = parallel.Readers()
    for size, urgent in ((16, 64), (60, 140), (150, 150)):
        shared.allow(size)
        assert (shared.pool_for(False).size, shared.pool_for(True).size) == (size, urgent)
    assert shared.pool_for(True) is shared.pool


def test_a_data_set_that_refers_to_its_loader_does_not_keep_it_alive(photo_folder):
    rows, before = Rows(photo_folder, 32, 0.005), readers()
    rows.loader = loader_of(rows)
    list(rows.loader)
    settle(rows.loader)
    alive = weakref.ref(rows)
    del rows
    deadline = time.monotonic() + 60
    while alive() and time.monotonic() < deadline:  # a thread holds its last task for a moment
        gc.collect()
    assert not alive()
    for thread in readers() - before:
        thread.join(60)
    assert not readers() - before
