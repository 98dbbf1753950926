"""Tells one state of an image from another without reading it, for caches that outlast a run."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from dali_mix.data.parallel import read_each

_SECOND_NS, _COARSEST_TICK_NS = 10**9, 2 * 10**9


class Version(NamedTuple):
    """Only hashes of these are stored."""

    name: str
    """Which image it is among all that this user may read, such as an absolute path."""
    stamp: str
    """Changes whenever the image does."""


def stamp_of(status: os.stat_result) -> list[int]:
    """Changes whenever a file is written to or replaced, even with its old date put back."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_stamp(status: os.stat_result) -> str | None:
    """`stamp_of` for a `Version`. None where the clock is too coarse to show another write."""
    changed = status.st_ctime_ns
    if not changed % _SECOND_NS and time.time_ns() - changed < _COARSEST_TICK_NS:
        return None
    return "{} {} {} {}".format(status.st_ino, *stamp_of(status))


def file_version(path: str) -> Version | None:
    try:
        stamp = file_stamp(os.stat(path))
    except (OSError, ValueError):  # reading it will say why
        return None
    return Version(path, stamp) if stamp else None


def file_versions(paths: Sequence[str]) -> list[Version | None]:
    return read_each(file_version, paths, "versions")
