"""Which source images show in each image of a batch, and where."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dali_mix.core.polygons import clipped, project, widened
from dali_mix.core.ragged import places_of
from dali_mix.core.table import Table


@dataclass(frozen=True)
class Placements(Table):
    """A table with an entry for each time that a source shows in an image.

    Coordinates are (x, y), and pixel (0, 0) has its centre at (0.5, 0.5). A pixel of image
    `rows[n]` whose centre lies in `outlines[n]` shows source `samples[n]`, at the point that
    `matrices[n]` takes to that centre. A pixel in no outline is padding.
    """

    rows: np.ndarray
    """The image that each entry is part of, in rising order."""
    samples: np.ndarray
    """The source's place in the batch's `Samples`."""
    matrices: np.ndarray
    """(P, 3, 3): from the source's original (x, y, 1) to the image's, up to a factor."""
    outlines: np.ndarray
    """(P, K, 2): the convex part of the image that shows the source. It may have no area."""
    weights: np.ndarray
    """The source's share of those pixels: below 1 after a blend."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def inverses(self) -> np.ndarray:
        """From the image's (x, y, 1) to the source's."""
        return np.linalg.inv(self.matrices)

    @property
    def visible(self) -> np.ndarray:
        """`outlines` in the sources' own coordinates: the part of each that is still in view."""
        return project(self.inverses, self.outlines)

    @property
    def mirrored(self) -> np.ndarray:
        return np.asarray(np.linalg.det(self.matrices) < 0)

    def of(self, rows: np.ndarray) -> Self:
        """The entries of `rows`, now belonging to the rows 0, 1, 2 and so on."""
        places, owners = places_of(self.rows, rows)
        return self[places].with_columns(rows=owners)

    def mapped(self, matrices: np.ndarray, sizes: np.ndarray | None) -> Self:
        """After each row's map, and clipped to its new size, if any. No entry is dropped."""
        own = matrices.take(self.rows, 0)
        outlines = project(own, self.outlines)
        if sizes is not None:
            outlines = clipped(outlines, sizes.take(self.rows, 0)[:, ::-1])
        return self.with_columns(matrices=own @ self.matrices, outlines=outlines)

    def under(self, others: Self) -> tuple[Self, np.ndarray]:
        """One table with `others` last in their rows, and the place in it of each entry of both."""
        count = max(self.outlines.shape[1], others.outlines.shape[1])
        below, above = (t.with_columns(outlines=widened(t.outlines, count)) for t in (self, others))
        joined = below.followed_by(above)
        order = joined.rows.argsort(kind="stable")
        return joined[order], order.argsort()
