"""SSD's augmentation (Liu et al., 2016), with torchvision's distributions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations

import numpy as np

from dali_mix.core import checks
from dali_mix.core.ragged import runs
from dali_mix.methods.base import Effect, integers_below
from dali_mix.methods.ops import new_ops
from dali_mix.methods.scene import BoxMethod, Scene
from dali_mix.methods.schedules import Probability
from dali_mix.methods.windows import whole
from dali_mix.tables import OpCode

_CHANNEL_ORDERS = np.array(list(permutations(range(3))))
_DISTORTIONS = np.array([OpCode[n] for n in ("BRIGHTNESS", "CONTRAST", "COLOR", "HUE", "PERMUTE")])
_STEP_ORDERS = np.array([(0, 2, 3, 1, 4), (0, 1, 2, 3, 4)])
"""Contrast after saturation and hue, and before them."""
_MAX_ROUNDS = 50


@dataclass(frozen=True)
class PhotometricDistort(BoxMethod):
    """Changes brightness, contrast, saturation and hue, and reorders the channels.

    Each of the five happens with the chance `op_p`, by a factor from its range, or for `hue` a
    share of the colour circle. Contrast comes before or after saturation and hue, at random.
    `swap_channels=False` suits classes that are told apart by colour. The distributions are those
    of torchvision's `RandomPhotometricDistort`.
    """

    effect = Effect.COLOR
    brightness: tuple[float, float] = (0.875, 1.125)
    contrast: tuple[float, float] = (0.5, 1.5)
    saturation: tuple[float, float] = (0.5, 1.5)
    hue: tuple[float, float] = (-0.05, 0.05)
    swap_channels: bool = True
    op_p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("brightness", "contrast", "saturation"):
            self._keep(**{name: checks.interval(name, getattr(self, name), 0)})
        self._keep(hue=checks.interval("hue", self.hue, -0.5, 0.5))
        checks.probability("op_p", self.op_p)

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        count = len(scene)
        low, high = np.array([self.brightness, self.contrast, self.saturation, self.hue, (0, 0)]).T
        values = low + (high - low) * rng.random((count, 5))
        values[:, 3] *= 255
        active = rng.random((count, 5)) < self.op_p
        active &= self.applies(rng, count, scene.epoch)[:, None]
        orders = rng.integers(len(_CHANNEL_ORDERS), size=count) * self.swap_channels
        active[:, 3] &= self.hue != (0, 0)
        active[:, 4] &= orders > 0
        steps = _STEP_ORDERS.take(rng.random(count) < 0.5, 0) + np.arange(0, 5 * count, 5)[:, None]
        ops = new_ops(steps.shape, (_DISTORTIONS * active).take(steps), values.take(steps))
        ops["fill"][:, 4] = _CHANNEL_ORDERS[orders]
        scene.change(ops)


@dataclass(frozen=True)
class Expand(BoxMethod):
    """Zooms out: places the image at random on a canvas of `fill`, `scale` times its sides.

    `fill` is a grey level or a colour in 0..255; the default is ImageNet's mean, as in SSD. The
    distributions are those of torchvision's `RandomZoomOut`.
    """

    scale: tuple[float, float] = (1.0, 4.0)
    fill: float | Sequence[float] = (123, 117, 104)
    p: Probability = field(default=0.5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep(
            scale=checks.interval("scale", self.scale, 1, 16),
            fill=checks.fill(self.fill),
        )

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        active = self.applies(rng, len(scene), scene.epoch)
        scales = np.where(active, rng.uniform(*self.scale, len(scene)), 1)
        canvases = (scene.sizes * scales[:, None]).astype(np.int64)
        corners = -integers_below(rng, canvases - scene.sizes)
        frames = np.concatenate((corners, corners + canvases), 1)
        scene.pad(frames, np.rint(np.asarray(self.fill)).tolist())


@dataclass(frozen=True)
class IoUCrop(BoxMethod):
    """Crops so that some box overlaps the crop well, and keeps the boxes whose centres are in it.

    One of `thresholds` is drawn for each image, where 1 means no crop. Up to `attempts` crops
    are tried, with sides that are a `scale` share of the image's and a width over height in
    `ratio`, until a kept box reaches that IoU with one; failing that, the threshold is drawn
    again. An image without boxes stays whole, as does one that 50 thresholds have failed. The
    distributions are those of torchvision's `RandomIoUCrop`.
    """

    scale: tuple[float, float] = (0.3, 1.0)
    ratio: tuple[float, float] = (0.5, 2.0)
    thresholds: Sequence[float] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
    attempts: int = 40

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = np.ravel(self.thresholds).tolist()
        checks.integer("the number of thresholds", len(listed), 1)
        checks.integer("attempts", self.attempts, 1, 1000)
        self._keep(
            scale=checks.interval("scale", self.scale, 1e-6, 1),
            ratio=checks.interval("ratio", self.ratio, 1e-6),
            thresholds=tuple(checks.probability("each threshold", value) for value in listed),
        )

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        frames, boxes, count = whole(scene.sizes), scene.boxes, len(scene)
        counts = np.bincount(boxes.samples, minlength=count)
        (waiting,) = (self.applies(rng, count, scene.epoch) & (counts > 0)).nonzero()
        x1, y1, x2, y2 = boxes.edges.T
        terms = np.array([x1, y1, x2, y2, (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) * (y2 - y1)])
        # No crop overlaps a box by more than the box's share of the smallest crop. Thresholds
        # past that are sure to fail, so leaving them out saves rounds and changes no odds.
        heights, widths = np.maximum((scene.sizes * self.scale[0]).astype(np.int64), 1).T
        reach = np.zeros(count)
        np.maximum.at(reach, boxes.samples, terms[6] / (heights * widths)[boxes.samples])
        options = np.array(self.thresholds)
        possible = (options <= reach[:, None]) | (options == 1)
        starts = counts.cumsum() - counts
        for _ in range(_MAX_ROUNDS):
            lots = (1 + rng.random((len(waiting), len(options)))) * possible.take(waiting, 0)
            picks = lots.argmax(axis=1)
            cropped = possible[waiting, picks] & (options[picks] < 1)
            waiting, thresholds = waiting[cropped], options[picks[cropped]]
            if not len(waiting):
                break
            crops, good = self._draw_crops(rng, scene.sizes.take(waiting, 0))
            places, owners = runs(starts[waiting], counts[waiting])
            met = _overlaps(crops.take(owners, 1), terms.take(places, 1), thresholds[owners])
            good &= np.logical_or.reduceat(met, owners.searchsorted(np.arange(len(waiting))))
            found = good.any(axis=1)
            frames[waiting[found]] = crops[:4, found, good[found].argmax(axis=1)].T
            waiting = waiting[~found]
        scene.boxes = boxes[_holds(frames.take(boxes.samples, 0).T, terms[4], terms[5])]
        scene.crop(frames)

    def _draw_crops(
        self, rng: np.random.Generator, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(5, images, attempts): top, left, bottom, right and area; and which have a good shape."""
        room = sizes.T[..., None]
        sides = np.floor(room * rng.uniform(*self.scale, (2, len(sizes), self.attempts)))
        corners, (heights, widths) = np.floor((room - sides) * rng.random(sides.shape)), sides
        shaped = (widths >= self.ratio[0] * heights) & (widths <= self.ratio[1] * heights)
        return np.concatenate([corners, corners + sides, [heights * widths]]), shaped


def _overlaps(crops: np.ndarray, boxes: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """(boxes, attempts): whether each crop holds its box's centre, and reaches the IoU with it."""
    top, left, bottom, right, crop_areas = crops
    x1, y1, x2, y2, x, y, box_areas = boxes[..., None]
    shared = np.minimum(right, x2) - np.maximum(left, x1)
    shared *= np.minimum(bottom, y2) - np.maximum(top, y1)
    reached = shared >= thresholds[:, None] * (crop_areas + box_areas - shared)
    return np.asarray(reached & _holds(crops[:4], x, y))


def _holds(frames: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    top, left, bottom, right = frames
    return np.asarray((left < x) & (x < right) & (top < y) & (y < bottom))
