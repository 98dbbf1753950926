"""Threads that prepare whole batches ahead of the training loop, each with its own DALI graphs.

A batch is a pure function of its step, so any worker may take any step, an error belongs to
one batch, and leaving an epoch early needs no draining.
"""

import os
import queue
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dali_mix.core.process import trim_heaps
from dali_mix.core.thread_pool import ThreadPool
from dali_mix.data.array import ImageArray
from dali_mix.data.base import BaseDataset
from dali_mix.data.parallel import Reading
from dali_mix.data.pixels import PixelOptions
from dali_mix.decode.cache import Cache
from dali_mix.decode.decoding import CHANNELS
from dali_mix.decode.fetching import Fetcher, Read
from dali_mix.decode.file_source import FileSource
from dali_mix.decode.image_store import ImageStore, PrivateStore
from dali_mix.decode.read import Reader
from dali_mix.decode.screening import Screening
from dali_mix.decode.settings import Decoder
from dali_mix.decode.shared_store import SharedStore
from dali_mix.decode.source import ArraySource, Source, with_channels
from dali_mix.engine.job import Job, Prepared
from dali_mix.engine.read_ahead import EpochReads, Following, ReadAhead
from dali_mix.order.steps import Step
from dali_mix.render.backends import Backend, GpuBackend, backend_for
from dali_mix.render.backends.base import Event, host_tensor

_BATCHES_WORTH_A_TRIM = 32  # it also takes the pages that a model on the CPU is about to reuse
_MAX_BATCHES_UNREACHED = 2
"""How many of the batches handed over may wait for the consumer's stream when another is begun."""
_MAX_STREAMED_AND_SCREENED = 1 << 24
"""Above it, nothing is kept for each sample of shards that are downloaded."""


@dataclass(frozen=True)
class Work:
    """What workers need to know of a loader. `update` changes none of it."""

    data: BaseDataset
    train: bool
    decoder: Decoder
    cache: Cache | None
    channels: int | None
    pixels: PixelOptions


class Place(NamedTuple):
    """Workers are rebuilt if the device, PID or world size changes."""

    device: torch.device
    process: int
    world_size: int


class _Task(NamedTuple):
    step: Step
    supply: Fetcher | Read
    reading: Reading


def _run(job: Job, sources: queue.SimpleQueue[Source], task: _Task, turn: Event | None) -> Prepared:
    start = time.perf_counter()
    if turn:
        turn.synchronize()
    waited, source = time.perf_counter() - start, sources.get()
    idle, source.supply = source.supply, task.supply
    try:
        with task.reading:
            prepared = job(source, task.step)
    finally:
        source.supply = idle
        sources.put(source)
    prepared.seconds["device"] += waited if turn else 0
    return prepared


def _resident(backend: Backend, pixels: np.ndarray, cache: Cache) -> torch.Tensor | None:
    if not isinstance(backend, GpuBackend) or cache.where != "gpu":
        return None
    if pixels.nbytes > cache.bytes_allowed(backend) or not cache.has_room(backend, pixels.nbytes):
        return None
    with backend.side_stream():
        return backend.to_device(host_tensor(pixels))


def _cancel(read: Read | None, future: Future[Prepared]) -> None:
    future.cancel()
    if read:
        read.cancel()


def _stop(
    workers: "weakref.ref[Workers]",
    ahead: "weakref.ref[ReadAhead]",
    pool: ThreadPoolExecutor,
    readers: list[ThreadPool],
    owner: int,
) -> None:
    """It must not hold the data set, which may refer to its loader."""
    if os.getpid() != owner:
        return
    if reads := ahead():
        reads.stop()
    for each in readers:
        each.stop()
    pool.shutdown(wait=False, cancel_futures=True)
    if at_exit := workers():  # DALI's pipelines raise if they outlive the interpreter's modules
        at_exit._sources = queue.SimpleQueue()


