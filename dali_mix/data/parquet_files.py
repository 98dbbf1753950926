"""Reads a Parquet file's footer, and unpacks its images so that each can be read alone.

An unpacked file holds the images end to end, then an Arrow stream with their lengths, their names
and the other columns that are used, and last that stream's length.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np

from dali_mix.data.shard_files import ShardFiles
from dali_mix.data.shard_folder import Reserve
from dali_mix.data.urls import public_name

_TAIL_BYTES, _MAX_FOOTER_BYTES, _ROWS_AT_ONCE, _READ_BUFFER_BYTES = 1 << 14, 1 << 28, 64, 1 << 20
_MAGIC, _LENGTH_BYTES = b"PAR1", 8


def arrow() -> Any:
    try:
        import pyarrow
        import pyarrow.compute
        import pyarrow.parquet
    except ImportError:
        raise ImportError('ParquetShards needs pyarrow: pip install "dali_mix[parquet]"') from None
    return pyarrow


@contextmanager
def _naming(shard: str) -> Iterator[None]:
    try:
        yield
    except (arrow().ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise ValueError(f"expected a whole Parquet file, got {shard}: {error}") from None


def read_footer(files: ShardFiles, shard: int) -> Any:
    size = files.size(shard)
    tail = files.read(shard, max(size - _TAIL_BYTES, 0), size)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(_MAGIC) and len(tail) < length <= min(size, _MAX_FOOTER_BYTES):
        tail = files.read(shard, size - length, size - len(tail)) + tail
    with _naming(files.shown(shard)):
        return arrow().parquet.read_metadata(arrow().BufferReader(tail))


def class_names(schema: Any) -> dict[str, list[str]]:
    """For each column that Hugging Face marks as a `ClassLabel`, or a list of them."""
    names = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for column, kind in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            inner = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            if isinstance(inner, dict) and inner.get("_type") == "ClassLabel" and inner["names"]:
                names[column] = list(map(str, inner["names"]))
    return names


def holds_images(kind: Any) -> bool:
    """Whether a column's type is bytes, or Hugging Face's pair of bytes and a path."""
    types = arrow().types
    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0 and holds_images(kind.field("bytes").type)
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))


def check_columns(schema: Any, shard: str, image: str, others: Sequence[str] = ()) -> None:
    if missing := [name for name in (image, *others) if name not in schema.names]:
        raise ValueError(
            f"expected the first shard's column {missing[0]!r} in {shard}, got {schema.names}"
        )
    if not holds_images(kind := schema.field(image).type):
        raise ValueError(
            f"expected encoded images in the column {image!r} of {shard}, got {kind}; "
            f"dm.ImageList takes paths and URLs"
        )


def integer_range(footer: Any, column: str) -> list[int | None] | None:
    """A column's least and greatest integer, if the footer states them and none is missing.

    If all are missing, that is `[None]`.
    """
    paths = [footer.schema.column(place).path for place in range(footer.num_columns)]
    kind = footer.schema.to_arrow_schema().field(column).type
    if column not in paths or not arrow().types.is_integer(kind):
        return None
    groups = (footer.row_group(number) for number in range(footer.num_row_groups))
    found = [group.column(paths.index(column)).statistics for group in groups if group.num_rows]
    if all(each is not None and not each.num_values for each in found):
        return [None]
    if not all(each is not None and each.has_min_max and each.null_count == 0 for each in found):
        return None
    return [min(each.min for each in found), max(each.max for each in found)]


def _bytes_and_names(images: Any, shard: str) -> tuple[Any, Any]:
    pa, names = arrow(), arrow().nulls(len(images), "string")
    if pa.types.is_struct(images.type):
        parts = dict(zip(images.type.names, images.flatten(), strict=True))
        images, names = parts["bytes"], parts.get("path", names).cast("string")
        if images.null_count and len(linked := names.filter(images.is_null()).drop_null()):
            path = public_name(linked[0].as_py())
            raise ValueError(
                f"expected images inside {shard}, got only the path {path!r:.80}; "
                f"Hugging Face's push_to_hub() embeds them, and dm.ImageList takes paths"
            )
    return images.cast("large_binary"), names


def unpack(
    source: BinaryIO,
    shard: str,
    image: str,
    others: Sequence[str],
    file: BinaryIO,
    reserve: Reserve,
) -> None:
    """A few rows at a time, however large the row groups are. A missing image has no bytes."""
    pa, rest, written = arrow(), [], 0
    reserve(reserved := os.fstat(source.fileno()).st_size)
    with _naming(shard):
        parquet = pa.parquet.ParquetFile(source, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        check_columns(parquet.schema_arrow, shard, image, others)
        for rows in parquet.iter_batches(_ROWS_AT_ONCE, None, [image, *others], use_threads=False):
            images, names = _bytes_and_names(rows[image], shard)
            _, ends, data = images.buffers()
            ends = np.frombuffer(ends, np.int64)[images.offset :][: len(images) + 1]
            if (written := written + int(ends[-1] - ends[0])) > reserved:
                reserve(reserved := written + written // 8)
            file.write(memoryview(data or b"")[ends[0] : ends[-1]])
            columns = [np.diff(ends), names, *(rows[name] for name in others)]
            rest.append(pa.record_batch(columns, list(map(str, range(len(columns))))))
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, rest[0].schema) as writer:
        writer.write_table(pa.Table.from_batches(rest).combine_chunks())
    content = stream.getvalue().to_pybytes()
    reserve(written + len(content) + _LENGTH_BYTES)
    file.write(content + len(content).to_bytes(_LENGTH_BYTES, "little"))


def column_stream(file: BinaryIO) -> bytes:
    """An unpacked file's Arrow stream: the images' lengths, their names, and the other columns."""
    end = file.seek(-_LENGTH_BYTES, os.SEEK_END)
    length = int.from_bytes(file.read(), "little")
    file.seek(end - length)
    return file.read(length)
