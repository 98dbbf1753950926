"""Whatever a user passes as `data`, as a `BaseDataset`."""

import os
from collections.abc import Mapping

from dali_mix.data.base import BaseDataset, Dataset
from dali_mix.data.folder import ImageFolder, list_folder

Data = str | os.PathLike[str] | BaseDataset | Dataset


def as_dataset(
    data: Data, class_to_idx: Mapping[str, int] | None = None, flat_is_unlabeled: bool = False
) -> BaseDataset:
    """With `class_to_idx`, the labels are renumbered to match it."""
    if isinstance(data, str | os.PathLike):
        flat = flat_is_unlabeled and os.path.isdir(data) and not list_folder(os.fspath(data))[0]
        return ImageFolder(data, class_to_idx, labeled=not flat)
    if isinstance(data, BaseDataset):
        return data
    raise ValueError(f"expected a folder or a data set, got {type(data).__name__}")
