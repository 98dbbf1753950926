"""Gives a loader the state that Lightning has read from a checkpoint and then passes over.

Lightning loads it only while it sets the loaders up, which `estimated_stepping_batches` makes it
do before the checkpoint is read. The epoch's first batches would then replace its last ones.
"""

import inspect
from typing import Any, cast


def set_epoch(loader: Any, epoch: int) -> None:
    """Lightning's loops call this through one helper, before each epoch."""
    caller = cast(Any, inspect.currentframe()).f_back.f_back
    loop: Any = caller and caller.f_locals.get("self")
    if (states := getattr(loop, "_combined_loader_states_to_load", None)) and loop.is_resuming:
        stateful = [each for each in loop._combined_loader.flattened if _is_stateful(each)]
        for each, state in zip(stateful, states, strict=False):
            if each is loader and loop.restarting:
                loader.load_state_dict(state)
            elif each is loader and loader._seed.given is None:
                # Between epochs only the seed matters, and the data may have changed.
                loader._seed.given = state.get("seed")
    loader.set_epoch(epoch)


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
