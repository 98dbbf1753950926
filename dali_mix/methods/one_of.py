"""A random choice among methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dali_mix.core import checks
from dali_mix.methods.base import (
    Batch,
    Effect,
    MaskMethod,
    Method,
    PixelMethod,
    TableMethod,
    as_bytes,
)
from dali_mix.methods.erasing import RandomErasing
from dali_mix.methods.mixing import Blends, MixMethod
from dali_mix.methods.schedules import Probability


@dataclass(frozen=True, init=False)
class OneOf(Method):
    """Applies one of `methods`, chosen by `weights` (equal by default).

    It takes any methods that the loader does, and may stand wherever all of them may. It chooses
    for each sample, and the chosen method then applies with its own `p`. There are two exceptions:

    - Among mixes, it chooses as often as their common `mode` draws.
    - A batch gets one `AugMix`, `Mosaic`, `DetectionMixUp` or `CopyPaste`. If several of one class
      are listed, all the samples that chose any of them get the same one, drawn by its weight.
    """

    methods: tuple[Method, ...] = ()
    weights: tuple[float, ...] = ()

    def __init__(
        self, *methods: Method, weights: Sequence[float] | None = None, p: Probability = 1.0
    ) -> None:
        weights = [1.0] * len(methods) if weights is None else weights
        shares = tuple(checks.number("each weight", weight, 0) for weight in weights)
        if not methods or len(shares) != len(methods) or not any(shares):
            raise ValueError(
                f"expected one or more methods and a weight for each, not all 0, "
                f"got {len(methods)} methods and weights {list(shares)}"
            )
        if not all(isinstance(method, Method) for method in methods):
            raise ValueError(
                f"expected OneOf to hold instances of methods, each as its own argument, "
                f"got {', '.join(type(method).__name__ for method in methods)}"
            )
        self._keep(methods=methods, weights=shares, p=p)
        self.__post_init__()
        self.resolved()

    @property
    def scheduled(self) -> bool:
        return super().scheduled or any(method.scheduled for method in self.methods)

    def choose(self, rng: np.random.Generator, count: int) -> np.ndarray:
        edges = np.array(self.weights).cumsum()
        return edges[:-1].searchsorted(rng.random(count) * edges[-1], side="right")

    def resolved(self) -> Method:
        """The choice as a single method of its members' kind, or itself if they have none."""
        members = tuple(resolve(method) for method in self.methods)
        if mixes := tuple(m for m in members if isinstance(m, MixMethod)):
            modes = [mix.mode for mix in mixes]
            if len(set(modes)) > 1:
                raise ValueError(f"expected the mixes in OneOf to share a mode, got {modes}")
            if len(mixes) == len(members):
                return _OneMix(self, mixes, p=self.p, mode=modes[0])
        if any(isinstance(m, RandomErasing) and m.region != "image" for m in members):
            return self  # it is drawn for each box, and not for each sample
        for kind, choice in (MaskMethod, _OneMask), (PixelMethod, _OnePixelOp):
            tables = tuple(m for m in members if isinstance(m, kind))
            if len(tables) == len(members):
                return choice(self, tables, p=self.p)
        return self


def leaves(methods: Sequence[object]) -> list[object]:
    """The methods, with each `OneOf` replaced by all that it may choose."""
    nested = (leaves(each.methods) if isinstance(each, OneOf) else [each] for each in methods)
    return [leaf for group in nested for leaf in group]


def resolve(method: Method) -> Method:
    return method.resolved() if isinstance(method, OneOf) else method


@dataclass(frozen=True, eq=False)
class Choice:
    """One listing of a `OneOf` whose members are drawn one after another, each for its samples."""

    one_of: OneOf
    per_sample: bool
    """Or else for each of a sample's views and splits, which a mix would not allow."""

    def draw(self, rng: np.random.Generator, count: int, epoch: int) -> np.ndarray:
        """Each one's member, or -1."""
        return np.where(self.one_of.applies(rng, count, epoch), self.one_of.choose(rng, count), -1)


class Branch(NamedTuple):
    """A method, and the members that a sample must have chosen to get it."""

    method: Method
    path: tuple[tuple[Choice, int], ...] = ()
    rivals: tuple["Branch", ...] = ()
    """Other members of the same class, where a batch can have only one of them."""


def branches(method: Method) -> list[Branch]:
    """The single methods that a listed one stands for."""
    groups: dict[object, list[Branch]] = {}
    for place, branch in enumerate(_flattened(method)):
        member = branch.method
        once = member.effect is Effect.COMBINE and not isinstance(member, PixelMethod | MixMethod)
        groups.setdefault(type(member) if once else place, []).append(branch)
    return [first._replace(rivals=tuple(rivals)) for first, *rivals in groups.values()]


def _flattened(method: Method) -> list[Branch]:
    method = resolve(method)
    if not isinstance(method, OneOf):
        return [Branch(method)]
    members = list(zip(method.methods, method.weights, strict=True))
    mixes = [each for each in members if isinstance(resolve(each[0]), MixMethod)]
    if len(mixes) > 1:  # a batch has one mix
        methods, weights = zip(*mixes, strict=True)
        one_mix = OneOf(*methods, weights=weights if any(weights) else None), sum(weights)
        methods, weights = zip(*(m for m in members if m not in mixes), one_mix, strict=True)
        method = OneOf(*methods, weights=weights, p=method.p)
    inner = [_flattened(member) for member in method.methods]
    choice = Choice(method, any(isinstance(b.method, MixMethod) for own in inner for b in own))
    return [Branch(b.method, ((choice, n), *b.path)) for n, own in enumerate(inner) for b in own]


@dataclass(frozen=True)
class _OneMix(MixMethod):
    choice: OneOf
    members: tuple[MixMethod, ...]

    @property
    def mixes_labels(self) -> bool:
        return any(member.mixes_labels for member in self.members)

    def blends(self, rng: np.random.Generator, count: int, batch: Batch) -> Blends:
        chosen = self.choice.choose(rng, count)
        if count == 1:
            return self.members[chosen[0]].blends_with_chance(rng, 1, batch)
        blends = Blends.unmixed(count)
        for number, member in enumerate(self.members):
            which = np.flatnonzero(chosen == number)
            blends.put(which, member.blends_with_chance(rng, len(which), batch))
        return blends


@dataclass(frozen=True)
class _OneTable(TableMethod):
    choice: OneOf
    members: tuple[TableMethod, ...]

    def rows(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        chosen = self.choice.choose(rng, batch.count)
        tables = [member.draw(rng, batch) for member in self.members]
        result = np.zeros((batch.count, max(table.shape[1] for table in tables)), tables[0].dtype)
        for number, rows in enumerate(map(as_bytes, tables)):
            as_bytes(result)[chosen == number, : rows.shape[1]] = rows[chosen == number]
        return result


class _OneMask(_OneTable, MaskMethod):
    pass


class _OnePixelOp(_OneTable, PixelMethod):
    @property
    def effect(self) -> Effect:  # type: ignore[override]
        effects = {member.effect for member in self.members}
        return next(e for e in (Effect.COMBINE, Effect.GEOMETRY, Effect.COLOR) if e in effects)
