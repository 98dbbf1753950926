"""Does a list of reads one by one while they are quick, and many at once where they wait.

Threads would only slow down what the page cache serves, so the time that reads spend off the CPU
decides. The results are the same either way.
"""

import os
import resource
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextvars import ContextVar
from itertools import islice
from typing import Any

from tqdm import tqdm

from dali_mix.core.thread_pool import ThreadPool
from dali_mix.data import retries

SLOW_SECONDS = 0.0003
"""Reads that wait longer than this on average are slow."""
MIN_IN_FLIGHT, MAX_IN_FLIGHT = 16, 512
_FIRST_READS_PER_SECOND, _EXTRA_THREADS_FACTOR = 3000, 4
_MAX_DEBT, _MAX_DEBT_OF_ONE_READ, _TRIAL_CREDIT = 0.014, 0.005, 0.002
_TRIAL_SECONDS, _LATENCIES_BETWEEN_TRIALS = 0.5, 100
_TIMED_DECODES, _SECONDS_BETWEEN_CHECKS = 4, 2.0
_CONTROL_BYTES, _CONTROL_FACTOR = 1 << 17, 1.25
_SCAN_CHUNK, _QUIET_SECONDS = 1024, 3


class Latency:
    """Whether one kind of read is slow. Threads share it without a lock: it only steers speed.

    Each wait adds to a debt, and each read pays some off. A lone hiccup thus changes nothing.
    """

    def __init__(self) -> None:
        self.slow, self.seconds = False, 0.0
        self.measured_at = -float("inf")
        self._debt = 0.0

    @property
    def known_to_be_quick(self) -> bool:
        return not self._debt and self.measured_at > -float("inf")

    @property
    def overdue(self) -> bool:
        return time.perf_counter() - self.measured_at > _SECONDS_BETWEEN_CHECKS

    def add(self, reads: int, waited: float) -> bool:
        """Whether further reads should go side by side."""
        owed = max(self._debt - reads * SLOW_SECONDS, 0)
        debt = max(owed + min(waited, _MAX_DEBT_OF_ONE_READ), 0)
        self._debt, self.measured_at = min(debt, _MAX_DEBT), time.perf_counter()
        if debt >= _MAX_DEBT:
            # A later wait may include other threads' turns, and must not call for still more.
            self.slow, self.seconds = True, min(waited, self.seconds) if self.slow else waited
        elif not debt:
            self.slow = False
        return debt >= _MAX_DEBT

    def add_parallel(self, durations: Sequence[float]) -> None:
        """These include the threads' waits for each other, so they can only show speed."""
        quick = sum(seconds < SLOW_SECONDS for seconds in durations)
        if 2 * quick > len(durations) and sum(durations) < len(durations) * SLOW_SECONDS:
            self.add(len(durations), 0)

    def calls_for_threads(self) -> bool:
        """Now and then it says no for a trial, since the page cache may have filled."""
        if self._debt < _MAX_DEBT:
            return False
        pause = max(_TRIAL_SECONDS, _LATENCIES_BETWEEN_TRIALS * self.seconds)
        if time.perf_counter() - self.measured_at < pause:
            return True
        self._debt -= _TRIAL_CREDIT
        return False


def max_in_flight() -> int:
    """Each read may hold a descriptor, and the program needs some too."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_IN_FLIGHT if descriptors < 0 else max(min(MAX_IN_FLIGHT, descriptors // 4), 1)


class Readers:
    """The threads and the latencies of one loader, or of one scan."""

    def __init__(self) -> None:
        self.pool = ThreadPool(min(MIN_IN_FLIGHT, max_in_flight()))
        self.extra_pool = ThreadPool(0)
        """For an epoch's first batches. So many threads cost CPU time, which is idle only then."""
        self.latencies: defaultdict[Hashable, Latency] = defaultdict(Latency)
        self.cores = 1
        """Those that one batch may keep busy."""
        self.image_bytes = 0
        """A guess from the reads that were timed, for use before any batch is whole."""

    @property
    def slow(self) -> bool:
        return any(latency.slow for latency in list(self.latencies.values()))

    def allow(self, in_flight: float) -> None:
        if in_flight > self.pool.size:
            self.pool.size = min(int(in_flight), max_in_flight())

    def pool_for(self, urgent: bool) -> ThreadPool:
        if not urgent:
            return self.pool
        size = min(_EXTRA_THREADS_FACTOR * self.pool.size, max_in_flight() - self.pool.size)
        if size <= self.pool.size:
            return self.pool
        self.extra_pool.size = size
        return self.extra_pool


