"""Single pixel ops with torchvision's defaults, and PatchShuffle (Kang et al., 2017)."""

from dataclasses import dataclass, field

import numpy as np

from dali_mix.core import checks
from dali_mix.methods.base import Batch, ColorMethod, PixelMethod, random_keys
from dali_mix.methods.ops import MAX_BLUR_RADIUS, fixed_point, new_ops
from dali_mix.methods.schedules import Probability
from dali_mix.tables import Filter, OpCode

Jitter = float | tuple[float, float] | None
_DEFAULT_JITTER = 0.4


def _jitter_range(name: str, jitter: Jitter) -> tuple[float, float] | None:
    """The range to draw from, or None where it changes nothing."""
    centre, low, high = (0, -0.5, 0.5) if name == "hue" else (1, 0, np.inf)
    if jitter is None or np.ndim(jitter) == 0:
        spread = checks.number(name, jitter or 0, 0, high)
        jitter = (max(centre - spread, low), centre + spread)
    interval = checks.interval(name, jitter, low, high)
    return None if interval == (centre, centre) else interval


@dataclass(frozen=True)
class ColorJitter(ColorMethod):
    """Changes brightness, contrast, saturation and hue, in a random order for each image.

    A number x draws a factor from 1 ± x, or for `hue` a share of the colour circle from ± x;
    a pair gives the range itself. With no argument, the first three are 0.4.
    """

    brightness: Jitter = None
    contrast: Jitter = None
    saturation: Jitter = None
    hue: Jitter = None
    _ranges: dict[int, tuple[float, float]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        codes = {
            "brightness": OpCode.BRIGHTNESS,
            "contrast": OpCode.CONTRAST,
            "saturation": OpCode.COLOR,
            "hue": OpCode.HUE,
        }
        if all(getattr(self, name) is None for name in codes):
            self._keep(**dict.fromkeys(("brightness", "contrast", "saturation"), _DEFAULT_JITTER))
        ranges = {
            int(code): _jitter_range(name, getattr(self, name)) for name, code in codes.items()
        }
        used = {code: interval for code, interval in ranges.items() if interval}
        self._keep(_ranges=used or {int(OpCode.SKIP): (0, 0)})

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        order = rng.random((batch.count, len(self._ranges))).argsort(axis=1)
        codes = np.array(list(self._ranges))[order]
        low, high = np.array(list(self._ranges.values())).T[:, order]
        values = low + (high - low) * rng.random(order.shape)
        return new_ops(order.shape, codes, np.where(codes == OpCode.HUE, values * 255, values))


@dataclass(frozen=True)
class HSVJitter(ColorMethod):
    """YOLO's colour change, in one pass through HSV.

    It turns the hue by a share of the colour circle from ± `hue`, and multiplies saturation and
    value by factors from 1 ± theirs. A pair gives the range itself.
    """

    hue: Jitter = 0.015
    saturation: Jitter = 0.7
    value: Jitter = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, still in ("hue", 0), ("saturation", 1), ("value", 1):
            ends = _jitter_range(name, getattr(self, name)) or (still, still)
            self._keep(**{name: checks.interval(name, ends, high=255)})

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        low, high = np.array([self.hue, self.saturation, self.value]).T
        ops = new_ops((batch.count, 1), OpCode.HSV)
        ops["matrix"][:, 0, :3] = rng.uniform(low, high, (batch.count, 3)) * 2.0**32
        return ops


@dataclass(frozen=True)
class Grayscale(ColorMethod):
    """Replaces each channel by the pixel's luma."""

    p: Probability = 0.1

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return new_ops((batch.count, 1), OpCode.COLOR, 0)


@dataclass(frozen=True)
class GaussianBlur(ColorMethod):
    """Blurs with a `sigma` drawn from its range, and mirrored edges.

    An odd `kernel_size` cuts the Gaussian short; by default it reaches four sigmas. The result
    is within 1 grey level of torchvision's.
    """

    kernel_size: int | None = None
    sigma: float | tuple[float, float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel_size is not None:
            size = checks.integer("kernel_size", self.kernel_size, 1, 2 * MAX_BLUR_RADIUS + 1)
            if size % 2 == 0:
                raise ValueError(f"expected kernel_size to be odd, got {size}")
        sigma = (self.sigma, self.sigma) if np.ndim(self.sigma) == 0 else self.sigma
        self._keep(sigma=checks.interval("sigma", sigma, 1e-3, MAX_BLUR_RADIUS // 4))

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        shape = (batch.count, 1)
        low, high = np.array(self.sigma)
        ops = new_ops(shape, OpCode.BLUR, rng.uniform(low, high, shape))
        ops["option"] = self.kernel_size // 2 if self.kernel_size else MAX_BLUR_RADIUS
        return ops


@dataclass(frozen=True)
class VerticalFlip(PixelMethod):
    """Turns the image upside down. The horizontal flip is the loader's `flip`."""

    p: Probability = 0.5

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return self._mirrors(np.full(batch.count, batch.height), np.ones(batch.count, bool))

    def draw_for_sizes(
        self, rng: np.random.Generator, batch: Batch, sizes: np.ndarray
    ) -> np.ndarray:
        return self._mirrors(sizes[:, 0], self.applies(rng, batch.count, batch.epoch))

    def _mirrors(self, heights: np.ndarray, active: np.ndarray) -> np.ndarray:
        ops = new_ops((len(heights), 1), OpCode.AFFINE * active[:, None])
        matrices = np.array([1, 0, 0, 0, -1, 0]) + np.outer(heights, (0, 0, 0, 0, 0, 1))
        ops["matrix"][:, 0] = fixed_point(matrices, np.array([Filter.NEAREST]))
        return ops


@dataclass(frozen=True)
class PatchShuffle(ColorMethod):
    """Reorders the pixels inside each `size` × `size` patch.

    A pixel keeps its colour, and partial patches at the border are shuffled within themselves.
    """

    size: int = 2
    p: Probability = field(default=0.05, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("size", self.size, 2, 1024)

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        ops = new_ops((batch.count, 1), OpCode.PATCH_SHUFFLE)
        ops["option"], ops["key"] = self.size, random_keys(rng, ops.shape)
        return ops
