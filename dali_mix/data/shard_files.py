"""A data set's shards as files: at URLs or on the disk, each in the version that was first seen."""

import os
import time
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote

from dali_mix.core.files import write_atomically
from dali_mix.data import urls
from dali_mix.data.paths import FilePath
from dali_mix.data.remote import ObjectInfo, Remote, StorageOptions
from dali_mix.data.shard_folder import Reserve, ShardFolder, file_name
from dali_mix.data.shard_patterns import find_shards
from dali_mix.data.versions import stamp_of
from dali_mix.errors import ObjectChangedError, RefusedError, printable

_HEAD_BYTES = 1 << 14


class DownloadOptions(NamedTuple):
    """The arguments of `TarShards` and `ParquetShards` that concern downloads."""

    storage_options: StorageOptions | None
    window: int | None
    folder: FilePath | None
    max_bytes: int | None


def _local_info(status: os.stat_result) -> ObjectInfo:
    return ObjectInfo(status.st_size, str(stamp_of(status)))


class ShardFiles:
    """Shards are given by their numbers."""

    def __init__(
        self, shards: FilePath | Iterable[FilePath], suffix: str, options: DownloadOptions
    ) -> None:
        self._remote = Remote(options.storage_options)
        self.folder = ShardFolder(options.folder, options.max_bytes)
        paths, self.notes = find_shards(shards, suffix, self._remote)
        self._paths = [path if urls.is_url(path) else os.path.abspath(path) for path in paths]
        self._public = list(map(urls.public_name, self._paths))
        self._infos: dict[int, ObjectInfo] = {}
        self._keys: dict[int, str] = {}
        self._made_ns = time.time_ns()

    def __len__(self) -> int:
        return len(self._paths)

    def is_local(self, shard: int) -> bool:
        return not urls.is_url(self._paths[shard])

    def shown(self, shard: int) -> str:
        name = self._public[shard]
        return name if name.isprintable() else printable(name)

    def name(self, shard: int) -> str:
        name = self._public[shard].rpartition("/")[2]
        return unquote(name) if "%" in name and urls.is_http(self._paths[shard]) else name

    def folder_of(self, shard: int) -> str:
        return self.shown(shard).rpartition("/")[0]

    def _info(self, shard: int) -> ObjectInfo:
        if shard not in self._infos:
            path = self._paths[shard]
            info = _local_info(os.stat(path)) if self.is_local(shard) else self._remote.info(path)
            self._infos.setdefault(shard, info)
        return self._infos[shard]

    def size(self, shard: int) -> int:
        return self._info(shard).size

    def size_if_known(self, shard: int) -> int | None:
        return self._infos[shard].size if shard in self._infos else None

    def place(self, shard: int) -> str:
        """Which object it is, with no secret, and the same for a URL that is signed again."""
        path = self._paths[shard]
        return path if self.is_local(shard) else " ".join(self._remote.identity(path))

    def has_version(self, shard: int) -> bool:
        """Without one, its `key` is of no use to a later data set."""
        return bool(self._info(shard).version)

    def key(self, shard: int) -> str:
        """Another for each version of the shard."""
        if shard not in self._keys:
            place, info = self.place(shard), self._info(shard)
            # Without a version, only a copy that is newer than this data set can be trusted.
            version = info.version or self.folder.shared_time(file_name(place), self._made_ns)
            self._keys.setdefault(shard, file_name(place, info.size, version))
        return self._keys[shard]

    def head(self, shard: int) -> bytes:
        return self.read(shard, 0, min(_HEAD_BYTES, self.size(shard)))

    def read(self, shard: int, start: int, end: int) -> bytes:
        if not self.is_local(shard):
            return self._remote.read(self._paths[shard], start, end, self._info(shard))
        with self.open(shard) as file:
            return os.pread(file.fileno(), end - start, start)

    def open(self, shard: int) -> BinaryIO:
        return open(self.descriptor(shard), "rb")

    def descriptor(self, shard: int) -> int:
        """Of the whole shard, which is first downloaded unless this machine has it."""
        path, info = self._paths[shard], self._info(shard)

        def download(file: BinaryIO, reserve: Reserve) -> None:
            reserve(info.size)
            self._remote.stream(path, file.write, info)

        if not self.is_local(shard):
            return self.folder.open(self.key(shard), download)
        if _local_info(os.fstat(descriptor := os.open(path, os.O_RDONLY))) != info:
            os.close(descriptor)
            raise ObjectChangedError(f"{self.shown(shard)} has changed since it was first read")
        return descriptor

    def _beside(self, shard: int, name: str) -> str:
        path = self._paths[shard]
        if self.is_local(shard):
            return os.path.join(os.path.dirname(path), name)
        return urls.join(urls.parent(path), name)

    def read_beside(self, shard: int, name: str) -> bytes | None:
        """None if it is missing. A signed URL, or S3 without the right to list, refuses instead."""
        try:
            if not self.is_local(shard):
                return self._remote.read(self._beside(shard, name))
            with open(self._beside(shard, name), "rb") as file:
                return file.read()
        except (FileNotFoundError, RefusedError):
            return None

    def write_beside(self, shard: int, name: str, content: bytes) -> str:
        """Gives the file's place."""
        write = write_atomically if self.is_local(shard) else self._remote.write
        write(path := self._beside(shard, name), content)
        return printable(urls.public_name(path))
