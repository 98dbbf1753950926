"""The bounded folder in which a machine's ranks and jobs share the shards that they download.

A file gets its name only once it is whole, and never changes while it has that name. The least
recently used make room for new ones; whoever has one open can still read it. A writer locks its
partial file and keeps its modification time fresh, so nobody waits for a dead or suspended job.
"""

import errno
import hashlib
import json
import logging
import os
import re
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from dali_mix.core import checks
from dali_mix.core.disk_blocks import allocate
from dali_mix.core.files import cache_folder
from dali_mix.core.private_files import file_lock, open_private, private_folder
from dali_mix.data.retries import stop_event
from dali_mix.data.shard_recycling import earlier_marks, is_marked, recycle, sync_folder

Reserve = Callable[[int], None]
"""Makes room for a file of this many bytes in all."""
Write = Callable[[BinaryIO, Reserve], None]
_File = tuple[os.stat_result, str]
_INDEX, _INDEX_SHARE = "-index", 20
"""The newest indexes are evicted last, as far as they fit in one part in so many of the folder."""
_OWN_FILE = re.compile(rf"[0-9a-f]{{32}}({_INDEX})?(\.\d+\.partial)?")
_DEFAULT_MAX_BYTES = 100 * 10**9
_POLL_SECONDS, _HEARTBEAT_SECONDS, _SUSPENDED_SECONDS = 0.02, 1.0, 10.0
_LISTED_SHARE = 8
"""One part in so many of the folder is listed for later evictions, which spares a look at all."""
_SOON_SECONDS, _MAX_REFILLS = 60, 100
_log = logging.getLogger("dali_mix")
ADVICE = "download_folder= moves it, max_download_bytes= sets its limit"


def file_name(*key: object) -> str:
    """A hash, so that no URL chooses where we write, and none of its secrets shows."""
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


