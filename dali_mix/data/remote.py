"""The one way to remote objects: any URL that fsspec knows, with retries.

A missing object raises FileNotFoundError. Every other failure of the server or the network raises
`StorageError`, which is never taken for a bad sample. Show a URL only as `urls.public_name` gives
it, and store it only as `urls.stable_key` does.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

from dali_mix.data import retries, urls
from dali_mix.data.http import Transfer, links_in, open_session
from dali_mix.data.parallel import scan
from dali_mix.data.retries import BadResponse, with_retries, within_timeout
from dali_mix.errors import ObjectChangedError, StorageError, printable

StorageOptions = Mapping[str, Any]
_CLIENTS = {
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    "hf": ("huggingface_hub", "hf"),
}
"""For each scheme, the module that it needs and the extra that installs it."""
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "xet_hash", "mtime", "created")
_WILDCARD = re.compile(r"[*?[]")
_MAX_CONNECTIONS, _PART_BYTES = 512, 1 << 24

_filesystems: dict[tuple[int, str, str], list[Any]] = {}
"""By process, server and options. None is ever dropped: in a forked child, that would close the
parent's connections."""


@dataclass(frozen=True)
class ObjectInfo:
    size: int
    version: str
    """An ETag, a generation or a time. Empty where the server gives none."""


@dataclass(frozen=True)
class Entry:
    url: str = field(repr=False)
    name: str
    is_folder: bool


def _plain_version(version: object) -> str:
    return str(version).removeprefix("W/").strip('"')


def _changed(url: str) -> ObjectChangedError:
    return ObjectChangedError(
        printable(f"{urls.public_name(url)} has changed since it was first read")
    )


class _Seen:
    """An object's size and version, which all answers about it must agree on."""

    def __init__(self, url: str, expected: ObjectInfo | None) -> None:
        self.url = url
        self.size = expected.size if expected else None
        self.version = expected.version if expected else ""

    def check(self, size: int | None, version: str) -> None:
        version = _plain_version(version)
        resized = size is not None and self.size is not None and size != self.size
        if resized or (version and self.version and version != self.version):
            raise _changed(self.url)
        self.size, self.version = self.size if size is None else size, version or self.version


def _connect(url: str, options: dict[str, Any]) -> Any:
    import fsspec

    is_s3 = urls.scheme_of(url) in ("s3", "s3a")
    if urls.is_http(url):
        options = {"get_client": open_session} | options
    elif is_s3:  # one request for each read, and our retries in place of two more layers of them
        config = {"max_pool_connections": _MAX_CONNECTIONS, "retries": {"total_max_attempts": 1}}
        config |= options.get("config_kwargs", {})
        options = {"max_concurrency": 1} | options | {"config_kwargs": config}
    filesystem, _ = fsspec.url_to_fs(
        "http://" if urls.is_http(url) else url, **options | {"skip_instance_cache": True}
    )
    if is_s3:
        filesystem.retries, filesystem.read_timeout = 1, retries.TIMEOUT_SECONDS
        filesystem.connect()  # or each of the first threads would make a client
    return filesystem


def check_client(url: str) -> None:
    """Raises ImportError if the URL's client is not installed, and ValueError if there is none."""
    import fsspec

    scheme = urls.scheme_of(url)
    if scheme in _CLIENTS:
        module, extra = _CLIENTS[scheme]
        if find_spec(module) is None:
            raise ImportError(f'{scheme}:// URLs need {module}: pip install "dali_mix[{extra}]"')
    elif scheme in {*fsspec.available_protocols(), *fsspec.registry}:
        fsspec.get_filesystem_class(scheme)  # its error names the package
    else:
        raise ValueError(
            f"expected a URL that fsspec knows, such as https:// or s3://, "
            f"got {printable(urls.public_name(url))}"
        )


