"""Tells URLs from paths, and gives them names that hold no secret."""

import hashlib
import re

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# A cloud's secret key may hold slashes. `host:80/a@2x.png` holds no password.
_LOGIN = re.compile(r"[^/?#]*@|[^/:?#\[]*:(?!\d*(?:[/?#]|$))[^@]*@")
_IN_TEXT = re.compile(_SCHEME.pattern + r"""[^\s'"]*""")
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid"
    r"|googleaccessid|access_token|sig|s[eprtv]|spr|sk(oid|tid|[estv]))=",
    re.IGNORECASE,
)
"""Not a plain `token`, which on some servers says which object is meant."""


def is_url(path: object) -> bool:
    return isinstance(path, str) and _SCHEME.match(path) is not None


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()


def is_http(url: str) -> bool:
    return scheme_of(url) in ("http", "https")


def split_query(url: str) -> tuple[str, str]:
    """The second part starts with its "?". Only HTTP has queries: elsewhere "?" is a wildcard."""
    start, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return start, mark + query


def _without_login(url: str) -> str:
    scheme, _, rest = url.partition("://")
    login = None if scheme == "hf" else _LOGIN.match(rest)  # the Hub's "@" marks a revision
    return f"{scheme}://{rest[login.end() :]}" if login else url


def public_name(path: str) -> str:
    """For messages: a URL without its login and query. A local path stays as it is."""
    return split_query(_without_login(path))[0] if is_url(path) else path


def check_local(path: object) -> None:
    if is_url(path):
        raise FileNotFoundError(
            f"expected local data, got the URL {public_name(str(path))}; only dm.TarShards, "
            f"dm.ParquetShards and dm.ImageList read URLs"
        )


def without_secrets(text: str) -> str:
    """With the public name in place of each URL."""
    return _IN_TEXT.sub(lambda found: public_name(found[0]), text)


def stable_key(url: str) -> str:
    """For states and file names: a hash that stays the same when the URL is signed again."""
    start, query = split_query(_without_login(url))
    kept = [part for part in query[1:].split("&") if part and not _SIGNING.match(part)]
    text = "&".join([start, *kept]).encode("utf-8", "surrogateescape")
    return hashlib.blake2b(text, digest_size=16).hexdigest()


def join(folder: str, name: str) -> str:
    """`name` below `folder`, whose query stays at the end."""
    start, query = split_query(folder)
    return f"{start.removesuffix('/')}/{name}{query}"


def parent(url: str) -> str:
    start, query = split_query(url)
    return start.rpartition("/")[0] + query
