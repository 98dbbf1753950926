"""Lets a download write over an evicted file, which keeps its disk blocks and its cached pages.

Freeing those and allocating new ones takes more CPU time than copying the bytes. Such a file
is not synced either, since in a full folder it may well be replaced before it is needed on disk.
The folder is marked instead, and none of its files is trusted after a reboot.
"""

import ctypes
import fcntl
import mmap
import os
import signal
from functools import cache
from pathlib import Path

from dali_mix.core.page_cache import in_page_cache
from dali_mix.core.private_files import open_private

_LOCAL_FILE_SYSTEMS = ("ext4", "xfs")
"""A lease cannot tell of readers on other machines."""
_MARK = "unsynced-"


@cache
def _is_local(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = map(str.split, Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
    return any(m[2] == number and m[m.index("-") + 1] in _LOCAL_FILE_SYSTEMS for m in mounts)


def _is_cached(descriptor: int) -> bool:
    """Otherwise each write would first have to read the pages at its ends."""
    with mmap.mmap(descriptor, 1) as page:
        return in_page_cache(ctypes.addressof(ctypes.c_char.from_buffer(page)), 1)


@cache
def _own_mark() -> str:
    return _MARK + Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def is_marked(folder: Path) -> bool:
    """Whether a reboot will empty the folder, so that nothing in it needs to be synced."""
    return _is_local(folder.stat().st_dev) and (folder / _own_mark()).exists()


def earlier_marks(folder: Path) -> list[Path]:
    """With any of these, a power cut may have left a file with another's bytes."""
    return [path for path in folder.glob(f"{_MARK}*") if path.name != _own_mark()]


def recycle(old: Path, partial: Path, descriptor: int) -> bool:
    """Puts `old` in the place of the locked file `partial`, and behind its `descriptor`.

    False if anyone has `old` open. Whoever is just opening it must check that it still has its
    name.
    """
    try:
        if not _is_local(os.fstat(descriptor).st_dev):
            return False
        with open_private(old, create=False) as file:
            if not _is_cached(file.fileno()):
                return False
            if not is_marked(old.parent):
                open_private(old.parent / _own_mark()).close()
                sync_folder(old.parent)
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
