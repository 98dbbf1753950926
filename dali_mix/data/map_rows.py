"""Reads the rows of a user's map-style data set, many at once where they wait."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from dali_mix.data.encoded import Loadable, as_encoded, bytes_held
from dali_mix.data.fields import plain
from dali_mix.data.parallel import read_each, scan
from dali_mix.data.rows import RowLayout, Wanted
from dali_mix.data.urls import public_name, without_secrets
from dali_mix.errors import BadSamples, reason_for

_ROWS_IN_A_SCANNED_BATCH = 64


def check_map_style(data: Any) -> None:
    kind = type(data).__name__
    if isinstance(data, Mapping) and 0 not in data:
        raise ValueError(f"expected one data set, got a {kind}; pick one of {list(data)[:5]}")
    if isinstance(data, np.ndarray | torch.Tensor):
        raise ValueError(f"expected a data set, got a {kind}; use dm.ImageArray(images, labels)")
    if hasattr(data, "iloc"):
        raise ValueError(f"expected a data set, got a {kind}; use dm.ImageList(paths, labels)")
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not indexed or isinstance(data, torch.utils.data.IterableDataset | str | bytes):
        raise ValueError(
            f"expected a folder, or a data set with __len__ and __getitem__, got {kind}"
        )
    if not len(data):
        raise ValueError(f"expected a data set with samples, got an empty {kind}")


def _reads_batches(data: object) -> bool:
    """A subclass that overrides only `__getitem__` must be asked through it."""
    for kind in type(data).__mro__:
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            return callable(vars(kind).get("__getitems__"))
    return False


class _Bad(NamedTuple):
    reason: str


def each_sample(
    indices: Sequence[int],
    items: Sequence[Any],
    read: Callable[[Any], Any],
    kind: Hashable = "samples",
    size: Callable[[Any], int] = bytes_held,
) -> list[Any]:
    """As `read_each`. An OSError marks a sample as bad, and any other is a fault in the code."""

    def attempt(place: int) -> Any:
        try:
            return read(items[place])
        except OSError as error:
            reason = reason_for(error, f"sample {indices[place]}")
            reason += f": {error.filename!r}" if error.filename else ""
            return _Bad(without_secrets(reason))
        except Exception as error:
            error.add_note(f"in sample {indices[place]} of the data set")
            raise

    def held(result: Any) -> int:
        return 0 if isinstance(result, _Bad) else size(result)

    results = read_each(attempt, range(len(indices)), kind, held)
    if _Bad in map(type, results):
        pairs = zip(indices, results, strict=True)
        raise BadSamples({index: each.reason for index, each in pairs if isinstance(each, _Bad)})
    return results


class MapRows:
    """Rows through `__getitem__` or `__getitems__`. `ArrowColumns` gives images in the same way."""

    def __init__(self, data: Any, wanted: Wanted) -> None:
        self._data, self._wanted, self._reads_batches = data, wanted, _reads_batches(data)
        self.layout: RowLayout | None = None

    def images(self, indices: list[int]) -> list[Loadable]:
        return [image for _, image in self.read(indices, [True] * len(indices))]

    def names(self, indices: list[int]) -> list[Any]:
        return [self.image_in(row) for row, _ in self.read(indices, [False] * len(indices))]

    def image_at(self, index: int) -> Any:
        return self.image_in(self.row(index))

    def row(self, index: int) -> Any:
        return self._checked(self._data[index])

    def _batch(self, indices: list[int]) -> list[Any] | None:
        """The rows from `__getitems__`, or None if they must be read one by one."""
        if not self._reads_batches or not indices:
            return None
        try:
            (rows,) = read_each(self._data.__getitems__, [list(indices)], (id(self), "batches"))
        except OSError as error:  # alone, each bad sample names itself
            reason_for(error, f"the batch with sample {indices[0]}")
            return None
        if isinstance(rows, list) and len(rows) == len(indices):
            return rows
        self._reads_batches = False  # it collates, for a DataLoader's own collate_fn
        return None

    def read(self, indices: list[int], wanted: Sequence[bool]) -> list[tuple[Any, Any]]:
        """Each sample's row and, if it is wanted, its `Loadable` image."""
        batch = self._batch(indices)

        def read(place: int) -> tuple[Any, Any]:
            row = self._checked(self._data[indices[place]] if batch is None else batch[place])
            return row, as_encoded(self.image_in(row)) if wanted[place] else None

        return each_sample(
            indices, range(len(indices)), read, id(self), lambda pair: bytes_held(pair[1])
        )

    def _checked(self, row: Any) -> Any:
        """A dict or a tuple. The first one that is read settles the layout."""
        if not isinstance(row, Mapping | tuple | list):
            if self._wanted.labeled:
                shown = public_name(row) if isinstance(row, str) else row
                raise ValueError(
                    f"expected each sample to be (image, label) or a dict, got {shown!r:.80}; "
                    f"for images alone, use dm.MapDataset(data, labeled=False)"
                )
            row = (row,)
        columns = row.keys() if isinstance(row, Mapping) else range(len(row))
        if self.layout is None:
            self.layout = RowLayout(columns, self._wanted)
        self.layout.check(columns)
        return row

    def readable(
        self,
        indices: Sequence[int],
        keep: Callable[[int, Any], Any] = lambda index, row: row,
        what: str = "Reading samples",
    ) -> Iterator[tuple[int, Any]]:
        """What to `keep` of each row. The loader names or skips the others in their turn."""

        def read(some: Sequence[int]) -> list[Any]:
            batch, kept = self._batch(list(some)) if len(some) > 1 else None, []
            for place, index in enumerate(some):
                try:
                    row = self._checked(self._data[index] if batch is None else batch[place])
                    kept.append(keep(index, row))
                except OSError as error:
                    reason_for(error, f"sample {index}")
                    kept.append(error)
            return kept

        size = _ROWS_IN_A_SCANNED_BATCH if self._reads_batches else 1
        starts = range(0, len(indices), size)
        parts = scan(read, (indices[start : start + size] for start in starts), what, len(starts))
        failure, found = None, False
        for index, kept in zip(indices, chain.from_iterable(parts), strict=True):
            if isinstance(kept, OSError):
                failure = kept
            else:
                yield index, kept
                found = True
        if failure and not found:
            raise failure

    def image_in(self, row: Any) -> Any:
        assert self.layout
        return row[self.layout.image]

    def label_in(self, row: Any) -> Any:
        assert self.layout
        return plain(row[self.layout.label])
