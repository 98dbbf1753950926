"""Polygons, and the pixels that they cover: the same ones as in COCO's own tools."""

from dataclasses import dataclass

import numpy as np

from dali_mix.core.masks import OWNER_SHIFT, RunLengths
from dali_mix.core.ragged import runs

STEPS = 5
"""COCO rounds vertices and edges to this many steps a pixel."""
MAX_COORDINATE = 2**26
MAX_CROSSINGS = 2**24
"""How often one mask's edges may cross a column of pixels, which its memory grows with."""
_CROSSINGS_AT_ONCE = 2**18
_MIDDLE = STEPS // 2


def in_steps(coordinates: np.ndarray) -> np.ndarray:
    """float64 pixels, within ±`MAX_COORDINATE`, as `Polygons.vertices` holds them."""
    return (coordinates * STEPS + 0.5).astype(np.int32).reshape(-1, 2)


@dataclass(frozen=True)
class Polygons:
    """Masks that are each the union of some closed rings."""

    vertices: np.ndarray
    """int32 (V, 2): x and y, `in_steps`."""
    ring_offsets: np.ndarray
    """Where each ring starts in `vertices`, and the last one ends. None is empty."""
    offsets: np.ndarray
    """Where each mask starts among the rings, and the last one ends."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def first_too_complex(self, which: np.ndarray, widths: np.ndarray) -> int | None:
        """The first place in `which` of a mask past `MAX_CROSSINGS`."""
        starts = self.ring_offsets[self.offsets]
        for place in np.flatnonzero(np.diff(starts)[which] * widths > MAX_CROSSINGS).tolist():
            x = self.vertices[slice(*starts[which[place] : which[place] + 2]), 0]
            if np.abs(np.diff(x.clip(0, STEPS * widths[place]))).sum() > STEPS * MAX_CROSSINGS:
                return int(place)
        return None

    def filled(self, which: np.ndarray, sizes: np.ndarray) -> RunLengths:
        """Some of the masks, each on an image of its own size."""
        rings, owners = runs(self.offsets[which], self.offsets[which + 1] - self.offsets[which])
        firsts = self.ring_offsets[rings]
        lengths = self.ring_offsets[rings + 1] - firsts
        places, ring_of = runs(firsts, lengths)
        following = places + 1
        following[lengths.cumsum() - 1] = firsts
        ends = self.vertices.take(places, 0), self.vertices.take(following, 0)
        if (
            len(which) > 1
            and np.abs(ends[1][:, 0] - ends[0][:, 0]).sum() > STEPS * _CROSSINGS_AT_ONCE
        ):
            halves = slice(len(which) // 2), slice(len(which) // 2, None)
            return RunLengths.join([self.filled(which[half], sizes[half]) for half in halves])
        crossings = _crossings(*ends, ring_of, sizes[owners])
        # A ring crosses each column an even number of times, so its crossings pair up.
        crossings.sort()
        starts, stops = crossings[::2], crossings[1::2]
        filled = stops > starts
        starts, stops = starts[filled], stops[filled]
        renumbering = ((owners - np.arange(len(rings))) << OWNER_SHIFT)[starts >> OWNER_SHIFT]
        return RunLengths.from_changes(_union(starts + renumbering, stops + renumbering), sizes)


def _union(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The start and the stop of each stretch that some interval covers, in one sorted array."""
    starts.sort(kind="stable")  # the faster kind where they are nearly in order
    stops.sort(kind="stable")
    changes, kept = np.empty(2 * len(starts), np.int64), np.ones(2 * len(starts), bool)
    changes[::2], changes[1::2] = starts, stops
    kept[1:-1:2] = kept[2::2] = starts[1:] > stops[:-1]
    return changes[kept]


def _crossings(
    first: np.ndarray, second: np.ndarray, rings: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """`ring << OWNER_SHIFT | pixel` wherever an edge passes the middle of a column of pixels.

    An edge is a digital line that walks along its longer axis, from its lower end. Only the steps
    that pass a middle are computed, which are one in `STEPS` or fewer.
    """
    (x1, y1), (x2, y2) = first.T, second.T
    heights, widths = sizes[:, 0][rings], sizes[:, 1][rings]
    leftmost = np.maximum((np.minimum(x1, x2) + _MIDDLE) // STEPS, 0)
    beyond = np.minimum((np.maximum(x1, x2) + _MIDDLE) // STEPS, widths)
    counts = np.maximum(beyond - leftmost, 0)
    across, down = x2 - x1, y2 - y1
    steep = np.abs(down) > np.abs(across)
    backwards = np.where(steep, down, across) < 0
    x0, y0 = np.where(backwards, x2, x1), np.where(backwards, y2, y1)

    found = []
    for is_steep in False, True:
        edges = np.flatnonzero((steep == is_steep) & (counts > 0))
        repeats = counts[edges]
        columns, _ = runs(leftmost[edges], repeats)
        x, y = (start[edges].astype(np.float64).repeat(repeats) for start in (x0, y0))
        before = columns * float(STEPS) + _MIDDLE  # the last step left of the middle
        if is_steep:
            slopes = (across[edges] / down[edges]).repeat(repeats)
            steps = np.rint((before + 0.5 - x) / slopes)
            passed = (x + slopes * steps + 0.5 >= before + 1) == (slopes > 0)
            tops = y + steps - passed
        else:
            slopes = (down[edges] / across[edges]).repeat(repeats)
            tops = y + slopes * (before - x + (slopes < 0)) + 0.5
        height = heights[edges].repeat(repeats)
        rows = np.minimum(np.maximum((tops.astype(np.int64) + _MIDDLE) // STEPS, 0), height)
        found.append((rings[edges] << OWNER_SHIFT).repeat(repeats) + columns * height + rows)
    return np.concatenate(found)
