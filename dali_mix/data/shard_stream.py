"""Data sets of shards that are opened only when their turn comes, labels and fields included."""

import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from dali_mix.core.fingerprint import Probe
from dali_mix.core.samples import Field, Samples
from dali_mix.core.shard_layout import ShardLayout
from dali_mix.data.classes import UNLABELED
from dali_mix.data.encoding import expand_labels
from dali_mix.data.parallel import scan
from dali_mix.data.prefetch import Prefetcher
from dali_mix.data.ranges import read_ranges
from dali_mix.data.selection import in_order
from dali_mix.data.shard_downloads import Downloads, StepPrefetcher
from dali_mix.data.shard_tables import ShardTables, Table
from dali_mix.data.tar_members import MemberBatch
from dali_mix.data.versions import Version
from dali_mix.errors import StorageError

_SAMPLES_IN_MEMORY, _OPEN_AT_ONCE, _PROBED_SHARDS = 1 << 20, 64, 3
Share = tuple[Table, np.ndarray, np.ndarray]
"""A shard's table, its samples' places in a batch, and their rows in the table."""


@dataclass
class _Live:
    """What belongs to one process."""

    downloads: Downloads
    process: int = field(default_factory=os.getpid)
    lock: threading.Lock = field(default_factory=threading.Lock)
    tables: OrderedDict[int, Table] = field(default_factory=OrderedDict)
    samples: int = 0
    reads_images: bool = False
    """False while a loader's cache has them all."""
    keeps_tables: bool = False
    """Once a cache has served a batch, since a dropped table would cost a shard's download."""


