"""Folders and files that only their user may read, and locks on them between processes."""

import ctypes
import fcntl
import os
import stat
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.001, 0.02
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def private_folder(path: Path) -> Path:
    """Makes the folder if it is new. Raises PermissionError for a link, or another user's."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.mkdir(0o700)
    status = path.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"expected {path} to be a folder of your own")
    if status.st_mode & 0o077:  # Kubernetes opens a volume's folders to its group
        path.chmod(0o700)
    return path


def open_private(path: Path, create: bool = True) -> BinaryIO:
    """For reading and writing, with no buffer. It follows no link."""
    flags = os.O_RDWR | os.O_NOFOLLOW | create * os.O_CREAT
    return open(os.open(path, flags, 0o600), "r+b", buffering=0)


def memory_file(name: str) -> BinaryIO:
    """A new memfd, opened like `open_private`. Standalone Pythons lack `os.memfd_create`."""
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    os.fchmod(descriptor, 0o600)
    return open(descriptor, "r+b", buffering=0)


@contextmanager
def file_lock(
    descriptor: int, timeout: float, stop: threading.Event | None = None
) -> Iterator[None]:
    """An exclusive `flock`, which ends with its process.

    Its holder may have been suspended. So the wait raises TimeoutError after `timeout` seconds,
    and `CancelledError` once `stop` is set.
    """
    deadline, pause = time.monotonic() + timeout, _FIRST_POLL_SECONDS
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if time.monotonic() >= deadline:
            raise TimeoutError("another process keeps it locked")
        if (stop or threading.Event()).wait(pause):
            raise CancelledError
        pause = min(2 * pause, _POLL_SECONDS)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it with a forked child
