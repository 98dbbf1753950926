"""Lets workers take turns at the Python part of their batches.

NumPy and torch drop the GIL in most calls. Two threads that make hundreds of short ones hand it to
and fro each time, which doubles their cost. The lock here guards no data, so a thread that does not
get it soon goes on without it, and nothing can deadlock.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

_PATIENCE_SECONDS = 0.002


@cache
def _lock(process: int) -> threading.Lock:
    """A forked child gets its own, since its parent's may have been held."""
    return threading.Lock()


class _Turn(threading.local):
    lock: "threading.Lock | None" = None
    held = False

    def take(self) -> None:
        if self.lock:
            self.held = self.lock.acquire(timeout=_PATIENCE_SECONDS)

    def give(self) -> None:
        if self.lock and self.held:
            self.held = False
            self.lock.release()


_turn = _Turn()


def in_turn[Result](work: Callable[..., Result], *arguments: Any) -> Result:
    """Run `work` while other workers wait, except during its `out_of_turn` calls."""
    _turn.lock = _lock(os.getpid())
    _turn.take()
    try:
        return work(*arguments)
    finally:
        _turn.give()
        _turn.lock = None


def out_of_turn[Result](work: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """Run `work`, which is long and needs no GIL, while another worker has the turn."""
    _turn.give()
    try:
        return work(*arguments, **options)
    finally:
        _turn.take()
