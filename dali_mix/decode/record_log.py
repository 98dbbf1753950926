"""The two files of a shared store: "images", which only grows, and "index", with a record for each.

An image is written before its record, and its bytes never change while anyone has the store open.
So a writer may die at any moment. A reader checks each image against its record's checksum, which
also finds what a power cut or a failing disk has left.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from dali_mix.core.disk_blocks import allocate, punch_hole
from dali_mix.core.hashing import hash64
from dali_mix.core.page_cache import in_page_cache
from dali_mix.core.private_files import file_lock
from dali_mix.render.backends.base import Borrowed
from dali_mix.render.images import padded

FORMAT = 1
"""Raise it when the files or an image's stored pixels change. It is part of a store's name."""
RECORD = np.dtype(
    [
        ("name", "<u8"),  # hashes of which image it is, and of that image's state
        ("version", "<u8"),
        ("size", "<i4", 2),
        ("source_size", "<i4", 2),
        ("offset", "<i8"),
        ("length", "<i8"),
        ("unused", "<u8"),
        ("checksum", "<u8"),
    ]
)
_DESCRIPTION_BYTES = RECORD.fields["offset"][1]  # type: ignore[index]
_LOCK_SECONDS = 10.0
_MAX_GROWTH = 8 << 40
"""A process has 128 TiB of addresses, and a cluster's file system may be far larger."""
_MAX_PARTS = os.sysconf("SC_IOV_MAX")
_PROBED_IMAGES, _BATCHES_AFTER_A_MISS = 8, 64

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_long


class LogFiles(NamedTuple):
    """Open files. They close when the last reference goes."""

    images: Any
    index: Any
    presence: Any = None
    """Locked to tell others that the store is in use."""


