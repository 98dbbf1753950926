"""Looks past the steps that the workers have, and starts their reads if the storage is slow.

What it reads for the next epoch is a guess. That is used only for steps with the same indices, and
only if the files are unchanged, so the batches are those of a loader that reads nothing ahead.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from dali_mix.core.thread_pool import ThreadPool
from dali_mix.data.changes import Changes
from dali_mix.data.parallel import Reading
from dali_mix.data.versions import Version
from dali_mix.decode import fetching
from dali_mix.decode.fetching import Fetcher, Read
from dali_mix.order.steps import Step

_MAX_STEPS_AHEAD = 256
Following = Callable[[], Iterator[Step]]
"""Gives the steps that the next epoch is likely to have."""


class _EarlyRead(Read):
    """Begun before its epoch. Only files whose versions can be compared later are read so early.

    A user's `__getitem__` never is, since it may depend on anything that changes between epochs.
    """

    _versions: list[Version | None] | None = None

    def _current_versions(self) -> list[Version | None]:
        data, indices = self._fetcher.data, self.indices
        masks = data.mask_versions(indices) if data.has_class_masks else ()
        return [*data.versions(indices), *masks]

    def run(self) -> None:
        if not self.guessed:  # or else its epoch has begun meanwhile
            with suppress(Exception), self:  # its batch will raise it
                self._versions = self._current_versions()
            if not (self._versions and all(self._versions)):
                self.stop.set()
        super().run()

    def _wait(self) -> None:
        super()._wait()
        versions, self._versions = self._versions, None
        if self._samples and versions and versions != self._current_versions():
            self._samples = None


@dataclass
class _Coming:
    step: Step
    read: Read | None = None

    def cancel(self) -> None:
        if self.read:
            self.read.cancel()


class ReadAhead:
    """What a loader's epochs share. Only the training thread calls it."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher, self.prefetcher = fetcher, fetcher.data.prefetcher()
        self.guessed: deque[_Coming] = deque()
        """The next epoch's first steps, left by one that ran to its end."""
        self.guesses_reads = True
        self.changes = Changes(fetcher.data.changeable_parts)
        self.has_read = False
        self._pool = ThreadPool(_MAX_STEPS_AHEAD)
        self._announcer, self._announcements = ThreadPool(1), threading.Event()
        """Once the event is set, the announcements that wait are dropped."""
        self.pools = [self._pool, self._announcer, fetcher.readers.pool, fetcher.readers.extra_pool]
        self._unfinished: set[Read] = set()
        self._stops: set[threading.Event] = set()
        self._steps, self._bytes_per_sample, self._patience = 0, 0.0, 0

    def start(
        self, indices: np.ndarray, fields: Sequence[str], early: bool, urgent: bool
    ) -> Read | None:
        read = (_EarlyRead if early else Read)(self.fetcher, indices, fields)
        read.urgent = urgent

        def run() -> None:
            read.run()
            if not read.stop.is_set() or read.size:
                size = max(read.size / len(indices), 1)
                self._bytes_per_sample = max(size, 0.9 * self._bytes_per_sample)
            self._unfinished.discard(read)

        self._unfinished.add(read)
        if self._pool.submit(run):
            return read
        self._unfinished.discard(read)
        return None

    def announce(self, indices: np.ndarray) -> None:
        """Tells the prefetcher of those samples that the cache lacks."""
        prefetcher, store, stop = self.prefetcher, self.fetcher.store, self._announcements
        if not (prefetcher and prefetcher.samples_ahead and len(indices)):
            return

        def announce_uncached() -> None:
            with suppress(Exception), Reading(None, stop):  # the batch will raise it
                if store and not stop.is_set():
                    wanted = indices[~store.probably_holds(indices)]
                    if len(wanted) and not stop.is_set():
                        prefetcher.announce(wanted)

        if store:  # which may ask a server for versions
            self._announcer.submit(announce_uncached)
        else:
            prefetcher.announce(indices)

    def _cancel_announcements(self) -> None:
        if self.prefetcher:
            stop, self._announcements = self._announcements, threading.Event()
            stop.set()
            self.prefetcher.cancel()

    def steps_to_read(self, samples: int) -> int:
        """How many steps of this size to read beyond the workers' own."""
        readers, size = self.fetcher.readers, self._bytes_per_sample
        enough = -(-2 * readers.pool.size // samples)
        self._steps = steps = min(max(self._steps, enough), _MAX_STEPS_AHEAD)
        if not size:
            steps, size = min(steps, -(-readers.pool.size // samples)), readers.image_bytes or 1
        return min(steps, int(0.8 * fetching.MAX_BYTES_AHEAD / (size * samples)))

    def note_batch(self, read: Read | None) -> None:
        """If a worker had to wait for a read that was begun in time, twice as many go at once."""
        if not self.has_read:
            self.has_read = True
            self.changes.ignore_so_far()
        if not read:
            return
        self._patience -= 1
        if read.late and self._patience < 0:
            readers = self.fetcher.readers
            readers.allow(2 * readers.pool.size)
            self._steps = min(2 * self._steps, _MAX_STEPS_AHEAD)
            self._patience = self.steps_to_read(len(read.indices))

    def restart(self, steps: int) -> None:
        """The first steps' reads are late whatever is done."""
        self._patience = steps

    def watch(self, stop: threading.Event, running: bool) -> None:
        (self._stops.add if running else self._stops.discard)(stop)

    def finish_reads(self) -> None:
        for read in list(self._unfinished):
            read.done.wait()

    def drop(self, coming: deque[_Coming]) -> None:
        if coming:
            self._cancel_announcements()
        while coming:
            coming.pop().cancel()

    def stop(self) -> None:
        """Ends all reads soon, without waiting."""
        for stop in [*self._stops, *(read.stop for read in list(self._unfinished))]:
            stop.set()
        self.guessed.clear()
        self._cancel_announcements()
        if self.prefetcher:
            self.prefetcher.close()
        for pool in self.pools:
            pool.stop()

    def close(self) -> None:
        self.stop()
        for pool in self.pools:
            pool.close()


class EpochReads:
    """One epoch's steps, each with its read if that was begun ahead."""

    def __init__(
        self,
        shared: ReadAhead,
        steps: Iterator[Step],
        following: Following | None,
        fields: Sequence[str],
        prefetch: int,
    ) -> None:
        self.stop = threading.Event()
        """Set when the epoch is left, for the reads that workers do themselves."""
        self._shared, self._fields, self._prefetch = shared, fields, prefetch
        self._steps: Iterator[Step] | None = steps
        self._following = following
        self._next_steps: Iterator[Step] | None = None
        self._errors: list[Exception] = []
        self._coming: deque[_Coming] = deque()
        self._guessed: deque[_Coming] = deque()
        self._samples = 0
        """Of the steps in both queues."""
        self._step_size, self._taken, self._ended = 1, 0, False
        shared.watch(self.stop, True)
        self._adopt()

    def _adopt(self) -> None:
        """Takes over what the last epoch began, as far as its guess was right."""
        shared, fetcher = self._shared, self._shared.fetcher
        guessed, shared.guessed = shared.guessed, deque()
        relies = shared.has_read and (fetcher.remembers or guessed or fetcher.readers.slow)
        if not shared.has_read:
            shared.changes.any()  # from here to the first batch, only reads change it
        changed = bool(relies and shared.changes.any())
        # It will probably change again. And a URL's version costs a request, as its image does.
        data = fetcher.data
        shared.guesses_reads = not (changed or data.has_urls or data.wraps_user_data)
        if changed:
            fetcher.forget()
        while guessed and (step := self._draw()):
            if not np.array_equal(step.indices, guessed[0].step.indices):
                shared.drop(guessed)
                for coming in self._coming:
                    shared.announce(coming.step.indices)
                self._add(self._coming, step)
                break
            read = guessed.popleft().read
            if read and (
                changed or read.stop.is_set() or read.failed or read.fields != self._fields
            ):
                read.cancel()
                read = None
            elif read:
                read.guessed = True
            self._coming.append(_Coming(step, read))
            self._samples += len(step.indices)
            self._step_size = max(self._step_size, len(step.indices))
        shared.drop(guessed)
        if not (self._coming and self._coming[0].read):
            shared.restart(2 * self._prefetch)

    def _draw(self) -> Step | None:
        """A sampler's error waits for its turn."""
        try:
            step = next(self._steps, None) if self._steps else None
        except Exception as error:
            self._errors.append(error)
            step, self._following = None, None
        if not step:
            self._steps = None
        return step

    def _guess(self) -> Step | None:
        # What this epoch has yet to put into the cache would be fetched twice.
        if self._shared.fetcher.store and not self._ended:
            return None
        with suppress(Exception):  # the next epoch will raise it
            if following := self._following:
                self._following, self._next_steps = None, following()
            return next(self._next_steps, None) if self._next_steps else None
        self._following = None
        return None

    def _add(self, queue: deque[_Coming], step: Step) -> None:
        queue.append(_Coming(step))
        self._samples += len(step.indices)
        self._step_size = max(self._step_size, len(step.indices))
        self._shared.announce(step.indices)

    def _look_further(self) -> bool:
        if step := self._draw():
            self._add(self._coming, step)
        elif step := self._guess():
            self._add(self._guessed, step)
        return step is not None

    def _fill(self, for_workers: int) -> None:
        shared = self._shared
        if len(self._coming) < for_workers and (step := self._draw()):
            self._add(self._coming, step)
        if prefetcher := shared.prefetcher:
            while self._samples < prefetcher.samples_ahead and self._look_further():
                pass
        if not shared.fetcher.readers.slow:
            return
        count = for_workers + shared.steps_to_read(self._step_size)
        while len(self._coming) + len(self._guessed) < count and self._look_further():
            pass
        guessed = self._guessed if shared.guesses_reads else ()
        for place, coming in zip(range(count), chain(self._coming, guessed), strict=False):
            if not coming.read and len(coming.step.indices):
                early = place >= len(self._coming)
                urgent = not early and self._taken + place < max(self._prefetch - 1, 1)
                coming.read = shared.start(coming.step.indices, self._fields, early, urgent)
                if coming.read and place < for_workers:
                    coming.read.hand_over()

    def next(self) -> tuple[Step, Read | None] | None:
        shared = self._shared
        if self._coming or shared.prefetcher or shared.fetcher.readers.slow:
            self._fill(1)
            self._taken += 1
            if self._coming:
                coming = self._coming.popleft()
                self._samples -= len(coming.step.indices)
                if coming.read:
                    coming.read.hand_over()
                return coming.step, coming.read
        elif step := self._draw():
            self._taken += 1
            return step, None
        return None

    def finish(self) -> None:
        """Once the last batch is made. It leaves its guesses to the next epoch."""
        self._ended = True
        if self._errors:
            return
        self._fill(0)
        self._shared.drop(self._shared.guessed)
        self._shared.guessed, self._guessed = self._guessed, deque()

    def raise_samplers_error(self) -> None:
        if self._errors:
            raise self._errors.pop()

    def close(self) -> None:
        self.stop.set()
        self._shared.watch(self.stop, False)
        self._errors.clear()
        self._coming.extend(self._guessed)
        self._shared.drop(self._coming)
