"""What a loader needs of a data set."""

import hashlib
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from dali_mix import checks

Encoded = str | bytes
"""An image file's path, or its content."""
UNLABELED = -1


@runtime_checkable
class Dataset(Protocol):
    """Any object with these two methods and a `classes` list of names is a data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[str | os.PathLike[str] | bytes, Any]:
        """An image's path or encoded bytes, and its label. Several threads may call this."""


class BaseDataset(ABC):
    """A data set that serves a whole batch in one call. The built-in ones derive from it."""

    classes: list[str]
    class_to_idx: dict[str, int]
    labels: np.ndarray
    """Class numbers of shape (N,), or float32 rows of shape (N, K)."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        indices = np.array([range(len(self))[index]])
        (image,), (label,) = self.fetch(indices, np.array([True]))
        return image, label if label.ndim else int(label)

    @abstractmethod
    def images(self, indices: np.ndarray) -> Sequence[Any]:
        """The samples' `Encoded` images. Raises `BadSamples` for those it cannot give."""

    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        """int64 (B,) or float32 (B, K)."""
        labels = self.labels[indices]
        return labels.astype(np.int64 if labels.ndim == 1 else np.float32, copy=False)

    def fetch(self, indices: np.ndarray, wanted: np.ndarray) -> tuple[Sequence[Any], np.ndarray]:
        """The images of the `wanted` samples (the others are cached), and the labels of all."""
        return self.images(indices[wanted]), self.labels_of(indices)

    def describe(self, index: int) -> str:
        """Where a user finds the sample."""
        return f"sample {index}"

    def identity(self) -> Sequence[Any]:
        """Buffers that tell this data set from another, wherever its folder lies."""
        return [np.ascontiguousarray(self.labels)]

    @cached_property
    def fingerprint(self) -> str:
        sums = [len(self), *map(zlib.crc32, self.identity())]
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]

    def set_classes(self, classes: Sequence[str] | Mapping[str, int]) -> None:
        """From names in order, or from a `class_to_idx` whose numbers may repeat or have gaps."""
        if not isinstance(classes, Mapping):
            self.classes = list(classes)
            self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
            return
        self.class_to_idx = {
            name: checks.integer(f"class_to_idx[{name!r}]", number, 0, 2**24)
            for name, number in classes.items()
        }
        names = {number: name for name, number in reversed(self.class_to_idx.items())}
        self.classes = [names.get(n, str(n)) for n in range(max(names, default=-1) + 1)]
