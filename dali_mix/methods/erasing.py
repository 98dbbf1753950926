"""Rectangles: Random Erasing (Zhong et al., 2020) and Cutout (DeVries and Taylor, 2017)."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from dali_mix.core import checks
from dali_mix.core.arrays import same_sizes
from dali_mix.methods.base import (
    Batch,
    MaskMethod,
    integers_below,
    log_uniform,
    random_keys,
    set_boxes,
)
from dali_mix.methods.schedules import Probability
from dali_mix.tables import MASK, Fill

MaskFill = Literal["gaussian", "color", "random", "mean"] | float | Sequence[float]
_NAMED_FILLS = {
    "gaussian": Fill.GAUSSIAN_NOISE,
    "color": Fill.NORMALISED_COLOR,
    "random": Fill.RAW_NOISE,
    "mean": Fill.NORMALISED_COLOR,
}
MAX_BOXES = 1000


def check_fill(fill: MaskFill) -> MaskFill:
    if isinstance(fill, str):
        checks.one_of("fill, if not a colour in 0..255,", fill, _NAMED_FILLS)
        return fill
    return checks.fill(fill)


def filled_masks(rng: np.random.Generator, shape: tuple[int, ...], fill: MaskFill) -> np.ndarray:
    """Masks with their fill drawn and their boxes still empty."""
    masks = np.zeros(shape, MASK)
    if not isinstance(fill, str):
        masks["fill"], masks["color"] = Fill.RAW_COLOR, fill
    elif fill == "color":
        masks["color"] = rng.standard_normal((*shape, 3))
    elif fill != "mean":
        masks["fill"], masks["key"] = _NAMED_FILLS[fill], random_keys(rng, shape)
    return masks


def centred_holes(
    rng: np.random.Generator, table: np.ndarray, height: Any, width: Any, half_side: Any
) -> None:
    """Give each row a square about a uniformly drawn pixel. It may overhang the image."""
    y, x = ((rng.random(table.shape) * extent).astype(np.int64) for extent in (height, width))
    set_boxes(table, y - half_side, x - half_side, y + half_side, x + half_side)


class RectangleMethod(MaskMethod):
    """A mask that can be drawn for areas of different sizes."""

    @abstractmethod
    def rows_within(self, rng: np.random.Generator, sizes: np.ndarray) -> np.ndarray:
        """A row of boxes for each (height, width) in `sizes`."""

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return self.rows_within(rng, same_sizes(batch.count, batch.height, batch.width))


@dataclass(frozen=True)
class RandomErasing(RectangleMethod):
    """Fills random rectangles. The defaults are timm's; `RandomErasing.paper()` has the paper's.

    `fill` is "gaussian" (N(0, 1) for each value), "color" (one N(0, 1) colour for each box),
    "random" (uniform in 0..255 for each value), "mean" (the mean colour, which is 0 once
    normalised), or a grey level or colour in 0..255.

    `area` is the erased share of the image, and `ratio` is height over width, drawn
    log-uniformly unless `log_ratio` is off. `count` is a number of boxes or a range of them;
    they share the area. A box that does not fit in `attempts` tries is left out.

    In a `DetectionLoader`, `region` may be "object", which erases inside each object's box
    with its own draw of `p`, or "both", which does that and erases over the "image" too.
    """

    p: Probability = 0.5
    fill: MaskFill = "gaussian"
    area: tuple[float, float] = (0.02, 1 / 3)
    ratio: tuple[float, float] = (0.3, 1 / 0.3)
    count: int | tuple[int, int] = 1
    log_ratio: bool = True
    attempts: int = 10
    region: Literal["image", "object", "both"] = "image"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.interval("count", self._counts)
        checks.integer("attempts", self.attempts, 1, 1000)
        checks.one_of("region", self.region, ("image", "object", "both"))
        self._keep(
            fill=check_fill(self.fill),
            area=checks.interval("area", self.area, 0, 1),
            ratio=checks.interval("ratio", self.ratio, 1e-6),
        )

    @cached_property
    def _counts(self) -> tuple[int, int]:
        return checks.integer_pair("count", self.count, 1, MAX_BOXES)

    @classmethod
    def paper(cls, fill: MaskFill = "random", p: Probability = 0.5) -> Self:
        """The paper's ranges. Its four fills are "random", "mean", 0 and 255."""
        return cls(p, fill, area=(0.02, 0.4), log_ratio=False, attempts=100)

    def check_needs_no_boxes(self) -> None:
        if self.region != "image":
            raise ValueError(
                f'expected RandomErasing to have region="image", got {self.region!r}, which needs '
                f"boxes: use it in a dm.DetectionLoader"
            )

    def rows_within(self, rng: np.random.Generator, sizes: np.ndarray) -> np.ndarray:
        least, most = self._counts
        counts = rng.integers(least, most + 1, (len(sizes), 1))
        masks = filled_masks(rng, (len(sizes), most), self.fill)
        boxes = masks["box"].reshape(-1, 4)
        (waiting,) = (np.arange(most) < counts).ravel().nonzero()
        for _ in range(self.attempts):
            samples = waiting // most
            room, count = sizes.take(samples, axis=0), len(samples)
            area = rng.uniform(*self.area, count) * room[:, 0] * room[:, 1] / counts.take(samples)
            if self.log_ratio:
                ratio = log_uniform(rng, self.ratio, (count,))
            else:
                ratio = rng.uniform(*self.ratio, count)
            squares = np.empty((count, 2))
            squares[:, 0], squares[:, 1] = area * ratio, area / ratio
            sides = np.rint(np.sqrt(squares)).astype(np.int64)
            slack = room - sides
            corners = integers_below(rng, slack + 1)
            boxes[waiting] = np.concatenate([corners, corners + sides], axis=1)
            waiting = waiting[np.minimum(slack[:, 0], slack[:, 1]) <= 0]
            if not len(waiting):
                break
        boxes[waiting] = 0
        return masks


@dataclass(frozen=True)
class Cutout(RectangleMethod):
    """Fills `holes` squares of side `length` with the mean colour, or with another `fill`.

    Centres are uniform, so a hole may overhang the image. `length` is half the image's short
    side by default; an odd one loses a pixel, as in the authors' code.
    """

    length: int | None = None
    holes: int = 1
    fill: MaskFill = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is not None:
            checks.integer("length", self.length, 2, 2**30)
        checks.integer("holes", self.holes, 1, MAX_BOXES)
        self._keep(fill=check_fill(self.fill))

    def rows_within(self, rng: np.random.Generator, sizes: np.ndarray) -> np.ndarray:
        height, width = sizes[:, :1], sizes[:, 1:]
        length = self.length or np.maximum(np.minimum(height, width) // 2, 2)
        masks = filled_masks(rng, (len(sizes), self.holes), self.fill)
        centred_holes(rng, masks, height, width, length // 2)
        return masks
