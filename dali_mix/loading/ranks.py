"""Which rank this process is, and how ranks make sure that their shards are disjoint."""

import itertools
import os
import time
from collections import Counter
from typing import NamedTuple

import torch.distributed as dist

_passes = itertools.count()
_seeds_shared: Counter[str] = Counter()


class Ranks(NamedTuple):
    rank: int
    world_size: int


def _group_exists() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_ranks() -> Ranks:
    """From the default process group or, before that exists, from torchrun's variables."""
    if _group_exists():
        return Ranks(dist.get_rank(), dist.get_world_size())
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Ranks(0, 1)


def can_confer(ranks: Ranks) -> bool:
    """Whether `ranks` are those of a process group, whose store they then share."""
    return ranks.world_size > 1 and _group_exists() and ranks == find_ranks()


def _store() -> dist.Store:
    # torchrun's store outlives a restart of its workers.
    prefix = f"dali_mix/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def _wait_for(keys: dict[int, str], purpose: str) -> list[str]:
    """Each rank's value. Polling leaves Ctrl-C working, where `Store.wait` would not."""
    store, names = _store(), list(keys.values())
    patience = store.timeout.total_seconds()  # type: ignore[attr-defined]
    deadline, pause = time.monotonic() + patience, 0.001
    while not store.check(names):
        if time.monotonic() > deadline:
            late = [rank for rank, key in keys.items() if not store.check([key])]
            raise RuntimeError(
                f"waited {patience:g} s, the process group's timeout, for ranks {late} to "
                f"{purpose}. Every rank must build and iterate the same training loader; for a "
                f"loader that only one rank uses, pass rank=0, world_size=1."
            )
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return [value.decode() for value in store.multi_get(names)]


class SharedSeed:
    """Rank 0's seed, for loaders that were given none. Only the other ranks wait for it."""

    def __init__(self, own_seed: int, kind_of_loader: str) -> None:
        self._key = f"seed/{kind_of_loader}/{_seeds_shared[kind_of_loader]}"
        _seeds_shared[kind_of_loader] += 1
        self._seed = own_seed if dist.get_rank() == 0 else None
        if self._seed is not None:
            _store().set(self._key, str(own_seed))

    def get(self) -> int:
        if self._seed is None:
            (text,) = _wait_for({0: self._key}, "share the seed of a loader of this size")
            self._seed = int(text)
        return self._seed


def check_agreement(ranks: Ranks, description: str) -> None:
    """Raise unless every rank gives the same description of the epoch it is training on."""
    number = next(_passes)
    keys = {rank: f"pass/{number}/{rank}" for rank in range(ranks.world_size)}
    _store().set(keys[ranks.rank], description)
    for rank, theirs in enumerate(_wait_for(keys, "start this epoch")):
        if theirs != description:
            raise RuntimeError(
                f"the ranks disagree, so their shards would overlap: rank {ranks.rank} has "
                f"{description}, but rank {rank} has {theirs}. Give every rank the same data, seed "
                f"and state. After a stray next(iter(loader)) on one rank, call "
                f"loader.set_epoch(epoch) on all."
            )
