"""Asks the kernel whether part of a mapped file is in memory."""

import ctypes
import mmap

_libc = ctypes.CDLL(None)


def in_page_cache(address: int, length: int) -> bool:
    """Whether all of these bytes are. `address` is at the start of a page."""
    flags = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    _libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(length), flags)
    return 0 not in flags.raw
