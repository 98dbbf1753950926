"""`TarShards` at URLs."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dali_mix.data.classes import Classes
from dali_mix.data.fields import FieldTypes, Where
from dali_mix.data.paths import FilePath
from dali_mix.data.rows import Wanted
from dali_mix.data.shard_counts import LabelSurvey, ShardCounts, Survey, examples_of
from dali_mix.data.shard_files import DownloadOptions, ShardFiles
from dali_mix.data.shard_folder import file_name
from dali_mix.data.shard_stream import StreamedShards
from dali_mix.data.shard_tables import Contents
from dali_mix.data.tar import TarShards
from dali_mix.data.tar_columns import encode_tar_labels, parse_entries, tar_notes
from dali_mix.data.tar_index import VERSION, ShardIndex, scan


class RemoteTarShards(StreamedShards, TarShards):
    """What `TarShards` gives where a shard is a URL."""

    def _open(
        self,
        shards: FilePath | Iterable[FilePath],
        wanted: Wanted,
        classes: Classes | None,
        field_types: FieldTypes | None,
        downloads: DownloadOptions,
    ) -> None:
        self._image_source = wanted.image, bool(self._options.dotted_keys)
        files = ShardFiles(shards, ".tar", downloads)
        self._start(files, wanted, classes, field_types, downloads.window)

    def _counter(self) -> ShardCounts:
        _, label, labeled, dotted_keys, _ = self._options
        return ShardCounts(self._files, ["tar", bool(dotted_keys)], [label] if labeled else None)

    def _index(self, shard: int, sources: Sequence[str]) -> ShardIndex:
        """One of a machine's ranks scans the shard, and the others read what it found."""
        files, options = self._files, self._options._replace(sources=tuple(sources))

        def make() -> bytes:
            with files.open(shard) as archive:
                return json.dumps(scan(archive, files.shown(shard), options, [])).encode()

        name = file_name(files.key(shard), VERSION, options)
        return ShardIndex(*json.loads(files.folder.index(name, make)))

    def _label_survey(self, shard: int, index: ShardIndex) -> LabelSurvey:
        missing = index.no_label and f"{index.no_label}, in {self._files.shown(shard)}"
        return LabelSurvey(index.extensions["labels"], missing=missing)

    def _survey_shard(self, shard: int) -> Survey:
        index = self._index(shard, ())
        labels = self._label_survey(shard, index)
        labels.examples = examples_of(index.labels)
        notes = tar_notes(self._wanted, index.extensions, index.strays) if index.names else []
        return Survey(len(index.names), labels, notes)

    def _contents(self, shard: int, sources: Sequence[Any]) -> Contents:
        index = self._index(shard, sources)
        about = self._label_survey(shard, index)
        return Contents(
            index.names, index.offsets, index.lengths, index.labels, about, index.columns
        )

    def _open_images(self, shard: int) -> int:
        return self._files.descriptor(shard)

    def _encode_labels(
        self, labels: list[Any], about: LabelSurvey, where: Where
    ) -> tuple[np.ndarray, Classes]:
        return encode_tar_labels(labels, self._given_classes, about.sources, where)

    def _entries(
        self, what: str, source: Any, entries: Any, kind: np.dtype | None, where: Where
    ) -> Any:
        return parse_entries(what, source, entries, kind, where)
