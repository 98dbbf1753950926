"""Gives a batch's pixels: from files, from the cache, or from a decoded array."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from dali_mix.apply.gather import gather, gather_into
from dali_mix.apply.images import Images
from dali_mix.data.array import ImageArray
from dali_mix.data.base import BaseDataset
from dali_mix.loading.cache import ImageStore
from dali_mix.loading.decode import CHANNELS, Decoding
from dali_mix.loading.decoder import Decoder
from dali_mix.loading.read import Files, Reader
from dali_mix.loading.stats import Stopwatch
from dali_mix.methods.crops import windows_over
from dali_mix.runtime import Backend
from dali_mix.tables import Filter


@dataclass(frozen=True)
class Opened:
    """Samples whose sizes and labels are known, and whose pixels are not yet decoded."""

    indices: np.ndarray
    sizes: np.ndarray
    labels: np.ndarray
    files: Files | None = None
    cached: np.ndarray | None = None
    """Which samples the cache holds, and `files` therefore lacks."""


def whole(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(sizes), sizes], axis=1)


def needed_boxes(sizes: np.ndarray, windows: np.ndarray, which: np.ndarray) -> np.ndarray:
    """For each image, the smallest box that serves all of its windows."""
    boxes, own_sizes = windows["box"].astype(np.int64), sizes[which]
    # A mirrored overhang may show any part of the image.
    mirrored = (windows["reflects"] != 0) & _overhangs(boxes, own_sizes)
    boxes[mirrored] = whole(own_sizes[mirrored])
    starts, ends = sizes - 1, np.ones_like(sizes)
    np.minimum.at(starts, which, boxes[:, :2].clip(0))
    np.maximum.at(ends, which, np.minimum(boxes[:, 2:], own_sizes))
    return np.concatenate([starts, np.maximum(ends, starts + 1)], axis=1)


def _overhangs(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.asarray(((boxes[:, :2] < 0) | (boxes[:, 2:] > sizes)).any(axis=1))


class Source(ABC):
    """One worker's way to the pixels. Its methods raise `BadSamples` for bad images."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.stopwatch = Stopwatch()

    @abstractmethod
    def open(self, indices: np.ndarray) -> Opened: ...

    @abstractmethod
    def crop(
        self, opened: Opened, windows: np.ndarray, which: np.ndarray, size: tuple[int, int]
    ) -> torch.Tensor:
        """A channels-last uint8 batch that shows window i of the opened image `which[i]`."""

    def release(self) -> None:  # noqa: B027
        """Let go of the batch's buffers, once the device has finished with them."""


class ArraySource(Source):
    def __init__(self, backend: Backend, data: ImageArray, resident: torch.Tensor | None) -> None:
        """`resident` is the whole array on a GPU."""
        super().__init__(backend)
        self._data, self._resident = data, resident

    def open(self, indices: np.ndarray) -> Opened:
        sizes = np.full((len(indices), 2), self._data.pixels.shape[1:3])
        return Opened(indices, sizes, self._data.labels_of(indices))

    def crop(
        self, opened: Opened, windows: np.ndarray, which: np.ndarray, size: tuple[int, int]
    ) -> torch.Tensor:
        pixels, rows, owner = self._data.pixels, opened.indices, self._resident
        if owner is None and self.backend.device.type == "cuda":
            owner, rows = self.backend.upload(pixels[rows]), np.arange(len(rows))
        start = pixels.ctypes.data if owner is None else owner.data_ptr()
        addresses = start + rows[which] * pixels[0].nbytes
        images = Images(addresses, opened.sizes.take(which, axis=0), pixels.shape[3], owner)
        with self.stopwatch("decode"):
            return gather(self.backend, images, windows, size)


class FileSource(Source):
    def __init__(
        self,
        backend: Backend,
        data: BaseDataset,
        store: ImageStore | None,
        settings: Decoder,
        batch_size: int,
        threads: int,
    ) -> None:
        super().__init__(backend)
        self._data, self._store = data, store
        self._dali_resizes = settings.resize == "dali" and store is None
        self._reader = Reader(batch_size, threads)
        self._decoding = Decoding(self._reader, settings, batch_size, threads, backend.device)

    def open(self, indices: np.ndarray) -> Opened:
        with self.stopwatch("read"):
            store = self._store
            sizes = store.sizes(indices) if store else np.zeros((len(indices), 2), np.int64)
            cached = sizes[:, 0] > 0
            images, labels = self._data.fetch(indices, ~cached)
            files = None if cached.all() else self._reader.read(indices[~cached], images)
            if files:
                sizes[~cached] = store.settings.shrunk(files.sizes) if store else files.sizes
            return Opened(indices, sizes, labels, files, cached)

    def crop(
        self, opened: Opened, windows: np.ndarray, which: np.ndarray, size: tuple[int, int]
    ) -> torch.Tensor:
        one_each = self._dali_resizes and np.array_equal(which, np.arange(len(opened.sizes)))
        if one_each and opened.files and not _overhangs(windows["box"], opened.sizes).any():
            with self.stopwatch("decode"):
                return self._decoding.windows(opened.files, windows, size)
        images, corners = self.decode(opened, needed_boxes(opened.sizes, windows, which))
        windows = windows.copy()
        windows["box"] -= np.tile(corners[which], 2)
        with self.stopwatch("decode"):
            return gather(self.backend, images[which], windows, size)

    def decode(self, opened: Opened, boxes: np.ndarray) -> tuple[Images, np.ndarray]:
        """Read-only images that hold at least `boxes`, and where their corners lie in the whole."""
        with self.stopwatch("decode"):
            store, corners = self._store, np.zeros_like(opened.sizes)
            images = Images(np.zeros(len(boxes), np.int64), opened.sizes, CHANNELS, None)
            cached = np.asarray(opened.cached)
            if store and cached.any():
                kept, corners[cached] = store.get(opened.indices[cached], boxes[cached])
                images = images.updated(cached, kept)
            if opened.files:
                fresh, corners[~cached] = self._decode(opened.files, boxes[~cached])
                images = images.updated(~cached, fresh)
            return images, corners

    def _decode(self, files: Files, boxes: np.ndarray) -> tuple[Images, np.ndarray]:
        if not (store := self._store):
            return self._decoding.regions(files, boxes), boxes[:, :2]
        sizes = store.settings.shrunk(files.sizes)
        kept, large = store.reserve(files.indices, sizes), (sizes != files.sizes).any(axis=1)
        boxes = np.where((kept | large)[:, None], whole(files.sizes), boxes)
        images = self._decoding.regions(files, boxes)
        if large.any():
            small = Images.empty(self.backend, sizes[large], CHANNELS)
            windows = windows_over(boxes[large, :2], files.sizes[large], small.sizes)
            windows["filter"] = Filter.BICUBIC
            gather_into(self.backend, images[large], windows, small)
            images = images.updated(large, small)
        if kept.any():
            store.put(files.indices[kept], images[kept])
        return images, boxes[:, :2]

    def release(self) -> None:
        self._decoding.in_use.clear()
