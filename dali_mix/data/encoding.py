"""Turns labels as users have them into class numbers or rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_mix.data.base import UNLABELED
from dali_mix.labels import check_values

Classes = Sequence[str] | Mapping[str, int]


def encode_labels(labels: Any, count: int, classes: Classes | None) -> tuple[np.ndarray, Classes]:
    """Labels as (N,) numbers or (N, K) rows, and the classes that they refer to."""
    if labels is None:
        return np.full(count, UNLABELED, np.int32), []
    values = np.asarray(labels)
    if values.ndim not in (1, 2) or len(values) != count:
        raise ValueError(f"expected {count} labels, got shape {values.shape}")
    if values.ndim == 2:
        return values.astype(np.float32), classes or [str(n) for n in range(values.shape[1])]
    classes = classes or [str(n) for n in range(int(values.max()) + 1)]
    check_values(values.astype(np.int64), len(classes), multi_label=False)
    return values.astype(np.int32), classes
