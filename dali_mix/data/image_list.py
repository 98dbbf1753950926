"""Images given by their paths, with a label for each."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from dali_mix.core.fingerprint import Probe
from dali_mix.data import urls
from dali_mix.data.base import BaseDataset, check_regression
from dali_mix.data.cells import encode_label_cells, encode_label_rows, parse_field, parse_numbers
from dali_mix.data.classes import Classes, number_classes
from dali_mix.data.fields import (
    FieldColumn,
    FieldTypes,
    Texts,
    as_values,
    field_sources,
    stated_type,
)
from dali_mix.data.list_file import ListFile
from dali_mix.data.paths import FileDataset, FilePath, Paths
from dali_mix.data.remap import Renumbering
from dali_mix.data.remote import Remote, StorageOptions
from dali_mix.data.resolve import PathResolver
from dali_mix.data.rows import Column, Wanted, gather_values
from dali_mix.data.url_files import UrlFiles, below
from dali_mix.data.versions import Version
from dali_mix.errors import NoLabelsError

_PATHS_TO_TRY = 100


def _shown(path: Any) -> Any:
    return urls.public_name(path) if isinstance(path, str) else path


def _check_is_a_list(paths: Any, has_targets: bool) -> None:
    if isinstance(paths, str | bytes | os.PathLike):
        got = f"the one path {_shown(paths)!r}; for a list file, use dm.ImageList.from_csv"
    elif isinstance(paths, set | frozenset):
        got = "a set, whose order changes from run to run; pass sorted(paths)"
    elif isinstance(paths, Mapping) and not has_targets:
        got = "a dict; pass its keys as the paths, and its values as the labels"
    elif getattr(paths, "ndim", 1) > 1:
        got = f"a table of shape {paths.shape}; pass its columns of paths and of labels"
    else:
        return
    raise ValueError(f"expected a list of paths, got {got}")


def _as_text(paths: Iterable[FilePath]) -> Iterator[str]:
    for place, path in enumerate(paths):
        text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        if not text or "\0" in text:
            raise ValueError(
                f"expected a file's path, got {_shown(path)!r:.80} at position {place}"
            )
        yield text


def _until_a_url(paths: Iterator[str], rest: list[str]) -> Iterator[str]:
    for path in paths:
        if "://" in path and urls.is_url(path):
            rest.append(path)
            return
        yield path


@contextmanager
def _local_copy(file: str, remote: Remote) -> Iterator[str]:
    if not urls.is_url(file):
        yield file
        return
    with TemporaryDirectory() as folder:
        with open(copy := os.path.join(folder, "list"), "wb") as opened:
            opened.write(remote.read(file))
        yield copy


def _found(paths: Iterator[str], root: FilePath) -> Iterator[str]:
    """If the first is no file as it stands, they may be ids or come from another machine."""
    resolve, first = PathResolver(root), list(islice(paths, 1))
    as_given = all(resolve.exists(path) or (root == "." and os.path.isabs(path)) for path in first)
    return chain(first, paths) if as_given else map(resolve, chain(first, paths))


class ImageList(FileDataset):
    """Image files and their labels. The rules for labels and fields hold for every data set.

    | Labels | Example | Classes, unless `classes` gives them |
    |---|---|---|
    | names | `["dog", "cat"]` | the sorted names |
    | class numbers | `[1, 0]` | 0 to the largest |
    | soft or multi-hot rows, from 0 to 1 | `[[0.9, 0.1], [0.0, 1.0]]` | the columns |
    | several classes for each image | `[["cat"], []]`, `[{0, 7}, {2}]` | as for names or numbers |
    | none | `None`, or -1 throughout | none; every label is -1 |

    Lists of one length that hold only 0 and 1 are multi-hot rows. For class numbers, write sets.

    `for_eval` and a loader's `class_to_idx` renumber a copy of the labels by class name, and an
    unknown name is an error. Bare numbers keep their value. They are refused if the classes are
    named by other numbers (folders `1`, `10`, `2`), until their data set has
    `classes=train.classes`.

    A field has one type and shape in every batch. Python's integers become int64. Floats become
    float32, or float64 where that would lose digits, as of a timestamp. A wrong length, a ragged
    shape, and a missing, NaN or infinite number are errors that name the sample. Write a missing
    text as `""`. Fields in files are parsed and checked only when a loader asks for them.

    A list may mix URLs and local paths. Names below a URL need their extensions, and the `path`
    field gives a URL without its query. A saved state fits the same list on any server, or on disk.

    Args:
        paths: URLs, or paths that are absolute or relative to `root`, which may be a URL too. If
            the first is no file as it stands, local paths are completed as in `from_csv`.
        classes: names in order, or a dict from names to numbers.
        values: regression targets in place of labels, of shape (N,) or (N, D).
        fields: for each name, a number, an array or a text for each image. A DataFrame works too.
        field_types: for some fields, `str`, `int`, `float`, `bool` or a dtype.
        storage_options: for fsspec, such as credentials for the URLs.
    """

    _urls: UrlFiles | None = None

    def __init__(
        self,
        paths: Iterable[FilePath],
        labels: Any = None,
        classes: Classes | None = None,
        *,
        root: FilePath = ".",
        values: Any = None,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        _check_is_a_list(paths, has_targets=labels is not None or values is not None)
        root, remote = os.fspath(root), Remote(storage_options)
        names, rest = _found(_as_text(paths), root), list[str]()
        local = () if urls.is_url(root) else _until_a_url(names, rest)
        self.paths = Paths.below_common_folder(root, local)
        if rest or urls.is_url(root):
            earlier = map(self.paths.__getitem__, range(len(self.paths)))
            later = (below(root, name) for name in chain(rest, names))
            self._urls = UrlFiles(chain(earlier, later), remote)
            self.paths, self.has_urls = self._urls.shown, True
        if not len(self.paths):
            raise ValueError("expected at least one path, got none")
        self.set_targets(len(self.paths), labels, classes, values)
        self.set_fields(fields, field_types)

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
        values: Column | Sequence[Column] | None = None,
        fields: Sequence[str] | Mapping[str, Column] | None = None,
        field_types: FieldTypes | None = None,
        split: str | int | Sequence[str | int] | None = None,
        encoding: str | None = None,
        storage_options: StorageOptions | None = None,
    ) -> Self:
        """Read a CSV, TSV or Caffe list of paths and labels, with or without a header.

        Titles above the header, empty rows, `#` comments and the kind of line ending make no
        difference. Columns are found by their name first, and then by their content. If none has a
        name such as `label`, `class` or `target`, the labels are the one column that is left
        besides paths, ids, splits and fields. With `fields` and no such column, the data is
        unlabelled.

        | Listed path | File, which must be the only one that fits |
        |---|---|
        | `cat\\1.jpg` | `cat/1.jpg` below `root` |
        | an id, such as `cat/1` | the image of that name with an extension |
        | `/cat/1.jpg`, or `D:\\pets\\cat\\1.jpg` | the file below `root` that the path ends with |

        Whatever could be misread is an error that gives the line or the column:

        | Error | Remedy |
        |---|---|
        | an empty label, a row without a path, too many cells | correct the row, or quote a cell |
        | a row above the table that looks like a sample | `path` for a header, `#` before a title |
        | `NA`, names mixed with numbers, `cat` beside `Cat` | `classes` |
        | several possible label columns, or one whose five or more values all differ | `label` |
        | a column of splits with more than one | `split`, or name it in `fields` |
        | numbers with a thousands separator | save them without |

        A field is numeric if most of its filled cells are numbers, `true` or `false`, or lists such
        as `[1, 2]`. It is text otherwise, and also with leading zeros or a name that ends in a word
        such as `caption`, `text`, `title` or `name`.

        Args:
            file: a path or a URL; separated by commas, semicolons, tabs, bars or spaces.
            root: where relative paths start. By default, the folder of `file`.
            classes: names in order, or a dict from names to numbers. Cells that match them are
                names, even if they look like numbers.
            path: the name or position of the paths' column, if it is not the only one.
            label: likewise for the labels. A list of columns, one for each class, gives soft
                or multi-hot rows. If `classes` has all their names, they are matched by name.
            label_separator: what stands between the classes of a multi-label cell. Lists in
                brackets need none.
            labeled: with False, every label is -1.
            values: the column of regression targets, or a list of several.
            fields: columns' names, or a dict from the fields' names to columns.
            field_types: for some fields, `str`, `int`, `float`, `bool` or a dtype.
            split: the rows to read, such as "train", where a column gives each row's split. A list
                joins several. With a column such as `is_valid`, pass its value, such as False.
            encoding: such as "cp1252". UTF-8, UTF-16 and UTF-32 are recognised without it.
            storage_options: for fsspec, such as credentials for the file's and the images' URLs.
        """
        source = os.fspath(file)
        file, folder_of = _shown(source), urls.parent if urls.is_url(source) else os.path.dirname
        root = folder_of(source) if root is None else os.fspath(root)
        if not (urls.is_url(root) or os.path.isdir(root or ".")):
            raise FileNotFoundError(f"expected root to be a folder, got {root}")
        if values is not None:
            check_regression(label, classes, labeled)
        if label_separator == "":
            raise ValueError("expected label_separator to be some text, got an empty one")
        wanted = Wanted(path, label, labeled, values, field_sources(fields, field_types))
        failure = None
        try:
            names = () if classes is None else number_classes(classes)
            spaced = label_separator == " " or any(" " in name for name in names)
            with _local_copy(source, Remote(storage_options)) as copy:
                table = ListFile(copy, root, wanted, encoding, split, spaced)
                data = cls(table.paths(), root=root, storage_options=storage_options)
            table.file = file
            data._check_some_exist(file)
            if values is not None:
                data.set_values(_read_values(table, values, len(data)))
            elif table.labels:
                data.labels, found = _read_labels(table, label, classes, label_separator)
                data.set_classes(found)
            elif labeled and (classes is not None or label_separator):
                raise NoLabelsError("expected a label column besides the fields, got none")
        except ValueError as error:
            kind = NoLabelsError if isinstance(error, NoLabelsError) else ValueError
            failure = kind(urls.without_secrets(f"{file}: {error}"))
        if failure:  # out here, so that the rows that the first error quotes are not its context
            raise failure
        data.fields = FieldCells(table, wanted.fields, field_types)
        data.notes = list(map(urls.without_secrets, table.notes))
        if labeled and values is None and not data.classes:
            data.notes = [*data.notes, "there are no labels"]
        return data

    def check_fields(self, names: Collection[str]) -> None:
        super().check_fields(names)
        for name in self.fields.keys() & names:
            self.field_type(name)  # a list file's cells are parsed on first use

    def images(self, indices: np.ndarray) -> Sequence[Any]:
        return self._urls.images(indices) if self._urls else super().images(indices)

    def versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        return self._urls.versions(indices) if self._urls else super().versions(indices)

    @property
    def origin(self) -> str:
        if not self._urls:
            return super().origin
        first, last = self.paths[0], self.paths[len(self) - 1]
        return os.path.commonprefix([first, last]).rpartition("/")[0] + "/"  # noqa: RUF071

    def identity(self) -> Sequence[Any]:
        if not self._urls:
            return super().identity()
        starts = [Probe([start]) for start in self._urls.starts(self.probe_indices())]
        return [self._urls.below_common_folder().text, *starts, *BaseDataset.identity(self)]

    def _check_some_exist(self, file: str) -> None:
        tried = range(0, len(self), -(-len(self) // _PATHS_TO_TRY))
        local = (os.path.exists(self.paths[index]) for index in tried)
        if not any(map(self._urls.exists, tried) if self._urls else local):
            raise FileNotFoundError(
                f"expected the images that {file} lists, such as {self.paths[0]!r}, but found "
                f"none; root= says where relative paths start"
            )


def _read_values(table: ListFile, columns: Column | Sequence[Column], count: int) -> np.ndarray:
    def read(column: Column) -> Any:
        return parse_numbers("values", table.cells(column), table.where, table.decimal_comma)

    return as_values(gather_values(columns, read), count, table.where)


def _read_labels(
    table: ListFile, label: Any, classes: Classes | None, separator: str | None
) -> tuple[np.ndarray, Classes]:
    columns = list(map(table.cells, table.labels))
    if label is None or isinstance(label, Column):
        if classes is None and separator is None:
            table.check_guessed_labels()
        return encode_label_cells(columns[0], classes, table.where, separator)
    if all(isinstance(column, str) for column in label):
        if classes is None:
            classes = list(label)
        elif (known := number_classes(classes)).keys() >= set(label):
            rows, _ = encode_label_rows(columns, None, table.where)
            return Renumbering(label, known)(rows), classes
    return encode_label_rows(columns, classes, table.where)


class FieldCells(Mapping[str, FieldColumn]):
    """A list file's fields. Each stays text until it is first used."""

    def __init__(
        self, table: ListFile, columns: Mapping[str, Column], types: FieldTypes | None
    ) -> None:
        self._file, self._where, self._decimal_comma = table.file, table.where, table.decimal_comma
        self._types = {name: stated_type(name, kind) for name, kind in (types or {}).items()}
        self._cells = {name: Texts(table.cells(column)) for name, column in columns.items()}
        self._parsed: dict[str, FieldColumn] = {}

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __getitem__(self, name: str) -> FieldColumn:
        if name not in self._parsed:
            texts, kind = self._cells[name], self._types.get(name)
            try:
                column = parse_field(name, texts, kind, self._where, self._decimal_comma)
            except ValueError as error:
                raise ValueError(f"{self._file}: {error}") from None
            self._parsed[name] = column
        return self._parsed[name]
