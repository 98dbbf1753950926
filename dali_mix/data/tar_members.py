"""Reads members of tar shards by their offsets."""

import marshal
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dali_mix.data.ranges import read_ranges
from dali_mix.data.tar_index import ShardIndex
from dali_mix.data.versions import file_stamp, stamp_of
from dali_mix.errors import reason_for

_OPEN_AT_ONCE, _READS_IN_FLIGHT = 64, 8


def digest_of(index: ShardIndex) -> int:
    """Of a shard's samples: their names, places and labels."""
    return zlib.crc32(marshal.dumps(index[1:], 2))  # later versions depend on what is shared


@dataclass
class Shard:
    """A shard as it was when its data set was made."""

    path: str
    stamp: list[int]
    digest: int
    refused: list[int] | None = None
    """The last stamp that came with other samples."""

    def current_stamp(self) -> str | None:
        """None unless the shard is still as it was."""
        with suppress(OSError):
            if stamp_of(status := os.stat(self.path)) == self.stamp:
                return file_stamp(status)
        return None

    def check_unchanged(self, descriptor: int, index_of: Callable[[str], ShardIndex]) -> None:
        """Raises OSError if the old offsets might give other samples' images."""
        stamp = stamp_of(os.fstat(descriptor))
        if stamp == self.stamp:
            return
        # Either it was rewritten and given its old date, or only its owner, mode or links changed.
        if stamp[:2] == self.stamp[:2] and stamp != self.refused:
            with suppress(ValueError):
                index = index_of(self.path)
                if index.stamp == stamp and digest_of(index) == self.digest:
                    self.stamp = stamp
                    return
        self.refused = stamp
        raise OSError("its shard has changed since the data set was made")


class TarMembers:
    """One member for each sample of some shards: where it lies, and how to read it."""

    def __init__(
        self,
        shards: Sequence[Shard],
        counts: Sequence[int],
        offsets: Sequence[int],
        lengths: Sequence[int],
        index_of: Callable[[str], ShardIndex],
    ) -> None:
        """`counts` has an item for each shard; `offsets` and `lengths` have one for each sample."""
        self._shards, self._ends, self._index_of = shards, np.cumsum(counts), index_of
        self._offsets, self.lengths = np.asarray(offsets), np.asarray(lengths)

    def shard_of(self, index: int) -> int:
        return int(self._ends.searchsorted(index, side="right"))

    def stamps(self, indices: np.ndarray) -> list[str | None]:
        """For each member, what changes whenever its content may have."""
        owners = self._ends.searchsorted(indices, side="right").tolist()
        stamps = {owner: self._shards[owner].current_stamp() for owner in set(owners)}
        places = zip(owners, self._offsets[indices].tolist(), strict=True)
        return [stamps[owner] and f"{stamps[owner]} {offset}" for owner, offset in places]

    def read(self, indices: np.ndarray) -> "MemberBatch":
        return MemberBatch(self, indices)

    def read_into(self, indices: np.ndarray, target: np.ndarray) -> dict[int, OSError]:
        """Lays the members end to end. Gives the errors of those that it cannot read, by place."""
        offsets, lengths = self._offsets[indices], self.lengths[indices]
        starts, owners = lengths.cumsum() - lengths, self._ends.searchsorted(indices, side="right")
        shards, errors = sorted(set(owners.tolist())), {}
        for first in range(0, len(shards), _OPEN_AT_ONCE):
            group = shards[first : first + _OPEN_AT_ONCE]
            places = np.flatnonzero((owners >= group[0]) & (owners <= group[-1]))
            ranges = offsets[places], lengths[places], target, starts[places]
            for within, error in self._read_group(group, owners[places], *ranges).items():
                errors[int(places[within])] = OSError(reason_for(error))
        return errors

    def _read_group(
        self, shards: list[int], owners: np.ndarray, *ranges: Any
    ) -> dict[int, OSError]:
        # The reads of one descriptor take turns, so a batch from few shards needs several of each.
        lanes = -(-min(_READS_IN_FLIGHT, len(owners)) // len(shards))
        opened: list[int] = []
        failed: dict[int, OSError] = {}
        try:
            for shard in shards:
                try:
                    opened.append(os.open(self._shards[shard].path, os.O_RDONLY))
                except OSError as error:
                    failed[shard] = error.with_traceback(None)
                    opened.append(os.open(os.devnull, os.O_RDONLY))
            for _ in range(lanes - 1):
                opened.extend(map(os.dup, opened[: len(shards)]))
            lane = np.arange(len(owners)) % lanes
            descriptors = np.array(opened)[lane * len(shards) + np.searchsorted(shards, owners)]
            errors = read_ranges(descriptors, *ranges)
            # Afterwards, so that a change during the reads shows too.
            for shard, descriptor in zip(shards, opened, strict=False):
                try:
                    self._shards[shard].check_unchanged(descriptor, self._index_of)
                except OSError as error:
                    failed.setdefault(shard, error.with_traceback(None))
        finally:
            for descriptor in opened:
                os.close(descriptor)
        for shard, failure in failed.items():
            errors |= dict.fromkeys(np.flatnonzero(owners == shard).tolist(), failure)
        return errors


class Members(Protocol):
    lengths: np.ndarray

    def read_into(self, indices: np.ndarray, target: np.ndarray, /) -> dict[int, OSError]: ...


class MemberBatch(Sequence[bytes | OSError]):
    """Members that are not read yet, so that the reader can put them straight into DALI's memory.

    As a sequence, it gives each one's content or else the error that reading it met.
    """

    def __init__(self, members: Members, indices: np.ndarray) -> None:
        self._members, self._indices = members, indices
        self.lengths = members.lengths[indices]

    def read_into(self, target: np.ndarray) -> dict[int, OSError]:
        return self._members.read_into(self._indices, target)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, place: Any) -> bytes | OSError:  # type: ignore[override]
        return next(iter(MemberBatch(self._members, self._indices[[place]])))

    def __iter__(self) -> Iterator[bytes | OSError]:
        data = np.empty(self.lengths.sum(), np.uint8)
        errors, start = self.read_into(data), 0
        for place, length in enumerate(self.lengths.tolist()):
            yield errors.get(place) or data[start : start + length].tobytes()
            start += length