def read_records(index: int, first: int = 0) -> np.ndarray:
    """The whole records from number `first` on."""
    count = max(os.fstat(index).st_size // RECORD.itemsize - first, 0)
    records = np.empty(count, RECORD)
    length = os.preadv(index, [records.view(np.uint8).data], first * RECORD.itemsize)
    return records[: length // RECORD.itemsize]


def _ends(records: np.ndarray) -> np.ndarray:
    return np.asarray(records["offset"] + records["length"])


def _within(records: np.ndarray, file_size: int) -> np.ndarray:
    offsets, lengths = records["offset"], records["length"]
    return np.asarray((offsets >= 0) & (lengths > 0) & (lengths <= file_size - offsets))


def current(records: np.ndarray) -> np.ndarray:
    """Which records are the last of their name, and have not been withdrawn."""
    _, from_end = np.unique(records["name"][::-1], return_index=True)
    last = np.zeros(len(records), bool)
    last[len(records) - 1 - from_end] = True
    return np.asarray(last & (records["version"] != 0))


def reclaim(files: LogFiles) -> None:
    """Free the space of outdated images and of cut writes. Nobody else may have the store open."""
    images, index = files.images.fileno(), files.index.fileno()
    records, size = read_records(index), os.fstat(images).st_size
    sound = _within(records, size)
    live, starts, ends = sound & current(records), records["offset"], _ends(records)
    # A damaged record may point into other images.
    overlaps = np.sort(starts[live]).searchsorted(ends) > np.sort(ends[live]).searchsorted(
        starts, "right"
    )
    for number in np.flatnonzero(sound & ~live).tolist():
        span = starts[number], records["length"][number]
        if not overlaps[number] and not punch_hole(images, *span):
            break  # this file system has no holes
        records["length"][number] = 0
        os.pwrite(index, records[number].tobytes(), number * RECORD.itemsize)
    if (end := int(_ends(records)[sound].max(initial=0))) < size:
        os.ftruncate(images, end)


def _checksum(record: np.void, content: np.ndarray) -> int:
    return hash64(content.data, hash64(record.tobytes()[:_DESCRIPTION_BYTES]))


def _write(descriptor: int, parts: list[np.ndarray], offset: int) -> None:
    """In as few calls as can be. The page cache then uses huge pages, which also read faster."""
    while parts:
        count = os.pwritev(descriptor, [part.data for part in parts[:_MAX_PARTS]], offset)
        offset, whole = offset + count, 0
        while whole < len(parts) and count >= len(parts[whole]):
            count, whole = count - len(parts[whole]), whole + 1
        parts = [part[count:] for part in parts[whole : whole + 1]] + parts[whole + 1 :]


class _Mapping:
    """Reaches past the file's end, which Python's `mmap` refuses, so that no image ever moves."""

    def __init__(self, descriptor: int, length: int, writable: bool) -> None:
        protection, size = mmap.PROT_READ | writable * mmap.PROT_WRITE, ctypes.c_size_t(length)
        start = ctypes.c_long(0)
        self.address = _libc.mmap(None, size, protection, mmap.MAP_SHARED, descriptor, start)
        if self.address == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        weakref.finalize(self, _libc.munmap, ctypes.c_void_p(self.address), size).atexit = False


class RecordLog:
    """One process's view of the files. It never writes to the map, so a full disk is an error."""

    def __init__(self, files: LogFiles, budget: int, writable: bool = False) -> None:
        """It sees what is there and `budget` more bytes. Page-locking needs a `writable` map."""
        self._files, self._images, self._index = files, files.images.fileno(), files.index.fileno()
        growth = min(budget + budget // 4, _MAX_GROWTH)  # killed writers leave gaps
        reach = os.fstat(self._images).st_size + growth + mmap.PAGESIZE
        reach -= reach % mmap.PAGESIZE
        mapping = _Mapping(self._images, reach, writable)
        self.memory = np.asarray(Borrowed(mapping.address, [reach], np.dtype(np.uint8), mapping))
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []
        """Sorted names with their records' numbers. Each run is newer and smaller than the last."""
        self._count, self._patience, self._cold_batches = 0, _LOCK_SECONDS, 0
        self.bytes_used = self.end = 0
        """`end` is that of the last image which has a record."""
        self.refresh()

    def refresh(self) -> None:
        """Take note of the records that have been added."""
        with self._reading:
            if not len(records := read_records(self._index, self._count)):
                return
            sound = records[_within(records, self._size())]
            self.bytes_used += int(padded(sound["length"]).sum())
            self.end = int(_ends(sound).max(initial=self.end))
            names, numbers = records["name"], self._count + np.arange(len(records))
            self._count, runs = self._count + len(records), list(self._runs)
            while runs and len(runs[-1][0]) <= 2 * len(names):
                names, numbers = map(np.concatenate, zip(runs.pop(), (names, numbers), strict=True))
            order = np.argsort(names, kind="stable")
            self._runs = [*runs, (names[order], numbers[order])]

    def _size(self) -> int:
        return min(os.fstat(self._images).st_size, len(self.memory))

    def _latest(self, names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last record of each name, or zeros, and its number."""
        self.refresh()
        records, numbers = np.zeros(len(names), RECORD), np.full(len(names), -1)
        for known, their_numbers in self._runs:
            places = known.searchsorted(names, "right") - 1
            numbers = np.where(known[places] == names, their_numbers[places], numbers)
        contents = records.view(np.uint8).reshape(len(names), RECORD.itemsize)
        for place in np.flatnonzero(numbers >= 0).tolist():
            os.preadv(self._index, [contents[place].data], numbers[place] * RECORD.itemsize)
        return records, numbers

    def has(self, names: np.ndarray, versions: np.ndarray) -> np.ndarray:
        """Which have a record, whatever their bytes are."""
        return np.asarray(self._latest(names)[0]["version"] == versions)

    def find(self, names: np.ndarray, versions: np.ndarray) -> np.ndarray:
        """The records of these images, once their bytes are checked. Zeros for the others."""
        records, numbers = self._latest(names)
        outdated = (numbers >= 0) & (records["version"] != 0)
        found = (records["name"] == names) & (records["version"] == versions)
        found &= _within(records, self._size())
        self.read_soon(records["offset"][found], records["length"][found])
        for place in np.flatnonzero(found).tolist():
            record = records[place]
            content = self.memory[record["offset"] : record["offset"] + record["length"]]
            found[place] = _checksum(record, content) == record["checksum"]
        # Another job, with a larger budget, may have written past what is mapped here.
        unmapped = _within(records, os.fstat(self._images).st_size)
        outdated &= ~found & ~(unmapped & (_ends(records) > len(self.memory)))
        for number in numbers[outdated].tolist():
            with suppress(OSError):  # withdrawn, so that it can be written anew
                os.pwrite(self._index, bytes(8), number * RECORD.itemsize + 8)
        records[~found] = 0
        return records

    def read_soon(self, offsets: np.ndarray, lengths: np.ndarray) -> None:
        """Start all of these reads now. Page faults would wait for them one after another."""
        for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
            os.posix_fadvise(self._images, offset, length, os.POSIX_FADV_WILLNEED)

    def read_soon_if_cold(self, offsets: np.ndarray, lengths: np.ndarray) -> None:
        """`read_soon` costs time even from the page cache, so a few images are probed first."""
        probed = zip(offsets[:_PROBED_IMAGES].tolist(), lengths.tolist(), strict=False)
        if not all(self._in_page_cache(offset, length) for offset, length in probed):
            self._cold_batches = _BATCHES_AFTER_A_MISS
        if self._cold_batches > 0:
            self._cold_batches -= 1
            self.read_soon(offsets, lengths)

    def _in_page_cache(self, offset: int, length: int) -> bool:
        pages = self.memory[offset - offset % mmap.PAGESIZE : offset + length]
        return in_page_cache(pages.ctypes.data, len(pages))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Raises TimeoutError, since a job that is stopped must not stop the others."""
        with self._writing, ExitStack() as locks:
            patience, self._patience = self._patience, 0  # after one timeout, it waits no more
            for descriptor in (self._index, self._images):  # NFS renews only what is locked
                locks.enter_context(file_lock(descriptor, patience))
            self._patience = _LOCK_SECONDS
            yield

    def append(self, records: np.ndarray, contents: Sequence[np.ndarray], budget: int) -> None:
        """Add the images that are new, as far as they fit, and fill in their records' places."""
        for record, content in zip(records, contents, strict=True):
            record["checksum"] = _checksum(record, content)
        with self._locked():
            there, _ = self._latest(records["name"])
            new = np.flatnonzero(there["version"] != records["version"])
            records["offset"][new], records["length"][new] = self._write_images(
                [contents[place] for place in new.tolist()], budget
            )
            whole = os.fstat(self._index).st_size // RECORD.itemsize * RECORD.itemsize
            _write(self._index, [records[records["length"] > 0].view(np.uint8)], whole)
        self.refresh()

    def _write_images(self, contents: Sequence[np.ndarray], budget: int) -> np.ndarray:
        """A row of their offsets and one of their lengths. Zeros for those that do not fit."""
        size = os.fstat(self._images).st_size
        start = end = int(padded(np.array(size)))
        limit = min(start + budget - self.bytes_used, len(self.memory))
        spans, parts = np.zeros((2, len(contents)), np.int64), list[np.ndarray]()
        slots = padded(np.fromiter(map(len, contents), np.int64)).tolist()
        for place, (content, slot) in enumerate(zip(contents, slots, strict=True)):
            if end + slot <= limit:
                spans[:, place], end = (end, len(content)), end + slot
                parts += content, np.zeros(slot - len(content), np.uint8)
        allocate(self._images, start, end - start)
        try:
            _write(self._images, parts, start)
        except OSError:
            os.ftruncate(self._images, size)
            raise
        return spans
