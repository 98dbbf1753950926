"""Methods that are one pixel op with fixed arguments, as torchvision's `Random*` transforms are."""

from dataclasses import dataclass, field

import numpy as np

from dali_mix.core import checks
from dali_mix.methods.base import Batch, ColorMethod, random_keys
from dali_mix.methods.ops import new_ops
from dali_mix.methods.schedules import Probability
from dali_mix.tables import OpCode


@dataclass(frozen=True)
class Invert(ColorMethod):
    """Replaces each value v by 255 − v, as torchvision's `RandomInvert`."""

    p: Probability = 0.5

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return new_ops((batch.count, 1), OpCode.INVERT)


@dataclass(frozen=True)
class Solarize(ColorMethod):
    """Inverts the values at or above `threshold`, in 0..255 units, as `RandomSolarize`."""

    threshold: float = 128
    p: Probability = field(default=0.5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < checks.number("threshold", self.threshold, 0, 256) < 1:
            raise ValueError(
                f"expected threshold in 0..255 units, got {self.threshold!r}, which looks like 0..1"
            )

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return new_ops((batch.count, 1), OpCode.SOLARIZE, self.threshold)


@dataclass(frozen=True)
class Posterize(ColorMethod):
    """Keeps the highest `bits` of each value, from 0 to 8, as `RandomPosterize`."""

    bits: int = 4
    p: Probability = field(default=0.5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("bits", self.bits, 0, 8)

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return new_ops((batch.count, 1), OpCode.POSTERIZE, self.bits)


@dataclass(frozen=True)
class Equalize(ColorMethod):
    """Flattens each channel's histogram, as torchvision's `RandomEqualize`."""

    p: Probability = 0.5

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return new_ops((batch.count, 1), OpCode.EQUALIZE)


@dataclass(frozen=True)
class AutoContrast(ColorMethod):
    """Stretches each channel to run from 0 to 255, as torchvision's `RandomAutocontrast`."""

    p: Probability = 0.5

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return new_ops((batch.count, 1), OpCode.AUTO_CONTRAST)


@dataclass(frozen=True)
class Sharpness(ColorMethod):
    """As `RandomAdjustSharpness`: a factor of 0 smooths, 1 keeps the image, and more sharpens."""

    sharpness_factor: float = 2.0
    p: Probability = field(default=0.5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("sharpness_factor", self.sharpness_factor, 0)

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return new_ops((batch.count, 1), OpCode.SHARPNESS, self.sharpness_factor)


@dataclass(frozen=True)
class GaussianNoise(ColorMethod):
    """Adds independent normal noise to each value, and rounds the sum to a level in 0..255.

    As in torchvision, `mean` and `sigma` are in 0..1 units: a sigma of 0.1 is 25.5 levels.
    Pixel ops work on uint8, so `clip` must be true. The result is the same on every device.
    torchvision's uint8 path truncates the noise towards zero, where this rounds it.
    """

    mean: float = 0.0
    sigma: float = 0.1
    clip: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("mean, in 0..1 units,", self.mean, -1, 1)
        checks.number("sigma, in 0..1 units,", self.sigma, 0, 1)
        if not self.clip:
            raise ValueError(
                f"expected clip=True, as uint8 pixels cannot leave 0..255, got {self.clip!r}"
            )

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        ops = new_ops((batch.count, 1), OpCode.NOISE, 255 * self.sigma)
        ops["option"], ops["key"] = round(255 * self.mean * 2**16), random_keys(rng, ops.shape)
        return ops
