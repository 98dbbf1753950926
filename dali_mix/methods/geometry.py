"""Turns, shears, perspective and scale jitter, with torchvision's arguments and distributions."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dali_mix.core import checks
from dali_mix.core.polygons import project, rectangles
from dali_mix.methods.base import Effect, integers_below
from dali_mix.methods.filters import Interpolation, check_interpolation
from dali_mix.methods.scene import Scene, SceneMethod
from dali_mix.methods.schedules import Probability
from dali_mix.methods.windows import letterboxes, scalings, windows_over

Range = float | Sequence[float]
Maps = tuple[np.ndarray, np.ndarray]
"""For each image: the 3×3 map of its (x, y, 1) to the result's, and the result's size."""
MIN_SCALE, MAX_SCALE = 1e-3, 1e3
_MAX_SHEAR = 89
_PERSPECTIVE_ROUNDS, _MIN_DEPTH = 20, 1e-2
"""A draw that folds the image over, or takes a corner past the horizon, is made again."""


def _either_way(name: str, value: Any, limit: float = np.inf) -> tuple[float, float]:
    if np.ndim(value) == 0:
        return -checks.number(name, value, 0, limit), float(value)
    return checks.interval(name, value, -limit, limit)


def _point(name: str, value: Any, low: float = -np.inf, high: float = np.inf) -> Any:
    if value is None:
        return None
    if np.shape(value) != (2,):
        raise ValueError(f"expected {name} to be two numbers, for x and y, got {value!r}")
    return tuple(checks.number(f"each part of {name}", part, low, high) for part in value)


def _about(linear: np.ndarray, centres: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Maps with these (N, 2, 2) linear parts that take `centres` to `targets`."""
    matrices = scalings(1, targets - (linear @ centres[..., None])[..., 0])
    matrices[:, :2, :2] = linear
    return matrices


def _turns(degrees: np.ndarray) -> np.ndarray:
    """Clockwise on the screen. Quarter turns are exact."""
    cos, sin = (wave(np.radians(degrees)).round(15) for wave in (np.cos, np.sin))
    return np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)


def _centres(center: Sequence[float] | None, sizes: np.ndarray) -> np.ndarray:
    return sizes[:, ::-1] / 2 if center is None else np.full(sizes.shape, center, np.float64)


