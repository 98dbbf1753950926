"""The order that a torch sampler gives, made repeatable so that a run can resume."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as samplers

from dali_mix.core.process import PrivateGenerators
from dali_mix.core.seeding import derive
from dali_mix.order.cursor import Cursor
from dali_mix.order.ranks import Ranks
from dali_mix.order.steps import Batching, Order, Step

_INDICES_AT_ONCE = 4096
_STATELESS_SAMPLERS = (
    *(list, tuple, range, samplers.DistributedSampler, samplers.SequentialSampler),
    *(samplers.RandomSampler, samplers.SubsetRandomSampler, samplers.WeightedRandomSampler),
)


class _RecordedSetEpoch:
    """Takes the place of one sampler's `set_epoch`, which it calls, and keeps the epoch."""

    def __init__(self, sampler: Any) -> None:
        self._set_epoch = sampler.set_epoch
        before = getattr(sampler, "epoch", None)
        self.untaken: int | None = before if isinstance(before, int) else None

    def __call__(self, epoch: int, *arguments: Any, **options: Any) -> Any:
        self.untaken = epoch
        return self._set_epoch(epoch, *arguments, **options)


class SamplerEpoch:
    """Notices `sampler.set_epoch`, which is how scripts for `DataLoader` name the epoch.

    The sampler's `epoch` attribute would not tell: a script may name the same epoch again after a
    `next(iter(loader))`, and a sampler may keep its epoch under another name.
    """

    def __init__(self, sampler: object) -> None:
        self._calls: _RecordedSetEpoch | None = None
        if hasattr(sampler, "set_epoch") and hasattr(sampler, "__dict__"):
            if not isinstance(vars(sampler).get("set_epoch"), _RecordedSetEpoch):
                vars(sampler)["set_epoch"] = _RecordedSetEpoch(sampler)
            self._calls = vars(sampler)["set_epoch"]

    def take(self) -> int | None:
        """The epoch that the sampler has been given since any of its loaders last asked."""
        if not self._calls:
            return None
        epoch, self._calls.untaken = self._calls.untaken, None
        return epoch


def _generators(sampler: Any, seed: int, epoch: int, rank: int) -> PrivateGenerators:
    """They make the indices depend on the seed, epoch and rank, not on what else has drawn."""
    # One that shards by itself may count on all ranks drawing the same order.
    shards = hasattr(sampler, "num_replicas") or hasattr(sampler, "rank")
    own, seeds = getattr(sampler, "generator", None), {}
    if isinstance(own, torch.Generator):
        seeds[own] = derive(own.initial_seed(), "sampler", epoch) if epoch else own.initial_seed()
    return PrivateGenerators(derive(seed, "sampler", epoch, 0 if shards else rank), seeds)


def _draw_from(indices: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.choice(indices, count)


@dataclass(frozen=True)
class SamplerOrder:
    """As `ShardedOrder`, with the indices from a sampler."""

    size: int
    batching: Batching
    ranks: Ranks
    sampler: Iterable[int]
    train: bool

    def step_count(self) -> int:
        if not isinstance(self.sampler, Sized):
            raise TypeError("the loader has no len(), since its sampler has none")
        full, rest = divmod(len(self.sampler), self.batching.images)
        return full + (rest > 0 and not self.batching.drop_last)

    def check_not_empty(self) -> None:
        if self.train and isinstance(self.sampler, Sized) and not self.step_count():
            raise self.batching.no_batch_error(f"a sampler of {len(self.sampler)} indices")

    def _checked(self, drawn: list[Any]) -> np.ndarray:
        if np.ndim(drawn[0]) or (indices := np.array(drawn)).dtype.kind not in "iu":
            raise ValueError(f"expected the sampler to give one index at a time, got {drawn[0]!r}")
        if (outside := (indices < 0) | (indices >= self.size)).any():
            raise ValueError(
                f"expected the sampler to give indices from 0 to {self.size - 1}, "
                f"got {indices[outside][0]}"
            )
        return indices.astype(np.int64)

    def _batches(
        self, stream: Iterator[int], generators: PrivateGenerators, skip: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each batch's indices, and the last two stretches of the sampler's output."""
        unneeded = max(skip // _INDICES_AT_ONCE - 1, 0) * _INDICES_AT_ONCE
        with generators.in_place():
            deque(islice(stream, unneeded), maxlen=0)
        images, skip = self.batching.images, skip - unneeded
        waiting = stretch = np.empty(0, np.int64)
        while True:
            with generators.in_place():
                drawn = list(islice(stream, _INDICES_AT_ONCE))
            if not drawn:
                break
            before, stretch = stretch, self._checked(drawn)
            recent = np.concatenate([before, stretch])
            waiting, skip = np.concatenate([waiting, stretch[skip:]]), max(skip - len(drawn), 0)
            while len(waiting) >= images:
                yield waiting[:images], recent
                waiting = waiting[images:]
        if len(waiting) and not self.batching.drop_last:
            yield waiting, recent

    def steps(self, seed: int, cursor: Cursor) -> Iterator[Step]:
        """The sampler is given the epoch at once, and read as the steps are."""
        rank, world_size = self.ranks
        generators = _generators(self.sampler, seed, cursor.epoch, rank)
        with generators.in_place():
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(cursor.epoch)
            stream = iter(self.sampler)
        # After a change of rank count, a few samples come again, so that none is lost.
        skip = cursor.position // world_size
        cursor = Cursor(cursor.epoch, skip * world_size)
        return self._steps(self._batches(stream, generators, skip), seed, cursor)

    def _steps(
        self, batches: Iterator[tuple[np.ndarray, np.ndarray]], seed: int, cursor: Cursor
    ) -> Iterator[Step]:
        (rank, world_size), upcoming = self.ranks, next(batches, None)
        if self.train and not upcoming and not cursor.position:
            raise self.batching.no_batch_error("a sampler that is too short or used up")
        while upcoming:
            (indices, recent), upcoming = upcoming, next(batches, None)
            end = Cursor(cursor.epoch, cursor.position + len(indices) * world_size, not upcoming)
            count = self.batching.count(len(indices))
            yield Step(seed, rank, cursor, end, indices, count, partial(_draw_from, recent))
            cursor = end


def likely_steps(order: Order, seed: int, cursor: Cursor) -> Iterator[Step]:
    """The steps of an epoch that has not begun, as far as asking for them changes nothing."""
    if isinstance(order, SamplerOrder):
        if type(order.sampler) not in _STATELESS_SAMPLERS:
            return iter(())
        sampler = copy.copy(order.sampler)
        getattr(sampler, "__dict__", {}).pop("set_epoch", None)  # which is the original's
        order = replace(order, sampler=sampler)
    return order.steps(seed, cursor)
