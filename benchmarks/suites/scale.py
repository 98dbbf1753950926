"""Millions of samples, many classes and many epochs."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import ImageFolder

import dali_mix as dm
from benchmarks.contenders import ours
from benchmarks.contenders.common import loading
from benchmarks.contenders.lineup import LOADER
from benchmarks.data import Store, class_numbers
from benchmarks.declare import (
    Case,
    Contender,
    Epoch,
    Figure,
    Setup,
    Suite,
    Target,
    against,
    against_peers,
    few_photos,
)
from benchmarks.figures import GPU_MEMORY, HOST_MEMORY, OURS
from benchmarks.machine import resident_bytes

_BYTES, _EPOCH, _RESUME = "bytes a sample", "s to start an epoch", "s to resume"
_BATCHES_IN_MEMORY_EPOCH = 40
_LISTS = {"1.3 million samples": (1_300_000, 0.2), "13 million samples": (13_000_000, 2.0)}
_MANY_CLASSES = Contender(
    f"{OURS}, 21,841 classes", "variant", loading(ours.from_files, {"classes": 21_841})
)
# Each decoding thread has a heap of its own, so a machine with few cores would hide their growth.
_MANY_THREADS = Contender(
    f"{OURS}, 16 threads", "variant", loading(ours.from_files, num_threads=16)
)


def _seconds_to_first_batch(start: Callable[[], Any]) -> float:
    began = time.perf_counter()
    batches = iter(start())
    next(batches)
    return time.perf_counter() - began


def _long_list(setup: Setup) -> Epoch:
    """A few real files, named over and over with paths as long as ImageNet's."""
    names = [str(path.relative_to(setup.folder)) for path in setup.folder.glob("*/*")]

    def listed(count: int) -> Any:
        paths, labels = list(islice(cycle(names), count)), np.arange(count) % setup.classes
        return dm.ImageList(paths, labels, root=setup.folder, classes=class_numbers(setup.classes))

    with ours.make_loader(listed(setup.batch_size), setup) as first:
        next(iter(first))  # loads the libraries, which are no part of the index
    before = resident_bytes()
    dataset = listed(setup.images)
    loader = ours.make_loader(dataset, setup)
    unread = copy.copy(dataset)  # a new process has no fingerprint at hand
    state = loader.state_dict() | {"position": setup.images // 2}
    size = (resident_bytes() - before) / setup.images

    def resumed() -> dm.Loader:
        fresh = ours.make_loader(copy.copy(unread), setup)
        fresh.load_state_dict(state)
        return fresh

    return lambda: {
        _BYTES: size,
        _EPOCH: _seconds_to_first_batch(lambda: loader),
        _RESUME: _seconds_to_first_batch(resumed),
    }


def _empty_files(store: Store, setup: Setup) -> Path:
    def fill(root: Path) -> None:
        for number in range(setup.images):
            folder = root / f"n{number % setup.classes:08}"
            if number < setup.classes:
                folder.mkdir()
            (folder / f"{folder.name}_{number}.JPEG").touch()

    return store.made_once("listing", fill)


def _listing(dataset: Callable[[Path], Any]) -> Callable[[Setup], Epoch]:
    return lambda setup: lambda: len(dataset(setup.folder))


def _mixed_sizes(store: Store, setup: Setup) -> Path:
    areas = [0.01, 0.05, 0.1, 0.2] * 7 + [0.5, 0.5, 1, 4]
    return store.class_folders(store.rescaled(areas, min(64, setup.images)), setup.images)


def cases(base: Setup) -> Iterator[Case]:
    for name, (count, _) in _LISTS.items():
        setup = replace(base, images=count, batch_size=32)
        yield Case(name, setup, [Contender(OURS, "ours", _long_list)], few_photos)
    listers = [
        Contender(OURS, "ours", _listing(dm.ImageFolder)),
        Contender("torchvision", "peer", _listing(ImageFolder)),
    ]
    yield Case("listing", replace(base, images=200_000, recipe=""), listers, _empty_files)
    yield Case("many classes", base, [LOADER, _MANY_CLASSES])
    long = replace(base, images=max(base.images, _BATCHES_IN_MEMORY_EPOCH * base.batch_size))
    yield Case("20 epochs", long, [LOADER, _MANY_THREADS], _mixed_sizes, turns=19)


def _own(case: str, unit: str) -> Figure:
    return lambda figures: figures.median(case, OURS, unit)


def _growth(unit: str, name: str = OURS) -> Figure:
    return lambda figures: figures.growth("20 epochs", name, unit)


TARGETS = [
    *(
        Target(f"{what}, {case}", _own(case, unit), at_most=most, device=None, unit=shown)
        for case, (_, seconds) in _LISTS.items()
        for what, unit, most, shown in (
            ("the index, for each sample", _BYTES, 150, " bytes"),
            ("the first batch of an epoch", _EPOCH, seconds, " s"),
            ("the first batch of a resumed loader", _RESUME, seconds, " s"),
        )
    ),
    Target("listing 200,000 files, against torchvision", against_peers("listing"), 1, device=None),
    Target(
        "21,841 classes, against 1,000",
        against("many classes", OURS, own=_MANY_CLASSES.name),
        0.9,
        device=None,
    ),
    Target(
        "host memory over 20 epochs, against the first's",
        _growth(HOST_MEMORY),
        at_most=1.1,
        device=None,
    ),
    Target(
        "host memory over 20 epochs with 16 threads, against the first's",
        _growth(HOST_MEMORY, _MANY_THREADS.name),
        at_most=1.1,
        device=None,
    ),
    Target("GPU memory over 20 epochs, against the first's", _growth(GPU_MEMORY), at_most=1.1),
]

SUITE = Suite("scale", "long lists, listing, many classes, and 20 epochs", cases, TARGETS)
