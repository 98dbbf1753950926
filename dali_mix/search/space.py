"""The policies that a search can try, each as a row of choices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dali_mix.core import checks
from dali_mix.methods.auto_augment import ENHANCING_OPS, GEOMETRIC_OPS, TONE_OPS
from dali_mix.methods.magnitudes import MAPS
from dali_mix.methods.policy import Policy, Step

PAPER_OPS = (*GEOMETRIC_OPS, *TONE_OPS, *ENHANCING_OPS, "Invert", "Cutout", "SamplePairing")
_MAX_COUNT = 100


@dataclass(frozen=True)
class Space:
    """Policies of `sub_policies` × `steps` steps, each an op, a probability and a magnitude.

    The defaults are the paper's, with its 16 ops. `Space.detection()` is the space for
    `DetectionAutoAugment`.

    Args:
        ops: names from the magnitude map.
        magnitudes: the magnitude map's name, as in `Policy`.
        probability_levels: evenly spaced from 0 to 1.
        magnitude_levels: evenly spaced from 0 to the map's full strength.
    """

    ops: Sequence[str] = PAPER_OPS
    magnitudes: str = "torchvision"
    sub_policies: int = 5
    steps: int = 2
    probability_levels: int = 11
    magnitude_levels: int = 10

    def __post_init__(self) -> None:
        checks.one_of("magnitudes", self.magnitudes, MAPS)
        ops = (self.ops,) if isinstance(self.ops, str) else tuple(self.ops)
        for op in ops:
            checks.one_of("each op", op, sorted(MAPS[self.magnitudes].scales))
        if not ops or len(set(ops)) < len(ops):
            raise ValueError(f"expected one or more different ops, got {list(ops)}")
        object.__setattr__(self, "ops", ops)
        least = {"sub_policies": 1, "steps": 1, "probability_levels": 2, "magnitude_levels": 2}
        for name, low in least.items():
            object.__setattr__(
                self, name, checks.integer(name, getattr(self, name), low, _MAX_COUNT)
            )

    @classmethod
    def detection(cls, **changes: Any) -> Self:
        """Every detection op, at 6 probabilities and 6 magnitudes (Zoph et al., 2020)."""
        ops = sorted(MAPS["detection"].scales)
        return replace(cls(ops, "detection", probability_levels=6, magnitude_levels=6), **changes)

    @property
    def options(self) -> list[int]:
        """How many options each of a policy's choices has."""
        step = [len(self.ops), self.probability_levels, self.magnitude_levels]
        return step * (self.sub_policies * self.steps)

    def policy(self, choices: Sequence[int]) -> Policy:
        """The policy for one choice below each of `options`."""
        magnitudes = MAPS[self.magnitudes]

        def step(op: int, chance: int, level: int) -> Step:
            name = self.ops[op]
            magnitude = magnitudes.top * level / (self.magnitude_levels - 1)
            p = chance / (self.probability_levels - 1)
            return Step(name, p, magnitude if magnitudes.scales[name].span else None)

        table = np.reshape(choices, (self.sub_policies, self.steps, 3)).tolist()
        return Policy([[step(*cell) for cell in row] for row in table], self.magnitudes)