class WarpMethod(SceneMethod):
    """Moves whole images by a map. Neighbours in a list are resampled together, once."""

    effect = Effect.GEOMETRY
    interpolation: Interpolation | None = None
    fill: float | Sequence[float] | None = 0
    sees_overhang = False
    """Whether, straight after a `Mosaic`, it shows what lies around the mosaic's frame."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interpolation is not None:
            check_interpolation(self.interpolation)
        if self.fill is not None:
            self._keep(fill=checks.fill(self.fill))

    @abstractmethod
    def maps(self, rng: np.random.Generator, sizes: np.ndarray, scene: Scene) -> Maps:
        """For images of these heights and widths, as if the method applied to all."""

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        before = np.resize(scene.sizes, (scene.edited().count, 2))
        active = self.applies(rng, len(before), scene.epoch)
        if not active.any():
            return
        matrices, sizes = self.maps(rng, before, scene)
        matrices[~active], sizes = np.eye(3), np.where(active[:, None], sizes, before)
        if scene.size and (sizes != before).any():  # a batch keeps its size
            matrices, sizes = letterboxes(sizes, scene.size) @ matrices, before
        fill = scene.fill if self.fill is None else self.fill
        scene.transform(rng, matrices, sizes, fill, active, self.interpolation)


@dataclass(frozen=True)
class Rotate(WarpMethod):
    """Turns counter-clockwise by an angle from ±`degrees`, or from that range, about `center`.

    It is torchvision's `RandomRotation`. `expand` enlarges the image to hold all of the result, or
    in a batch of one size shrinks the result to fit. See `Affine` for `fill` and `interpolation`.
    """

    degrees: Range = 30
    interpolation: Interpolation | None = None
    expand: bool = False
    center: Sequence[float] | None = None
    fill: float | Sequence[float] | None = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("expand", self.expand, (False, True))
        self._keep(
            degrees=_either_way("degrees", self.degrees), center=_point("center", self.center)
        )

    @property
    def sees_overhang(self) -> bool:  # type: ignore[override]
        return not self.expand

    def maps(self, rng: np.random.Generator, sizes: np.ndarray, scene: Scene) -> Maps:
        low, high = np.ravel(self.degrees)
        linear = _turns(-rng.uniform(low, high, len(sizes)))
        centres = _centres(None if self.expand else self.center, sizes)
        matrices = _about(linear, centres, centres)
        if not self.expand:
            return matrices, sizes
        corners = project(matrices, rectangles(sizes)).round(6)
        sides = np.ceil(corners.max(axis=1)) - np.floor(corners.min(axis=1))
        # Those sides start on the old image's grid. A quarter turn needs no such margin.
        square = (linear == 0).any(axis=(1, 2))
        sides[square] = np.ptp(corners[square], axis=1).round()
        return _about(linear, centres, sides / 2), sides[:, ::-1].astype(np.int64)


@dataclass(frozen=True)
class Affine(WarpMethod):
    """Turns, shifts, scales and shears about `center`, as torchvision's `RandomAffine`.

    `degrees` (clockwise) and `shear` (along x, in degrees) are ± a number or a range, and four
    numbers shear along y too. `translate` is the largest shift, as shares of the width and the
    height. `scale` is a range.

    These rules hold for `Rotate`, `Perspective`, `Rot90` and `ScaleJitter` too:

    - `fill` is a grey level or a colour in 0..255.
    - Neighbours in a list compose into one map, with the crop or the resize, the flip and
      `VerticalFlip`, and are resampled once. Each still cuts off what leaves its frame, and shows
      its own fill. A crop with `padding_mode="reflect"`, or with `Splits`, is resampled by itself.
    - The filter is the crop's or the loader's `interpolation`, and bilinear in `Augment`, where
      torchvision turns with nearest. A method's own `interpolation` replaces it for the whole map,
      in the images that the method applies to. Bilinear and bicubic filters widen where the map
      shrinks the image, as Pillow's do, up to 64 taps along each axis of a turned image.
    - A pixel shows the image if its centre lies inside, exactly as a mask does. torchvision blends
      the fill into the edge.

    The tests hold these bounds against torchvision v2, for the same parameters:

    | Result | Bound |
    |---|---|
    | boxes and keypoints | 0.001 pixels; boxes 1 pixel with `expand=True` |
    | nearest | equal, but for ties in under 0.2% of the pixels |
    | bilinear, where nothing shrinks | 1 grey level |
    | bilinear `Perspective(0.3)`, which torchvision does not antialias | 1.5 levels on average |
    """

    sees_overhang = True
    degrees: Range = 0
    translate: Sequence[float] | None = None
    scale: tuple[float, float] | None = None
    shear: Range | None = None
    interpolation: Interpolation | None = None
    fill: float | Sequence[float] | None = 0
    center: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        shear: Any = 0 if self.shear is None else self.shear
        shears = (shear[:2], shear[2:]) if np.shape(shear) == (4,) else (shear, 0)
        scale = (1, 1) if self.scale is None else self.scale
        self._keep(
            degrees=_either_way("degrees", self.degrees),
            translate=_point("translate", self.translate, 0, 1),
            scale=checks.interval("scale", scale, MIN_SCALE, MAX_SCALE),
            shear=tuple(end for part in shears for end in _either_way("shear", part, _MAX_SHEAR)),
            center=_point("center", self.center),
        )

    def maps(self, rng: np.random.Generator, sizes: np.ndarray, scene: Scene) -> Maps:
        count = len(sizes)
        ranges = np.hstack([self.degrees, self.scale or (), self.shear or ()]).reshape(4, 2, 1)
        degrees, scales, *shears = rng.uniform(ranges[:, 0], ranges[:, 1], (4, count))
        shifts = np.rint(rng.uniform(-1, 1, (count, 2)) * (self.translate or 0) * sizes[:, ::-1])
        x, y = np.tan(np.radians(shears))
        sheared = np.array([[np.ones(count), -x], [-y, 1 + x * y]]).transpose(2, 0, 1)
        linear, centres = _turns(degrees) @ sheared, _centres(self.center, sizes)
        return _about(linear * scales[:, None, None], centres, centres + shifts), sizes


@dataclass(frozen=True, init=False)
class Perspective(WarpMethod):
    """Moves each corner inwards by up to `distortion_scale` of half the width and height.

    It is torchvision's `RandomPerspective`, but a draw that would fold the image over is made
    again. See `Affine` for `fill` and `interpolation`.
    """

    distortion_scale: float = 0.5
    interpolation: Interpolation | None = None
    fill: float | Sequence[float] | None = 0

    def __init__(  # for torchvision's order of arguments: a dataclass would put `p` first
        self,
        distortion_scale: float = 0.5,
        p: Probability = 0.5,
        interpolation: Interpolation | None = None,
        fill: float | Sequence[float] | None = 0,
    ) -> None:
        share = checks.number("distortion_scale", distortion_scale, 0, 1)
        self._keep(distortion_scale=share, p=p, interpolation=interpolation, fill=fill)
        self.__post_init__()

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        scene.has_perspective = True
        super().draw(rng, scene)

    def maps(self, rng: np.random.Generator, sizes: np.ndarray, scene: Scene) -> Maps:
        # As in torchvision, the corners are those of the last pixels' top-left corners.
        starts, matrices = rectangles(np.maximum(sizes - 1, 1)), scalings(1, np.zeros_like(sizes))
        limits = (self.distortion_scale * (sizes[:, None, ::-1] // 2)).astype(np.int64) + 1
        waiting = np.arange(len(sizes))
        for _ in range(_PERSPECTIVE_ROUNDS):
            insets = integers_below(rng, limits[waiting].repeat(4, axis=1))
            ends = starts[waiting] + np.where(starts[waiting], -insets, insets)
            convex = _is_convex(ends)
            which = waiting[convex]
            found = _homographies(starts[which], ends[convex])
            depths = rectangles(sizes[which]) @ found[:, 2, :2, None] + 1
            sound = depths.min(axis=(1, 2)) > _MIN_DEPTH
            matrices[which[sound]] = found[sound]
            if not len(waiting := np.setdiff1d(waiting, which[sound])):
                break
        return matrices, sizes


def _is_convex(corners: np.ndarray) -> np.ndarray:
    sides = np.roll(corners, -1, axis=1) - corners
    after = np.roll(sides, -1, axis=1)
    return np.asarray((sides[..., 0] * after[..., 1] > sides[..., 1] * after[..., 0]).all(axis=1))


def _homographies(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The maps that take each four `starts` to their `ends`."""
    system = np.zeros((len(starts), 4, 2, 8))
    for axis in (0, 1):
        system[..., axis, 3 * axis : 3 * axis + 2], system[..., axis, 3 * axis + 2] = starts, 1
    system[..., 6:] = -ends[..., None] * starts[..., None, :]
    solved = np.linalg.solve(system.reshape(-1, 8, 8), ends.reshape(-1, 8, 1))[..., 0]
    return np.column_stack([solved, np.ones(len(starts))]).reshape(-1, 3, 3)


