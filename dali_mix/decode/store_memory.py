"""Files in memory that a machine's ranks share, and that vanish with the last of them.

A memfd takes no room in /dev/shm, and has no name that a killed job could leave behind. A rank
finds another's among the open files that /proc shows.
"""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import glob
from typing import BinaryIO

from dali_mix.core.private_files import memory_file
from dali_mix.decode.record_log import LogFiles

_PARTS = ("images", "index")
_PATIENCE_SECONDS, _POLL_SECONDS = 30.0, 0.005


@contextmanager
def _alone(name: str) -> Iterator[None]:
    """A lock that is no file: an abstract socket's address. Nothing listens or connects there."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:  # going on without it costs a second copy at worst
            try:
                lock.bind(f"\0{name}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                time.sleep(_POLL_SECONDS)
        yield


def _opened_by(process: str, names: list[str]) -> LogFiles | None:
    wanted = [f"/memfd:{name} (deleted)" for name in names]
    found: dict[str, BinaryIO] = {}
    for link in glob(f"{process}/fd/*"):
        with suppress(OSError):  # it has been closed since
            if (target := os.readlink(link)) in wanted:
                file = open(link, "r+b", buffering=0)  # noqa: SIM115
                is_same = os.readlink(f"/proc/self/fd/{file.fileno()}") == target
                if is_same and os.fstat(file.fileno()).st_uid == os.geteuid():
                    found[target] = file
    return LogFiles(*map(found.get, wanted)) if len(found) == len(wanted) else None


def open_in_memory(name: str) -> LogFiles:
    """The files that a process of this user has open under that name, or else new ones."""
    names = [f"dali_mix-{name}-{part}" for part in _PARTS]
    with _alone(names[0]):
        for process in glob("/proc/[0-9]*"):
            with suppress(OSError):
                if os.stat(process).st_uid == os.geteuid() and (
                    files := _opened_by(process, names)
                ):
                    return files
        return LogFiles(*map(memory_file, names))
