"""Threads that load shards: those that a batch waits for, and then those that come next."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, wait

from dali_mix.data.retries import STOP, stop_event

Load = Callable[[int], object]
_THREADS, _POLL_SECONDS = 16, 0.25


def _finished(future: Future[None]) -> Future[None]:
    while not wait([future], _POLL_SECONDS).done:
        if stop_event().is_set():  # a loader that closes does not wait for the download
            raise CancelledError
    return future


class ShardLoads:
    """Its threads end when idle, and a download under way does not hold up the program's exit."""

    def __init__(self) -> None:
        self._lock, self._threads = threading.Lock(), 0
        self._urgent: deque[tuple[int, Load]] = deque()
        self._planned: deque[tuple[int, Load]] = deque()
        self._futures: dict[int, Future[None]] = {}
        self._stop = threading.Event()

    def now(self, shards: Iterable[int], load: Load) -> None:
        """Raises what a load raises. A shard that is being loaded already is not loaded twice."""
        futures, joined = self._ask(shards, load)
        for shard, future in futures.items():
            # An earlier load may have failed for a cause that had passed before this call.
            error = _finished(future).exception()
            if error and (shard in joined or isinstance(error, CancelledError)):
                future = _finished(self._ask([shard], load)[0][shard])
            future.result()

    def _ask(self, shards: Iterable[int], load: Load) -> tuple[dict[int, Future[None]], set[int]]:
        """Each shard's load, and the shards whose loads had been asked for before."""
        if stop_event().is_set():
            raise CancelledError
        with self._lock:
            joined = self._futures.keys() & (shards := list(shards))
            for shard in shards:
                if shard not in self._futures:
                    self._futures[shard] = Future()
                    self._urgent.append((shard, load))
            self._start_threads()
            return {shard: self._futures[shard] for shard in shards}, joined

    def plan(self, shards: Iterable[int], load: Load) -> None:
        """In place of the last plan. A failure is left for the batch that needs the shard."""
        with self._lock:
            self._planned = deque((shard, load) for shard in shards)
            self._start_threads()

    def cancel(self) -> None:
        """Drops the plan. It takes no lock, so that a finalizer may call it."""
        self._planned = deque()

    def stop(self) -> None:
        """Ends the downloads that were asked for so far, without waiting."""
        self._stop.set()

    def _start_threads(self) -> None:
        if self._stop.is_set():
            self._stop = threading.Event()
        for _ in range(min(len(self._urgent) + len(self._planned), _THREADS - self._threads)):
            threading.Thread(target=self._work, name="dali_mix_shards", daemon=True).start()
            self._threads += 1

    def _take(self) -> tuple[int, Load] | None:
        with self._lock:
            if self._urgent:
                return self._urgent.popleft()
            planned = self._planned
            while planned:
                if (task := planned.popleft())[0] not in self._futures:
                    self._futures[task[0]] = Future()
                    return task
            self._threads -= 1
            return None

    def _work(self) -> None:
        while task := self._take():
            shard, load = task
            STOP.set(self._stop)
            try:
                load(shard)
            except BaseException as error:
                self._finish(shard).set_exception(error)
            else:
                self._finish(shard).set_result(None)

    def _finish(self, shard: int) -> Future[None]:
        with self._lock:
            return self._futures.pop(shard)
