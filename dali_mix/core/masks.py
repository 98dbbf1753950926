"""Instance masks as COCO's run lengths, many at once in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dali_mix.core.ragged import offsets_of, runs

MAX_MASK_PIXELS = 2**31 - 1
OWNER_SHIFT = 32
"""`number << OWNER_SHIFT | place` sorts the places of many masks in one pass."""
_PLACE_BITS = (1 << OWNER_SHIFT) - 1


@dataclass(frozen=True)
class RunLengths:
    """Binary masks whose pixels are counted down each column in turn, as x * height + y.

    Runs alternate, and the first is background, though it may be empty. So a pixel is in its mask
    where an odd number of the mask's `ends` are at or before it. The last end is height * width.
    """

    ends: np.ndarray
    """int32: for each mask in turn, the running sums of its runs' lengths."""
    offsets: np.ndarray
    """int64 (N + 1,): mask n has `ends[offsets[n] : offsets[n + 1]]`."""
    sizes: np.ndarray
    """int64 (N, 2): height and width."""

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, which: np.ndarray) -> Self:
        starts = self.offsets[:-1][which]
        lengths = self.offsets[1:][which] - starts
        places, _ = runs(starts, lengths)
        return type(self)(self.ends[places], offsets_of(lengths), self.sizes[which])

    @classmethod
    def join(cls, parts: Sequence["RunLengths"]) -> Self:
        return cls(
            np.concatenate([np.zeros(0, np.int32), *(part.ends for part in parts)]),
            offsets_of(np.concatenate([[], *(np.diff(part.offsets) for part in parts)])),
            np.concatenate([np.zeros((0, 2), np.int64), *(part.sizes for part in parts)]),
        )

    @classmethod
    def from_changes(cls, changes: np.ndarray, sizes: np.ndarray) -> Self:
        """From the sorted `number << OWNER_SHIFT | place` of each pixel that starts a run."""
        areas = sizes[:, 0] * sizes[:, 1]
        owners, places = changes >> OWNER_SHIFT, changes & _PLACE_BITS
        inside = places < areas[owners]
        owners, places = owners[inside], places[inside]
        offsets = offsets_of(np.bincount(owners, minlength=len(sizes)) + 1)
        ends = np.empty(offsets[-1], np.int32)
        ends[np.arange(len(owners)) + owners] = places
        ends[offsets[1:] - 1] = areas
        return cls(ends, offsets, sizes)

    @classmethod
    def from_dense(cls, masks: np.ndarray) -> Self:
        """From (N, H, W) masks that are 0 outside."""
        count, height, width = masks.shape
        changes = [np.zeros(0, np.int64)]
        for number, mask in enumerate(masks):  # one at a time, so that memory stays small
            flat = (mask != 0).ravel("F")
            changes.append(np.flatnonzero(np.diff(flat, prepend=False)) + (number << OWNER_SHIFT))
        return cls.from_changes(np.concatenate(changes), np.full((count, 2), (height, width)))

    @property
    def owners(self) -> np.ndarray:
        """The mask that each of `ends` belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def counts(self) -> np.ndarray:
        """The length of each run, as COCO lists them."""
        counts, firsts = np.diff(self.ends, prepend=np.int32(0)), self.offsets[:-1]
        counts[firsts] = self.ends[firsts]
        return counts

    def dense(self, number: int) -> np.ndarray:
        """One mask, as (H, W) uint8."""
        counts = np.diff(self.ends[self.offsets[number] : self.offsets[number + 1]], prepend=0)
        values = (np.arange(len(counts)) & 1).astype(np.uint8)
        return values.repeat(counts).reshape(self.sizes[number, ::-1]).T

    def bounds(self) -> np.ndarray:
        """(N, 4) int64: x1, y1, x2, y2 around each mask's pixels, or zeros where it has none."""
        pairs = (self.offsets[1:] - self.offsets[:-1]) // 2
        numbers, owners = runs(np.zeros_like(pairs), pairs)
        places = 2 * numbers + self.offsets[owners]
        starts, stops = self.ends[places], self.ends[places + 1]
        if np.count_nonzero(empty := starts == stops):
            starts, stops, owners = starts[~empty], stops[~empty], owners[~empty]
        heights = self.sizes[:, 0].astype(np.int32)[owners]
        tops = starts % heights
        bottoms = tops + (stops - starts)  # past the height if the run goes on in the next column
        offsets = owners.searchsorted(np.arange(len(self) + 1))
        (filled,) = (offsets[1:] > offsets[:-1]).nonzero()
        firsts, lasts, heights = offsets[filled], offsets[filled + 1] - 1, self.sizes[filled, 0]
        top, bottom = np.minimum.reduceat(tops, firsts), np.maximum.reduceat(bottoms, firsts)
        bounds = np.zeros((len(self), 4), np.int64)
        bounds.T[:, filled] = (
            starts[firsts] // heights,
            np.where(bottom > heights, 0, top),
            (stops[lasts] - 1) // heights + 1,
            np.minimum(bottom, heights),
        )
        return bounds
