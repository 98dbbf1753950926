"""Repeats a request that failed for a passing cause, and names the cause without any secret."""

import errno
import json
import logging
import os
import random
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from http.client import responses

from dali_mix.data.urls import public_name
from dali_mix.errors import RefusedError, StorageError, http_status, printable

ATTEMPTS = 9
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.25, 60.0
TIMEOUT_SECONDS = 30.0
"""For a connection to open, and for each next byte. A long download is never cut short."""
STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""Once its event is set, this thread's requests raise `CancelledError` and are not repeated."""

_LOCAL_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EMFILE, errno.ENFILE}
_HINTS = {
    401: "; check the credentials in storage_options",
    403: "; check the credentials in storage_options, or whether a signed URL has expired",
}
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone, and differs by rank
_log = logging.getLogger("dali_mix")


class BadResponse(Exception):
    """An answer that is of no use. Its text is ours, and safe to show."""

    def __init__(self, text: str = "", status: int | None = None, pause: float = 0) -> None:
        super().__init__(text)
        self.status, self.pause = status, pause


def stop_event() -> threading.Event:
    return STOP.get() or threading.Event()


def within_timeout[T](request: Callable[[], T]) -> T:
    """For a short request to a client that would wait for ever. One that is late is left behind."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="dali_mix_request", daemon=True).start()
    return future.result(TIMEOUT_SECONDS)


def _causes(error: BaseException | None) -> list[BaseException]:
    found: list[BaseException] = []
    while error is not None and error not in found:
        found.append(error)
        error = error.__cause__
    return found


def _status_of(error: BaseException) -> int | None:
    if isinstance(error, BadResponse):
        return error.status
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs keeps no status
        return 403
    return next(filter(None, map(http_status, _causes(error))), None)


def _describe(error: Exception, status: int | None) -> str:
    """Clients' own messages quote URLs and headers, so only their codes and types are shown."""
    if status:
        return f"HTTP {status} {responses.get(status, '')}".rstrip() + _HINTS.get(status, "")
    if isinstance(error, BadResponse) or "unexpected keyword argument" in str(error):
        return str(error)
    if isinstance(error, TimeoutError):
        return "the server did not answer in time"
    name, number = type(error).__name__, getattr(_causes(error)[-1], "errno", None)
    if "Credentials" in name:
        return f'{name}; give storage_options, such as {{"anon": True}} for a public S3 bucket'
    if "Payload" in name or "IncompleteRead" in name:
        return "the response was cut short"
    plain = number in errno.errorcode and "SSL" not in name and "Certificate" not in name
    return f"{name} ({os.strerror(number)})" if number and plain else name


def _may_pass(error: Exception, status: int | None) -> bool:
    if status:
        return status in (408, 425, 429) or (status >= 500 and status != 501)
    lasting = TypeError | ValueError | PermissionError | IsADirectoryError | NotImplementedError
    if isinstance(error, lasting):
        return isinstance(error, json.JSONDecodeError)  # half an answer
    return "Credentials" not in type(error).__name__


def _final_error(error: Exception, url: str, action: str, attempts: int) -> Exception | None:
    """What to raise, or None to try again."""
    status, number = _status_of(error), getattr(error, "errno", None)
    if isinstance(error, StorageError | CancelledError | MemoryError):
        return error
    if number in _LOCAL_FAULTS and not status:
        return OSError(number, os.strerror(number))
    if status in (404, 410) or (isinstance(error, FileNotFoundError) and not status):
        return FileNotFoundError(errno.ENOENT, "No such object", public_name(url))
    text = printable(f"cannot {action} {public_name(url)}: {_describe(error, status)}")
    if not _may_pass(error, status):
        return RefusedError(text)
    if attempts >= ATTEMPTS:
        return StorageError(f"{text}, after {attempts} attempts")
    _log.debug("%s; trying again", text)
    return None


def with_retries[T](
    action: str, url: str, request: Callable[[], T], progress: Callable[[], int] = int
) -> T:
    """Raises FileNotFoundError or `StorageError`. An attempt that makes `progress` is free."""
    stop, attempts, reached = stop_event(), 0, progress()
    while not stop.is_set():
        try:
            return request()
        except Exception as error:
            attempts = 1 if progress() > reached else attempts + 1
            reached = max(reached, progress())
            final = _final_error(error, url, action, attempts)
            asked = error.pause if isinstance(error, BadResponse) else 0
        if final:  # out here, so that the client's error is not its context
            try:
                raise final
            finally:
                del final  # its traceback holds this frame
        pause = FIRST_PAUSE_SECONDS * 2 ** (attempts - 1) * _jitter.uniform(0.5, 1)
        stop.wait(min(max(pause, asked), MAX_PAUSE_SECONDS))
    raise CancelledError
