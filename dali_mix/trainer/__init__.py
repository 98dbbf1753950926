"""A small network, a training loop and a data set, for the demo, the search and the examples."""

from dali_mix.trainer.loop import evaluate, fit
from dali_mix.trainer.network import small_network
from dali_mix.trainer.shapes import folder_or_shapes, write_shapes
from dali_mix.trainer.splits import find_splits, hold_out, require_splits

__all__ = [
    "evaluate",
    "find_splits",
    "fit",
    "folder_or_shapes",
    "hold_out",
    "require_splits",
    "small_network",
    "write_shapes",
]