@dataclass(frozen=True)
class Rot90(WarpMethod):
    """Turns counter-clockwise by one of `turns` quarter turns, exactly.

    An odd one swaps height and width, or in a batch of one size shrinks the result to fit.
    """

    turns: int | Sequence[int] = (0, 1, 2, 3)
    fill: float | Sequence[float] | None = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = np.ravel(self.turns).tolist()
        checks.integer("the number of turns", len(listed), 1)
        self._keep(turns=tuple(checks.integer("each of turns", turn, -4, 4) for turn in listed))

    def maps(self, rng: np.random.Generator, sizes: np.ndarray, scene: Scene) -> Maps:
        turns = rng.choice(np.ravel(self.turns), len(sizes))
        turned = np.where(turns[:, None] % 2, sizes[:, ::-1], sizes)
        return _about(_turns(-90 * turns), sizes[:, ::-1] / 2, turned[:, ::-1] / 2), turned


@dataclass(frozen=True)
class UpsideDown(WarpMethod):
    """`VerticalFlip` among other warps, whose run a pixel op would break."""

    def maps(self, rng: np.random.Generator, sizes: np.ndarray, scene: Scene) -> Maps:
        return scalings(np.array([1, -1]), sizes[:, ::-1] * (0, 1)), sizes


@dataclass(frozen=True)
class ScaleJitter(WarpMethod):
    """Zooms by a factor from `scale_range`, and shows a random part (Ghiasi et al., 2021).

    With a `crop` it is part of the crop, wherever it is listed: a factor of 1 is the crop's own
    scale, and the part is taken from the whole image. In a `DetectionLoader`, 1 is the scale at
    which the image fits `size`. In `Augment`, or with `Splits`, it zooms the batch as it is. A
    result that is too small is padded on the right or below with `fill`, by default the crop's or
    the loader's.
    """

    scale_range: tuple[float, float] = (0.1, 2.0)
    fill: float | Sequence[float] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep(
            scale_range=checks.interval("scale_range", self.scale_range, MIN_SCALE, MAX_SCALE)
        )

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        if scene.windows is None or scene.size is None or scene.splits > 1:
            super().draw(rng, scene)
            return
        windows, active = scene.windows.copy(), self.applies(rng, len(scene), scene.epoch)
        factors = rng.uniform(*self.scale_range, (len(scene), 1))
        extents = np.rint(windows["scale"] * scene.size / factors).astype(np.int64).clip(1)
        corners = integers_below(rng, (scene.uncropped_sizes - extents).clip(0) + 1)
        zoomed = windows_over(corners[active], extents[active], scene.size)
        for name in "box", "origin", "scale":
            windows[name][active] = zoomed[name]
        if self.fill is not None:
            windows["fill"][active] = np.rint(self.fill)
        scene.show(windows, scene.size)

    def maps(self, rng: np.random.Generator, sizes: np.ndarray, scene: Scene) -> Maps:
        frames = np.full_like(sizes, scene.size or scene.final_size)
        factors = rng.uniform(*self.scale_range, len(sizes)) * (frames / sizes).min(axis=1)
        scaled = np.rint(sizes * factors[:, None]).astype(np.int64).clip(1)
        corners = integers_below(rng, (scaled - frames).clip(0) + 1)
        return scalings((scaled / sizes)[:, ::-1], -corners[:, ::-1]), frames
