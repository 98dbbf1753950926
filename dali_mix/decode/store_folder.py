"""Where stores lie on disk: a private folder for each, named by a hash of what it holds."""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from dali_mix.core.files import cache_folder
from dali_mix.core.private_files import open_private, private_folder
from dali_mix.decode.record_log import FORMAT, LogFiles, current, read_records, reclaim

_NAME = re.compile(r"images-[0-9a-f]{32}")
_ABOUT = "about.json"


def store_name(about: Mapping[str, Any]) -> str:
    """Users who share a folder each get a store of their own."""
    identity = json.dumps([FORMAT, os.geteuid(), about]).encode()
    return "images-" + hashlib.blake2b(identity, digest_size=16).hexdigest()


def stores_folder(folder: str | os.PathLike[str] | None) -> Path:
    return cache_folder() if folder is None else Path(folder).expanduser().absolute()


def open_on_disk(folder: Path, about: Mapping[str, Any]) -> LogFiles:
    """The files of the store that `about` describes. It is made if it is new."""
    path = private_folder(folder / store_name(about))
    files = LogFiles(*(open_private(path / name) for name in ("images", "index", _ABOUT)))
    with suppress(OSError):  # others have it open, or the disk is full
        fcntl.flock(files.presence, fcntl.LOCK_EX | fcntl.LOCK_NB)
        reclaim(files)
    fcntl.flock(files.presence, fcntl.LOCK_SH)
    if files.presence.read() != (text := json.dumps({"format": FORMAT, **about}).encode()):
        files.presence.truncate(os.pwrite(files.presence.fileno(), text, 0))
    return files


class StoreInfo(NamedTuple):
    path: Path
    about: dict[str, Any]
    """Empty if it cannot be read."""
    images: int | None
    """None in another format than ours."""
    bytes: int

    @classmethod
    def at(cls, path: Path) -> Self:
        about, images = {}, None
        with suppress(OSError, ValueError, TypeError):
            about = dict(json.loads((path / _ABOUT).read_bytes()))
            if about.get("format") == FORMAT:
                with (path / "index").open("rb") as index:
                    images = int(current(read_records(index.fileno())).sum())
        return cls(path, about, images, sum(f.lstat().st_blocks * 512 for f in path.iterdir()))

    def remove(self) -> None:
        """Loaders that have it open go on, and its space is free once they end."""
        shutil.rmtree(self.path)


def stores_in(folder: Path) -> Iterator[StoreInfo]:
    """This user's, in any format."""
    for path in sorted(folder.glob("images-*")):
        is_store = _NAME.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
        if is_store and path.stat().st_uid == os.geteuid():
            yield StoreInfo.at(path)
