"""How ranks make sure, through the process group's store, that their shards are disjoint.

torchrun's store outlives a restart of its workers, and machines count restarts differently,
so any value found there may be left over from processes that have died.
"""

import itertools
import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, cast

import torch.distributed as dist

from dali_mix.core import seeding
from dali_mix.core.fingerprint import alike
from dali_mix.order.ranks import Ranks, has_process_group

_SECONDS_BEFORE_WARNING = 30.0
_MAX_UNCHECKED_BATCHES = 8
_MAX_UNCHECKED_EPOCHS, _EPOCHS_BETWEEN_CHECKS = 4, 8
_ADVICE = (
    "Every rank must build and iterate the same training loader; for a loader that only one rank "
    "uses, pass rank=0, world_size=1."
)
_log = logging.getLogger("dali_mix")
_checks_made = itertools.count()
_seeds_offered: Counter[str] = Counter()


def _store() -> dist.Store:
    return dist.PrefixStore("dali_mix", dist.distributed_c10d._get_default_store())


def _polls(store: dist.Store, awaited: str) -> Iterator[None]:
    """Paces a wait, up to the group's timeout. Unlike `Store.wait`, it leaves Ctrl-C working."""
    patience = store.timeout.total_seconds()  # type: ignore[attr-defined]
    start, pause, warned = time.monotonic(), 0.001, False
    yield
    while (waited := time.monotonic() - start) < patience:
        # The other ranks' collective may time out first, and end the job without our error.
        if waited >= _SECONDS_BEFORE_WARNING and not warned:
            _log.warning("still waiting for %s. %s", awaited, _ADVICE)
            warned = True
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
        yield
    raise RuntimeError(
        f"waited {patience:g} s, the process group's timeout, for {awaited}. {_ADVICE}"
    )


@cache
def _take_seed(key: str) -> int:
    store = _store()
    for _ in _polls(store, "rank 0 to share this loader's seed"):
        if store.check([key]) and (text := store.get(key)) != b"taken":
            break
    store.set(key, "taken")
    return int(text)


class Seed:
    """A loader's seed: the one given or else, where ranks need the same, rank 0's.

    Rank 0 never waits for the others. Loaders of one `kind` pair up in the order of their offers.
    """

    def __init__(self, given: int | None, kind: str | None) -> None:
        """`kind` is None where ranks may as well differ."""
        self.given, self._kind = seeding.check_seed(given), kind
        self._own = seeding.seed_from_torch() if given is None else 0
        self._offered, self._awaited = False, ""

    def offer(self, ranks: Ranks) -> None:
        if (
            self.given is not None
            or not self._kind
            or self._offered
            or not has_process_group(ranks)
        ):
            return
        name = f"seed/{self._kind}/{_seeds_offered[self._kind]}"
        _seeds_offered[self._kind] += 1
        self._offered = True
        if ranks.rank:
            self._awaited = f"{name}/{ranks.rank}"
        else:
            keys = [f"{name}/{rank}" for rank in range(1, ranks.world_size)]
            _store().multi_set(keys, [str(self._own)] * len(keys))  # type: ignore[attr-defined]

    def get(self, ranks: Ranks, shuffles: bool) -> int:
        if self.given is not None:
            return self.given
        self.offer(ranks)
        if self._awaited:
            self._own, self._awaited = _take_seed(self._awaited), ""
        if shuffles and ranks.world_size > 1 and not self._offered:
            raise ValueError(
                f"expected a seed, or a process group of {ranks.world_size} ranks to share one "
                f"through, got neither: the ranks would shuffle differently and overlap"
            )
        return self._own


def check_agreement(ranks: Ranks, description: str) -> None:
    """Raise unless every rank gives the same description of the epoch it is training on.

    A differing description may be a dead process's. So a rank only objects to it, under its
    writer's random token, and fails once another has objected to its own.
    """
    store, number, token = _store(), next(_checks_made), uuid.uuid4().hex
    keys = [f"epoch/{number}/{rank}" for rank in range(ranks.world_size)]
    own = f"rank {ranks.rank} has {description}"
    store.set(keys[ranks.rank], f"{token} {description}")
    for _ in _polls(store, "the other ranks to start this epoch"):
        if not store.check(keys):
            continue
        entries = [value.decode().split(" ", 1) for value in store.multi_get(keys)]
        objections = [
            f"objection/{writer}" for writer, text in entries if not alike(text, description)
        ]
        if not objections:
            return
        store.multi_set(objections, [own] * len(objections))  # type: ignore[attr-defined]
        if store.check([f"objection/{token}"]):
            raise RuntimeError(
                f"the ranks disagree, so their shards would overlap: {own}, but "
                f"{store.get(f'objection/{token}').decode()}. Give every rank the same data, seed "
                f"and state. After a stray next(iter(loader)) on one rank, call "
                f"loader.set_epoch(epoch) on all."
            )


def _collectives_so_far() -> int:
    try:
        return int(cast(Any, dist.group.WORLD)._get_sequence_number_for_group())
    except RuntimeError:  # MPI does not count them
        return 0


class EpochCheck:
    """Checks the ranks' agreement once in an epoch, as soon as it is no lone rank's peek.

    A collective between two batches shows that all ranks are in the loop. Without one, a ninth
    batch does, and so do epochs that are cut short again and again.
    """

    def __init__(
        self, ranks: Ranks, description: str | None, epoch: int, unchecked: list["EpochCheck"]
    ) -> None:
        """`unchecked` is the loader's list of the epochs since its last check."""
        self._ranks, self._description, self._unchecked = ranks, description, unchecked
        self._taken = self._collectives = 0
        unchecked[:] = [each for each in unchecked if each._taken > 1][-_MAX_UNCHECKED_EPOCHS:]
        lengths = [each._taken for each in unchecked]
        # Neither sign depends on how many peeks came first, so all ranks check in the same epoch.
        regular = len(lengths) > 1 and lengths[-1] == lengths[-2]
        overdue = len(lengths) == _MAX_UNCHECKED_EPOCHS and epoch % _EPOCHS_BETWEEN_CHECKS == 0
        self._due = 1 if regular or overdue else _MAX_UNCHECKED_BATCHES
        if description:
            unchecked.append(self)

    def before_batch(self, last: bool) -> None:
        # Not after the last batch, since Lightning never asks for another.
        if self._description:
            before, self._collectives = self._collectives, _collectives_so_far()
            if self._taken and (last or self._taken == self._due or self._collectives != before):
                self.ensure()
        self._taken += 1

    def ensure(self) -> None:
        description, self._description = self._description, None
        if description:
            self._unchecked.clear()
            check_agreement(self._ranks, description)