class StreamedShards(ShardTables):
    """Its memory and its start follow the number of shards, and not of samples."""

    _live_state: _Live | None = None

    @property
    def _live(self) -> _Live:
        if not self._live_state or self._live_state.process != os.getpid():
            self._live_state = _Live(Downloads(self._files))
        return self._live_state

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_live_state": None}

    def _table_at_hand(self, shard: int) -> Table | None:
        with (live := self._live).lock:
            if (table := live.tables.get(shard)) and len(table.fields) == len(self._field_types):
                live.tables.move_to_end(shard)
                return table
        return None

    def _load_table(self, shard: int) -> Table:
        if table := self._table_at_hand(shard):
            return table
        table = self._read_table(shard, list(self._field_types))
        with (live := self._live).lock:
            live.samples += 0 if live.tables.pop(shard, None) else len(table.labels)
            live.tables[shard] = table
            most = math.inf if live.keeps_tables else _SAMPLES_IN_MEMORY
            while live.samples > most and len(live.tables) > 3 * self._layout.window:
                live.samples -= len(live.tables.popitem(last=False)[1].labels)
        return table

    def _shares(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each shard that has some of them, their places among the indices, and in the shard."""
        owners = self._layout.starts.searchsorted(indices, "right") - 1
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
        rows = indices[order] - self._layout.starts[owners]
        bounds = np.flatnonzero(np.diff(owners, prepend=-1, append=-1)).tolist()
        for first, stop in pairwise(bounds):
            yield int(owners[first]), order[first:stop], rows[first:stop]

    def _tables(self, indices: np.ndarray, wanted: np.ndarray) -> list[Share]:
        # With no indices, a table still gives the labels and fields their form.
        shares = list(self._shares(indices)) or [(self._first_shard, indices, indices)]
        tables = {shard: self._table_at_hand(shard) for shard, _, _ in shares}
        self._live.reads_images, downloads = bool(wanted.any()), self._live.downloads
        done = downloads.done
        if absent := [n for n, places, _ in shares if n not in done and wanted[places].any()]:
            downloads.loads.now(absent, self._load_whole)
            downloads.check_window_fits()
        if missing := [shard for shard, table in tables.items() if not table]:
            downloads.loads.now(missing, self._load_table)
        return [(tables[n] or self._load_table(n), places, rows) for n, places, rows in shares]

    def shard_layout(self) -> ShardLayout | None:
        return self._layout

    def download_ahead(self, indices: np.ndarray, in_use: int) -> None:
        coming, now = self._shards_of(indices), set(self._shards_of(indices[:in_use]))
        self._live.downloads.plan(coming, now, self._load_ahead)

    def prefetcher(self) -> Prefetcher:
        return StepPrefetcher(self._live.downloads, self._shards_of, self._load_whole)

    def _shards_of(self, indices: np.ndarray) -> list[int]:
        owners = self._layout.starts.searchsorted(indices, "right") - 1
        return list(dict.fromkeys(owners.tolist()))

    def _load_ahead(self, shard: int) -> None:
        self._load_table(shard)
        if self._live.reads_images:  # asked only now, since a batch may have begun to wait for this
            self._load_whole(shard)

    def _load_whole(self, shard: int) -> None:
        self._load_table(shard)
        os.close(self._open_images(shard))
        self._live.downloads.done.add(shard)

    def _read_images(
        self, indices: np.ndarray, spans: np.ndarray, target: np.ndarray
    ) -> dict[int, OSError]:
        """A failure here is the folder's, and no sample's."""
        shares, (offsets, lengths) = list(self._shares(indices)), spans.T
        starts, descriptors = lengths.cumsum() - lengths, np.empty(len(indices), np.int64)
        for first in range(0, len(shares), _OPEN_AT_ONCE):
            with ExitStack() as opened:
                for shard, places, _ in (group := shares[first : first + _OPEN_AT_ONCE]):
                    descriptors[places] = descriptor = self._open_images(shard)
                    opened.callback(os.close, descriptor)
                at = np.concatenate([places for _, places, _ in group])
                errors = read_ranges(descriptors[at], offsets[at], lengths[at], target, starts[at])
            for place, error in errors.items():
                raise StorageError(
                    f"cannot read the copy of {self.describe(indices[at[place]])} ({error}); "
                    f"delete {self._files.folder.path}"
                )
        return {}

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str] = ()) -> Samples:
        if len(indices) and not wanted.any():
            self._live.keeps_tables = True
        return self._fetch(indices, wanted, fields)

    def _fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str]) -> Samples:
        self.check_fields(fields)
        tables = self._tables(indices, wanted)
        spans = _joined(tables, lambda table, rows: table.spans[rows])[wanted]
        images = MemberBatch(_Members(self, indices[wanted], spans), np.arange(len(spans)))
        labels = _joined(tables, lambda table, rows: self._expanded(table.labels[rows]))
        found = {name: self._field_in(tables, indices, name) for name in fields}
        return Samples(indices, images, labels, found)

    def _expanded(self, labels: np.ndarray) -> np.ndarray:
        return labels if self.regression else expand_labels(labels, len(self.classes))

    def _field_in(self, tables: list[Share], indices: np.ndarray, name: str) -> Field:
        if name == "index":
            return indices.astype(np.int64)
        if name == "path":
            return _joined(tables, lambda t, rows: [f"{t.shard}/{n}" for n in t.names[rows]])
        return _joined(tables, lambda table, rows: table.fields[name][rows])

    def _ask(self, indices: np.ndarray, images: bool, fields: Sequence[str] = ()) -> Samples:
        return self._fetch(indices, np.full(len(indices), images), fields)

    def images(self, indices: np.ndarray) -> Sequence[Any]:
        return self._ask(indices, True).images

    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        return self._ask(indices, False).labels

    def fields_of(self, indices: np.ndarray, names: Sequence[str]) -> dict[str, Field]:
        return dict(self._ask(indices, False, names).fields)

    def paths_of(self, indices: np.ndarray) -> list[str]:
        """As if each shard were a folder."""
        return list(self.fields_of(indices, ["path"])["path"])

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        """It takes every shard."""
        if not self.classes and not self.regression:
            return np.full(len(self), UNLABELED, np.int32)
        shards = self._layout.counts.nonzero()[0].tolist()
        tables = scan(
            self._load_table, shards, "Reading labels", len(shards), _OPEN_AT_ONCE, remote=True
        )
        blocks = [table.labels for table in tables]
        if blocks[0].ndim == 2 and blocks[0].dtype.kind == "i":
            width = max(block.shape[1] for block in blocks)
            pad = partial(np.pad, constant_values=UNLABELED)
            blocks = [pad(block, ((0, 0), (0, width - block.shape[1]))) for block in blocks]
        return np.concatenate(blocks)

    def versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        shares, files, image = list(self._shares(indices)), self._files, self._image_source
        blocks = [
            [Version(f"{place} {image} {row}", key) if key else None for row in rows.tolist()]
            for shard, _, rows in shares
            for place, key in [(files.place(shard), files.has_version(shard) and files.key(shard))]
        ]
        return list(in_order([places for _, places, _ in shares], blocks)) if shares else []

    @property
    def origin(self) -> str:
        return f"shards in {self._files.folder_of(0)}"

    def describe(self, index: int) -> str:
        """Without a download, which may be what failed."""
        ((shard, _, rows),) = self._shares(np.array([index]))
        table = self._live.tables.get(shard)
        name = table.names[rows][0] if table else f"sample {rows[0]}"
        return f"{name} in {self._files.shown(shard)}"

    def _probe(self, shard: int) -> Probe:
        with suppress(OSError, StorageError):  # an outage must not stop a checkpoint
            return Probe([b"%d" % self._files.size(shard), self._files.head(shard)])
        return Probe()

    def identity(self) -> Sequence[Any]:
        """The same on a mirror, and whichever way the counts were found."""
        files, layout = self._files, self.shard_layout()
        names = "/".join(map(files.name, range(len(files)))).encode("utf-8", "surrogateescape")
        probed = {n * (len(files) - 1) // (_PROBED_SHARDS - 1) for n in range(_PROBED_SHARDS)}
        probes = scan(self._probe, sorted(probed), "Probing", remote=True)
        return [names, self._layout.counts, b"windows" if layout else b"whole", *probes]


class _Members:
    """Some samples' images, for `MemberBatch`."""

    def __init__(self, data: StreamedShards, indices: np.ndarray, spans: np.ndarray) -> None:
        self._data, self._indices, self._spans, self.lengths = data, indices, spans, spans[:, 1]

    def read_into(self, places: np.ndarray, target: np.ndarray, /) -> dict[int, OSError]:
        return self._data._read_images(self._indices[places], self._spans[places], target)


def _joined(tables: list[Share], take: Callable[[Table, np.ndarray], Any]) -> Any:
    """What each table gives for its rows, in the order of the indices."""
    blocks = [take(table, rows) for table, _, rows in tables]
    return in_order([places for _, places, _ in tables], blocks)
