"""Count shards' samples and classes once, so that training starts without reading them."""

import argparse
from typing import Any

from dali_mix.cli.data_options import with_flags
from dali_mix.data.parquet import ParquetShards
from dali_mix.data.shard_tables import check_writable_beside
from dali_mix.data.tar_remote import RemoteTarShards
from dali_mix.data.urls import public_name
from dali_mix.errors import printable

_ABOUT = (
    "It writes dali_mix_index.json beside the shards. A run for another split adds to that file; "
    "run it again when a shard changes. Cloud clients take their credentials from the environment. "
    'The file has "kind": "dali_mix.index", "version": 1 and "sets", each with its shards\' counts '
    "of samples and bytes, the options that they were read with, and an example of each class. "
    "A pattern that takes only some of a set's shards gets all of that set's classes."
)
_OPTIONS = ("image", "label", "dotted_keys", "download_folder", "max_download_bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _ABOUT
    add = parser.add_argument
    add("shards", nargs="+", metavar="SHARDS", help="a folder, files or a pattern; URLs too")
    add("--parquet", action="store_true", help="Parquet files, where their names do not say so")
    add("--image", help="the images' extension or column")
    add("--label", help="the labels' extension or column, as training will name it")
    add("--unlabeled", action="store_true", help="count the samples alone")
    add(
        "--dotted-keys",
        action=argparse.BooleanOptionalAction,
        help="whether a shard's keys run to the last dot of a name",
    )
    add("--output", metavar="FILE", help="write here, and not beside the shards, as HTTP needs")
    add("--download-folder", metavar="FOLDER", help="where shards are kept meanwhile")
    add("--max-download-bytes", type=int, metavar="N", help="that folder's limit")
    parser.set_defaults(reword=with_flags)


def run(arguments: argparse.Namespace) -> int:
    names = [public_name(name).lower() for name in arguments.shards]
    if arguments.output is None:
        check_writable_beside(names)  # before the constructor, which may scan every shard
    is_parquet = arguments.parquet or all(name.endswith(".parquet") for name in names)
    kind: Any = ParquetShards if is_parquet else RemoteTarShards
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    if "dotted_keys" in options and is_parquet:
        raise ValueError("expected options for Parquet files, got --dotted-keys")
    data = kind(arguments.shards, labeled=not arguments.unlabeled, **options)
    places = data.write_index(arguments.output)
    for line in (*data.notes, *(f"Wrote {place}" for place in places)):
        print(printable(line))
    return 0
