"""Mosaic (Bochkovskiy et al., 2020), laid out as YOLOv5 and YOLOv8 do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dali_mix.core import checks
from dali_mix.methods.base import Effect
from dali_mix.methods.partners import draw_groups
from dali_mix.methods.scene import BoxMethod, Scene
from dali_mix.methods.schedules import probability_at
from dali_mix.methods.windows import fitted_sizes, letterboxes, scalings

_BEFORE_CENTRE = np.array([[1, 1], [1, 0], [0, 1], [0, 0]])
"""For each quarter: whether it lies above the centre, and whether left of it."""


@dataclass(frozen=True)
class Mosaic(BoxMethod):
    """Shows each image and three others of the batch, meeting at a random point.

    Each is scaled to fit the loader's `size`, and lies on a canvas with twice those sides. The
    result is the middle of the canvas. An `Affine` or `Rotate` that is listed next, or a `OneOf` of
    them, sees all of it, so zooming out shows more of each image. Each image is in four mosaics but
    is decoded once. A batch of fewer than four shows some images more than once.

    Args:
        center: the range of the meeting point, as fractions of the result's sides.
        fill: the canvas's grey level or colour.
        letterbox: centre an image that gets no mosaic on `fill` at `size`, as in YOLO. Otherwise it
            is scaled to fit `size`, and left alone in an epoch whose `p` is 0.
    """

    effect = Effect.COMBINE
    overhangs = True
    center: tuple[float, float] = (0.0, 1.0)
    fill: float | Sequence[float] = 114
    letterbox: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("letterbox", self.letterbox, (False, True))
        self._keep(center=checks.interval("center", self.center, 0, 1), fill=checks.fill(self.fill))

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        if not (self.letterbox or probability_at(self.p, scene.epoch)):
            return
        count, size = len(scene), np.array(scene.final_size)
        active, margin = self.applies(rng, count, scene.epoch), size // 2
        members = draw_groups(rng, scene.edited(), 4)
        quarters = _BEFORE_CENTRE[rng.random((count, 4)).argsort(axis=1)]
        centres = (rng.uniform(*self.center, (count, 1, 2)) * size).astype(np.int64) + margin
        fitted = fitted_sizes(scene.sizes, size)
        scales, corners = (fitted / scene.sizes)[members], centres - quarters * fitted[members]
        matrices = scalings(scales.reshape(-1, 2)[:, ::-1], corners.reshape(-1, 2)[:, ::-1])
        matrices = matrices.reshape(count, 4, 3, 3)

        # The others are scaled too, so that no canvas of the batch is as large as a photograph.
        if len(alone := (~active).nonzero()[0]):
            if self.letterbox:
                matrices[alone, 0] = letterboxes(scene.sizes[alone], size)
            else:
                matrices[alone, 0, :2, 2] = 0
        frames, active = size if self.letterbox else fitted, active[:, None]
        rows, places = (active | (np.arange(4) == 0)).nonzero()
        canvases = np.where(active, 2 * size, frames)
        scene.tile(rng, rows, members[rows, places], matrices[rows, places], canvases, self.fill)
        scene.overhangs = True
        shifts = scalings(1, -margin[::-1] * active)
        scene.transform(rng, shifts, np.where(active, size, frames))
