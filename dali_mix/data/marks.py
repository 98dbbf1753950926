"""Checksums that tell one data set from another."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

_UNREAD = "-"


class Glimpse(list[Any]):
    """The buffers read from one sample. They are missing or empty if it could not be read."""


def digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def alike(ours: str, theirs: str) -> bool:
    """Whether the words are the same, but for glimpses that one side could not read."""
    first, second = ours.split(), theirs.split()
    pairs = zip(first, second, strict=True)
    return len(first) == len(second) and all(a == b or _UNREAD in (a, b) for a, b in pairs)


class Marks(NamedTuple):
    fingerprint: str
    """Of everything."""
    outline: str
    """Of all but the glimpses, so that a failed read does not change it."""
    glimpses: str
    """A word for each: its checksum, or "-" where it could not be read."""

    @classmethod
    def of(cls, length: int, identity: Sequence[Any]) -> "Marks":
        """From buffers and `Glimpse`s."""
        everything, outline, glimpses = [length], [length], []
        for part in identity:
            if isinstance(part, Glimpse):
                sums = list(map(zlib.crc32, part))
                glimpses.append(digest(sums) if sums and all(sums) else _UNREAD)
            else:
                sums = [zlib.crc32(part)]
                outline += sums
            everything += sums
        return cls(digest(everything), digest(outline), " ".join(glimpses))

    @property
    def words(self) -> str:
        """To compare with `alike`."""
        return f"{self.outline} {self.glimpses}".strip()

    def agree_with(self, other: "Marks") -> bool:
        """Whether nothing differs, but for samples that one side could not read."""
        return self.fingerprint == other.fingerprint or alike(self.words, other.words)
