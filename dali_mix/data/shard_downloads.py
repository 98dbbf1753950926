"""Which shards to load ahead of their batches, as far as the download folder has room."""

import errno
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from weakref import WeakSet

import numpy as np

from dali_mix.data.shard_files import ShardFiles
from dali_mix.data.shard_folder import ADVICE
from dali_mix.data.shard_loads import Load, ShardLoads

_SAMPLES_AHEAD, _SHARDS_AHEAD = 4096, 32
_SHARE_AHEAD = 0.9
"""Of the folder's limit. The rest is for indexes, and for shards that are being unpacked."""


class Downloads:
    """One process's, for one data set. That gives its `Load` with each call, to avoid a cycle."""

    def __init__(self, files: ShardFiles) -> None:
        self._files, self.loads = files, ShardLoads()
        self.coming: Sequence[int] = ()
        self._in_use: Collection[int] = ()
        self.done = set[int]()
        """Shards that were loaded with their images since they came into the plan."""
        self.users = WeakSet["StepPrefetcher"]()
        """One for each open loader."""

    def plan(self, coming: Sequence[int], in_use: Collection[int], load: Load) -> None:
        """For the order that goes through the shards by windows."""

        def load_if_room(shard: int) -> None:
            """Unless it would push out a shard whose turn comes sooner."""
            size, sooner = self._files.size(shard), takewhile(shard.__ne__, self.coming)
            needed = size + sum(self._files.size_if_known(other) or size for other in sooner)
            if shard in self._in_use or self._has_room(needed):
                load(shard)

        self.coming, self._in_use, self.done = coming, in_use, self.done & set(coming)
        self.loads.plan((shard for shard in coming if shard not in self.done), load_if_room)

    def plan_unordered(self, shards: Sequence[int], load: Load) -> None:
        """For any other order, unless so many shards would push each other out."""

        def load_if_room(shard: int) -> None:
            if self._has_room(self._files.size(shard) * len(shards)):
                load(shard)

        self.loads.plan((shard for shard in shards if shard not in self.done), load_if_room)

    def _has_room(self, size: int) -> bool:
        return size <= _SHARE_AHEAD * self._files.folder.max_bytes

    def check_window_fits(self) -> None:
        """Or else every batch would download shards again."""
        folder, in_use = self._files.folder, self._in_use
        needed = sum(self._files.size_if_known(shard) or 0 for shard in in_use)
        if needed > folder.max_bytes:
            raise OSError(
                errno.ENOSPC,
                f"the {len(in_use)} shards that are mixed at a time need {needed:,} bytes, and "
                f"{folder.path} may hold {folder.max_bytes:,}; {ADVICE}, and window= mixes fewer",
            )


class StepPrefetcher:
    """Plans downloads from the coming steps, where a sampler or a global shuffle decides them."""

    def __init__(
        self, downloads: Downloads, shards_of: Callable[[np.ndarray], list[int]], load: Load
    ) -> None:
        self._downloads, self._shards_of, self._load = downloads, shards_of, load
        self._recent: list[int] = []
        downloads.users.add(self)

    @property
    def samples_ahead(self) -> int:
        return 0 if self._downloads.coming else _SAMPLES_AHEAD

    def announce(self, indices: np.ndarray) -> None:
        if self.samples_ahead and (new := set(self._shards_of(indices)) - set(self._recent)):
            self._recent = [*self._recent, *sorted(new)][-_SHARDS_AHEAD:]
            self._downloads.plan_unordered(self._recent, self._load)

    def cancel(self) -> None:
        self._recent = []
        self._downloads.loads.cancel()

    def close(self) -> None:
        self._downloads.users.discard(self)
        if not self._downloads.users:
            self._downloads.loads.stop()
