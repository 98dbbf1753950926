"""AutoAugment (Cubuk et al., 2019), RandAugment (Cubuk et al., 2020) and TrivialAugment
(Müller and Hutter, 2021).
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from dali_mix.core import checks
from dali_mix.methods import policy_tables
from dali_mix.methods.base import Batch, Effect, Method, PixelMethod
from dali_mix.methods.filters import Interpolation
from dali_mix.methods.magnitudes import MAPS, MagnitudeMap, OpSet, magnitude_map
from dali_mix.methods.policy import Policy, PolicyArrays, find_policy

POLICIES = {
    "imagenet": (policy_tables.IMAGENET, "torchvision"),
    "cifar10": (policy_tables.CIFAR10, "torchvision"),
    "svhn": (policy_tables.SVHN, "torchvision"),
    "v0": (policy_tables.V0, "tpu"),
}
GEOMETRIC_OPS = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
TONE_OPS = ("AutoContrast", "Equalize", "Posterize", "Solarize")
ENHANCING_OPS = ("Brightness", "Color", "Contrast", "Sharpness")
TORCHVISION_OPS = ("Identity", *GEOMETRIC_OPS, *TONE_OPS, *ENHANCING_OPS)
TIMM_OPS = ("Invert", "SolarizeAdd", *GEOMETRIC_OPS, *TONE_OPS, *ENHANCING_OPS)
MAX_OPS = 100
_MAX_MAGNITUDE = 100


@dataclass(frozen=True)
class NamedOpsMethod(Method):
    """A method that draws from a list of named ops."""

    interpolation: Interpolation | None = field(default=None, kw_only=True)
    """The geometric ops' sampling; by default the magnitude map's."""
    fill: int | Sequence[int] | None = field(default=None, kw_only=True)
    """What geometric ops and Cutout leave behind, in 0..255; by default the map's."""
    op_set: OpSet = field(init=False, repr=False, compare=False)

    @property
    def effect(self) -> Effect:
        return Effect.COMBINE if "SamplePairing" in self.op_set.names else Effect.GEOMETRY

    def _use(self, names: Sequence[str], magnitudes: MagnitudeMap) -> None:
        self._keep(op_set=OpSet(names, magnitudes, self.interpolation, self.fill))


def _check_std(std: float) -> None:
    if std != math.inf:
        checks.number("magnitude_std", std, 0)


def jittered(
    rng: np.random.Generator, levels: Any, shape: tuple[int, ...], std: float, top: float
) -> np.ndarray:
    if std == math.inf:
        return np.minimum(rng.random(shape) * levels, top)
    return np.minimum(np.maximum(levels + std * rng.standard_normal(shape), 0), top)


@dataclass(frozen=True)
class AutoAugment(NamedOpsMethod, PixelMethod):
    """Applies one sub-policy of a learned policy to each image.

    `policy` is "imagenet", "cifar10" or "svhn" (with torchvision's magnitudes), "v0" (with the
    TPU code's), a `Policy`, or the path of a policy file. `magnitudes` replaces the policy's
    map, and `magnitude_std` adds Gaussian noise to each magnitude. `interpolation` and `fill`
    default to the map's.
    """

    policy: str | os.PathLike[str] | Policy = "imagenet"
    magnitudes: str | MagnitudeMap | None = None
    magnitude_std: float = 0.0
    _arrays: PolicyArrays = field(init=False, repr=False, compare=False)
    _top: float = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_std(self.magnitude_std)
        policy = find_policy(self.policy, POLICIES)
        magnitudes = magnitude_map(self.magnitudes or policy.magnitudes)
        self._keep(_arrays=policy.arrays(), _top=magnitudes.top)
        self._use(self._arrays.names, magnitudes)

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        _, ops, chances, levels = self._arrays.draw(rng, batch.count)
        levels = jittered(rng, levels, ops.shape, self.magnitude_std, self._top)
        return self.op_set.draw(rng, batch, ops, levels, rng.random(ops.shape) < chances)