class Remote:
    """Reads URLs with one set of fsspec's `storage_options`. Threads and forks may share it.

    Where `expect` is given, an object with another size or version raises `ObjectChangedError`.
    """

    def __init__(self, storage_options: StorageOptions | None = None) -> None:
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__
            raise ValueError(f"expected storage_options to be a dict, got a {kind}")
        self._options = dict(storage_options or {})
        self._token: str | None = None

    def _options_for(self, url: str) -> dict[str, Any]:
        """As in fsspec's chained URLs, each scheme may have its own: {"s3": {...}, "https": ...}"""
        if self._options.keys() <= _CLIENTS.keys():
            return dict(self._options.get(urls.scheme_of(url), {}))
        return self._options

    def filesystem(self, url: str) -> Any:
        """This process's fsspec client. Its own methods neither retry nor hide secrets."""
        if self._token is None:
            from fsspec.utils import tokenize

            self._token = tokenize(self._options, retries.TIMEOUT_SECONDS)
        server = urls.scheme_of(url) if urls.is_http(url) else "/".join(url.split("/", 3)[:3])
        made = _filesystems.setdefault((os.getpid(), server, self._token), [])
        if not made:
            check_client(url)
            made.append(with_retries("reach", url, lambda: _connect(url, self._options_for(url))))
        return made[0]

    def info(self, url: str) -> ObjectInfo:
        filesystem = self.filesystem(url)
        if not urls.is_http(url):
            return with_retries("read", url, lambda: _fresh_info(filesystem, url))
        # A URL that is signed for GET refuses HEAD.
        seen = _Seen(url, None)
        transfer = self._transfer(seen, 0, 1, len)
        if seen.size is None and transfer.position:
            seen.size = self._transfer(seen, 0, None, len).position
        return ObjectInfo(seen.size or 0, seen.version)

    def read(
        self, url: str, start: int = 0, end: int | None = None, expect: ObjectInfo | None = None
    ) -> bytes:
        """The bytes from `start` up to `end`, or fewer where the object ends before."""
        if start < 0 or (end is not None and end < start):
            raise ValueError(f"expected 0 <= start <= end, got {start} and {end}")
        if start == end or (expect and start >= expect.size):
            return b""
        if urls.is_http(url):
            parts: list[bytes] = []
            self._transfer(_Seen(url, expect), start, end, parts.append)
            return b"".join(parts)
        return self._read_part(url, start, end, expect, checks_version=True)

    def _read_part(
        self, url: str, start: int, end: int | None, expect: ObjectInfo | None, checks_version: bool
    ) -> bytes:
        filesystem = self.filesystem(url)

        def request() -> bytes:
            try:
                options = {}
                if urls.scheme_of(url) == "hf":
                    # No 5 MB read ahead, and no size from an old listing.
                    size = (expect or _fresh_info(filesystem, url)).size
                    options = {"cache_type": "none", "size": size}
                content = filesystem.cat_file(url, start=start or None, end=end, **options)
                if expect and len(content) != min(end or expect.size, expect.size) - start:
                    raise BadResponse("the response was cut short")
            except Exception:
                if expect:  # the range may lie past the end of another version
                    _check_unchanged(filesystem, url, expect)
                raise
            if expect and checks_version:
                _check_unchanged(filesystem, url, expect)
            return content

        return with_retries("read", url, request)

    def stream(self, url: str, write: Callable[[bytes], object], expect: ObjectInfo) -> None:
        """Hands the whole object to `write`, in order. A failure repeats no part.

        The parts are known to be of one version only once it has returned.
        """
        if urls.is_http(url):
            self._transfer(_Seen(url, expect), 0, None, write)
            return
        for start in range(0, expect.size, _PART_BYTES):
            end = min(start + _PART_BYTES, expect.size)
            write(self._read_part(url, start, end, expect, checks_version=end == expect.size))

    def identity(self, url: str) -> list[str]:
        """For file names. One bucket's name may be another bucket at another endpoint."""
        options = self._options_for(url)
        options = options | options.get("client_kwargs", {})
        return [urls.stable_key(url), str(options.get("endpoint_url", options.get("endpoint")))]

    def write(self, url: str, content: bytes) -> None:
        if urls.is_http(url):
            raise StorageError(printable(f"cannot write {urls.public_name(url)} over HTTP"))
        filesystem = self.filesystem(url)
        with_retries("write", url, lambda: filesystem.pipe_file(url, content))

    def entries(self, folder: str) -> list[Entry]:
        """What lies directly in a folder, by name. On HTTP, the links of its index page."""
        inside = urls.join(folder, "")
        if urls.is_http(folder):
            links = [(n.rstrip("/"), n.endswith("/")) for n in links_in(self.read(inside), inside)]
            found = [Entry(urls.join(folder, n), unquote(n), nested) for n, nested in links]
        else:
            filesystem = self.filesystem(folder)
            found = with_retries("list", folder, lambda: list(_listed(filesystem, inside)))
        return sorted(found, key=lambda entry: entry.name)

    def glob(self, pattern: str) -> list[Entry]:
        """The objects that match, sorted. `**` stands for any depth of folders.

        fsspec's own glob passes over the folders that it fails to list.
        """
        start, query = urls.split_query(pattern)
        scheme, _, rest = start.partition("://")
        parts = rest.split("/")
        wild = (place for place in range(1, len(parts)) if _WILDCARD.search(parts[place]))
        fixed = next(wild, len(parts) - 1)
        level = [(f"{scheme}://{'/'.join(parts[:fixed])}{query}", parts[fixed:])]
        found: set[Entry] = set()
        while level:
            listed = list(scan(lambda each: self._match(*each), level, "Listing", len(level)))
            found.update(entry for objects, _ in listed for entry in objects)
            level = [below for _, folders in listed for below in folders]
        return sorted(found, key=lambda entry: entry.url)

    def _match(
        self, folder: str, parts: list[str]
    ) -> tuple[list[Entry], list[tuple[str, list[str]]]]:
        """The folder's objects that match, and the subfolders to search, each with its pattern."""
        try:
            entries = self.entries(folder)
        except FileNotFoundError:
            return [], []
        objects, folders = [], []
        deep = parts[0] == "**"
        first, *rest = (parts[1:] or ["*"]) if deep else parts
        for entry in entries:
            matches = fnmatchcase(entry.name, unquote(first) if urls.is_http(folder) else first)
            if matches and not entry.is_folder and not rest:
                objects.append(entry)
            if matches and entry.is_folder and rest:
                folders.append((entry.url, rest))
            if deep and entry.is_folder:
                folders.append((entry.url, parts))
        return objects, folders

    def _transfer(
        self, seen: _Seen, start: int, end: int | None, write: Callable[[bytes], object]
    ) -> Transfer:
        filesystem = self.filesystem(seen.url)
        transfer = Transfer(seen.url, start, end, write, seen.check)

        def request() -> None:
            transfer.run(filesystem)
            # Without a stated length, a lost connection looks like the end.
            if seen.size is not None and transfer.position < min(end or seen.size, seen.size):
                raise BadResponse("the response was cut short")

        with_retries("read", seen.url, request, lambda: transfer.position)
        return transfer


def _fresh_info(filesystem: Any, url: str) -> ObjectInfo:
    if urls.scheme_of(url) == "hf":  # or it would list the whole folder again for each file
        details = within_timeout(lambda: filesystem.info(url, refresh=True, expand_info=True))
    else:
        filesystem.invalidate_cache(url)
        details = filesystem.info(url)
    if details["type"] == "directory":
        raise FileNotFoundError
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    return ObjectInfo(int(details["size"]), _plain_version(version))


def _check_unchanged(filesystem: Any, url: str, expected: ObjectInfo) -> None:
    """After a read: the bytes were of the expected version if the object still is."""
    now = _fresh_info(filesystem, url)
    _Seen(url, expected).check(now.size, now.version)


def _listed(filesystem: Any, folder: str) -> Iterator[Entry]:
    filesystem.invalidate_cache(folder)
    for details in filesystem.ls(folder, detail=True):
        path, is_folder = details["name"], details["type"] == "directory"
        # S3 lists an object as its own content, and a console's marker for the folder too.
        is_itself = folder.rstrip("/").endswith("://" + path.rstrip("/"))
        if not is_itself:
            name = path.rstrip("/").rpartition("/")[2]
            yield Entry(folder + name, name, is_folder)
