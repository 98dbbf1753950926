"""Requests on the session of fsspec's HTTP file system.

That file system's own methods report every outage as a missing file, and take a whole object for
the range that was asked for. Here the status and the headers of each answer are checked.
"""

import asyncio
import html
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import Any
from urllib.parse import quote, urljoin

from dali_mix.data import retries
from dali_mix.data.retries import BadResponse
from dali_mix.data.urls import public_name

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)["']""", re.IGNORECASE)
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_BUFFER_BYTES, _POLL_SECONDS = 1 << 20, 0.25


async def open_session(**options: Any) -> Any:
    import aiohttp

    seconds = retries.TIMEOUT_SECONDS
    defaults: dict[str, Any] = {
        "timeout": aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds),
        "requote_redirect_url": False,  # a signature covers the URL as it is written
        "read_bufsize": _BUFFER_BYTES,
    }
    if "connector" not in options:  # the callers bound the requests in flight
        defaults["connector"] = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(**defaults | options)


def _widen_reads(transport: Any) -> None:
    """asyncio takes 256 KiB at a time. On a fast link its loop is then a quarter of the work."""
    if hasattr(transport, "max_size"):
        transport.max_size = _BUFFER_BYTES


def _quoted(url: str) -> str:
    """Escapes only what cannot be sent, since a signature covers the rest."""
    escaped = _LONE_PERCENT.sub("%25", url)
    return quote(escaped, safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape")


def links_in(page: bytes, folder: str) -> list[str]:
    """The names that an index page lists in its own folder. Those of folders end with a slash."""
    base = _quoted(public_name(folder))
    links = _LINK.findall(page.decode("utf-8", "surrogateescape"))
    targets = (urljoin(base, _quoted(html.unescape(link))) for link in links)
    names = {target[len(base) :] for target in targets if target.startswith(base)}
    return sorted(name for name in names if name and "/" not in name[:-1])


class Transfer:
    """The bytes from `start` to `end` of one object. A further `run` goes on where one failed."""

    def __init__(
        self,
        url: str,
        start: int,
        end: int | None,
        write: Callable[[bytes], object],
        check: Callable[[int | None, str], None],
    ) -> None:
        """`check` hears each answer's size and version before any of its bytes are written."""
        self.position = start
        self._url, self._end, self._write, self._check = url, end, write, check

    def run(self, filesystem: Any) -> None:
        """Unlike fsspec's `sync`, it ends the request on Ctrl-C and when the loader stops."""
        stop, done = retries.stop_event(), threading.Event()
        future = asyncio.run_coroutine_threadsafe(self.request(filesystem), filesystem.loop)
        future.add_done_callback(lambda _: done.set())
        try:
            while not done.wait(_POLL_SECONDS):
                if stop.is_set():
                    raise CancelledError
            future.result()
        finally:
            future.cancel()
            del future  # its exception's traceback would hold this frame in a cycle

    async def request(self, filesystem: Any) -> None:
        from yarl import URL

        options = filesystem.kwargs | {"raise_for_status": False}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if self.position or self._end is not None:
            headers["Range"] = f"bytes={self.position}-{'' if self._end is None else self._end - 1}"
        session, url = await filesystem.set_session(), URL(_quoted(self._url), encoded=True)
        async with session.get(url, headers=headers, **options) as response:
            at, size = self._accept(response.status, response.headers)
            if response.status == 416:  # the range starts past the end
                return
            _widen_reads(response.connection and response.connection.transport)
            end = min((each for each in (self._end, size) if each is not None), default=None)
            async for chunk in response.content.iter_any():
                wanted = chunk[self.position - at : None if end is None else max(end - at, 0)]
                self._write(wanted)
                self.position, at = self.position + len(wanted), at + len(chunk)
                if end is not None and at >= end:
                    return

    def _accept(self, status: int, headers: Mapping[str, str]) -> tuple[int, int | None]:
        """Where in the object the body starts, and the object's size if it is stated."""
        if status not in (200, 206, 416):
            pause = headers.get("Retry-After", "")
            text = f"HTTP {status} in place of the object"
            raise BadResponse(text, status, int(pause) if pause.isdecimal() else 0)
        if status == 200:
            packed = headers.get("Content-Encoding", "identity") != "identity"
            first, size = "0", "" if packed else headers.get("Content-Length", "")
        else:
            stated = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
            first, size = stated.groups("0") if stated else ("0", "")
            if status == 206 and (not stated or int(first) > self.position):
                raise BadResponse("the server sent another range than was asked for")
        total = int(size) if size.isdecimal() else None
        if status != 416:
            self._check(total, headers.get("ETag") or headers.get("Last-Modified", ""))
        return int(first), total
