"""Images given by their paths, with a label for each."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from dali_mix.data.base import Classes
from dali_mix.data.encoding import encode_labels
from dali_mix.data.paths import FileDataset, Paths

FilePath = str | os.PathLike[str]


def _as_text(paths: Iterable[FilePath]) -> Iterator[str]:
    for place, path in enumerate(paths):
        text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        if not text or "\0" in text:
            raise ValueError(f"expected a file's path, got {path!r:.80} at position {place}")
        yield text


class ImageList(FileDataset):
    """Image files and their labels.

    Args:
        paths: absolute, or relative to `root`.
        labels: names, class numbers, soft or multi-label rows, or a list of classes for each
            image. Leave them out for unlabelled images.
        classes: names in order, or a dict from names to numbers. By default, the sorted names.
    """

    def __init__(
        self,
        paths: Iterable[FilePath],
        labels: Any = None,
        classes: Classes | None = None,
        *,
        root: FilePath = ".",
    ) -> None:
        if isinstance(paths, str | bytes | os.PathLike):
            raise ValueError(
                f"expected a list of paths, got the one path {paths!r}; "
                f"for a list file, use dm.ImageList.from_csv"
            )
        self.paths = Paths.below_common_folder(root, _as_text(paths))
        if not len(self.paths):
            raise ValueError("expected at least one path, got none")
        self.labels, found = encode_labels(labels, len(self.paths), classes)
        self.set_classes(found)
