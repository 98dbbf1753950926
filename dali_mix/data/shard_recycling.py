"""Lets a download write over an evicted file, which keeps its disk blocks and its cached pages.

Freeing those and allocating new ones takes more CPU time than copying the bytes.
"""

import ctypes
import fcntl
import mmap
import os
import signal
from functools import cache
from pathlib import Path

from dali_mix.core.private_files import open_private

_LOCAL_FILE_SYSTEMS = ("ext4", "xfs")
"""A lease cannot tell of readers on other machines."""
_libc = ctypes.CDLL(None)


@cache
def _is_local(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = map(str.split, Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
    return any(m[2] == number and m[m.index("-") + 1] in _LOCAL_FILE_SYSTEMS for m in mounts)


def _is_cached(descriptor: int) -> bool:
    """Otherwise each write would first have to read the pages at its ends."""
    resident = ctypes.c_ubyte()
    with mmap.mmap(descriptor, 1) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        _libc.mincore(address, ctypes.c_size_t(1), ctypes.byref(resident))
    return bool(resident.value & 1)


def recycle(old: Path, partial: Path, descriptor: int) -> bool:
    """Puts `old` in the place of the locked file `partial`, and behind its `descriptor`.

    False if anyone has `old` open. Whoever is just opening it must check that it still has its
    name. Sync the folder before writing, or a power cut might bring the old name back.
    """
    try:
        if not _is_local(os.fstat(descriptor).st_dev):
            return False
        with open_private(old, create=False) as file:
            if not _is_cached(file.fileno()):
                return False
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the default signal would end us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)  # refused if it is open elsewhere
            try:
                os.utime(file.fileno())
                old.replace(partial)
            finally:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.dup2(file.fileno(), descriptor, inheritable=False)
    except OSError:
        return False
    return True


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