@contextmanager
def _heartbeat(file: BinaryIO) -> Iterator[None]:
    """Shows that the writer is running, also while it waits for a server."""
    done = threading.Event()

    def beat() -> None:
        with suppress(OSError):  # at worst, another job downloads the file too
            while not done.wait(_HEARTBEAT_SECONDS):
                os.utime(file.fileno())

    thread = threading.Thread(target=beat, name="dali_mix_heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _is_suspended(status: os.stat_result) -> bool:
    """Of a partial file that is locked."""
    return time.time() - status.st_mtime > _SUSPENDED_SECONDS


def _is_at(descriptor: int, path: Path | str) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    return False


class ShardFolder:
    def __init__(self, parent: str | os.PathLike[str] | None, max_bytes: int | None) -> None:
        # A folder of our own, so that making room never deletes a user's files.
        self.path = (
            Path(parent or cache_folder()).expanduser().absolute() / f"shards-{os.geteuid()}"
        )
        self._filled: dict[str, float] = {}
        self._refills = 0
        self._oldest: deque[_File] = deque()
        """The next to be evicted, unless they have been used since."""
        if max_bytes is not None:
            self.max_bytes = checks.integer("max_download_bytes", max_bytes, 1)

    @cached_property
    def max_bytes(self) -> int:
        self._make()
        return min(_DEFAULT_MAX_BYTES, (shutil.disk_usage(self.path).free + self.used_bytes()) // 2)

    def _make(self) -> None:
        try:
            private_folder(self.path)
        except PermissionError as error:
            raise PermissionError(f"{error}; {ADVICE}") from None

    @cached_property
    def _checked_path(self) -> str:
        """To read from, once it is known that a power cut has left no damage."""
        self._make()
        if earlier_marks(self.path):
            with self._ledger():
                if marks := earlier_marks(self.path):
                    self._discard_all()
                    sync_folder(self.path)
                for mark in marks:
                    mark.unlink(missing_ok=True)
        return os.path.join(self.path, "")

    def open(self, name: str, write: Write) -> int:
        """A descriptor to read the file. If it is missing, one of those who ask will `write` it."""
        while (descriptor := self._open_whole(name)) is None:
            try:
                self._make()
                if (descriptor := self._fill(name, write)) is not None:
                    self._note_fill(name)
                    break
            except FileNotFoundError as error:
                if not Path(error.filename or "").is_relative_to(self.path):
                    raise
                self._make()  # it was deleted meanwhile; this raises if it cannot come back
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
                if not is_full or ADVICE in str(error):  # one file may be made from another
                    raise
                message = f"no room for shards in {self.path} ({error.strerror}); {ADVICE}"
                raise OSError(errno.ENOSPC, message) from None
        return descriptor

    def index(self, name: str, make: Callable[[], bytes]) -> bytes:
        """A small file that outlasts its shard, so that cached images' labels need no download."""

        def write(file: BinaryIO, reserve: Reserve) -> None:
            reserve(len(content := make()))
            file.write(content)

        with open(self.open(name + _INDEX, write), "rb") as file:
            return file.read()

    def shared_time(self, name: str, earliest_ns: int) -> int:
        """A moment from `earliest_ns` on, and the same for all who find it late enough."""

        def write(file: BinaryIO, reserve: Reserve) -> None:
            reserve(len(text := b"%d" % max(time.time_ns(), earliest_ns)))
            file.write(text)

        while True:
            with open(self.open(name, write), "rb") as file:
                if (text := file.read()).isdigit() and int(text) >= earliest_ns:
                    return int(text)
            self.discard(name)

    def _note_fill(self, name: str) -> None:
        now = time.monotonic()
        if name in self._filled and now - self._filled[name] < _SOON_SECONDS:
            self._refills += 1
            if self._refills == _MAX_REFILLS:
                _log.warning(
                    "shards are fetched again and again, since %s is too small for the jobs that "
                    "use it, or for a sampler that reads all shards at once; %s",
                    *(self.path, ADVICE),
                )
        self._filled[name] = now

    def used_bytes(self) -> int:
        return sum(status.st_size for status, _ in self._files()) if self.path.exists() else 0

    def clear(self) -> None:
        """Downloads under way go on, and jobs download again what they still need."""
        self._make()
        with self._ledger() as ledger:
            self._discard_all()
            os.pwrite(ledger.fileno(), b"%020d" % self._count(self.max_bytes), 0)

    def _discard_all(self) -> None:
        for _, name in self._files():
            if "." not in name:
                self.discard(name)

    def discard(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def _open_whole(self, name: str) -> int | None:
        try:
            descriptor = os.open(path := self._checked_path + name, os.O_RDONLY | os.O_NOFOLLOW)
        except FileNotFoundError:
            return None
        if not _is_at(descriptor, path):  # it may have been recycled while it was being opened
            os.close(descriptor)
            return None
        os.utime(descriptor)
        return descriptor

    @contextmanager
    def _ledger(self) -> Iterator[BinaryIO]:
        """The locked file that holds the sum of the bytes used."""
        path = self.path / "used"
        while True:
            with open_private(path) as file, ExitStack() as lock:
                try:
                    lock.enter_context(file_lock(file.fileno(), _SUSPENDED_SECONDS, stop_event()))
                except TimeoutError:
                    if _is_at(file.fileno(), path):
                        path.unlink(missing_ok=True)  # with a new one, the files are counted again
                    continue
                yield file
                return

    def _fill(self, name: str, write: Write) -> int | None:
        """None if someone else got there first."""
        number = 0
        while not (self.path / name).exists():
            partial = self.path / f"{name}.{number}.partial"
            with open_private(partial) as file, ExitStack() as lock:
                try:
                    lock.enter_context(file_lock(file.fileno(), _HEARTBEAT_SECONDS, stop_event()))
                except TimeoutError:
                    # A suspended writer keeps its partial file, and the next number takes over.
                    number += _is_suspended(os.fstat(file.fileno()))
                    continue
                if _is_at(file.fileno(), partial):
                    return self._write(file, partial, self.path / name, write)
        return None

    def _write(self, locked: BinaryIO, partial: Path, whole: Path, write: Write) -> int | None:
        try:
            if whole.exists():
                return None
            with _heartbeat(locked), open(locked.fileno(), "wb", closefd=False) as file:
                if os.fstat(file.fileno()).st_size:
                    file.truncate(0)  # of what a killed process left
                write(file, lambda size: self._reserve(file, partial, size))
                file.truncate()
                if not is_marked(self.path):
                    os.fdatasync(file.fileno())
            with self._ledger():  # or a count of the files might miss this one
                if not _is_at(locked.fileno(), partial):  # deleted, and perhaps another's by now
                    return None
                descriptor = os.open(partial, os.O_RDONLY)
                partial.replace(whole)
            return descriptor
        finally:
            if _is_at(locked.fileno(), partial):
                partial.unlink()

    def _reserve(self, file: BinaryIO, partial: Path, size: int) -> None:
        """A partial file has its full length from the start, so the files' lengths tell the use."""
        if size > self.max_bytes:
            raise OSError(errno.ENOSPC, f"{size:,} bytes exceed its limit of {self.max_bytes:,}")
        held = os.fstat(file.fileno()).st_size
        while size > held:
            with self._ledger() as ledger:
                room = self.max_bytes - (size - held)
                used, evicted = self._pick_evictions(ledger.read(), room)
                # Files that are growing must not wait for each other.
                has_room, recycled = used <= room or held, False
                for status, name in evicted:
                    fits = has_room and not held and size <= 2 * status.st_size
                    if fits and not recycled and recycle(self.path / name, partial, file.fileno()):
                        recycled = True
                    else:
                        self.discard(name)
                os.pwrite(ledger.fileno(), b"%020d" % (used + (size - held) * bool(has_room)), 0)
                if has_room:
                    file.truncate(size)
            if has_room:
                allocate(file.fileno(), held, size - held)
                return
            if stop_event().wait(_POLL_SECONDS):
                raise CancelledError

    def _files(self) -> list[_File]:
        found = []
        for name in filter(_OWN_FILE.fullmatch, os.listdir(self.path)):
            with suppress(FileNotFoundError):
                found.append((os.lstat(f"{self.path}/{name}"), name))
        return found

    def _in_eviction_order(self) -> list[_File]:
        files = sorted(self._files(), key=lambda each: each[0].st_mtime_ns)
        spared, room = set(), self.max_bytes // _INDEX_SHARE
        for status, name in reversed(files):
            if name.endswith(_INDEX) and (room := room - status.st_size) >= 0:
                spared.add(name)
        return sorted(files, key=lambda each: each[1] in spared)

    def _count(self, room: int) -> int:
        """The bytes used, from a look at every file. It lists the oldest, for `room` and more."""
        files = self._in_eviction_order()
        used = left = sum(
            status.st_size
            for status, name in files
            if "." not in name or not self._is_abandoned(self.path / name, status)
        )
        self._oldest = deque()
        for status, name in files:
            if "." not in name and left > room - self.max_bytes // _LISTED_SHARE:
                self._oldest.append((status, name))
                left -= status.st_size
        return used

    def _pick_evictions(self, stored_sum: bytes, room: int) -> tuple[int, list[_File]]:
        """The bytes used without the files picked: at most `room`, if that can be reached.

        The stored sum is never too low, and spares most downloads a look at every file.
        """
        if stored_sum.isdigit():
            used, picked = self._take_oldest(int(stored_sum), room)
            if used <= room:
                return used, picked
        return self._take_oldest(self._count(room), room)

    def _take_oldest(self, used: int, room: int) -> tuple[int, list[_File]]:
        picked = []
        while used > room and self._oldest:
            status, name = self._oldest.popleft()
            with suppress(FileNotFoundError):
                if os.lstat(self.path / name).st_mtime_ns == status.st_mtime_ns:
                    picked.append((status, name))
                    used -= status.st_size
        return used, picked

    def _is_abandoned(self, partial: Path, status: os.stat_result) -> bool:
        """A dead writer's file is deleted. A suspended one's stays, and does not count."""
        try:
            with open_private(partial, create=False) as file, file_lock(file.fileno(), 0):
                if found := _is_at(file.fileno(), partial):
                    partial.unlink()
                return found
        except FileNotFoundError:
            return False
        except TimeoutError:
            return _is_suspended(status)
