"""Samples picked from other data sets: what torch's `Subset` and `ConcatDataset` become."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np

from dali_mix.core.fingerprint import Fingerprint
from dali_mix.core.samples import Field, Samples
from dali_mix.core.shard_layout import ShardLayout
from dali_mix.data.array import ImageArray
from dali_mix.data.base import BaseDataset
from dali_mix.data.classes import Classes, Numbered
from dali_mix.data.encoded import as_encoded
from dali_mix.data.encoding import expand_labels
from dali_mix.data.fields import TEXT, describe_type
from dali_mix.data.prefetch import Prefetcher
from dali_mix.data.remap import Renumbering
from dali_mix.data.versions import Version
from dali_mix.errors import BadSamples


def joint_classes(parts: Sequence[BaseDataset]) -> Classes:
    """The first part's classes, and after them those that only later parts have."""
    named = [part for part in parts if part.classes and not part.numbered]
    if not named:
        count = max(len(part.classes) for part in parts)
        return Numbered(count) if count else []
    joint, count = dict(named[0].class_to_idx), len(named[0].classes)
    for part in named[1:]:
        for name in part.classes:
            if name in part.class_to_idx and name not in joint:  # not a gap in its numbers
                joint[name], count = count, count + 1
    return joint


def _joint_type(name: str, parts: Sequence[BaseDataset]) -> np.dtype:
    """A type that holds each part's entries of a field."""
    kinds = list({part.field_type(name) for part in parts})
    if len({(kind == TEXT, kind.shape) for kind in kinds}) > 1:
        raise ValueError(
            f"expected the field {name!r} to be alike in all joined data sets, "
            f"got {' and '.join(sorted(map(describe_type, kinds)))}"
        )
    common = np.result_type(*(kind.base for kind in kinds))
    return TEXT if kinds[0] == TEXT else np.dtype((common, kinds[0].shape))


def _joint_value_shape(parts: Sequence[BaseDataset]) -> tuple[int, ...] | None:
    shapes = {part.value_shape for part in parts}
    if len(shapes) > 1:
        found = sorted("no values" if s is None else f"values of shape {s}" for s in shapes)
        raise ValueError(f"expected joined data sets with like targets, got {' and '.join(found)}")
    return shapes.pop()


class _Share(NamedTuple):
    """What one part has of some indices."""

    number: int
    places: np.ndarray
    """Among those indices."""
    indices: np.ndarray
    """The part's own."""


def _in_order(shares: Sequence[_Share], blocks: Sequence[Any]) -> Any:
    return in_order([share.places for share in shares], blocks)


def in_order(places: Sequence[np.ndarray], blocks: Sequence[Any]) -> Any:
    """Arrays or lists as one, with each block's items at its `places`."""
    if len(blocks) == 1:
        return blocks[0]
    order = np.argsort(np.concatenate(places))
    if isinstance(blocks[0], np.ndarray):
        return np.concatenate(blocks)[order]
    items = list(chain.from_iterable(blocks))
    return [items[place] for place in order.tolist()]


def _as_files(images: Sequence[Any]) -> Sequence[Any]:
    return list(map(as_encoded, images)) if isinstance(images, np.ndarray) else images


@dataclass(frozen=True)
class _PartsPrefetcher:
    parts: Mapping[int, Prefetcher]
    shares: Callable[[np.ndarray], list[_Share]]

    @property
    def samples_ahead(self) -> int:
        return sum(part.samples_ahead for part in self.parts.values())

    def announce(self, indices: np.ndarray) -> None:
        for number, _, own in self.shares(indices):
            if number in self.parts:
                self.parts[number].announce(own)

    def cancel(self) -> None:
        for part in self.parts.values():
            part.cancel()

    def close(self) -> None:
        for part in self.parts.values():
            part.close()


