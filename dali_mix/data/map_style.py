"""The labels, values and fields of any data set with `__len__` and `__getitem__`."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from dali_mix.core.fingerprint import Probe
from dali_mix.core.samples import Field, Samples
from dali_mix.data.base import BaseDataset, check_regression
from dali_mix.data.classes import UNLABELED, Classes
from dali_mix.data.encoded import Loadable, as_encoded
from dali_mix.data.encoding import LabelEncoder, are_rows, encode_labels, expand_labels, has_lists
from dali_mix.data.fields import (
    FieldColumn,
    FieldTypes,
    Where,
    as_column,
    as_values,
    field_sources,
    in_type,
    type_of,
)
from dali_mix.data.hugging_face import ArrowColumns, is_hugging_face
from dali_mix.data.map_rows import MapRows, check_map_style
from dali_mix.data.paths import start_of
from dali_mix.data.rows import Column, Wanted, gather_values
from dali_mix.data.urls import public_name

_SAMPLES_FOR_TYPES, _SAMPLES_FOR_LABEL_FORM = 32, 256


def own_classes(data: object) -> Classes | None:
    names, numbers = getattr(data, "classes", None), getattr(data, "class_to_idx", None)
    names = names if hasattr(names, "__len__") else None  # not a count or a method
    if isinstance(numbers, Mapping) and numbers and (names is None or len(names) == len(numbers)):
        return numbers
    return names if names is not None and len(names) else None


def _cells(rows: Sequence[Any], column: Column) -> list[Any]:
    return [row[column] for row in rows]


def _in_sample(indices: Sequence[int]) -> Where:
    return lambda place: f"in sample {indices[place]}"


def _path_of(index: int, image: Any) -> str:
    image = image.get("path") if isinstance(image, Mapping) else image
    is_path = isinstance(image, str | os.PathLike)
    return public_name(os.fsdecode(image)) if is_path else f"sample {index}"


class MapDataset(BaseDataset):
    """A map-style data set whose rows are tuples or dicts, such as one from Hugging Face.

    A loader wraps such data sets by itself. Use this class to name their columns or classes, or
    to `split` them.

    A Hugging Face `Dataset` is read from Arrow a batch at a time, and decodes nothing itself. A
    `ClassLabel` gives the class names. Columns are found by their name first, and then by their
    type. One with a transform is refused.

    Args:
        data: its images are paths or encoded bytes. PIL images, arrays and tensors work too, at
            the speed of the data set's own decoding.
        image, label: the keys or positions in a row. By default they are 0 and 1 in a pair,
            and found by their name or type in a dict. A longer tuple needs `label`.
        classes: names in order, or a dict from names to numbers. By default they are the data
            set's own; if it has none, every sample is read once to find them.
        labeled: with False, every label is -1.
        values: the key or position of regression targets, or a list of several.
        fields: keys, or a dict from the fields' names to keys or positions.
        field_types: as for `ImageList`. By default 32 samples decide a field's type, or all
            of them in a list or a Hugging Face data set.
    """

    def __init__(
        self,
        data: Any,
        classes: Classes | None = None,
        *,
        image: Column | None = None,
        label: Column | None = None,
        labeled: bool = True,
        values: Column | Sequence[Column] | None = None,
        fields: Sequence[str] | Mapping[str, Column] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        check_map_style(data)
        if values is not None:
            check_regression(label, classes, labeled)
        self._data, self._count, self._stated_types = data, len(data), dict(field_types or {})
        self._wanted = Wanted(image, label, labeled, values, field_sources(fields, field_types))
        self._rows = MapRows(data, self._wanted)
        self._types: dict[str, np.dtype] = {}
        self.fields: dict[str, FieldColumn] = {}
        self._arrow = ArrowColumns(data, self._wanted) if is_hugging_face(data) else None
        self.wraps_user_data = not self._arrow
        if self._arrow:
            self._hold_columns(self._arrow, classes)
            return
        if values is not None or self._wanted.fields:
            indices, rows = self._rows_for_types()  # which also settles the layout
            self.value_shape = None if values is None else self._targets(indices, rows).shape[1:]
        layout = self._rows.layout
        unlabeled = not labeled or (layout is not None and layout.label is None)
        self.holds_labels = unlabeled and values is None
        if self.regression:
            classes = []
        elif unlabeled:
            self.labels, classes = encode_labels(None, len(data), None)
        elif classes is None and (classes := own_classes(data)) is None:
            self.labels, classes = self._read_labels(None)
        self.set_classes(classes)

    def _hold_columns(self, arrow: ArrowColumns, classes: Classes | None) -> None:
        if (values := self._wanted.values) is None:
            self.labels, classes = arrow.labels(classes)
            self.set_classes(classes)
        else:
            self.set_targets(len(self), None, None, gather_values(values, arrow.column))

    def _rows_for_types(self) -> tuple[Sequence[int], Sequence[Any]]:
        in_memory = isinstance(self._data, list | tuple)
        some = range(len(self)) if in_memory else self.probe_indices(_SAMPLES_FOR_TYPES)
        indices, rows = zip(*self._rows.readable(some), strict=True)
        return indices, rows

    @property
    def field_names(self) -> list[str]:
        return ["index", "path", *self._wanted.fields]

    def check_fields(self, names: Collection[str]) -> None:
        """Settles each field's type once and for all, so that no batch differs from another."""
        super().check_fields(names)
        keys = {
            n: key for n, key in self._wanted.fields.items() if n in names and n not in self._types
        }
        indices, rows = self._rows_for_types() if keys and not self._arrow else ((), ())
        for name, key in keys.items():
            kind = self._stated_types.get(name)
            if self._arrow:
                column = self.fields[name] = as_column(
                    name, self._arrow.column(key), len(self), kind
                )
            else:
                column = as_column(name, _cells(rows, key), len(rows), kind, _in_sample(indices))
            self._types[name] = type_of(column)

    def field_type(self, name: str) -> np.dtype:
        return self._types[name]

    def __len__(self) -> int:
        return self._count

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        return layout.notes if (layout := self._source.layout) else []

    @property
    def _source(self) -> ArrowColumns | MapRows:
        return self._arrow or self._rows

    @property
    def reads_rows(self) -> bool:  # type: ignore[override]
        in_memory = self._arrow or type(self._data) in (list, tuple)
        return not in_memory and bool(not self.holds_labels or self._wanted.fields)

    def changeable_parts(self) -> Mapping[str, object]:
        return super().changeable_parts() if self._arrow else {"data": self._data}

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        return self._read_labels(self.class_to_idx)[0]

    def _read_labels(self, classes: Classes | None) -> tuple[np.ndarray, Classes]:
        def label_of(index: int, row: Any) -> Any:
            return self._targets([index], [row])[0] if self.regression else self._rows.label_in(row)

        indices, labels = [], []
        hint = "Reading every label (a `classes` list saves this)"
        for index, label in self._rows.readable(range(len(self)), label_of, hint):
            indices.append(index)
            labels.append(label)
        if self.regression:
            found, classes = np.array(labels), []
        else:
            found, classes = encode_labels(labels, len(labels), classes, where=_in_sample(indices))
        padded = np.full((len(self), *found.shape[1:]), -(found.dtype.kind != "f"), found.dtype)
        padded[indices] = found
        return padded, classes

    @cached_property
    def _lists_are_rows(self) -> bool:
        """One label may not tell: with two classes, [0, 1] is the second one, or both."""
        count = _SAMPLES_FOR_LABEL_FORM if len(self.classes) <= 2 else _SAMPLES_FOR_TYPES
        rows = self._rows.readable(self.probe_indices(count))
        return are_rows([self._rows.label_in(row) for _, row in rows], len(self.classes))

    def _targets(self, indices: Sequence[int], rows: Sequence[Any]) -> np.ndarray:
        where = _in_sample(indices)
        if self._wanted.values is not None:
            entries = gather_values(self._wanted.values, partial(_cells, rows))
            values = as_values(entries, len(rows), where)
            if self.value_shape not in (None, values.shape[1:]):
                raise ValueError(
                    f"expected values of shape {self.value_shape} in every sample, "
                    f"got {values.shape[1:]} {where(0)}"
                )
            return values
        if self.holds_labels or not self.classes:
            return np.full(len(rows), UNLABELED)
        labels = list(map(self._rows.label_in, rows))
        if (several := has_lists(labels)) and not all(has_lists([label]) for label in labels):
            raise ValueError("expected one class in every sample or a list in every one, got both")
        encoder = LabelEncoder(self.class_to_idx, len(self.classes), where)
        encoded, _ = encoder.encode(labels, several and self._lists_are_rows)
        return expand_labels(encoded, len(self.classes))

    def _fields(
        self, indices: list[int], rows: list[Any], names: Sequence[str]
    ) -> dict[str, Field]:
        fields: dict[str, Field] = {}
        for name in names:
            if name == "index":
                fields[name] = np.array(indices, np.int64)
            elif name == "path":
                fields[name] = list(map(_path_of, indices, map(self._rows.image_in, rows)))
            else:
                entries, kind = _cells(rows, self._wanted.fields[name]), self._types[name]
                stated = name in self._stated_types
                fields[name] = in_type(name, entries, kind, stated, _in_sample(indices))
        return fields

    def fields_of(self, indices: np.ndarray, names: Sequence[str]) -> dict[str, Field]:
        if self._arrow or set(names) <= {"index"}:
            return super().fields_of(indices, names)
        return dict(self.fetch(indices, np.zeros(len(indices), bool), names).fields)

    def paths_of(self, indices: np.ndarray) -> list[str]:
        numbers = indices.tolist()
        return list(map(_path_of, numbers, self._source.names(numbers)))

    def images(self, indices: np.ndarray) -> list[Loadable]:
        return self._source.images(indices.tolist())

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str] = ()) -> Samples:
        if self._arrow or (self.holds_labels and not fields):
            return super().fetch(indices, wanted, fields)
        self.check_fields(fields)
        pairs = self._rows.read(numbers := indices.tolist(), wanted.tolist())
        rows, images = [row for row, _ in pairs], [each for _, each in pairs if each is not None]
        labels = self._targets(numbers, rows)
        return Samples(indices, images, labels, self._fields(numbers, rows, fields))

    @property
    def origin(self) -> str:
        return type(self._data).__name__  # its module differs where its file is the script

    def describe(self, index: int) -> str:
        try:
            image = self._source.image_at(index)
        except OSError:
            image = None
        if isinstance(image, Mapping) and image.get("bytes") is not None and image.get("path"):
            return f"sample {index} ({public_name(image['path'])})"
        return _path_of(index, image)

    def identity(self) -> Sequence[Any]:
        parts = list(super().identity()) if self.holds_labels else []
        for index in self.probe_indices():
            parts.append(seen := Probe())
            try:
                row = None if self._arrow else self._rows.row(index)
                image = self._arrow.image_at(index) if self._arrow else self._rows.image_in(row)
                # Decoded pixels may have passed through a random transform.
                if isinstance(image, str | bytes | bytearray | memoryview | os.PathLike | Mapping):
                    encoded = as_encoded(image)
                    seen.append(start_of(encoded) if isinstance(encoded, str) else encoded)
            except OSError:
                continue
            if (self.classes or self.regression) and not self.holds_labels:
                seen.append(self._targets([index], [row]))
        return parts
