"""The disk cache, and the memory of a cache that ranks share."""

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dali_mix as dm
from benchmarks.contenders import ours, with_ffcv
from benchmarks.contenders.common import Batches, consume, loading
from benchmarks.contenders.lineup import PEERS
from benchmarks.data import Store, decoded_bytes
from benchmarks.declare import Case, Contender, Epoch, Setup, Suite, Target, against, against_peers
from benchmarks.figures import OURS, RATE
from benchmarks.touched_memory import in_touched_memory

_FFCV, _NO_CACHE, _ONE_RANK = "FFCV, crop and flip", f"{OURS}, no cache", f"{OURS}, one rank"
_PIXELS, _JPEG = "disk cache, pixels", "disk cache, JPEG"
_LARGE, _FILLING, _MEMORY = "disk cache, 12-megapixel files", "filling epoch", "ranks' memory"
_FILLING_WARM, _FILLING_TURNS = "filling epoch, in touched memory", 7
_CACHE_MB = "MB for the cache"
_QUALITY, _RANKS, _EPOCHS, _PATIENCE_SECONDS = 90, 4, 3, 100


def _from_disk(setup: Setup, **settings: Any) -> Batches:
    """Filled and on the disk before the warm-up, as FFCV's file is."""
    batches = ours.from_files(setup, cache=dm.Cache("disk", folder=tempfile.mkdtemp(), **settings))
    consume(batches, setup)()
    os.sync()
    return batches


def _first_epoch(setup: Setup, fills: bool, warm: bool) -> Epoch:
    # The cache's pages, and as many again for the loader's own buffers.
    needed = 2 * decoded_bytes(setup.folder)

    def measure() -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            cache = dm.Cache("disk", folder=folder) if fills else None
            with ours.file_loader(setup, cache=cache) as loader:
                batches = in_touched_memory(loader, needed) if warm else loader
                start = time.perf_counter()
                images = consume(batches.__iter__, setup)()
                assert isinstance(images, int)
                return {RATE: images / (time.perf_counter() - start)}

    return measure


def _rank(setup: Setup, barrier: Any, total: Any, **options: Any) -> None:
    loader = ours.file_loader(setup, num_threads=1, **options)
    for _ in range(_EPOCHS if options["cache"] else 1):  # so both decode each image once
        for _ in loader:
            pass
        barrier.wait()
    # Unlike the resident size, Pss counts a page that n processes share as 1/n of a page.
    kilobytes = re.findall(r"Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]
    with total.get_lock():
        total.value += int(kilobytes) * 1024
    barrier.wait()


def _bytes_of_ranks(setup: Setup, ranks: int, cache: str | None) -> int:
    barrier = multiprocessing.Barrier(ranks, timeout=_PATIENCE_SECONDS)
    total = multiprocessing.Value("q")
    job = partial(_rank, setup, barrier, total, cache=cache, world_size=ranks)
    processes = [multiprocessing.Process(target=partial(job, rank=n)) for n in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a rank failed")
    return int(total.value)


def _cache_memory(setup: Setup, ranks: int) -> Epoch:
    added = _bytes_of_ranks(setup, ranks, "ram") - _bytes_of_ranks(setup, ranks, None)
    return lambda: {_CACHE_MB: added / 1e6}


def _large_files(store: Store, setup: Setup) -> Path:
    return store.class_folders(store.rescaled([12], min(8, setup.images // 4)), setup.images)


def cases(base: Setup) -> Iterator[Case]:
    for name, quality in ((_PIXELS, None), (_JPEG, _QUALITY)):
        ffcv = Contender(
            _FFCV, "peer", partial(with_ffcv.cropping, quality=quality), package="ffcv"
        )
        yield Case(
            name, base, [Contender(OURS, "ours", loading(_from_disk, quality=quality)), ffcv]
        )
    batch_size = 32 if base.gpu else 16
    few = replace(base, batch_size=batch_size, images=2 * batch_size * max(base.cores, 2))
    shrinking = Contender(OURS, "ours", loading(_from_disk, short_side=512))
    yield Case(_LARGE, few, [shrinking, *PEERS], _large_files)
    for name, warm in ((_FILLING, False), (_FILLING_WARM, True)):
        filling = Contender(OURS, "ours", partial(_first_epoch, fills=True, warm=warm))
        plain = Contender(_NO_CACHE, "reference", partial(_first_epoch, fills=False, warm=warm))
        yield Case(name, base, [filling, plain], turns=_FILLING_TURNS)
    four = Contender(OURS, "ours", partial(_cache_memory, ranks=_RANKS))
    one = Contender(_ONE_RANK, "reference", partial(_cache_memory, ranks=1))
    # In batches this large, the decoder's buffers reach their limit with or without a cache.
    yield Case(_MEMORY, replace(base, device="cpu", size=32, images=2048), [four, one], turns=1)


TARGETS = [
    Target("a disk cache of JPEGs, against FFCV's", against(_JPEG, _FFCV), 2, device=None),
    Target("a disk cache of pixels, against FFCV's", against(_PIXELS, _FFCV), 3, device=None),
    Target(
        "12-megapixel files with short_side=512, against the fastest peer",
        against_peers(_LARGE),
        30,
        device=None,
    ),
    Target("the filling epoch, against no cache", against(_FILLING, _NO_CACHE), 0.7, device=None),
    Target("the same, in touched memory", against(_FILLING_WARM, _NO_CACHE), 0.7, device=None),
    Target(
        "host memory of four ranks' cache=\"ram\", against one's",
        lambda f: f.median(_MEMORY, OURS, _CACHE_MB) / f.median(_MEMORY, _ONE_RANK, _CACHE_MB),
        at_most=1.1,
        device="cpu",
    ),
]

SUITE = Suite("store", "the disk cache against FFCV, filling it, and ranks' memory", cases, TARGETS)
