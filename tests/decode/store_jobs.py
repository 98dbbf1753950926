"""Forks jobs that share a store. Run as a script: no test's threads are then forked."""

import os
import signal
import sys
from itertools import count
from multiprocessing import get_context

import dali_mix as dm
from dali_mix.decode.store_folder import stores_folder, stores_in
from tests.support import numbers_in, small_loader

FORK = get_context("fork")


def check_epoch(loader):
    for images, targets in loader:
        assert numbers_in(images) == targets.tolist()


def together(*jobs):
    """The jobs' exit codes."""
    processes = [FORK.Process(target=job, args=arguments) for job, *arguments in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def fill(data, folder, seed, fatal_write=None):
    writes, pwrite = count(), os.pwrite

    def cut_short(descriptor, content, offset):
        if next(writes) == fatal_write:
            pwrite(descriptor, content[: len(content) * 2 // 5], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return pwrite(descriptor, content, offset)

    os.pwrite = cut_short
    os.pwritev = lambda descriptor, parts, offset: cut_short(descriptor, b"".join(parts), offset)
    cache = dm.Cache("disk", 10**6, folder=folder)
    loader = small_loader(data, 3, cache=cache, seed=seed, drop_last=False)
    check_epoch(loader)
    check_epoch(loader)
    assert loader.stats()["cache_bytes"] == 37 * 368


def rank(data, number, barrier):
    loader = small_loader(data, 3, cache="ram", rank=number, world_size=3)
    barrier.wait()
    check_epoch(loader)
    barrier.wait()
    assert loader.stats()["cache_bytes"] == 36 * 368
    barrier.wait()
    if number == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    check_epoch(loader)


def main(data, folder):
    import nvidia.dali  # noqa: F401  once for all jobs

    for write in (0, 2, 3, 4):  # about.json, an image, and the index
        assert together((fill, data, folder, write, write)) == [-signal.SIGKILL]
    jobs = (fill, data, folder, 5), (fill, data, folder, 6), (fill, data, folder, 7, 0)
    assert together(*jobs)[:2] == [0, 0]
    assert [store.images for store in stores_in(stores_folder(folder))] == [37]
    barrier = FORK.Barrier(3, timeout=120)
    assert together(*((rank, data, n, barrier) for n in range(3))) == [-signal.SIGKILL, 0, 0]


if __name__ == "__main__":
    main(*sys.argv[1:])
