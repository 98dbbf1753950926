"""Reads what shards say of their samples: counts, labels and fields, a shard at a time."""

import os
from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dali_mix.core import checks
from dali_mix.core.files import write_atomically
from dali_mix.core.shard_layout import ShardLayout
from dali_mix.data.base import BaseDataset
from dali_mix.data.classes import UNLABELED, Classes, number_classes
from dali_mix.data.fields import (
    TEXT,
    FieldColumn,
    FieldTypes,
    Texts,
    Where,
    as_column,
    as_values,
    in_type,
    stated_type,
    type_of,
)
from dali_mix.data.paths import FilePath
from dali_mix.data.rows import Wanted, as_list, gather_values
from dali_mix.data.shard_counts import LabelSurvey, ShardCounts, Survey
from dali_mix.data.shard_files import ShardFiles
from dali_mix.data.shard_patterns import INDEX_FILE
from dali_mix.data.urls import is_http
from dali_mix.errors import NoLabelsError

DEFAULT_WINDOW = 16


class Contents(NamedTuple):
    """A shard's samples, as its format gives them."""

    names: Sequence[str]
    offsets: Sequence[int] | np.ndarray
    lengths: Sequence[int] | np.ndarray
    labels: list[Any]
    about_labels: LabelSurvey
    columns: list[Any]
    """For each source that was asked for, every sample's entry."""


class Table(NamedTuple):
    """A shard's samples, ready for batches."""

    shard: str
    names: Texts
    spans: np.ndarray
    """Each image's offset and length."""
    labels: np.ndarray
    fields: dict[str, FieldColumn]


def check_writable_beside(shards: Sequence[str]) -> None:
    if any(map(is_http, shards)):
        raise ValueError(
            f"expected shards beside which a file can be written, got HTTP URLs; write it with "
            f"--output {INDEX_FILE}, and upload that"
        )