@dataclass(frozen=True)
class RandAugment(NamedOpsMethod, PixelMethod):
    """Applies `num_ops` uniformly drawn ops at one `magnitude`.

    `style="timm"` is `rand-m9-mstd0.5-inc1`: 15 ops, magnitudes out of 10 with a
    `magnitude_std` of 0.5, and each op applied with the chance `op_p` = 0.5. `increasing=False`
    takes timm's older maps, and `magnitude_max` lets magnitudes pass 10.
    `style="torchvision"` has 14 ops, always applied, and magnitudes out of 30.

    An infinite `magnitude_std` draws uniformly below `magnitude`. `ops` replaces the list of
    ops. With `weights`, an image's ops are drawn by weight without replacement, as in timm.
    `magnitudes` replaces the style's map; `Policy` lists the ops and the maps.

    Here and in the other pixel methods, colour ops, Sharpness, hue and nearest-neighbour geometry
    equal Pillow 13.1's bit for bit, whichever Pillow is installed. Earlier releases differ by up to
    one level for each op. Bilinear and bicubic geometry is within one level, but a pixel that
    samples exactly the image's edge may show the fill.
    """

    num_ops: int = 2
    magnitude: float = 9
    magnitude_std: float | None = None
    style: Literal["timm", "torchvision"] = "timm"
    op_p: float | None = None
    increasing: bool = True
    magnitude_max: float | None = None
    ops: Sequence[str] | None = None
    weights: Sequence[float] | None = None
    magnitudes: str | MagnitudeMap | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("style", self.style, ("timm", "torchvision"))
        timm = self.style == "timm"
        if timm:
            magnitudes = MAPS["timm-increasing" if self.increasing else "timm"]
        else:
            checks.one_of("increasing, in torchvision's style,", self.increasing, (True,))
            magnitudes = replace(MAPS["torchvision"], top=30)
        magnitudes = magnitude_map(self.magnitudes or magnitudes)
        # Under a stated magnitude_max, a larger magnitude is clipped after its noise, as in timm.
        largest = magnitudes.top if self.magnitude_max is None else _MAX_MAGNITUDE
        defaults = {
            "magnitude_std": 0.5 if timm else 0.0,
            "op_p": 0.5 if timm else 1.0,
            "magnitude_max": magnitudes.top,
            "ops": TIMM_OPS if timm else TORCHVISION_OPS,
        }
        self._keep(
            **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )
        checks.integer("num_ops", self.num_ops, 1, MAX_OPS)
        checks.number("magnitude_max", self.magnitude_max, 0, _MAX_MAGNITUDE)
        checks.number("magnitude", self.magnitude, 0, largest)
        checks.probability("op_p", self.op_p)
        _check_std(self.magnitude_std or 0)
        self._use(self.ops or (), magnitudes)
        if self.weights is not None:
            used = sum(checks.number("each weight", weight, 0) > 0 for weight in self.weights)
            if len(self.weights) != len(self.op_set.names) or used < self.num_ops:
                raise ValueError(
                    f"expected {len(self.op_set.names)} weights, {self.num_ops} or more of them "
                    f"above 0, got {list(self.weights)}"
                )

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        shape, choices = (batch.count, self.num_ops), len(self.op_set.names)
        if self.weights is None:
            chosen = rng.integers(choices, size=shape)
        else:  # a race of exponential clocks samples by weight without replacement
            speeds = np.array(self.weights) / rng.standard_exponential((batch.count, choices))
            chosen = np.argsort(-speeds, axis=1)[:, : self.num_ops]
        std, top = self.magnitude_std or 0, self.magnitude_max or 0
        levels = jittered(rng, self.magnitude, shape, std, top)
        return self.op_set.draw(rng, batch, chosen, levels, rng.random(shape) < (self.op_p or 0))


@dataclass(frozen=True)
class TrivialAugment(NamedOpsMethod, PixelMethod):
    """Applies one uniformly drawn op at one of `bins` uniformly drawn magnitudes.

    The ops and their ranges are those of torchvision's `TrivialAugmentWide`.
    """

    bins: int = 31

    def __post_init__(self) -> None:
        super().__post_init__()
        top = checks.integer("bins", self.bins, 2) - 1
        self._use(TORCHVISION_OPS, replace(MAPS["trivial"], top=top))

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        chosen = rng.integers(len(TORCHVISION_OPS), size=(batch.count, 1))
        return self.op_set.draw(
            rng, batch, chosen, rng.integers(self.bins, size=chosen.shape), True
        )
