"""Keeps class masks as runs beside the image cache, so that later epochs decode no mask."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_mix.core.ragged import equal_runs
from dali_mix.core.samples import Fetch, Samples
from dali_mix.data.base import BaseDataset

MAX_BYTES, _BYTES_OF_AN_ENTRY = 1 << 30, 400
"""Past this, further masks are read each time."""


class _Runs(NamedTuple):
    values: np.ndarray
    lengths: np.ndarray
    shape: tuple[int, ...]
    version: int
    """A hash of its file's, from before it was read."""

    @classmethod
    def of(cls, mask: np.ndarray, version: int) -> "_Runs":
        values, lengths = equal_runs(mask)
        lengths = lengths.astype(np.min_scalar_type(lengths.max()))
        return cls(values, lengths, mask.shape, version)

    def mask(self) -> np.ndarray:
        return self.values.repeat(self.lengths.astype(np.intp)).reshape(self.shape)


class KnownMasks:
    """Stands in for `fetch` of a data set that `has_class_masks`."""

    def __init__(self, data: BaseDataset, read: Fetch, checks_files: bool) -> None:
        """With `checks_files`, a mask whose file has changed is read again."""
        self._data, self._read, self._checks_files = data, read, checks_files
        self._lock = threading.Lock()
        self.forget()

    def forget(self) -> None:
        self._runs: dict[int, _Runs] = {}
        self._bytes = 0

    def _keep(self, index: int, mask: np.ndarray, version: int) -> None:
        runs = _Runs.of(mask, version)
        with self._lock:
            self._bytes += runs.values.nbytes + runs.lengths.nbytes + _BYTES_OF_AN_ENTRY
            self._runs[index] = runs

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str]) -> Samples:
        data, known = self._data, list(map(self._runs.get, indices.tolist()))
        versions = [0] * len(indices)
        if self._checks_files:
            versions = list(map(hash, data.mask_versions(indices)))
            pairs = zip(known, versions, strict=True)
            known = [runs if runs and runs.version == now else None for runs, now in pairs]
        masks: list[Any] = [runs.mask() if runs else None for runs in known]
        unread = wanted | np.array([runs is None for runs in known], bool)
        images: Sequence[Any] = []
        if unread.any():
            samples = self._read(indices[unread], wanted[unread], ())
            images = samples.images
            for place, mask in zip(np.flatnonzero(unread), samples.masks or (), strict=True):
                masks[place] = mask
                if known[place] is None and self._bytes < MAX_BYTES:
                    self._keep(int(indices[place]), mask, versions[place])
        labels, sizes = data.labels_of(indices), np.array([mask.shape for mask in masks])
        columns = data.fields_of(indices, fields)
        return Samples(indices, images, labels, columns, stated_sizes=sizes, masks=masks)
