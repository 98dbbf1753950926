"""Copies many runs of bytes in one launch."""

import numpy as np

from dali_mix.runtime import Backend
from dali_mix.runtime.source import Kernel, struct

_COPY = struct("copy.cu", "Copy")
_GPU_BLOCKS_PER_COPY = 8


def copy(backend: Backend, sources: np.ndarray, results: np.ndarray, lengths: np.ndarray) -> None:
    """Copy `lengths[i]` bytes from the address `sources[i]` to `results[i]`."""
    copies = np.empty(len(sources), _COPY)
    copies["source"], copies["result"], copies["bytes"] = sources, results, lengths
    parts = 1 if backend.simd else _GPU_BLOCKS_PER_COPY
    blocks, values = len(copies) * parts, int(lengths.sum())
    backend.launch(Kernel("copy"), blocks, values, copies=copies, blocks_per_copy=parts)