class Selection(BaseDataset):
    """The samples at `picks` (by default all) of the parts, laid end to end."""

    def __init__(
        self, parts: Sequence[BaseDataset], picks: np.ndarray | None, classes: Classes
    ) -> None:
        self.set_classes(classes)
        self._parts, self._picks = parts, picks
        self._starts = np.cumsum([0, *map(len, parts)])
        self._renumberings = [
            None
            if part.class_to_idx == self.class_to_idx
            else Renumbering(part.classes, self.class_to_idx, part.numbered)
            for part in parts
        ]
        self.value_shape = _joint_value_shape(parts)
        self._types: dict[str, np.dtype] = {}
        self._field_names = [
            name for name in parts[0].field_names if all(name in p.field_names for p in parts)
        ]
        self.notes = list(dict.fromkeys(note for part in parts for note in part.notes))
        if lost := {name for part in parts for name in part.field_names} - set(self._field_names):
            self.notes.append(f"fields that some joined parts lack are left out: {sorted(lost)}")
        self.holds_labels = all(part.holds_labels for part in parts)
        self.has_urls = any(part.has_urls for part in parts)
        self.reads_rows = any(part.reads_rows for part in parts)
        self.wraps_user_data = any(part.wraps_user_data for part in parts)
        if self.holds_labels:
            self.labels = self._gather_labels()

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._picks is None else len(self._picks)

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        return self._gather_labels()

    def _gather_labels(self) -> np.ndarray:
        shares = self._shares(np.arange(len(self)))
        return self._join_labels(shares, [self._parts[n].labels[own] for n, _, own in shares])

    def _shares(self, indices: np.ndarray) -> list[_Share]:
        picked = indices if self._picks is None else self._picks[indices]
        if len(self._parts) == 1 or not len(indices):
            return [_Share(0, np.arange(len(indices)), picked)]
        owners = self._starts.searchsorted(picked, side="right") - 1
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        own = picked - self._starts[owners]
        return [_Share(int(owners[places[0]]), places, own[places]) for places in groups]

    def _join_labels(self, shares: Sequence[_Share], blocks: Sequence[np.ndarray]) -> np.ndarray:
        """The parts' labels in this data set's classes and order."""
        blocks = [
            renumber(labels) if (renumber := self._renumberings[share.number]) else labels
            for share, labels in zip(shares, blocks, strict=True)
        ]
        if len({(block.shape[1:], block.dtype.kind) for block in blocks}) > 1:
            blocks = [expand_labels(b.reshape(len(b), -1), len(self.classes)) for b in blocks]
        return np.asarray(_in_order(shares, blocks))

    def _join_fields(
        self, indices: np.ndarray, shares: Sequence[_Share], found: Sequence[Mapping[str, Field]]
    ) -> dict[str, Field]:
        fields = {name: _in_order(shares, [own[name] for own in found]) for name in found[0]}
        for name, field in fields.items():
            if name == "index":
                fields[name] = indices.astype(np.int64)
            elif isinstance(field, np.ndarray):
                fields[name] = field.astype(self._types[name].base, copy=False)
        return fields

    @property
    def field_names(self) -> list[str]:
        return self._field_names

    def check_fields(self, names: Collection[str]) -> None:
        super().check_fields(names)
        if new := [name for name in names if name not in ("index", "path", *self._types)]:
            for part in self._parts:
                part.check_fields(new)
            self._types |= {name: _joint_type(name, self._parts) for name in new}

    def field_type(self, name: str) -> np.dtype:
        return self._types[name]

    def fields_of(self, indices: np.ndarray, names: Sequence[str]) -> dict[str, Field]:
        self.check_fields(names)
        shares = self._shares(indices)
        found = [self._parts[number].fields_of(own, names) for number, _, own in shares]
        return self._join_fields(indices, shares, found)

    def images(self, indices: np.ndarray) -> Sequence[Any]:
        shares, found = self._ask(indices, lambda part, _, own: _as_files(part.images(own)))
        return cast(Sequence[Any], _in_order(shares, found))

    def _ask(
        self, indices: np.ndarray, question: Callable[[BaseDataset, np.ndarray, np.ndarray], Any]
    ) -> tuple[list[_Share], list[Any]]:
        """Each part's answer for its places among `indices`, and its own indices."""
        shares, found, bad = self._shares(indices), [], {}
        for number, places, own in shares:
            try:
                found.append(question(self._parts[number], places, own))
            except BadSamples as failure:
                for index, own_index in zip(indices[places].tolist(), own.tolist(), strict=True):
                    if own_index in failure.reasons:
                        bad[index] = failure.reasons[own_index]
        if bad:
            raise BadSamples(bad)
        return shares, found

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str] = ()) -> Samples:
        self.check_fields(fields)
        shares, found = self._ask(
            indices, lambda part, at, own: part.fetch(own, wanted[at], fields)
        )
        if self.holds_labels:
            labels = self.labels_of(indices)
        else:
            labels = self._join_labels(shares, [samples.labels for samples in found])
            labels = labels if self.regression else expand_labels(labels, len(self.classes))
        images = _in_order(
            [share._replace(places=share.places[wanted[share.places]]) for share in shares],
            [_as_files(samples.images) for samples in found],
        )
        own_fields = [samples.fields for samples in found]
        return Samples(indices, images, labels, self._join_fields(indices, shares, own_fields))

    def versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        shares = self._shares(indices)
        return list(_in_order(shares, [self._parts[n].versions(own) for n, _, own in shares]))

    def mask_versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        shares = self._shares(indices)
        return list(_in_order(shares, [self._parts[n].mask_versions(own) for n, _, own in shares]))

    @property
    def origin(self) -> str:
        return " + ".join(sorted({part.origin for part in self._parts}))

    @cached_property
    def _shard_layout(self) -> ShardLayout | None:
        layouts = [layout for part in self._parts if (layout := part.shard_layout())]
        if len(layouts) < len(self._parts):
            return None
        joined = ShardLayout.joined(layouts)
        return joined if self._picks is None else joined.picked(self._picks)

    def shard_layout(self) -> ShardLayout | None:
        return self._shard_layout

    def download_ahead(self, indices: np.ndarray, in_use: int) -> None:
        for number, places, own in self._shares(indices):
            self._parts[number].download_ahead(own, int((places < in_use).sum()))

    def prefetcher(self) -> Prefetcher | None:
        own = {n: found for n, part in enumerate(self._parts) if (found := part.prefetcher())}
        return _PartsPrefetcher(own, self._shares) if own else None

    def changeable_parts(self) -> Mapping[str, object]:
        own = [part.changeable_parts() for part in self._parts]
        named = {f"{n} {name}": each for n, found in enumerate(own) for name, each in found.items()}
        return {"labels": vars(self).get("labels"), **named}

    def describe(self, index: int) -> str:
        ((number, _, (own,)),) = self._shares(np.array([index]))
        where = self._parts[number].describe(int(own))
        vague = len(self._parts) > 1 and where.startswith("sample ")
        return f"{where} of data set {number}" if vague else where

    @cached_property
    def fingerprint(self) -> Fingerprint:
        picks = b"" if self._picks is None else self._picks
        digests, index_digests, checksums = zip(
            *(part.fingerprint for part in self._parts), strict=True
        )
        digest, index_digest = (
            Fingerprint.of(len(self), [" ".join(words).encode(), picks]).digest
            for words in (digests, index_digests)
        )
        return Fingerprint(digest, index_digest, " ".join(checksums))


def select(parts: Sequence[BaseDataset], picks: np.ndarray | None) -> BaseDataset:
    """The `picks` of one part, or all of several. Arrays of one size stay an array."""
    if not parts:
        raise ValueError("expected a data set with samples, got an empty ConcatDataset")
    classes = joint_classes(parts)
    selection = Selection(parts, picks, classes)
    arrays = [part for part in parts if isinstance(part, ImageArray)]
    if len(arrays) < len(parts) or len({part.pixels.shape[1:] for part in arrays}) > 1:
        return selection
    if picks is None:
        array = ImageArray(np.concatenate([part.pixels for part in arrays]))
    else:
        array = ImageArray(arrays[0].pixels[picks])
        array.origins = picks if arrays[0].origins is None else arrays[0].origins[picks]
    array.labels, array.value_shape = selection.labels, selection.value_shape
    array.notes, names = selection.notes, [n for n in selection.field_names if n in parts[0].fields]
    array.set_classes(classes)
    fields = selection.fields_of(np.arange(len(array)), names)
    array.set_fields(fields, {name: selection.field_type(name).base for name in names})
    return array
