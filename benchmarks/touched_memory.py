"""Keeps a hypervisor's work out of a measurement that needs much new memory.

A virtual machine may hand its free pages back to the host within seconds. The first write to such
a page then costs several times as much as on a machine that owns its memory.
"""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

_HUGE_PAGE = 1 << 21
_SHARES_AHEAD = 4
"""For the batches that a loader makes before it hands over the first."""


def in_touched_memory(batches: Any, size: int) -> Iterator[Any]:
    """Touches `size` bytes now, and frees a share with each batch. The kernel uses those next."""
    shares = len(batches) + _SHARES_AHEAD
    share = -(-size // (shares * _HUGE_PAGE)) * _HUGE_PAGE
    memory = mmap.mmap(-1, shares * share, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1
    memory.madvise(mmap.MADV_DONTNEED, 0, _SHARES_AHEAD * share)

    def freeing() -> Iterator[Any]:
        for number, batch in enumerate(batches, _SHARES_AHEAD):
            memory.madvise(mmap.MADV_DONTNEED, number * share, share)
            yield batch

    return freeing()
