"""The errors for images that cannot be loaded, and for storage that fails."""

import errno
import os
import socket
from collections.abc import Mapping
from http.client import IncompleteRead

_SHORTAGES = {errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOSPC, errno.EAGAIN}
_OUTAGES = {
    *(errno.ENOTCONN, errno.ESTALE, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET),
}


class BadImageError(OSError, ValueError):
    """An image is empty, cut short, not an image, undecodable, unreadable or gone.

    So is one whose header claims more than 2²⁸ (268 million) pixels or a side over 2²⁴, which is
    refused before any memory is taken. Running out of memory or of file descriptors raises its own
    error, and never makes a file bad. `on_error="skip"` logs each bad file once to the `dali_mix`
    logger, and still raises if the data is mostly bad. Cut files load if your program sets
    Pillow's setting for truncated images.

    A JPEG that libjpeg gives up on is bad on every device, even if the crop ends above the damage.
    To find those, a loader searches each JPEG's scan data for stray markers once, and has Pillow
    judge the files with one. It keeps 8 bytes a sample for that, and searches again if a file's
    length, first 256 bytes or last 128 bytes change. JPEG has no checksum, so no decoder can
    detect all damage; `dali-mix check` also names the files that libjpeg warns about.

    An image that needs `value_range` raises this error too, but is never skipped. A dark 16-bit
    image needs none if its values are 8-bit levels times 257. Pillow sets these limits on deep
    files, which a map-style data set can avoid by returning their values as arrays:

    | File | Limit |
    |---|---|
    | deep AVIF and HEIC; compressed TIFF with 16-bit colour planes | `value_range` is an error |
    | 12-bit JPEG; deep JPEG 2000 in colour | bad files |
    | TIFF with float or signed colour, or with 16- or 64-bit floats | bad files |
    """


class StorageError(RuntimeError):
    """A server or the network failed, or refused access. It never counts as a bad file.

    A timeout, a lost connection, a stale mount, and HTTP 408, 429 or 5xx in your own data set
    raise it too. To have such a sample skipped, raise a plain `OSError(...) from None`.
    """


class RefusedError(StorageError):
    """Asking again would not help, as with a missing right."""


class ObjectChangedError(StorageError):
    """A remote object was replaced while it was in use."""


class NoLabelsError(ValueError):
    """Labels were asked for, and the data has none at all."""


class _SampleErrors(Exception):
    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = dict(reasons)
        """By index in the data set."""


class BadSamples(_SampleErrors):
    """Tells the loader which samples failed, so that it can name or replace them."""


class AmbiguousSamples(_SampleErrors, ValueError):
    """Samples that are sound but need one of the loader's arguments. They are never skipped."""


def raise_if_shortage(error: Exception) -> None:
    """Running out of memory or of descriptors is no fault of the file that was being read."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in _SHORTAGES:
        raise error


def http_status(error: BaseException) -> int | None:
    """Wherever each client keeps it."""
    name, response = type(error).__name__, getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif name == "ClientResponseError":  # aiohttp's, which says 400 for a lost connection too
        status = None if (stated := getattr(error, "status", None)) == 400 else stated
    elif response is None and name in ("HTTPError", "HttpError"):  # urllib's and gcsfs's
        status = getattr(error, "code", None)
    else:
        status = getattr(response, "status_code", None)
    return status if isinstance(status, int) and 300 <= status < 600 else None


def _is_outage(error: BaseException) -> bool:
    if status := http_status(error):
        return status in (408, 429) or status >= 500
    if type(error).__name__ in ("ServerDisconnectedError", "ClientPayloadError"):  # aiohttp's
        return True
    outages = ConnectionError | TimeoutError | socket.gaierror | IncompleteRead
    return isinstance(error, outages) or getattr(error, "errno", None) in _OUTAGES


def raise_if_outage(error: BaseException, what: str) -> None:
    """A drive or server that is out of reach is no fault of the file that was being read."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if _is_outage(cause):
            # A client's own message may quote a signed URL.
            number, status = getattr(cause, "errno", None), http_status(cause)
            why = os.strerror(number) if number in errno.errorcode and number else None
            why = f"HTTP {status}" if status else why or type(cause).__name__
            message = printable(f"cannot read {what}: its storage failed ({why})")
            raise StorageError(message) from None
        seen.append(cause)
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)


def reason_for(error: Exception, what: str = "an image") -> str:
    """Why an image failed, without its path, which the message around it gives.

    It first raises for a shortage or an outage, so that no caller can blame an image for one.
    """
    raise_if_shortage(error)
    raise_if_outage(error, what)
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def printable(text: str) -> str:
    """With escapes for what would break a line, steer a terminal or fail to encode."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
