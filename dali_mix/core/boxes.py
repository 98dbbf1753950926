"""All the boxes of a batch, and how they follow a change of geometry."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dali_mix.core.polygons import CORNERS, bounds, clipped, project
from dali_mix.core.ragged import places_of
from dali_mix.core.table import Table

_TILTS = np.array([1, 3, 6, 7])
"""The terms of a flattened 3×3 map that are 0 if it keeps boxes upright."""
# For x1, y1, x2, y2: its terms in such a map, its side in (height, width), and its opposite.
_SCALES, _SHIFTS = np.array([0, 4, 0, 4]), np.array([2, 5, 2, 5])
_LIMITS, _OPPOSITE_EDGES = np.array([1, 0, 1, 0]), np.array([2, 3, 0, 1])


def pixels_touched(edges: np.ndarray) -> np.ndarray:
    """(x1, y1, x2, y2) boxes as (top, left, bottom, right), grown to whole pixels."""
    return np.concatenate((np.floor(edges[:, 1::-1]), np.ceil(edges[:, :1:-1])), 1)


@dataclass(frozen=True)
class Boxes(Table):
    samples: np.ndarray
    """The sample that each box belongs to, in rising order."""
    edges: np.ndarray
    """(N, 4): x1, y1, x2, y2."""
    entries: np.ndarray
    """Each box's place in its data set."""
    weights: np.ndarray
    outlines: np.ndarray | None = None
    """(N, K, 2), after a turn or a shear: the convex shape that each box has become. Boxes are
    taken from it afresh, so they do not swell with each further op."""
    placements: np.ndarray | None = None
    """In a scene: each box's place in the scene's `placements`."""
    covers: np.ndarray | None = None
    """After a paste: the image whose pasted objects lie over each box's, or -1."""

    @classmethod
    def none(cls) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0))

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def shapes(self) -> np.ndarray:
        """(N, K, 2): the `outlines`, or the corners of boxes that are still upright."""
        return self.edges[:, CORNERS] if self.outlines is None else self.outlines

    @property
    def sides(self) -> np.ndarray:
        """(N, 2): width and height, stored by column, so that `min(axis=1)` is quick."""
        return np.asarray(np.subtract(self.edges[:, 2:], self.edges[:, :2], order="F"))

    def pixels(self) -> np.ndarray:
        """(top, left, bottom, right) of the whole pixels that each box touches."""
        return pixels_touched(self.edges).astype(np.int64)

    def of(self, samples: np.ndarray) -> Self:
        """The boxes of `samples`, now belonging to the samples 0, 1, 2 and so on."""
        places, owners = places_of(self.samples, samples)
        return self[places].with_columns(samples=owners)

    def joined(self, others: Self) -> Self:
        """With `others`, which have the same columns, last among each sample's boxes."""
        both = self.followed_by(others)
        return both[both.samples.argsort(kind="stable")]

    def mapped(self, matrices: np.ndarray, sizes: np.ndarray | None) -> Self:
        """After each sample's map, and clipped to its new size, if any. Lost boxes end up empty."""
        samples, terms = self.samples, matrices.reshape(-1, 9)
        if not len(samples) and self.outlines is None:  # as with class masks
            return self
        if self.outlines is None and not np.count_nonzero(terms.take(_TILTS, 1)):
            terms = terms / terms[:, 8:]
            scales = terms.take(_SCALES, 1).take(samples, 0)
            edges = self.edges * scales + terms.take(_SHIFTS, 1).take(samples, 0)
            if np.count_nonzero(mirrored := scales < 0):
                edges = np.where(mirrored, edges.take(_OPPOSITE_EDGES, 1), edges)
            if sizes is not None:
                edges = np.minimum(np.maximum(edges, 0), sizes.take(_LIMITS, 1).take(samples, 0))
            return self.with_columns(edges=edges)
        points = project(matrices.take(samples, 0), self.shapes)
        points = points if sizes is None else clipped(points, sizes[samples, ::-1])
        return self.with_columns(edges=bounds(points), outlines=points)
