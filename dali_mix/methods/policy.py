"""AutoAugment policies, and the JSON file that stores one."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from dali_mix.core import checks
from dali_mix.core.files import write_atomically
from dali_mix.methods.magnitudes import MAPS

FILE_VERSION = 1


class Step(NamedTuple):
    op: str
    p: float
    magnitude: float | None = None
    """Only ops without an argument may leave it out."""


class PolicyArrays(NamedTuple):
    """A policy as (sub-policies, steps) arrays. Short sub-policies end in steps with p = 0."""

    names: list[str]
    ops: np.ndarray
    """Indices into `names`."""
    chances: np.ndarray
    magnitudes: np.ndarray

    def draw(self, rng: np.random.Generator, count: int) -> "PolicyArrays":
        """AutoAugment's draw: a uniformly chosen sub-policy for each of `count` images."""
        rows = rng.integers(len(self.ops), size=count)
        return PolicyArrays(self.names, self.ops[rows], self.chances[rows], self.magnitudes[rows])


@dataclass(frozen=True)
class Policy:
    """Sub-policies, each a list of (op, p, magnitude) steps, and the name of their magnitude map.

    The ops are Identity, Invert, AutoContrast, Equalize, Posterize, Solarize, SolarizeAdd, the
    enhancements Brightness, Color, Contrast and Sharpness, Rotate, ShearX, ShearY, TranslateX,
    TranslateY, Cutout and SamplePairing. The first four need no magnitude.

    `magnitudes` names the map from a magnitude to an op's argument. Magnitudes run from 0 to the
    map's top, and s is the magnitude over the top:

    | Map | Top | Translation | Enhancements | Posterize's bits | Solarize's threshold |
    |---|---|---|---|---|---|
    | `torchvision` | 9 | 150/331 of the size | 1 ± 0.9s | 8 − 4s | 255(1 − s) |
    | `trivial` | 30 | 32 pixels | 1 ± 0.99s | 8 − 6s | 255(1 − s) |
    | `tpu` | 10 | 250 pixels | 0.1 + 1.8s | 4s | 256s |
    | `timm` | 10 | 0.45 of the size | 0.1 + 1.8s | 4s | 256s |
    | `timm-increasing` | 10 | 0.45 of the size | 1 ± 0.9s | 4 − 4s | 256(1 − s) |
    | `augmix` | 10 | a third of the size | 0.1 + 1.8s | 4 − 4s | 256(1 − s) |

    Rotation reaches 30° and shear 0.3 (135° and 0.99 in `trivial`). Cutout's side reaches 60/331 of
    the short side (200 pixels in `tpu` and `augmix`), and SamplePairing's weight 0.4. The fill is
    128 in `tpu` and timm's maps, and otherwise 0. timm's maps sample bilinearly or bicubically at
    random, `augmix` bilinearly, and the others by nearest neighbour. The map `detection`, whose top
    is 10, has the ops of `DetectionAutoAugment`.

    A policy file is JSON:

    ```json
    {"version": 1, "magnitudes": "torchvision", "sub_policies": [
      [{"op": "Equalize", "p": 0.8}, {"op": "Rotate", "p": 0.6, "magnitude": 7}]]}
    ```
    """

    sub_policies: Sequence[Sequence[Step]]
    magnitudes: str = "torchvision"

    def __post_init__(self) -> None:
        checks.one_of("magnitudes", self.magnitudes, MAPS)
        rows = enumerate(_listed("sub_policies", self.sub_policies))
        checked = tuple(
            tuple(self._check(step, number) for step in _listed(f"sub-policy {number}", steps))
            for number, steps in rows
        )
        object.__setattr__(self, "sub_policies", checked)

    def _check(self, step: Any, number: int) -> Step:
        where, magnitudes = f"in sub-policy {number}", MAPS[self.magnitudes]
        try:
            op, p, magnitude = Step(**step) if isinstance(step, dict) else Step(*step)
        except TypeError:
            raise ValueError(
                f"expected each step {where} to have op, p and, if the op takes one, magnitude, "
                f"got {step!r}"
            ) from None
        checks.one_of(f"the op {where}", op, sorted(magnitudes.scales))
        if magnitude is None and not magnitudes.scales[op].span:
            magnitude = 0
        return Step(
            op,
            checks.probability(f"the p of {op} {where}", p),
            checks.number(f"the magnitude of {op} {where}", magnitude, 0, magnitudes.top),
        )

    @classmethod
    def from_table(cls, table: str, magnitudes: str) -> Self:
        """From lines such as "Equalize 0.4; Rotate 0.8 8"."""
        lines = [[step.split() for step in line.split(";")] for line in table.strip().splitlines()]
        steps = [[Step(op, *map(float, numbers)) for op, *numbers in line] for line in lines]
        return cls(steps, magnitudes)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a policy file."""
        try:
            content = json.loads(Path(path).read_bytes())
            keys = ["magnitudes", "sub_policies", "version"]
            if not isinstance(content, dict) or sorted(content) != keys:
                found = sorted(content) if isinstance(content, dict) else type(content).__name__
                raise ValueError(f"expected an object with the keys {keys}, got {found}")
            checks.one_of("version", content["version"], (FILE_VERSION,))
            return cls(content["sub_policies"], content["magnitudes"])
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a valid JSON policy file: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a policy file."""
        content = {
            "version": FILE_VERSION,
            "magnitudes": self.magnitudes,
            "sub_policies": [[step._asdict() for step in steps] for steps in self.sub_policies],
        }
        write_atomically(path, (json.dumps(content, indent=1) + "\n").encode())

    def arrays(self) -> PolicyArrays:
        names = sorted({step.op for steps in self.sub_policies for step in steps})
        table = np.zeros((len(self.sub_policies), max(map(len, self.sub_policies)), 3))
        for row, steps in zip(table, self.sub_policies, strict=True):
            row[: len(steps)] = [(names.index(op), p, magnitude) for op, p, magnitude in steps]
        return PolicyArrays(names, table[..., 0].astype(np.int64), table[..., 1], table[..., 2])


def _listed(name: str, items: Any) -> Sequence[Any]:
    if not isinstance(items, list | tuple) or not items:
        raise ValueError(f"expected {name} to be a list that is not empty, got {items!r}")
    return items


def find_policy(
    policy: str | os.PathLike[str] | Policy, built_in: dict[str, tuple[str, str]]
) -> Policy:
    """A policy as it is, by its name in `built_in` (table and map), or from its file."""
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str) and policy.lower() in built_in:
        return Policy.from_table(*built_in[policy.lower()])
    if isinstance(policy, os.PathLike) or (
        isinstance(policy, str) and (policy.lower().endswith(".json") or os.path.isfile(policy))
    ):
        return Policy.load(policy)
    raise ValueError(
        f"expected policy to be one of {', '.join(map(repr, built_in))}, a JSON file "
        f"or a Policy, got {policy!r}"
    )
