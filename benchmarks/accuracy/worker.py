"""What the benchmark's worker processes do."""

import time
from pathlib import Path

import torch

from benchmarks.accuracy.data import Data
from benchmarks.accuracy.runs import Sizes, run


def start() -> str:
    """Starts CUDA, if there is a GPU, and returns the device's name."""
    if not torch.cuda.is_available():
        return "cpu"
    torch.zeros(1, device="cuda")
    return torch.cuda.get_device_name()


def run_before(
    deadline: float, method: str, library: str, data_file: Path, seed: int, sizes: Sizes
) -> dict[str, float] | None:
    """A run's accuracies and duration, or None if it is too late to start."""
    if (began := time.time()) > deadline:
        return None
    torch.set_num_threads(1)
    result = run(method, library, Data.load(data_file), seed, sizes)
    return result | {"seconds": round(time.time() - began, 1)}
