"""Checksums that tell one data set from another."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple


class Glimpse(list[Any]):
    """The buffers read from one sample. They are missing or empty if it could not be read."""


def digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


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
                glimpses.append(digest(sums) if sums and all(sums) else "-")
            else:
                sums = [zlib.crc32(part)]
                outline += sums
            everything += sums
        return cls(digest(everything), digest(outline), " ".join(glimpses))

    def agree_with(self, other: "Marks") -> bool:
        """Whether nothing differs, but for samples that one side could not read."""
        pairs = zip(self.glimpses.split(), other.glimpses.split(), strict=False)
        alike = all(ours == theirs or "-" in (ours, theirs) for ours, theirs in pairs)
        return self.fingerprint == other.fingerprint or (self.outline == other.outline and alike)
