"""Keeps the labels and fields that come with a user's images, so that cached rows stay unread."""

import threading
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from dali_mix.core.samples import Fetch, Field, Samples

_MAX_BYTES, _BYTES_OF_AN_ENTRY = 512 << 20, 200
"""Past this, as with wide soft labels for millions of images, further rows are read each time."""


def _size(column: Field) -> int:
    own = column.nbytes if isinstance(column, np.ndarray) else sum(map(len, column))
    return own + _BYTES_OF_AN_ENTRY * len(column)


class KnownTargets:
    """Stands in for `fetch` of a data set that `reads_rows`, always with the same fields."""

    def __init__(self, read: Fetch) -> None:
        self._read, self._lock = read, threading.Lock()
        self.forget()

    def forget(self) -> None:
        self._rows: dict[int, tuple[Any, ...]] = {}
        self._bytes = 0

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str]) -> Samples:
        known, numbers = self._rows, indices.tolist()
        rows: list[Any] = list(map(known.get, numbers))
        unread = wanted | np.array([row is None for row in rows], bool)
        images: Sequence[Any] = []
        if unread.any():
            samples = self._read(indices[unread], wanted[unread], fields)
            columns = [samples.labels, *(samples.fields[name] for name in fields)]
            images, read = samples.images, list(zip(*columns, strict=True))
            with self._lock:
                if self._bytes < _MAX_BYTES:
                    before = len(known)
                    known.update(zip(compress(numbers, unread), read, strict=True))
                    self._bytes += sum(map(_size, columns)) * (len(known) - before) // len(read)
            if unread.all():
                return samples
            for place, row in zip(np.flatnonzero(unread).tolist(), read, strict=True):
                rows[place] = row
        if len({np.shape(row[0]) for row in rows}) > 1:  # joined sets with unlike labels
            return self._read(indices, wanted, fields)
        labels, *entries = zip(*rows, strict=True)
        joined = [list(each) if isinstance(each[0], str) else np.array(each) for each in entries]
        return Samples(indices, images, np.array(labels), dict(zip(fields, joined, strict=True)))
