"""Images given by their paths, with a label for each."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from dali_mix.data.base import Classes
from dali_mix.data.encoding import encode_labels
from dali_mix.data.list_file import Wanted, entries
from dali_mix.data.list_labels import ClassCells, RowCells
from dali_mix.data.paths import FileDataset, Paths
from dali_mix.data.rows import Column

FilePath = str | os.PathLike[str]
_PATHS_TO_TRY = 100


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

    @classmethod
    def from_csv(
        cls,
        file: FilePath,
        root: FilePath | None = None,
        *,
        classes: Classes | None = None,
        path: Column | None = None,
        label: Column | Sequence[Column] | None = None,
        label_separator: str | None = None,
        labeled: bool = True,
        encoding: str | None = None,
    ) -> Self:
        """Read a table of paths and labels, with or without a header.

        Args:
            file: separated by commas, semicolons, tabs, bars or spaces.
            root: where relative paths start. By default, the folder of `file`.
            classes: names in order, or a dict from names to numbers.
            path: the name or position of the paths' column, if it is not the only one.
            label: likewise for the labels. A list of columns, one for each class, gives soft
                or multi-label rows.
            label_separator: what stands between the classes of a multi-label cell.
            labeled: with False, every label is -1.
            encoding: by default UTF-8, or UTF-16 or -32 where the file says so.
        """
        file = os.fspath(file)
        root = os.path.dirname(file) if root is None else os.fspath(root)
        if not os.path.isdir(root or "."):
            raise FileNotFoundError(f"expected root to be a folder, got {root}")
        cells: ClassCells | RowCells
        if label is None or isinstance(label, Column):
            columns, cells = None if label is None else [label], ClassCells(label_separator)
        else:
            columns, cells = list(label), RowCells()
            if classes is None and all(isinstance(column, str) for column in columns):
                classes = list(map(str, columns))

        def paths() -> Iterator[str]:
            wanted = Wanted(path, columns if labeled else [])
            for line, name, labels in entries(file, wanted, root, encoding):
                if labeled:
                    cells.add(line, labels)
                yield name

        try:
            data = cls(paths(), root=root)
            if labeled:
                data.labels, found = cells.encoded(len(data), classes)
                data.set_classes(found)
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
        tried = range(0, len(data), -(-len(data) // _PATHS_TO_TRY))
        if not any(os.path.exists(data.paths[index]) for index in tried):
            raise FileNotFoundError(
                f"expected the images that {file} lists, such as {data.paths[0]!r}, but found "
                f"none; root= says where relative paths start"
            )
        return data
