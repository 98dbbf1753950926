"""WebDataset shards, read by index: any sample at any time, so the shuffle is global."""

import os
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dali_mix.data.base import BaseDataset, check_regression
from dali_mix.data.classes import Classes
from dali_mix.data.fields import (
    FieldColumn,
    FieldTypes,
    as_column,
    as_values,
    field_sources,
    stated_type,
)
from dali_mix.data.parallel import scan
from dali_mix.data.paths import FilePath, Paths
from dali_mix.data.remote import StorageOptions
from dali_mix.data.rows import Wanted, as_list, gather_values
from dali_mix.data.shard_files import DownloadOptions
from dali_mix.data.shard_patterns import find_shards, has_urls
from dali_mix.data.tar_columns import check_sources, encode_tar_labels, parse_entries, tar_notes
from dali_mix.data.tar_index import IndexOptions, ShardIndex, index_of
from dali_mix.data.tar_members import Shard, TarMembers, digest_of
from dali_mix.data.versions import Version
from dali_mix.errors import NoLabelsError

_INDEXED_AT_ONCE = 16


class TarShards(BaseDataset):
    """Uncompressed tar files in WebDataset's layout, such as 0001.jpg beside 0001.cls.

    A sample's files share their name up to the first dot. A label that is not JSON is read like a
    list file's cell, but a whole number below the class count is a class number. With `fields=`
    and no label in any sample, the data is unlabelled. The `path` field is the shard's path, a
    slash and the image's name. A folder or a `*` that covers several splits is an error; join
    splits with a list or "{train,val}-*.tar". A shard that is cut short, or goes on after its
    end, is refused.

    **Local shards** are scanned on first use, and their indexes kept in `~/.cache/dali_mix/tar` or
    below `$DALI_MIX_CACHE`. A shard that has been written to is scanned again, even if it has its
    old size and date. If it changes during a run, its samples count as bad; a new owner, mode or
    hard link is no change.

    **Shards at URLs** use the last four arguments. Memory and start-up follow the number of shards.

    - Counts come from `dali-mix index`; or from `_info.json`, `info.json`, `sizes.json` or each
      shard's `_stats.json` if you pass `classes=`, `values=` or `labeled=False`, or `fields=` for
      shards without labels; or else from a scan, which is kept in `~/.cache/dali_mix/surveys` for
      each shard's version. A stated count, size or set of classes is checked when its shard is
      opened. `data.write_index()` does what `dali-mix index` does.
    - The first shard settles a field's type and the values' shape. `data.labels` and a split by
      class read every shard. With a cache, all labels and fields stay in memory.
    - Each of N machines fetches 1/N of the data, and at most two shards more. Evaluation keeps the
      data set's order. A `sampler`, timm's scheduled sizes and a join with local data set their
      own order, and shards are downloaded 4,096 samples ahead of it.
    - Shards are kept in `shards-UID` below `download_folder`, which only its user can read and
      which may be deleted at any time. A limit below one window is an error. If a job is killed,
      or suspended for 10 s, another takes over its downloads. A reboot may empty a folder that has
      been full.
    - A new data set gets a replaced shard's new version. One in use keeps its copy, or raises
      `StorageError` if it must download again. Without an `ETag` or `Last-Modified`, only copies
      newer than the data set are used, and no scan is kept.

    **Requests** follow these rules, for `ParquetShards` and `ImageList` too.

    - 408, 429, 5xx, a lost connection and 30 s of silence get 9 attempts. Pauses double from
      0.25 s, or follow `Retry-After` up to 60 s. gcsfs and huggingface_hub have retries and
      timeouts of their own. On HTTP a cut response goes on where it stopped, and a server need
      not support `Range`.
    - On HTTP, wildcards need the server's index pages, and a proxy from the environment needs
      `storage_options={"client_kwargs": {"trust_env": True}}`.
    - Downloads and cached images outlast a new S3, GCS, Azure or CloudFront signature. A pickled
      data set holds its URLs and `storage_options`, and cloud clients log headers at `DEBUG`.

    Args:
        shards: a folder, a file, a pattern such as "train-*.tar" or "train-{000..146}.tar", or
            a list of those. Each may be a URL that fsspec knows.
        classes: names in order, or a dict from names to numbers.
        image: the images' extension, where a sample has several images.
        label: the labels' extension, or "json:FIELD". By default "cls", or else "json".
        labeled: with False, every label is -1.
        values: where regression targets are, in the form of `label`, or a list of several.
        fields: for each field's name, where it is, such as {"caption": "txt", "w": "json:weight"}.
            A field is read once a loader asks for it.
        field_types: as for `ImageList`. A file other than json, npy and cls is text by default.
        dotted_keys: whether a sample's key runs to the last dot of its files' names, and not to
            the first. Needed only where names such as 10.5.jpg leave that in doubt.
        storage_options: for fsspec's client, or for each scheme: {"s3": {...}, "https": {...}}.
        window: the most shards that a machine mixes at a time, 16 by default.
        download_folder: where a machine's ranks keep shards, by default in `~/.cache/dali_mix`.
        max_download_bytes: that folder's limit: by default 100 GB, or half of the free space.
    """

    def __init__(
        self,
        shards: FilePath | Iterable[FilePath],
        classes: Classes | None = None,
        *,
        image: str | None = None,
        label: str | None = None,
        labeled: bool = True,
        values: str | Sequence[str] | None = None,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        field_types: FieldTypes | None = None,
        dotted_keys: bool | None = None,
        storage_options: StorageOptions | None = None,
        window: int | None = None,
        download_folder: FilePath | None = None,
        max_download_bytes: int | None = None,
    ) -> None:
        if values is not None:
            check_regression(label, classes, labeled)
        wanted = Wanted(image, label, labeled, values, field_sources(fields, field_types))
        check_sources(wanted)
        self._options = IndexOptions(image, label, labeled and values is None, dotted_keys)
        downloads = DownloadOptions(storage_options, window, download_folder, max_download_bytes)
        self._open(shards, wanted, classes, field_types, downloads)

    def _open(
        self,
        shards: FilePath | Iterable[FilePath],
        wanted: Wanted,
        classes: Classes | None,
        field_types: FieldTypes | None,
        downloads: DownloadOptions,
    ) -> None:
        self._sources: Mapping[str, Any] = wanted.fields
        values = wanted.values
        self._types = {name: stated_type(name, kind) for name, kind in (field_types or {}).items()}
        self.fields: dict[str, FieldColumn] = {}
        found, notes = find_shards(shards, ".tar", None)
        self.shards = list(map(os.path.realpath, found))
        sources: tuple[Any, ...] = tuple(as_list(values))
        self._options = self._options._replace(sources=sources)

        self._names, self._offsets, self._lengths = Paths(""), array("q"), array("q")
        self._seen: list[Shard] = []
        counts, labels, strays, no_label = [], [], [], ""
        columns: dict[str, list[Any]] = {source: [] for source in sources}
        extensions: dict[str, set[str]] = defaultdict(set)
        for shard, index in zip(self.shards, self._indexes(self._options), strict=True):
            self._names.extend(index.names)
            self._offsets.extend(index.offsets)
            self._lengths.extend(index.lengths)
            self._seen.append(Shard(shard, index.stamp, digest_of(index)))
            counts.append(len(index.names))
            labels += index.labels
            strays += index.strays
            no_label = no_label or (index.no_label and f"{index.no_label}, in {shard}")
            for source, column in dict(zip(sources, index.columns, strict=True)).items():
                columns[source] += column
            for role, some in index.extensions.items():
                extensions[role].update(some)
        if not sum(counts):
            raise ValueError(f"expected shards with images, got none in {found[:8]}")
        # Images with captions, say, need no labels. But either all samples have one, or none.
        if no_label and (labels or classes is not None or not self._sources):
            raise (ValueError if labels else NoLabelsError)(no_label)
        self._ends = np.cumsum(counts)
        indexer = partial(index_of, options=self._options)
        self._images = TarMembers(self._seen, counts, self._offsets, self._lengths, indexer)
        if values is not None:
            numbers = partial(parse_entries, "values", kind=np.dtype(float), where=self._where)
            entries = gather_values(values, lambda source: numbers(source, columns[source]))
            self.set_values(as_values(entries, sum(counts), self._where))
        elif labels:
            places = sorted(extensions["labels"])
            self.labels, classes = encode_tar_labels(labels, classes, places, self._where)
            self.set_classes(classes)
        else:
            self.set_targets(len(self), None, None, None)
        self.notes = [*tar_notes(wanted, extensions, strays), *notes]

    def __new__(cls, shards: Any = (), *arguments: Any, **options: Any) -> "TarShards":
        from dali_mix.data.tar_remote import RemoteTarShards  # which builds on this class

        return super().__new__(RemoteTarShards if cls is TarShards and has_urls(shards) else cls)

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # for help() and signature()

    def _indexes(self, options: IndexOptions) -> Iterator[ShardIndex]:
        index = partial(index_of, options=options)
        return scan(index, self.shards, "Indexing", len(self.shards), _INDEXED_AT_ONCE)

    def _where(self, index: int) -> str:
        return f"for {self.describe(index)}"

    def __len__(self) -> int:
        return len(self._names)

    @property
    def field_names(self) -> list[str]:
        return ["index", "path", *self._sources]

    def check_fields(self, names: Collection[str]) -> None:
        super().check_fields(names)
        if unread := [n for n in self._sources if n in names and n not in self.fields]:
            self._read_fields(unread)

    def _read_fields(self, names: list[str]) -> None:
        """In one more scan of the shards, whose result is stored like their index."""
        sources = tuple(self._sources[name] for name in names)
        columns: list[list[Any]] = [[] for _ in names]
        options = self._options._replace(label=None, labeled=False, sources=sources)
        for seen, index in zip(self._seen, self._indexes(options), strict=True):
            touched = index.stamp != seen.stamp
            if touched and digest_of(index_of(seen.path, self._options)) != seen.digest:
                raise ValueError(f"{seen.path} has changed since the data set was made")
            for column, entries in zip(columns, index.columns, strict=True):
                column += entries
        for name, source, entries in zip(names, sources, columns, strict=True):
            kind = self._types.get(name)
            entries = parse_entries(f"the field {name!r}", source, entries, kind, self._where)
            self.fields[name] = as_column(name, entries, len(self), kind, self._where)

    def images(self, indices: np.ndarray) -> Sequence[Any]:
        return self._images.read(indices)

    def paths_of(self, indices: np.ndarray) -> list[str]:
        """As if each shard were a folder."""
        owners = self._ends.searchsorted(indices, side="right").tolist()
        shards, names = self.shards, self._names.names(indices)
        return [f"{shards[owner]}/{name}" for owner, name in zip(owners, names, strict=True)]

    def versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        stamps = zip(self.paths_of(indices), self._images.stamps(indices), strict=True)
        return [Version(path, stamp) if stamp else None for path, stamp in stamps]

    @property
    def origin(self) -> str:
        return os.path.join(os.path.commonpath(map(os.path.dirname, self.shards)), "*.tar")

    def describe(self, index: int) -> str:
        return f"{self._names.name(index)} in {self.shards[self._images.shard_of(index)]}"

    def identity(self) -> Sequence[Any]:
        return [self._names.text, self._lengths, *super().identity()]