class ShardTables(BaseDataset):
    """The part of a data set of shards that depends on their format, and its checks."""

    holds_labels = False
    _image_source: object
    """The arguments that say which image a shard's row has."""

    def _start(
        self,
        files: ShardFiles,
        wanted: Wanted,
        classes: Classes | None,
        field_types: FieldTypes | None,
        window: int | None,
    ) -> None:
        """The constructor's shared part. It needs the subclass's own attributes."""
        window = DEFAULT_WINDOW if window is None else checks.integer("window", window, 1, 4096)
        self._files, self._wanted, self._given_classes = files, wanted, classes
        self._stated = {name: stated_type(name, kind) for name, kind in (field_types or {}).items()}
        self._field_types: dict[str, np.dtype] = {}
        self._label_dimensions: set[int] = set()
        self._labeled = wanted.labeled and wanted.values is None
        found = self._count()
        self._stated_sizes, self._origins, self._survey = found.sizes, found.origins, found.labels
        self.notes = [*self.notes, *files.notes, *found.notes]
        counts = np.array([found.counts[shard] for shard in range(len(files))], np.int64)
        self._layout, self._size = ShardLayout(counts, window), int(counts.sum())
        if not self._size:
            raise ValueError(f"expected shards with images, got none in {files.shown(0)}")
        self.shards = list(map(files.shown, range(len(files))))
        self._settle_targets()

    @abstractmethod
    def _counter(self) -> ShardCounts: ...

    @abstractmethod
    def _survey_shard(self, shard: int) -> Survey: ...

    @abstractmethod
    def _contents(self, shard: int, sources: Sequence[Any]) -> Contents: ...

    @abstractmethod
    def _open_images(self, shard: int) -> int:
        """A descriptor of the file that the contents' offsets refer to."""

    @abstractmethod
    def _encode_labels(
        self, labels: list[Any], about: LabelSurvey, where: Where
    ) -> tuple[np.ndarray, Classes]: ...

    def _entries(
        self, what: str, source: Any, entries: Any, kind: np.dtype | None, where: Where
    ) -> Any:
        """A column of values or of a field, with text turned into numbers where that is meant."""
        return entries

    def _count(self) -> ShardCounts:
        found = self._counter()
        needs_labels = self._labeled and self._given_classes is None
        found.read_indexes(needs_labels)
        if needs_labels and self._wanted.fields and not found.counts:
            # With captions, say, one shard shows that there are no classes to look for.
            found.survey_the_rest(self._survey_shard, limit=1)
            if found.labels.missing:
                found.read_indexes(needs_labels := False)
        if not needs_labels:
            found.read_published()
        found.survey_the_rest(self._survey_shard)
        return found

    def write_index(self, output: FilePath | None = None) -> list[str]:
        """Writes the counts and classes beside the shards, or to `output`. Gives the places."""
        if output is None:
            check_writable_beside(self.shards)
        found = self._counter()
        found.survey_the_rest(self._survey_shard)
        indexes = list(found.index_files())
        if output is None:
            return [self._files.write_beside(shard, INDEX_FILE, text) for shard, text in indexes]
        if len(indexes) > 1:
            raise ValueError(f"expected shards in one folder for one file, got {len(indexes)}")
        write_atomically(output, indexes[0][1])
        return [os.fspath(output)]

    def _settle_targets(self) -> None:
        survey, classes = self._survey, self._given_classes
        # Images with captions, say, need no labels. But either all samples have one, or none.
        if survey.missing and (survey.examples or classes is not None or not self._wanted.fields):
            raise (ValueError if survey.examples else NoLabelsError)(survey.missing)
        if self._labeled and (survey.examples or survey.names):
            classes = self._encode_labels(survey.examples, survey, lambda _: "in the shards")[1]
        self.set_classes(classes if self._labeled and classes else [])
        if self._wanted.values is not None:
            self.value_shape = self._read_table(self._first_shard, []).labels.shape[1:]

    @property
    def _first_shard(self) -> int:
        return int(self._layout.counts.nonzero()[0][0])

    def __len__(self) -> int:
        return self._size

    def _checked_contents(self, shard: int, sources: Sequence[Any]) -> Contents:
        size = self._files.size(shard)
        if (stated := self._stated_sizes.get(shard, size)) != size:
            raise self._outdated(shard, f"{stated:,} bytes", f"{size:,}")
        contents = self._contents(shard, sources)
        if len(contents.names) != (count := self._layout.counts[shard]):
            raise self._outdated(shard, f"{count:,} samples", f"{len(contents.names):,}")
        return contents

    def _outdated(self, shard: int, expected: str, got: str) -> ValueError:
        return ValueError(
            f"expected {expected} in {self._files.shown(shard)}, as "
            f"{self._origins.get(shard, 'the data set')} says, got {got}. If the shard has "
            f"changed, `dali-mix index` writes a new {INDEX_FILE}"
        )

    def _read_table(self, shard: int, names: Sequence[str]) -> Table:
        values, sources = self._wanted.values, self._wanted.fields
        asked = [*as_list(values), *(sources[name] for name in names)]
        contents = self._checked_contents(shard, asked)
        columns, count = dict(zip(asked, contents.columns, strict=True)), len(contents.names)

        def where(place: int) -> str:
            return f"for {contents.names[place]} in {self._files.shown(shard)}"

        if values is None:
            labels = self._labels_in(shard, contents, where)
        else:
            numbers = partial(self._entries, "values", kind=np.dtype(float), where=where)
            labels = as_values(
                gather_values(values, lambda s: numbers(s, columns[s])), count, where
            )
            if self.value_shape not in (None, labels.shape[1:]):
                raise ValueError(
                    f"expected values of shape {self.value_shape} throughout, got "
                    f"{labels.shape[1:]} {where(0)}"
                )
        fields = {name: self._column(name, columns[sources[name]], where) for name in names}
        spans = np.stack([contents.offsets, contents.lengths], axis=1).astype(np.int64)
        return Table(self._files.shown(shard), Texts(contents.names), spans, labels, fields)

    def _labels_in(self, shard: int, contents: Contents, where: Where) -> np.ndarray:
        if not self.classes:
            if contents.labels and self._survey.missing:
                raise ValueError(self._survey.missing)
            return np.full(len(contents.names), UNLABELED, np.int32)
        # With the examples, a shard's labels are read as they would be among all the others.
        examples, about = self._survey.examples, contents.about_labels
        if about.missing:
            raise ValueError(about.missing)
        labels, classes = self._encode_labels(
            [*contents.labels, *examples],
            LabelSurvey(sorted({*about.sources, *self._survey.sources})),
            lambda place: where(place) if place < len(contents.labels) else "in other shards",
        )
        if classes != self.class_to_idx and number_classes(classes) != self.class_to_idx:
            raise self._outdated(shard, f"labels of {len(self.classes):,} classes", "others")
        self._label_dimensions.add(labels.ndim)
        if len(self._label_dimensions) > 1:
            raise ValueError(
                f"expected lists of classes in all shards or in none, got another form {where(0)}; "
                f"`dali-mix index` settles the form"
            )
        return labels[: len(contents.labels)]

    def _column(self, name: str, entries: Any, where: Where) -> FieldColumn:
        stated, kind = self._stated.get(name), self._field_types.get(name)
        entries = self._entries(
            f"the field {name!r}", self._wanted.fields[name], entries, stated, where
        )
        if kind is None or kind == TEXT:
            return as_column(name, entries, len(entries), stated if kind is None else str, where)
        return np.asarray(in_type(name, entries, kind, stated is not None, where))

    @property
    def field_names(self) -> list[str]:
        return ["index", "path", *self._wanted.fields]

    def check_fields(self, names: Collection[str]) -> None:
        """The first shard settles a field's type, so that all ranks agree."""
        BaseDataset.check_fields(self, names)
        if new := [n for n in self._wanted.fields if n in names and n not in self._field_types]:
            fields = self._read_table(self._first_shard, new).fields
            self._field_types = self._field_types | {n: type_of(fields[n]) for n in new}

    def field_type(self, name: str) -> np.dtype:
        return self._field_types[name]
