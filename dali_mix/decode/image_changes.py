"""Notices that a user's data set gives another image for a sample than it did before.

Its label, boxes or mask may have moved with it, so the cached image must not be served with them.
"""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from dali_mix.core.hashing import hash64
from dali_mix.core.samples import Samples
from dali_mix.data.base import BaseDataset
from dali_mix.data.deep import DeepImage
from dali_mix.data.encoded import Loadable

_log = logging.getLogger("dali_mix")


def _key(image: Loadable) -> int:
    """0 for an image that could not be read."""
    if isinstance(image, OSError):
        return 0
    if isinstance(image, str):
        return hash64(image.encode("utf-8", "surrogatepass"))
    if isinstance(image, bytes):
        return hash64(image)
    pixels = image.image.values if isinstance(image.image, DeepImage) else image.image
    return hash64(pixels.tobytes(), hash64(repr((image.size, image.turn)).encode()))


class ImageChanges:
    """Stands in for `fetch` of a data set that `wraps_user_data`.

    Whenever a target is read, the image of that same read is compared with the sample's first. So
    any target of a sample that has not `changed` belongs to its cached image.
    """

    def __init__(self, data: BaseDataset) -> None:
        self._data, self._lock = data, threading.Lock()
        self._keys = np.zeros(len(data), np.uint64)
        self._compared = np.zeros(len(data), bool)
        self.changed = np.zeros(len(data), bool)
        self._warned = False

    def forget(self) -> None:
        """The program has changed the data set, so each image is compared once more."""
        self._compared = np.zeros_like(self._compared)

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str] = ()) -> Samples:
        data, compared = self._data, self._compared
        read = wanted | ~compared[indices] | (data.reads_rows or data.has_class_masks)
        samples = data.fetch(indices, read, fields)
        if not read.any():
            return samples
        self._compare(indices[read], np.array(list(map(_key, samples.images)), np.uint64))
        compared[indices[read]] = True
        return replace(samples, images=list(compress(samples.images, wanted[read])))

    def _compare(self, indices: np.ndarray, keys: np.ndarray) -> None:
        with self._lock:
            new = self._keys[indices] == 0
            self._keys[indices[new]] = keys[new]
            changed = indices[self._keys[indices] != keys]
            self.changed[changed] = True
            if len(changed) and not self._warned:
                self._warned = True
                _log.warning(
                    "The data set gave another image for sample %d than before, so the cache does "
                    "not serve such samples. Leave random transforms to the loader; after "
                    "replacing the data, call loader.close() to fill the cache anew.",
                    changed[0],
                )