class Workers:
    """A loader's threads, with their decoders and the cache."""

    def __init__(self, work: Work, place: Place, threads: int, batch_size: int) -> None:
        self.place, self._work = place, work
        self._decodes = not isinstance(work.data, ImageArray)
        channels = (work.channels or CHANNELS) if self._decodes else None
        self.decoder = work.decoder.resolved(place.device, threads, work.train, channels)
        count = self.decoder.pipelines or 1
        threads = -(-threads // count)
        self._backend = backend_for(place.device, threads)
        self.store: ImageStore | None = None
        self._sources: queue.SimpleQueue[Source] = queue.SimpleQueue()
        for source in self._make_sources(count, threads, min(batch_size, len(work.data))):
            self._sources.put(source)
        self._pool = ThreadPoolExecutor(count, "dali_mix")
        self._jobs: weakref.WeakSet[Future[Prepared]] = weakref.WeakSet()
        self._hand_overs: deque[Event | None] = deque([None], _MAX_BATCHES_UNREACHED + 1)
        self._closed, self._untrimmed = False, 0
        self._ahead = ReadAhead(Fetcher(work.data, self.store))
        self._ahead.fetcher.readers.cores = threads
        held_weakly = weakref.ref(self), weakref.ref(self._ahead)
        weakref.finalize(self, _stop, *held_weakly, self._pool, self._ahead.pools, place.process)

    def _make_sources(self, count: int, threads: int, batch_size: int) -> list[Source]:
        work, data, backend = self._work, self._work.data, self._backend
        if isinstance(data, ImageArray):
            pixels = with_channels(data.pixels, work.channels)
            resident = _resident(backend, pixels, work.cache or Cache("gpu"))
            return [ArraySource(backend, data, pixels, resident) for _ in range(count)]
        channels, too_many = work.channels or CHANNELS, len(data) > _MAX_STREAMED_AND_SCREENED
        screening = None if too_many and data.shard_layout() else Screening(len(data))
        if work.cache and work.cache.is_shared(self.place.world_size):
            self.store = SharedStore(work.cache, data, backend, channels, work.pixels, self.decoder)
        elif work.cache:
            self.store = PrivateStore(work.cache, len(data), backend, channels)
        readers = [Reader(batch_size, threads, work.pixels, screening) for _ in range(count)]
        return [
            FileSource(backend, data, self.store, self.decoder, reader, batch_size, channels)
            for reader in readers
        ]

    def prepare(
        self, job: Job, steps: Iterator[Step], following: Following | None = None
    ) -> Generator[tuple[Step, Prepared], None, None]:
        """Each step with its batch, in order."""
        waiting: deque[tuple[Step, Read | None, Future[Prepared]]] = deque()
        prefetch, fetcher = self.decoder.prefetch or 1, self._ahead.fetcher
        # Shards that are downloaded whole come ahead by themselves, and are then local.
        readers = None if fetcher.data.shard_layout() else fetcher.readers
        reads = EpochReads(self._ahead, steps, following, job.renderer.sample_fields, prefetch)

        def submit() -> None:
            if coming := reads.next():
                step, read = coming
                task = _Task(step, read or fetcher, Reading(readers, reads.stop))
                future = self._pool.submit(_run, job, self._sources, task, self._hand_overs[0])
                self._jobs.add(future)
                waiting.append((step, read, future))

        def take() -> tuple[Step, Prepared]:
            if self._closed:
                raise RuntimeError("the loader was closed during this epoch")
            if os.getpid() != self.place.process:
                raise RuntimeError("this epoch began before a fork; call iter() again in the child")
            step, read, future = waiting[0]
            try:
                prepared = future.result()
            finally:
                del future  # its exception's traceback would hold this frame in a cycle
            waiting.popleft()
            self._untrimmed += 1
            self._ahead.note_batch(read)
            if self._backend.gpu:
                self._backend.record_stream(prepared.batch)
                self._hand_overs.append(self._backend.record())
            submit()
            if not waiting:
                reads.finish()
            return step, prepared

        try:
            for _ in range(prefetch):
                submit()
            if self._decodes and self._untrimmed >= _BATCHES_WORTH_A_TRIM:
                self._untrimmed = 0
                trim_heaps()  # decoders leave holes the size of images in each thread's heap
            while waiting:
                yield take()
            reads.raise_samplers_error()
        finally:
            if os.getpid() == self.place.process:
                reads.close()
                while waiting:
                    _cancel(*waiting.pop()[1:])

    def drain(self) -> None:
        """Wait until no batch is in the making. None is begun until the next one is taken."""
        if os.getpid() == self.place.process:
            wait([future for future in self._jobs if not future.cancelled()])
            self._ahead.finish_reads()  # a user's data set may make CUDA calls too

    def close(self) -> None:
        self._closed = True
        if os.getpid() == self.place.process:
            self._ahead.stop()
            self._pool.shutdown(cancel_futures=True)
            self._ahead.close()
        self._ahead.fetcher.store = None  # an epoch's iterator may keep this object alive
        self._sources, self.store = queue.SimpleQueue(), None
