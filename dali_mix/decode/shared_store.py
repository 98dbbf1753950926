"""A cache that processes share: on disk, or in memory for a machine's ranks.

An image is found by its name and version, never by its index. The data set gives those without
reading the image where it can. Otherwise the image is read once, and its content stands for both.
"""

import errno
import logging
import mmap
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import PIL

from dali_mix.core.hashing import hash64
from dali_mix.core.private_files import memory_file
from dali_mix.core.turns import out_of_turn
from dali_mix.data.base import BaseDataset
from dali_mix.data.pixels import PixelOptions, Pixels
from dali_mix.decode.cache import Cache
from dali_mix.decode.image_store import ImageStore, bands_on_device
from dali_mix.decode.read import Files
from dali_mix.decode.record_log import RECORD, LogFiles, RecordLog
from dali_mix.decode.settings import Decoder
from dali_mix.decode.store_folder import open_on_disk, store_name, stores_folder
from dali_mix.decode.store_memory import open_in_memory
from dali_mix.render.backends import Backend, GpuBackend
from dali_mix.render.images import Images, byte_counts, padded
from dali_mix.render.transfer import to_device, to_host

_DISK_HEADROOM, _MAX_DISK_HEADROOM_BYTES = 0.1, 16 << 30
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNSEEN, _BY_VERSION, _BY_CONTENT, _STALE, _CHANGED = range(5)
"""How a sample is known. A stale one is read again before it is served. One that changes under a
loader is neither served nor kept from then on, since a read of its old content may be under way."""
_log = logging.getLogger("dali_mix")


def _hash(content: Any, seed: int = 0) -> int:
    """Never 0, which stands for none."""
    if isinstance(content, str):
        content = content.encode("utf-8", "surrogatepass")
    return hash64(content, seed) or 1


def _library_versions() -> str:
    from nvidia import dali

    return f"{dali.__version__} {PIL.__version__}"


