"""Kernels on the CPU: the same source, through the system's C++ compiler."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from dali_mix.runtime.backend import Backend, pack, tables_in
from dali_mix.runtime.compiler import load_library
from dali_mix.runtime.source import Kernel

_VALUES_WORTH_A_THREAD = 1 << 18
_HUGE_PAGE_BYTES = 1 << 22
_CACHE_LINE = 64


@cache
def entry_point(name: str, source: str) -> Callable[[int, int, int], None]:
    launch = load_library(name, source).launch
    launch.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
    launch.restype = None
    return launch


@cache
def _host_entry(kernel: Kernel) -> Callable[[int, int, int], None]:
    return entry_point(kernel.name, kernel.source(1, ("platform_host.h",), ("host_launch.h",)))


class HostBackend(Backend):
    device = torch.device("cpu")
    simd = True

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _HUGE_PAGE_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # NumPy asks for huge pages. With torch's memory, page faults cost more than the kernel.
        memory = np.empty(size + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        return torch.frombuffer(memory[start : start + size], dtype=dtype).view(*shape)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.copy())

    def entry(self, kernel: Kernel) -> Callable[[int, int, int], None]:
        return _host_entry(kernel)

    def launch(self, kernel: Kernel, blocks: int, values: int, /, **arguments: Any) -> None:
        tables = tables_in(arguments)
        addresses = {name: table.ctypes.data for name, table in tables.items()}
        packed = pack(kernel, arguments | addresses)
        threads = min(self.threads, blocks, values // _VALUES_WORTH_A_THREAD + 1)
        self.entry(kernel)(packed.ctypes.data, blocks, threads)
