"""What a data set gives for a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dali_mix.core.boxes import Boxes

type Field = np.ndarray | list[str]
"""Numbers or arrays with a row for each sample, in a dtype that torch has, or else text."""


@dataclass(frozen=True)
class Samples:
    """Some samples of a data set: their encoded images, and all that belongs to them."""

    indices: np.ndarray
    images: Sequence[Any]
    """Paths or files' contents. Those that were not wanted, being cached, are left out."""
    labels: np.ndarray
    """int64 (B,) class numbers, float32 (B, K) rows, or float32 regression values."""
    fields: Mapping[str, Field] = field(default_factory=dict)
    boxes: Boxes | None = None
    stated_sizes: np.ndarray | None = None
    """The (height, width) that each image's boxes or masks were drawn on. With them, a scene
    keeps its `placements`."""
    masks: Sequence[np.ndarray] | None = None
    """For segmentation, each sample's class ids: an (H, W) array of uint8 or int32."""


Fetch = Callable[[np.ndarray, np.ndarray, Sequence[str]], Samples]
"""A data set's `fetch`, or what stands in for it."""