class SharedStore(ImageStore):
    """Holds pixels or, with a `quality`, JPEGs. What it has given for a sample never moves."""

    def __init__(
        self,
        settings: Cache,
        data: BaseDataset,
        backend: Backend,
        channels: int,
        pixels: PixelOptions,
        decoder: Decoder,
    ) -> None:
        super().__init__(settings, backend, channels, across_bus=backend.gpu)
        self._data, self._pixels, self._on_disk = data, pixels, settings.where == "disk"
        self._seed = _hash(_library_versions())
        smooth = ", smooth chroma" if decoder.smooth_chroma else ""
        about = {
            "data": data.origin,
            "channels": channels,
            **vars(pixels),
            "short_side": settings.short_side,
            "quality": settings.quality,
            "decoder": f"cuda{smooth}" if backend.gpu else "cpu",
        }
        self._lock, self._warned = threading.Lock(), set[str]()
        self._states = np.zeros(len(data), np.uint8)
        self._names, self._versions = np.zeros((2, len(data)), np.uint64)
        self._offsets, self._lengths = np.zeros((2, len(data)), np.int64)
        self._sizes, self._source_sizes = np.zeros((2, len(data), 2), np.int32)
        self._count, self._knows_contents = 0, False
        self._can_page_lock = backend.gpu and not self._on_disk
        self._page_locked: list[object] = []
        self._page_locked_bytes = 0
        if self._on_disk:
            self._open_on_disk(about)
        else:
            self._place, self._budget = "memory", settings.bytes_allowed(backend)
            files = open_in_memory(store_name(about | {"budget": self._budget}))
            self._records = RecordLog(files, self._budget, self._can_page_lock)

    def _open_on_disk(self, about: dict[str, Any]) -> None:
        folder, budget = stores_folder(self.settings.folder), self.settings.budget
        self._place = str(folder)
        try:
            files = open_on_disk(folder, about)
            self._budget = shutil.disk_usage(folder).total if budget is None else int(budget)
            self._records = RecordLog(files, self._budget)
        except OSError as error:
            if error.errno not in _FULL:
                error.add_note("dm.Cache's folder= or $DALI_MIX_CACHE names another folder")
                raise OSError(f"cannot keep a cache in {folder}: {error}") from error
            self._records = RecordLog(LogFiles(memory_file("images"), memory_file("index")), 0)
            self._stop_growing(error.strerror)

    def _warn_once(self, message: str, *values: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message, *values)

    def _stop_growing(self, reason: object) -> None:
        self._budget = 0
        message = "The cache in %s takes no more images (%s); the others are decoded each time."
        self._warn_once(message, self._place, reason)

    @property
    def bytes_used(self) -> int:
        self._records.refresh()
        return self._records.bytes_used

    @property
    def count(self) -> int:
        return self._count

    def _held(self, indices: np.ndarray) -> np.ndarray:
        with self._lock:
            sizes = self._sizes.take(indices, axis=0).astype(np.int64)
            sizes[self._states[indices] >= _STALE] = 0
        return sizes

    def _ask_versions(self, indices: np.ndarray) -> None:
        if len(indices := indices[self._states[indices] <= _BY_VERSION]):
            keys = [
                (_hash(version.name), _hash(" ".join(version), self._seed)) if version else (0, 0)
                for version in self._data.versions(indices)
            ]
            self._note(indices, keys, _BY_VERSION)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        sizes = self._held(indices)
        held = sizes[:, 0] > 0
        if self._on_disk:
            some = indices[held]
            self._records.read_soon_if_cold(self._offsets[some], self._lengths[some])
        elif held.all():
            return sizes
        asked = self._states[indices] == _UNSEEN if self._data.has_urls else ~held | self._on_disk
        self._ask_versions(indices[asked])
        self._adopt(indices[self._states[indices] == _BY_VERSION])
        return self._held(indices)

    def probably_holds(self, indices: np.ndarray) -> np.ndarray:
        self._ask_versions(indices[self._states[indices] == _UNSEEN])
        held = self._held(indices)[:, 0] > 0
        if (lacking := self._lacking(indices)).any():
            some = indices[lacking]
            held[lacking] = self._records.has(self._names[some], self._versions[some])
        return np.asarray(held)

    def check_sizes(self, indices: np.ndarray) -> None:
        self._data.check_sizes(indices, self._source_sizes[indices])

    def recheck_contents(self) -> None:
        if self._knows_contents:
            with self._lock:
                self._states[self._states == _BY_CONTENT] = _STALE

    def recognize(self, files: Files) -> np.ndarray:
        places = np.flatnonzero(np.isin(self._states[files.indices], (_BY_CONTENT, _STALE)))
        indices = files.indices[places]
        contents = map(files.contents.__getitem__, places.tolist())
        self._note(indices, list(map(self._content_key, indices.tolist(), contents)), _BY_CONTENT)
        self._adopt(indices)
        return np.asarray(self._held(files.indices)[:, 0] > 0)

    def _content_key(self, index: int, content: Any) -> tuple[int, int]:
        if not isinstance(content, Pixels):
            content = np.asarray(content).data
            return _hash(content), _hash(content, self._seed)
        # Named by their place, or a random transform would add a copy with every run.
        with suppress(OSError, ValueError):  # decoding will name the fault
            version = _hash(content.packed(self._pixels), self._seed)
            return _hash(f"{index} of {len(self._data)}"), version
        return 0, 0

    def _note(self, indices: np.ndarray, keys: Sequence[tuple[int, int]], how: int) -> None:
        """Remember each sample's first name and version, and notice another one."""
        names, versions = np.array(keys, np.uint64).reshape(-1, 2).T
        with self._lock:
            states = self._states[indices]
            if how == _BY_CONTENT:
                self._knows_contents = True
                self._states[indices[states == _STALE]] = states[states == _STALE] = how
            first = (states == _UNSEEN) | ((states == how) & (self._versions[indices] == 0))
            new = indices[first]
            self._names[new], self._versions[new] = names[first], versions[first]
            self._states[new] = np.where(versions[first], how, _BY_CONTENT)
            differs = (self._states[indices] == how) & (self._versions[indices] != versions)
            self._states[changed := np.unique(indices[differs])] = _CHANGED
            self._count -= int(np.count_nonzero(self._sizes[changed, 0]))
        if len(changed) and how == _BY_VERSION:
            self._warn_once(
                "%s has changed during this run. Such images are decoded each time, and the next "
                "run caches them again.",
                self._data.describe(int(changed[0])),
            )

    def _lacking(self, indices: np.ndarray) -> np.ndarray:
        """Which are known by name and version, and not held."""
        known = (self._versions[indices] != 0) & (self._states[indices] < _STALE)
        return np.asarray(known & (self._sizes[indices, 0] == 0))

    def _adopt(self, indices: np.ndarray) -> None:
        """Take those that another rank or an earlier run has stored."""
        if not len(indices := indices[self._lacking(indices)]):
            return
        self._hold(indices, self._records.find(self._names[indices], self._versions[indices]))

    def _hold(self, indices: np.ndarray, records: np.ndarray) -> None:
        with self._lock:
            new = (records["length"] > 0) & self._lacking(indices)
            indices, records = indices[new], records[new]
            self._offsets[indices], self._lengths[indices] = records["offset"], records["length"]
            self._sizes[indices] = records["size"]
            self._source_sizes[indices] = records["source_size"]
            self._count += len(np.unique(indices))

    def _room(self, least: int = 1) -> int:
        room = self._budget - self.bytes_used
        if room > 0 and self._on_disk and self.settings.budget is None:
            with suppress(FileNotFoundError):  # it was cleared, and lives on until we close it
                disk = shutil.disk_usage(self._place)
                headroom = min(int(disk.total * _DISK_HEADROOM), _MAX_DISK_HEADROOM_BYTES)
                if (room := disk.free - headroom) < least:
                    self._stop_growing("the disk is nearly full")
        return room

    def reserve(self, indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        lengths = padded(byte_counts(sizes, self._channels))
        room = self._room(int(lengths.min()))
        fits = self._lacking(indices) & (lengths <= room)
        return np.asarray(fits & ((lengths * fits).cumsum() - lengths < room))

    def put(self, indices: np.ndarray, images: Images, source_sizes: np.ndarray) -> None:
        contents = [image.ravel() for image in out_of_turn(to_host, self._backend, images)]
        out_of_turn(self.put_contents, indices, contents, images.sizes, source_sizes)

    def put_contents(
        self,
        indices: np.ndarray,
        contents: Sequence[np.ndarray],
        sizes: np.ndarray,
        source_sizes: np.ndarray,
    ) -> None:
        """Keep as many as fit of these images' pixels or JPEGs."""
        places = np.flatnonzero(self._lacking(indices))
        places = places[np.unique(self._names[indices[places]], return_index=True)[1]]
        if not len(places) or self._room() <= 0:
            return
        new, records = indices[places], np.zeros(len(places), RECORD)
        records["name"], records["version"] = self._names[new], self._versions[new]
        records["size"], records["source_size"] = sizes[places], source_sizes[places]
        try:
            self._records.append(records, [contents[n] for n in places.tolist()], self._budget)
        except TimeoutError as error:
            self._warn_once("The cache in %s takes no images while %s.", self._place, error)
        except OSError as error:
            self._stop_growing(error.strerror)
        else:
            self._hold(new, records)
            self._adopt(indices)

    def contents(self, indices: np.ndarray) -> list[np.ndarray]:
        """The stored bytes of images that are held."""
        starts, memory = self._offsets[indices], self._records.memory
        ends = starts + self._lengths[indices]
        return list(map(memory.__getitem__, map(slice, starts.tolist(), ends.tolist())))

    def whole(self, indices: np.ndarray) -> Images:
        starts = self._records.memory.ctypes.data + self._offsets[indices]
        sizes = self._sizes.take(indices, axis=0).astype(np.int64)
        return Images(starts, padded(self._lengths[indices]), sizes, self._channels, self)

    def get(self, indices: np.ndarray, boxes: np.ndarray) -> tuple[Images, np.ndarray]:
        backend = self._backend
        if not isinstance(backend, GpuBackend):
            return self.whole(indices), np.zeros((len(indices), 2), np.int64)
        if self._page_lock(backend):
            return bands_on_device(backend, self.whole(indices), boxes)
        images = zip(self.contents(indices), self._sizes[indices].tolist(), strict=True)
        parts = [
            content.reshape(*size, self._channels)[top:bottom, left:right]
            for (content, size), (top, left, bottom, right) in zip(
                images, boxes.tolist(), strict=True
            )
        ]
        return out_of_turn(to_device, backend, parts), boxes[:, :2]

    def _page_lock(self, backend: GpuBackend) -> bool:
        """Let kernels read all that is stored in memory, so that the host copies nothing."""
        with self._lock:
            start, end = (
                self._page_locked_bytes,
                -(-self._records.end // mmap.PAGESIZE) * mmap.PAGESIZE,
            )
            if self._can_page_lock and end > start:
                if lock := backend.page_lock(self._records.memory[start:end]):
                    self._page_locked.append(lock)
                    self._page_locked_bytes = end
                self._can_page_lock = lock is not None
            return self._can_page_lock
