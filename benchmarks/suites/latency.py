"""Files and a user's data set whose every read waits, against the same with no wait."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import dali_mix as dm
from benchmarks.contenders import ours
from benchmarks.contenders.common import Batches, loading
from benchmarks.data import class_numbers
from benchmarks.declare import Case, Contender, Setup, Suite, Target, against
from benchmarks.figures import OURS

LATENCY_SECONDS = 0.02
_TURNS = 9  # single turns differ by more than the gap that is measured
_QUICK = f"{OURS}, no latency"


def _from_slow_files(setup: Setup) -> Batches:
    """Each contender has its own process, in which opening one of the images then sleeps."""
    loader, folder, delayed = ours.file_loader(setup), f"{setup.folder}/", set()

    def delay(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).startswith(folder):
            time.sleep(LATENCY_SECONDS)
            delayed.add(arguments[0])

    def epoch() -> Iterator[Any]:
        delayed.clear()
        yield from loader
        if 2 * len(delayed) < setup.images and setup.images > setup.batch_size * 2:
            raise RuntimeError("the files were not opened from Python, so the delay missed them")

    sys.addaudithook(delay)
    return epoch


class _Photos:
    def __init__(self, setup: Setup, seconds: float) -> None:
        folder = dm.ImageFolder(setup.folder, class_numbers(setup.classes))
        self.classes, self._labels = folder.classes, folder.labels.tolist()
        self._paths, self._seconds = list(folder.images(np.arange(len(folder)))), seconds

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        if self._seconds:
            time.sleep(self._seconds)
        return Path(self._paths[index]).read_bytes(), self._labels[index]


def _from_a_data_set(setup: Setup, seconds: float) -> Batches:
    return ours.make_loader(_Photos(setup, seconds), setup).__iter__


_CASES = {
    "files behind 20 ms": (loading(_from_slow_files), loading(ours.from_files)),
    "a user's data set behind 20 ms": (
        loading(_from_a_data_set, seconds=LATENCY_SECONDS),
        loading(_from_a_data_set, seconds=0),
    ),
}


def cases(base: Setup) -> Iterator[Case]:
    for name, (slow, quick) in _CASES.items():
        contenders = [Contender(OURS, "ours", slow), Contender(_QUICK, "variant", quick)]
        yield Case(name, base, contenders, turns=_TURNS)


TARGETS = [
    Target(f"{name}, against none", against(name, _QUICK), 0.9, device=None) for name in _CASES
]
SUITE = Suite("latency", "files and a user's data set behind 20 ms", cases, TARGETS)