class Reading:
    """In here, `read_each` uses these readers, and raises `CancelledError` once `stop` is set."""

    counts_bytes = False
    urgent = False
    """Whether nothing can be decoded until it is done."""

    def __init__(self, readers: Readers | None, stop: threading.Event) -> None:
        """Without `readers`, it reads one by one."""
        self.readers, self.stop = readers, stop

    def count(self, size: int) -> None:
        """If it `counts_bytes`, it hears what each read has brought into memory."""

    def __enter__(self) -> None:
        self._tokens = _current.set(self), retries.STOP.set(self.stop)

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._tokens[0])
        retries.STOP.reset(self._tokens[1])


_current: ContextVar[Reading | None] = ContextVar("reading", default=None)
current_reading = _current.get


class _Batch:
    """Reads that several threads take from, in order."""

    def __init__(self, read: Callable[[Any], Any], items: Sequence[Any], stop: threading.Event):
        self._read, self._items, self._stop = read, items, stop
        self._results: list[Any] = [None] * len(items)
        self._errors: dict[int, BaseException] = {}
        self._places = iter(range(len(items)))
        self._lock, self._done, self._left = threading.Lock(), threading.Event(), len(items)
        self._abandoned = False
        self.durations: list[float] = []

    def _work(self, pool: ThreadPool) -> None:
        count = 0
        with Reading(None, self._stop):  # a read that waited for this pool could block it for good
            for place in self._places:
                count += 1
                try:
                    if self._stop.is_set() or pool.stopped or self._abandoned:
                        raise CancelledError
                    if not self._errors:
                        start = time.perf_counter()
                        self._results[place] = self._read(self._items[place])
                        self.durations.append(time.perf_counter() - start)
                except BaseException as error:
                    self._errors[place] = error
        with self._lock:
            self._left -= count
            if not self._left:
                self._done.set()

    def results(self, pool: ThreadPool, threads: int | None = None) -> list[Any]:
        if not pool.submit(lambda: self._work(pool), min(len(self._items), threads or pool.size)):
            raise CancelledError
        try:
            self._done.wait()
        except KeyboardInterrupt:
            self._abandoned = True
            raise
        try:
            if self._errors:
                raise self._errors[min(self._errors)]
            return self._results
        finally:
            self._errors.clear()  # their tracebacks hold this object
            self._results = []


def read_each[Item, Result](
    read: Callable[[Item], Result],
    items: Sequence[Item],
    kind: Hashable,
    size: Callable[[Result], int] | None = None,
) -> list[Result]:
    """`read` of each item, in order, or else the first one's error.

    Reads of one `kind` are taken to wait alike. `size` gives the bytes that a result holds.
    """
    if not (reading := _current.get()):
        with _OwnReading():
            return read_each(read, items, kind)
    if not (readers := reading.readers) or not items:
        return list(map(read, items))
    if size and reading.counts_bytes:
        read = _counted(read, size, reading)
    latency = readers.latencies[kind]
    results = [] if latency.calls_for_threads() else _while_quick(read, items, latency, reading)
    if size and results:
        readers.image_bytes = max(readers.image_bytes, size(results[0]))
    if left := items[len(results) :]:
        readers.allow(latency.seconds * _FIRST_READS_PER_SECOND)
        batch = _Batch(read, left, reading.stop)
        results += batch.results(readers.pool_for(reading.urgent))
        latency.add_parallel(batch.durations)
    return results


