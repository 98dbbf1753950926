"""What a loader needs of a cache, and the cache that one loader keeps for itself."""

import threading
from abc import ABC, abstractmethod

import numpy as np
import torch

from dali_mix.decode.cache import Cache
from dali_mix.decode.read import Files
from dali_mix.render.backends import Backend, GpuBackend
from dali_mix.render.copy import copy
from dali_mix.render.images import Images, byte_counts, padded

_SLAB_BYTES = 1 << 27


class ImageStore(ABC):
    """A loader's cached images. All of its GPU work must go to one stream."""

    def __init__(self, settings: Cache, backend: Backend, channels: int, across_bus: bool) -> None:
        self.settings, self._backend, self._channels = settings, backend, channels
        self.across_bus = across_bus
        """Whether the images lie on the host and are needed on a GPU."""

    @property
    @abstractmethod
    def bytes_used(self) -> int: ...

    @property
    @abstractmethod
    def count(self) -> int:
        """How many samples it is known to hold."""

    @abstractmethod
    def sizes(self, indices: np.ndarray) -> np.ndarray:
        """Each image's (height, width), or zeros where it is not kept. It makes no CUDA call.

        Ask before the others are read: a shared store notes here which version they will be.
        """

    def probably_holds(self, indices: np.ndarray) -> np.ndarray:
        """For planning: it reads no stored image, so the training thread can ask."""
        return np.asarray(self.sizes(indices)[:, 0] > 0)

    def check_sizes(self, indices: np.ndarray) -> None:  # noqa: B027
        """`check_sizes` of the data set, for kept images that this loader may never have read."""

    def recheck_contents(self) -> None:  # noqa: B027
        """The program has changed the data set, whose images may now be others."""

    def recognize(self, files: Files) -> np.ndarray:
        """Which of the images that had to be read turn out to be kept."""
        return np.zeros(len(files.indices), bool)

    @abstractmethod
    def reserve(self, indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Which of the images there is room for."""

    @abstractmethod
    def put(self, indices: np.ndarray, images: Images, source_sizes: np.ndarray) -> None:
        """Keep whole images that `reserve` had room for."""

    @abstractmethod
    def whole(self, indices: np.ndarray) -> Images:
        """The images where they are kept."""

    @abstractmethod
    def get(self, indices: np.ndarray, boxes: np.ndarray) -> tuple[Images, np.ndarray]:
        """Images on the device that hold the boxes, and where their corners lie in the whole."""


class PrivateStore(ImageStore):
    """Pixels that one loader keeps for itself, on its GPU or on the host."""

    def __init__(self, settings: Cache, count: int, backend: Backend, channels: int) -> None:
        super().__init__(settings, backend, channels, settings.where == "ram" and backend.gpu)
        self._bytes_left = settings.bytes_allowed(backend)
        self._lock = threading.Lock()
        self._slabs: list[torch.Tensor] = []
        self._next_address = self._slab_end = 0
        self._addresses, self._capacities = np.zeros((2, count), np.int64)
        self._sizes = np.zeros((count, 2), np.int32)  # written last, so 0 until an image is in
        self._bytes_used = 0

    @property
    def bytes_used(self) -> int:
        return self._bytes_used

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self._sizes[:, 0]))

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        with self._lock:
            return self._sizes.take(indices, axis=0).astype(np.int64)

    def reserve(self, indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        lengths = padded(byte_counts(sizes, self._channels))
        with self._lock:
            fits = lengths <= max(self._bytes_left, self._slab_end - self._next_address)
            for index, length in zip(indices[fits].tolist(), lengths[fits].tolist(), strict=True):
                # A slot may be left from a bad file that has been replaced by a larger one.
                lacks_slot = self._capacities[index] < length and not self._sizes[index, 0]
                if lacks_slot and (address := self._allocate(length)):
                    self._addresses[index], self._capacities[index] = address, length
            return np.asarray(self._capacities[indices] >= lengths)

    def whole(self, indices: np.ndarray) -> Images:
        sizes = self._sizes.take(indices, axis=0).astype(np.int64)
        return Images(
            self._addresses[indices], self._capacities[indices], sizes, self._channels, self
        )

    def _allocate(self, length: int) -> int:
        if length > self._slab_end - self._next_address:
            size = min(max(length, _SLAB_BYTES), self._bytes_left)
            if self.across_bus:  # torch rounds page-locked blocks up to a power of two
                size = 1 << (size - 1).bit_length()
                size >>= size > self._bytes_left
            if size < length:
                return 0
            if not self.settings.has_room(self._backend, size):
                self._bytes_left = 0
                return 0
            if self.across_bus and isinstance(self._backend, GpuBackend):
                slab = self._backend.pinned((size,), torch.uint8)
            else:
                slab = self._backend.empty((size,), torch.uint8)
            self._slabs.append(slab)
            self._bytes_left -= size
            self._next_address, self._slab_end = slab.data_ptr(), slab.data_ptr() + size
        self._next_address += length
        self._bytes_used += length
        return self._next_address - length

    def put(self, indices: np.ndarray, images: Images, source_sizes: np.ndarray) -> None:
        with self._lock:
            indices, first = np.unique(indices, return_index=True)
            new = self._sizes[indices, 0] == 0
            indices, images = indices[new], images[first[new]]
            if self.across_bus:  # DALI's samples are not aligned, and would cross byte by byte
                packed, images = images, Images.empty(self._backend, images.sizes, self._channels)
                copy(self._backend, packed, images)
            copy(self._backend, images, self.whole(indices), self.across_bus)
            self._sizes[indices] = images.sizes

    def get(self, indices: np.ndarray, boxes: np.ndarray) -> tuple[Images, np.ndarray]:
        images = self.whole(indices)
        if self.across_bus:
            return bands_on_device(self._backend, images, boxes)
        return images, np.zeros_like(images.sizes)


def bands_on_device(
    backend: Backend, images: Images, boxes: np.ndarray
) -> tuple[Images, np.ndarray]:
    """The boxes' rows of images in page-locked memory, and their corners in the whole ones."""
    corners = np.zeros_like(images.sizes)
    corners[:, 0] = boxes[:, 0] // 16 * 16  # starting on every 16th row keeps the copies aligned
    bands = images.rows(corners[:, 0], boxes[:, 2])
    rows = Images.empty(backend, bands.sizes, images.channels)
    copy(backend, bands, rows, across_bus=True)
    return rows, corners
