"""MixUp (Zhang et al., 2018), CutMix (Yun et al., 2019) and SamplePairing (Inoue, 2018)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from dali_mix.core import checks
from dali_mix.methods.base import Batch, Effect, Method, integers_below
from dali_mix.methods.partners import draw_couples, draw_partners
from dali_mix.tables import MIX

Mode = Literal["batch", "pair", "sample"]


class Blends(NamedTuple):
    """Independent draws, one to a row."""

    pixel_weights: np.ndarray
    boxes: np.ndarray
    label_weights: np.ndarray

    @classmethod
    def unmixed(cls, count: int) -> "Blends":
        return cls(np.ones(count), np.zeros((count, 4), np.int32), np.ones(count))

    def put(self, which: np.ndarray, others: "Blends") -> None:
        for mine, theirs in zip(self, others, strict=True):
            mine[which] = theirs


class Mixing(NamedTuple):
    """A batch's mix."""

    rows: np.ndarray
    """`MIX` rows for the pixels."""
    label_weights: np.ndarray
    """λ: each sample's share of its own label."""


@dataclass(frozen=True)
class MixMethod(Method, ABC):
    """Draws `MIX` rows, which blend or paste each image with a partner's, and λ for the targets."""

    effect = Effect.COMBINE
    mode: Mode = field(default="batch", kw_only=True)
    """One draw for the whole "batch", for each "pair" of mutual partners, or for each "sample"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("mode", self.mode, ("batch", "pair", "sample"))

    @property
    def mixes_labels(self) -> bool:
        return True

    @abstractmethod
    def blends(self, rng: np.random.Generator, count: int, batch: Batch) -> Blends:
        """`count` draws, as if the method always applied."""

    def blends_with_chance(self, rng: np.random.Generator, count: int, batch: Batch) -> Blends:
        blends = self.blends(rng, count, batch)
        if self.p != 1:
            blends.put(~self.applies(rng, count, batch.epoch), Blends.unmixed(1))
        return blends

    def draw(self, rng: np.random.Generator, batch: Batch) -> Mixing:
        count = batch.count
        if self.mode == "pair":
            partners, couples = draw_couples(rng, batch)
            drawn = self.blends_with_chance(rng, (count + 1) // 2, batch)
            blends = Blends(*(column.take(couples, axis=0) for column in drawn))
        else:
            partners = draw_partners(rng, batch)
            blends = self.blends_with_chance(rng, count if self.mode == "sample" else 1, batch)
        rows, lams = np.empty(count, MIX), np.empty(count, np.float32)
        rows["partner"], rows["weight"], rows["box"], lams[:] = partners, *blends
        if count == 1 or batch.sources is not None:
            alone = partners == np.arange(count)
            rows["weight"][alone], rows["box"][alone], lams[alone] = 1, 0, 1
        return Mixing(rows, lams)


@dataclass(frozen=True)
class MixUp(MixMethod):
    """Blends each image and its label with a partner's, by λ ~ Beta(`alpha`, `alpha`).

    `mode` draws λ and `p` once for the "batch", for each "pair" of mutual partners, or for each
    "sample". In an odd batch, the sample without a pair borrows another's pixels. A partner is a
    random other sample of the batch, and never a crop of the same image. A batch of one stays
    unmixed.
    """

    alpha: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.positive("alpha", self.alpha)

    def blends(self, rng: np.random.Generator, count: int, batch: Batch) -> Blends:
        weights = rng.beta(self.alpha, self.alpha, count)
        return Blends(weights, np.zeros((count, 4), np.int32), weights.copy())


@dataclass(frozen=True)
class CutMix(MixMethod):
    """Pastes a box of a partner into each image, and mixes the labels by area.

    The box covers 1 − λ of the image before it is clipped, with λ ~ Beta(`alpha`, `alpha`).
    `minmax=(a, b)` instead draws each side between those shares of the image's, unclipped.
    The labels' weights are the counted shares of pixels. `correct_lam=False` keeps the drawn λ for
    them, as CutMix's first release did. `mode` and partners are as for `MixUp`.
    """

    alpha: float = 1.0
    minmax: tuple[float, float] | None = None
    correct_lam: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.positive("alpha", self.alpha)
        if self.minmax is not None:
            self._keep(minmax=checks.interval("minmax", self.minmax, 0, 1))

    def blends(self, rng: np.random.Generator, count: int, batch: Batch) -> Blends:
        size = np.array([batch.height, batch.width])
        if self.minmax is None:
            drawn = rng.beta(self.alpha, self.alpha, count)
            sides = (np.sqrt(1 - drawn)[:, None] * size).astype(np.int64)
            corners = (rng.random((count, 2)) * size).astype(np.int64) - sides // 2
            starts, ends = np.maximum(corners, 0), np.minimum(corners + sides, size)
        else:
            least, most = (np.tile((share * size).astype(int), (count, 1)) for share in self.minmax)
            sides = least + integers_below(rng, most - least)
            starts = integers_below(rng, size - sides + 1)
            ends = starts + sides
        extent = ends - starts
        kept = 1 - extent[:, 0] * extent[:, 1] / (batch.height * batch.width)
        weights = kept if self.correct_lam or self.minmax else drawn
        return Blends(np.ones(count), np.concatenate([starts, ends], axis=1), weights)


@dataclass(frozen=True)
class SamplePairing(MixMethod):
    """Averages each image with a partner from the batch, and keeps its own label."""

    mode: Mode = field(default="sample", kw_only=True)

    @property
    def mixes_labels(self) -> bool:
        return False

    def blends(self, rng: np.random.Generator, count: int, batch: Batch) -> Blends:
        return Blends.unmixed(count)._replace(pixel_weights=np.full(count, 0.5))
