"""Millions of paths in two flat buffers: no Python object for each, and none to copy on fork."""

import os
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dali_mix.data.base import BaseDataset


class Paths:
    def __init__(self, root: str | os.PathLike[str], names: Iterable[str] = ()) -> None:
        self.root = os.path.join(os.path.abspath(root), "")
        self.text = bytearray()
        self._offsets = array("q", [0])
        self.extend(names)

    def extend(self, names: Iterable[str]) -> None:
        """Add paths that are absolute, or relative to the root."""
        for name in names:
            self.text += name.encode("utf-8", "surrogateescape")
            self._offsets.append(len(self.text))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:
        encoded = self.text[self._offsets[index] : self._offsets[index + 1]]
        name = encoded.decode("utf-8", "surrogateescape")
        return name if name.startswith("/") else self.root + name


class FileDataset(BaseDataset):
    """A data set with one file for each sample."""

    paths: Paths

    def images(self, indices: np.ndarray) -> list[str]:
        return [self.paths[index] for index in indices.tolist()]

    def describe(self, index: int) -> str:
        return self.paths[index]

    def identity(self) -> Sequence[Any]:
        return [self.paths.text, *super().identity()]
