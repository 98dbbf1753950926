"""Sets loaders' epochs under Lightning, whose `set_epoch` alone would repeat batches.

- It loads their states only while it sets them up, which `estimated_stepping_batches` makes it do
  before the checkpoint is read.
- It takes several passes over the shorter of several loaders in each epoch.
- From loaders without a length it fetches a batch ahead, the first before it names the epoch.
"""

import inspect
from typing import Any, cast

from dali_mix.order.cursor import Cursor, Progress


class _OneBehind(Progress):
    """Its state leaves out the batch that was fetched ahead."""

    def follow(self, cursor: Cursor, batches: int) -> None:
        trained = self.running if batches else None
        super().follow(cursor, batches)
        self.reached = trained or cursor


def set_epoch(loader: Any, epoch: int) -> None:
    """Lightning's loops call this through one helper, once or twice for each loader and epoch."""
    loop = _fit_loop(cast(Any, inspect.currentframe()).f_back)
    if not loop or not any(each is loader for each in loop._combined_loader.flattened):
        loader.set_epoch(epoch)
        return
    _load_states(loop)
    fetcher = loop._data_fetcher
    fetches_ahead = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
    is_under_way = epoch < loop.epoch_progress.current.started
    for each in filter(_is_ours, loop._combined_loader.flattened):
        loaded = is_under_way and each._progress.loaded
        each.set_epoch(loaded.epoch if loaded else epoch * _passes(loop, each))
        if fetches_ahead:
            each._progress = _OneBehind(**vars(each._progress))
    if fetches_ahead and (loop.is_resuming or not epoch):  # or else Lightning does it
        iter(fetcher)


def _fit_loop(caller: Any) -> Any:
    if caller.f_code.co_name != "_set_sampler_epoch":
        return None
    loop = caller.f_back.f_locals.get("self")
    return loop if hasattr(loop, "_combined_loader_states_to_load") else None


def _load_states(loop: Any) -> None:
    states = loop._combined_loader_states_to_load if loop.is_resuming else ()
    stateful = filter(_is_stateful, loop._combined_loader.flattened)
    for each, state in zip(stateful, states, strict=False):
        if _is_ours(each) and loop.restarting:
            each.load_state_dict(state)
        elif _is_ours(each) and each._seed.given is None:
            # Between epochs only the seed matters, and the data may have changed.
            each._seed.given = state.get("seed")


def _passes(loop: Any, loader: Any) -> int:
    """How many of the loader's epochs begin in each of Lightning's."""
    combined, steps = loop._combined_loader, loop._data_fetcher.length
    if combined._mode != "max_size_cycle" or len(combined.flattened) == 1 or not steps:
        return 1
    try:
        return -(-steps // len(loader))
    except TypeError:  # its sampler has no length
        return 1


def _is_ours(loader: object) -> bool:
    return isinstance(getattr(loader, "_progress", None), Progress)


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
