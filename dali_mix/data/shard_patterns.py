"""Finds the shards that a folder, a glob or a pattern with braces names."""

import glob
import math
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from dali_mix.data import urls
from dali_mix.data.folder import is_clutter
from dali_mix.data.paths import FilePath
from dali_mix.data.remote import Remote
from dali_mix.data.rows import listing
from dali_mix.data.split_names import splits_in
from dali_mix.errors import RefusedError

INDEX_FILE = "dali_mix_index.json"
_RANGE = re.compile(r"\{-?(\d+)\.\.-?(\d+)")
_MAX_SHARDS = 1_000_000


def has_urls(shards: object) -> bool:
    listed = shards if isinstance(shards, Collection) and not isinstance(shards, str) else [shards]
    return any(map(urls.is_url, listed))


def find_shards(
    shards: FilePath | Iterable[FilePath], suffix: str, remote: Remote | None
) -> tuple[list[str], list[str]]:
    """The shards, and a note on whatever else lies in a folder that was given."""
    given = [shards] if isinstance(shards, str | os.PathLike) else shards
    patterns = [os.fspath(each) for each in given]
    found: list[str] = []
    others: list[str] = []
    if any("://" in name and not urls.is_url(name) for name in patterns):
        raise ValueError(  # and not quoted, since a command may hold a secret anywhere
            'expected a path or a plain URL, got a URL inside other text, as with "pipe:" or '
            '"simplecache::"; pass the URL alone, and any credentials in storage_options'
        )
    for name in (name for each in patterns for name in _without_braces(each)):
        if urls.is_url(name) and not remote:
            raise ValueError("expected shards' URLs in a list, got them from an iterator")
        if (inside := _inside(name, remote)) is not None:
            kept = {path for path in inside if _base(path).lower().endswith(suffix)}
            found += _checked(name, sorted(kept), suffix)
            rest = (_base(path) for path in inside if path not in kept)
            others += sorted(n for n in rest if not is_clutter(n) and n != INDEX_FILE)
        elif remote and urls.is_url(name) and glob.has_magic(_path_of(name)):
            found += _checked(name, [entry.url for entry in remote.glob(name)], suffix)
        elif urls.is_url(name) or os.path.isfile(name):
            found.append(name)
        else:
            found += _checked(name, sorted(glob.glob(name)), suffix)
    if not found:
        raise ValueError("expected shards with images, got an empty list")
    note = f"left out, since they are not {suffix} files: {listing(others)}"
    return found, [note] if others else []


def _base(path: str) -> str:
    return os.path.basename(urls.public_name(path))


def _path_of(url: str) -> str:
    """Without the host, whose brackets are no wildcards."""
    return urls.public_name(url).partition("://")[2].partition("/")[2]


def _inside(name: str, remote: Remote | None) -> list[str] | None:
    """A folder's content, or None for anything else. A URL without an extension may be either."""
    if not remote or not urls.is_url(name):
        return glob.glob(os.path.join(glob.escape(name), "*")) if os.path.isdir(name) else None
    if "." in (path := _path_of(name)).rpartition("/")[2] or glob.has_magic(path):
        return None
    with suppress(FileNotFoundError, RefusedError):
        return [entry.url for entry in remote.entries(name)] or None
    return None


def _without_braces(pattern: str) -> Iterable[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    from braceexpand import braceexpand

    spans = (abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(pattern))
    shown = urls.public_name(pattern)
    if math.prod(spans) > _MAX_SHARDS:
        raise ValueError(f"expected at most {_MAX_SHARDS:,} shards, got the pattern {shown}")
    with suppress(ValueError):  # whose message quotes a URL's signature
        return braceexpand(pattern, escape=False)
    raise ValueError(f"expected braces in pairs, got the pattern {shown}")


def _checked(pattern: str, matches: list[str], suffix: str) -> list[str]:
    matches = [
        path for path in matches if not is_clutter(_base(path)) and _base(path) != INDEX_FILE
    ]
    if not matches:
        hint = "; a server without index pages needs braces, as in {000..146}"
        raise FileNotFoundError(
            f"expected {suffix[1:]} shards, but no file matches {urls.public_name(pattern)}"
            f"{hint * urls.is_http(pattern)}"
        )
    found = [_path_of(path) if urls.is_url(path) else path for path in matches]
    shared = os.path.commonpath([os.path.dirname(path) for path in found])
    splits = {splits_in(os.path.relpath(path, shared or ".")): path for path in reversed(found)}
    if len(splits) > 1:
        names = sorted(os.path.relpath(path, shared or ".") for path in splits.values())
        raise ValueError(
            f"expected the shards of one split, got {listing(names)} in {shared or '.'}; pick one "
            f'with a pattern such as "*train*{suffix}", or pass a list of patterns to join them'
        )
    return matches
