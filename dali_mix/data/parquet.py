"""Parquet files with an image in each row, as on the Hugging Face Hub."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from dali_mix.core.shard_layout import ShardLayout
from dali_mix.data import parquet_files
from dali_mix.data.base import check_regression
from dali_mix.data.classes import Classes
from dali_mix.data.encoding import encode_labels
from dali_mix.data.fields import FieldTypes, Where, field_sources
from dali_mix.data.hugging_face import encode_class_labels
from dali_mix.data.paths import FilePath
from dali_mix.data.remote import StorageOptions
from dali_mix.data.rows import RowLayout, Wanted, as_list
from dali_mix.data.shard_counts import LabelSurvey, ShardCounts, Survey, examples_of
from dali_mix.data.shard_files import DownloadOptions, ShardFiles
from dali_mix.data.shard_folder import Reserve, file_name
from dali_mix.data.shard_stream import StreamedShards
from dali_mix.data.shard_tables import Contents
from dali_mix.data.urls import public_name

_UNPACKED_VERSION = 1
_MAX_BYTES_SHUFFLED_WHOLE = 4 * 10**9


class ParquetShards(StreamedShards):
    """Parquet files in Hugging Face's layout, on the disk or at URLs. It needs pyarrow.

    Images are a column of bytes, or of Hugging Face's `{bytes, path}`. A path alone is an error,
    and a null is a bad sample. The classes are a `ClassLabel`'s names, which all files must share,
    or else are found in the labels. The `path` field is the file's path, a slash, and the image's
    own path or "row N".

    Counts come from the files' footers, and so do the classes of a `ClassLabel` or of integers.
    Parquet cannot give one row cheaply, so each file is unpacked into the download folder when its
    turn comes, a local one too. Local files of up to 4 GB in all are shuffled globally, unless
    `window` or `max_download_bytes` is given. Other sets follow the rules of `TarShards` at URLs.

    Args:
        shards: a folder, a file, a pattern such as "train-*.parquet", or a list of those.
        classes: names in order, or a dict from names to numbers. By default the label column's.
        image: the column of encoded images. By default found by its type and name.
        label: the column of labels. By default found by its type and name.
        labeled: with False, every label is -1.
        values: the column of regression targets, or a list of several.
        fields: columns, or a dict from each field's name to its column.
        field_types: as for `ImageList`. By default, the first shard settles a field's type.
        storage_options, window, download_folder, max_download_bytes: as for `TarShards`.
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
        storage_options: StorageOptions | None = None,
        window: int | None = None,
        download_folder: FilePath | None = None,
        max_download_bytes: int | None = None,
    ) -> None:
        parquet_files.arrow()
        if values is not None:
            check_regression(label, classes, labeled)
        wanted = Wanted(image, label, labeled, values, field_sources(fields, field_types))
        downloads = DownloadOptions(storage_options, window, download_folder, max_download_bytes)
        self._files = files = ShardFiles(shards, ".parquet", downloads)
        layout = self._find_columns(wanted)
        self._image, self._label = str(layout.image), layout.label
        self._image_source = self._image
        used: list[Any] = [*as_list(self._label), *as_list(values), *wanted.fields.values()]
        self._others, self.notes = list(dict.fromkeys(used)), layout.notes
        if self._image in self._others:
            raise ValueError(f"expected values and fields other than the images, {self._image!r}")
        if self._label is None and values is None:
            wanted = wanted._replace(labeled=False)
        self._start(files, wanted, classes, field_types, window)
        every = range(len(files))
        self._shuffled_whole = (
            (window, max_download_bytes) == (None, None)
            and all(map(files.is_local, every))
            and sum(map(files.size, every)) <= _MAX_BYTES_SHUFFLED_WHOLE
        )

    def _find_columns(self, wanted: Wanted) -> RowLayout:
        for shard in range(len(self._files)):  # an empty one may lack the columns
            if (footer := parquet_files.read_footer(self._files, shard)).num_rows:
                break
        schema = footer.schema.to_arrow_schema()
        images = [each.name for each in schema if parquet_files.holds_images(each.type)]
        typed = {"image": images, "label": list(parquet_files.class_names(schema))}
        if wanted.image is None and len(images) == 1:
            wanted = wanted._replace(image=images[0])
        layout = RowLayout(schema.names, wanted, typed, "dm.ParquetShards(shards")
        parquet_files.check_columns(schema, self._files.shown(shard), str(layout.image))
        return layout

    def shard_layout(self) -> ShardLayout | None:
        return None if self._shuffled_whole else super().shard_layout()

    def _counter(self) -> ShardCounts:
        return ShardCounts(self._files, ["parquet"], None if self._label is None else [self._label])

    def _survey_shard(self, shard: int) -> Survey:
        footer = parquet_files.read_footer(self._files, shard)
        schema = footer.schema.to_arrow_schema()
        if footer.num_rows:
            parquet_files.check_columns(schema, self._files.shown(shard), self._image, self._others)
        if self._label is None or not footer.num_rows:
            return Survey(footer.num_rows, LabelSurvey())
        names = parquet_files.class_names(schema).get(self._label)
        examples = parquet_files.integer_range(footer, self._label)
        if examples is None:
            examples = [] if names else examples_of(self._contents(shard, ()).labels)
        return Survey(footer.num_rows, LabelSurvey([self._label], examples, names))

    def _unpacked_name(self, shard: int) -> str:
        return file_name(self._files.key(shard), _UNPACKED_VERSION, self._image, self._others)

    def _open_images(self, shard: int) -> int:
        files = self._files

        def write(file: BinaryIO, reserve: Reserve) -> None:
            with files.open(shard) as source:
                parquet_files.unpack(
                    source, files.shown(shard), self._image, self._others, file, reserve
                )
            files.folder.discard(files.key(shard))

        return files.folder.open(self._unpacked_name(shard), write)

    def _contents(self, shard: int, sources: Sequence[Any]) -> Contents:
        def make() -> bytes:
            with open(self._open_images(shard), "rb") as file:
                return parquet_files.column_stream(file)

        stream = self._files.folder.index(self._unpacked_name(shard), make)
        lengths, names, *others = parquet_files.arrow().ipc.open_stream(stream).read_all().columns
        columns, lengths = dict(zip(self._others, others, strict=True)), lengths.to_numpy()
        names = [public_name(name or f"row {row}") for row, name in enumerate(names.to_pylist())]
        labels = [] if self._label is None else columns[self._label].to_pylist()
        entries = [columns[source].to_pylist() for source in sources]
        about = LabelSurvey(as_list(self._label))
        return Contents(names, lengths.cumsum() - lengths, lengths, labels, about, entries)

    def _encode_labels(
        self, labels: list[Any], about: LabelSurvey, where: Where
    ) -> tuple[np.ndarray, Classes]:
        if names := self._survey.names:
            return encode_class_labels(labels, self._label, names, self._given_classes, where)
        return encode_labels(labels, len(labels), self._given_classes, where=where)
