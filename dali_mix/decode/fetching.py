"""Gets a batch's samples from the data set: on a worker, or ahead of the workers if it is slow."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from dali_mix.core import process
from dali_mix.core.samples import Samples
from dali_mix.data.base import BaseDataset
from dali_mix.data.parallel import Readers, Reading
from dali_mix.decode.image_changes import ImageChanges
from dali_mix.decode.image_store import ImageStore
from dali_mix.decode.known_masks import KnownMasks
from dali_mix.decode.known_targets import KnownTargets
from dali_mix.decode.loading import load

MAX_BYTES_AHEAD = 256 << 20


class Supply(ABC):
    """Gives a step's samples."""

    image_changes: ImageChanges | None

    @abstractmethod
    def cached_sizes(self, indices: np.ndarray) -> np.ndarray:
        """Zeros for the images that the cache does not serve."""

    @abstractmethod
    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str]) -> Samples: ...

    def take(self, indices: np.ndarray, fields: Sequence[str]) -> tuple[np.ndarray, Samples]:
        """The `cached_sizes`, and the samples with the other images."""
        while True:
            sizes = self.cached_sizes(indices)
            wanted = sizes[:, 0] == 0
            samples = self.fetch(indices, wanted, fields)
            # Reading a target may have shown that it belongs to another image than the cached one.
            if not (self.image_changes and self.image_changes.changed[indices[~wanted]].any()):
                return sizes, samples


class Fetcher(Supply):
    """All of one loader's threads share it."""

    def __init__(self, data: BaseDataset, store: ImageStore | None) -> None:
        self.data, self.store, self.readers = data, store, Readers()
        self._on_disk = bool(store and store.settings.where == "disk")
        self.image_changes = ImageChanges(data) if store and data.wraps_user_data else None
        self._read = (self.image_changes or data).fetch
        self._known: KnownTargets | KnownMasks | None = None
        if store and data.has_class_masks:
            self._known = KnownMasks(data, self._read, checks_files=self._on_disk)
        elif store and data.reads_rows:
            self._known = KnownTargets(self._read)
        self.remembers = bool(self._known or self.image_changes or self._on_disk)
        """Whether it must hear of changes to the data set."""
        self.bytes_ahead = 0
        self._lock = threading.RLock()  # a finalizer may cancel a read at any moment

    def forget(self) -> None:
        """The program has changed the data set, so its samples are read again."""
        for each in filter(None, (self._known, self.image_changes)):
            each.forget()
        if self.store and self._on_disk:
            self.store.recheck_contents()

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str]) -> Samples:
        with process.shared_generators():
            return (self._known.fetch if self._known else self._read)(indices, wanted, fields)

    def cached_sizes(self, indices: np.ndarray) -> np.ndarray:
        if not self.store:
            return np.zeros((len(indices), 2), np.int64)
        sizes = self.store.sizes(indices)
        if self.image_changes:
            sizes[self.image_changes.changed[indices]] = 0
        return sizes


class Read(Reading, Supply):
    """One step's samples, with their files' contents, on their way into memory."""

    counts_bytes = True

    def __init__(self, fetcher: Fetcher, indices: np.ndarray, fields: Sequence[str]) -> None:
        super().__init__(fetcher.readers, threading.Event())
        self.indices, self.fields, self.size = indices, fields, 0
        self.needed = False
        """Whether its step is with the workers. It may then pass the bound on bytes."""
        self.late = False
        """Whether a worker had to wait for it."""
        self.guessed = False
        """Whether it was begun before its epoch."""
        self.done = threading.Event()
        self._fetcher, self._counted, self.image_changes = fetcher, True, fetcher.image_changes
        self._wanted = np.zeros(len(indices), bool)
        self._sizes: np.ndarray | None = None
        self._samples: Samples | None = None
        self._errors: list[BaseException] = []

    def count(self, size: int) -> None:
        with self._fetcher._lock:
            self.size += size
            self._fetcher.bytes_ahead += size * self._counted
        if self._fetcher.bytes_ahead > MAX_BYTES_AHEAD and not self.needed:
            self.cancel()

    def hand_over(self) -> None:
        """Its bytes no longer count against the bound."""
        with self._fetcher._lock:
            self._fetcher.bytes_ahead -= self.size * self._counted
            self._counted, self.needed = False, True

    def cancel(self) -> None:
        self.stop.set()
        self.hand_over()
        self._samples = None

    def run(self) -> None:
        try:
            with self:
                if self.stop.is_set():
                    return
                self._sizes = self._fetcher.cached_sizes(self.indices)
                self._wanted = self._sizes[:, 0] == 0
                samples = self._fetcher.fetch(self.indices, self._wanted, self.fields)
                self._samples = replace(samples, images=load(samples.images))
                if self.stop.is_set():  # cancelled with all its reads under way
                    self._samples = None
        except BaseException as error:
            if not (isinstance(error, CancelledError) and self.stop.is_set()):
                self._errors.append(error)
        finally:
            self.done.set()

    @property
    def failed(self) -> bool:
        images = self._samples.images if self._samples else ()
        return bool(self._errors) or any(isinstance(image, OSError) for image in images)

    def _wait(self) -> None:
        if not self.done.is_set():
            self.late = True
            self.done.wait()
        if self._errors:
            self._sizes = None
            raise self._errors.pop()  # kept, it would be in a cycle with its traceback

    def cached_sizes(self, indices: np.ndarray) -> np.ndarray:
        """The cache may look at each file, so its answer is used again if it is recent."""
        self._wait()
        sizes, self._sizes = self._sizes, None
        return self._fetcher.cached_sizes(indices) if sizes is None or self.guessed else sizes

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str]) -> Samples:
        """The indices may differ from its own, where bad samples have been replaced."""
        self._wait()
        if not (samples := self._samples):
            return self._fetcher.fetch(indices, wanted, fields)
        same = indices is self.indices or np.array_equal(indices, self.indices)
        if same and not (wanted & ~self._wanted).any():
            return replace(samples, images=list(compress(samples.images, wanted[self._wanted])))
        if self._fetcher.data.wraps_user_data:  # a transform may move image and target anew
            return self._fetcher.fetch(indices, wanted, fields)
        held = dict(zip(self.indices[self._wanted].tolist(), samples.images, strict=True))
        missing = wanted & ~np.isin(indices, list(held))
        samples = self._fetcher.fetch(indices, missing, fields)
        held.update(zip(indices[missing].tolist(), load(samples.images), strict=True))
        images: list[Any] = [held[index] for index in indices[wanted].tolist()]
        return replace(samples, images=images)
