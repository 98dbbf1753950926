"""The samples of one tar shard: which files belong together, and what they say."""

import io
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from dali_mix.data.folder import is_clutter
from dali_mix.data.formats import has_image_extension
from dali_mix.data.rows import usual_columns
from dali_mix.data.tar_headers import Member
from dali_mix.errors import NoLabelsError

_MAX_ENTRY_BYTES = 1 << 24
_USUAL_OTHERS = frozenset({"cls", "json", "txt"})
"""These spare each sample a look at Pillow's plugins."""
Members = dict[str, Member]
"""One sample's files, by extension."""


def _is_image(extension: str) -> bool:
    return extension not in _USUAL_OTHERS and has_image_extension(f".{extension}")


@cache
def parse_source(source: str) -> tuple[str, str]:
    """The extension and the key of "json:weight"."""
    extension, _, key = source.partition(":")
    return extension.lower().lstrip("."), key


def group_members(
    archive: Iterable[Member], dotted_keys: bool | None
) -> tuple[dict[str, Members], list[str]]:
    """Each sample's files by their shared key, and the names of files that are in no sample."""
    samples: dict[str, Members] = defaultdict(dict)
    for member in archive:
        name = member.name
        # Clutter has a part that starts with a dot or two underscores, and few names do.
        is_odd = name.startswith(".") or "/." in name or "__" in name
        if is_odd and is_clutter(name):
            continue
        if not member.is_plain:
            raise ValueError(f"expected plain files, got the link or special file {name!r}")
        folder, slash, base = name.rpartition("/")
        stem, _, extension = base.rpartition(".") if dotted_keys else base.partition(".")
        members = samples[folder + slash + stem]
        if members.setdefault(extension.lower(), member) is not member:
            raise ValueError(f"expected each name once, got {name!r} twice")
    # A lone README is no sample, while a lone image or label has lost its other half.
    strays = [
        key
        for key, members in samples.items()
        if len(members) == 1 and not any(e == "cls" or _is_image(e) for e in members)
    ]
    names = [member.name for key in strays for member in samples.pop(key).values()]
    return samples, names


def check_no_hidden_samples(samples: Mapping[str, Members]) -> None:
    """Beside 1.jpg, 1.mask.png is a part of the sample, but 1.5.jpg may be another sample."""
    counts = Counter(chain.from_iterable(samples.values()))
    for extension, count in counts.items():
        middle, dot, _ = extension.rpartition(".")
        if dot and _is_image(extension):
            has_label = f"{middle}.cls" in counts or f"{middle}.json" in counts
            if has_label or count < len(samples) or middle.isdecimal():
                name = next(each[extension].name for each in samples.values() if extension in each)
                raise ValueError(
                    f"expected a sample's key to end at its first dot, got {name!r}; pass "
                    f"dotted_keys=True if it is a sample of its own, or dotted_keys=False if it "
                    f"is a part of one"
                )


class SampleReader:
    """Reads one sample's small files, each once."""

    def __init__(self, descriptor: int, key: str, members: Members) -> None:
        self._descriptor, self._key, self._members = descriptor, key, members
        self._contents: dict[str, Any] = {}

    def image(self, extension: str | None) -> str:
        """The image's extension."""
        if extension is None:
            found = [e for e in self._members if "." not in e and _is_image(e)]
        else:
            found = [e for e in self._members if e == parse_source(extension)[0]]
        if len(found) != 1:
            dotted = any("." in e for e in self._members)
            raise ValueError(
                f"expected one image in each sample (image= gives its extension"
                f"{'; dotted_keys=True lets keys hold dots' * dotted}), got {self._summary}"
            )
        return found[0]

    def label(self, source: str | None) -> tuple[str, Any]:
        """Where the label is, and the label."""
        extension, key = parse_source(source or ("cls" if "cls" in self._members else "json"))
        if extension not in self._members:
            raise (ValueError if source else NoLabelsError)(
                f"expected a {source or 'cls or json'} file in each sample (label= gives another "
                f"extension; labeled=False reads none), got {self._summary}"
            )
        label, name = self._content(extension, "a label"), self._members[extension].name
        if key:
            return f"{extension}:{key}", self.entry(f"{extension}:{key}")
        if isinstance(label, dict):
            if len(found := usual_columns("label", label)) != 1:
                raise (ValueError if found else NoLabelsError)(
                    f'expected one label field in {name!r} (label="json:FIELD" names it; '
                    f"labeled=False reads none), got the fields {list(label)}"
                )
            return f"{extension}:{found[0]}", label[found[0]]
        if isinstance(label, str) and not (label := label.strip()):
            raise ValueError(f"expected a label in {name!r}, but it is empty")
        return extension, label

    def entry(self, source: str) -> Any:
        """A file's text or array, or what JSON holds."""
        extension, key = parse_source(source)
        if extension not in self._members:
            raise ValueError(f"expected a {extension} file in each sample, got {self._summary}")
        content = self._content(extension, "text, JSON or an npy array")
        if key and not (isinstance(content, dict) and key in content):
            found = list(content) if isinstance(content, dict) else content
            name = self._members[extension].name
            raise ValueError(f"expected the field {key!r} in {name!r}, got {found!r:.200}")
        return content[key] if key else content

    @property
    def _summary(self) -> str:
        return f"{self._key!r} with {list(self._members)}"

    def _content(self, extension: str, what: str) -> Any:
        if extension not in self._contents:
            member = self._members[extension]
            try:
                self._contents[extension] = self._parse(member, extension)
            except (ValueError, RecursionError, EOFError, MemoryError) as error:
                raise ValueError(f"expected {what} in {member.name!r}, but {error}") from None
        return self._contents[extension]

    def _parse(self, member: Member, extension: str) -> Any:
        if member.size > _MAX_ENTRY_BYTES:
            raise ValueError(f"it has more than {_MAX_ENTRY_BYTES:,} bytes")
        content = member.content or os.pread(self._descriptor, member.size, member.offset)
        if extension.endswith("npy"):
            array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
            if array.dtype.kind not in "biuf":
                raise ValueError(f"it holds {array.dtype}")
            return array.tolist()
        text = content.decode().removeprefix("\ufeff")  # the "utf-8-sig" codec is slow
        return json.loads(text) if extension.endswith("json") else text.rstrip("\r\n")
