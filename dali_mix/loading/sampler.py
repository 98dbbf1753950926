"""The order that a torch sampler gives, made repeatable so that a run can resume."""

import random
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from dali_mix.loading.order import Batching, Step
from dali_mix.loading.ranks import Ranks
from dali_mix.seeding import derive

_INDICES_AT_ONCE = 4096


class _PrivateRandomness:
    """Stands in for the generators that a sampler draws from, while it draws.

    The indices then depend on the seed, epoch and rank alone, not on what else has drawn.
    """

    def __init__(self, sampler: Any, seed: int, epoch: int, rank: int) -> None:
        key = derive(seed, "sampler", epoch, rank)
        self._sampler = sampler
        self._states: tuple[Any, ...] = (
            torch.Generator().manual_seed(key % 2**64).get_state(),
            np.random.RandomState(key % 2**32).get_state(),
            random.Random(key).getstate(),
        )
        self._generator = None
        if isinstance(own := getattr(sampler, "generator", None), torch.Generator):
            first = own.initial_seed()
            later = derive(first, "sampler", epoch) % 2**64
            self._generator = torch.Generator(own.device).manual_seed(later if epoch else first)

    def _swap(self) -> None:
        current = torch.get_rng_state(), np.random.get_state(), random.getstate()
        torch.set_rng_state(self._states[0])
        np.random.set_state(self._states[1])
        random.setstate(self._states[2])
        self._states = current
        if self._generator is not None:
            self._sampler.generator, self._generator = self._generator, self._sampler.generator

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()


def _draw_from(indices: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.choice(indices, count)


@dataclass(frozen=True)
class SamplerOrder:
    size: int
    batching: Batching
    ranks: Ranks
    sampler: Iterable[int]

    def step_count(self) -> int:
        if not isinstance(self.sampler, Sized):
            raise TypeError("the loader has no len(), since its sampler has none")
        full, rest = divmod(len(self.sampler), self.batching.images)
        return full + (rest > 0 and not self.batching.drop_last)

    def _checked(self, drawn: list[Any]) -> np.ndarray:
        indices = np.array(drawn)
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise ValueError(f"expected the sampler to give one index at a time, got {drawn[0]!r}")
        if (outside := (indices < 0) | (indices >= self.size)).any():
            raise ValueError(
                f"expected the sampler to give indices from 0 to {self.size - 1}, "
                f"got {indices[outside][0]}"
            )
        return indices.astype(np.int64)

    def _batches(self, seed: int, epoch: int, skip: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each batch's indices, and the stretch of the sampler's output that they end in."""
        randomness = _PrivateRandomness(self.sampler, seed, epoch, self.ranks.rank)
        with randomness.in_place():
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)
            stream = iter(self.sampler)
        images, waiting = self.batching.images, np.empty(0, np.int64)
        while True:
            with randomness.in_place():
                drawn = list(islice(stream, _INDICES_AT_ONCE))
            if not drawn:
                break
            stretch = self._checked(drawn)
            waiting, skip = np.concatenate([waiting, stretch[skip:]]), max(skip - len(drawn), 0)
            while len(waiting) >= images:
                yield waiting[:images], stretch
                waiting = waiting[images:]
        if len(waiting) and not self.batching.drop_last:
            yield waiting, stretch

    def steps(self, seed: int, epoch: int, start: int) -> Iterator[Step]:
        rank, world_size = self.ranks
        batches = self._batches(seed, epoch, start // world_size)
        position, upcoming = start, next(batches, None)
        while upcoming:
            (indices, stretch), upcoming = upcoming, next(batches, None)
            after, count = position + len(indices) * world_size, self.batching.count(len(indices))
            spares = partial(_draw_from, stretch)
            yield Step(seed, epoch, rank, position, after, not upcoming, indices, count, spares)
            position = after
