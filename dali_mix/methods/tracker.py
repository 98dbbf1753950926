"""Follows boxes and source images through the geometry that methods draw."""

from dataclasses import replace

import numpy as np

from dali_mix.core.boxes import Boxes
from dali_mix.core.placements import Placements
from dali_mix.core.polygons import rectangles
from dali_mix.methods.ops import from_fixed_point
from dali_mix.methods.windows import scalings
from dali_mix.tables import OpCode

_IDENTITY = (1, 0, 0, 0, 1, 0)


class Tracker:
    """The images' `sizes` and `boxes`, which change with each draw so that the next one sees them.

    If it has boxes, or `tracks` is given, `placements` says which sources show where.
    """

    overhangs = False
    """While true, what leaves the frame is kept for the next warp. `Scene.clip` ends that."""

    def __init__(
        self, sizes: np.ndarray, boxes: Boxes | None, shown: np.ndarray | None, tracks: bool
    ) -> None:
        self.sizes = sizes
        self.shown = shown
        """For each image, the place of its source among those opened. None is one each, in turn."""
        self.has_boxes, self.tracks = boxes is not None, tracks or boxes is not None
        if self.tracks:
            boxes = Boxes.none() if boxes is None else boxes
            self.boxes = replace(boxes, placements=boxes.samples)
            self._original_sizes = sizes
            self._placements: Placements | None = None
            self._moves: list[tuple[np.ndarray, np.ndarray | None]] = []
            """Those that `_placements` has yet to follow. Most loaders never ask for it."""
            self.transforms = scalings(1, np.zeros_like(sizes))
            """From each original image's (x, y, 1) to the present one's."""

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def placements(self) -> Placements:
        """Which sources show where, in the images as they are now."""
        table = self._placements
        if table is None:
            sizes, rows = self._original_sizes, np.arange(len(self))
            samples = rows if self.shown is None else self.shown
            unmoved = scalings(1, np.zeros_like(sizes))
            table = Placements(rows, samples, unmoved, rectangles(sizes), np.ones(len(rows)))
        for move in self._moves:
            table = table.mapped(*move)
        self.placements = table
        return table

    @placements.setter
    def placements(self, table: Placements) -> None:
        """The caller sees to it that `boxes.placements` points into the new table."""
        self._placements, self._moves = table, []

    def objects_of(self, rows: np.ndarray) -> tuple[Boxes, Placements]:
        """Copies of the boxes and placements of `rows`, now belonging to 0, 1, 2 and so on."""
        table = self.placements
        boxes, placements = self.boxes.of(rows), table.of(rows)
        shifts = placements.rows.searchsorted(np.arange(len(rows))) - table.rows.searchsorted(rows)
        return replace(boxes, placements=boxes.placements + shifts[boxes.samples]), placements

    def move(self, matrices: np.ndarray, sizes: np.ndarray) -> None:
        """Take the objects through maps into images of new sizes, and drop the lost boxes."""
        self.sizes, self.transforms = sizes, matrices @ self.transforms
        limits = None if self.overhangs else sizes
        self._moves.append((matrices, limits))
        boxes = self.boxes.mapped(matrices, limits)
        self.boxes = boxes[boxes.sides.min(axis=1) > 0]

    def warp(self, matrices: np.ndarray) -> None:
        """Follow pixel ops that read each result's (x, y) from where (N, 6) `matrices` say."""
        square = scalings(1, np.zeros_like(self.sizes))
        square[:, :2] = matrices.reshape(-1, 2, 3)
        large = self.boxes.sides.min(axis=1) >= 1
        boxes = self.boxes.mapped(forward := np.linalg.inv(square), self.sizes)
        # What is left of a box at the border may be too thin to hold any pixel's centre.
        self.boxes = boxes[boxes.sides.min(axis=1) > np.where(large, 0.5, 0)]
        self.transforms = forward @ self.transforms
        self._moves.append((forward, self.sizes))

    def follow(self, ops: np.ndarray) -> None:
        """Move the boxes as a table of ops moves the pixels."""
        for step in ops.T:
            warps, boxes = step["code"] == OpCode.AFFINE, step["box"]
            partial = (boxes[:, :2] > 0).any(axis=1) | (boxes[:, 2:] < self.sizes).any(axis=1)
            if (step["code"] == OpCode.PAIR).any() or (warps & partial).any():
                raise ValueError(
                    "expected pixel ops that keep boxes true, got one that blends in another "
                    "image, or that moves only a part of its own"
                )
            if warps.any():
                self.warp(np.where(warps[:, None], from_fixed_point(step["matrix"]), _IDENTITY))
