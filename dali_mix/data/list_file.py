"""Finds the table in a list file as people save it, and gives its rows' paths and labels."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from dali_mix.data.rows import Column, simplified, usual_columns
from dali_mix.loading.pillow import has_image_extension

_SEPARATORS = ("\t", ";", ",", "|", " ")
_LINES_TO_FIND_THE_TABLE = 200
Row = tuple[int, list[str]]
"""A line number and its cells."""


class Wanted(NamedTuple):
    """The columns that the user named. `labels` is None to find one, and empty for none."""

    path: Column | None
    labels: Sequence[Column] | None


class Layout(NamedTuple):
    separator: str
    first_line: int
    header: list[str] | None
    width: int
    path: int
    paths_have_extensions: bool


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows that are not empty, without the spaces around their cells."""
    rows: Iterable[Row]
    if separator == " ":  # as in Caffe's lists, whose paths may hold spaces too
        rows = enumerate((line.rsplit(None, 1) for line in lines), 1)
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, cells) for cells in reader)
    for line, cells in rows:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and (not cells[0].startswith("#") or any(map(has_image_extension, cells))):
            yield line, cells


def _named(header: Sequence[str], name: str) -> list[int]:
    exact = [place for place, cell in enumerate(header) if cell == name]
    return exact or [n for n, cell in enumerate(header) if simplified(cell) == simplified(name)]


def _usual(role: str, header: Sequence[str]) -> list[int]:
    names = usual_columns(role, header)
    return [place for place, cell in enumerate(header) if cell in names]


def _layout(rows: list[Row], separator: str, wanted: Wanted, root: str) -> Layout | None:
    """The table starts with the first row that names an image, and its header stands above it."""
    for number, (line, cells) in enumerate(rows):
        above = rows[number - 1][1] if number else []
        with_extension = [place for place, cell in enumerate(cells) if has_image_extension(cell)]
        places = with_extension or [
            place for place, cell in enumerate(cells) if os.path.isfile(os.path.join(root, cell))
        ]
        if not places:
            continue
        header = above if len(above) >= max(len(cells), 2) or _usual("image", above) else None
        if isinstance(wanted.path, str):
            places = _named(header or [], wanted.path)
        elif wanted.path is not None:
            places = [wanted.path]
        elif len(places) > 1:
            places = [place for place in _usual("image", header or []) if place in places]
        if len(places) != 1:
            if len(cells) == 1:
                return None
            raise ValueError(
                f"expected one column of paths (path= gives its name or position), "
                f"got the columns {header or cells}"
            )
        width = max(len(header or []), len(cells))
        return Layout(separator, line, header, width, places[0], bool(with_extension))
    return None


def _find_layout(lines: list[str], wanted: Wanted, root: str) -> Layout:
    """The separator is the first under which a path stands alone in its cell."""
    layouts = []
    for separator in _SEPARATORS:
        rows = list(_rows(lines, separator))
        if layout := _layout(rows, separator, wanted, root):
            cells = next(cells for line, cells in rows if line == layout.first_line)
            path = os.path.join(root, *cells[layout.path : layout.path + 1])
            found = os.path.isfile(path) or os.path.isfile(path.replace("\\", "/"))
            named = bool(_usual("image", layout.header or []))
            layouts.append(((found, named, layout.width > 1), layout))
    if not layouts:
        raise ValueError(
            f"expected rows with an image's path, such as 'cat/1.jpg,cat', "
            f"got none in the first {len(lines)} lines"
        )
    return max(layouts, key=lambda rated: rated[0])[1]


def _label_places(layout: Layout, wanted: Wanted) -> list[int]:
    header, others = layout.header or [], [n for n in range(layout.width) if n != layout.path]
    if wanted.labels is None:
        if header:  # pandas writes its row numbers under an empty name
            others = [place for place in others if any(header[place : place + 1])]
        choices = [_usual("label", header) or others]
    else:
        choices = [_named(header, c) if isinstance(c, str) else [c] for c in wanted.labels]
    if any(len(places) != 1 or places[0] not in range(layout.width) for places in choices):
        which = "one label column" if wanted.labels is None else f"the columns {wanted.labels}"
        raise ValueError(
            f"expected {which} (label= gives names or positions; labeled=False reads none), "
            f"got {header or f'{layout.width} column(s) without a header'}"
        )
    return [places[0] for places in choices]


def _entries(
    lines: Iterator[str], wanted: Wanted, root: str
) -> Iterator[tuple[int, str, list[str]]]:
    head = list(islice(lines, _LINES_TO_FIND_THE_TABLE))
    layout = _find_layout(head, wanted, root)
    places = _label_places(layout, wanted)
    for line, cells in _rows(chain(head, lines), layout.separator):
        if line < layout.first_line or cells == layout.header:
            continue
        if len(cells) > layout.width:
            raise ValueError(
                f"expected {layout.width} cells in line {line}, got {len(cells)}: {cells!r:.200}; "
                f"quote the cells that hold a {layout.separator!r}"
            )
        cells += [""] * (layout.width - len(cells))
        path = cells[layout.path] if layout.path < layout.width else ""
        if "\\" in path and not os.path.exists(os.path.join(root, path)):
            path = path.replace("\\", "/")
        usual = path and (has_image_extension(path) or not layout.paths_have_extensions)
        if "\n" in path or not (usual or os.path.isfile(os.path.join(root, path))):
            raise ValueError(f"expected an image's path in line {line}, got {cells!r:.200}")
        yield line, path, [cells[place] for place in places]


def entries(
    file: str, wanted: Wanted, root: str, encoding: str | None
) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's line number, path and label cells."""
    with open(file, "rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))  # UTF-8, -16 or -32
    try:
        with open(file, encoding=encoding, newline="") as lines:
            yield from _entries(lines, wanted, root)
    except UnicodeError as error:
        raise ValueError(
            f'expected {encoding} text (encoding= names another, such as "cp1252"), but {error}'
        ) from None
    except csv.Error as error:
        raise ValueError(f"expected a table whose quotes are closed, but {error}") from None