def decode_each[Item, Result](
    decode: Callable[[Item], Result],
    items: Sequence[Item],
    kind: Hashable,
    size: Callable[[Result], int] | None = None,
) -> list[Result]:
    """As `read_each`, for reads that also decode without the GIL, and so gain from every core."""
    reading = _current.get()
    readers = reading.readers if reading else None
    if not (reading and readers) or readers.cores == 1 or readers.slow or len(items) < 2:
        return read_each(decode, items, kind, size)
    timed: list[Result] = []
    latency = readers.latencies[kind]
    if not latency.known_to_be_quick or latency.overdue:
        timed = read_each(decode, items[: min(_TIMED_DECODES, len(items) - 1)], kind, size)
        if latency.slow:
            return timed + read_each(decode, items[len(timed) :], kind, size)
    batch = _Batch(decode, items[len(timed) :], reading.stop)
    return timed + batch.results(readers.pool, readers.cores)


def _counted[Item, Result](
    read: Callable[[Item], Result], size: Callable[[Result], int], reading: Reading
) -> Callable[[Item], Result]:
    def counted(item: Item) -> Result:
        reading.count(size(result := read(item)))
        return result

    return counted


def _control() -> float:
    """The time of a read that waits for nothing but the GIL, which a training loop often holds."""
    start, descriptor = time.perf_counter(), os.open("/dev/zero", os.O_RDONLY)
    os.fstat(descriptor)
    os.read(descriptor, _CONTROL_BYTES)
    os.close(descriptor)
    return time.perf_counter() - start


def _while_quick[Item, Result](
    read: Callable[[Item], Result], items: Sequence[Item], latency: Latency, reading: Reading
) -> list[Result]:
    """The first results, up to where the reads prove slow."""
    results: list[Result] = []
    clock, noted = time.perf_counter, 0
    cpu, start = time.thread_time(), clock()
    before = start
    for item in items:
        results.append(read(item))
        if (now := clock()) - before > SLOW_SECONDS:
            # Work that keeps a core busy gains nothing from more threads.
            waited = min(now - start - (time.thread_time() - cpu), now - before)
            waited = waited - _CONTROL_FACTOR * _control() if 2 * waited > now - before else 0
            if latency.add(len(results) - noted, waited):
                return results
            if reading.stop.is_set():
                raise CancelledError
            noted, cpu = len(results), time.thread_time()
            start = now = clock()
        before = now
    if len(results) > noted:
        latency.add(len(results) - noted, 0)
    return results


class _OwnReading(Reading):
    """For reads outside a loader. Its threads end with it."""

    def __init__(self) -> None:
        super().__init__(Readers(), retries.stop_event())

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        assert self.readers
        self.readers.pool.stop()


def scan[Item, Result](
    read: Callable[[Item], Result],
    items: Iterable[Item],
    what: str,
    total: int | None = None,
    most_at_once: int = _SCAN_CHUNK,
    remote: bool = False,
) -> Iterator[Result]:
    """As `read_each`, for long lists: it holds few results, and shows progress on a terminal.

    `remote` reads are known to wait, and may be whole downloads: `MIN_IN_FLIGHT` run at once.
    """
    if (outer := _current.get()) and not outer.readers:  # this is one of many reads already
        yield from map(read, items)
        return
    readers, left, count = Readers(), iter(items), MIN_IN_FLIGHT
    try:
        with tqdm(None, what, total, leave=False, delay=_QUIET_SECONDS, disable=None) as bar:
            while chunk := list(islice(left, count)):
                start = time.perf_counter()
                if remote:
                    results = _Batch(read, chunk, retries.stop_event()).results(readers.pool)
                else:
                    with Reading(readers, retries.stop_event()):
                        results = read_each(read, chunk, what)
                if time.perf_counter() - start < 1 or count < readers.pool.size:
                    count = min(2 * count, most_at_once)
                bar.update(len(chunk))
                yield from results
    finally:
        readers.pool.stop()
