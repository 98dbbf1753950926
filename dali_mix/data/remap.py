"""Renumbers one data set's labels to match the classes of another."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from dali_mix.data.base import BaseDataset
from dali_mix.data.classes import UNLABELED
from dali_mix.data.encoding import class_count, unknown_class

_UNKNOWN = -2


class Renumbering:
    """Turns labels that are places in `names` into the numbers of `class_to_idx`.

    Names are matched by name, and one that is unknown is an error only where a label uses it.
    `numbered` labels are bare numbers, which stay as they are.
    """

    def __init__(
        self, names: Sequence[str], class_to_idx: Mapping[str, int], numbered: bool = False
    ) -> None:
        self._names, self._known, self._numbered = names, class_to_idx, numbered
        self._count = class_count(class_to_idx) or 0
        if numbered:
            if name := misleading_name(class_to_idx):
                raise ValueError(
                    f"expected labels that say which class they mean, got bare numbers, while "
                    f"the class named {name!r} has the number {class_to_idx[name]}. Give the data "
                    f"set classes=train.classes: strings are then names, and integers are numbers."
                )
            numbers = [n if n < self._count else _UNKNOWN for n in range(len(names))]
        else:
            numbers = [class_to_idx.get(name, _UNKNOWN) for name in names]
        self._numbers = np.array([*numbers, UNLABELED], np.int32)  # -1 picks the last

    def __call__(self, labels: np.ndarray) -> np.ndarray:
        if labels.dtype.kind != "f":
            renumbered = self._numbers[labels]
            self._refuse(labels[renumbered == _UNKNOWN])
            return np.asarray(renumbered)
        numbers = self._numbers[:-1]
        if self._numbered and len(numbers) != self._count:
            raise ValueError(
                f"expected label rows of {self._count} values, got rows of {len(numbers)}"
            )
        self._refuse(np.flatnonzero(labels.any(axis=0) & (numbers == _UNKNOWN)))
        rows = np.zeros((len(labels), self._count), np.float32)
        for old in np.flatnonzero(numbers != _UNKNOWN):
            rows[:, numbers[old]] += labels[:, old]
        # Classes that merge into one must not count twice in a multi-label row.
        return np.asarray(np.minimum(rows, labels.max(initial=1), out=rows))

    def _refuse(self, unknown: np.ndarray) -> None:
        if len(unknown) and self._numbered:
            raise ValueError(f"expected labels from 0 to {self._count - 1}, got {unknown[0]}")
        if len(unknown):
            raise unknown_class(self._names[unknown[0]], self._known)


def misleading_name(class_to_idx: Mapping[str, int]) -> str | None:
    """Where all classes are named by numbers, a name that is not its class's number."""
    if not all(name.isdecimal() for name in class_to_idx):
        return None
    return next((name for name, number in class_to_idx.items() if int(name) != number), None)


def relabeled[AnyDataset: BaseDataset](
    data: AnyDataset, class_to_idx: Mapping[str, int]
) -> AnyDataset:
    """A copy that shares the images of a data set that holds its labels."""
    other = copy.copy(data)
    vars(other).pop("fingerprint", None)
    other.set_classes(class_to_idx)
    other.labels = Renumbering(data.classes, other.class_to_idx, data.numbered)(data.labels)
    return other
