"""Where a tar shard's images lie, and their labels. Found once, and kept in the user's cache."""

import hashlib
import json
import os
import tarfile
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from dali_mix.core.files import cache_folder, write_atomically
from dali_mix.data.tar_headers import list_members
from dali_mix.data.tar_samples import SampleReader, check_no_hidden_samples, group_members
from dali_mix.data.versions import stamp_of
from dali_mix.errors import NoLabelsError

VERSION = 2  # version 1 may lack samples whose keys hold dots, so it is made anew


class IndexOptions(NamedTuple):
    """The arguments of `TarShards` that decide what an index holds."""

    image: str | None
    label: str | None
    labeled: bool
    dotted_keys: bool | None = None
    sources: tuple[str, ...] = ()
    """Of values or fields, such as "txt" or "json:weight"."""


class ShardIndex(NamedTuple):
    stamp: list[int]
    names: list[str]
    offsets: list[int]
    lengths: list[int]
    labels: list[Any]
    columns: list[list[Any]]
    """For each of the sources, every sample's entry."""
    extensions: dict[str, list[str]]
    """Those of the "images", of the "labels", and of "all" the samples' files."""
    strays: list[str]
    """Files that are in no sample."""
    no_label: str
    """The complaint about the first sample that has no label where one is usually found."""


def index_of(shard: str, options: IndexOptions) -> ShardIndex:
    # With the later options at their defaults, the new index takes the place of version 1's.
    named = options[:3] if options == IndexOptions(*options[:3]) else options
    key = json.dumps([os.path.realpath(shard), named]).encode()
    stored = cache_folder() / "tar" / f"{hashlib.sha256(key).hexdigest()[:32]}.json"
    stamp = stamp_of(os.stat(shard))
    with suppress(OSError, ValueError, TypeError, KeyError):
        content = json.loads(stored.read_bytes())
        if content["version"] == VERSION and content["index"]["stamp"] == stamp:
            return ShardIndex(**content["index"])
    with open(shard, "rb") as file:
        index = scan(file, shard, options, stamp)
    with suppress(OSError):  # without a cache, the next run scans again
        stored.parent.mkdir(parents=True, exist_ok=True)
        content = {"version": VERSION, "index": index._asdict()}
        write_atomically(stored, json.dumps(content).encode())
    return index


def scan(file: BinaryIO, shard: str, options: IndexOptions, stamp: list[int]) -> ShardIndex:
    """`shard` is the file's name in messages."""
    try:
        return _scan(file, options, stamp)
    except tarfile.TarError as error:
        raise ValueError(f"expected a whole, uncompressed tar file, got {shard}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{error}, in {shard}") from None


def _scan(file: BinaryIO, options: IndexOptions, stamp: list[int]) -> ShardIndex:
    samples, strays = group_members(list_members(file), options.dotted_keys)
    if options.dotted_keys is None and "." not in (options.image or "").lstrip("."):
        check_no_hidden_samples(samples)
    index = ShardIndex(stamp, [], [], [], [], [[] for _ in options.sources], {}, strays, "")
    images, labels, no_label = set[str](), set[str](), ""
    for key, members in samples.items():
        sample = SampleReader(file.fileno(), key, members)
        images.add(extension := sample.image(options.image))
        index.names.append(members[extension].name)
        index.offsets.append(members[extension].offset)
        index.lengths.append(members[extension].size)
        if options.labeled:
            try:
                source, label = sample.label(options.label)
                labels.add(source)
                index.labels.append(label)
            except NoLabelsError as error:
                no_label = no_label or str(error)
        for source, column in zip(options.sources, index.columns, strict=True):
            column.append(sample.entry(source))
    every = sorted(set().union(*samples.values()))
    index.extensions.update(images=sorted(images), labels=sorted(labels), all=every)
    return index._replace(no_label=no_label)
